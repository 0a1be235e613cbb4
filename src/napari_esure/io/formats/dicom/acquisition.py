"""Reading when and how a DICOM frame (one plane) was acquired.

A scanner may record the same slice many times: in time, or with different contrast, such as echoes or diffusion
gradients in MRI. What is read here tells those frames apart and puts them in order. An enhanced file, which holds many
frames, also gives each an index along each of its dimensions. References such as PS3.3 are to the DICOM standard.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from napari_esure.io.formats.dicom import attributes as names
from napari_esure.io.formats.dicom.attributes import Attributes

# Each dimension of an enhanced file points to the attribute that varies along it (PS3.3 C.7.6.17). These attributes
# make it a dimension of time or of space. Any other makes it a kind of contrast.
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
# The parts of a complex MRI signal that a frame may show. GE's private image type numbers them in this order, from 0.
COMPONENTS = ("magnitude", "phase", "real", "imaginary")
DATE_LENGTH = len("YYYYMMDD")  # characters, at the start of a date and time
# Diffusion values are rounded to this many decimals, so that rounding in the header cannot reorder two gradients.
GRADIENT_DECIMALS = 3


@dataclass(frozen=True)
class Weighting:
    """The settings that decide a frame's contrast. If they differ, the frames of a slice are not a time series.

    Attributes
    ----------
    diffusion : tuple of tuple of float
        The b-values and gradients, with an entry for each name in `attributes.DIFFUSION`.
    contrast_numbers : tuple of tuple of float
        The flip angle, inversion time and so on, for each name in `attributes.CONTRAST_NUMBERS`.
    contrast_names : tuple of str
        The sequence, coil and so on, for each name in `attributes.CONTRAST_NAMES`.
    dimension_indices : tuple of float
        The frame's indices along those dimensions of an enhanced file that are neither time nor space.
    """

    diffusion: tuple[tuple[float, ...], ...]
    contrast_numbers: tuple[tuple[float, ...], ...]
    contrast_names: tuple[str, ...]
    dimension_indices: tuple[float, ...]

    @property
    def sort_key(self) -> tuple[tuple[object, ...], ...]:
        """A key that puts the weightings of every slice in the same order."""
        return self.diffusion, self.contrast_numbers, self.contrast_names, self.dimension_indices


@dataclass(frozen=True)
class Acquisition:
    """When and how a frame was acquired. A number that the header lacks is 0, and a text that it lacks is empty.

    This is not the `Acquisition` of `data/acquisition.py`, which describes a microscope's recording.

    Attributes
    ----------
    component : str
        The part of a complex MRI signal that the frame shows, as one of `COMPONENTS`.
    echo_number : float
        The number of its echo.
    echo_time : float
        The echo time in milliseconds.
    stack : str
        The Stack ID, which names a group of slices within an enhanced file.
    is_diffusion : bool
        Whether the image type says that it is diffusion-weighted.
    weighting : Weighting
        The settings that decide its contrast.
    dimension_indices : tuple of float
        Its index along every dimension of an enhanced file.
    temporal_position : tuple of float
        Its position in a time series, for each name in `attributes.TEMPORAL_POSITION`.
    number : tuple of float
        The number of its acquisition, for each name in `attributes.ACQUISITION_NUMBER`.
    date : str
        The date, as YYYYMMDD.
    time_of_day : float
        The seconds since midnight.
    phase : tuple of float
        The phase of the heartbeat, the breath or a tracer's passage, for each name in `attributes.PHASE`. It has
        nothing to do with the phase of the MRI signal.
    instance_number : float
        The Instance Number of its file.
    """

    component: str
    echo_number: float
    echo_time: float
    stack: str
    is_diffusion: bool
    weighting: Weighting
    dimension_indices: tuple[float, ...]
    temporal_position: tuple[float, ...]
    number: tuple[float, ...]
    date: str
    time_of_day: float
    phase: tuple[float, ...]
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
    """Return which of `COMPONENTS` a frame shows, or an empty text if its header does not say.

    Enhanced files and GE have attributes for this. Siemens and Philips put a letter or word in the image type.
    """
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
    match = re.match(r"(\d\d)(\d\d)?(\d\d(?:\.\d+)?)?", time)  # HHMMSS.FFF, of which only HH is required
    if match is None:
        return date, 0.0
    hours, minutes, seconds = map(float, match.groups(default="0"))
    return date, 3600 * hours + 60 * minutes + seconds
