"""Deconvolution and undersampled Fourier data, for each plane or volume of a stack."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from napari_esure.analysis.survey import ABSURD, survey_stack
from napari_esure.data.channel import channels_of
from napari_esure.data.precision import needs_double
from napari_esure.data.stack import Array, Key, Stack, Writable
from napari_esure.data.validity import blank, filled
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work
from napari_esure.io.inputs import as_stack, reading_notices
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import starting_model
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.wording import describe
from napari_esure.reconstruction import solver
from napari_esure.reconstruction.operators import Operator
from napari_esure.reconstruction.operators.convolution import Convolution
from napari_esure.reconstruction.operators.fourier import Fourier
from napari_esure.reconstruction.solver import Problem
from napari_esure.settings import NoiseSettings, ReconstructionSettings, as_options

LARGEST = 2**26  # values of one plane or volume, which is solved whole
WIDEST_RANGE = 1e9  # in σ; the solver sums squares in float32
TRAINING_PIXELS = 500_000


def _kernel(given: Any, like: Stack) -> tuple[Array, tuple[Path, ...]]:
    """A PSF or a mask as ZYX or YX, and its files. A bare array is in that order, or in the image's own."""
    is_bare = not isinstance(given, str | PathLike | Stack) and not hasattr(given, "coords")
    if is_bare and (np.ndim(given) < 3 or np.shape(given) != like.shape):
        return np.asarray(given), ()
    stack = as_stack(given)
    stack = stack.with_axes(like.axes) if stack.guessed and stack.shape == like.shape else stack
    if not stack.guessed and stack.size("C") * stack.size("S") > 1:
        raise InputError(f"{stack.name} has several channels ({stack.axes}), but a PSF or a mask has one.")
    order = sorted(range(len(stack.axes)), key=lambda place: "YX".find(stack.axes[place]))
    values = stack.read((slice(None),) * len(order)).transpose(order)
    return values.reshape(*(size for size in values.shape[:-2] if size > 1), *values.shape[-2:]), stack.inputs


