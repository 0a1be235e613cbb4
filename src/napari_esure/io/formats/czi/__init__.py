"""Reading Zeiss CZI files."""

from napari_esure.io.formats.czi.reader import entries

__all__ = ["entries"]
