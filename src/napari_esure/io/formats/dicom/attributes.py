"""The attributes of a DICOM header that are read. None of them is about the patient."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_esure.io.common import import_optional

# The vendors' attributes, by group, private creator and element (PS3.5 7.8.1). The names are ours.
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
ECHO_TIME = ("EffectiveEchoTime", "EchoTime")

# Frames of one slice that differ in one of the next three groups are not a series in time.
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
CONTRAST_NAMES = (
    "PhilipsGradientAxis",
    "ASLContext",
    "PhilipsLabelType",
    "SequenceName",  # Siemens puts the diffusion weighting here too, where it survives anonymisation
    "SiemensCoil",
    "ConvolutionKernel",
)

# The frames of one slice are sorted by the next groups, in this order, and last by their instance numbers.
TEMPORAL_POSITION = ("TemporalPositionIdentifier", "TemporalPositionIndex", "TemporalPositionTimeOffset")
ACQUISITION_NUMBER = ("AcquisitionNumber", "FrameAcquisitionNumber")
ACQUISITION_TIME = ("FrameAcquisitionDateTime", "AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime")
PHASE = (
    "TriggerTime",
    "NominalCardiacTriggerDelayTime",
    "NominalPercentageOfCardiacPhase",
    "NominalPercentageOfRespiratoryPhase",
    "PhilipsPhaseNumber",
    "FrameReferenceTime",
)

GEOMETRY = (
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "SpacingBetweenSlices",
    "GridFrameOffsetVector",
)
RESCALING = ("RescaleSlope", "RescaleIntercept", "DoseGridScaling")
NUMBERING = ("InstanceNumber", "DimensionIndexValues")
FRAME_TIME = ("FrameTime", "FrameTimeVector")

# The functional groups (PS3.3 C.7.6.16), in which an enhanced file keeps what a classic one has at the top, and the
# sequences within them. No other is entered, since a reference to another image has the same attributes.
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
    """The values that a dataset has for the names above. Anything odd reads as absent."""

    values: Mapping[str, Any]

    @classmethod
    def from_dataset(cls, dataset: Any) -> Attributes:
        """Read a file's top level, or one item of its functional groups."""
        values = _read_private(dataset)
        names = _standard_names()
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
        return "\\".join(self.words(name))

    def numbers(self, name: str, count: int | None = None) -> tuple[float, ...]:
        """Return an attribute's values if they are finite numbers, and `count` in all. Otherwise return none."""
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
def _standard_names() -> dict[int, str]:
    tag_for_keyword = import_optional("pydicom").datadict.tag_for_keyword
    return {tag_for_keyword(name): name for name in ALL_NAMES if name not in PRIVATE.values()}


def _read_private(dataset: Any) -> dict[str, Any]:
    groups = {group for group, _, _ in PRIVATE}
    blocks = {
        (tag.group, str(dataset[tag].value).strip().upper()): tag.element
        for tag in list(dataset.keys())
        if tag.group in groups and tag.is_private_creator
    }
    values = {}
    for (group, creator, element), name in PRIVATE.items():
        if (group, creator) in blocks:
            # An anonymiser may have removed the attribute, or left a value of the wrong length.
            with suppress(KeyError, import_optional("pydicom").errors.BytesLengthException):
                values[name] = dataset[group, blocks[group, creator] << 8 | element].value
    return values
