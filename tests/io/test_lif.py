import struct

import liffile
import numpy as np
import pytest
from reader_checks import (
    assert_any_name_serves,
    assert_cuts_are_refused,
    assert_few_stay_open,
    assert_holds,
    assert_refused,
    values,
)

import napari_esure as ne
from napari_esure.data.acquisition import get_acquisition
from napari_esure.data.optics import get_optics

DIMENSIONS = {"X": (1, 1e-7, "m"), "Y": (2, 2e-7, "m"), "Z": (3, -5e-7, "m"), "T": (4, 0.25, "s"), "Q": (5, 1e-8, "m")}
SCALE = {"X": 0.1, "Y": 0.2, "Z": 0.5, "T": 0.25}


def element(number, axes, data, hardware="", **claimed):
    """`data` are as they are stored, so S is BGR. `claimed` overrides the sizes."""
    sizes, strides = dict(zip(axes, data.shape, strict=True)) | claimed, dict(zip(axes, data.strides, strict=True))
    channels = "".join(
        f'<ChannelDescription DataType="{int(data.dtype.kind == "f")}" ChannelTag="{3 - s if "S" in axes else 0}" '
        f'Resolution="{12 if data.itemsize == 2 else 8 * data.itemsize}" NameOfMeasuredQuantity="" Min="0" Max="1" '
        f'Unit="" LUTName="{"Glow" if c else "Cyan"}" IsLUTInverted="0" BitInc="0" '
        f'BytesInc="{c * strides.get("C", 0) + s * data.itemsize}"/>'
        for c, s in np.ndindex(sizes.get("C", 1), sizes.get("S", 1))
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{code}" NumberOfElements="{sizes[axis]}" Origin="0" '
        f'Length="{step * (sizes[axis] - 1)}" Unit="{unit}" BitInc="0" BytesInc="{strides[axis]}"/>'
        for axis, (code, step, unit) in DIMENSIONS.items()
        if axis in axes
    )
    return (
        f'<Element Name="Series{number}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
        f"<Dimensions>{dimensions}</Dimensions></ImageDescription>{hardware}</Image></Data>"
        f'<Memory Size="{data.nbytes}" MemoryBlockID="MemBlock_{number}"/></Element>'
    )


def write(path, *images, **claimed):
    elements = "".join(element(number, *image, **claimed) for number, image in enumerate(images))
    project = f'<Element Name="a"><Children>{elements}</Children></Element>'
    xml = f'<LMSDataContainerHeader Version="2">{project}</LMSDataContainerHeader>'
    content = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    for number, (_, data, *_) in enumerate(images):
        name = f"MemBlock_{number}"
        content += struct.pack("<IIBQBI", 0x70, 2 * len(name) + 14, 0x2A, data.nbytes, 0x2A, len(name))
        content += name.encode("utf-16-le") + data.tobytes()
    path.write_bytes(content)
    return path


def image(axes, dtype="u2"):
    return values(*({"T": 5, "Z": 6, "C": 2, "Q": 4, "Y": 9, "X": 14, "S": 3}[axis] for axis in axes), dtype=dtype)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("axes", ["YX", "TZCYX", "CTZYX", "ZYCX", "YZX", "QZYX", "ZYXS", "CYXS"])
def test_any_stored_order(tmp_path, axes, dtype):
    path = write(tmp_path / "a.lif", (axes, stored := image(axes, dtype)))
    stack = ne.open_stack(path)
    assert_holds(stack, axes, expected := stored[..., ::-1] if "S" in axes else stored)
    assert (stack.scale, stack.remarks) == (pytest.approx({a: SCALE[a] for a in axes if a in SCALE}), ())
    np.testing.assert_array_equal(liffile.imread(path), expected)  # so the file is as its library understands it


@pytest.mark.parametrize(
    ("stored", "axes", "scale"),
    [
        ("ZX", "YX", {"Y": 0.5}),
        ("ZCX", "YCX", {"Y": 0.5}),
        ("TCZX", "TCYX", {"Y": 0.5, "T": 0.25}),
        ("CTX", "CYX", {}),
        ("QX", "YX", {}),
    ],
)
def test_the_slow_axis_of_a_line_scan_is_y(tmp_path, stored, axes, scale):
    stack = ne.open_stack(write(tmp_path / "a.lif", (stored, image(stored))))
    assert_holds(stack, axes, image(stored))
    assert stack.scale == pytest.approx({"X": 0.1, **scale})
    assert f"{stored[axes.index('Y')]} axis is read as Y" in stack.remarks[0]


