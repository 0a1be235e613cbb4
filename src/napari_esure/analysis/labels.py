"""Telling a label image or a mask, whose values are names and have no noise, from a measured image."""

import numpy as np
from skimage import measure

from napari_esure.analysis.sample import Sample
from napari_esure.data.array_types import Array
from napari_esure.data.arrays import all_of_next, dilate

MAX_PIXELS = 256**2  # that are looked at, unless one window has more; the evidence is plain by then
# Segmented objects consist of 3 × 3 squares of one value. Only noise far under one count leaves as many.
MIN_SOLID_FRACTION = 0.75
# Under white noise, about half or more of the regions of one value are single pixels, even in sparse counts.
MAX_SINGLE_PIXEL_FRACTION = 0.2


def is_label_image(sample: Sample) -> bool:
    """Return whether a channel holds whole numbers that form objects, and not grain."""
    images: list[Array] = []
    for index, box in sample.places:
        window = np.nan_to_num(sample.channel.read(index, box))
        if not np.array_equal(window, np.rint(window)):
            return False
        images += map(_without_repeated_lines, window)
        if sum(image.size for image in images) >= MAX_PIXELS:
            break
    # Objects with ragged edges pass the first test, and thin outlines the second.
    return _solid_fraction(images) > MIN_SOLID_FRACTION or _single_pixel_fraction(images) < MAX_SINGLE_PIXEL_FRACTION


def _without_repeated_lines(image: Array) -> Array:
    """Noise that was enlarged by repeating pixels forms solid regions too, so such rows and columns count once."""
    image = image[np.diff(image, axis=0, prepend=np.nan).any(axis=1)]
    return image[:, np.diff(image, axis=1, prepend=np.nan).any(axis=0)]


def _solid_fraction(images: list[Array]) -> float:
    """Return the fraction of the foreground that lies in 3 × 3 squares of one value."""
    values = np.concatenate([image.ravel() for image in images])
    is_solid = np.concatenate([_in_solid_square(image).ravel() for image in images])
    levels, counts = np.unique(values, return_counts=True)
    # Background, padding and saturation are solid in measured images too.
    is_foreground = ~np.isin(values, [levels[0], levels[-1], levels[counts.argmax()]])
    if not is_foreground.any():  # a mask has no other values
        is_foreground = values == levels[-1]
    return float(is_solid[is_foreground].mean())


def _in_solid_square(image: Array) -> Array:
    padded = np.pad(image, 1, "edge")
    is_level = all_of_next(padded[:, 1:] == padded[:, :-1], 3, 2)
    is_centre = is_level & all_of_next(padded[1:, 1:-1] == padded[:-1, 1:-1], 2, 1)
    return np.asarray(dilate(is_centre, 3))


def _single_pixel_fraction(images: list[Array]) -> float:
    """Return the fraction of the connected regions of one value that are single pixels."""
    sizes = []
    for image in images:
        _, ranks = np.unique(image, return_inverse=True)
        regions = measure.label(ranks.reshape(image.shape), background=-1, connectivity=2)
        sizes.append(np.bincount(regions.ravel())[1:])
    return float(np.mean(np.concatenate(sizes) == 1))
