"""Make the pictures and the line plots of the HTML report, as text that its template embeds.

A picture is a PNG in base 64, and a plot is a set of SVG polylines, so the page needs no other file.
"""

import base64
from collections.abc import Mapping
from typing import NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import ArrayLike

from napari_esure.data.array_types import Array

# The quantiles that are shown as black and as white, so that a few extreme pixels do not set the contrast.
CONTRAST_QUANTILES = (0.001, 0.999)

# Where `report.html` leaves room for the lines of a plot, in SVG units. The y of SVG runs downwards.
PLOT_LEFT = 70
PLOT_RIGHT = 430
PLOT_BOTTOM = 200
PLOT_TOP = 30


class Picture(NamedTuple):
    """A PNG in base 64, and the values that it shows as black (`low`) and white (`high`)."""

    png: str
    low: float
    high: float


class Plot(NamedTuple):
    """Some curves on shared axes.

    Attributes
    ----------
    lines : dict
        For each curve's label, the `points` of its SVG polyline.
    x, y : ndarray
        The values of all curves, whose extremes label the axes.
    x_label, y_label : str
        The names of the axes.
    """

    lines: dict[str, str]
    x: Array
    y: Array
    x_label: str
    y_label: str


def make_picture(plane: Array, limits: tuple[float, float] | None = None) -> Picture:
    """Return a picture of a (colour, y, x) array, grey or RGB. By default its own values set the contrast `limits`."""
    low, high = limits or find_contrast_limits(plane)
    return Picture(encode_png(rescale(plane, low, high)), low, high)


def find_contrast_limits(plane: Array) -> tuple[float, float]:
    """Return the values that are to be shown as black and as white."""
    values = np.ma.masked_invalid(plane).compressed()
    if not values.size:
        return 0, 1
    low, high = np.quantile(values, CONTRAST_QUANTILES).tolist()
    return low, high


def rescale(plane: Array, low: float, high: float) -> Array:
    """Map the values from `low` to `high` onto 0 to 1, and clip the rest. NaN becomes 0."""
    return np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1)


def encode_png(picture: Array) -> str:
    """Return a (colour, y, x) array with values from 0 to 1 as an 8-bit PNG, in base 64."""
    pixels = np.ascontiguousarray(np.moveaxis(picture.clip(0, 1) * 255, 0, -1), np.uint8)
    return base64.b64encode(imagecodecs.png_encode(pixels)).decode()


def make_plot(curves: Mapping[str, ArrayLike], x_label: str, y_label: str) -> Plot | None:
    """Return a plot of labelled curves, each a row of x and a row of y, or None if all of them are empty."""
    drawn = {label: np.asarray(curve) for label, curve in curves.items() if np.size(curve)}
    if not drawn:
        return None
    all_x, all_y = np.concatenate(list(drawn.values()), axis=1)
    lines = {}
    for label, (x, y) in drawn.items():
        svg_x = np.interp(x, [all_x.min(), all_x.max()], (PLOT_LEFT, PLOT_RIGHT))
        svg_y = np.interp(y, [all_y.min(), all_y.max()], (PLOT_BOTTOM, PLOT_TOP))
        lines[label] = " ".join(f"{across:.1f},{down:.1f}" for across, down in np.column_stack([svg_x, svg_y]))
    return Plot(lines, all_x, all_y, x_label, y_label)
