"""Correlation that lasts for many pixels, which only wide empty regions show."""

import numpy as np
from scipy import optimize

from napari_esure.data.stack import Array
from napari_esure.noise.estimation.lags import tidied
from napari_esure.noise.estimation.periodograms import Periodograms
from napari_esure.noise.model import LONGEST_LAG, Lags

# All of these are empirical choices. The side of the blocks, and how many are needed and used.
SIDE, FEWEST_BLOCKS, MOST_BLOCKS = 32, 150, 2000
LEAST_CORRELATION = 0.3  # of next neighbours; only processing that correlates strongly has been seen to leave a tail
# A specimen's texture grows with its brightness. So the darkest share of the blocks is empty if the next as many have
# at most this many times their power in the first ring. The tail is fitted in the second.
LOW_RING, FITTED_RING, EMPTY_SHARE, MOST_RISE = (0, 0.11), (0.04, 0.25), 0.2, 1.22
TAIL_WIDTHS = 1.4, 2.2, 3.2  # pixels, of the Gaussians that make up a tail; a specimen's power falls by these exponents
EXPONENTS = 3, 4
NEGLIGIBLE_LAG, LEAST_TAIL = 0.003, 0.03  # correlations that are dropped; and the share of the variance that counts


def with_tail(lags: Lags, blocks: Array, brightness: Array) -> Lags:
    """From blocks that were divided by their noise's standard deviation."""
    short = np.pad(lags, LONGEST_LAG - len(lags) // 2)
    nearest = min(short[LONGEST_LAG, LONGEST_LAG + 1], short[LONGEST_LAG + 1, LONGEST_LAG])
    if nearest < LEAST_CORRELATION or len(blocks) < FEWEST_BLOCKS:
        return lags
    every, count = Periodograms.of(blocks), int(EMPTY_SHARE * len(blocks))
    empty, next_emptiest = (every.select(np.argsort(brightness)[at : at + count]).mean + 1e-300 for at in (0, count))
    used = every.within(FITTED_RING) & every.off_axes
    low = every.within(LOW_RING) & used
    if np.mean(next_emptiest[low] / empty[low]) > MOST_RISE:
        return lags
    distance = np.hypot(*(np.indices(short.shape) - LONGEST_LAG))
    shapes = [short, *(np.exp(-((distance / width) ** 2) / 2) for width in TAIL_WIDTHS)]
    seen = every.seen(LONGEST_LAG)
    terms = [(seen @ shape @ seen.T).real[used] for shape in shapes] + [every.frequency[used] ** -n for n in EXPONENTS]
    weighted = np.transpose(terms / empty[used])
    norms = np.linalg.norm(weighted, axis=0)
    amounts = (optimize.nnls(weighted / norms, np.ones(used.sum()), maxiter=200)[0] / norms)[: len(shapes)]
    is_tail = amounts[0] > amounts[1:].sum() > LEAST_TAIL * amounts[0]
    return tidied(np.tensordot(amounts, shapes, 1), NEGLIGIBLE_LAG) if is_tail else lags
