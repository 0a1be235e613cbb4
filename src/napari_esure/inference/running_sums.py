"""Sums over spans that slide along a stack, at a cost that does not depend on the spans' length.

A span is a run of planes near the one that is restored, given as a `range` of their positions along the stack. Each
plane has the same number of spans, and planes are asked for in blocks of several at a time.

Each plane's sums are those of the last block's last plane, plus the planes that have entered since, less those that
have left. For a whole block that is one product of a small matrix with the planes at the spans' edges.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from napari_esure.data.array_types import Array
from napari_esure.data.arrays import to_device

# A sum is made anew after this many additions and subtractions for each plane that it holds, so that rounding errors
# never build up.
MAX_TURNOVER = 4


class RunningSums:
    """The sums of the last plane's spans, from which those of the next planes are computed.

    Blocks may be asked for in any order, and get the same sums up to rounding. But it is quick only if each block
    follows the one before.

    Parameters
    ----------
    zeros : tensor of (span, ..., y, x)
        Zeros, from which the sums start. They also fix the shape and the device.
    chunk_planes : int
        The maximum number of planes that are fetched at once.
    """

    def __init__(self, zeros: Tensor, chunk_planes: int) -> None:
        self._sums = zeros
        self._spans = [range(0)] * len(zeros)
        # For each span, how many planes have been added or subtracted since its sum was last made anew.
        self._changes = np.zeros(len(zeros), int)
        self._chunk_planes = chunk_planes

    def compute(self, spans: Sequence[Sequence[range]], fetch: Callable[[list[int]], Tensor]) -> Tensor:
        """Return the sums over the spans of a block of planes, as (plane, span, ..., y, x). Do not change them.

        Parameters
        ----------
        spans : sequence of sequences of ranges
            The spans of each plane.
        fetch : callable
            A function that returns the planes at a list of positions, as (position, ..., y, x).
        """
        positions, membership = _tabulate_membership([self._spans, *spans])
        was_member = membership[0]
        is_member = membership[1:]

        # A span's old sum is carried over if updating it takes fewer planes than summing anew.
        changes = self._changes + (is_member[-1] ^ was_member).sum(-1)
        is_update_cheaper = (is_member[0] ^ was_member).sum(-1) < is_member[0].sum(-1)
        is_carried = is_update_cheaper & (changes <= MAX_TURNOVER * is_member[-1].sum(-1))
        # For each plane, span and position: 1 to add the plane at that position, -1 to subtract it, and else 0.
        factors = is_member.astype(np.float32) - (was_member & is_carried[:, None])

        device = self._sums.device
        carried = to_device(np.tile(is_carried[:, None], (len(spans), 1, 1)).astype(np.float32), device)
        sums = (carried * self._sums.flatten(1)).flatten(0, 1)
        (needed,) = np.nonzero(factors.any((0, 1)))
        for start in range(0, len(needed), self._chunk_planes):
            chunk = needed[start : start + self._chunk_planes]
            matrix = to_device(factors[..., chunk].reshape(len(sums), -1), device)
            sums.addmm_(matrix, fetch(positions[chunk].tolist()).flatten(1))
        result: Tensor = sums.view(len(spans), *self._sums.shape)

        self._sums = result[-1] if len(result) == 1 else result[-1].clone()  # a view would keep the whole result
        self._spans = list(spans[-1])
        self._changes = np.where(is_carried, changes, 0)
        return result


def _tabulate_membership(spans: Sequence[Sequence[range]]) -> tuple[Array, Array]:
    """Return the sorted positions that lie in any span, and a mask of (plane, span, position) of those in each span."""
    distinct = {span for plane_spans in spans for span in plane_spans}
    positions = np.unique(np.concatenate([np.arange(span.start, span.stop, span.step) for span in distinct]))
    bounds = np.array([[(span.start, span.stop, span.step) for span in plane_spans] for plane_spans in spans])
    start, stop, step = np.moveaxis(bounds, -1, 0)[..., None]
    return positions, (positions >= start) & (positions < stop) & ((positions - start) % step == 0)
