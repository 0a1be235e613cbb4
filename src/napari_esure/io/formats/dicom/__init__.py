"""Reading DICOM, the format of medical scanners, with the help of pydicom.

A frame is one two-dimensional plane. A file holds one or many, and a folder may mix those of several images. Frames are
sorted by what their headers say, and never by the names of their files:

1. `headers` describes each frame of a file, with `attributes`, `acquisition` and `mosaic`, as a type from `frames`.
2. `images` groups the frames into images.
3. `layout` arranges the frames of one image as volumes of slices.
4. `reader` makes a stack of them, whose pixels `decoding` reads when they are needed.

References such as PS3.3 are to the parts of the DICOM standard.
"""

from napari_esure.io.formats.dicom.reader import are_slices, list_entries

__all__ = ["are_slices", "list_entries"]
