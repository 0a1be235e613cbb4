"""Reading and writing how an image was acquired, in the XML of an OME-TIFF (schema 2016-06).

An `Acquisition` has two parts. `Optics` describes the objective and the light of one channel, and "facts" means a
dictionary of its fields. Among them, "immersion" is a refractive index, and "wavelength" is that of the emission. A
`PlaneLog` holds each plane's time, exposure and stage position. `read_acquisition` takes both parts from the XML, and
`add_acquisition` puts them into the XML that tifffile has written for a result. In the search paths, ``{*}`` matches
any version of the schema.
"""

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
from napari_esure.data.optics import Optics, find_common_optics
from napari_esure.io.common import to_number, to_stack_axes
from napari_esure.io.units import convert_step

SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"  # the XML namespace of what is written
# This marks the package's own annotations, which hold the facts that the schema has no attribute for.
ANNOTATION_NAMESPACE = "napari-esure/optics"
UNCALIBRATED = "reference frame"  # the schema's default unit for a position, which has no known size

# The attributes of an Objective, by the field of Optics that each holds
OBJECTIVE_ATTRIBUTES = {
    "na": "LensNA",
    "magnification": "NominalMagnification",
    "medium": "Immersion",
    "objective": "Model",
}
# The attributes of a Channel that hold one of the schema's words, by the field of Optics
WORD_ATTRIBUTES = {"mode": "AcquisitionMode", "illumination": "IlluminationType", "contrast": "ContrastMethod"}
# The attributes of a Channel that hold a length, each with the unit that both the schema and Optics have by default
LENGTH_ATTRIBUTES = {
    "wavelength": ("EmissionWavelength", "nm"),
    "excitation": ("ExcitationWavelength", "nm"),
    "pinhole_diameter": ("PinholeSize", MICROMETRE),
}
# The attributes of a Plane, by the quantity of a PlaneLog that each holds
TIME_ATTRIBUTES = {"time": "DeltaT", "exposure": "ExposureTime"}
POSITION_ATTRIBUTES = {"x": "PositionX", "y": "PositionY", "z": "PositionZ"}
# The attributes of a StageLabel, which gives the position of the image as a whole
STAGE_LABEL_ATTRIBUTES = {"x": "X", "y": "Y", "stage_z": "Z"}


def read_acquisition(root: Element, image: Element, axes: str, shape: Sequence[int]) -> Acquisition:
    """Read the acquisition of an image, to which tifffile gives these axes and this shape."""
    objective = _read_objective(root, image)
    channels = image.iterfind("{*}Pixels/{*}Channel")
    optics = [Optics.from_metadata(**(objective | _read_channel(root, channel))) for channel in channels]
    return Acquisition(optics or [Optics.from_metadata(**objective)], _read_planes(image, axes, shape))


def _read_objective(root: Element, image: Element) -> dict[str, Any]:
    """Read the facts of the objective that the image names, or else of the instrument's only objective."""
    settings = next((found.attrib for found in image.iterfind("{*}ObjectiveSettings")), {})
    lenses = [found.attrib for found in root.iterfind("{*}Instrument/{*}Objective")]
    lenses = [lens for lens in lenses if settings.get("ID") in (None, lens.get("ID"))]
    lens = lenses[0] if len(lenses) == 1 else {}
    facts = {name: lens.get(attribute) for name, attribute in OBJECTIVE_ATTRIBUTES.items()}
    if facts["medium"] in (None, "Multi", "Other"):  # the settings may say which medium was used
        facts["medium"] = settings.get("Medium", facts["medium"])
    return facts | {"immersion": settings.get("RefractiveIndex")}


