"""Measure the true error of a denoised result, when the user has a clean reference image."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Stack

# For speed, a large channel is measured on a sample of windows, which holds some millions of pixels.
RMSE_WINDOW_SIDE = 768  # pixels
MAX_RMSE_WINDOWS = 16  # of each channel


def measure_true_rmse(analyses: Sequence[ChannelAnalysis], result: Stack, reference: Stack) -> float:
    """Return the root-mean-square error of a result over the analysed channels; per component, for complex data."""
    sum_of_squares = 0.0
    count = 0
    for channel in (channel.without_corrections() for analysis in analyses for channel in analysis.channels):
        for (index,), box in islice(shuffle_parts(channel, RMSE_WINDOW_SIDE), MAX_RMSE_WINDOWS):
            restored = channel.in_stack(result).read(index, box)
            clean = channel.in_stack(reference).read(index, box)
            difference = channel.encoding.encode(restored) - channel.encoding.encode(clean)
            sum_of_squares += np.nansum(np.abs(difference) ** 2)
            count += int(np.isfinite(restored - clean).sum())
    return float(np.sqrt(sum_of_squares / max(count, 1)))
