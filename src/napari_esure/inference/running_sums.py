"""Sums over spans of planes that slide along a stack, at a cost that does not depend on the spans' length.

Each plane's sums are those of the last block's last plane, plus the planes that have entered since, less those that
have left. For a whole block that is one product of a small matrix with the planes at the spans' edges.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import to_device

# A sum is made anew after this many changes for each plane that it holds, so that rounding never builds up.
MAX_TURNOVER = 4


class RunningSums:
    """Gives the same sums in any order, but is quick only from one block to the next.

    Parameters
    ----------
    zeros : tensor of (span, ..., y, x)
        The sums of no planes.
    lot : int
        The most planes that are asked for at once.
    """

    def __init__(self, zeros: Tensor, lot: int) -> None:
        self._sums = zeros
        self._spans = [range(0)] * len(zeros)
        self._changes = np.zeros(len(zeros), int)
        self._lot = lot

    def over(self, spans: Sequence[Sequence[range]], fetch: Callable[[list[int]], Tensor]) -> Tensor:
        """Return the sums over each plane's spans, as (plane, span, ..., y, x). `fetch` stacks some planes."""
        places, is_member = _tabulate([self._spans, *spans])
        was_member = is_member[0]
        is_member = is_member[1:]
        changes = self._changes + (is_member[-1] ^ was_member).sum(-1)
        is_shorter = (is_member[0] ^ was_member).sum(-1) < is_member[0].sum(-1)
        goes_on = is_shorter & (changes <= MAX_TURNOVER * is_member[-1].sum(-1))
        factors = is_member.astype(np.float32) - (was_member & goes_on[:, None])

        device = self._sums.device
        carried = to_device(np.tile(goes_on[:, None], (len(spans), 1, 1)).astype(np.float32), device)
        sums = (carried * self._sums.flatten(1)).flatten(0, 1)
        (needed,) = np.nonzero(factors.any((0, 1)))
        for start in range(0, len(needed), self._lot):
            lot = needed[start : start + self._lot]
            matrix = to_device(factors[..., lot].reshape(len(sums), -1), device)
            sums.addmm_(matrix, fetch(places[lot].tolist()).flatten(1))
        result: Tensor = sums.view(len(spans), *self._sums.shape)

        self._sums = result[-1].clone()
        self._spans = list(spans[-1])
        self._changes = np.where(goes_on, changes, 0)
        return result


def _tabulate(spans: Sequence[Sequence[range]]) -> tuple[Array, Array]:
    """Return the places that some planes' spans hold, and which holds which, as (plane, span, place)."""
    distinct = {span for own in spans for span in own}
    places = np.unique(np.concatenate([np.arange(span.start, span.stop, span.step) for span in distinct]))
    bounds = np.array([[(span.start, span.stop, span.step) for span in own] for own in spans])
    start, stop, step = np.moveaxis(bounds, -1, 0)[..., None]
    return places, (places >= start) & (places < stop) & ((places - start) % step == 0)
