"""DICOM: the frames of a file or of a folder, sorted into images by what their headers say, and never by name."""

from napari_esure.io.formats.dicom.reader import are_slices, entries

__all__ = ["are_slices", "entries"]
