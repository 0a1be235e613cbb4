"""Reading and writing TIFF, with the help of tifffile.

A TIFF is a list of pages, each usually one plane. How the pages form an image with axes and calibration is not part of
the standard, and each program has a convention of its own, which is called a dialect here.

- `reader` lists and loads the images, with `opening`, `damage`, `axes`, `pixels` and `metadata`.
- `writer` chooses a dialect for a new file, and `pages` lays that file out. `gathering` joins several.
- `imagej`, `ome` and `geotiff` are the dialects that are read and written. `vendors`, `lsm` and `sem` are only read.
"""

from napari_esure.io.formats.tiff.reader import list_entries
from napari_esure.io.formats.tiff.writer import create

__all__ = ["create", "list_entries"]
