"""Read Leica LIF files. `entries` lists the images in a file, and is all that other packages use."""

from napari_esure.io.formats.lif.reader import entries

__all__ = ["entries"]
