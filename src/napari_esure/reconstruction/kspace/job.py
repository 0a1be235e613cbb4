"""An image for each plane or volume of k-space. One coil is the case in which there is no axis of coils."""

import math
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.analysis.merging import drop_axis
from napari_esure.data.array_types import Array, Writable
from napari_esure.data.channel import list_channels
from napari_esure.data.precision import needs_double
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task
from napari_esure.io.inputs import as_stack, reading_notices
from napari_esure.io.reading import open_stack
from napari_esure.noise.model import format_number
from napari_esure.reconstruction.job import Reconstruction, read_kernels
from napari_esure.reconstruction.kspace.coils import coil_maps
from napari_esure.reconstruction.kspace.fourier import Fourier
from napari_esure.reconstruction.kspace.noise import noise_covariance, whitening
from napari_esure.reconstruction.operators import OnArrays, from_parts
from napari_esure.reconstruction.problem import ProbedProblem, Problem, check_range, with_unit_noise
from napari_esure.reconstruction.solver import MAX_VALUES, Solver
from napari_esure.settings import ReconstructionSettings

FAINTEST_PEAK = 10  # σ; noise alone stays below it, and peaks anywhere
FARTHEST_CENTRE = 0.35  # of a side; uncentred k-space peaks at 0.5, and partial Fourier well short of this
# Empirical choices. Training takes about so many pixels, each of which is solved twice. A round has so many iterations
# with several coils; with one, a single iteration is exact.
TRAINING_PIXELS, ITERATIONS = 500_000, 12


