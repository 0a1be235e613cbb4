"""Turn one channel of a blurred stack into inverse problems for the solver, and their solutions back into pixels.

Noise is easier to tell from the specimen before deconvolution has coloured it. So the pretrained denoiser runs first,
and the solver fits its result.

One problem covers a box (a range of rows and of columns) of a volume (the planes that are solved together: a Z stack
for a 3D PSF, or else one plane). Problems are in standard units, in which the noise at the typical brightness has a
standard deviation σ of 1. A value in those units is ``(value - origin) / unit``, with both numbers from the noise
model.

The solver tunes itself on samples, which are a few small problems, by generalised SURE (GSURE), an estimate of the
error that needs no clean image. For that, each sample is probed: it is solved a second time with a little noise added.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.data.context import NEAREST_SLOT_COUNT, Neighbourhood
from napari_esure.data.perturbed import PerturbedChannel
from napari_esure.data.stack import Box
from napari_esure.data.validity import MIN_NODATA_MARK, inpaint
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import load_starting_model
from napari_esure.noise.model import format_number
from napari_esure.reconstruction.deconvolution.checks import find_saturated
from napari_esure.reconstruction.deconvolution.convolution import Convolution
from napari_esure.reconstruction.deconvolution.offset import (
    estimate_offset,
    find_darkest_level,
    is_pure_poisson,
    raise_bound_to_background,
)
from napari_esure.reconstruction.deconvolution.sample import Volume, choose_samples
from napari_esure.reconstruction.deconvolution.tiling import Tiling, choose_side_and_halo, min_tile_side
from napari_esure.reconstruction.problem import PERTURBATION, ProbedProblem, Problem, check_range

# A lower bound that lies further below the data than this, in units of σ, is dropped. It would constrain nothing, and
# subtracting it would cost float32 its precision.
MAX_BOUND_DISTANCE = 1e4
# In a channel of up to this many pixels, the denoiser's result is averaged over two orientations of the image. The
# second pass gains little, and takes a tenth of the time.
MAX_TWO_PASS_PIXELS = 20_000_000
# An offset that lies more than this above the darkest data, in units of σ, gets a warning.
OFFSET_TOLERANCE = 2


class BlurredChannel:
    """One channel that is to be deconvolved. `make_samples` must run before the first `make_problem`.

    Parameters
    ----------
    analysis : ChannelAnalysis
        The channel, with its noise model and corrections.
    psf : ndarray
        The point spread function, as (z, y, x) or (y, x).
    device : torch.device
        Where the problems are held.

    Attributes
    ----------
    is_saturated : bool
        Whether any problem so far had saturated pixels.
    offset : float
        The value of no light, in the data's units, once `make_samples` has run. It is minus infinity if there is none.
    """

    def __init__(self, analysis: ChannelAnalysis, psf: Array, device: torch.device) -> None:
        self.channel = analysis.channel
        self.is_saturated = False
        self.offset = -math.inf
        self._device = device
        self._lower_bound = -math.inf
        self._is_bound_exact = False

        self._z_axis = self.channel.grid_axes.index("Z") if psf.ndim == 3 else None
        self._depth = 1 if self._z_axis is None else self.channel.grid[self._z_axis]
        self.set_psf(psf)

        self.analysis = self._with_affordable_context(analysis)
        has_context = analysis.context.axis is not None
        self._model = load_starting_model("unet", self.channel.encoding.components, for_stacks=has_context).to(device)
        self._passes = 2 if self.channel.pixels <= MAX_TWO_PASS_PIXELS else 1
        self._predictor = Predictor(self._model, self.analysis, self._passes)

    def set_psf(self, psf: Array) -> None:
        """Use this PSF from now on. It has as many axes as the first one had."""
        self.psf = psf
        self._get_operator = functools.lru_cache(maxsize=1)(lambda shape: Convolution(psf, shape, self._device))
        self._tile_side, self._halo = choose_side_and_halo(psf, self._depth)

    def with_own_psf(self, sample: ProbedProblem) -> ProbedProblem:
        """Return a sample that was made before `set_psf`, with the PSF that is used now."""
        return sample.with_operator(self._get_operator(tuple(sample.problem.y.shape[1:])))

    def free_memory(self) -> None:
        """Drop what was kept for the next problem."""
        self._get_operator.cache_clear()
        self._predictor.clear_cache()

    def make_tiling(self) -> Tiling:
        """Return the tiles in which one volume is solved."""
        return Tiling(self.channel.plane_shape, self._tile_side, self._halo)

    def shrink(self) -> bool:
        """Use tiles of half the area from now on, and denoise in smaller blocks. Return False if neither can shrink."""
        longest = max(box_shape(self.make_tiling().boxes[0]))
        self._tile_side = max(int(longest / math.sqrt(2)), min_tile_side(self._halo))
        self._get_operator.cache_clear()
        self._predictor.shrink()
        # The denoiser's blocks count as still able to shrink until they hold fewer pixels than one row of a tile.
        return self._tile_side < longest or self._predictor.size.pixels >= longest

    def iterate_volumes(self) -> Iterator[Volume]:
        """Yield the indices of the planes of each volume."""
        for index in self.analysis.context.iterate_planes(self.channel.grid):
            if self._z_axis is None:
                yield (index,)
            elif index[self._z_axis] == 0:
                yield tuple(replace_coordinate(index, self._z_axis, z) for z in range(self._depth))

    def make_samples(self, offset: float | None, *, is_light: bool, seed: int) -> Task[list[ProbedProblem]]:
        """Return a few probed problems for the solver to adapt to, and set the lower bound of all problems from them.

        Parameters
        ----------
        offset : float or None
            The value that the detector records without light, if the user gave it. With None it is estimated.
        is_light : bool
            Whether the data are intensities, which cannot be negative.
        seed : int
            The seed of the noise that is added to the samples.
        """
        generator = torch.Generator(self._device).manual_seed(seed)
        samples = []
        for volume, box in choose_samples(self.channel, list(self.iterate_volumes())):
            problem = yield from self.make_problem(volume, box)
            sample = yield from self._add_probe(problem, volume, box, generator)
            samples.append(sample)

        if self.channel.encoding.is_real:
            denoised = np.concatenate([each.problem.target[each.problem.valid > 0].cpu().numpy() for each in samples])
            noise = self.analysis.noise[0]
            yield from self._set_lower_bound(denoised * np.float64(noise.unit) + noise.origin, offset, is_light)

        bounded_samples = []
        for sample in samples:
            problem = self._with_lower_bound(sample.problem)
            perturbed = replace(sample.perturbed, lower_bound=problem.lower_bound)
            bounded_samples.append(ProbedProblem(problem, perturbed, sample.probe))
        return bounded_samples

    def make_problem(self, volume: Volume, box: Box) -> Task[Problem]:
        """Read and denoise one box of a volume, and return the problem of deconvolving it."""
        y, valid, saturated = self._read(volume, box)
        if saturated is not None:
            self.is_saturated = True
        target = yield from self._denoise(self._predictor, volume, box)
        operator = self._get_operator(tuple(y.shape[1:]))
        noise = self.analysis.noise[0]
        problem = Problem(operator, y, valid, target, gain=noise.photon_value / noise.unit, saturated=saturated)
        return self._with_lower_bound(problem)

    def to_stored(self, plane: Array, index: Index, box: Box) -> Array:
        """Convert a solved (component, y, x) to the stack's units and layout. Invalid pixels keep the input's value."""
        channel = self.channel
        invalid = channel.inspect(index, box).invalid
        stored = channel.as_stored(self.analysis.from_standard(plane))
        if not invalid.any():
            return stored
        stored_invalid = channel.as_stored(invalid * np.ones((channel.encoding.components, 1, 1))) != 0
        return np.where(stored_invalid, channel.stack.read(channel.key(index, box)), stored)

    def _read(self, volume: Volume, box: Box) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the `y`, `valid` and `saturated` of a problem."""
        planes = []
        invalid_planes = []
        raw_planes = []
        for index in volume:
            plane = self.channel.inspect(index, box)
            planes.append(self.analysis.to_standard(inpaint(plane.values, plane.invalid)))
            invalid_planes.append(plane.invalid[None])
            raw = plane.recorded[:1]
            # A huge value marks a missing pixel, and must not pass for the level of saturation.
            raw_planes.append(np.where(np.abs(raw) < MIN_NODATA_MARK, raw, np.nan))

        noise = self.analysis.noise[0]
        largest = max(float(np.abs(plane).max()) for plane in planes)
        check_range(largest * noise.unit, noise.unit)

        is_valid = ~np.stack(invalid_planes)
        is_saturated = find_saturated(np.stack(raw_planes), noise) & self.channel.encoding.is_real
        y = self._to_tensor(planes)
        valid = self._to_tensor(list(is_valid & ~is_saturated))
        if not is_saturated.any():
            return y, valid, None
        return y, valid, self._to_tensor(list(is_valid & is_saturated)) > 0

    def _to_tensor(self, planes: Sequence[Array]) -> Tensor:
        """Join planes of (component, y, x) into (component, z, y, x). With a 2D PSF there is no z."""
        values = planes[0] if self._z_axis is None else np.stack(planes, axis=1)
        return torch.from_numpy(values).to(self._device, torch.float32)

    def _with_lower_bound(self, problem: Problem) -> Problem:
        """Give a problem the channel's lower bound. One that was only estimated may be raised to the background."""
        problem = replace(problem, lower_bound=self._lower_bound)
        return problem if self._is_bound_exact else raise_bound_to_background(problem)

    def _denoise(self, predictor: Predictor, volume: Volume, box: Box) -> Task[Tensor]:
        """Denoise one box of a volume, and return it in the layout of `_to_tensor`."""
        blocks = []
        for indices in predictor.group_into_blocks(volume, box):
            yield Progress("Reconstructing", 0)
            blocks.append(predictor.run(indices, box))
        planes = torch.cat(blocks)
        return planes[0] if self._z_axis is None else planes.transpose(0, 1).contiguous()

    def _add_probe(self, problem: Problem, volume: Volume, box: Box, generator: torch.Generator) -> Task[ProbedProblem]:
        """Perturb a problem by a draw of its noise, before the denoiser, so that GSURE judges both stages."""
        analysis = self.analysis
        noise = self._predictor.noise
        assert noise is not None
        plane_shape = problem.y.shape[-2:]
        unit_noise = noise.draw(problem.y.view(1, -1, *plane_shape), generator).view(problem.y.shape)
        probe = unit_noise * problem.variance().sqrt()
        if analysis.noise_map is not None:
            probe *= torch.from_numpy(analysis.noise_map.crop_component(0, box)).to(probe.device)

        steps = PERTURBATION * probe.view(len(probe), -1, *plane_shape).transpose(0, 1).cpu().numpy()
        added = {index: analysis.change_from_standard(step) for index, step in zip(volume, steps, strict=True)}
        perturbed_channel = PerturbedChannel(**vars(self.channel), box=box, get_added=added.get)
        predictor = Predictor(self._model, replace(analysis, channel=perturbed_channel), self._passes)
        target = yield from self._denoise(predictor, volume, box)
        perturbed = replace(problem, y=problem.y + PERTURBATION * probe, target=target)
        return ProbedProblem(problem, perturbed, probe)

    def _set_lower_bound(self, denoised: Array, given_offset: float | None, is_light: bool) -> Task[None]:
        """Take the given offset, or estimate one from `denoised` values in the data's units, and tell the user."""
        noise = self.analysis.noise[0]
        title = self.analysis.title
        if given_offset is None:
            offset = estimate_offset(noise, denoised, is_light=is_light)
            source = "measured" if offset or is_pure_poisson(noise) else "assumed"
        else:
            offset = given_offset
            source = "given"
            if offset >= denoised.mean():
                mean = format_number(denoised.mean())
                raise InputError(f"The offset, {offset:g}, is above the light of {title}, whose mean is {mean}.")

        darkest = find_darkest_level(denoised, noise)
        if offset > darkest + OFFSET_TOLERANCE * noise.std(np.array(darkest)):
            text = f"{title} is as dark as {format_number(darkest)}, which is below the offset of {offset:g}."
            yield Notice(text, warning=True)
        if offset > -math.inf:
            yield Notice(f"{title}: the result stays above an offset of {offset:.4g} ({source}; --offset sets it).")

        self.offset = float(offset)
        lower_bound = (offset - noise.origin) / noise.unit
        self._lower_bound = lower_bound if lower_bound > -MAX_BOUND_DISTANCE else -math.inf
        self._is_bound_exact = given_offset is not None or is_pure_poisson(noise)

    def _with_affordable_context(self, analysis: ChannelAnalysis) -> ChannelAnalysis:
        """Limit the denoiser's context (the neighbouring planes that it sees) to the nearest, if more would be slow.

        A long context is quick only if the denoiser goes from one plane of it to the next, in the same box.
        """
        context = analysis.context
        is_solved_by_whole_planes = self._z_axis is None and len(self.make_tiling().boxes) == 1
        if context.axis == self._z_axis or is_solved_by_whole_planes or not isinstance(context, Neighbourhood):
            return analysis
        # Half of the denoiser's inputs (slots) for single planes lie on each side of the plane, one stride apart.
        nearest_reach = NEAREST_SLOT_COUNT // 2 * context.stride
        return replace(analysis, context=replace(context, max_distance=min(context.max_distance, nearest_reach)))
