"""One channel of a blurred stack, as problems for the solver.

Noise is easier to tell from the specimen before deconvolution has coloured it. So the denoiser comes first, and the
solver fits its result.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.data.context import NEAREST, Neighbourhood
from napari_esure.data.stack import Box
from napari_esure.data.validity import MIN_MARK, inpaint
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import starting_model
from napari_esure.noise.model import format_number
from napari_esure.reconstruction.deconvolution.checks import saturated
from napari_esure.reconstruction.deconvolution.convolution import Convolution
from napari_esure.reconstruction.deconvolution.floor import (
    above_background,
    darkest_of,
    is_pure_poisson,
    measured_offset,
)
from napari_esure.reconstruction.deconvolution.sample import Perturbed, Volume, sample_of
from napari_esure.reconstruction.deconvolution.tiling import Tiling, side_and_halo, smallest_side
from napari_esure.reconstruction.problem import PERTURBATION, ProbedProblem, Problem, check_range

FARTHEST_FLOOR = 1e4  # σ; one that is lower binds nothing, and would cost float32 its precision
MAX_PASSED_TWICE = 20_000_000  # pixels; the denoiser's second pass gains little, and is a tenth of the time


class Blurred:
    def __init__(self, analysis: ChannelAnalysis, psf: Array, device: torch.device) -> None:
        self.channel, self._device, self._floor = analysis.channel, device, -math.inf
        self._is_floor_exact = self.is_saturated = False
        self._depth = analysis.channel.grid_axes.index("Z") if psf.ndim == 3 else None
        self._planes = 1 if self._depth is None else analysis.channel.grid[self._depth]
        self._operator = functools.lru_cache(1)(lambda shape: Convolution(psf, shape, device))
        self._side, self._halo = side_and_halo(psf, self._planes)
        self.analysis = self._with_affordable_context(analysis)
        components, has_context = analysis.channel.encoding.components, analysis.context.axis is not None
        self._model = starting_model("unet", components, for_stacks=has_context).to(device)
        self._passes = 2 if self.channel.pixels <= MAX_PASSED_TWICE else 1
        self._predictor = Predictor(self._model, self.analysis, self._passes)

    def tiling(self) -> Tiling:
        """Return the tiles of a volume."""
        return Tiling(self.channel.plane_shape, self._side, self._halo)

    def shrink(self) -> bool:
        """Use smaller tiles from now on, and smaller blocks for denoising. Return False if neither could shrink."""
        longest = max(box_shape(self.tiling().boxes[0]))
        self._side = max(int(longest / math.sqrt(2)), smallest_side(self._halo))
        self._operator.cache_clear()
        self._predictor.shrink()
        return self._side < longest or self._predictor.size.pixels >= longest

    def volumes(self) -> Iterator[Volume]:
        for index in self.analysis.context.in_order(self.channel.grid):
            if self._depth is None:
                yield (index,)
            elif index[self._depth] == 0:
                yield tuple(replace_coordinate(index, self._depth, place) for place in range(self._planes))

    def trials(self, offset: float | None, is_light: bool, seed: int) -> Task[list[ProbedProblem]]:
        """This also settles the floor."""
        generator, trials = torch.Generator(self._device).manual_seed(seed), []
        for volume, box in sample_of(self.channel, [*self.volumes()]):
            problem = yield from self.problem(volume, box)
            trials.append((yield from self._trial(problem, volume, box, generator)))
        if self.channel.encoding.has_offset:
            values = np.concatenate([each.problem.target[each.problem.known > 0].cpu().numpy() for each in trials])
            noise = self.analysis.noise[0]
            yield from self._settle_floor(values * np.float64(noise.unit) + noise.origin, offset, is_light)
        problems = [self._floored(each.problem) for each in trials]
        return [
            ProbedProblem(a, replace(b.perturbed, floor=a.floor), b.probe)
            for a, b in zip(problems, trials, strict=True)
        ]

    def problem(self, volume: Volume, box: Box) -> Task[Problem]:
        noise, planes, invalid, recorded = self.analysis.noise[0], [], [], []
        for index in volume:
            plane = self.channel.inspect(index, box)
            planes.append(self.analysis.to_standard(inpaint(plane.values, plane.invalid)))
            invalid.append(plane.invalid[None])
            recorded.append(np.where(np.abs(plane.recorded[:1]) < MIN_MARK, plane.recorded[:1], np.nan))
        check_range(max(float(np.abs(plane).max()) for plane in planes) * noise.unit, noise.unit)
        clipped = saturated(np.stack(recorded), noise) & self.channel.encoding.has_offset
        self.is_saturated |= bool(clipped.any())
        y, known = self._parts(planes), self._parts([*(~clipped & ~np.stack(invalid))])
        at_least = self._parts([*(clipped & ~np.stack(invalid))]) > 0 if clipped.any() else None
        del planes, recorded
        target, operator = (yield from self._denoised(self._predictor, volume, box)), self._operator(tuple(y.shape[1:]))
        return self._floored(Problem(operator, y, known, target, noise.photon_value / noise.unit, saturated=at_least))

    def stored(self, plane: Array, index: Index, box: Box) -> Array:
        """From standard units. Blank pixels are left as they were."""
        channel, invalid = self.channel, self.channel.inspect(index, box).invalid
        block = channel.as_stored(self.analysis.from_standard(plane))
        if not invalid.any():
            return block
        are_holes = channel.as_stored(invalid * np.ones((channel.encoding.components, 1, 1))) != 0
        return np.where(are_holes, channel.stack.read(channel.key(index, box)), block)

    def _floored(self, problem: Problem) -> Problem:
        problem = replace(problem, floor=self._floor)
        return problem if self._is_floor_exact else above_background(problem)

    def _parts(self, planes: list[Array]) -> Tensor:
        values = planes[0] if self._depth is None else np.stack(planes, 1)
        return torch.from_numpy(values).to(self._device, torch.float32)

    def _denoised(self, predictor: Predictor, volume: Volume, box: Box) -> Task[Tensor]:
        blocks = []
        for indices in predictor.blocks_of(volume, box):
            yield Progress("Reconstructing", 0)
            blocks.append(predictor.run(indices, box))
        planes = torch.cat(blocks)
        return planes[0] if self._depth is None else planes.transpose(0, 1).contiguous()

    def _trial(self, problem: Problem, volume: Volume, box: Box, generator: torch.Generator) -> Task[ProbedProblem]:
        """The probe goes through the denoiser too."""
        analysis, noise, shape = self.analysis, self._predictor.noise, problem.y.shape
        assert noise is not None
        probe = noise.draw(problem.y.view(1, -1, *shape[-2:]), generator).view(shape) * problem.variance().sqrt()
        if analysis.noise_map is not None:
            probe *= torch.from_numpy(analysis.noise_map.of_one(0, box)).to(probe.device)
        steps = PERTURBATION * probe.view(len(probe), -1, *shape[-2:]).transpose(0, 1).cpu().numpy()
        added = dict(zip(volume, map(analysis.change_from_standard, steps), strict=True))
        perturbed = replace(analysis, channel=Perturbed(**vars(self.channel), box=box, added=added))
        predictor = Predictor(self._model, perturbed, self._passes)
        target = yield from self._denoised(predictor, volume, box)
        return ProbedProblem(problem, replace(problem, y=problem.y + PERTURBATION * probe, target=target), probe)

    def _settle_floor(self, denoised: Array, given: float | None, is_light: bool) -> Task[None]:
        noise, title, darkest = (
            self.analysis.noise[0],
            self.analysis.title,
            darkest_of(denoised, self.analysis.noise[0]),
        )
        offset = measured_offset(noise, denoised, is_light) if given is None else given
        if offset >= denoised.mean() and given is not None:
            raise InputError(
                f"The offset, {given:g}, is above the light of {title}, whose mean is {format_number(denoised.mean())}."
            )
        if offset > darkest + 2 * noise.std(np.array(darkest)):
            yield Notice(
                f"{title} is as dark as {format_number(darkest)}, which is below the offset of {offset:g}.", True
            )
        if offset > -math.inf:
            source = "given" if given is not None else "measured" if offset or is_pure_poisson(noise) else "assumed"
            yield Notice(f"{title}: the result stays above an offset of {offset:.4g} ({source}; --offset sets it).")
        floor = (offset - noise.origin) / noise.unit
        self._floor = floor if floor > -FARTHEST_FLOOR else -math.inf
        self._is_floor_exact = given is not None or is_pure_poisson(noise)

    def _with_affordable_context(self, analysis: ChannelAnalysis) -> ChannelAnalysis:
        """A long context is quick only from one plane to the next, in the same box."""
        context = analysis.context
        slides = context.axis == self._depth or (self._depth is None and len(self.tiling().boxes) == 1)
        if slides or not isinstance(context, Neighbourhood):
            return analysis
        return replace(analysis, context=replace(context, reach=min(context.reach, NEAREST // 2 * context.stride)))
