"""Naming the axes of an image in a TIFF.

A stack's axes are T, Z, C, Y, X, S for the samples of a colour pixel, and Q for anything else. tifffile's letters need
two changes. It gives S to any pixel with several samples, though these may be channels. And it gives I or Q to a
sequence of pages whose meaning the file does not state, for which a guess is made here.

A series is tifffile's word for an image. Its kind is "shaped" if tifffile itself wrote it from an array.
"""

from typing import Any

from tifffile import EXTRASAMPLE

from napari_esure.data.axes import guess_axes
from napari_esure.data.spectral import SpectralKind
from napari_esure.io.common import to_stack_axes
from napari_esure.io.formats.tiff import geotiff, vendors

# Stand-ins for the last axes of a shape, when only the axes before them are to be guessed
PLACEHOLDER_PLANE = (99, 99)  # pixels; any size will do that is too large to be taken for channels
PLACEHOLDER_SAMPLES = (3,)  # red, green and blue
# tifffile's letters for spectral axes. It gives them to OME's modulo axes of the types "lambda" and "lifetime" too.
SPECTRAL_KINDS: dict[str, SpectralKind] = {"E": "wavelength", "H": "lifetime"}


def find_axes(file: Any, series_number: int) -> tuple[str, bool]:
    """Return the letters for the axes of a series in a `tifffile.TiffFile`, and whether any of them is a guess."""
    series = file.series[series_number]
    letters = list(series.axes)
    if series.kind == "shaped" and "axes" in file.shaped_metadata[series_number]:
        stated = to_stack_axes(file.shaped_metadata[series_number]["axes"].upper())
        if len(stated) == len(letters) and "Y" in stated and "X" in stated:
            return stated, False
    if "S" in letters:
        letters[letters.index("S")] = _name_sample_axis(series)

    unnamed = [position for position, letter in enumerate(letters) if letter in "IQ" and series.kind != "ome"]
    if unnamed and series.kind == "shaped" and "S" not in letters:  # a bare array, whose plane need not even be last
        return guess_axes(series.shape), True
    # `guess_axes` goes by a whole shape, so the unnamed axes are given a stand-in for the plane.
    shape = tuple(series.shape[position] for position in unnamed) + PLACEHOLDER_PLANE
    if "S" in letters:
        shape += PLACEHOLDER_SAMPLES
    for position, guess in zip(unnamed, guess_axes(shape), strict=False):
        if vendors.is_sequence_in_time(file):
            letters[position] = "T"
        elif guess in letters:
            letters[position] = "Q"
        else:
            letters[position] = guess
    return to_stack_axes(letters), bool(unnamed)


def find_spectral_kinds(file: Any, series_number: int) -> list[SpectralKind | None]:
    """Return for each axis of a series which kind of spectral axis the file says that it is, if any."""
    letters = file.series[series_number].axes.upper()
    if file.is_lsm and file.lsm_metadata.get("SpectralScan"):  # the channels are the bands of a spectral detector
        letters = letters.replace("C", "E")
    return [SPECTRAL_KINDS.get(letter) for letter in letters]


def _name_sample_axis(series: Any) -> str:
    """Return S if the samples of a pixel are colour or alpha, C if they are channels, and otherwise Q."""
    position = series.axes.index("S")
    is_last = position == len(series.axes) - 1
    if series.kind == "shaped" and not is_last and not geotiff.is_geotiff(series.keyframe):
        return "Q"  # tifffile saves any array of three or four planes as colour
    if _is_picture(series, sample_count=series.shape[position]):
        return "S"
    return "Q" if "C" in series.axes else "C"


def _is_picture(series: Any, sample_count: int) -> bool:
    """Tell whether the samples are grey and alpha, RGB, or RGBA."""
    page = series.keyframe
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED
    # OME-TIFF gives channels an axis of their own, so its three or four samples are a colour.
    is_ome = series.kind == "ome"
    is_picture_by_count = {2: has_alpha, 3: geotiff.is_colour(page) or is_ome, 4: has_alpha or is_ome}
    return bool(is_picture_by_count.get(sample_count, False))
