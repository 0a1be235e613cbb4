"""Read and write MRC files, of electron microscopy, as CCP-EM's MRC2014 and IMOD's mrc_format.txt define them.

The mrcfile library supplies the header's layout, the machine stamps and the space groups. It is not used to open the
files. It reads all 8-bit pixels as signed, and writes unsigned ones as 16-bit, whereas this package uses IMOD's flag to
tell the two apart. mrcfile also keeps a mapped file open, and computes the header's statistics from the whole array at
once.
"""

from napari_esure.io.formats.mrc.header import Source
from napari_esure.io.formats.mrc.reader import list_entries
from napari_esure.io.formats.mrc.writer import create, explain_unsupported

__all__ = ["Source", "create", "explain_unsupported", "list_entries"]