class Reconstruction:
    """Checks on creation that the operator fits the stack; `prepare` measures, and `write` reconstructs."""

    def __init__(self, stack: Stack, settings: ReconstructionSettings, psf: Any = None, mask: Any = None) -> None:
        kernel, files = _kernel(mask if psf is None else psf, stack)
        self.operator = operator = Fourier(kernel) if psf is None else Convolution(kernel)
        self.stack, self.settings = stack.derived(stack.data, *files), settings
        self._noise: dict[tuple[int, int], NoiseModel] = {}
        self.device, self.steps = choose_device(settings.device), 0
        is_fourier = isinstance(operator, Fourier)
        dimensions = operator.mask.ndim if isinstance(operator, Fourier) else operator.psf.ndim
        self._inner = "ZYX"[-dimensions:]
        if not set(self._inner) <= set(stack.axes):
            raise InputError(
                f"A 3D {'mask' if is_fourier else 'PSF'} needs a Z axis, and {stack.name} has {stack.axes}."
            )
        operator.check(shape := tuple(map(stack.size, self._inner)))
        if math.prod(shape) > LARGEST:
            raise InputError(
                f"Each image is solved whole, and {shape} is more than the limit of {LARGEST} pixels. Crop it."
            )
        if is_fourier and stack.dtype.kind != "c":
            raise InputError(f"k-space is complex, but {stack.name} holds {stack.dtype}.")
        self.dtype = np.dtype(np.complex64 if stack.dtype.kind == "c" else np.float32)

    @property
    def record(self) -> str:
        job = {"job": f"reconstructed ({type(self.operator).__name__})", "options": " ".join(as_options(self.settings))}
        return json.dumps({"software": f"napari-esure {version('napari-esure')}", "source": self.stack.name, **job})

    def prepare(self) -> Work[None]:
        yield from reading_notices(self.stack)
        self._noise = yield from self._noises()
        sigma = min(noise.sigma for noise in self._noise.values())
        if any(needs_double(channel, sigma) for channel in channels_of(self.stack)):
            self.dtype = np.result_type(self.dtype, float)

    def write(self, target: Writable) -> Work[None]:
        noises = self._noise
        parts = [(key, noises[at]) for key, at in self._keys() if at in noises]
        size = math.prod(map(self.stack.size, self._inner))
        trained_on = parts[:: math.ceil(len(parts) / max(TRAINING_PIXELS // size, 1))]
        model = starting_model("unet", 1 + (self.dtype.kind == "c")).to(self.device)
        self.steps, approaches = yield from solver.adapt(model, [self._problem(*p) for p in trained_on], self.settings)
        order = [[axis for axis in self.stack.axes if axis in self._inner].index(axis) for axis in self._inner]
        for key, noise in parts:
            if (key, noise) in trained_on:
                approached = approaches[trained_on.index((key, noise))]
            else:
                approached = yield from solver.approach(model, self._problem(key, noise))
            image = (yield from solver.finished(model, approached)) * np.float64(noise.sigma)
            image = image.transpose(np.argsort(order))
            if isinstance(self.operator, Convolution):
                holes = _blank(self._read(key)).transpose(np.argsort(order))
                image = np.where(holes, self.stack.read(key), image + noise.level)
            target[key] = image.astype(self.dtype)
        for key, at in self._keys():
            if at not in noises:  # alpha, or an empty channel
                target[key] = self.stack.read(key)

    def _noises(self) -> Work[dict[tuple[int, int], NoiseModel]]:
        """By channel and sample."""
        if isinstance(self.operator, Fourier):
            places = list(np.ndindex(self.stack.size("C"), self.stack.size("S")))
            firsts = {(c, s): next(key for key, at in self._keys() if at == (c, s)) for c, s in places}
            sigmas = {
                at: self.settings.sigma or _outer_sigma(self._read(key), self.operator.mask)
                for at, key in firsts.items()
            }
            noises = {at: NoiseModel("gaussian", 0.0, sigma) for at, sigma in sigmas.items()}
        else:
            additive = NoiseSettings(sigma=self.settings.sigma)
            surveys = yield from survey_stack(self.stack, additive, joint=False)
            if any(survey.channel.speckle for survey in surveys):
                raise InputError(
                    f"{self.stack.name} is speckled, and GSURE needs additive noise. Despeckle it first, or give sigma."
                )
            # Where planes differ, the noisiest decides: too little regularising would amplify the noise.
            surveys.sort(key=lambda survey: survey.noise[0].sigma)
            noises = {(survey.channel.number, survey.channel.samples.start): survey.noise[0] for survey in surveys}
        if not (noises := {at: noise for at, noise in noises.items() if noise.sigma > 0}):
            raise InputError(f"No noise can be measured in {self.stack.name}; give sigma.")
        for noise in noises.values():
            yield Notice(f"{self.stack.name}: {describe(noise)}.")
        return noises

    def _keys(self) -> Iterator[tuple[Key, tuple[int, int]]]:
        axes = self.stack.axes
        for index in np.ndindex(
            *(1 if axis in self._inner else size for axis, size in zip(axes, self.stack.shape, strict=True))
        ):
            at = dict(zip(axes, index, strict=True))
            key = tuple(slice(None) if axis in self._inner else place for axis, place in zip(axes, index, strict=True))
            yield key, (at.get("C", 0), at.get("S", 0))

    def _read(self, key: Key) -> Array:
        stored = [axis for axis in self.stack.axes if axis in self._inner]
        return self.stack.values(key).transpose([stored.index(axis) for axis in self._inner])

    def _problem(self, key: Key, noise: NoiseModel) -> Problem:
        y = self._read(key)
        if isinstance(self.operator, Fourier):
            known = np.isfinite(y) & self.operator.mask
            y = np.where(known, y, 0)
            if (
                y.any()
                and (np.abs(np.divide(np.unravel_index(np.abs(y).argmax(), y.shape), y.shape) - 0.5) > 0.35).any()
            ):
                raise InputError(
                    f"The strongest sample of {self.stack.name} lies at its edge. Centre the k-space (fftshift)."
                )
        else:
            known = ~_blank(y)
            y = np.stack(
                [filled(plane[None], ~ok)[0] for plane, ok in zip(_planes(y), _planes(known), strict=True)]
            ).reshape(y.shape)
        variance = np.maximum(noise.variance(ndimage.uniform_filter(y.real.astype(float), 5)) / noise.sigma**2, 0.1)
        single = np.complex64 if np.iscomplexobj(y) else np.float32
        standard = _in_sigmas(y - noise.level, noise.sigma).astype(single)
        return Problem(self.operator, standard, (variance * known).astype(np.float32))


def _in_sigmas(y: Array, sigma: float) -> Array:
    if not sigma / ABSURD <= (np.abs(y).max() or sigma) <= WIDEST_RANGE * sigma:
        raise InputError(f"σ = {sigma:g} is out of all proportion to the measurements.")
    return y / sigma


def _planes(image: Array) -> Array:
    return image.reshape(-1, *image.shape[-2:])


def _blank(image: Array) -> Array:
    return np.stack([blank(plane[None]) for plane in _planes(image)]).reshape(image.shape)


def _outer_sigma(kspace: Array, mask: Array) -> float:
    """From the outermost tenth of the samples, where an image has least energy."""
    radius = np.linalg.norm(np.meshgrid(*(np.linspace(-1, 1, side) for side in mask.shape), indexing="ij"), axis=0)
    outer = kspace[mask & (radius >= np.quantile(radius[mask], 0.9))]
    return float(np.nanmedian(np.abs([outer.real, outer.imag])) / NORMAL_MAD)


@dataclass(frozen=True)
class _Scaled:
    operator: Operator
    norm: float = 1.0

    def forward(self, x: Array) -> Array:
        return np.asarray(self.operator.forward(x)) / self.norm

    def adjoint(self, y: Array) -> Array:
        return np.asarray(self.operator.adjoint(y)) / self.norm


def solve_any(y: Array, operator: Operator, settings: ReconstructionSettings) -> Work[Array]:
    if settings.sigma is None:
        raise InputError("The noise behind an operator of your own cannot be measured; give sigma.")
    scaled, rng = _Scaled(operator), np.random.default_rng(0)
    x = scaled.adjoint(y)
    if x.ndim < 2 or x.size > LARGEST or not np.isfinite(x).all():
        raise InputError(f"The adjoint must give a finite image of at most {LARGEST} pixels; it gave shape {x.shape}.")
    trial = rng.normal(size=x.shape).astype(x.dtype)
    for _ in range(12):  # the power method
        measured = scaled.forward(trial := trial / np.linalg.norm(trial))
        returned = scaled.adjoint(measured)
        if measured.shape != y.shape or not np.isclose(
            np.vdot(trial, returned).real, np.vdot(measured, measured).real, 0.05, 0
        ):
            raise InputError(
                "The operator's forward must give the measurements' shape, and its adjoint must be the true adjoint."
            )
        trial = returned
    scaled = replace(scaled, norm=float(np.linalg.norm(measured)))
    model = starting_model("unet", 1 + np.iscomplexobj(x)).to(choose_device(settings.device))
    problem = Problem(scaled, _in_sigmas(y, settings.sigma), (measured != 0).astype(np.float32))
    _, (approached,) = yield from solver.adapt(model, [problem], settings)
    return (yield from solver.finished(model, approached)) * (settings.sigma / scaled.norm)
