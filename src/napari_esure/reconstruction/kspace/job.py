"""The job that reconstructs MRI images from a stack of undersampled k-space.

Each plane of k-space, or each volume if the mask is 3D, gives one complex image. For each, the noise is measured and
whitened, the coils' sensitivities are estimated, and the plug-and-play solver inverts the sampled Fourier transform.
A stack without an axis of coils is treated as having one coil.

An index here picks one plane or volume. It runs over the axes that are neither solved nor that of the coils.

Plug-and-play means that the solver alternates between fitting the data and denoising with a network. A sample is one
measured value of k-space, and σ is the noise's standard deviation in its real or imaginary part.
"""

import math
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_esure.analysis.merging import drop_axis
from napari_esure.data.array_types import Array, Writable
from napari_esure.data.channel import Index, list_channels
from napari_esure.data.precision import needs_double
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task
from napari_esure.io.inputs import announce_reading, as_stack
from napari_esure.io.reading import open_stack
from napari_esure.noise.model import format_number
from napari_esure.reconstruction.job import Reconstruction, read_kernels
from napari_esure.reconstruction.kspace.coils import estimate_coil_maps
from napari_esure.reconstruction.kspace.fourier import Fourier
from napari_esure.reconstruction.kspace.noise import estimate_noise_covariance, whitening_matrix
from napari_esure.reconstruction.operators import NumpyOperator, from_components
from napari_esure.reconstruction.problem import ProbedProblem, Problem, check_range
from napari_esure.reconstruction.solver import MAX_SOLVED_VALUES, Solver
from napari_esure.settings import ReconstructionSettings

# The test that k-space is centred, by where its strongest sample lies.
#
# The test applies only if that sample exceeds this many σ. Noise alone stays below, and may peak anywhere.
MIN_KSPACE_PEAK = 10
# The sample may lie this far from the centre, as a fraction of a side. It lies at 0.5 in uncentred data, and far nearer
# in partial Fourier data.
MAX_PEAK_DISTANCE = 0.35

# These two values are empirical.
#
# The solver is tuned on images of about this many pixels in all. Each is solved twice, so more take longer.
ADAPTATION_PIXELS = 500_000
MULTI_COIL_ITERATIONS_PER_ROUND = 12  # of fitting, between two denoisings; with one coil, one iteration is exact

MIN_DIVISOR = 1e-300  # only prevents a division by zero


class _ScaledProblem(NamedTuple):
    """A problem whose images are scaled so that their noise is even. `unit` takes them back to the data's units."""

    problem: Problem
    unit: Array  # (set of coil maps, ...)


