"""What is known of the microscope that recorded a channel. A reader keeps it in a stack's extras."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from napari_esure.data import microscopes
from napari_esure.data.microscopes import CONFOCAL, MIN_TWO_PHOTON_LASER, TWO_PHOTON, WIDEFIELD
from napari_esure.data.stack import Stack, printable
from napari_esure.settings import IMMERSIONS, INDICES, NAS, PINHOLES, WAVELENGTHS

# Excitation over emission, as for GFP: 488 and 920 nm, over 520.
USUAL_EXCITATION = {CONFOCAL: 0.94, TWO_PHOTON: 1.77}
USUAL_PINHOLE = 1.0  # Airy units
LASER_IN_BAND = 5  # nm; how far a band of detection may reach below its own laser line

# The range of each figure. A value outside it is a placeholder.
FIGURES = {
    "na": NAS,
    "wavelength": WAVELENGTHS,
    "immersion": INDICES,
    "excitation": WAVELENGTHS,
    "pinhole": PINHOLES,
    "pinhole_wavelength": WAVELENGTHS,
    "pinhole_diameter": (0.05, 5000),  # µm; some programs give it as projected into the specimen
    "magnification": (0.1, 1000),
}
# By each spelling of an immersion medium: OME's word for it, and its refractive index.
MEDIA = {
    "air": ("Air", IMMERSIONS["air"]),
    "dry": ("Air", IMMERSIONS["air"]),
    "water": ("Water", IMMERSIONS["water"]),
    "waterdipping": ("WaterDipping", IMMERSIONS["water"]),
    "glycerol": ("Glycerol", IMMERSIONS["glycerol"]),
    "glyc": ("Glycerol", IMMERSIONS["glycerol"]),
    "oil": ("Oil", IMMERSIONS["oil"]),
    "silicone": ("Other", IMMERSIONS["silicone"]),
    "multi": ("Multi", 0.0),
    "other": ("Other", 0.0),
}
INDEX_TOLERANCE = 0.02  # within which a refractive index names its medium


@dataclass(frozen=True)
class Optics:
    """The light path of one channel. What is not known is 0 or empty.

    Attributes
    ----------
    na
        The objective's numerical aperture.
    wavelength, excitation
        The emission and the excitation, in nm.
    immersion
        The refractive index of the immersion medium.
    microscope
        Its kind, which follows from the other fields unless the user names it.
    pinhole
        Its diameter, in Airy units.
    pinhole_wavelength
        The wavelength of those Airy units in nm, if the file gives one; else it is the emission.
    pinhole_diameter
        In µm. Programs measure it in different planes, so it is kept for results but gives no PSF.
    mode, illumination, contrast, medium
        OME's words for AcquisitionMode, IlluminationType, ContrastMethod and Immersion.
    magnification, objective
        The objective's nominal magnification, and its model.
    """

    na: float = 0.0
    wavelength: float = 0.0
    immersion: float = 0.0
    microscope: str = ""
    excitation: float = 0.0
    pinhole: float = 0.0
    pinhole_wavelength: float = 0.0
    pinhole_diameter: float = 0.0
    mode: str = ""
    illumination: str = ""
    contrast: str = ""
    medium: str = ""
    magnification: float = 0.0
    objective: str = ""

    @classmethod
    def stated(cls, mode: Any = "", medium: Any = "", **facts: Any) -> Optics:
        """Make optics from a file's words and figures. One that no microscope has counts as absent."""
        figures: dict[str, Any] = {name: _within(facts.get(name), *limits) for name, limits in FIGURES.items()}
        word, usual_index = MEDIA.get(str(medium).strip().lower(), ("", 0.0))
        figures["immersion"] = figures["immersion"] or usual_index
        optics = cls(
            mode=_among(mode, microscopes.MODES),
            illumination=_among(facts.get("illumination"), microscopes.ILLUMINATIONS),
            contrast=_among(facts.get("contrast"), microscopes.CONTRASTS),
            medium=word or _name_medium(figures["immersion"]),
            objective=" ".join(printable(str(facts.get("objective") or "")).split()),
            **figures,
        )
        return optics.identified()._in_own_airy_units()

    @property
    def facts(self) -> dict[str, Any]:
        """The known fields, as `stated` takes them. Files hold them under these names."""
        names = (*FIGURES, "mode", "illumination", "contrast", "medium", "objective")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def identified(self) -> Optics:
        """Return these optics with the kind of microscope that their other fields show, if they show one."""
        microscope = microscopes.identify_microscope(
            mode=self.mode,
            illumination=self.illumination,
            contrast=self.contrast,
            excitation=self.excitation,
            emission=self.wavelength,
            has_pinhole=bool(self.pinhole or self.pinhole_diameter),
        )
        return replace(self, microscope=microscope or self.microscope)

    def completed(self) -> Optics:
        """Fill in usual values for what a scanning microscope needs besides, and clear what it does not need."""
        if self.microscope == TWO_PHOTON:
            laser = self._two_photon_laser()
            return replace(self, excitation=laser, wavelength=self.wavelength or laser, pinhole=0.0)
        if self.microscope == CONFOCAL:
            laser = self.excitation or round(self.wavelength * USUAL_EXCITATION[CONFOCAL])
            return replace(self, excitation=laser, pinhole=self._in_own_airy_units().pinhole or USUAL_PINHOLE)
        return replace(self, microscope=WIDEFIELD, excitation=0.0, pinhole=0.0)

    def _two_photon_laser(self) -> float:
        if self.excitation >= MIN_TWO_PHOTON_LASER:
            return self.excitation
        if self.wavelength >= MIN_TWO_PHOTON_LASER:  # the laser was given in the emission's place
            return self.wavelength
        return round(self.wavelength * USUAL_EXCITATION[TWO_PHOTON])

    def _in_own_airy_units(self) -> Optics:
        """Convert the pinhole to Airy units of the emission. An Airy unit is proportional to the wavelength."""
        if not (self.pinhole and self.pinhole_wavelength and self.wavelength):
            return self
        pinhole = self.pinhole * (self.pinhole_wavelength / self.wavelength)
        return replace(self, pinhole=pinhole, pinhole_wavelength=self.wavelength)

    def __str__(self) -> str:
        figures = {
            "NA {:g}": self.na,
            "immersion of index {:.4g}": self.immersion,
            "emission at {:.4g} nm": 0 if self.wavelength == self.excitation else self.wavelength,
            "excitation at {:.4g} nm": self.excitation,
            "a pinhole of {:.2g} AU": self.pinhole,
        }
        known = ", ".join(text.format(figure) for text, figure in figures.items() if figure)
        return f"a {self.microscope} microscope with {known}".replace("  ", " ")


