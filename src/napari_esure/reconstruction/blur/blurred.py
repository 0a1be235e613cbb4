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

from napari_esure.analysis.survey import Survey
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import sides
from napari_esure.data.channel import Index, moved
from napari_esure.data.context import NEAREST, Neighbourhood
from napari_esure.data.stack import Box
from napari_esure.data.validity import LEAST_MARK, filled
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Work
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import starting_model
from napari_esure.noise.model import number
from napari_esure.reconstruction.blur.checks import saturated
from napari_esure.reconstruction.blur.convolution import Convolution
from napari_esure.reconstruction.blur.floor import above_background, darkest_of, is_pure_poisson, measured_offset
from napari_esure.reconstruction.blur.sample import Perturbed, Volume, sample_of
from napari_esure.reconstruction.blur.tiling import Tiling, side_and_halo, smallest_side
from napari_esure.reconstruction.problem import PERTURBATION, Problem, Trial, check_range

FARTHEST_FLOOR = 1e4  # σ; one that is lower binds nothing, and would cost float32 its precision
MOST_PASSED_TWICE = 20_000_000  # pixels; the denoiser's second pass gains little, and is a tenth of the time


class Blurred:
    def __init__(self, survey: Survey, psf: Array, device: torch.device) -> None:
        self.channel, self._device, self._floor = survey.channel, device, -math.inf
        self._is_floor_exact = self.is_saturated = False
        self._depth = survey.channel.grid_axes.index("Z") if psf.ndim == 3 else None
        self._planes = 1 if self._depth is None else survey.channel.grid[self._depth]
        self._operator = functools.lru_cache(1)(lambda shape: Convolution(psf, shape, device))
        self._side, self._halo = side_and_halo(psf, self._planes)
        self.survey = self._with_affordable_context(survey)
        components, has_context = survey.channel.encoding.components, survey.context.axis is not None
        self._model = starting_model("unet", components, for_stacks=has_context).to(device)
        self._passes = 2 if self.channel.pixels <= MOST_PASSED_TWICE else 1
        self._predictor = Predictor(self._model, self.survey, self._passes)

    def tiling(self) -> Tiling:
        """Return the tiles of a volume."""
        return Tiling(self.channel.plane_shape, self._side, self._halo)

    def shrink(self) -> bool:
        """Use smaller tiles from now on, and smaller blocks for denoising. Return False if neither could shrink."""
        longest = max(sides(self.tiling().boxes[0]))
        self._side = max(int(longest / math.sqrt(2)), smallest_side(self._halo))
        self._operator.cache_clear()
        self._predictor.shrink()
        return self._side < longest or self._predictor.size.pixels >= longest

    def volumes(self) -> Iterator[Volume]:
        for index in self.survey.context.in_order(self.channel.grid):
            if self._depth is None:
                yield (index,)
            elif index[self._depth] == 0:
                yield tuple(moved(index, self._depth, place) for place in range(self._planes))

    def trials(self, offset: float | None, is_light: bool, seed: int) -> Work[list[Trial]]:
        """This also settles the floor."""
        generator, trials = torch.Generator(self._device).manual_seed(seed), []
        for volume, box in sample_of(self.channel, [*self.volumes()]):
            problem = yield from self.problem(volume, box)
            trials.append((yield from self._trial(problem, volume, box, generator)))
        if self.channel.encoding.has_offset:
            values = np.concatenate([each.problem.target[each.problem.known > 0].cpu().numpy() for each in trials])
            noise = self.survey.noise[0]
            yield from self._settle_floor(values * np.float64(noise.unit) + noise.origin, offset, is_light)
        problems = [self._floored(each.problem) for each in trials]
        return [Trial(a, replace(b.perturbed, floor=a.floor), b.probe) for a, b in zip(problems, trials, strict=True)]

    def problem(self, volume: Volume, box: Box) -> Work[Problem]:
        noise, planes, holes, recorded = self.survey.noise[0], [], [], []
        for index in volume:
            plane = self.channel.inspect(index, box)
            planes.append(self.survey.to_standard(filled(plane.values, plane.holes)))
            holes.append(plane.holes[None])
            recorded.append(np.where(np.abs(plane.recorded[:1]) < LEAST_MARK, plane.recorded[:1], np.nan))
        check_range(max(float(np.abs(plane).max()) for plane in planes) * noise.unit, noise.unit)
        clipped = saturated(np.stack(recorded), noise) & self.channel.encoding.has_offset
        self.is_saturated |= bool(clipped.any())
        y, known = self._parts(planes), self._parts([*(~clipped & ~np.stack(holes))])
        at_least = self._parts([*(clipped & ~np.stack(holes))]) > 0 if clipped.any() else None
        del planes, recorded
        target, operator = (yield from self._denoised(self._predictor, volume, box)), self._operator(tuple(y.shape[1:]))
        return self._floored(Problem(operator, y, known, target, noise.photon_value / noise.unit, saturated=at_least))

    def stored(self, plane: Array, index: Index, box: Box) -> Array:
        """From standard units. Blank pixels are left as they were."""
        channel, holes = self.channel, self.channel.inspect(index, box).holes
        block = channel.as_stored(self.survey.from_standard(plane))
        if not holes.any():
            return block
        are_holes = channel.as_stored(holes * np.ones((channel.encoding.components, 1, 1))) != 0
        return np.where(are_holes, channel.stack.read(channel.key(index, box)), block)

    def _floored(self, problem: Problem) -> Problem:
        problem = replace(problem, floor=self._floor)
        return problem if self._is_floor_exact else above_background(problem)

    def _parts(self, planes: list[Array]) -> Tensor:
        values = planes[0] if self._depth is None else np.stack(planes, 1)
        return torch.from_numpy(values).to(self._device, torch.float32)

    def _denoised(self, predictor: Predictor, volume: Volume, box: Box) -> Work[Tensor]:
        blocks = []
        for indices in predictor.blocks_of(volume, box):
            yield Progress("Reconstructing", 0)
            blocks.append(predictor.run(indices, box))
        planes = torch.cat(blocks)
        return planes[0] if self._depth is None else planes.transpose(0, 1).contiguous()

    def _trial(self, problem: Problem, volume: Volume, box: Box, generator: torch.Generator) -> Work[Trial]:
        """The probe goes through the denoiser too."""
        survey, noise, shape = self.survey, self._predictor.noise, problem.y.shape
        assert noise is not None
        probe = noise.draw(problem.y.view(1, -1, *shape[-2:]), generator).view(shape) * problem.variance().sqrt()
        if survey.noise_map is not None:
            probe *= torch.from_numpy(survey.noise_map.of_one(0, box)).to(probe.device)
        steps = PERTURBATION * probe.view(len(probe), -1, *shape[-2:]).transpose(0, 1).cpu().numpy()
        added = dict(zip(volume, map(survey.change_from_standard, steps), strict=True))
        perturbed = replace(survey, channel=Perturbed(**vars(self.channel), box=box, added=added))
        predictor = Predictor(self._model, perturbed, self._passes)
        target = yield from self._denoised(predictor, volume, box)
        return Trial(problem, replace(problem, y=problem.y + PERTURBATION * probe, target=target), probe)

    def _settle_floor(self, denoised: Array, given: float | None, is_light: bool) -> Work[None]:
        noise, title, darkest = self.survey.noise[0], self.survey.title, darkest_of(denoised, self.survey.noise[0])
        offset = measured_offset(noise, denoised, is_light) if given is None else given
        if offset >= denoised.mean() and given is not None:
            raise InputError(
                f"The offset, {given:g}, is above the light of {title}, whose mean is {number(denoised.mean())}."
            )
        if offset > darkest + 2 * noise.spread(np.array(darkest)):
            yield Notice(f"{title} is as dark as {number(darkest)}, which is below the offset of {offset:g}.", True)
        if offset > -math.inf:
            source = "given" if given is not None else "measured" if offset or is_pure_poisson(noise) else "assumed"
            yield Notice(f"{title}: the result stays above an offset of {offset:.4g} ({source}; --offset sets it).")
        floor = (offset - noise.origin) / noise.unit
        self._floor = floor if floor > -FARTHEST_FLOOR else -math.inf
        self._is_floor_exact = given is not None or is_pure_poisson(noise)

    def _with_affordable_context(self, survey: Survey) -> Survey:
        """A long context is quick only from one plane to the next, in the same box."""
        context = survey.context
        slides = context.axis == self._depth or (self._depth is None and len(self.tiling().boxes) == 1)
        if slides or not isinstance(context, Neighbourhood):
            return survey
        return replace(survey, context=replace(context, reach=min(context.reach, NEAREST // 2 * context.stride)))
