"""The microscope makers' dialects of TIFF, written from the layouts that tifffile documents."""

import struct

import numpy as np
import pytest
import tifffile
from reader_checks import assert_holds, values

import napari_esure as ne
from napari_esure.data.optics import get_optics

BYTE, ASCII, SHORT, LONG, RATIONAL = 1, 2, 3, 4, 5


class Tiff:
    """A little-endian TIFF or BigTIFF, for layouts that tifffile does not write."""

    def __init__(self, big=False, preamble=b""):
        self.offset, self.count = ("Q", "Q") if big else ("I", "H")
        self.content = bytearray(b"II+\0\x08\0\0\0" + bytes(8) if big else b"II*\0" + bytes(4))
        self.link = len(self.content) // 2
        self.content += preamble

    def add(self, data):
        self.content += data
        return len(self.content) - len(data)

    def page(self, samples, *tags):
        """`samples` are SYX, one strip each; any more follow the last. A tag is its code, type, count and bytes."""
        count, height, width = samples.shape[-3:]
        size = height * width * samples.itemsize
        first = self.add(samples.tobytes())
        numbers = {
            256: [width],
            257: [height],
            273: first + size * np.arange(count),
            278: [height],
            279: [size] * count,
        }
        shorts = {258: [8 * samples.itemsize] * count, 259: [1], 262: [1], 277: [count], 284: [1 + (count > 1)]}
        shorts[339] = [1 + (samples.dtype.kind == "i")] * count
        tags = [*tags, *((code, LONG, len(v), np.array(v, "<u4").tobytes()) for code, v in numbers.items())]
        tags += [(code, SHORT, len(v), np.array(v, "<u2").tobytes()) for code, v in shorts.items()]
        room, directory = struct.calcsize(self.offset), struct.pack(f"<{self.count}", len(tags))
        for code, kind, length, data in sorted(tags):
            value = data if len(data) <= room else struct.pack(f"<{self.offset}", self.add(data))
            directory += struct.pack(f"<HH{self.offset}{room}s", code, kind, length, value)
        struct.pack_into(f"<{self.offset}", self.content, self.link, self.add(directory + bytes(room)))
        self.link = len(self.content) - room

    def opened(self, path):
        path.write_bytes(self.content)
        return ne.open_stack(path)


def text(code, value):
    return code, ASCII, len(value) + 1, value.encode() + b"\0"


def lsm(path, data, scan_type, **more_fields):
    """`data` are TZCYX. Each plane is followed by its thumbnail."""
    tiff, (times, depth, channels, height, width) = Tiff(), data.shape
    names = b"".join(struct.pack("<I", 4) + f"Ch{c}\0".encode() for c in range(channels))
    colours = struct.pack("<6I16x", 40 + 4 * channels + len(names), channels, channels, 40, 40 + 4 * channels, 0)
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    fields = {"MagicNumber": 0x0400494C, "StructureSize": info.nbytes, "ScanType": scan_type, "DataType": 2}
    fields |= {"DimensionX": width, "DimensionY": height, "DimensionZ": depth, "DimensionChannels": channels}
    fields |= {"DimensionTime": times, "VoxelSizeX": 1e-7, "VoxelSizeY": 2e-7, "VoxelSizeZ": 5e-7}
    fields |= {"TimeIntervall": 0.25, "OffsetChannelColors": tiff.add(colours + bytes(4 * channels) + names)}
    for name, value in (fields | more_fields).items():
        info[name] = value
    planes = data.transpose(0, 3, 2, 1, 4) if height == 1 else data  # the rows of a Z scan's page are its slices
    for number, plane in enumerate(planes.reshape(-1, *planes.shape[2:])):
        tiff.page(plane, (254, LONG, 1, bytes(4)), *[(34412, BYTE, info.nbytes, info.tobytes())] * (number == 0))
        tiff.page(np.zeros((3, 4, 4), "u1"), (254, LONG, 1, struct.pack("<I", 1)))
    return tiff.opened(path)


