"""When and how a frame was acquired, which tells it from the other frames of its slice."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from napari_esure.io.formats.dicom import attributes as names
from napari_esure.io.formats.dicom.attributes import Attributes

# What a dimension of an enhanced file may point to (PS3.3 C.7.6.17). Any other dimension is a kind of contrast.
TIME_DIMENSIONS = {
    *names.TEMPORAL_POSITION,
    *names.ACQUISITION_NUMBER,
    *names.ACQUISITION_TIME,
    *names.PHASE,
    "FrameReferenceDateTime",
    "ActualCardiacTriggerDelayTime",
    "NominalRespiratoryTriggerDelayTime",
    "FrameContentSequence",
    "TemporalPositionSequence",
    "CardiacSynchronizationSequence",
    "RespiratorySynchronizationSequence",
}
SPACE_DIMENSIONS = {
    "StackID",
    "InStackPositionNumber",
    "ImagePositionPatient",
    "ImagePositionVolume",
    "PlanePositionSequence",
    "PlanePositionVolumeSequence",
}
COMPONENTS = ("magnitude", "phase", "real", "imaginary")  # in the order of GE's private image type
DATE_LENGTH = len("YYYYMMDD")
GRADIENT_DECIMALS = 3  # so that rounding in the header cannot reorder two gradient directions


@dataclass(frozen=True)
class Weighting:
    """What other than time may differ between the frames of a slice."""

    diffusion: tuple[tuple[float, ...], ...]
    contrast_numbers: tuple[tuple[float, ...], ...]
    contrast_names: tuple[str, ...]
    dimension_indices: tuple[float, ...]

    @property
    def sort_key(self) -> tuple[tuple[object, ...], ...]:
        return self.diffusion, self.contrast_numbers, self.contrast_names, self.dimension_indices


@dataclass(frozen=True)
class Acquisition:
    """A number that the header lacks is 0, and a text is empty."""

    component: str  # one of COMPONENTS
    echo_number: float
    echo_time: float  # milliseconds
    stack: str
    is_diffusion: bool
    weighting: Weighting
    dimension_indices: tuple[float, ...]
    temporal_position: tuple[float, ...]
    number: tuple[float, ...]
    date: str
    time_of_day: float  # seconds
    phase: tuple[float, ...]  # of the heartbeat, the breath or a tracer's passage
    instance_number: float

    @classmethod
    def from_attributes(cls, attributes: Attributes, dimensions: Sequence[str]) -> Acquisition:
        """Describe a frame. `dimensions` are the keywords that its file's dimension indices point to."""
        indices = attributes.numbers("DimensionIndexValues")
        date, time_of_day = _read_time(attributes)
        return cls(
            component=_read_component(attributes),
            echo_number=attributes.number("EchoNumbers"),
            echo_time=attributes.number(*names.ECHO_TIME),
            stack=attributes.text("StackID"),
            is_diffusion="DIFFUSION" in attributes.words("ImageType") + attributes.words("FrameType"),
            weighting=_read_weighting(attributes, dimensions, indices),
            dimension_indices=indices,
            temporal_position=tuple(map(attributes.number, names.TEMPORAL_POSITION)),
            number=tuple(map(attributes.number, names.ACQUISITION_NUMBER)),
            date=date,
            time_of_day=time_of_day,
            phase=tuple(map(attributes.number, names.PHASE)),
            instance_number=attributes.number("InstanceNumber"),
        )


def _read_component(attributes: Attributes) -> str:
    """Enhanced files and GE have attributes for this. Siemens and Philips put a letter or word in the image type."""
    words = attributes.words("ComplexImageComponent") + attributes.words("ImageType")
    for number, component in enumerate(COMPONENTS):
        spellings = {component.upper(), component[0].upper()}
        if spellings & set(words) or attributes.numbers("GEImageType") == (number,):
            return component
    return ""


def _read_weighting(attributes: Attributes, dimensions: Sequence[str], indices: Sequence[float]) -> Weighting:
    diffusion = (attributes.numbers(name) for name in names.DIFFUSION)
    return Weighting(
        diffusion=tuple(tuple(round(value, GRADIENT_DECIMALS) for value in values) for values in diffusion),
        contrast_numbers=tuple(map(attributes.numbers, names.CONTRAST_NUMBERS)),
        contrast_names=tuple(map(attributes.text, names.CONTRAST_NAMES)),
        dimension_indices=tuple(
            index
            for dimension, index in zip(dimensions, indices, strict=False)
            if dimension not in TIME_DIMENSIONS and dimension not in SPACE_DIMENSIONS
        ),
    )


def _read_time(attributes: Attributes) -> tuple[str, float]:
    """Return the date as YYYYMMDD, and the seconds since midnight (PS3.5, table 6.2-1)."""
    if stamp := attributes.text("FrameAcquisitionDateTime") or attributes.text("AcquisitionDateTime"):
        date = stamp[:DATE_LENGTH]
        time = stamp[DATE_LENGTH:]
    else:
        date = attributes.text("AcquisitionDate")
        time = attributes.text("AcquisitionTime").replace(":", "")
    match = re.match(r"(\d\d)(\d\d)?(\d\d(?:\.\d+)?)?", time)
    if match is None:
        return date, 0.0
    hours, minutes, seconds = map(float, match.groups("0"))
    return date, 3600 * hours + 60 * minutes + seconds
