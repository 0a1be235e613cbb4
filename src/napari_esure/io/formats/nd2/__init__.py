"""Read Nikon ND2 files. `list_entries` lists the images in a file, and is all that other packages use."""

from napari_esure.io.formats.nd2.reader import list_entries

__all__ = ["list_entries"]