class KSpaceReconstruction(Reconstruction):
    """The reconstruction of a stack of centred, complex k-space.

    Parameters
    ----------
    stack : Stack
        The k-space. Samples that are exactly 0 in all coils count as not measured.
    settings : ReconstructionSettings
        Its `coils` names the axis of coils, if there is one. The result lacks that axis.
    mask : array, Stack, path or None
        Where k-space was sampled, in 2D or 3D. With None, each plane is solved from its samples that are not 0.
    """

    def __init__(self, stack: Stack, settings: ReconstructionSettings, mask: Any) -> None:
        self._coil_axis = settings.coils or ""
        result_template = _drop_coil_axis(stack, self._coil_axis)
        if mask is not None:
            pattern, files = self._read_mask(mask, stack, result_template)
        elif stack.size("Z") > 1 and self._coil_axis != "Z":
            raise InputError(
                f"Give a mask for {stack.name}: a 3D one if Z is an axis of k-space, and a 2D one for slices."
            )
        else:
            pattern = np.ones((1, 1))  # broadcasts to any plane
            files = ()
        super().__init__(stack, settings, files)
        self._result_template = result_template.derive(result_template.data, *self.stack.inputs)

        if pattern.ndim not in (2, 3) or not pattern.any():
            raise InputError(f"A mask is a 2D or 3D image with some samples; this one has shape {pattern.shape}.")
        self._solved_axes = self._find_solved_axes(pattern)
        self._mask = pattern != 0
        self._image_shape = tuple(self._result_template.size(axis) for axis in self._solved_axes)
        if mask is not None and pattern.shape != self._image_shape:
            raise InputError(f"The mask has shape {pattern.shape}, but the k-space has {self._image_shape}.")

        coil_count = stack.size(self._coil_axis) if self._coil_axis else 1
        sample_count = math.prod(self._image_shape) * coil_count
        if sample_count > MAX_SOLVED_VALUES:
            raise InputError(
                f"Each image is solved whole, and its {sample_count} samples are over the limit of {MAX_SOLVED_VALUES}."
            )
        if stack.dtype.kind != "c":
            raise InputError(f"k-space is complex, but {stack.name} holds {stack.dtype}.")

    def prepare(self) -> Task[Stack]:
        yield from announce_reading(self.stack)
        covariance = self._find_first_covariance()
        coil_sigmas = np.sqrt(covariance.diagonal().real)
        sigma = np.sqrt(np.mean(coil_sigmas**2))
        text = f"{self.stack.name}: Gaussian noise (σ = {format_number(sigma)})"
        if len(coil_sigmas) > 1:
            correlations = np.triu(covariance, 1) / np.outer(coil_sigmas, coil_sigmas).clip(MIN_DIVISOR)
            text += f" in {len(coil_sigmas)} coils, which correlate by up to {np.abs(correlations).max():.2f}"
        yield Notice(f"{text}.")

        is_double = any(needs_double(channel, sigma) for channel in list_channels(self.stack))
        dtype = np.dtype(np.complex128 if is_double else np.complex64)
        return self._make_lazy_result(self._result_template, dtype, "reconstructed")

    def write(self, target: Writable) -> Task[None]:
        indices = list(self._iterate_indices())
        sampled = [index for index in indices if self._has_samples(index)]
        prepared = yield from self._prepare_adaptation(sampled)
        solver = Solver(self.settings)
        rng = np.random.default_rng(self.settings.seed)
        yield from solver.adapt([ProbedProblem.with_white_noise(each.problem, rng) for each in prepared.values()])
        yield Notice(f"{self.stack.name}: stops after {solver.plan}.")
        self.solvers = [solver]

        empty = set(indices).difference(sampled)
        axis_order = [self._solved_axes.index(axis) for axis in self._result_template.axes if axis in self._solved_axes]
        for number, index in enumerate(indices):
            yield Progress("Reconstructing", number / len(indices))
            if index in empty:
                image = np.zeros(self._image_shape, complex)
            else:
                problem, unit = prepared.get(index) or self._make_problem(index)
                solution = yield from solver.solve(problem)
                image = _combine_sets(from_components(solution) * unit)
            target[self._make_key(self._result_template, index)] = image.transpose(axis_order)

    def _prepare_adaptation(self, indices: Sequence[Index]) -> Task[dict[Index, _ScaledProblem]]:
        """Return the problems of evenly spaced images, for the solver to adapt to."""
        max_count = max(ADAPTATION_PIXELS // math.prod(self._image_shape), 1)
        stride = math.ceil(len(indices) / max_count)
        problems: dict[Index, _ScaledProblem] = {}
        for index in indices[::stride]:
            yield Progress("Preparing", len(problems) * stride / len(indices))
            problems[index] = self._make_problem(index)
        return problems

    def _read_mask(self, mask: Any, stack: Stack, result_template: Stack) -> tuple[Array, tuple[Path, ...]]:
        """Return the mask and its files. As given, it may have the coils' axis, or a length of 1 along the readout."""
        given = open_stack(mask) if isinstance(mask, str | PathLike) else mask
        shape = np.shape(given)
        files = getattr(given, "inputs", ())
        if self._coil_axis and shape == stack.shape:
            given = drop_axis(as_stack(given, stack.axes), stack.axes.index(self._coil_axis))
        elif len(shape) in (2, 3) and 1 in shape[-2:] and result_template.axes.endswith("ZYX"[-len(shape) :]):
            full_shape = result_template.shape[-len(shape) :]
            if all(size in (1, side) for size, side in zip(shape, full_shape, strict=True)):
                return np.broadcast_to(as_stack(given).data[...], full_shape), files
        (pattern,), _ = read_kernels(given, result_template)
        return pattern, files

    def _iterate_indices(self) -> Iterator[Index]:
        """Yield the index of each plane or volume."""
        sizes = zip(self._result_template.axes, self._result_template.shape, strict=True)
        return np.ndindex(tuple(size for axis, size in sizes if axis not in self._solved_axes))

    def _make_key(self, stack: Stack, index: Index) -> tuple[int | slice, ...]:
        """Return the key of one plane or volume, with all its coils, in the input or in the result."""
        whole_axes = self._coil_axis + self._solved_axes
        coordinates = iter(index)
        return tuple(slice(None) if axis in whole_axes else next(coordinates) for axis in stack.axes)

    def _read(self, index: Index) -> tuple[Array, Array]:
        """Return k-space as (coil, ...), and the mask of where it was sampled. It is 0 everywhere else."""
        wanted_axes = self._coil_axis + self._solved_axes
        stored_axes = [axis for axis in self.stack.axes if axis in wanted_axes]
        kspace = self.stack.values(self._make_key(self.stack, index))
        kspace = kspace.transpose([stored_axes.index(axis) for axis in wanted_axes]).reshape(-1, *self._image_shape)
        mask = self._mask & np.isfinite(kspace).all(axis=0) & (kspace != 0).any(axis=0)
        return np.where(mask, kspace, 0), mask

    def _has_samples(self, index: Index) -> bool:
        _, mask = self._read(index)
        return bool(mask.any())

    def _find_first_covariance(self) -> Array:
        """Return the noise covariance of the first plane or volume that shows any noise."""
        for index in self._iterate_indices():
            kspace, mask = self._read(index)
            covariance = self._estimate_covariance(kspace, mask)
            if covariance.any():
                return covariance
        raise InputError(f"No noise can be measured in {self.stack.name}; give sigma.")

    def _estimate_covariance(self, kspace: Array, mask: Array) -> Array:
        """Return the covariance of the noise between the coils, or zeros. A σ that the user gave sets its level."""
        if not mask.any():
            return np.zeros((1, 1))
        covariance = estimate_noise_covariance(kspace, mask)
        sigma = self.settings.sigma
        if sigma is None:
            return covariance
        if not covariance.any():
            return sigma**2 * np.eye(len(kspace))
        return sigma**2 * (covariance / covariance.diagonal().real.mean())

    def _make_problem(self, index: Index) -> _ScaledProblem:
        """Return the problem of one plane or volume, with white noise of σ = 1 and an operator of norm at most 1."""
        kspace, mask = self._read(index)
        covariance = self._estimate_covariance(kspace, mask)
        if not covariance.any():
            raise InputError(f"No noise can be measured in {self.stack.name}; give sigma.")
        sigma = math.sqrt(covariance.diagonal().real.mean())
        check_range(np.abs(kspace).max(), sigma)
        if _is_off_centre(kspace, sigma):
            raise InputError(
                f"The strongest sample of {self.stack.name} lies at its edge. Centre the k-space (fftshift)."
            )

        sensitivities = estimate_coil_maps(kspace, mask, sigma)
        whitening = whitening_matrix(covariance)
        maps = np.tensordot(whitening, sensitivities, axes=1)
        y = np.tensordot(whitening, kspace, axes=1)
        # Dividing each pixel's maps by their spectral norm gives the operator a norm of at most 1.
        unit = 1 / np.linalg.norm(maps, ord=2, axis=(0, 1)).clip(MIN_DIVISOR)
        iterations = MULTI_COIL_ITERATIONS_PER_ROUND if len(maps) > 1 else 1
        operator = NumpyOperator(Fourier(mask, (maps * unit).astype(np.complex64)), iterations)
        problem = Problem.with_unit_noise(operator, y.astype(complex), mask[None], self.device)
        return _ScaledProblem(problem, unit * np.linalg.norm(sensitivities, axis=0))


def _drop_coil_axis(stack: Stack, coil_axis: str) -> Stack:
    """Return a stack with the shape and metadata that the result will have."""
    if not coil_axis:
        return stack
    if list(stack.axes).count(coil_axis) != 1 or coil_axis in "YX":
        hint = " (a guess; name the axes, as in CYX)" if stack.guessed else ""
        raise InputError(f"coils is {coil_axis}, but the axes of {stack.name} are {stack.axes}{hint}.")
    return drop_axis(stack, stack.axes.index(coil_axis))


def _is_off_centre(kspace: Array, sigma: float) -> bool:
    """Return whether (coil, ...) has a clear peak near its edge, as it has without an fftshift."""
    shape = kspace.shape[1:]
    magnitudes = np.abs(kspace)
    peak_position = np.divide(np.unravel_index(magnitudes.sum(axis=0).argmax(), shape), shape)
    return bool(np.abs(peak_position - 0.5).max() > MAX_PEAK_DISTANCE and magnitudes.max() > MIN_KSPACE_PEAK * sigma)


def _combine_sets(images: Array) -> Array:
    """Return the root sum of squares of the images of all sets of coil maps, with the phase of the first."""
    return np.linalg.norm(images, axis=0) * np.exp(1j * np.angle(images[0]))
