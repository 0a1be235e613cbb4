"""Read Nikon ND2 files. `entries` lists the images in a file, and is all that other packages use."""

from napari_esure.io.formats.nd2.reader import entries

__all__ = ["entries"]
