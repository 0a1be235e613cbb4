"""How stored values become the real components that are restored, and back."""

from napari_esure.data.encodings.complex import Complex
from napari_esure.data.encodings.radar import Amplitude, Decibels, Intensity, SingleLook
from napari_esure.data.encodings.real import Colour, Encoding

ENCODINGS = {kind.name: kind() for kind in (Encoding, Colour, Complex, Intensity, Amplitude, Decibels, SingleLook)}
__all__ = ["ENCODINGS", "Amplitude", "Colour", "Complex", "Decibels", "Encoding", "Intensity", "SingleLook"]