def _read_channel(root: Element, channel: Element) -> dict[str, Any]:
    """Read a channel's facts from its attributes, its light source, and this package's annotations."""
    facts: dict[str, Any] = {name: channel.get(attribute) for name, attribute in WORD_ATTRIBUTES.items()}
    for name, (attribute, unit) in LENGTH_ATTRIBUTES.items():
        facts[name] = _read_length(channel, attribute, default_unit=unit, unit=unit)
    for source in channel.iterfind("{*}LightSourceSettings"):
        if not facts["excitation"] > 0:  # it is NaN if it is absent
            facts["excitation"] = _read_laser(root, source)
    linked = {link.get("ID") for link in channel.iterfind("{*}AnnotationRef")}
    own_annotations = f"{{*}}StructuredAnnotations/{{*}}MapAnnotation[@Namespace='{ANNOTATION_NAMESPACE}']"
    for annotation in root.iterfind(own_annotations):
        if annotation.get("ID") in linked:
            facts |= {entry.get("K", ""): entry.text for entry in annotation.iterfind("{*}Value/{*}M")}
    return facts


def _read_laser(root: Element, settings: Element) -> float:
    """Read the wavelength that a channel's light source was set to, or else the laser's fixed wavelength."""
    lasers = [laser for laser in root.iterfind("{*}Instrument/{*}Laser") if laser.get("ID") == settings.get("ID")]
    for element in (settings, *lasers):
        wavelength = _read_length(element, "Wavelength", default_unit="nm", unit="nm")
        if wavelength > 0:
            return wavelength
    return math.nan


def _read_length(element: Element, attribute: str, default_unit: str, unit: str) -> float:
    """Read a length and convert it to `unit`. It is NaN if it is absent or cannot be converted.

    `default_unit` is the unit that the length has if the XML names none.
    """
    stated_unit = element.get(f"{attribute}Unit", default_unit)
    return to_number(element.get(attribute)) * _find_unit_ratio("X", stated_unit, unit)


def _read_seconds(element: Element, attribute: str) -> float:
    """Read a time in seconds, or NaN if it is absent or cannot be converted."""
    stated_unit = element.get(f"{attribute}Unit", "s")
    return to_number(element.get(attribute)) * _find_unit_ratio("T", stated_unit, "s")


@functools.lru_cache  # a long movie asks for the same ratio for every plane
def _find_unit_ratio(axis: str, old_unit: str, new_unit: str) -> float:
    """Return the factor between two units of time (for the axis T) or of length, or NaN if either is unknown."""
    if old_unit == new_unit:
        return 1.0
    old_size = convert_step(axis, 1, old_unit)
    new_size = convert_step(axis, 1, new_unit)
    return old_size / new_size if old_size and new_size else math.nan


def _read_planes(image: Element, axes: str, shape: Sequence[int]) -> PlaneLog:
    """Read each plane's time and position. A position that a plane lacks is that of the image's stage label."""
    planes = image.findall("{*}Pixels/{*}Plane")
    label = next(image.iterfind("{*}StageLabel"), Element("StageLabel"))
    unit = _choose_position_unit(planes, label)
    values: dict[str, Any] = {
        name: _read_length(label, attribute, UNCALIBRATED, unit) for name, attribute in STAGE_LABEL_ATTRIBUTES.items()
    }
    # One entry for each plane: Y, X and the colour samples (S) lie within a plane.
    grid_shape = [1 if axis in "YXS" else size for axis, size in zip(axes, shape, strict=True)]
    plane_counts = _count_planes(next(image.iterfind("{*}Pixels"), Element("Pixels")))
    if set(axes) <= set("TZCYXS"):  # Micro-Manager's axes may be in another order than the XML's
        plane_counts = {axis: plane_counts[axis] for axis in sorted(plane_counts, key=axes.find)}
    if planes and math.prod(plane_counts.values()) == math.prod(grid_shape):
        plane_numbers = _number_planes(planes, plane_counts)
        for name, attribute in (TIME_ATTRIBUTES | POSITION_ATTRIBUTES).items():
            if name in TIME_ATTRIBUTES:
                stated = np.array([_read_seconds(plane, attribute) for plane in planes])
            else:
                stated = np.array([_read_length(plane, attribute, UNCALIBRATED, unit) for plane in planes])
            is_valid = np.isfinite(stated) & (plane_numbers >= 0)
            by_plane = np.full(math.prod(grid_shape), values.get(name, math.nan))
            by_plane[plane_numbers[is_valid]] = stated[is_valid]
            values[name] = by_plane.reshape(grid_shape)
    return PlaneLog.from_values(to_stack_axes(axes), shape, values, unit)


