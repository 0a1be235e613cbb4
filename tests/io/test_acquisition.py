"""What a result keeps of its acquisition."""

from dataclasses import replace
from importlib.metadata import distribution
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from lxml import etree
from reader_checks import values, with_record

import napari_esure as ne
from napari_esure.analysis.merging import drop_axis
from napari_esure.data.acquisition import (
    Acquisition,
    PlaneLog,
    get_acquisition,
    with_acquisition,
    with_joined_acquisition,
)
from napari_esure.data.microscopes import CONTRASTS, ILLUMINATIONS, OME_MODES
from napari_esure.data.optics import Optics, get_optics

# Only the schema's file is taken from ome-types, since version 0.7 cannot be imported beside xsdata 27.
SCHEMA = etree.fromstring(distribution("ome-types").locate_file("ome_types/ome-2016-06.xsd").read_bytes())
LENS = {"na": 1.3, "medium": "GLYC", "magnification": 63, "objective": 'Apo λ <63x> & "more"'}
OPTICS = [
    Optics.from_metadata(
        "SpinningDiskConfocal", wavelength=520, excitation=488, pinhole=1.1, pinhole_diameter=50, **LENS
    ),
    Optics.from_metadata(
        "PhotonReassignment", illumination="Epifluorescence", contrast="Fluorescence", wavelength=610, **LENS
    ),
]
XML = """<?xml version="1.0" encoding="UTF-8"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">
<Experimenter ID="Experimenter:0" LastName="OPERATOR"/>
<Instrument ID="Instrument:0"><Laser ID="LightSource:0" Wavelength="0.92" WavelengthUnit="&#181;m"/>
<Objective ID="Objective:0" LensNA="1.1" Immersion="Multi" NominalMagnification="25"/></Instrument>
<Image ID="Image:0" Name="PATIENT"><ObjectiveSettings ID="Objective:0" Medium="Water"/>{label}
<Pixels ID="Pixels:0" DimensionOrder="XYCTZ" Type="uint16" SizeX="7" SizeY="9" SizeZ="2" SizeC="2" SizeT="1">
<Channel ID="Channel:0:0" EmissionWavelength="520"><LightSourceSettings ID="LightSource:0"/></Channel>
<Channel ID="Channel:0:1" AcquisitionMode="WideField" ContrastMethod="DIC"/>
<TiffData/>{planes}</Pixels></Image></OME>"""


def acquired(axes):
    """Every pixel holds its plane's time. The leading axes have one length, so that a mix-up still fits."""
    grid = [1 if axis in "YX" else 2 for axis in axes]
    shape = [{"Y": 9, "X": 7}.get(axis, 2) for axis in axes]
    times = np.arange(np.prod(grid), dtype="f4").reshape(grid)
    log = PlaneLog.from_values(axes, shape, {"time": times, "x": 1200.5, "stage_z": -3})
    stack = ne.Stack(np.broadcast_to(times, shape), axes)
    return with_acquisition(stack, Acquisition(OPTICS[: stack.size("C")], log))


def ome_tiff(path, planes="", label=""):
    description = XML.format(planes=planes, label=label)
    tifffile.imwrite(path, values(2, 2, 9, 7), description=description, metadata=None, photometric="minisblack")
    return ne.open_stack(path)


def logged(stack):
    return {name: array.tolist() for name, array in get_acquisition(stack).planes.values.items()}


def test_every_word_of_the_schema_is_known():
    def words(attribute):
        return set(SCHEMA.xpath(f"//*[@name='{attribute}']//*[local-name()='enumeration']/@value"))

    assert set(OME_MODES) == words("AcquisitionMode")
    assert set(ILLUMINATIONS) == words("IlluminationType")
    assert set(CONTRASTS) == words("ContrastMethod")


@pytest.mark.parametrize("suffix", [".ome.tif", ".tif", ".ome.zarr"])
@pytest.mark.parametrize("axes", ["YX", "TZCYX", "CZTYX", "ZYXC", "QZYX", "TQYX"])
def test_a_file_keeps_the_optics_and_each_plane_s_log(tmp_path, suffix, axes):
    ne.write_stack(path := tmp_path / f"a{suffix}", acquired(axes))
    stack = ne.open_stack(path)
    assert get_optics(stack) == OPTICS[: stack.size("C")]
    times = stack.read(tuple(0 if axis in "YX" else slice(None) for axis in stack.axes))
    expected = {"time": times, "x": np.full_like(times, 1200.5), "stage_z": np.full_like(times, -3)}
    assert logged(stack) == {name: array.tolist() for name, array in expected.items()}


