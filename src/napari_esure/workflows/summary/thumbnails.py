"""Make the thumbnail of one channel: a window of the input beside the same window of the result, at one contrast."""

import base64
import math
from typing import NamedTuple

import imagecodecs
import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.workflows.figures import find_contrast_limits, rescale

THUMBNAIL_SIDE = 128  # pixels, at most, of each of the two halves
JPEG_QUALITY = 60  # from 0 to 100; it keeps the grain of the noise, in about 8 kB
# Black and white are at least this many standard deviations of the noise apart. Otherwise the faint mottle that is
# left in an empty field would be stretched until it looked like a specimen.
MIN_RANGE_IN_SIGMAS = 10


class Thumbnail(NamedTuple):
    """A JPEG in base 64, and the difference between the values that it shows as white and as black."""

    jpeg: str
    shown_range: float


def make_thumbnail(before: Array, after: Array, denoised: Array) -> Thumbnail:
    """Return the thumbnail of a window. All arrays are (colour, y, x), grey or RGB.

    `before` is the input and `after` is the result. `denoised` is the result at full strength, which sets the contrast.
    """
    # Every nth pixel is taken, since averaging the pixels would take the noise out of the input too.
    step = math.ceil(max(before.shape[1:]) / THUMBNAIL_SIDE)
    before, after, denoised = (image[:, ::step, ::step] for image in (before, after, denoised))

    black, white = find_contrast_limits(denoised)
    removed = np.ma.masked_invalid(before - denoised).compressed()
    sigma = float(removed.std()) if removed.size else 0.0
    black -= sigma  # so that the noise shows in the darkest parts too
    white = max(white, black + MIN_RANGE_IN_SIGMAS * sigma)

    pair = rescale(np.concatenate([before, after], axis=-1), black, white)
    pixels = np.ascontiguousarray(np.moveaxis(pair * 255, 0, -1), np.uint8)
    jpeg = imagecodecs.jpeg8_encode(pixels, level=JPEG_QUALITY)
    return Thumbnail(base64.b64encode(jpeg).decode(), white - black)
