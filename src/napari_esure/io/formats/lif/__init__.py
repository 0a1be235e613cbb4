"""Reading Leica LIF files."""

from napari_esure.io.formats.lif.reader import entries

__all__ = ["entries"]
