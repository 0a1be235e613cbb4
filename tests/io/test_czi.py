import struct

import imagecodecs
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
from napari_esure.io import limits
from napari_esure.io.formats.czi import pixels as czi_pixels

PIXEL_TYPES = {("u1", 1): 0, ("u2", 1): 1, ("f4", 1): 2, ("u1", 3): 3, ("u2", 3): 4}
CODECS = {
    "none": (0, lambda bgr: bgr.tobytes()),
    "lzw": (2, lambda bgr: imagecodecs.lzw_encode(bgr.tobytes())),
    "jpegxr": (4, lambda bgr: imagecodecs.jpegxr_encode(np.ascontiguousarray(bgr[..., ::-1].squeeze()), level=1.0)),
    "zstd0": (5, lambda bgr: imagecodecs.zstd_encode(bgr.tobytes())),
    "zstd1": (6, lambda bgr: b"\1" + imagecodecs.zstd_encode(bgr.tobytes())),
    "zstd1, not packed": (6, lambda bgr: b"\3\1\0" + imagecodecs.zstd_encode(bgr.tobytes())),
    "zstd1, packed": (6, lambda bgr: b"\3\1\1" + imagecodecs.zstd_encode(bgr.tobytes()[::2] + bgr.tobytes()[1::2])),
    "unknown": (100, lambda bgr: bgr.tobytes()),
}
XML = """<ImageDocument><Metadata><Information><Image>{}<Dimensions>
<Channels><Channel Name="DAPI"><Color>#FF0010FF</Color></Channel>
<Channel Name="GFP"><EmissionWavelength>509</EmissionWavelength>
<AcquisitionMode>LaserScanningConfocalMicroscopy</AcquisitionMode></Channel></Channels>
<T><Positions><Interval><Increment>0.25</Increment></Interval></Positions></T>
<S><Scenes><Scene Index="0" Name="A1"/><Scene Index="1" Name="B2"/></Scenes></S>
</Dimensions><ObjectiveSettings><ObjectiveRef Id="Objective:1"/></ObjectiveSettings></Image><Instrument><Objectives>
<Objective Id="Objective:0"><LensNA>0.3</LensNA></Objective>
<Objective Id="Objective:1"><LensNA>1.2</LensNA><Immersion>Water</Immersion></Objective>
</Objectives></Instrument></Information><Scaling><Items>
<Distance Id="X"><Value>1E-07</Value></Distance><Distance Id="Y"><Value>2E-07</Value></Distance>
<Distance Id="Z"><Value>5E-07</Value></Distance></Items></Scaling></Metadata></ImageDocument>"""
PLANE = values(12, 20)


def segment(kind, data):
    return struct.pack("<16sqq", kind, len(data) + -len(data) % 32, len(data)) + data + bytes(-len(data) % 32)


def tile(image, codec="none", pyramid=0, part=0, **dimensions):
    """`image` is YX or YXS. A dimension is its start, or its start, size and stored size."""
    bgr = np.atleast_3d(image)[..., ::-1]
    dimensions = {"X": 0, "Y": 0, **dimensions}
    sizes = {"Y": bgr.shape[0], "X": bgr.shape[1]}
    listed = b""
    for name, at in dimensions.items():
        start, size, stored = at if isinstance(at, tuple) else (at, sizes.get(name, 1), sizes.get(name, 1))
        listed += struct.pack("<4siifi", name.encode(), start, size, 0, stored)
    kind, (compression, encode) = PIXEL_TYPES[bgr.dtype.str[1:], bgr.shape[2]], CODECS[codec]

    def entry(position):
        return struct.pack("<2siqiiB5xi", b"DV", kind, position, part, compression, pyramid, len(dimensions)) + listed

    return entry, bytes(encode(bgr))


def write(path, tiles, sizes="", part=0, directory=True, notes=None):
    """As ZEN does, with the directory first: a cut then leaves it whole."""
    xml = XML.format(sizes).encode()
    metadata = segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    listing = struct.pack("<i124x", len(tiles))
    first = 544 + len(metadata) + len(segment(b"", listing + b"".join(entry(0) for entry, _ in tiles)))
    body = b""
    for number, (entry, data) in enumerate(tiles):
        note = notes[number].encode() if notes else b"<METADATA/>"
        listing += (own := entry(first + len(body)))
        body += segment(
            b"ZISRAWSUBBLOCK", (struct.pack("<iiq", len(note), 0, len(data)) + own).ljust(256, b"\0") + note + data
        )
    header = struct.pack("<ii8x16s16siqq", 1, 0, b"set", b"file", part, (544 + len(metadata)) * directory, 544)
    path.write_bytes(
        segment(b"ZISRAWFILE", header.ljust(512, b"\0")) + metadata + segment(b"ZISRAWDIRECTORY", listing) + body
    )
    return path


def planes(data, codec="none"):
    return [tile(data[t, c, z], codec, X=-7, Y=900, Z=z, C=c, T=t, B=0) for t, c, z in np.ndindex(data.shape[:3])]


