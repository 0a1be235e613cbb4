"""The attributes of a DICOM header that are read, and a tolerant way to read them. None identifies the patient.

The names are listed in groups, by what they tell of a frame (one plane). They are the standard's keywords, except for
those in `PRIVATE`. A classic file has its attributes at the top level, and an enhanced file has them in nested
sequences; `Attributes` flattens both into one mapping. References such as PS3.5 are to the parts of the DICOM standard.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_esure.io.common import import_optional

# The vendors' private attributes, by group, private creator and element (PS3.5 7.8.1). They have no keywords in the
# standard, so they are given names here.
PRIVATE = {
    (0x0019, "SIEMENS MR HEADER", 0x0A): "SiemensImagesInMosaic",
    (0x0019, "SIEMENS MR HEADER", 0x0C): "SiemensBValue",
    (0x0019, "SIEMENS MR HEADER", 0x0E): "SiemensGradient",
    (0x0051, "SIEMENS MR HEADER", 0x0F): "SiemensCoil",
    (0x0019, "GEMS_ACQU_01", 0xBB): "GEGradientX",
    (0x0019, "GEMS_ACQU_01", 0xBC): "GEGradientY",
    (0x0019, "GEMS_ACQU_01", 0xBD): "GEGradientZ",
    (0x0043, "GEMS_PARM_01", 0x2F): "GEImageType",
    (0x0043, "GEMS_PARM_01", 0x39): "GEBValue",
    (0x2001, "PHILIPS IMAGING DD 001", 0x03): "PhilipsBValue",
    (0x2001, "PHILIPS IMAGING DD 001", 0x04): "PhilipsGradientAxis",
    (0x2001, "PHILIPS IMAGING DD 001", 0x08): "PhilipsPhaseNumber",
    (0x2005, "PHILIPS MR IMAGING DD 001", 0xB0): "PhilipsGradientRL",
    (0x2005, "PHILIPS MR IMAGING DD 001", 0xB1): "PhilipsGradientAP",
    (0x2005, "PHILIPS MR IMAGING DD 001", 0xB2): "PhilipsGradientFH",
    (0x2005, "PHILIPS MR IMAGING DD 005", 0x12): "PhilipsBValueNumber",
    (0x2005, "PHILIPS MR IMAGING DD 005", 0x13): "PhilipsGradientNumber",
    (0x2005, "PHILIPS MR IMAGING DD 005", 0x29): "PhilipsLabelType",
}

# Frames that differ in one of these belong to different images.
IMAGE_KIND = (
    "SeriesInstanceUID",
    "PhotometricInterpretation",
    "ImageType",
    "FrameType",
    "ComplexImageComponent",
    "GEImageType",
    "EchoNumbers",
    "StackID",
)
# The echo time of an MRI frame, in an enhanced file and in a classic one
ECHO_TIME = ("EffectiveEchoTime", "EchoTime")

# Frames of one slice that differ in DIFFUSION, CONTRAST_NUMBERS or CONTRAST_NAMES are not a series in time.
# The strength (b-value) and direction of the diffusion weighting in MRI
DIFFUSION = (
    "DiffusionBValue",
    "SiemensBValue",
    "GEBValue",
    "PhilipsBValue",
    "DiffusionGradientOrientation",
    "SiemensGradient",
    "GEGradientX",
    "GEGradientY",
    "GEGradientZ",
    "PhilipsGradientRL",
    "PhilipsGradientAP",
    "PhilipsGradientFH",
    "DiffusionBValueXX",
    "DiffusionBValueXY",
    "DiffusionBValueXZ",
    "DiffusionBValueYY",
    "DiffusionBValueYZ",
    "DiffusionBValueZZ",
)
# Other settings of MRI and CT that change the contrast, and are numbers
CONTRAST_NUMBERS = (
    "PhilipsBValueNumber",
    "PhilipsGradientNumber",
    "InversionTime",
    "InversionTimes",
    "FlipAngle",
    "VelocityEncodingDirection",
    "KVP",
    "MonoenergeticEnergyEquivalent",
)
# Settings that change the contrast, and are text
CONTRAST_NAMES = (
    "PhilipsGradientAxis",
    "ASLContext",
    "PhilipsLabelType",
    "SequenceName",  # Siemens puts the diffusion weighting here too, where it survives anonymisation
    "SiemensCoil",
    "ConvolutionKernel",
)

# The frames of one slice are sorted by TEMPORAL_POSITION, ACQUISITION_NUMBER, ACQUISITION_TIME and PHASE, in this
# order, and last by their instance numbers.
TEMPORAL_POSITION = ("TemporalPositionIdentifier", "TemporalPositionIndex", "TemporalPositionTimeOffset")
ACQUISITION_NUMBER = ("AcquisitionNumber", "FrameAcquisitionNumber")
ACQUISITION_TIME = ("FrameAcquisitionDateTime", "AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime")
# The phase of the heartbeat, of the breath, or of a tracer's passage
PHASE = (
    "TriggerTime",
    "NominalCardiacTriggerDelayTime",
    "NominalPercentageOfCardiacPhase",
    "NominalPercentageOfRespiratoryPhase",
    "PhilipsPhaseNumber",
    "FrameReferenceTime",
)

# Where a frame lies in the patient, and how large its pixels are
GEOMETRY = (
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "SpacingBetweenSlices",
    "GridFrameOffsetVector",
)
RESCALING = ("RescaleSlope", "RescaleIntercept", "DoseGridScaling")  # from stored values to physical ones
NUMBERING = ("InstanceNumber", "DimensionIndexValues")  # of a file in its series, and of a frame in its file
FRAME_TIME = ("FrameTime", "FrameTimeVector")  # either of these makes a file a movie

# The functional groups (PS3.3 C.7.6.16), in which an enhanced file keeps what a classic one has at the top, and the
# sequences within them. No other sequence is read, since one that refers to another image would give that image's
# values for the same attributes.
SEQUENCES = (
    "PixelMeasuresSequence",
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "TemporalPositionSequence",
    "CardiacSynchronizationSequence",
    "RespiratorySynchronizationSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "MultienergyCTCharacteristicsSequence",
    "MRImageFrameTypeSequence",
    "MREchoSequence",
    "MRModifierSequence",
    "MRTimingAndRelatedParametersSequence",
    "MRArterialSpinLabelingSequence",
    "MRVelocityEncodingSequence",
    "MRDiffusionSequence",
    "DiffusionGradientDirectionSequence",
    "DiffusionBMatrixSequence",
)
# Only these are read from a header.
ALL_NAMES = (
    *IMAGE_KIND,
    *ECHO_TIME,
    *DIFFUSION,
    *CONTRAST_NUMBERS,
    *CONTRAST_NAMES,
    *TEMPORAL_POSITION,
    *ACQUISITION_NUMBER,
    *ACQUISITION_TIME,
    *PHASE,
    *GEOMETRY,
    *RESCALING,
    *NUMBERING,
    *FRAME_TIME,
    *SEQUENCES,
)


@dataclass(frozen=True)
class Attributes:
    """The values that a header has for `ALL_NAMES`. A malformed value reads as absent.

    Attributes
    ----------
    values : mapping
        Each value as pydicom gives it, by the attribute's name.
    """

    values: Mapping[str, Any]

    @classmethod
    def from_dataset(cls, dataset: Any) -> Attributes:
        """Read a pydicom dataset, which is a file's top level or one item of its functional groups."""
        values = _read_private(dataset)
        names = _map_tags_to_names()
        for tag in sorted(names.keys() & dataset.keys()):
            element = dataset[tag]
            if element.is_empty:
                continue
            if names[tag] in SEQUENCES:
                values |= cls.from_dataset(element.value[0]).values
            else:
                values[names[tag]] = element.value
        return cls(values)

    def overridden_by(self, other: Attributes) -> Attributes:
        """Return the attributes of both, with the value of `other` where each has one."""
        return Attributes({**self.values, **other.values})

    def words(self, name: str) -> tuple[str, ...]:
        """Return each of an attribute's values as text."""
        value = self.values.get(name)
        if value is None:
            return ()
        if isinstance(value, bytes):  # a private attribute, stored without its type
            value = value.decode("latin-1").split("\\")
        if isinstance(value, str | int | float):
            value = [value]
        return tuple(str(each).strip(" \0") for each in value)

    def text(self, name: str) -> str:
        """Return all of an attribute's values as one text, with DICOM's backslash between them."""
        return "\\".join(self.words(name))

    def numbers(self, name: str, count: int | None = None) -> tuple[float, ...]:
        """Return an attribute's values as numbers, or an empty tuple unless all of them are finite numbers.

        If `count` is given, the tuple is also empty unless there are exactly that many.
        """
        try:
            found = tuple(float(word) for word in self.words(name))
        except ValueError:
            return ()
        if not found or count not in (None, len(found)) or not np.isfinite(found).all():
            return ()
        return found

    def number(self, *names: str) -> float:
        """Return the first number that these attributes hold, or else 0."""
        for name in names:
            if found := self.numbers(name):
                return found[0]
        return 0.0


@functools.cache
def _map_tags_to_names() -> dict[int, str]:
    tag_for_keyword = import_optional("pydicom").datadict.tag_for_keyword
    return {tag_for_keyword(name): name for name in ALL_NAMES if name not in PRIVATE.values()}


def _read_private(dataset: Any) -> dict[str, Any]:
    """Read the attributes in `PRIVATE`.

    A vendor reserves a block of 256 elements in a group by writing its name, the private creator, into the element with
    that block's number. The number varies between files, so it has to be looked up.
    """
    groups = {group for group, _, _ in PRIVATE}
    blocks = {
        (tag.group, str(dataset[tag].value).strip().upper()): tag.element
        for tag in list(dataset.keys())
        if tag.group in groups and tag.is_private_creator
    }
    values = {}
    for (group, creator, element), name in PRIVATE.items():
        if (group, creator) in blocks:
            # An element's high byte is the number of its block, and its low byte is its number within the block.
            full_element = (blocks[group, creator] << 8) | element
            # An anonymiser may have removed the attribute, or left a value of the wrong length.
            with suppress(KeyError, import_optional("pydicom").errors.BytesLengthException):
                values[name] = dataset[group, full_element].value
    return values
