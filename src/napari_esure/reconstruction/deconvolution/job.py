"""Deconvolving a stack, channel by channel and tile by tile."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array, Writable
from napari_esure.data.channel import list_alpha_channels
from napari_esure.data.stack import Box, Stack
from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Task, map_steps
from napari_esure.io.inputs import reading_notices
from napari_esure.networks.devices import is_out_of_memory
from napari_esure.reconstruction.deconvolution.blurred import Blurred
from napari_esure.reconstruction.deconvolution.checks import check_fit
from napari_esure.reconstruction.deconvolution.groups import Group, GroupTarget, group_by_noise
from napari_esure.reconstruction.deconvolution.psfs import Psfs
from napari_esure.reconstruction.deconvolution.sample import Volume
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.planning import MAX_ITERATIONS
from napari_esure.reconstruction.problem import Iterated
from napari_esure.reconstruction.solver import Solver
from napari_esure.settings import NoiseSettings, ReconstructionSettings

MAX_PLANES = 2048  # of a volume, whose tiles are as deep as it is


class _Part(NamedTuple):
    """One channel of a group of planes, which is solved in one way."""

    group: Group
    analysis: ChannelAnalysis


class Deconvolution(Reconstruction):
    def __init__(self, stack: Stack, settings: ReconstructionSettings, psfs: Psfs) -> None:
        super().__init__(stack, settings, psfs.files)
        self.psfs = psfs
        self._parts: list[_Part] = []
        self._latest: tuple[_Part, Blurred, Volume, Box, Callable[[], Tensor]] | None = None
        self._axes = self._solved_axes(next(kernel for kernel in psfs.kernels if kernel is not None))
        self._offsets = settings.for_each_channel("offset", len(psfs.kernels), stack.name)
        if "Z" in self._axes and stack.size("Z") > MAX_PLANES:
            raise InputError(f"{stack.name} has {stack.size('Z')} planes, which is over the limit of {MAX_PLANES}.")

    def prepare(self) -> Task[Stack]:
        yield from reading_notices(self.stack)
        stack = self.stack.with_axes(self.stack.axes) if "Z" in self._axes else self.stack  # Z is then no guess
        groups = group_by_noise(stack, self._axes) if self.settings.sigma is None else [Group(stack, {})]
        if len(groups) > 1:
            yield Notice(f"The noise of {stack.name} differs between planes, so {len(groups)} groups are solved apart.")
        self._parts = []
        for group in groups:
            analyses = yield from self._analysis(group.stack)
            self._parts += [_Part(group, analysis) for analysis in analyses]
        if not any(part.analysis.is_noisy for part in self._parts):
            raise InputError(f"No noise can be measured in {stack.name}; give sigma.")
        for _, analysis in self._parts:
            description = self.psfs.descriptions[analysis.channel.place]
            yield Notice(f"{analysis.title}: {'; '.join([description, str(analysis.noise[0]), *analysis.findings])}.")
        dtype = np.result_type(*(part.analysis.channel.result_dtype for part in self._parts))
        return self._result(self.stack, dtype, "deconvolved", psf=self.psfs.descriptions)

    def _analysis(self, stack: Stack) -> Task[list[ChannelAnalysis]]:
        """Analyse each channel as denoising does, and tell the same doubts."""
        settings = self.settings
        # A mosaic's gains are part of the scene, and would be given back.
        noise = NoiseSettings(
            sigma=settings.sigma, ignore=f"periodic-gain,{settings.ignore or ''}", remove=settings.remove
        )
        remarks: list[Notice] = []  # held back, since the analysis may be made again

        def hold_back(work: Task[object]) -> Event:
            while isinstance(event := next(work), Notice):
                remarks.append(event)
            return event

        analyses = yield from map_steps(analyse_stack(stack, noise, joint=False), hold_back)
        if not all(analysis.noise[0].traits.sure_holds for analysis in analyses):
            raise InputError(
                f"{stack.name} is speckled, and GSURE needs additive noise. Despeckle it first, or give sigma."
            )
        has_shot_noise = all(analysis.noise[0].photon_value for analysis in analyses)
        if stack.dtype.kind != "c" and settings.sigma is None and not has_shot_noise:
            # A few spots in a dark field show too little of their noise for it to be chosen. The gain may still be 0.
            analyses = yield from analyse_stack(stack, replace(noise, noise="photon"), joint=False)
        else:
            yield from remarks
        # Where planes differ, the noisiest decides: too little regularising would amplify the noise.
        noisiest = {
            analysis.channel.place: analysis for analysis in sorted(analyses, key=lambda each: each.noise[0].sigma)
        }
        return [replace(each, channel=replace(each.channel, part=None)) for _, each in sorted(noisiest.items())]

    def write(self, target: Writable) -> Task[None]:
        self.solvers = []
        total = sum(part.analysis.channel.pixels for part in self._parts)
        done = 0.0
        for part in self._parts:
            share = part.analysis.channel.pixels / total
            yield from self._write_part(part, GroupTarget(part.group, target), done, share)
            done += share
        self._latest = None
        for alpha in list_alpha_channels(self.stack):
            alpha.copy_to(target)

    def psf(self) -> Stack:
        return self.psfs.as_stack(self.stack)

    def preview(self, key: Sequence[slice]) -> tuple[Array, tuple[int, ...]] | None:
        if self._latest is None or "S" in self.stack.axes:
            return None
        part, blurred, volume, box, image = self._latest
        place, parts = key[self.stack.axes.index("Z")].start if len(volume) > 1 else 0, image()
        plane = parts.reshape(len(parts), -1, *parts.shape[-2:])[:, place].cpu().numpy()
        where = part.group.locate(blurred.channel.key(volume[place], box))
        single = [axis for axis, each in enumerate(where) if isinstance(each, int)]
        origin = tuple(each if isinstance(each, int) else each.start for each in where)
        return np.expand_dims(blurred.stored(plane, volume[place], box), single), origin

    def _write_part(self, part: _Part, target: Writable, done: float, share: float) -> Task[None]:
        """Adapt a solver to a part, and solve it. Its progress is this share of the whole."""
        analysis = part.analysis
        settings = self.settings
        psf = self.psfs.kernels[analysis.channel.place]
        if psf is None or not analysis.is_noisy:
            analysis.channel.copy_to(target)
            return
        blurred = Blurred(analysis, psf, self.device)
        solver = Solver(replace(settings, time=settings.time and settings.time * share))
        is_light = self.psfs.are_of_light or self.stack.extras["dtype"].kind == "u"
        offset = self._offsets[analysis.channel.place]
        trials = yield from map_steps(blurred.trials(offset, is_light, settings.seed), _preparing)
        yield from map_steps(solver.adapt(trials), _preparing)
        if not settings.iterations:
            yield from check_fit([trial.problem for trial in trials], solver.images, analysis.title)
        del trials
        self.solvers.append(solver)
        if settings.iterations:
            why = "as asked"
        else:
            why = "which is the limit" if solver.plan.iterations == MAX_ITERATIONS else "chosen by GSURE"
        yield Notice(f"{analysis.title}: stops after {solver.plan}, {why}.")
        yield from self._write_tiles(part, blurred, solver, target, done, share)
        if blurred.is_saturated:
            text = "is saturated in places. What lies there is not known, so do not measure near them."
            yield Notice(f"{analysis.title} {text}", True)

    def _write_tiles(
        self, part: _Part, blurred: Blurred, solver: Solver, target: Writable, done: float, share: float
    ) -> Task[None]:
        volumes = [*blurred.volumes()]
        volume_share = share / len(volumes)
        for count, volume in enumerate(volumes):
            begun = done + count * volume_share
            while True:
                try:
                    yield from self._write_volume(part, blurred, solver, volume, target, begun, volume_share)
                    break
                except (RuntimeError, MemoryError) as error:
                    if not (is_out_of_memory(error) and blurred.shrink()):
                        raise
                yield Notice(f"{part.analysis.title}: memory ran out, so it is solved in smaller tiles.")

    def _write_volume(
        self, part: _Part, blurred: Blurred, solver: Solver, volume: Volume, target: Writable, done: float, share: float
    ) -> Task[None]:
        tiling = blurred.tiling()
        tile_share = share / len(tiling.boxes)
        for number, box in enumerate(tiling.boxes):
            image = yield from self._solving(part, blurred, solver, volume, box, done + number * tile_share, tile_share)
            finished, planes = tiling.add(number, image.reshape(len(image), -1, *image.shape[-2:]))
            for index, plane in zip(volume, planes.swapaxes(0, 1), strict=True):
                target[blurred.channel.key(index, finished)] = blurred.stored(plane, index, finished)

    def _solving(
        self, part: _Part, blurred: Blurred, solver: Solver, volume: Volume, box: Box, done: float, share: float
    ) -> Task[Array]:
        """A tile, whose progress is this share of the whole."""

        def advance(work: Task[object]) -> Event:
            if isinstance(event := next(work), Iterated):
                self._latest = part, blurred, volume, box, event.image
            return Progress(event.stage, done + share * event.fraction) if isinstance(event, Progress) else event

        self._latest = None  # it holds the tile before
        problem = yield from map_steps(blurred.problem(volume, box), advance)
        image = (yield from map_steps(solver.solve(problem), advance)).cpu().numpy()
        if not math.isfinite(image.sum(dtype=float)):
            raise FloatingPointError(f"{blurred.analysis.title} has values too far beyond its noise to be deconvolved.")
        return image


def _preparing(work: Task[object]) -> Event:
    """What is solved for the trials is no progress with the result."""
    if isinstance(event := next(work), Progress) and event.stage == "Reconstructing":
        return Progress("Trying a sample", event.fraction)
    return event