def test_axes_and_calibration(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.czi", planes(data := values(3, 2, 4, 12, 20))[::-1]))
    assert_holds(stack, "TCZYX", data)
    assert stack.scale == pytest.approx({"X": 0.1, "Y": 0.2, "Z": 0.5, "T": 0.25})
    assert (stack.channels, stack.guessed, stack.remarks) == (("DAPI", "GFP"), False, ())


@pytest.mark.parametrize(
    ("codec", "dtype", "samples"),
    [
        (codec, dtype, samples)
        for codec in list(CODECS)[:-1]
        for dtype, samples in PIXEL_TYPES
        if (codec != "zstd1, packed" or dtype == "u2") and (codec, dtype) != ("jpegxr", "f4")
    ],
)
def test_compression_and_colour(tmp_path, codec, dtype, samples):
    image = values(16, 32, samples, dtype=dtype).squeeze()
    assert_holds(ne.open_stack(write(tmp_path / "a.czi", [tile(image, codec)])), "YXS"[: image.ndim], image)


def test_the_colours_of_the_display_come_before_those_of_the_acquisition(tmp_path, monkeypatch):
    tiles = planes(values(1, 2, 1, 12, 20))
    assert ne.open_stack(write(tmp_path / "a.czi", tiles)).extras["colours"] == ("#0010ff", None)
    shown = "".join(
        f"<Channel><Color>#FFFF4500</Color>{mode}</Channel>" for mode in ("<ColorMode>Palette</ColorMode>", "")
    )
    display = f"<DisplaySetting><Channels>{shown}</Channels></DisplaySetting></Metadata>"
    monkeypatch.setitem(globals(), "XML", XML.replace("</Metadata>", display))
    assert ne.open_stack(write(tmp_path / "b.czi", tiles)).extras["colours"] == (None, "#ff4500")


def test_the_optics_are_those_of_the_objective_in_use(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.czi", planes(values(1, 2, 1, 12, 20))))
    found = [(optics.na, optics.wavelength, optics.immersion, optics.microscope) for optics in get_optics(stack)]
    assert found == [(1.2, 0, 1.333, ""), (1.2, 509, 1.333, "confocal")]


@pytest.mark.parametrize(
    ("stated", "microscope"),
    [
        ("<IlluminationType>Transmitted</IlluminationType>", "transmitted-light"),
        ("<ContrastMethod>DIC</ContrastMethod>", "transmitted-light"),
        ("<ContrastMethod>MultiPhotonFluorescence</ContrastMethod>", "two-photon"),
        ("<ExcitationWavelength>920</ExcitationWavelength>", "two-photon"),
        ("<ChannelType>AiryScanSr</ChannelType>", "Airyscan"),
    ],
)
def test_a_confocal_instrument_has_other_kinds_of_channel(tmp_path, monkeypatch, stated, microscope):
    monkeypatch.setitem(globals(), "XML", XML.replace("<AcquisitionMode>", f"{stated}<AcquisitionMode>"))
    stack = ne.open_stack(write(tmp_path / "a.czi", planes(values(1, 2, 1, 12, 20))))
    assert microscope in get_optics(stack)[1].microscope


def test_a_mosaic_s_planes_have_their_centre_and_their_first_time(tmp_path):
    tiles, notes = [], []
    for t, m in np.ndindex(2, 2):
        tiles.append(tile(PLANE, T=t, M=m, X=20 * m))
        time = f"<AcquisitionTime>2019-06-27T18:33:{10 + 3 * t + m}.5000000Z</AcquisitionTime>"
        notes.append(f"<METADATA><Tags>{time}<StageXPosition>+00{100 + 2 * m}.0</StageXPosition></Tags></METADATA>")
    log = get_acquisition(ne.open_stack(write(tmp_path / "a.czi", tiles, notes=notes))).planes
    assert {name: array.tolist() for name, array in log.values.items()} == {"time": [0, 3], "x": [101, 101]}


def test_times_may_be_in_an_attachment(tmp_path):
    content = bytearray(write(path := tmp_path / "a.czi", planes(values(3, 1, 1, 12, 20))).read_bytes())
    entry = struct.pack("<2s10xq20x8s80s", b"A1", len(content), b"CZTIMS", b"TimeStamps")
    content += segment(b"ZISRAWATTACH", struct.pack("<i12x128s112xii3d", 32, entry, 32, 3, 50, 51, 54))
    struct.pack_into("<q", content, 32 + 72, len(content))
    path.write_bytes(content + segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + entry))
    assert get_acquisition(ne.open_stack(path)).planes.values["time"].tolist() == [0, 1, 4]


def test_each_scene_is_an_image(tmp_path):
    other = values(9, 7)
    path = write(tmp_path / "a.czi", [tile(other, S=1, X=10**6, Y=10**6), tile(PLANE, S=0)])
    assert ne.open_stack(path).images == ("0: A1 (12, 20)", "1: B2 (9, 7)")
    assert_holds(ne.open_stack(path), "YX", PLANE)
    assert_holds(ne.open_stack(path, image="B2"), "YX", other)


@pytest.mark.parametrize("marked", [0, 1])
def test_a_mosaic_has_its_later_tiles_on_top_and_no_pyramid(tmp_path, marked):
    small = tile(values(10, 20), pyramid=marked, X=(0, 40, 20), Y=(0, 20, 10), M=2)
    path = write(tmp_path / "a.czi", [tile(PLANE + 1, X=15, Y=5, M=1), tile(PLANE, "zstd0", M=0), small])
    expected = np.zeros((17, 35), "u2")
    expected[:12, :20], expected[5:, 15:] = PLANE, PLANE + 1
    assert_holds(ne.open_stack(path), "YX", expected)


def test_a_plane_that_is_only_stored_smaller_is_not_a_pyramid(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.czi", [tile(PLANE, Y=(0, 24, 12))]))
    assert_holds(stack, "YX", PLANE.repeat(2, 0))
    assert "another grid" in stack.remarks[0]


def test_only_the_subblocks_that_are_needed_are_decoded(tmp_path, monkeypatch):
    decoded, decode = [], czi_pixels._decode
    monkeypatch.setattr(czi_pixels, "_decode", lambda *given: decoded.append(given) or decode(*given))
    stack = ne.open_stack(write(tmp_path / "a.czi", planes(values(3, 2, 4, 12, 20), "zstd0")))
    stack.read((1, 0, 2, slice(5), slice(5)))
    assert len(decoded) == 1


def test_a_z_scan_of_one_line(tmp_path):
    stack = ne.open_stack(write(tmp_path / "a.czi", planes(data := values(3, 2, 8, 1, 20))))
    assert_holds(stack, "TCYX", data[:, :, :, 0])
    assert stack.scale == pytest.approx({"X": 0.1, "Y": 0.5, "T": 0.25})
    assert "XZ scan" in stack.remarks[0]


def test_a_line_scan_with_many_times_in_a_subblock(tmp_path):
    tiles = [tile(PLANE[t : t + 6], Y=(0, 1, 1), T=(t, 6, 6)) for t in (0, 6)]
    stack = ne.open_stack(write(tmp_path / "a.czi", tiles))
    assert_holds(stack, "YX", PLANE)
    assert stack.scale == pytest.approx({"X": 0.1})
    assert "0.25 s apart" in stack.remarks[0]


def test_an_incomplete_acquisition_is_refused(tmp_path):
    path, tiles = tmp_path / "a.czi", planes(values(2, 2, 3, 12, 20))
    assert_refused(write(path, tiles[:-1]), "11 of its 12 planes")
    assert_refused(write(path, tiles, directory=False), "no directory")
    assert_refused(
        write(path, [tile(PLANE, X=20 * m, M=m, T=t) for t, m in [(0, 0), (0, 1), (1, 0)]]), "1 of its 2 tiles"
    )


def test_a_series_that_is_shorter_than_was_planned_is_remarked_on(tmp_path):
    path = write(tmp_path / "a.czi", planes(values(2, 1, 1, 12, 20)), "<SizeT>5</SizeT>")
    assert "T a size of 5" in ne.open_stack(path).remarks[0]


def test_a_set_of_files(tmp_path):
    path = write(tmp_path / "a.czi", [tile(PLANE, Z=0), tile(0 * PLANE, Z=1, part=1)])
    assert_refused(path, "a(1).czi is missing")
    part = write(tmp_path / "a(1).czi", [tile(0 * PLANE, Z=0), tile(PLANE + 1, Z=1, part=1)], part=1)
    assert_holds(ne.open_stack(path), "ZYX", np.stack([PLANE, PLANE + 1]))
    assert ne.open_stack(path).files == (path, part)
    assert_refused(part, "part 1 of a set")


def test_what_cannot_be_read_is_named(tmp_path):
    assert_refused(write(tmp_path / "a.czi", [tile(PLANE, "unknown")]), "compression 100")
    assert_refused(write(tmp_path / "a.czi", [tile(PLANE, C=0), tile(values(12, 20, 3), C=1)]), "grey and colour")


@pytest.mark.parametrize("codec", ["none", "zstd0"])
def test_a_huge_claim_is_refused(tmp_path, codec):
    assert_refused(write(tmp_path / "a.czi", [tile(PLANE, codec, X=(0, 10**6, 0), Y=(0, 10**6, 0))]), "claims")


def test_a_subblock_too_large_to_decode_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_READ_WHOLE", 100)
    assert_refused(write(tmp_path / "a.czi", [tile(PLANE, "zstd0")]), "Each subblock")


@pytest.mark.parametrize("codec", ["none", "zstd1"])
@pytest.mark.parametrize("check", [assert_cuts_are_refused, assert_few_stay_open, assert_any_name_serves])
def test_as_a_file(tmp_path, check, codec):
    check(write(tmp_path / "a.czi", planes(values(1, 2, 2, 12, 20), codec)))