@pytest.mark.parametrize(
    ("shape", "scan_type", "axes"),
    [((4, 5, 3), 6, "TZCYX"), ((1, 5, 3), 0, "ZCYX"), ((4, 1, 1), 3, "TYX"), ((1, 1, 4), 0, "CYX")],
)
def test_lsm(tmp_path, shape, scan_type, axes):
    stack = lsm(tmp_path / "a.lsm", data := values(*shape, 12, 20), scan_type)
    assert_holds(stack, axes, data.squeeze())
    assert stack.scale == pytest.approx(
        {a: s for a, s in {"X": 0.1, "Y": 0.2, "Z": 0.5, "T": 0.25}.items() if a in axes}
    )
    assert stack.channels == tuple(f"Ch{c}" for c in range(shape[2])) or (shape[2], stack.channels) == (1, ())
    assert stack.images == ()


@pytest.mark.parametrize(("flag", "expected"), [(0, None), (1, (1, "wavelength"))])
def test_the_channels_of_an_lsm_s_spectral_scan_are_wavelengths(tmp_path, flag, expected):
    stack = lsm(tmp_path / "a.lsm", values(1, 5, 9, 12, 20), scan_type=0, SpectralScan=flag)
    assert (stack.axes, stack.spectral_axis) == ("ZCYX", expected)


def test_an_lsm_s_tracks_give_the_optics(tmp_path, monkeypatch):
    detectors = [
        {"Acquire": 1, "ChannelName": "Ch2", "FilterName": "BP 500-540"},
        {"Acquire": 0, "ChannelName": "Ch3"},
        {"Acquire": 1, "ChannelName": "Ch4", "FilterName": "LP 560"},
        {"Acquire": 1, "ChannelName": "ChD", "FilterName": " "},
    ]
    lasers = [{"Wavelength": 488}, {"Wavelength": 543}]
    track = {"Acquire": 1, "DetectionChannels": detectors, "IlluminationChannels": lasers}
    scan = {"ScanInformation": {"Objective": "C-Apochromat 40x/1.2 W corr", "Tracks": [track]}}
    header = property(lambda file: file.pages.first.tags.valueof("CZ_LSMINFO") | scan)
    monkeypatch.setattr(tifffile.TiffFile, "lsm_metadata", header)
    green, red, transmitted = get_optics(lsm(tmp_path / "a.lsm", values(1, 1, 3, 12, 20), 0))
    assert (green.na, green.immersion, green.excitation, green.wavelength) == (1.2, 1.333, 488, 520)
    assert (red.excitation, red.wavelength) == (0, 0)
    assert (green.microscope, transmitted.microscope) == ("confocal", "transmitted-light")


def test_an_lsm_z_scan_of_one_line(tmp_path):
    stack = lsm(tmp_path / "a.lsm", data := values(1, 12, 3, 1, 20), 1)
    assert_holds(stack, "CYX", data.squeeze().swapaxes(0, 1))
    assert stack.scale == pytest.approx({"X": 0.1, "Y": 0.5})


def stk(path, data, distance, interval, unit="um", calibrated=1):
    """One page stands for all the planes. `distance` is in tenths of the unit, and `interval` in milliseconds."""
    tiff = Tiff()
    x, y = (tiff.add(struct.pack("<II", tenths, 10)) for tenths in (1, 2))
    name = tiff.add(struct.pack("<I", len(unit) + 1) + unit.encode() + b"\0")
    settings = struct.pack("<8I", 3, calibrated, 4, x, 5, y, 6, name)
    planes = np.array([(distance, 10, 2459000, 1000 + interval * n, 2459000, 0) for n in range(len(data))], "<u4")
    tiff.page(data[:, None], (33628, LONG, 4, settings), (33629, RATIONAL, len(data), planes.tobytes()))
    return tiff.opened(path)


