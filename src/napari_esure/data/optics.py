"""What is known of the microscope that recorded a channel: its objective, wavelengths and pinhole.

File readers put this in a stack's `extras`. Deconvolution computes the point spread function from it, and writers copy
it to the result. Names of modes and media are those of OME, the Open Microscopy Environment's schema.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from napari_esure.data import microscopes
from napari_esure.data.microscopes import CONFOCAL, MIN_TWO_PHOTON_LASER, TWO_PHOTON, WIDEFIELD
from napari_esure.data.stack import Stack, to_printable
from napari_esure.settings import IMMERSIONS, NA_RANGE, PINHOLE_RANGE, REFRACTIVE_INDEX_RANGE, WAVELENGTH_RANGE

# The values that are assumed for a scanning microscope if neither the file nor the user gives them.
# The ratio of the excitation to the emission wavelength is that of GFP, which emits at about 520 nm.
USUAL_EXCITATION_RATIO = {
    CONFOCAL: 0.94,  # 488 nm
    TWO_PHOTON: 1.77,  # 920 nm
}
USUAL_PINHOLE = 1.0  # Airy units

LASER_BAND_OVERLAP = 5  # nm, a judgement; how far a detection band may reach below the laser line that excites it

# The range of each numeric field of `Optics`. A file's value outside it is a placeholder, and counts as unknown.
PLAUSIBLE_RANGES = {
    "na": NA_RANGE,
    "wavelength": WAVELENGTH_RANGE,
    "immersion": REFRACTIVE_INDEX_RANGE,
    "excitation": WAVELENGTH_RANGE,
    "pinhole": PINHOLE_RANGE,
    "pinhole_wavelength": WAVELENGTH_RANGE,
    "pinhole_diameter": (0.05, 5000),  # µm; some programs give it as projected into the specimen
    "magnification": (0.1, 1000),
}
# For each spelling of an immersion medium: OME's word for it, and its refractive index, or 0 if that is unknown.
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
INDEX_TOLERANCE = 0.02  # a refractive index this close to a medium's is taken to mean that medium; a judgement


@dataclass(frozen=True)
class Optics:
    """The light path of one channel. What is not known is 0 or empty.

    Attributes
    ----------
    na
        The objective's numerical aperture.
    wavelength, excitation
        The wavelengths of the emission and of the excitation, in nm.
    immersion
        The refractive index of the immersion medium.
    microscope
        The kind of microscope, which follows from the other fields unless the user names it.
    pinhole
        The pinhole's diameter, in Airy units.
    pinhole_wavelength
        The wavelength in nm to which those Airy units refer. If it is 0, they refer to the emission wavelength.
    pinhole_diameter
        The pinhole's diameter in µm. Programs measure it in different planes, so it is only copied to results, and is
        not used for the point spread function.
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
    def from_metadata(cls, mode: Any = "", medium: Any = "", **facts: Any) -> Optics:
        """Make optics from what a file states, under the names of the fields. Implausible values count as unknown."""
        numbers: dict[str, Any] = {
            name: _parse_number(facts.get(name), lowest, highest)
            for name, (lowest, highest) in PLAUSIBLE_RANGES.items()
        }
        medium_name, usual_index = MEDIA.get(str(medium).strip().lower(), ("", 0.0))
        numbers["immersion"] = numbers["immersion"] or usual_index
        objective = to_printable(str(facts.get("objective") or ""))
        optics = cls(
            mode=_match_word(mode, microscopes.MODES),
            illumination=_match_word(facts.get("illumination"), microscopes.ILLUMINATIONS),
            contrast=_match_word(facts.get("contrast"), microscopes.CONTRASTS),
            medium=medium_name or _name_medium(numbers["immersion"]),
            objective=" ".join(objective.split()),
            **numbers,
        )
        return optics.with_microscope_kind()._in_own_airy_units()

    @property
    def facts(self) -> dict[str, Any]:
        """The known fields, as `from_metadata` takes them. Files hold them under these names."""
        names = (*PLAUSIBLE_RANGES, "mode", "illumination", "contrast", "medium", "objective")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def with_microscope_kind(self) -> Optics:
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

    def with_usual_values(self) -> Optics:
        """Return these optics with a usual value in each unknown field that their kind of microscope needs.

        A pinhole or an excitation that the kind does not need becomes 0. Any kind but confocal and two-photon becomes
        widefield, so the caller must first refuse the kinds that have no model.
        """
        if self.microscope == TWO_PHOTON:
            laser = self._choose_two_photon_laser()
            return replace(self, excitation=laser, wavelength=self.wavelength or laser, pinhole=0.0)
        if self.microscope == CONFOCAL:
            laser = self.excitation or round(self.wavelength * USUAL_EXCITATION_RATIO[CONFOCAL])
            return replace(self, excitation=laser, pinhole=self._in_own_airy_units().pinhole or USUAL_PINHOLE)
        return replace(self, microscope=WIDEFIELD, excitation=0.0, pinhole=0.0)

    def _choose_two_photon_laser(self) -> float:
        if self.excitation >= MIN_TWO_PHOTON_LASER:
            return self.excitation
        if self.wavelength >= MIN_TWO_PHOTON_LASER:  # the laser was given in the emission's place
            return self.wavelength
        return round(self.wavelength * USUAL_EXCITATION_RATIO[TWO_PHOTON])

    def _in_own_airy_units(self) -> Optics:
        """Convert the pinhole to Airy units of the emission. An Airy unit is proportional to the wavelength."""
        if not (self.pinhole and self.pinhole_wavelength and self.wavelength):
            return self
        pinhole = self.pinhole * (self.pinhole_wavelength / self.wavelength)
        return replace(self, pinhole=pinhole, pinhole_wavelength=self.wavelength)

    def __str__(self) -> str:
        value_by_template = {
            "NA {:g}": self.na,
            "immersion of index {:.4g}": self.immersion,
            "emission at {:.4g} nm": 0 if self.wavelength == self.excitation else self.wavelength,
            "excitation at {:.4g} nm": self.excitation,
            "a pinhole of {:.2g} AU": self.pinhole,
        }
        known = ", ".join(template.format(value) for template, value in value_by_template.items() if value)
        return f"a {self.microscope} microscope with {known}".replace("  ", " ")


