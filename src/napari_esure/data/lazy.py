"""Views of arrays and stacks that read only where they are sliced."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Key
from napari_esure.data.axes import order_ending_in
from napari_esure.data.extras import Extras
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack


def one_at_a_time(data: LazyArray) -> LazyArray:
    """For libraries that are not thread-safe: napari reads a layer while a worker does."""
    lock = threading.Lock()

    def read(key: Key) -> Any:
        with lock:
            return data.read(key)

    return LazyArray(data.shape, data.dtype, read)


def stack_lazily(
    lead: tuple[int, ...], shape: tuple[int, ...], dtype: Any, read: Callable[[int, Key], Any]
) -> LazyArray:
    """Arrays of one shape, laid out along leading axes. `read` slices the one with a given number."""

    def read_all(key: Key) -> Array:
        places = [range(size)[part] for size, part in zip(lead, key, strict=False)]
        block = np.empty(np.broadcast_to(False, lead + shape)[key].shape, dtype)
        chosen = itertools.product(*(at if isinstance(at, range) else [at] for at in places))
        for within, index in zip(np.ndindex(*(len(at) for at in places if isinstance(at, range))), chosen, strict=True):
            block[within] = read(int(np.ravel_multi_index(index, lead)) if lead else 0, key[len(lead) :])
        return block

    return LazyArray(lead + shape, dtype, read_all)


def transpose_lazily(stack: Stack, order: Sequence[int]) -> Stack:
    if list(order) == sorted(order):
        return stack

    def read(key: Key) -> Array:
        sliced = [axis for axis, part in zip(order, key, strict=True) if isinstance(part, slice)]
        return stack.read(tuple(key[place] for place in np.argsort(order))).transpose(np.argsort(np.argsort(sliced)))

    data = LazyArray(tuple(stack.shape[place] for place in order), stack.dtype, read)
    # The place that each axis had at first, by which a writer tells axes that were moved from those that were renamed.
    before = stack.extras.get("order", ())
    first_places = [before[place] if len(before) == len(order) else place for place in order]
    extras: Extras = {**stack.extras, "order": first_places}
    return replace(stack, data=data, axes="".join(stack.axes[place] for place in order), extras=extras)


def move_plane_last(stack: Stack) -> Stack:
    return transpose_lazily(stack, order_ending_in("YXS", stack.axes))


def enclose_key(
    shape: tuple[int, ...], key: Key, margins: Sequence[int]
) -> tuple[tuple[slice, ...], Callable[[Array], Array]]:
    """The box around a key, with a margin along each axis; and the function that cuts the key from that box."""
    wanted = [np.arange(size)[part] for size, part in zip(shape, key, strict=True)]
    box = tuple(
        slice(max(int(np.min(at)) - margin, 0), min(int(np.max(at)) + 1 + margin, size)) if np.size(at) else slice(0, 1)
        for at, margin, size in zip(wanted, margins, shape, strict=True)
    )

    def cut(block: Array) -> Array:
        for axis in reversed(range(len(shape))):
            if not (
                isinstance(part := key[axis], slice)
                and part.step in (None, 1)
                and len(wanted[axis]) == block.shape[axis]
            ):
                block = block.take(wanted[axis] - box[axis].start, axis)
        return block

    return box, cut
