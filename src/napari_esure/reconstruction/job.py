"""Deconvolution and undersampled Fourier data, for each plane or volume of a stack."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from napari_esure.analysis.survey import survey_stack
from napari_esure.data.axes import order_ending_in
from napari_esure.data.channel import Channel, Index, alpha_of, channels_of, moved
from napari_esure.data.lazy import LazyArray
from napari_esure.data.precision import needs_double
from napari_esure.data.stack import WHOLE, Array, Stack, Writable
from napari_esure.data.validity import blank, filled
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work, finish
from napari_esure.inference.restoration import with_record
from napari_esure.io.inputs import as_stack, reading_notices
from napari_esure.io.writing import in_memory
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import starting_model
from napari_esure.noise.estimation.mad import NORMAL_MAD
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.reconstruction import solver
from napari_esure.reconstruction.operators.convolution import Convolution
from napari_esure.reconstruction.operators.fourier import Fourier
from napari_esure.reconstruction.solver import MOST_VALUES, Problem, in_sigmas
from napari_esure.settings import FINDINGS, NoiseSettings, ReconstructionSettings

FARTHEST_CENTRE = 0.35  # of a side; uncentred k-space peaks at 0.5, and partial Fourier well short of this
# Empirical choices. The variance follows the brightness over this side, and is at least a share of the mean, so that
# dark pixels do not get all the weight. Training takes about so many pixels, each of which is solved twice. In k-space,
# σ is measured beyond this quantile of the radius.
BRIGHTNESS_SIDE, LEAST_VARIANCE, TRAINING_PIXELS, OUTER_QUANTILE = 5, 0.1, 500_000, 0.9


def _kernel(given: Any, like: Stack) -> tuple[Array, tuple[Path, ...]]:
    """A PSF or a mask as ZYX or YX, and its files. A bare array is in that order, or in the image's own."""
    is_bare = not isinstance(given, str | PathLike | Stack) and not hasattr(given, "coords")
    if is_bare and (np.ndim(given) < 3 or np.shape(given) != like.shape):
        return np.asarray(given), ()
    stack = as_stack(given)
    stack = stack.with_axes(like.axes) if stack.guessed and stack.shape == like.shape else stack
    if not stack.guessed and stack.size("C") * stack.size("S") > 1:
        raise InputError(f"{stack.name} has several channels ({stack.axes}), but a PSF or a mask has one.")
    order = order_ending_in("YX", stack.axes)
    values = stack.read((slice(None),) * len(order)).transpose(order)
    return values.reshape(*(size for size in values.shape[:-2] if size > 1), *values.shape[-2:]), stack.inputs


@dataclass(frozen=True)
class Part:
    """The planes of a channel that are solved together: one, or a volume."""

    channel: Channel
    indices: tuple[Index, ...]
    shape: tuple[int, ...]

    def read(self) -> Array:
        """(plane, component, y, x)"""
        return np.stack([self.channel.read(index, WHOLE) for index in self.indices])

    def joined(self, planes: Array) -> Array:
        return np.reshape([self.channel.encoding.encode(plane) for plane in planes], self.shape)