def test_a_line_scan_may_list_a_single_row(tmp_path):
    assert_holds(ne.open_stack(write(tmp_path / "a.lif", ("ZYX", values(6, 1, 14)))), "YX", values(6, 14))


def test_a_sequential_scan_s_channels_have_the_bands_of_their_detectors(tmp_path):
    bands = '<MultiBand Channel="1" LeftWorld="500" RightWorld="540"/>'
    bands += '<MultiBand Channel="2" LeftWorld="600" RightWorld="700"/>'
    steps = "".join(
        f'<Step><Spectro>{bands}</Spectro><DetectorList><Detector Channel="{on}" IsActive="1"/>'
        f'<Detector Channel="{3 - on}" IsActive="0"/></DetectorList></Step>'
        for on in (2, 1)
    )
    hardware = (
        '<Attachment Name="HardwareSetting" DataSourceTypeName="Confocal">'
        '<ATLConfocalSettingDefinition NumericalAperture="1.3" Immersion="GLYC" RefractionIndex="0" PinholeAiry="2"/>'
        f"<LDM_Block_Sequential><LDM_Block_Sequential_List>{steps}</LDM_Block_Sequential_List></LDM_Block_Sequential>"
        "</Attachment>"
    )
    stack = ne.open_stack(write(tmp_path / "a.lif", ("CYX", image("CYX"), hardware)))
    found = [(each.na, each.wavelength, each.immersion, each.microscope, each.pinhole) for each in get_optics(stack)]
    assert found == [(1.3, wavelength, 1.46, "confocal", 2) for wavelength in (650, 520)]


def lasers(source, *lines, power=30):
    listed = "".join(f'<LaserLineSetting LaserLine="{line}" IntensityDev="{power}"/>' for line in lines)
    return f'<Aotf LightSourceName="{source}">{listed}</Aotf>'


def confocal(tmp_path, inner="", attributes="", second='Channel="2"', axes="CYX", more=""):
    """Two detectors at once, whose bands are 500 to 540 and 600 to 700 nm."""
    hardware = (
        '<Attachment Name="HardwareSetting" DataSourceTypeName="Confocal">'
        f'<ATLConfocalSettingDefinition NumericalAperture="1.3" {attributes}>{inner}<Spectro>'
        '<MultiBand Channel="1" LeftWorld="500" RightWorld="540"/>'
        '<MultiBand Channel="2" LeftWorld="600" RightWorld="700"/></Spectro>'
        f'<DetectorList><Detector Channel="1" IsActive="1"/><Detector {second} IsActive="1"/></DetectorList>'
        f"</ATLConfocalSettingDefinition></Attachment>{more}"
    )
    return ne.open_stack(write(tmp_path / "a.lif", (axes, image(axes), hardware)))


def test_each_band_has_the_longest_laser_below_it(tmp_path):
    stack = confocal(tmp_path, lasers("Visible", 405, 488, 561) + lasers("WLL", 495, 594, power=0))
    assert [optics.excitation for optics in get_optics(stack)] == [488, 561]


def test_the_pinhole_is_in_airy_units_of_each_channel(tmp_path):
    stack = confocal(tmp_path, attributes='PinholeAiry="1" EmissionWavelengthForPinholeAiryCalculation="580"')
    assert [optics.pinhole for optics in get_optics(stack)] == pytest.approx([580 / 520, 580 / 650])


MULTIPHOTON = (
    '<ShutterList><Shutter LightSourceName="MP" IsActive="{}"/></ShutterList>'
    '<LaserArray><Laser LightSourceName="MP" Wavelength="920"/></LaserArray>'
)