def _parse_number(stated: Any, lowest: float, highest: float) -> float:
    """Return a stated value as a float, or 0 if it is no number or lies outside the range."""
    try:
        value = float(stated)
    except (TypeError, ValueError):
        return 0.0
    return value if lowest <= value <= highest else 0.0


def _match_word(word: Any, vocabulary: Iterable[str]) -> str:
    """Return the vocabulary's spelling of a word, or "" if it lacks the word."""
    spellings = {known.lower(): known for known in vocabulary}
    return spellings.get(str(word).replace(" ", "").lower(), "")


def _name_medium(index: float) -> str:
    """Return OME's word for the medium with this refractive index, or "" if none has it."""
    for name, usual_index in MEDIA.values():
        if usual_index and abs(index - usual_index) < INDEX_TOLERANCE:
            return name
    return ""


def choose_laser(lines: Sequence[float], band: tuple[float, float] | None) -> float | None:
    """Choose, of the laser lines that are on, the one that excites the light in a detection band. All are in nm.

    That is the longest line below the band. If there is none, it is a line in the band's lower half, or else a
    two-photon laser above it. If `band` is None, the answer is known only if a single line is on. An unknown answer is
    None.
    """
    if band is None:
        return lines[0] if len(set(lines)) == 1 else None
    middle = sum(band) / 2
    below = [line for line in lines if line <= band[0] + LASER_BAND_OVERLAP]
    inside = [line for line in lines if line <= middle]
    infrared = [line for line in lines if microscopes.needs_several_photons(line, middle)]
    if below or inside:
        return max(below or inside)
    return min(infrared, default=None)


def find_common_optics(channels: Sequence[Optics]) -> Optics:
    """Return optics with only the values on which all these channels agree."""
    facts = {
        name: value
        for name, value in channels[0].facts.items()
        if all(channel.facts.get(name) == value for channel in channels)
    }
    shared = Optics.from_metadata(**facts)
    if all(channel.microscope == shared.microscope for channel in channels):
        return shared
    # The channels are of different kinds. This mode keeps the kind from being inferred from what they have in common.
    return Optics.from_metadata(**facts | {"mode": "Mixed"})


def with_optics(stack: Stack, channels: Sequence[Optics]) -> Stack:
    """Return the stack with the optics of each channel in its extras."""
    return replace(stack, extras={**stack.extras, "optics": tuple(channels)})


def get_optics(stack: Stack) -> list[Optics]:
    """Return the optics of each channel, as the file states them.

    If the stack now has fewer or more channels than its file had, each gets what the file's channels have in common.
    """
    stated: tuple[Optics, ...] = stack.extras.get("optics") or (Optics(),)
    count = stack.size("C")
    if len(stated) == count:
        return list(stated)
    shared = find_common_optics(stated)
    if len(stated) < count:  # the added channels are from the same instrument, but have dyes of their own
        shared = replace(shared, wavelength=0.0, excitation=0.0)
    return [shared] * count


def get_stated_scale(stack: Stack) -> dict[str, float]:
    """Return the stack's step along each axis, leaving out steps that are only the file format's default."""
    default_steps = stack.extras.get("default_steps", {})
    return {axis: step for axis, step in stack.scale.items() if step != default_steps.get(axis)}
