"""Tell a label image or a mask from a measured image.

The values of a label image only number its objects and have no noise, so the analysis leaves such a channel as it is. A
label image is recognised by whole numbers that form regions of one value, where noise would form grain.
"""

import numpy as np
from skimage import measure

from napari_esure.analysis.sample import Sample
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import dilate, erode

MAX_EXAMINED_PIXELS = 256**2  # no further window is read after this many; the evidence is plain by then
# A label image has more than this fraction of its foreground in solid squares, which are 3 × 3 pixels of one value.
# Only noise far under one count leaves as many.
MIN_SOLID_FRACTION = 0.75
# An image is also taken for labels if less than this fraction of its regions of one value are single pixels. Under
# white noise about half of the regions or more are single pixels, even in sparse counts.
MAX_SINGLE_PIXEL_FRACTION = 0.2


def is_label_image(sample: Sample) -> bool:
    """Return whether a channel holds whole numbers that form objects, and not grain."""
    images: list[Array] = []
    for index, box in sample.positions:
        window = np.nan_to_num(sample.channel.read(index, box))
        if not np.array_equal(window, np.rint(window)):
            return False
        images += map(_drop_repeated_lines, window)
        if sum(image.size for image in images) >= MAX_EXAMINED_PIXELS:
            break
    # Solid squares show objects even with ragged edges, and the lack of single pixels shows even thin outlines.
    return _solid_fraction(images) > MIN_SOLID_FRACTION or _single_pixel_fraction(images) < MAX_SINGLE_PIXEL_FRACTION


def _drop_repeated_lines(image: Array) -> Array:
    """Drop rows and columns that repeat the one before, as noise that was enlarged forms solid regions too."""
    image = image[np.diff(image, axis=0, prepend=np.nan).any(axis=1)]
    return image[:, np.diff(image, axis=1, prepend=np.nan).any(axis=0)]


def _solid_fraction(images: list[Array]) -> float:
    """Return the fraction of the foreground that lies in 3 × 3 squares of one value."""
    values = np.concatenate([image.ravel() for image in images])
    is_solid = np.concatenate([_mark_solid_squares(image).ravel() for image in images])
    levels, counts = np.unique(values, return_counts=True)
    # Padding, saturation and background are solid in measured images too. So the lowest, the highest and the commonest
    # value do not count as foreground.
    is_foreground = ~np.isin(values, [levels[0], levels[-1], levels[counts.argmax()]])
    if not is_foreground.any():  # a mask has no other values
        is_foreground = values == levels[-1]
    return float(is_solid[is_foreground].mean())


def _mark_solid_squares(image: Array) -> Array:
    """Return which pixels belong to a 3 × 3 square of one value."""
    padded = np.pad(image, 1, "edge")
    # A square is solid if each of its three rows is constant, and its middle column is too.
    has_constant_rows = erode(padded[:, 1:] == padded[:, :-1], 3, 2)
    has_constant_column = erode(padded[1:, 1:-1] == padded[:-1, 1:-1], 2, 1)
    return np.asarray(dilate(has_constant_rows & has_constant_column, 3))


def _single_pixel_fraction(images: list[Array]) -> float:
    """Return the fraction of the connected regions of one value that are single pixels."""
    sizes = []
    for image in images:
        _, ranks = np.unique(image, return_inverse=True)
        # No rank is -1, so no value is treated as background.
        regions = measure.label(ranks.reshape(image.shape), background=-1, connectivity=2)
        sizes.append(np.bincount(regions.ravel())[1:])
    return float(np.mean(np.concatenate(sizes) == 1))
