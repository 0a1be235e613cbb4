"""What is known of the microscope that recorded a channel. A reader keeps it in a stack's extras."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from napari_esure.data.stack import Stack
from napari_esure.settings import IMMERSIONS, INDICES, NAS, PINHOLES, WAVELENGTHS

# Excitation over emission, as for GFP: 488 and 920 nm, over 520. A two-photon laser is never under the last figure.
USUAL_EXCITATION, SHORTEST_LASER = {"confocal": 0.94, "two-photon": 1.77}, 680
USUAL_PINHOLE = 1.0
# By a part of the word that OME, Zeiss, Nikon or Leica use. No PSF is computed for those after the first two.
MODES = {"multiphoton": "two-photon", "confocal": "confocal", "sted": "STED", "spim": "light-sheet"}
MODES |= {"structuredillumination": "SIM", "'sim'": "SIM"}
MODES |= dict.fromkeys(("brightfield", "phasecontrast", "dicontrast"), "transmitted-light")
MEDIA = {**IMMERSIONS, "dry": IMMERSIONS["air"], "glyc": IMMERSIONS["glycerol"]}  # as Leica names them


@dataclass(frozen=True)
class Optics:
    """Wavelengths are in nm, and the pinhole's diameter in Airy units. What is not known is 0 or empty."""

    na: float = 0.0
    wavelength: float = 0.0
    immersion: float = 0.0
    microscope: str = ""
    excitation: float = 0.0
    pinhole: float = 0.0

    @classmethod
    def stated(cls, mode: Any = "", medium: Any = "", **figures: Any) -> "Optics":
        """From a file's words and figures. One that no microscope has, such as a placeholder, counts as absent."""
        bounds = {"na": NAS, "immersion": INDICES, "pinhole": PINHOLES}
        known: dict[str, Any] = {"immersion": MEDIA.get(str(medium).lower(), 0.0)}
        for name, figure in figures.items():
            least, most = bounds.get(name, WAVELENGTHS)
            with contextlib.suppress(TypeError, ValueError):
                known |= {name: float(figure)} if least <= float(figure) <= most else {}
        words = str(mode).lower()
        return cls(microscope=next((name for word, name in MODES.items() if word in words), ""), **known)

    def completed(self) -> "Optics":
        """With the usual values for what a scanning microscope needs besides, and without what it does not."""
        microscope = self.microscope or "widefield"
        excitation = self.excitation or round(self.wavelength * USUAL_EXCITATION.get(microscope, 0))
        if microscope == "two-photon" and self.excitation < SHORTEST_LASER:
            is_laser = self.wavelength >= SHORTEST_LASER
            excitation = self.wavelength if is_laser else round(self.wavelength * USUAL_EXCITATION[microscope])
        pinhole = (self.pinhole or USUAL_PINHOLE) * (microscope == "confocal")
        return replace(
            self, microscope=microscope, excitation=excitation * (microscope != "widefield"), pinhole=pinhole
        )

    def __str__(self) -> str:
        figures = {
            "NA {:g}": self.na,
            "immersion of index {:.4g}": self.immersion,
            "emission at {:.4g} nm": self.wavelength * (self.wavelength != self.excitation),
            "excitation at {:.4g} nm": self.excitation,
            "a pinhole of {:.2g} AU": self.pinhole,
        }
        known = ", ".join(text.format(figure) for text, figure in figures.items() if figure)
        return f"a {self.microscope} microscope with {known}".replace("  ", " ")


def with_optics(stack: Stack, channels: Sequence[Optics]) -> Stack:
    return replace(stack, extras={**stack.extras, "optics": tuple(channels)})


def optics_of(stack: Stack) -> list[Optics]:
    """For each channel. If the stack is only some of its file's channels, they get what all of those share."""
    stated: tuple[Optics, ...] = stack.extras.get("optics") or (Optics(),)
    if len(stated) == stack.size("C"):
        return [*stated]
    shared = {
        name: value for name, value in vars(stated[0]).items() if all(vars(each)[name] == value for each in stated)
    }
    return [Optics(**shared)] * stack.size("C")


def stated_scale(stack: Stack) -> dict[str, float]:
    """Without a step that is only its format's default."""
    return {axis: step for axis, step in stack.scale.items() if step != stack.extras.get("default_steps", {}).get(axis)}