@pytest.mark.parametrize(("unit", "micrometres"), [("um", 1), ("nm", 1e-3)])
def test_a_metamorph_z_stack(tmp_path, unit, micrometres):
    stack = stk(tmp_path / "a.stk", data := values(5, 12, 20), 5, 40, unit)
    assert_holds(stack, "ZYX", data)
    assert [stack.scale[axis] for axis in "XY"] == pytest.approx([0.1 * micrometres, 0.2 * micrometres])
    assert unit != "um" or stack.scale["Z"] == 0.5


def test_a_metamorph_time_series(tmp_path):
    stack = stk(tmp_path / "a.stk", data := values(5, 12, 20), 0, 40)
    assert_holds(stack, "TYX", data)
    assert stack.scale == pytest.approx({"X": 0.1, "Y": 0.2, "T": 0.04})


def test_a_metamorph_calibration_that_is_switched_off(tmp_path):
    assert "X" not in stk(tmp_path / "a.stk", values(5, 12, 20), 5, 40, calibrated=0).scale


SCANIMAGE = [((3, 4, 2), "ZTCYX"), ((1, 12, 2), "TCYX"), ((1, 12, 1), "TYX"), ((9, 1, 1), "ZYX")]


def assert_scanimage(stack, axes, data):
    assert_holds(stack, axes, data.squeeze())
    assert stack.scale == pytest.approx({axis: step for axis, step in {"Z": 2, "T": 0.125}.items() if axis in axes})


@pytest.mark.parametrize(("shape", "axes"), SCANIMAGE)
def test_scanimage_3(tmp_path, shape, axes):
    settings = {"numberOfZSlices": shape[0], "numberOfFrames": shape[1], "frameRate": 8, "zStepSize": -2}
    settings |= {f"savingChannel{number}": int(number <= shape[2]) for number in range(1, 5)}
    description = "".join(f"state.acq.{name}={value}\r" for name, value in settings.items())
    tiff, data = Tiff(), values(*shape, 12, 20)
    for plane in data.reshape(-1, 1, 12, 20):
        tiff.page(plane, text(270, description))
    assert_scanimage(tiff.opened(tmp_path / "a.tif"), axes, data)


def scanimage(path, data, **changes):
    """The settings come before the first page, and again in each."""
    slices, frames, channels = data.shape[:3]
    settings = {
        "hChannels.channelSave": "[1;3]" if channels == 2 else "1",
        "hChannels.channelName": "{'GCaMP' 'unused' 'tdTomato' 'spare'}",
        "hRoiManager.scanFrameRate": 8,
        "hScan2D.logAverageFactor": 1,
        "hStackManager.framesPerSlice": frames if slices > 1 else "Inf",
        "hStackManager.numSlices": slices,
        "hStackManager.stackZStepSize": 2,
    }
    static = "".join(f"SI.{name} = {value}\n" for name, value in (settings | changes).items())
    tiff = Tiff(big=True, preamble=struct.pack("<4I", 117637889, 3, len(static) + 1, 0) + static.encode() + b"\0")
    for number, plane in enumerate(data.reshape(-1, 1, *data.shape[3:])):
        tiff.page(plane, text(270, f"frameNumbers = {number // channels + 1:9}\n"), text(305, static))
    return tiff.opened(path)


@pytest.mark.parametrize(("shape", "axes"), SCANIMAGE)
def test_recent_scanimage(tmp_path, shape, axes):
    assert_scanimage(scanimage(tmp_path / "a.tif", data := values(*shape, 12, 20, dtype="i2")), axes, data)


def test_scanimage_is_a_two_photon_microscope(tmp_path):
    stack = scanimage(tmp_path / "a.tif", values(1, 4, 2, 12, 20, dtype="i2"))
    assert [optics.microscope for optics in get_optics(stack)] == ["two-photon"] * 2


def test_scanimage_names_the_channels_that_it_saved(tmp_path):
    assert scanimage(tmp_path / "a.tif", values(1, 4, 2, 12, 20, dtype="i2")).channels == ("GCaMP", "tdTomato")