def _within(figure: Any, lowest: float, highest: float) -> float:
    try:
        value = float(figure)
    except (TypeError, ValueError):
        return 0.0
    return value if lowest <= value <= highest else 0.0


def _among(word: Any, vocabulary: Iterable[str]) -> str:
    """Return the vocabulary's spelling of a word, or "" if it lacks the word."""
    spellings = {known.lower(): known for known in vocabulary}
    return spellings.get(str(word).replace(" ", "").lower(), "")


def _name_medium(index: float) -> str:
    return next((word for word, usual in MEDIA.values() if usual and abs(index - usual) < INDEX_TOLERANCE), "")


def choose_laser(lines: Sequence[float], band: tuple[float, float] | None) -> float | None:
    """Choose, of the laser lines that are on, the one that excites what a band detects. All are in nm.

    That is the longest line below the band. If there is none, it is a line in the band's lower half, or else a
    two-photon laser above it. Without a band, only a single line leaves no doubt.
    """
    if band is None:
        return lines[0] if len(set(lines)) == 1 else None
    middle = sum(band) / 2
    below = [line for line in lines if line <= band[0] + LASER_IN_BAND]
    inside = [line for line in lines if line <= middle]
    infrared = [line for line in lines if microscopes.needs_several_photons(line, middle)]
    return max(below or inside, default=min(infrared, default=None))


def shared_optics(channels: Sequence[Optics]) -> Optics:
    """Return what holds for any one of these channels."""
    first = channels[0]
    facts = {name: value for name, value in first.facts.items() if all(c.facts.get(name) == value for c in channels)}
    shared = Optics.stated(**facts)
    if all(channel.microscope == shared.microscope for channel in channels):
        return shared
    return Optics.stated(**facts | {"mode": "Mixed"})


def with_optics(stack: Stack, channels: Sequence[Optics]) -> Stack:
    return replace(stack, extras={**stack.extras, "optics": tuple(channels)})


def optics_of(stack: Stack) -> list[Optics]:
    """Return the optics of each channel, also of a stack that has fewer or more channels than its file had."""
    stated: tuple[Optics, ...] = stack.extras.get("optics") or (Optics(),)
    count = stack.size("C")
    if len(stated) == count:
        return list(stated)
    shared = shared_optics(stated)
    if len(stated) < count:  # the others are from the same instrument, but have dyes of their own
        shared = replace(shared, wavelength=0.0, excitation=0.0)
    return [shared] * count


def stated_scale(stack: Stack) -> dict[str, float]:
    """Without a step that is only its format's default."""
    return {axis: step for axis, step in stack.scale.items() if step != stack.extras.get("default_steps", {}).get(axis)}
