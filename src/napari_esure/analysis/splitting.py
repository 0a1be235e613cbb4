"""Divide a stack into the channels that are analysed apart, so that one noise model holds for each.

Besides the stack's own channels, there are two divisions. Red, green and blue are separated unless their noise is
independent and alike in its correlation. And a channel is cut into runs of planes where its noise changes along an
axis, as between stage positions or after a change of gain.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from napari_esure.analysis.sample import SAMPLE_WINDOW_SIDE, Sample
from napari_esure.analysis.sharing import FLAT_FRACTION, compare_planes
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index, list_channels, replace_coordinate
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import mask_invalid
from napari_esure.noise import get_family, list_families
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.settings import NoiseSettings

# Whether red, green and blue are restored together.
UNUSED_COLOUR_FRACTION = 1e-6  # a colour is unused if its variance is under this fraction of another colour's
MAX_COLOUR_CORRELATION = 0.2  # between the noise of two colours; with more, it is not independent
# The colours may differ by this much in the noise's correlation between adjacent pixels. Demosaicing sets green 0.25
# apart from the others.
MAX_CORRELATION_DIFFERENCE = 0.1

# Where a channel is cut. All the values are empirical.
#
# For speed, only this many planes are compared along each axis.
PROBED_PLANES = 16
PROBE_SIDE = 192  # pixels, of the window that is read in each probed plane, for speed
# The channel is cut if the noise variances of two probed planes differ by more than this factor, which is 20% in the
# standard deviation σ.
MAX_PLANE_VARIANCE_RATIO = 1.45
# A block of a window is lit, and so shows the noise, if its expected variance passes two limits.
PHOTON_VARIANCE_DIVISOR = 4  # one limit is the square of a photon's value, divided by this
MEAN_VARIANCE_DIVISOR = 10  # the other is the variance at the mean brightness, divided by this
MIN_LIT_BLOCKS = 100  # a window with fewer lit blocks is left out
# A window is textured if its coarser detail has over this many times the energy of its finest. Noise gives 1.
MIN_TEXTURE_RATIO = 1.2


def split_stack(
    stack: Stack, settings: NoiseSettings, joins_colours: bool | None, *, may_split: bool
) -> Iterator[Channel]:
    """Yield each channel; or, if it `may_split`, each run of its planes that is equally noisy.

    `joins_colours` says whether red, green and blue stay together. With None, they do if their noise is independent.
    """
    for whole in list_channels(stack):
        channels = [whole] if _should_join_colours(whole, settings, joins_colours) else whole.separate_colours()
        for channel in channels:
            if may_split:
                yield from _split_into_runs(channel)
            else:
                yield channel


def _should_join_colours(channel: Channel, settings: NoiseSettings, joins_colours: bool | None) -> bool:
    """Return whether a channel has red, green and blue that are to be analysed together."""
    given_kinds = {settings.for_channel(colour.position).kind for colour in channel.separate_colours()} - {"auto"}
    if len(channel.samples) <= 1 or not all(get_family(kind).traits.suits_colour for kind in given_kinds):
        return False
    return has_independent_colour_noise(channel) if joins_colours is None else joins_colours


def has_independent_colour_noise(channel: Channel) -> bool:
    """Return whether each colour has independent noise, unlike grey saved as RGB, demosaiced or unused colours."""
    windows = Sample.from_channel(channel).windows
    if not windows:
        return False
    colours = [[window[component] for window in windows] for component in range(3)]
    for one, other in combinations(colours, 2):
        comparison = compare_planes(one, other)
        if (
            comparison is None
            or min(comparison.first, comparison.second) < UNUSED_COLOUR_FRACTION * comparison.difference
        ):
            return False
        if abs(comparison.noise_correlation) > MAX_COLOUR_CORRELATION or not comparison.difference:
            return False
    # Restored together, they would share one correlation between adjacent pixels.
    models = [estimate_model(colour, [Gaussian, PoissonGaussian]) for colour in colours]
    correlations = [list(model.correlation.values()) for model in models]
    return bool(np.ptp(correlations, axis=0).max() < MAX_CORRELATION_DIFFERENCE)


def _split_into_runs(channel: Channel) -> Iterator[Channel]:
    """Cut a channel in two again and again, and yield the runs of planes that are equally noisy."""
    (index,), box = next(shuffle_parts(channel, SAMPLE_WINDOW_SIDE))
    halves = _cut_where_noise_changes(channel, index, box)
    if halves is None:
        yield channel
        return
    for half in halves:
        yield from _split_into_runs(half)


def _cut_where_noise_changes(channel: Channel, index: Index, box: Box) -> list[Channel] | None:
    """Return the channel cut in two, or None if the box is equally noisy along every axis through plane `index`."""
    y, x = (slice(side.start, min(side.stop, side.start + PROBE_SIDE)) for side in box)
    for axis, length in enumerate(channel.grid):
        probed = np.unique(np.linspace(0, length - 1, PROBED_PLANES).round().astype(int)).tolist()
        if len(probed) < 2:
            continue
        windows = [mask_invalid(channel.read(replace_coordinate(index, axis, plane), (y, x)))[0] for plane in probed]
        levels = _measure_noise_levels(windows)
        measured = [plane for plane, level in zip(probed, levels, strict=True) if level > 0]
        log_levels = np.log([level for level in levels if level > 0])
        if len(log_levels) > 1 and np.ptp(log_levels) > np.log(MAX_PLANE_VARIANCE_RATIO):
            return channel.split(axis, measured[_find_change_point(log_levels)])
    return None


def _find_change_point(values: Array) -> int:
    """Return the index at which to cut a series, so that the means of its two parts differ most significantly."""
    count = len(values)
    scores = [abs(values[:cut].mean() - values[cut:].mean()) * (cut * (count - cut)) ** 0.5 for cut in range(1, count)]
    return 1 + int(np.argmax(scores))


def _measure_noise_levels(windows: list[Array]) -> list[float]:
    """Return each window's noise variance divided by the prediction of one model that is fitted to all.

    That ratio is the window's level. It is 0 where it cannot be measured, as in a dark or a textured window.
    """
    if not any(np.isfinite(window).any() for window in windows):
        return [0.0] * len(windows)
    model = estimate_model(windows, list_families())
    if not model.traits.has_typical_sigma:
        return [0.0] * len(windows)
    bands = Bands.for_noise(model)
    results = [_measure_window(window, model, bands) for window in windows]
    # Texture only adds variance, so a textured window still counts if it is no noisier than any untextured one.
    quietest = min((level for level, is_textured in results if not is_textured), default=0)
    return [0.0 if is_textured and level > quietest else level for level, is_textured in results]


def _measure_window(window: Array, model: NoiseModel, bands: Bands) -> tuple[float, bool]:
    """Return a window's noise variance over the model's, and whether texture may have raised it."""
    window_blocks = blocks.cut_overlapping([[window]], blocks.DCT_BLOCK_SIDE)[0]
    fine, coarser = bands.energies(blocks.squared_dct(window_blocks))
    expected = model.variance(window_blocks.mean((1, 2)))
    is_lit = expected > max(model.photon_value**2 / PHOTON_VARIANCE_DIVISOR, model.sigma**2 / MEAN_VARIANCE_DIVISOR)
    if is_lit.sum() < MIN_LIT_BLOCKS:
        return 0.0, True
    fine = fine[is_lit] / expected[is_lit]
    coarser = coarser[is_lit] / expected[is_lit]
    is_flat = coarser <= np.quantile(coarser, FLAT_FRACTION)
    level = fine[is_flat].mean()
    return float(level), bool(coarser[is_flat].mean() > MIN_TEXTURE_RATIO * level)
