"""Dividing a stack into the parts that each have one noise model.

Cutting a channel where its noise changes from plane to plane, as between positions or after a change of gain.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from napari_esure.analysis.sample import SAMPLE_SIDE, Sample
from napari_esure.analysis.sharing import FLAT_SHARE, compare_planes
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index, list_channels, replace_coordinate
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import mask_invalid
from napari_esure.noise import families, family
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.settings import NoiseSettings

UNUSED_COLOUR = 1e-6  # of another colour's variance
MAX_COLOUR_CORRELATION = 0.2  # between the noise of two colours that are restored together
MAX_CORRELATION_APART = 0.1  # between neighbouring pixels, from colour to colour; demosaicing sets green 0.25 apart


# Empirical choices. The planes that are probed along an axis and the side of their windows, bounded for speed; and the
# ratio of variances that splits a channel, which is a fifth in σ.
PROBED_PLANES, WINDOW_SIDE, MAX_VARIANCE_RATIO = 16, 192, 1.45
# A block is lit if its variance is over these fractions of one photon's and of the mean; a window needs so many. It is
# textured if its coarser energy is this many times the fine, which noise makes equal.
PHOTON_DIVISOR, VARIANCE_DIVISOR, MIN_LIT, TEXTURE_RATIO = 4, 10, 100, 1.2


def split_stack(stack: Stack, settings: NoiseSettings, joint: bool | None, may_split: bool) -> Iterator[Channel]:
    """Yield each channel; or, if it `may_split`, each run of its planes that is equally noisy.

    Unless `joint` says otherwise, red, green and blue stay together if each has noise of its own.
    """
    for whole in list_channels(stack):
        kinds = {settings.for_channel(part.place).kind for part in whole.separate_colours()} - {"auto"}
        may_join = len(whole.samples) > 1 and all(family(kind).traits.suits_colour for kind in kinds)
        together = may_join and (has_own_noises(whole) if joint is None else joint)
        for channel in [whole] if together else whole.separate_colours():
            yield from _equally_noisy_runs(channel) if may_split else [channel]


def has_own_noises(channel: Channel) -> bool:
    """Return whether each colour has independent noise, unlike grey saved as RGB, demosaiced or unused colours."""
    windows = Sample.from_channel(channel).windows
    if not windows:
        return False
    colours = [[window[part] for window in windows] for part in range(3)]
    for one, other in combinations(colours, 2):
        shared = compare_planes(one, other)
        if shared is None or min(shared.first, shared.second) < UNUSED_COLOUR * shared.difference:
            return False
        if abs(shared.noise_correlation) > MAX_COLOUR_CORRELATION or not shared.difference:
            return False
    # Restored together, they would share one correlation.
    correlations = [[*estimate_model(colour, [Gaussian, PoissonGaussian]).correlation.values()] for colour in colours]
    return bool(np.ptp(correlations, axis=0).max() < MAX_CORRELATION_APART)


def _equally_noisy_runs(channel: Channel) -> Iterator[Channel]:
    (index,), box = next(shuffle_parts(channel, SAMPLE_SIDE))
    halves = split_where_noise_changes(channel, index, box)
    if halves is None:
        yield channel
        return
    for half in halves:
        yield from _equally_noisy_runs(half)


def split_where_noise_changes(channel: Channel, index: Index, box: Box) -> list[Channel] | None:
    """Two parts; or None if the box is equally noisy in planes along every axis from `index`."""
    for axis, length in enumerate(channel.grid):
        places = np.unique(np.linspace(0, length - 1, PROBED_PLANES).round().astype(int)).tolist()
        if len(places) < 2:
            continue
        y, x = (slice(part.start, min(part.stop, part.start + WINDOW_SIDE)) for part in box)
        windows = [mask_invalid(channel.read(replace_coordinate(index, axis, place), (y, x)))[0] for place in places]
        levels = {place: level for place, level in zip(places, _levels(windows), strict=True) if level > 0}
        logs = np.log([*levels.values()])
        if len(logs) > 1 and np.ptp(logs) > np.log(MAX_VARIANCE_RATIO):
            gaps = [
                abs(logs[:at].mean() - logs[at:].mean()) * (at * (len(logs) - at)) ** 0.5 for at in range(1, len(logs))
            ]
            return channel.split(axis, [*levels][1 + int(np.argmax(gaps))])
    return None


def _levels(windows: list[Array]) -> list[float]:
    """Each window's variance over what one model for all predicts; 0 where texture or chance hides it."""
    if not any(np.isfinite(window).any() for window in windows):
        return [0.0] * len(windows)
    model, levels, textured = estimate_model(windows, families()), [], []
    if not model.traits.has_typical_sigma:
        return [0.0] * len(windows)
    bands = Bands.for_noise(model)
    for window in windows:
        cut = blocks.cut_overlapping([[window]], blocks.SIDE)[0]
        fine, coarser = bands.energies(blocks.squared_dct(cut))
        expected = model.variance(cut.mean((1, 2)))
        lit = expected > max(model.photon_value**2 / PHOTON_DIVISOR, model.sigma**2 / VARIANCE_DIVISOR)
        if lit.sum() < MIN_LIT:
            levels.append(0.0)
            textured.append(True)
            continue
        fine, coarser = fine[lit] / expected[lit], coarser[lit] / expected[lit]
        flat = coarser <= np.quantile(coarser, FLAT_SHARE)
        levels.append(float(fine[flat].mean()))
        textured.append(coarser[flat].mean() > TEXTURE_RATIO * fine[flat].mean())
    # Texture only adds variance, so a textured window counts if it is quieter than the others even so.
    quietest = min((level for level, rough in zip(levels, textured, strict=True) if not rough), default=0)
    return [0.0 if rough and level > quietest else level for level, rough in zip(levels, textured, strict=True)]