@pytest.mark.parametrize(
    ("setting", "microscopes"),
    [
        ({"attributes": 'IsSTEDActive="1"'}, ["STED"] * 2),
        ({"inner": lasers("STED 775", 775)}, ["STED"] * 2),
        ({"inner": lasers("STED 775", 775), "attributes": 'IsSTEDActive="0"'}, ["confocal"] * 2),
        ({"inner": lasers("STED 775", 775, power=0), "attributes": 'IsSTEDActive="1"'}, ["confocal"] * 2),
        ({"attributes": 'IsSTEDActive="1"', "axes": "YX"}, ["STED"]),
        ({"inner": lasers("MP", 920)}, ["two-photon"] * 2),
        ({"inner": MULTIPHOTON.format(1)}, ["two-photon"] * 2),
        ({"inner": MULTIPHOTON.format(0)}, ["confocal"] * 2),
        ({"second": 'Channel="100" ScanType="TLD"'}, ["confocal", "transmitted-light"]),
        ({"second": 'Channel="100" ScanType="TLD"', "axes": "YX"}, ["undetermined"]),
    ],
)
def test_a_confocal_instrument_has_other_kinds_of_channel(tmp_path, setting, microscopes):
    assert [optics.microscope for optics in get_optics(confocal(tmp_path, **setting))] == microscopes


def test_a_camera_s_channel_may_be_transmitted_light(tmp_path):
    channels = "".join(f'<WideFieldChannelInfo ContrastingMethodName="{name}"/>' for name in ("FLUO", "TL-PH"))
    setting = f'<ATLCameraSettingDefinition NumericalAperture="0.8">{channels}</ATLCameraSettingDefinition>'
    hardware = f'<Attachment Name="HardwareSetting" DataSourceTypeName="Camera">{setting}</Attachment>'
    stack = ne.open_stack(write(tmp_path / "a.lif", ("CYX", image("CYX"), hardware)))
    assert [optics.microscope for optics in get_optics(stack)] == ["widefield", "transmitted-light"]


def test_a_sweep_of_the_emission_has_no_one_wavelength(tmp_path):
    assert [optics.wavelength for optics in get_optics(confocal(tmp_path, axes="QCYX"))] == [0, 0]


def test_planes_have_their_times_and_positions(tmp_path):
    ticks = " ".join(f"{132_000_000_000_000_000 + 5_000_000 * number:x}" for number in range(12))  # of 100 ns
    stack = confocal(
        tmp_path, attributes='StagePosX="0.035"', axes="ZCYX", more=f"<TimeStampList>{ticks}</TimeStampList>"
    )
    log = get_acquisition(stack).planes.values
    np.testing.assert_allclose(log["time"], 0.5 * np.arange(12).reshape(6, 2))
    np.testing.assert_allclose(log["z"][:, 1], -0.5 * np.arange(6))
    np.testing.assert_allclose(log["x"], 35000)


def test_padded_rows(tmp_path):
    assert_holds(ne.open_stack(write(tmp_path / "a.lif", ("ZYX", image("ZYX")), X=13)), "ZYX", image("ZYX")[..., :13])


def test_each_series_is_an_image(tmp_path):
    path = write(tmp_path / "a.lif", ("CYX", image("CYX")), ("ZX", image("ZX")))
    assert ne.open_stack(path).images == ("0: Series0 (2, 9, 14)", "1: Series1 (6, 14)")
    assert_holds(ne.open_stack(path, image="Series1"), "YX", image("ZX"))


@pytest.mark.parametrize("planes", [7, 10**9])
def test_more_planes_than_are_stored_are_refused(tmp_path, planes):
    assert_refused(write(tmp_path / "a.lif", ("ZYX", image("ZYX")), ("YX", values(99, 99)), Z=planes), "incomplete")


@pytest.mark.parametrize("check", [assert_cuts_are_refused, assert_few_stay_open, assert_any_name_serves])
def test_as_a_file(tmp_path, check):
    check(write(tmp_path / "a.lif", ("ZCYX", image("ZCYX"))))


def test_a_lookup_table_that_is_a_ramp_gives_a_colour(tmp_path):
    assert ne.open_stack(write(tmp_path / "a.lif", ("CYX", image("CYX")))).extras["colours"] == ("#00ffff", None)


@pytest.mark.parametrize(("dim_id", "kind"), [(5, "wavelength"), (9, "wavelength"), (10, None)])
@pytest.mark.parametrize("axes", ["QYX", "ZQCYX", "CYQX", "TQX"])
def test_a_scan_of_emission_or_excitation_is_spectral_and_a_mosaic_is_not(tmp_path, monkeypatch, axes, dim_id, kind):
    monkeypatch.setitem(DIMENSIONS, "Q", (dim_id, 1e-8, "m"))
    stack = ne.open_stack(write(tmp_path / "a.lif", (axes, image(axes))))
    assert stack.spectral_axis == (kind and (axes.index("Q"), kind))
