"""The job that deconvolves a stack.

`Deconvolution.prepare` groups the planes by the strength of their noise, and analyses each channel of each group. For
each of those, it fits the PSF and adapts a solver to a few samples. `Deconvolution.write` then solves volume by volume
and tile by tile. A volume is the planes that are solved together: a Z stack for a 3D PSF, or else one plane.

A sample is a small box of a volume. The solver is tuned on the samples by generalised SURE (GSURE), an estimate of the
error that needs no clean image. A part is one channel of one group.

An analysis has a noise model for each component. Here a channel is grey or complex, and ``noise[0]`` stands for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array, Key, Writable
from napari_esure.data.channel import list_alpha_channels
from napari_esure.data.stack import Box, Stack
from napari_esure.errors import InputError
from napari_esure.events import Event, Notice, Progress, Task, hold_back_notices, map_steps, record_warnings
from napari_esure.io.inputs import announce_reading
from napari_esure.io.scratch import make_scratch_array
from napari_esure.networks.devices import is_out_of_memory
from napari_esure.reconstruction.deconvolution.blurred import BlurredChannel
from napari_esure.reconstruction.deconvolution.checks import check_fit, check_width
from napari_esure.reconstruction.deconvolution.groups import Group, GroupTarget, group_by_noise
from napari_esure.reconstruction.deconvolution.psfs import Psfs
from napari_esure.reconstruction.deconvolution.sample import Volume
from napari_esure.reconstruction.deconvolution.unexplained import keep_unexplained_detail
from napari_esure.reconstruction.job import Reconstruction
from napari_esure.reconstruction.planning import Plan
from napari_esure.reconstruction.problem import IterationProgress, ProbedProblem
from napari_esure.reconstruction.solver import Solver
from napari_esure.settings import NoiseSettings, ReconstructionSettings

# A tile has the full depth of its volume, and cannot be narrower than 160 pixels (see `tiling.py`). At this depth the
# solver's copies of even that tile take over 3 GB, twice what a tile is meant to take. The exact value is a judgement.
MAX_VOLUME_DEPTH = 2048  # planes


class _Part(NamedTuple):
    """One channel of a group of planes. All of it is solved in one way."""

    group: Group
    analysis: ChannelAnalysis


class _ReadyPart(NamedTuple):
    """A part with the source of its problems, and the solver that has adapted to them."""

    group: Group
    blurred: BlurredChannel
    solver: Solver


class _TileInProgress(NamedTuple):
    """The tile that is being solved, for the preview. `get_image` computes its result so far."""

    part: _ReadyPart
    volume: Volume
    box: Box
    get_image: Callable[[], Tensor]


class _ProgressRange(NamedTuple):
    """The stretch of the progress bar that a piece of the work takes, in fractions of the whole."""

    start: float
    length: float

    def divide(self, count: int) -> list["_ProgressRange"]:
        length = self.length / count
        return [_ProgressRange(self.start + number * length, length) for number in range(count)]


class Deconvolution(Reconstruction):
    """The deconvolution of a stack, with a point spread function (PSF) for each channel.

    Attributes
    ----------
    psfs : Psfs
        The PSFs. `prepare` fits what is unknown of computed ones.
    shared_plans : dict
        By the numbers of the channels, the plans that `prepare` is to follow, and not choose for itself.
    residual : Stack or None
        The input less the solution, blurred again. `write` fills it, if `keep_residual` was called.
    """

    def __init__(self, stack: Stack, settings: ReconstructionSettings, psfs: Psfs) -> None:
        super().__init__(stack, settings, psfs.files)
        self.psfs = psfs
        self.residual: Stack | None = None
        self.shared_plans: dict[int, Plan] = {}
        self._copied_parts: list[_Part] = []
        self._ready_parts: list[_ReadyPart] = []
        self._current_tile: _TileInProgress | None = None
        self._solved_axes = self._find_solved_axes(next(kernel for kernel in psfs.kernels if kernel is not None))
        self._offsets = settings.for_each_channel("offset", len(psfs.kernels), stack.name)
        if "Z" in self._solved_axes and stack.size("Z") > MAX_VOLUME_DEPTH:
            raise InputError(
                f"{stack.name} has {stack.size('Z')} planes, which is over the limit of {MAX_VOLUME_DEPTH}."
            )

    def prepare(self) -> Task[Stack]:
        warnings: list[str] = []
        parts = yield from record_warnings(self._prepare_parts(), warnings)
        dtype = np.result_type(*(part.analysis.channel.result_dtype for part in parts))
        solved = [_describe_part(part) for part in self._ready_parts]
        facts = {"psf": self.psfs.descriptions, "solved": solved, "warnings": warnings}
        return self._make_lazy_result(self.stack, dtype, "deconvolved", **facts)

    def write(self, target: Writable) -> Task[None]:
        for group, analysis in self._copied_parts:
            analysis.channel.copy_to(GroupTarget(group, target))
        total_pixels = sum(part.blurred.channel.pixels for part in self._ready_parts)
        done = 0.0
        for part in self._ready_parts:
            fraction = part.blurred.channel.pixels / total_pixels
            was_saturated = part.blurred.is_saturated
            yield from self._write_volumes(part, GroupTarget(part.group, target), _ProgressRange(done, fraction))
            part.blurred.free_memory()
            if part.blurred.is_saturated and not was_saturated:
                yield _warn_of_saturation(part.blurred)
            done += fraction
        self._current_tile = None
        for alpha in list_alpha_channels(self.stack):
            alpha.copy_to(target)

    def keep_residual(self) -> None:
        """Have `write` fill `residual` too. It lies in a temporary file, since it is as large as the result."""
        dtype = np.dtype(np.complex64 if self.stack.dtype.kind == "c" else np.float32)
        self.residual = self.stack.derive_map(make_scratch_array(self.stack.shape, dtype))

    @property
    def plans(self) -> dict[int, Plan]:
        """By the number of each channel that is solved, its plan. Of several groups, the last one's counts."""
        return {part.blurred.channel.position: part.solver.plan for part in self._ready_parts}

    def _prepare_parts(self) -> Task[list[_Part]]:
        """Analyse all parts, and adapt a solver to each that has a PSF and noise. The others will be copied."""
        yield from announce_reading(self.stack)
        stack = self.stack
        if "Z" in self._solved_axes:
            # This keeps the letters but clears `guessed`. An axis that is only guessed to be Z may be time, and the
            # analysis would treat it so. A 3D PSF confirms that it is depth.
            stack = stack.with_axes(stack.axes)
        groups = group_by_noise(stack, self._solved_axes) if self.settings.sigma is None else [Group(stack, {})]
        if len(groups) > 1:
            yield Notice(f"The noise of {stack.name} differs between planes, so {len(groups)} groups are solved apart.")

        parts = []
        for group in groups:
            analyses = yield from self._analyse(group.stack)
            parts += [_Part(group, analysis) for analysis in analyses]
        if not any(part.analysis.is_noisy for part in parts):
            raise InputError(f"No noise can be measured in {stack.name}; give sigma.")

        self._copied_parts = []
        self._ready_parts = []
        total_pixels = sum(part.analysis.channel.pixels for part in parts)
        for part in parts:
            analysis = part.analysis
            facts = [self.psfs.descriptions[analysis.channel.position], str(analysis.noise[0]), *analysis.findings]
            yield Notice(f"{analysis.title}: {'; '.join(facts)}.")
            psf = self.psfs.kernels[analysis.channel.position]
            if psf is None or not analysis.is_noisy:
                self._copied_parts.append(part)
                continue
            blurred = BlurredChannel(analysis, psf, self.device)
            solver = yield from self._adapt_solver(blurred, time_fraction=analysis.channel.pixels / total_pixels)
            blurred.free_memory()
            self._ready_parts.append(_ReadyPart(part.group, blurred, solver))
        self.solvers = [part.solver for part in self._ready_parts]
        return parts

    def psf(self) -> Stack:
        return self.psfs.as_stack(self.stack)

    def preview(self, key: Sequence[slice]) -> tuple[Array, tuple[int, ...]] | None:
        """Return one plane of the tile that is being solved, and the index in the result at which it begins.

        `key` only chooses the plane along Z. There is no preview between tiles, or for a colour image.
        """
        if self._current_tile is None or "S" in self.stack.axes:  # red, green and blue are solved one after another
            return None
        part, volume, box, get_image = self._current_tile
        z = key[self.stack.axes.index("Z")].start if len(volume) > 1 else 0
        image = get_image()
        plane = image.reshape(len(image), -1, *image.shape[-2:])[:, z].cpu().numpy()

        location = part.group.locate(part.blurred.channel.key(volume[z], box))
        single_axes = [axis for axis, each in enumerate(location) if isinstance(each, int)]
        origin = tuple(each if isinstance(each, int) else each.start for each in location)
        return np.expand_dims(part.blurred.to_stored(plane, volume[z], box), single_axes), origin

    def _analyse(self, stack: Stack) -> Task[list[ChannelAnalysis]]:
        """Analyse the noise of each channel as denoising does, with the same warnings."""
        settings = self.settings
        # The gains of a colour mosaic are not corrected: here they count as part of the scene.
        noise_settings = NoiseSettings(
            sigma=settings.sigma, ignore=f"periodic-gain,{settings.ignore or ''}", remove=settings.remove
        )
        notices: list[Notice] = []
        # The notices wait, since the analysis may be made again. Red, green and blue are analysed separately.
        analyses = yield from hold_back_notices(analyse_stack(stack, noise_settings, joins_colours=False), notices)
        if not all(analysis.noise[0].traits.sure_holds for analysis in analyses):
            raise InputError(
                f"{stack.name} is speckled, and GSURE needs additive noise. Despeckle it first, or give sigma."
            )
        has_shot_noise = all(analysis.noise[0].photon_value for analysis in analyses)
        if stack.dtype.kind != "c" and settings.sigma is None and not has_shot_noise:
            # A few spots in a dark field show too little shot noise for the Poisson-Gaussian model to be chosen, so it
            # is asked for. Its gain may still come out as 0.
            analyses = yield from analyse_stack(stack, replace(noise_settings, noise="photon"), joins_colours=False)
        else:
            yield from notices
        return _keep_noisiest(analyses)

    def _adapt_solver(self, blurred: BlurredChannel, time_fraction: float) -> Task[Solver]:
        """Return a solver that is tuned on samples of one part, within `time_fraction` of any time limit."""
        settings = self.settings
        if settings.time:
            settings = replace(settings, time=settings.time * time_fraction)
        solver = Solver(settings)
        # Light cannot be negative, so its solution is kept above the detector's offset. The data count as light if the
        # PSF is known to be a microscope's, or if they are stored as unsigned integers.
        is_light = self.psfs.are_of_light or self.stack.extras["dtype"].kind == "u"
        offset = self._offsets[blurred.channel.position]
        sampling = blurred.make_samples(offset, is_light=is_light, seed=settings.seed)
        samples = yield from map_steps(sampling, _relabel_as_sampling)
        samples = yield from self._fit_psf(blurred, samples)
        shared_plan = self.shared_plans.get(blurred.channel.position)
        images = yield from map_steps(solver.adapt(samples, shared_plan), _relabel_as_sampling)

        title = blurred.analysis.title
        if settings.iterations:
            reason = "as asked"
        else:
            problems = [sample.problem for sample in samples]
            does_fit = yield from check_fit(problems, images, title, has_own_plan=shared_plan is None)
            if does_fit:
                yield from check_width(samples, blurred.psf, solver.plan.smoothing, title)
            is_at_limit = solver.plan.iterations == samples[0].problem.operator.max_iterations
            reason = "which is the limit" if is_at_limit else "chosen by GSURE"
        if shared_plan:
            reason = "as all images of the batch do"
        yield Notice(f"{title}: stops after {solver.plan}, {reason}.")
        if blurred.is_saturated:
            yield _warn_of_saturation(blurred)
        return solver

    def _fit_psf(self, blurred: BlurredChannel, samples: list[ProbedProblem]) -> Task[list[ProbedProblem]]:
        """Fit what is unknown of a channel's PSF, unless that has been done, and return the samples with that PSF."""
        number = blurred.channel.position
        model = self.psfs.models.get(number)
        shape = [self.stack.size(axis) for axis in self._solved_axes]
        if model is None or not model.can_fit(shape):
            return samples
        fitted = yield from model.fit(samples[0].problem)
        found = " and ".join(fitted.aberration.describe_fitted(fitted.optics.na)) or "no aberration"
        yield Notice(f"{blurred.analysis.title}: the data show {found}.")
        self.psfs = self.psfs.with_fitted(number, fitted, shape)
        psf = self.psfs.kernels[number]
        assert psf is not None
        blurred.set_psf(psf)
        return [blurred.with_own_psf(sample) for sample in samples]

    def _write_volumes(self, part: _ReadyPart, target: Writable, progress: _ProgressRange) -> Task[None]:
        """Solve each volume of a part. If memory runs out, the volume begins again with smaller tiles."""
        volumes = list(part.blurred.iterate_volumes())
        for volume, volume_progress in zip(volumes, progress.divide(len(volumes)), strict=True):
            while True:
                try:
                    yield from self._write_volume(part, target, volume, volume_progress)
                    break
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    has_shrunk = part.blurred.shrink()
                    if not has_shrunk:
                        raise
                yield Notice(f"{part.blurred.analysis.title}: memory ran out, so it is solved in smaller tiles.")

    def _write_volume(self, part: _ReadyPart, target: Writable, volume: Volume, progress: _ProgressRange) -> Task[None]:
        tiling = part.blurred.make_tiling()
        tile_progress = progress.divide(len(tiling.boxes))
        for number, box in enumerate(tiling.boxes):
            images = yield from self._solve_tile(part, volume, box, tile_progress[number])
            # The shape is (image, component, z, y, x), even for a single plane.
            images = images.reshape(*images.shape[:2], -1, *images.shape[-2:])
            finished_box, finished = tiling.blend(number, images)
            for index, (plane, blurred_again) in zip(volume, np.moveaxis(finished, 2, 0), strict=True):
                key = part.blurred.channel.key(index, finished_box)
                target[key] = part.blurred.to_stored(plane, index, finished_box)
                if self.residual is not None:
                    predicted = part.blurred.to_stored(blurred_again, index, finished_box)
                    self._write_residual(part.group.locate(key), predicted)

    def _write_residual(self, key: Key, predicted: Array) -> None:
        assert self.residual is not None
        with np.errstate(invalid="ignore"):  # an infinite pixel gives NaN
            np.asarray(self.residual.data)[key] = self.stack.values(key) - predicted

    def _solve_tile(self, part: _ReadyPart, volume: Volume, box: Box, progress: _ProgressRange) -> Task[Array]:
        """Return the result of one tile and its blurred solution, in units of the noise, and update the preview."""

        def advance(task: Task[object]) -> Event:
            """Take a step for `map_steps`, note the image so far, and rescale the progress to that of the whole job."""
            event = next(task)
            if isinstance(event, IterationProgress):
                self._current_tile = _TileInProgress(part, volume, box, event.get_image)
            if isinstance(event, Progress):
                return Progress(event.stage, progress.start + progress.length * event.fraction)
            return event

        self._current_tile = None  # frees the previous tile's arrays
        problem = yield from map_steps(part.blurred.make_problem(volume, box), advance)
        solution = yield from map_steps(part.solver.solve(problem), advance)
        blurred_again = problem.operator.forward(solution.clamp(min=problem.lower_bound))
        result = keep_unexplained_detail(problem.to_result(solution), blurred_again, problem)
        images = np.stack([result.cpu().numpy(), blurred_again.cpu().numpy()])
        if not math.isfinite(images.sum(dtype=float)):
            title = part.blurred.analysis.title
            raise FloatingPointError(f"{title} has values too far beyond its noise to be deconvolved.")
        return images


