"""Dividing a stack into the parts that each have one noise model."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from napari_esure.analysis.sample import SAMPLE_SIDE, Sample
from napari_esure.analysis.sharing import compare
from napari_esure.analysis.uniformity import split_where_noise_changes
from napari_esure.data.channel import Channel, channels_of
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Stack
from napari_esure.noise import family
from napari_esure.noise.estimation.fitting import estimate
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.photon import Photon
from napari_esure.settings import NoiseSettings

UNUSED_COLOUR = 1e-6  # of another colour's variance
MAX_COLOUR_CORRELATION = 0.2  # between the noise of two colours that are restored together
MAX_CORRELATION_APART = 0.1  # between neighbouring pixels, from colour to colour; demosaicing sets green 0.25 apart


def divide_stack(stack: Stack, settings: NoiseSettings, joint: bool | None, may_split: bool) -> Iterator[Channel]:
    """Yield each channel; or, if it `may_split`, each run of its planes that is equally noisy.

    Unless `joint` says otherwise, red, green and blue stay together if each has noise of its own.
    """
    for whole in channels_of(stack):
        kinds = {settings.for_channel(part.place).kind for part in whole.separated()} - {"auto"}
        may_join = len(whole.samples) > 1 and all(family(kind).traits.suits_colour for kind in kinds)
        together = may_join and (has_own_noises(whole) if joint is None else joint)
        for channel in [whole] if together else whole.separated():
            yield from _equally_noisy_runs(channel) if may_split else [channel]


def has_own_noises(channel: Channel) -> bool:
    """Return whether each colour has independent noise, unlike grey saved as RGB, demosaiced or unused colours."""
    windows = Sample.of(channel).windows
    if not windows:
        return False
    colours = [[window[part] for window in windows] for part in range(3)]
    for one, other in combinations(colours, 2):
        shared = compare(one, other)
        if shared is None or min(shared.first, shared.second) < UNUSED_COLOUR * shared.difference:
            return False
        if abs(shared.noise_correlation) > MAX_COLOUR_CORRELATION or not shared.difference:
            return False
    # Restored together, they would share one correlation.
    correlations = [[*estimate(colour, [Gaussian, Photon]).correlation.values()] for colour in colours]
    return bool(np.ptp(correlations, axis=0).max() < MAX_CORRELATION_APART)


def _equally_noisy_runs(channel: Channel) -> Iterator[Channel]:
    (index,), box = next(scattered(channel, SAMPLE_SIDE))
    halves = split_where_noise_changes(channel, index, box)
    if halves is None:
        yield channel
        return
    for half in halves:
        yield from _equally_noisy_runs(half)