def _choose_position_unit(planes: Sequence[Element], label: Element) -> str:
    """Return micrometres if the first plane or the stage label names a unit of length, and else `UNCALIBRATED`."""
    stated_units = [label.get(f"{attribute}Unit") for attribute in STAGE_LABEL_ATTRIBUTES.values()]
    if planes:
        stated_units += [planes[0].get(f"{attribute}Unit") for attribute in POSITION_ATTRIBUTES.values()]
    return MICROMETRE if any(convert_step("X", 1, unit) for unit in stated_units) else UNCALIBRATED


def _count_planes(pixels: Element) -> dict[str, int]:
    """Count the planes along T, Z and C, with the slowest axis first. OME counts any further axis within these."""
    fastest_first = pixels.get("DimensionOrder", "XYZCT")[len("XY") :]
    counts = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in reversed(fastest_first)}
    # SizeC counts red, green and blue separately, but they share a plane.
    sample_count = next((int(channel.get("SamplesPerPixel", 1)) for channel in pixels.iterfind("{*}Channel")), 1)
    counts["C"] //= max(sample_count, 1)
    return counts


def _number_planes(planes: Sequence[Element], plane_counts: Mapping[str, int]) -> Array:
    """Return the index of each plane in the order of storage, or -1 for one that lies outside the image."""
    indices = np.array([[_read_index(plane, axis) for plane in planes] for axis in plane_counts])  # (axis, plane)
    shape = tuple(plane_counts.values())
    sizes = np.array(shape)[:, np.newaxis]
    is_inside = ((indices >= 0) & (indices < sizes)).all(axis=0)
    # Clipping only keeps NumPy from raising for the planes outside, which then get -1.
    return np.where(is_inside, np.ravel_multi_index(tuple(indices), shape, mode="clip"), -1)


def _read_index(plane: Element, axis: str) -> int:
    text = plane.get(f"The{axis}", "0")
    return int(text) if text.isdecimal() else -1


def add_acquisition(xml: str | bytes, acquisition: Acquisition) -> bytes:
    """Add the acquisition to tifffile's XML for one image. The log's planes must be in the order of storage."""
    root = parse_own_xml(xml)
    (image,) = root.iterfind("Image")
    (pixels,) = image.iterfind("Pixels")

    # The schema has one objective for an image, so it gets the facts that all channels share. The other facts are
    # written with each channel.
    shared_facts = find_common_optics(acquisition.optics).facts
    objective = {
        name: value for name, value in shared_facts.items() if name in OBJECTIVE_ATTRIBUTES or name == "immersion"
    }
    # The schema fixes the order of the elements, and these come just before Pixels.
    before_pixels = _add_objective(root, image, objective) + _make_stage_label(acquisition.planes)
    pixels_position = list(image).index(pixels)
    image[pixels_position:pixels_position] = before_pixels
    for channel, optics in zip(pixels.findall("Channel"), acquisition.optics, strict=True):
        _add_channel(root, channel, {name: value for name, value in optics.facts.items() if name not in objective})
    pixels.extend(_make_planes(acquisition.planes, _count_planes(pixels)))
    return dump_xml(root)


def parse_own_xml(xml: str | bytes) -> Element:
    """Parse the XML of a result, so that it can be amended. Its tags are given without the schema's namespace."""
    root = ElementTree.fromstring(xml)
    for element in root.iter():  # so that the schema is the default namespace, as other programs expect
        element.tag = element.tag.removeprefix(f"{{{SCHEMA}}}")
    root.set("xmlns", SCHEMA)
    return root


