"""Read and write MRC files, of electron microscopy, as CCP-EM's MRC2014 and IMOD's mrc_format.txt define them.

The mrcfile library supplies the header's layout, the machine stamps and the space groups. It does not open the files,
because it takes all bytes for signed and widens unsigned ones when it writes, where IMOD's flag tells the two apart. It
also keeps a mapped file open, and computes the header's statistics from the whole array at once.
"""

from napari_esure.io.formats.mrc.header import Source
from napari_esure.io.formats.mrc.reader import list_entries
from napari_esure.io.formats.mrc.writer import create, explain_unsupported

__all__ = ["Source", "create", "explain_unsupported", "list_entries"]
