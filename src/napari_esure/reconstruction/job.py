"""The interface of a job that reconstructs a stack, and what its two kinds, deconvolution and k-space, share.

Long work is a task: a generator that yields events, such as progress, and returns its result.
"""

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
from napari_esure.results.record import with_record
from napari_esure.settings import ReconstructionSettings


class Reconstruction:
    """A job that reconstructs one stack.

    A subclass checks in its constructor that it suits the stack, and defines `prepare` and `write`.

    Parameters
    ----------
    stack : Stack
        The measurements.
    settings : ReconstructionSettings
        What the user asked for.
    files : sequence of Path
        The files of any PSF, bead or mask. They count as inputs, so the result cannot overwrite them.

    Attributes
    ----------
    solvers : list of Solver
        Those that have been adapted so far. They tell how many iterations and training steps were taken.
    """

    def __init__(self, stack: Stack, settings: ReconstructionSettings, files: Sequence[Path]) -> None:
        self.stack = stack.derive(stack.data, *files)
        self.settings = settings
        self.device = choose_device(settings.device)
        self.solvers: list[Solver] = []

    def prepare(self) -> Task[Stack]:
        """Measure the noise, and return a lazy result. That is solved as a whole when it is stored or first read."""
        raise NotImplementedError

    def write(self, target: Writable) -> Task[None]:
        """Solve the whole stack into an array of the result's shape. `prepare` must have run."""
        raise NotImplementedError

    def psf(self) -> Stack:
        """Return the point spread function that the job uses."""
        raise InputError("k-space has no PSF to save.")

    def preview(self, key: Sequence[slice]) -> tuple[Array, tuple[int, ...]] | None:
        """Return the plane of the solution in progress that is nearest to `key`, or None if there is none.

        It comes with the index in the result at which it begins.
        """
        return None

    def _make_lazy_result(self, like: Stack, dtype: np.dtype[Any], job: str, **facts: Any) -> Stack:
        """Return a stack with the shape and metadata of `like`, which `write` fills. `facts` go into its record.

        The record is the account, kept in the result's metadata, of how it was made. `job` names the kind of work
        there.
        """

        @functools.cache
        def solve_once() -> Stack:
            return run_task(load_into_memory(result))

        data = LazyArray(like.shape, dtype, lambda key: solve_once().read(key), self.write)
        result = with_record(like.derive(data), job, self.settings, **facts)
        return result

    def _find_solved_axes(self, kernel: Array) -> str:
        """Return the axes along which a PSF or a mask acts: "YX" or "ZYX"."""
        if kernel.ndim == 3 and "Z" not in self.stack.axes:
            raise InputError(f"A 3D PSF or mask needs a Z axis, and {self.stack.name} has {self.stack.axes}.")
        return "ZYX"[-kernel.ndim :]


def read_kernels(given: Any, like: Stack, channel_count: int = 1) -> tuple[list[Array], Stack | None]:
    """Read a PSF, the image of a bead, or a mask.

    Parameters
    ----------
    given : path, Stack, xarray or array
        A bare array is taken as ZYX or YX, unless it has the shape of `like`, in which case it takes the axes of
        `like`.
    like : Stack
        The stack that is to be reconstructed.
    channel_count : int
        How many channels the kernels are for.

    Returns
    -------
    kernels : list of ndarray
        One for all channels, or one for each; as (z, y, x) or (y, x).
    source : Stack or None
        The stack that held them, or None for a bare array that was taken as it is.
    """
    # A bare array is one that does not name its axes. An xarray names them, and is recognised by its `coords`.
    is_bare = not isinstance(given, str | PathLike | Stack) and not hasattr(given, "coords")
    if is_bare and (np.ndim(given) < 3 or np.shape(given) != like.shape):
        return [np.asarray(given)], None

    stack = as_stack(given)
    if stack.guessed and stack.shape == like.shape:
        stack = stack.with_axes(like.axes)
    # An axis that is only guessed to hold channels is taken for Z.
    channel_axes = "" if stack.guessed else "".join(axis for axis in "CS" if axis in stack.axes)
    kernel_count = int(np.prod([stack.size(axis) for axis in channel_axes]))
    if kernel_count not in (1, channel_count):
        wanted = f"one, or one for each of the image's {channel_count}" if channel_count > 1 else "one"
        raise InputError(f"{stack.name} has {kernel_count} channels ({stack.axes}), but a PSF or a mask has {wanted}.")

    values = stack.read((slice(None),) * len(stack.axes))
    values = values.transpose(order_ending_in(f"YX{channel_axes}", stack.axes))
    y_axis = len(stack.axes) - len(channel_axes) - 2
    depth_shape = [size for size in values.shape[:y_axis] if size > 1]
    plane_shape = values.shape[y_axis : y_axis + 2]
    values = values.reshape(*depth_shape, *plane_shape, kernel_count)
    return list(np.moveaxis(values, -1, 0)), stack