def _describe_part(part: _ReadyPart) -> dict[str, Any]:
    """Return how a part is solved, for the result's record."""
    offset = part.blurred.offset
    return {
        "name": part.blurred.analysis.title,
        "iterations": part.solver.plan.iterations,
        "rounds": len(part.solver.plan.strengths),
        "smoothing": part.solver.plan.smoothing,
        "offset": offset if math.isfinite(offset) else None,
    }


def _warn_of_saturation(blurred: BlurredChannel) -> Notice:
    text = "is saturated in places. What lies there is not known, so do not measure near them."
    return Notice(f"{blurred.analysis.title} {text}", warning=True)


def _keep_noisiest(analyses: Sequence[ChannelAnalysis]) -> list[ChannelAnalysis]:
    """Return one analysis for each whole channel, in order.

    A channel whose planes differ has several. The noisiest then stands for all, since too little regularisation would
    amplify the noise.
    """
    noisiest = {}
    for analysis in sorted(analyses, key=lambda each: each.noise[0].sigma):
        noisiest[analysis.channel.position] = analysis
    # `Channel.part` is unrelated to `_Part`. It limits a channel to a run of its planes, and None lifts that limit.
    return [replace(each, channel=replace(each.channel, part=None)) for _, each in sorted(noisiest.items())]


def _relabel_as_sampling(task: Task[object]) -> Event:
    """Take a step of the work on the samples, and relabel its progress so that it is not taken for the result's."""
    event = next(task)
    if isinstance(event, Progress) and event.stage == "Reconstructing":
        return Progress("Trying a sample", event.fraction)
    return event
