"""Encodings, which convert between the values that an image stores and the real components that are denoised.

A complex value becomes two components, for example, and a radar amplitude becomes an intensity. The result is converted
back, so it is stored as the input was, except that single-look complex data give an intensity. `real.py` has the base
class.
"""

from napari_esure.data.encodings.complex import Complex
from napari_esure.data.encodings.radar import Amplitude, Decibels, Intensity, SingleLook
from napari_esure.data.encodings.real import Colour, Encoding

# Every encoding, by the name under which model files store it.
ENCODINGS = {kind.name: kind() for kind in (Encoding, Colour, Complex, Intensity, Amplitude, Decibels, SingleLook)}
__all__ = ["ENCODINGS", "Amplitude", "Colour", "Complex", "Decibels", "Encoding", "Intensity", "SingleLook"]