class Reconstruction:
    """Checks on creation that the operator fits the stack."""

    def __init__(self, stack: Stack, settings: ReconstructionSettings, psf: Any = None, mask: Any = None) -> None:
        kernel, files = _kernel(mask if psf is None else psf, stack)
        self.operator = Fourier(kernel) if psf is None else Convolution(kernel)
        self.stack, self.settings = stack.derived(stack.data, *files), settings
        self.device, self.steps = choose_device(settings.device), 0
        self._channels = [part for channel in channels_of(self.stack) for part in channel.separated()]
        self._noise: dict[int, NoiseModel] = {}  # by the channel's place
        if kernel.ndim == 3 and "Z" not in stack.axes:
            raise InputError(f"A 3D PSF or mask needs a Z axis, and {stack.name} has {stack.axes}.")
        self._shape = tuple(map(stack.size, "ZYX"[-kernel.ndim :]))
        self.operator.check(self._shape)
        if math.prod(self._shape) > MOST_VALUES:
            raise InputError(
                f"Each image is solved whole, and {self._shape} is over the limit of {MOST_VALUES} pixels."
            )
        if psf is None and stack.dtype.kind != "c":
            raise InputError(f"k-space is complex, but {stack.name} holds {stack.dtype}.")

    def prepare(self) -> Work[Stack]:
        """The result, which is solved as a whole when it is stored or read."""
        yield from reading_notices(self.stack)
        if isinstance(self.operator, Fourier):
            for channel in self._channels:
                part = next(self._parts(channel))
                sigma = self.settings.sigma or _outer_sigma(part.joined(part.read()), self.operator.mask)
                self._noise[channel.place] = Gaussian(0.0, sigma)
        else:
            surveys = yield from survey_stack(
                self.stack, NoiseSettings(sigma=self.settings.sigma, ignore=",".join(FINDINGS)), joint=False
            )
            if not all(survey.noise[0].is_additive for survey in surveys):
                raise InputError(
                    f"{self.stack.name} is speckled, and GSURE needs additive noise. Despeckle it first, or give sigma."
                )
            # Where planes differ, the noisiest decides: too little regularising would amplify the noise.
            self._noise = {s.channel.place: s.noise[0] for s in sorted(surveys, key=lambda s: s.noise[0].sigma)}
        self._noise = {place: noise for place, noise in self._noise.items() if noise.sigma > 0}
        if not self._noise:
            raise InputError(f"No noise can be measured in {self.stack.name}; give sigma.")
        for noise in self._noise.values():
            yield Notice(f"{self.stack.name}: {noise}.")
        sigma = min(noise.sigma for noise in self._noise.values())
        self._channels = [replace(channel, precise=needs_double(channel, sigma)) for channel in self._channels]
        dtype = np.result_type(*(channel.result_dtype for channel in self._channels))
        solved = functools.cache(lambda: finish(in_memory(result)))
        data = LazyArray(self.stack.shape, dtype, lambda key: solved().read(key), self._write)
        result = with_record(self.stack.derived(data), f"reconstructed ({type(self.operator).__name__})", self.settings)
        return result

    def _write(self, target: Writable) -> Work[None]:
        parts = [part for channel in self._channels if channel.place in self._noise for part in self._parts(channel)]
        every = math.ceil(len(parts) / max(TRAINING_PIXELS // math.prod(self._shape), 1))
        model = starting_model("unet", self._channels[0].encoding.components).to(self.device)
        self.steps, approaches = yield from solver.adapt(model, [*map(self._problem, parts[::every])], self.settings)
        for number, part in enumerate(parts):
            channel, noise = part.channel, self._noise[part.channel.place]
            if number % every:
                approached = yield from solver.approach(model, self._problem(part))
            else:
                approached = approaches[number // every]
            image = (yield from solver.finished(model, approached)) * np.float64(noise.sigma) + noise.level
            for index, plane in zip(part.indices, image.reshape(-1, 1, *self._shape[-2:]), strict=True):
                key, block = channel.key(index, WHOLE), channel.as_stored(channel.encoding.decode(plane))
                if isinstance(self.operator, Convolution):
                    holes = blank(channel.read(index, WHOLE)) * np.ones((channel.encoding.components, 1, 1))
                    block = np.where(channel.as_stored(holes) != 0, self.stack.read(key), block)
                target[key] = block
        for channel in [*alpha_of(self.stack), *(each for each in self._channels if each.place not in self._noise)]:
            channel.copy_to(target)

    def _parts(self, channel: Channel) -> Iterator[Part]:
        depth = channel.grid_axes.index("Z") if len(self._shape) == 3 else None
        for index in np.ndindex(*(1 if axis == depth else size for axis, size in enumerate(channel.grid))):
            planes = [index] if depth is None else [moved(index, depth, z) for z in range(self._shape[0])]
            yield Part(channel, tuple(planes), self._shape)

    def _problem(self, part: Part) -> Problem:
        planes, noise = part.read(), self._noise[part.channel.place]
        if isinstance(self.operator, Fourier):
            known = np.isfinite(y := part.joined(planes)) & self.operator.mask
            y = np.where(known, y, 0)
            place = np.divide(np.unravel_index(np.abs(y).argmax(), y.shape), y.shape)
            if y.any() and np.abs(place - 0.5).max() > FARTHEST_CENTRE:
                raise InputError(
                    f"The strongest sample of {self.stack.name} lies at its edge. Centre the k-space (fftshift)."
                )
        else:
            holes = np.stack([blank(plane) for plane in planes])
            known, y = ~holes.reshape(self._shape), part.joined(np.stack([*map(filled, planes, holes)]))
        brightness = ndimage.uniform_filter(y.real, BRIGHTNESS_SIDE)
        variance = np.maximum(noise.variance(brightness) / noise.sigma**2, LEAST_VARIANCE)
        standard = in_sigmas(y - noise.level, noise.sigma).astype(part.channel.encoding.result_dtype(precise=False))
        return Problem(self.operator, standard, (variance * known).astype(np.float32))


def _outer_sigma(kspace: Array, mask: Array) -> float:
    """From the outermost tenth of the samples, where an image has least energy."""
    radius = np.linalg.norm(np.meshgrid(*(np.linspace(-1, 1, side) for side in mask.shape), indexing="ij"), axis=0)
    outer = kspace[mask & (radius >= np.quantile(radius[mask], OUTER_QUANTILE))]
    return float(np.nanmedian(np.abs([outer.real, outer.imag])) / NORMAL_MAD)
