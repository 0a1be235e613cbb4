"""The acquisition in OME-XML (schema 2016-06): the objective, each channel's light, and the planes' log."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from napari_esure.data.acquisition import MICROMETRE, Acquisition, PlaneLog
from napari_esure.data.array_types import Array
from napari_esure.data.microscopes import OME_MODES
from napari_esure.data.optics import Optics, shared_optics
from napari_esure.io.common import known_axes, to_number
from napari_esure.io.units import step

SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
NAMESPACE = "napari-esure/optics"  # of the annotations that hold what the schema has no attribute for
UNCALIBRATED = "reference frame"  # the schema's unit for a position, unless another is named

# By each field of Optics, its attribute in the XML.
OBJECTIVE = {"na": "LensNA", "magnification": "NominalMagnification", "medium": "Immersion", "objective": "Model"}
WORDS = {"mode": "AcquisitionMode", "illumination": "IlluminationType", "contrast": "ContrastMethod"}
LENGTHS = {  # with the schema's default unit, which is also ours
    "wavelength": ("EmissionWavelength", "nm"),
    "excitation": ("ExcitationWavelength", "nm"),
    "pinhole_diameter": ("PinholeSize", MICROMETRE),
}
# By each quantity of a PlaneLog, its attribute in a Plane or in a StageLabel.
TIMES = {"time": "DeltaT", "exposure": "ExposureTime"}
POSITIONS = {"x": "PositionX", "y": "PositionY", "z": "PositionZ"}
STAGE_LABEL = {"x": "X", "y": "Y", "stage_z": "Z"}


def read_acquisition(root: Element, image: Element, axes: str, shape: Sequence[int]) -> Acquisition:
    """Read the acquisition of an image, to which tifffile gives these axes and this shape."""
    objective = _read_objective(root, image)
    channels = image.iterfind("{*}Pixels/{*}Channel")
    optics = [Optics.stated(**objective | _read_channel(root, channel)) for channel in channels]
    return Acquisition(optics or [Optics.stated(**objective)], _read_planes(image, axes, shape))


def _read_objective(root: Element, image: Element) -> dict[str, Any]:
    """Read the objective that the image names, or else the only one."""
    used = next((found.attrib for found in image.iterfind("{*}ObjectiveSettings")), {})
    lenses = [found.attrib for found in root.iterfind("{*}Instrument/{*}Objective")]
    lenses = [lens for lens in lenses if used.get("ID") in (None, lens.get("ID"))]
    lens = lenses[0] if len(lenses) == 1 else {}
    facts = {name: lens.get(attribute) for name, attribute in OBJECTIVE.items()}
    if facts["medium"] in (None, "Multi", "Other"):
        facts["medium"] = used.get("Medium", facts["medium"])
    return facts | {"immersion": used.get("RefractiveIndex")}


def _read_channel(root: Element, channel: Element) -> dict[str, Any]:
    facts: dict[str, Any] = {name: channel.get(attribute) for name, attribute in WORDS.items()}
    for name, (attribute, unit) in LENGTHS.items():
        facts[name] = _read_quantity(channel, attribute, "X", unit, unit)
    for source in channel.iterfind("{*}LightSourceSettings"):
        if not facts["excitation"] > 0:
            facts["excitation"] = _read_laser(root, source)
    linked = {link.get("ID") for link in channel.iterfind("{*}AnnotationRef")}
    for annotation in root.iterfind(f"{{*}}StructuredAnnotations/{{*}}MapAnnotation[@Namespace='{NAMESPACE}']"):
        if annotation.get("ID") in linked:
            facts |= {entry.get("K", ""): entry.text for entry in annotation.iterfind("{*}Value/{*}M")}
    return facts


def _read_laser(root: Element, settings: Element) -> float:
    """Read the wavelength that a channel's light source was set to, or else that source's own."""
    lasers = [each for each in root.iterfind("{*}Instrument/{*}Laser") if each.get("ID") == settings.get("ID")]
    wavelengths = (_read_quantity(each, "Wavelength", "X", "nm", "nm") for each in (settings, *lasers))
    return next((wavelength for wavelength in wavelengths if wavelength > 0), math.nan)


def _read_quantity(element: Element, attribute: str, axis: str, default_unit: str, unit: str) -> float:
    """Read a time (for axis T) or a length, in `unit`. It is NaN if it is absent, or cannot be converted."""
    own_unit = element.get(f"{attribute}Unit", default_unit)
    return to_number(element.get(attribute)) * _unit_ratio(axis, own_unit, unit)


@functools.lru_cache
def _unit_ratio(axis: str, old_unit: str, new_unit: str) -> float:
    if old_unit == new_unit:
        return 1.0
    old_size = step(axis, 1, old_unit)
    new_size = step(axis, 1, new_unit)
    return old_size / new_size if old_size and new_size else math.nan


def _read_planes(image: Element, axes: str, shape: Sequence[int]) -> PlaneLog:
    planes = image.findall("{*}Pixels/{*}Plane")
    label = next(image.iterfind("{*}StageLabel"), Element("StageLabel"))
    units = [plane.get(f"{name}Unit") for plane in planes[:1] for name in POSITIONS.values()]
    units += [label.get(f"{name}Unit") for name in STAGE_LABEL.values()]
    unit = MICROMETRE if any(step("X", 1, each) for each in units) else UNCALIBRATED
    values: dict[str, Any] = {
        name: _read_quantity(label, attribute, "X", UNCALIBRATED, unit) for name, attribute in STAGE_LABEL.items()
    }
    grid = [1 if axis in "YXS" else size for axis, size in zip(axes, shape, strict=True)]
    sizes = _plane_counts(next(image.iterfind("{*}Pixels"), Element("Pixels")))
    if set(axes) <= set("TZCYXS"):  # Micro-Manager's axes may be in another order than the XML's
        sizes = {axis: sizes[axis] for axis in sorted(sizes, key=axes.find)}
    if planes and math.prod(sizes.values()) == math.prod(grid):
        numbers = _number_planes(planes, sizes)
        for name, attribute in (TIMES | POSITIONS).items():
            measure = ("T", "s", "s") if name in TIMES else ("X", UNCALIBRATED, unit)
            column = np.array([_read_quantity(plane, attribute, *measure) for plane in planes])
            is_known = np.isfinite(column) & (numbers >= 0)
            table = np.full(math.prod(grid), values.get(name, math.nan))
            table[numbers[is_known]] = column[is_known]
            values[name] = table.reshape(grid)
    return PlaneLog.of(known_axes(axes), shape, values, unit)


def _plane_counts(pixels: Element) -> dict[str, int]:
    """Count the planes along T, Z and C, from the slowest axis to the fastest. Further axes are folded into these."""
    counts = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in reversed(pixels.get("DimensionOrder", "XYZCT")[2:])}
    samples = next((int(channel.get("SamplesPerPixel", 1)) for channel in pixels.iterfind("{*}Channel")), 1)
    counts["C"] //= max(samples, 1)
    return counts


def _number_planes(planes: Sequence[Element], sizes: Mapping[str, int]) -> Array:
    """Return the place of each plane in the order of storage, or -1 for one that lies outside the image."""
    texts = [[plane.get(f"The{axis}", "0") for plane in planes] for axis in sizes]
    indices = np.array([[int(text) if text.isdecimal() else -1 for text in column] for column in texts])
    shape = tuple(sizes.values())
    is_inside = ((indices >= 0) & (shape > indices.T).T).all(0)
    return np.where(is_inside, np.ravel_multi_index(tuple(indices), shape, mode="clip"), -1)


def add_acquisition(xml: str | bytes, acquisition: Acquisition) -> bytes:
    """Add the acquisition to tifffile's XML for one image. The planes' log has the order in which they are stored."""
    root = ElementTree.fromstring(xml)
    for element in root.iter():  # so that the schema is the default namespace, as other programs expect
        element.tag = element.tag.removeprefix(f"{{{SCHEMA}}}")
    root.set("xmlns", SCHEMA)
    (image,) = root.iterfind("Image")
    (pixels,) = image.iterfind("Pixels")

    objective = shared_optics(acquisition.optics).facts
    objective = {name: value for name, value in objective.items() if name in OBJECTIVE or name == "immersion"}
    before_pixels = [*_add_objective(root, image, objective), *_stage_label(acquisition.planes)]
    place = list(image).index(pixels)
    image[place:place] = before_pixels
    for channel, optics in zip(pixels.findall("Channel"), acquisition.optics, strict=True):
        _add_channel(root, channel, {name: value for name, value in optics.facts.items() if name not in objective})
    pixels.extend(_planes(acquisition.planes, _plane_counts(pixels)))
    return b'<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root, "us-ascii")


def _add_objective(root: Element, image: Element, facts: Mapping[str, Any]) -> list[Element]:
    """Add the instrument, and return the elements by which the image refers to it."""
    if not facts:
        return []
    instrument = Element("Instrument", ID="Instrument:0")
    attributes = {attribute: str(facts[name]) for name, attribute in OBJECTIVE.items() if name in facts}
    SubElement(instrument, "Objective", attributes, ID="Objective:0")
    root.insert(list(root).index(image), instrument)
    settings = Element("ObjectiveSettings", ID="Objective:0")
    if "immersion" in facts:
        settings.set("RefractiveIndex", str(facts["immersion"]))
    return [Element("InstrumentRef", ID="Instrument:0"), settings]


def _add_channel(root: Element, channel: Element, facts: Mapping[str, Any]) -> None:
    others = {}
    for name, value in facts.items():
        if name == "mode" and value not in OME_MODES:
            channel.set(WORDS[name], "Other")
            others[name] = value
        elif name in WORDS:
            channel.set(WORDS[name], value)
        elif name in LENGTHS:
            attribute, unit = LENGTHS[name]
            channel.attrib |= {attribute: str(value), f"{attribute}Unit": unit}
        else:
            others[name] = value
    if not others:
        return
    annotations = root.find("StructuredAnnotations")
    if annotations is None:
        annotations = SubElement(root, "StructuredAnnotations")
    identifier = f"Annotation:{len(annotations)}"
    entries = SubElement(SubElement(annotations, "MapAnnotation", ID=identifier, Namespace=NAMESPACE), "Value")
    for name, value in others.items():
        SubElement(entries, "M", K=name).text = str(value)
    channel.insert(0, Element("AnnotationRef", ID=identifier))


def _stage_label(log: PlaneLog) -> list[Element]:
    """Return the position of the stack as a whole, if it has one that its planes do not give."""
    whole = log.fitted("", ()).values
    if "stage_z" not in whole:
        return []
    label = Element("StageLabel", Name="Stage")
    for name, attribute in STAGE_LABEL.items():
        if name in whole:
            label.attrib |= {attribute: str(float(whole[name])), f"{attribute}Unit": log.unit}
    return [label]


def _planes(log: PlaneLog, sizes: Mapping[str, int]) -> Iterator[Element]:
    columns = [
        (attribute, "s" if name in TIMES else log.unit, log.values[name].ravel().tolist())
        for name, attribute in (TIMES | POSITIONS).items()
        if name in log.values
    ]
    if not columns:
        return
    for number, index in enumerate(np.ndindex(*sizes.values())):
        plane = Element("Plane", {f"The{axis}": str(at) for axis, at in zip(sizes, index, strict=True)})
        for attribute, unit, column in columns:
            if math.isfinite(column[number]):
                plane.attrib |= {attribute: str(column[number]), f"{attribute}Unit": unit}
        yield plane
