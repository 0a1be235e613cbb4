"""What reconstructing a stack is, whatever measured it."""

import functools
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.data.array_types import Array, Writable
from napari_esure.data.axes import order_ending_in
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Task, run_task
from napari_esure.io.inputs import as_stack
from napari_esure.io.writing import load_into_memory
from napari_esure.networks.devices import choose_device
from napari_esure.reconstruction.solver import Solver
from napari_esure.results.restoration import with_record
from napari_esure.settings import ReconstructionSettings


class Reconstruction:
    """A kind of job checks on creation that it suits the stack."""

    def __init__(self, stack: Stack, settings: ReconstructionSettings, files: Sequence[Path]) -> None:
        self.stack, self.settings = stack.derived(stack.data, *files), settings
        self.device = choose_device(settings.device)
        self.solvers: list[Solver] = []  # that have adapted so far

    def prepare(self) -> Task[Stack]:
        """The result, which is solved as a whole when it is stored or read."""
        raise NotImplementedError

    def write(self, target: Writable) -> Task[None]:
        raise NotImplementedError

    def psf(self) -> Stack:
        raise InputError("k-space has no PSF to save.")

    def preview(self, key: Sequence[slice]) -> tuple[Array, tuple[int, ...]] | None:
        """Of what is being solved, the plane that is nearest to a key, and the index at which it begins."""
        return None

    def _result(self, like: Stack, dtype: np.dtype[Any], job: str, **facts: Any) -> Stack:
        solved = functools.cache(lambda: run_task(load_into_memory(result)))
        data = LazyArray(like.shape, dtype, lambda key: solved().read(key), self.write)
        result = with_record(like.derived(data), job, self.settings, **facts)
        return result

    def _solved_axes(self, kernel: Array) -> str:
        if kernel.ndim == 3 and "Z" not in self.stack.axes:
            raise InputError(f"A 3D PSF or mask needs a Z axis, and {self.stack.name} has {self.stack.axes}.")
        return "ZYX"[-kernel.ndim :]


def read_kernels(given: Any, like: Stack, count: int = 1) -> tuple[list[Array], Stack | None]:
    """A PSF, bead or mask as ZYX or YX, for all of `count` channels or for each; and the stack that held it.

    A bare array is in that order, or in the image's own.
    """
    is_bare = not isinstance(given, str | PathLike | Stack) and not hasattr(given, "coords")
    if is_bare and (np.ndim(given) < 3 or np.shape(given) != like.shape):
        return [np.asarray(given)], None
    stack = as_stack(given)
    stack = stack.with_axes(like.axes) if stack.guessed and stack.shape == like.shape else stack
    channels = "" if stack.guessed else "".join(axis for axis in "CS" if axis in stack.axes)
    if (found := int(np.prod([stack.size(axis) for axis in channels]))) not in (1, count):
        wanted = f"one, or one for each of the image's {count}" if count > 1 else "one"
        raise InputError(f"{stack.name} has {found} channels ({stack.axes}), but a PSF or a mask has {wanted}.")
    values = stack.read((slice(None),) * len(stack.axes)).transpose(order_ending_in(f"YX{channels}", stack.axes))
    plane = len(stack.axes) - len(channels) - 2
    shape = *(size for size in values.shape[:plane] if size > 1), *values.shape[plane : plane + 2], found
    return [*np.moveaxis(values.reshape(shape), -1, 0)], stack
