"""The TIFF family. Each dialect has a module that reads and writes its metadata."""

from napari_esure.io.formats.tiff.reader import entries
from napari_esure.io.formats.tiff.writer import create

__all__ = ["create", "entries"]
