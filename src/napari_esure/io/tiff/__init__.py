"""The TIFF family. Each dialect has a module that reads and writes its metadata."""

from napari_esure.io.tiff.reader import entries
from napari_esure.io.tiff.writer import create

__all__ = ["create", "entries"]