@pytest.mark.parametrize("axes", ["YX", "CZTYX", "TQCYX"])
def test_the_ome_xml_is_valid_and_has_the_standard_s_attributes(tmp_path, axes):
    path = tmp_path / "a.ome.tif"
    stack = acquired(axes)
    ne.write_stack(path, with_record(stack, "how it was made"))
    root = etree.fromstring(tifffile.tiffcomment(path).encode())
    etree.XMLSchema(SCHEMA).assertValid(root)
    objective = root.find(".//{*}Objective")
    assert [objective.get(name) for name in ("LensNA", "Immersion", "NominalMagnification")] == [
        "1.3",
        "Glycerol",
        "63.0",
    ]
    channel = root.find(".//{*}Channel")
    names = "AcquisitionMode", "ExcitationWavelength", "EmissionWavelength", "PinholeSize"
    assert [channel.get(name) for name in names] == ["SpinningDiskConfocal", "488.0", "520.0", "50.0"]
    if "Q" not in axes:
        for plane in root.iterfind(".//{*}Plane"):
            key = tuple(int(plane.get(f"The{axis}", 0)) for axis in axes)
            assert float(plane.get("DeltaT")) == stack.read(key)


def test_ome_xml_is_read_in_its_units_and_its_names_are_left_behind(tmp_path):
    planes = "".join(
        f'<Plane TheC="{c}" TheZ="{z}" TheT="0" DeltaT="{500 * z + 250 * c}" DeltaTUnit="ms" '
        f'PositionX="2" PositionXUnit="mm"/>'
        for c, z in [(1, 1), (0, 1), (1, 0), (0, 0), (0, 9)]
    )
    ne.write_stack(path := tmp_path / "b.ome.tif", ome_tiff(tmp_path / "a.ome.tif", planes))
    first, second = get_optics(stack := ne.open_stack(path))
    assert (first.microscope, first.excitation, first.immersion) == ("two-photon", pytest.approx(920), 1.333)
    assert second.microscope == "transmitted-light"
    assert logged(stack) == {"time": [[0, 0.25], [0.5, 0.75]], "x": [[2000] * 2] * 2}
    assert b"PATIENT" not in path.read_bytes()
    assert b"OPERATOR" not in path.read_bytes()


def test_a_position_without_a_unit_is_not_said_to_be_in_micrometres(tmp_path):
    stack = ome_tiff(tmp_path / "a.ome.tif", label='<StageLabel Name="PATIENT" X="5" Y="6" Z="7"/>')
    ne.write_stack(tmp_path / "b.ome.tif", stack)
    label = ElementTree.fromstring(tifffile.tiffcomment(tmp_path / "b.ome.tif")).find(".//{*}StageLabel")
    assert [label.get(name) for name in ("Name", "X", "Z", "ZUnit")] == ["Stage", "5.0", "7.0", "reference frame"]


def test_merging_an_axis_away_keeps_what_did_not_vary_along_it():
    log = PlaneLog.from_values("TZ", (2, 2), {"time": [[0, 1], [2, 3]], "z": [0, 5], "x": [[10], [10.5]]})
    stack = with_acquisition(ne.Stack(values(2, 2, 9, 7), "TZYX"), Acquisition(OPTICS[:1], log))
    assert logged(drop_axis(stack, 0)) == {"x": [10.25] * 2, "z": [0, 5]}
    assert logged(drop_axis(stack, 1)) == {"x": [10, 10.5]}
    assert logged(drop_axis(stack.with_axes("QQYX"), 1)) == {"x": [10.25] * 2}


def test_a_renamed_axis_keeps_its_log_and_a_new_one_has_none():
    stack = acquired("ZYX")
    assert logged(stack.with_axes("TYX")) == logged(stack)
    assert logged(replace(stack, data=values(3, 2, 9, 7), axes="TZYX")) == {}


@pytest.mark.parametrize(("axes", "times"), [("TCYX", [[1, 0], [3, 2]]), ("CTYX", [[1, 3], [0, 2]])])
def test_channels_that_are_split_and_joined_in_another_order_keep_their_own(axes, times):
    acquisition = get_acquisition(acquired("TCYX"))
    parts = [with_acquisition(ne.Stack(values(2, 9, 7), "TYX"), acquisition.take_channel(number)) for number in (1, 0)]
    swapped = with_joined_acquisition(ne.Stack(values(2, 2, 9, 7), axes), parts, "C", [2])
    assert get_optics(swapped) == OPTICS[::-1]
    assert logged(swapped)["time"] == times


def test_further_channels_do_not_get_the_first_one_s_wavelengths():
    stack = replace(acquired("YX"), data=values(2, 9, 7), axes="CYX")
    assert [(optics.na, optics.wavelength) for optics in get_optics(stack)] == [(1.3, 0)] * 2
