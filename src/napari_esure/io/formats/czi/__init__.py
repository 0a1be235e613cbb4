"""Read Zeiss CZI files. `entries` lists the images in a file, and is all that other packages use."""

from napari_esure.io.formats.czi.reader import entries

__all__ = ["entries"]