class KSpace(Reconstruction):
    """Without a mask, the samples are those of each plane that are not zero."""

    def __init__(self, stack: Stack, settings: ReconstructionSettings, mask: Any) -> None:
        self._coils = settings.coils or ""
        if self._coils and ([*stack.axes].count(self._coils) != 1 or self._coils in "YX"):
            guess = " (a guess; name the axes, as in CYX)" * stack.guessed
            raise InputError(f"coils is {self._coils}, but the axes of {stack.name} are {stack.axes}{guess}.")
        self._like = drop_axis(stack, stack.axes.index(self._coils)) if self._coils else stack
        if mask is None and stack.size("Z") > 1 and self._coils != "Z":
            raise InputError(
                f"Give a mask for {stack.name}: a 3D one if Z is an axis of k-space, and a 2D one for slices."
            )
        kernel, files = (np.ones((1, 1)), ()) if mask is None else self._read_mask(mask, stack)
        super().__init__(stack, settings, files)
        self._like = self._like.derived(self._like.data, *self.stack.inputs)
        if kernel.ndim not in (2, 3) or not kernel.any():
            raise InputError(f"A mask is a 2D or 3D image with some samples; this one has shape {kernel.shape}.")
        self._axes, self._mask = self._solved_axes(kernel), kernel != 0
        self._shape = tuple(map(self._like.size, self._axes))
        if mask is not None and kernel.shape != self._shape:
            raise InputError(f"The mask has shape {kernel.shape}, but the k-space has {self._shape}.")
        if (values := math.prod(self._shape) * (stack.size(self._coils) if self._coils else 1)) > MAX_VALUES:
            raise InputError(
                f"Each image is solved whole, and its {values} samples are over the limit of {MAX_VALUES}."
            )
        if stack.dtype.kind != "c":
            raise InputError(f"k-space is complex, but {stack.name} holds {stack.dtype}.")

    def prepare(self) -> Task[Stack]:
        yield from reading_notices(self.stack)
        measured = (self._covariance(*self._read(place)) for place in self._places())
        if (covariance := next((each for each in measured if each.any()), None)) is None:
            raise InputError(f"No noise can be measured in {self.stack.name}; give sigma.")
        sigmas = np.sqrt(covariance.diagonal().real)
        text = f"{self.stack.name}: Gaussian noise (σ = {format_number(sigma := np.sqrt(np.mean(sigmas**2)))})"
        if len(sigmas) > 1:
            shared = np.abs(np.triu(covariance, 1) / np.outer(sigmas, sigmas).clip(1e-300)).max()
            text += f" in {len(sigmas)} coils, which correlate by up to {shared:.2f}"
        yield Notice(f"{text}.")
        is_precise = any(needs_double(channel, sigma) for channel in list_channels(self.stack))
        return self._result(self._like, np.dtype(np.complex128 if is_precise else np.complex64), "reconstructed")

    def write(self, target: Writable) -> Task[None]:
        places, solver, rng = [*self._places()], Solver(self.settings), np.random.default_rng(self.settings.seed)
        filled = dict.fromkeys(place for place in places if self._read(place)[1].any())
        every = math.ceil(len(filled) / max(TRAINING_PIXELS // math.prod(self._shape), 1))
        tried: dict[tuple[int, ...], tuple[Problem, Array]] = {}
        for place in [*filled][::every]:
            yield Progress("Preparing", len(tried) * every / len(filled))
            tried[place] = self._problem(place)
        yield from solver.adapt([ProbedProblem.with_white_noise(problem, rng) for problem, _ in tried.values()])
        yield Notice(f"{self.stack.name}: stops after {solver.plan}.")
        self.solvers, order = [solver], [self._axes.index(axis) for axis in self._like.axes if axis in self._axes]
        for count, place in enumerate(places):
            yield Progress("Reconstructing", count / len(places))
            image = np.zeros(self._shape, complex)
            if place in filled:
                problem, unit = tried.get(place) or self._problem(place)
                sets = from_parts((yield from solver.solve(problem))) * unit
                image = np.linalg.norm(sets, axis=0) * np.exp(1j * np.angle(sets[0]))
            target[self._key(self._like, place)] = image.transpose(order)

    def _read_mask(self, mask: Any, stack: Stack) -> tuple[Array, tuple[Path, ...]]:
        """It may have the coils' axis too, or a length of 1 along the readout."""
        given, like = open_stack(mask) if isinstance(mask, str | PathLike) else mask, self._like
        shape, files = np.shape(given), getattr(given, "inputs", ())
        if self._coils and shape == stack.shape:
            given = drop_axis(as_stack(given, stack.axes), stack.axes.index(self._coils))
        elif len(shape) in (2, 3) and 1 in shape[-2:] and like.axes.endswith("ZYX"[-len(shape) :]):
            full = like.shape[-len(shape) :]
            if all(size in (1, side) for size, side in zip(shape, full, strict=True)):
                return np.broadcast_to(as_stack(given).data[...], full), files
        return read_kernels(given, like)[0][0], files

    def _places(self) -> Iterator[tuple[int, ...]]:
        """Along the axes that are neither solved nor the coils'."""
        like = self._like
        return np.ndindex(*(size for axis, size in zip(like.axes, like.shape, strict=True) if axis not in self._axes))

    def _key(self, stack: Stack, place: tuple[int, ...]) -> tuple[int | slice, ...]:
        remaining = iter(place)
        return tuple(slice(None) if axis in self._coils + self._axes else next(remaining) for axis in stack.axes)

    def _read(self, place: tuple[int, ...]) -> tuple[Array, Array]:
        """(coil, ...), and where it was sampled."""
        stack, wanted = self.stack, self._coils + self._axes
        held = [axis for axis in stack.axes if axis in wanted]
        kspace = stack.values(self._key(stack, place)).transpose([*map(held.index, wanted)]).reshape(-1, *self._shape)
        mask = self._mask & np.isfinite(kspace).all(0) & (kspace != 0).any(0)
        return np.where(mask, kspace, 0), mask

    def _covariance(self, kspace: Array, mask: Array) -> Array:
        """A given σ sets its level."""
        covariance, sigma = noise_covariance(kspace, mask) if mask.any() else np.zeros((1, 1)), self.settings.sigma
        if sigma is None or not mask.any():
            return covariance
        return sigma**2 * (covariance / covariance.diagonal().real.mean() if covariance.any() else np.eye(len(kspace)))

    def _problem(self, place: tuple[int, ...]) -> tuple[Problem, Array]:
        """And the unit of each pixel of its images, in which the noise is even."""
        kspace, mask = self._read(place)
        if not (covariance := self._covariance(kspace, mask)).any():
            raise InputError(f"No noise can be measured in {self.stack.name}; give sigma.")
        check_range(np.abs(kspace).max(), sigma := math.sqrt(covariance.diagonal().real.mean()))
        strongest = np.divide(np.unravel_index(np.abs(kspace).sum(0).argmax(), mask.shape), mask.shape)
        if np.abs(strongest - 0.5).max() > FARTHEST_CENTRE and np.abs(kspace).max() > FAINTEST_PEAK * sigma:
            raise InputError(
                f"The strongest sample of {self.stack.name} lies at its edge. Centre the k-space (fftshift)."
            )
        sensitivities = coil_maps(kspace, mask, sigma)
        maps, y = (np.tensordot(whitening(covariance), each, 1) for each in (sensitivities, kspace))
        unit = 1 / np.linalg.norm(maps, 2, axis=(0, 1)).clip(1e-300)
        operator = OnArrays(Fourier(mask, (maps * unit).astype(np.complex64)), ITERATIONS if len(maps) > 1 else 1)
        problem = with_unit_noise(operator, y.astype(complex), mask[None], self.device)
        return problem, unit * np.linalg.norm(sensitivities, axis=0)
