"""No library writes ND2, so these files follow the layout that nd2 reads, and go through its real structures."""

import struct
import zlib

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

SIGNATURE = b"ND2 CHUNK MAP SIGNATURE 0000001!"
DATA = values(4, 3, 2, 9, 14)  # TZCYX


def variant(name, value):
    """Nikon's tagged values. A list is a level whose items have no names."""
    head = bytes([len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict | list):
        items = list(value.items()) if isinstance(value, dict) else [("", item) for item in value]
        body = b"".join(variant(*item) for item in items)
        return (
            b"\x0b" + head + struct.pack("<IQ", len(items), len(head) + 13 + len(body)) + body + bytes(8 * len(items))
        )
    if isinstance(value, str):
        return b"\x08" + head + f"{value}\0".encode("utf-16-le")
    kind, layout = {bool: (1, "?"), int: (3, "<I"), float: (6, "<d")}[type(value)]
    return bytes([kind]) + head + struct.pack(layout, value)


def chunk(name, data, name_length=4072):
    return struct.pack("<IIQ", 0x0ABECEDA, name_length, len(data)) + name.ljust(name_length, b"\0") + data


def phase(count=4, period=0.0, average=0.0):
    return {"uiCount": count, "dStart": 0.0, "dPeriod": period, "dDuration": 0.0, "dAvgPeriodDiff": average}


def write(path, *phases, data=DATA, times=True, missing=(), lossless=False, modality=None, stage=None, **claimed):
    count, depth, channels, height, width = data.shape
    phases = phases or [phase(count, 250.0)]
    slices = {"eType": 4, "uLoopPars": {"uiCount": depth, "dZStep": 0.5}}
    several = {"pPeriod": list(phases), "pPeriodValid": [1] * len(phases)}
    loop = {"eType": 8, "uLoopPars": several} if len(phases) > 1 else {"eType": 1, "uLoopPars": phases[0]}
    attributes = {"uiWidth": width, "uiWidthBytes": 2 * width * channels, "uiHeight": height, "uiComp": channels}
    attributes |= {"uiBpcInMemory": 16, "uiBpcSignificant": 16, "uiSequenceCount": count * depth}
    attributes |= {"eCompression": 0 if lossless else 2, **claimed}
    dyes = {f"a{c}": {"sDescription": f"Dye {c}", "pFluorescentProbe": {"m_sName": "Dye"}} for c in range(channels)}
    dyes["a0"]["uiColor"] = 0x0080FF
    if modality:
        dyes["a1"]["uiModalityMask"] = modality
    planes = {"uiCount": channels, "sPlaneNew": dyes}
    picture = {
        "bCalibrated": True,
        "dCalibration": 0.1,
        "sPicturePlanes": planes,
        "dObjectiveNA": 1.4,
        "dRefractIndex1": 1.515,
        "dXPos": 250.0,
        "dZPos": 40.0,
    }
    chunks = {
        b"ImageAttributesLV!": variant("SLxImageAttributes", attributes),
        b"ImageMetadataLV!": variant("SLxExperiment", loop | {"ppNextLevelEx": [slices]}),
        b"ImageMetadataSeqLV|0!": variant("SLxPictureMetadata", picture),
    }
    if times:
        chunks[b"CustomData|AcqTimesCache!"] = np.add.outer(7 + 80.0 * np.arange(count), np.arange(depth)).tobytes()
    if stage is not None:
        chunks[b"CustomData|Z!"] = stage.tobytes()
    for number, frame in enumerate(data.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)):
        if number not in missing:
            chunks[b"ImageDataSeq|%d!" % number] = bytes(8) + (zlib.compress if lossless else bytes)(frame.tobytes())
    content, listing = chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32), b""
    for name, stored in chunks.items():
        listing += name + struct.pack("<QQ", len(content), len(stored))
        content += chunk(name, stored)
    path.write_bytes(
        content + chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", listing + SIGNATURE + struct.pack("<Q", len(content)), 32)
    )
    return path


