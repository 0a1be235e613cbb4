"""Telling alpha from a fourth channel. Shapes suggest it, and programs label any fourth sample so."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

import numpy as np

from napari_esure.data.channel import alpha_of
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array, Stack

# The share of pixels above or below all four neighbours: 0.4 in white noise, 0.02 in the sparsest photon counts, and
# next to none in a mask, however soft its edges.
MOST_EXTREMES = 0.01


def with_true_alpha(stack: Stack) -> Stack:
    """Samples whose last one has noise are channels, so that it is restored too."""
    if "C" in stack.axes:
        return stack
    for alpha in alpha_of(stack):
        windows = [alpha.read(index, box)[0] for (index,), box in islice(scattered(alpha, 256), 8)]
        if np.mean([_extremes(window) for window in windows]) > MOST_EXTREMES:
            return replace(stack, axes=stack.axes.replace("S", "C"), guessed=True)
    return stack


def _extremes(image: Array) -> float:
    middle, around = image[1:-1, 1:-1], np.stack([image[:-2, 1:-1], image[2:, 1:-1], image[1:-1, :-2], image[1:-1, 2:]])
    return float(np.sum((middle > around).all(0) | (middle < around).all(0)) / image.size)
