"""Read Leica LIF files. `list_entries` lists the images in a file, and is all that other packages use."""

from napari_esure.io.formats.lif.reader import list_entries

__all__ = ["list_entries"]
