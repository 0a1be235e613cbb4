"""Cutting a channel where its noise changes from plane to plane, as between positions or after a change of gain."""

import numpy as np

from napari_esure.analysis.sharing import FLAT_SHARE
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index, moved
from napari_esure.data.stack import Box
from napari_esure.data.validity import measured
from napari_esure.noise import families
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands
from napari_esure.noise.estimation.fitting import estimate

# Empirical choices. The planes that are probed along an axis and the side of their windows, bounded for speed; and the
# ratio of variances that splits a channel, which is a fifth in σ.
PROBED_PLANES, WINDOW_SIDE, MOST_VARIANCE_RATIO = 16, 192, 1.45
# A block is lit if its variance is over these fractions of one photon's and of the mean; a window needs so many. It is
# textured if its coarser energy is this many times the fine, which noise makes equal.
PHOTON_DIVISOR, VARIANCE_DIVISOR, FEWEST_LIT, TEXTURE_RATIO = 4, 10, 100, 1.2


def split_where_noise_changes(channel: Channel, index: Index, box: Box) -> list[Channel] | None:
    """Two parts; or None if the box is equally noisy in planes along every axis from `index`."""
    for axis, length in enumerate(channel.grid):
        places = np.unique(np.linspace(0, length - 1, PROBED_PLANES).round().astype(int)).tolist()
        if len(places) < 2:
            continue
        y, x = (slice(part.start, min(part.stop, part.start + WINDOW_SIDE)) for part in box)
        windows = [measured(channel.read(moved(index, axis, place), (y, x)))[0] for place in places]
        levels = {place: level for place, level in zip(places, _levels(windows), strict=True) if level > 0}
        logs = np.log([*levels.values()])
        if len(logs) > 1 and np.ptp(logs) > np.log(MOST_VARIANCE_RATIO):
            gaps = [
                abs(logs[:at].mean() - logs[at:].mean()) * (at * (len(logs) - at)) ** 0.5 for at in range(1, len(logs))
            ]
            return channel.split(axis, [*levels][1 + int(np.argmax(gaps))])
    return None


def _levels(windows: list[Array]) -> list[float]:
    """Each window's variance over what one model for all predicts; 0 where texture or chance hides it."""
    if not any(np.isfinite(window).any() for window in windows):
        return [0.0] * len(windows)
    model, levels, textured = estimate(windows, families()), [], []
    if not model.traits.has_typical_sigma:
        return [0.0] * len(windows)
    bands = Bands.of(model)
    for window in windows:
        cut = blocks.cut([[window]], blocks.SIDE)[0]
        fine, coarser = bands.energies(blocks.squared_dct(cut))
        expected = model.variance(cut.mean((1, 2)))
        lit = expected > max(model.photon_value**2 / PHOTON_DIVISOR, model.sigma**2 / VARIANCE_DIVISOR)
        if lit.sum() < FEWEST_LIT:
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