@pytest.mark.parametrize("lossless", [False, True])
def test_axes_and_calibration(tmp_path, lossless):
    stack = ne.open_stack(write(tmp_path / "a.nd2", lossless=lossless))
    assert_holds(stack, "TZCYX", DATA)
    assert stack.scale == pytest.approx({"X": 0.1, "Y": 0.1, "Z": 0.5, "T": 0.25})
    assert (stack.channels, stack.remarks) == (("Dye 0", "Dye 1"), ())
    assert stack.extras["colours"] == ("#ff8000", None)


def test_a_long_series_of_one_channel(tmp_path):
    data = values(130, 1, 1, 9, 14)
    assert_holds(ne.open_stack(write(tmp_path / "a.nd2", data=data)), "TYX", data.squeeze())


@pytest.mark.parametrize(
    ("phases", "interval"),
    [
        ([phase(period=250.0, average=300.0)], 0.25),
        ([phase(average=81.0)], 0.081),
        ([phase()], 0.08),
        ([phase(2, average=81.0), phase(2)], 0.081),
        ([phase(2), phase(2)], 0.08),
    ],
)
def test_the_measured_interval_serves_where_none_was_set(tmp_path, phases, interval):
    assert ne.open_stack(write(tmp_path / "a.nd2", *phases)).scale["T"] == pytest.approx(interval)


@pytest.mark.filterwarnings("ignore:Failed to load frame times")
def test_the_objective_is_read(tmp_path):
    stated = get_optics(ne.open_stack(write(tmp_path / "a.nd2")))
    assert [(optics.na, optics.immersion) for optics in stated] == [(1.4, 1.515)] * 2


@pytest.mark.parametrize(
    ("modality", "microscope"),
    [
        (0x201, "confocal"),
        (0x10201, "two-photon"),
        (0x1000201, "transmitted-light"),
        (0x122, "transmitted-light"),
        (0x40000401, "SoRa"),
    ],
)
def test_each_channel_has_its_own_modality(tmp_path, modality, microscope):
    first, second = get_optics(ne.open_stack(write(tmp_path / "a.nd2", modality=modality)))
    assert first.microscope == "widefield"
    assert microscope in second.microscope


def test_frames_have_their_times_and_positions(tmp_path):
    heights = 40 + 0.5 * np.tile(np.arange(3), 4)
    log = get_acquisition(ne.open_stack(write(tmp_path / "a.nd2", stage=heights))).planes.values
    assert (log["time"][2, 1, 1], log["x"][2, 1, 1], log["z"][2, 1, 1]) == pytest.approx((0.168, 250, 40.5))
    assert "z" not in get_acquisition(ne.open_stack(write(tmp_path / "b.nd2"))).planes.values


def test_no_interval_is_invented(tmp_path):
    assert "T" not in ne.open_stack(write(tmp_path / "a.nd2", phase(), times=False)).scale


def test_phases_of_different_intervals_are_remarked_on(tmp_path):
    assert "different intervals" in ne.open_stack(write(tmp_path / "a.nd2", phase(2, 5.0), phase(2, 9.0))).remarks[0]


def test_a_line_scan(tmp_path):
    assert_holds(ne.open_stack(write(tmp_path / "a.nd2", data=values(9, 1, 1, 1, 14))), "YX", values(9, 14))


def test_frames_that_would_be_zeros_are_refused(tmp_path):
    assert_refused(write(tmp_path / "a.nd2", missing=[5]), "11 of its 12 frames")
    assert_refused(write(tmp_path / "a.nd2", phase(10**9, 5.0)), "12 of its 3000000000 frames")
    assert_refused(write(tmp_path / "a.nd2", uiHeight=10**5), "0 of its 12 frames")


@pytest.mark.parametrize("check", [assert_cuts_are_refused, assert_few_stay_open, assert_any_name_serves])
def test_as_a_file(tmp_path, check):
    check(write(tmp_path / "a.nd2", data=DATA[:1]))
