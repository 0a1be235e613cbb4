"""Reading Nikon ND2 files."""

from napari_esure.io.formats.nd2.reader import entries

__all__ = ["entries"]