def dump_xml(root: Element) -> bytes:
    """Return the XML as a TIFF's description holds it, which is in ASCII."""
    return b'<?xml version="1.0" encoding="UTF-8"?>' + ElementTree.tostring(root, "us-ascii")


def _add_objective(root: Element, image: Element, facts: Mapping[str, Any]) -> list[Element]:
    """Add the instrument, and return the elements by which the image refers to it."""
    if not facts:
        return []
    instrument = Element("Instrument", ID="Instrument:0")
    attributes = {attribute: str(facts[name]) for name, attribute in OBJECTIVE_ATTRIBUTES.items() if name in facts}
    SubElement(instrument, "Objective", attributes, ID="Objective:0")
    root.insert(list(root).index(image), instrument)
    settings = Element("ObjectiveSettings", ID="Objective:0")
    if "immersion" in facts:
        settings.set("RefractiveIndex", str(facts["immersion"]))
    return [Element("InstrumentRef", ID="Instrument:0"), settings]


def _add_channel(root: Element, channel: Element, facts: Mapping[str, Any]) -> None:
    """Set the attributes of a channel, and annotate it with the facts that the schema cannot hold."""
    others = {}
    for name, value in facts.items():
        if name == "mode" and value not in OME_MODES:
            channel.set(WORD_ATTRIBUTES[name], "Other")
            others[name] = value
        elif name in WORD_ATTRIBUTES:
            channel.set(WORD_ATTRIBUTES[name], value)
        elif name in LENGTH_ATTRIBUTES:
            attribute, unit = LENGTH_ATTRIBUTES[name]
            channel.attrib |= {attribute: str(value), f"{attribute}Unit": unit}
        else:
            others[name] = value
    if others:
        _annotate_channel(root, channel, others)


def _annotate_channel(root: Element, channel: Element, facts: Mapping[str, Any]) -> None:
    """Store facts as a list of keys and values, to which the channel refers."""
    annotations = root.find("StructuredAnnotations")
    if annotations is None:
        annotations = SubElement(root, "StructuredAnnotations")
    identifier = f"Annotation:{len(annotations)}"
    annotation = SubElement(annotations, "MapAnnotation", ID=identifier, Namespace=ANNOTATION_NAMESPACE)
    entries = SubElement(annotation, "Value")
    for name, value in facts.items():
        SubElement(entries, "M", K=name).text = str(value)
    channel.insert(0, Element("AnnotationRef", ID=identifier))


def _make_stage_label(log: PlaneLog) -> list[Element]:
    """Return a list of one element with the position of the stack as a whole, or an empty list.

    The element is needed only for "stage_z", the depth of the whole stack. Each plane's element holds the other
    positions.
    """
    constants = log.adapt_to_axes("", ()).values  # with no axes, only what is the same in every plane is left
    if "stage_z" not in constants:
        return []
    label = Element("StageLabel", Name="Stage")
    for name, attribute in STAGE_LABEL_ATTRIBUTES.items():
        if name in constants:
            label.attrib |= {attribute: str(float(constants[name])), f"{attribute}Unit": log.unit}
    return [label]


def _make_planes(log: PlaneLog, plane_counts: Mapping[str, int]) -> Iterator[Element]:
    """Yield an element for each plane with its time and position, unless the log has neither."""
    columns = []
    for name, attribute in (TIME_ATTRIBUTES | POSITION_ATTRIBUTES).items():
        if name in log.values:
            unit = "s" if name in TIME_ATTRIBUTES else log.unit
            columns.append((attribute, unit, log.values[name].ravel().tolist()))
    if not columns:
        return
    for number, indices in enumerate(np.ndindex(*plane_counts.values())):
        plane = Element("Plane", {f"The{axis}": str(index) for axis, index in zip(plane_counts, indices, strict=True)})
        for attribute, unit, values in columns:
            if math.isfinite(values[number]):
                plane.attrib |= {attribute: str(values[number]), f"{attribute}Unit": unit}
        yield plane
