"""A model at work on one stack."""

import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.blas import one_blas_thread
from napari_esure.data.array_types import Array, Sliceable, Writable
from napari_esure.data.boxes import box_shape
from napari_esure.data.channel import Channel, Index, list_alpha_channels
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.motion import Motion
from napari_esure.data.planes import make_plane_reader
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Notice, Progress, Task, map_steps
from napari_esure.inference.output import blend
from napari_esure.inference.pipeline import restore, restore_planes, store
from napari_esure.inference.predictor import Predictor
from napari_esure.io.guard import Output
from napari_esure.io.shifts import write_shifts
from napari_esure.motion.tracking import axis_for_shifts, find_motion
from napari_esure.networks import model_file
from napari_esure.networks.devices import default_torch_state
from napari_esure.networks.model import Model
from napari_esure.networks.model_file import SavedModel
from napari_esure.networks.model_header import Description
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.quality.assessment import Assessment, assess
from napari_esure.quality.sure import local_error
from napari_esure.settings import Checked, as_options

PIXEL_PASSES = 20_000_000  # the most work that averaging over flips may add up to: some 10 s on two cores


def choose_passes(pixels: int) -> int:
    """The passes after the first gain some hundredths of a dB, so they are for small jobs."""
    return min(2 ** int(math.log2(max(PIXEL_PASSES // pixels, 1))), ORIENTATIONS)


@dataclass(frozen=True)
class Restoration:
    """Nothing is computed until a part of it is asked for."""

    model: Model
    description: Description
    analyses: Sequence[ChannelAnalysis]
    passes: int
    optimism: Optimism = NO_OPTIMISM
    inputs: tuple[Path, ...] = ()  # besides the stack's own
    strength: float = 1.0
    saved_model: SavedModel | None = None
    batch_pixels: int = 0  # of all the files that its stack is one of

    @property
    def stack(self) -> Stack:
        return self.analyses[0].channel.stack

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(analysis.channel.result_dtype for analysis in self.analyses))

    @property
    def job(self) -> str:
        return " and ".join(dict.fromkeys(analysis.channel.encoding.job for analysis in self.analyses))

    @property
    def is_registered(self) -> bool:
        return any(analysis.is_registered for analysis in self.analyses)

    def unregistered(self) -> "Restoration":
        return replace(self, analyses=[replace(analysis, is_registered=False) for analysis in self.analyses])

    def write_shifts(self, output: Output) -> Task[None]:
        """If a sample of the frames showed no motion, all are looked at now."""
        channels, motion = [*{s.channel.place: s.channel for s in self.analyses}.values()], self.analyses[0].motion
        if motion is None:
            axis, still = (
                axis_for_shifts(self.stack, self.description.settings.repeats),
                np.zeros((*replace(channels[0], part=None).grid, 2)),
            )
            motion = (yield from find_motion(channels, axis, thoroughly=True)) or Motion(axis, still)
        write_shifts(output, motion, channels[0].grid_axes)

    def predictors(self, with_residual: bool = False) -> list[Predictor]:
        """Return one for each channel."""
        return [self._predictor(analysis, with_residual) for analysis in self.analyses]

    def write(self, result: Writable, residual: Writable | None = None) -> Task[None]:
        """Restore the stack into an array of its shape. Any residual is made in the same pass."""
        return write_together([(self, result, residual)])

    def compute(self) -> Task[Stack]:
        """Return the result in memory."""
        data = np.empty(self.stack.shape, self.dtype)
        yield from self.write(data)
        return self.result_in(data)

    def result_in(self, data: Sliceable) -> Stack:
        """Return the result's pixels with the input's axes and calibration, and the record of how they were made."""
        return self._with_record(self.stack.derived(data, *self.inputs))

    def assess(self, result: Stack | None = None, effort: float = 1.0) -> Task[list[Assessment]]:
        """Look over a sample of the result; see `assessment.assess`."""
        is_plain = not self.is_registered and self.strength == 1
        work = assess(self.predictors(), self.optimism, result if is_plain else None, effort)
        return map_steps(work, one_blas_thread()(next))

    def result(self) -> Stack:
        """Return the result, which is computed where it is read."""
        return self.result_in(self._lazy(restore_planes, self.dtype, self.write))

    def blend_from(self, full: Stack) -> Stack:
        """Return the result, given that at full strength, so that no network runs."""
        if self.strength == 1:
            return full
        original = replace(self, strength=0.0)._lazy(restore_planes, self.dtype)
        data = LazyArray(full.shape, full.dtype, lambda key: blend(full.read(key), original[key], self.strength))
        record = json.loads(full.extras["record"]) | {"strength": float(self.strength)}
        return replace(full, data=data, extras={**full.extras, "record": json.dumps(record)})

    def error_map(self) -> Stack:
        """Return the local RMSE, from the noise that reaches the result. It leaves out detail that was lost."""

        def compute(predictor: Predictor, indices: Sequence[Index], box: Box) -> Iterator[Array]:
            channel = predictor.analysis.channel
            held = predictor.output_stage.needed_for(box)
            for index in indices:  # one at a time, so that a plane's probes do not depend on what is read with it
                planes = channel.inspect_planes([index], held)
                errors = np.where(np.isnan(planes.values), np.nan, local_error(predictor, [index], held))
                (plane,) = predictor.output_stage.register(errors, planes.invalid[:, None], [index], held, box)
                yield np.abs(channel.as_stored(plane))

        return self._unlike_the_input(self._lazy(compute, np.finfo(self.dtype).dtype))

    def residual(self, result: Stack) -> Stack:
        """Return the input less its result; for despeckled data, divided by it."""

        def compute(predictor: Predictor, indices: Sequence[Index], box: Box) -> Iterator[Array]:
            channel = predictor.analysis.channel.uncorrected()
            for index in indices:
                noisy = channel.read(index, box)
                restored = read_result(channel, result, index, box)
                yield channel.as_stored(channel.encoding.residual(noisy, restored))

        return self._unlike_the_input(self._lazy(compute, self.dtype))

    def _predictor(self, analysis: ChannelAnalysis, with_residual: bool = False) -> Predictor:
        return Predictor(self.model, analysis, self.passes, self.strength, with_residual, self.batch_pixels)

    def _unlike_the_input(self, data: Sliceable) -> Stack:
        """Return a stack of other figures for the same pixels. A mark such as 0 is an ordinary value of those."""
        stack = self.stack.derived(data, *self.inputs)
        return replace(stack, extras={**stack.extras, "nodata": math.nan}) if "nodata" in stack.extras else stack

    def _with_record(self, result: Stack) -> Stack:
        noise = [str(model) for analysis in self.analyses for model in analysis.noise]
        noise += [finding for analysis in self.analyses for finding in analysis.findings]
        return with_record(
            result,
            self.job,
            self.description.settings,
            noise=noise,
            method=self.description.method,
            steps=self.description.steps,
            device=self.description.device,
            passes=self.passes,
            strength=float(self.strength),
            model=None if self.saved_model is None else self.saved_model.path.name,
            model_sha256=self._model_sha256,
        )

    @functools.cached_property
    def _model_sha256(self) -> str:
        """A model that has no file yet is known by the checksum of the file that saving it would give."""
        if self.saved_model is not None:
            return self.saved_model.sha256
        return model_file.sha256_of(model_file.encode(self.model, self.description))

    def _lazy(
        self,
        compute: Callable[[Predictor, Sequence[Index], Box], Iterable[Array]],
        dtype: np.dtype[Any],
        write: Callable[[Writable], Task[None]] | None = None,
    ) -> LazyArray:
        """Return an array that `compute` gives the planes of, and that `write` stores more quickly as a whole."""

        @functools.lru_cache(3)  # for red, green and blue; each keeps the planes that it read last
        def predictor(number: int) -> Predictor:
            return self._predictor(self.analyses[number])

        def part(number: int, indices: Sequence[Index], box: Box) -> Iterable[Array]:
            return compute(predictor(number), indices, box)

        def write_by_parts(target: Writable) -> Task[None]:
            for number, analysis in enumerate(self.analyses):
                for each in predictor(number).parts():
                    yield Progress("Writing", number / len(self.analyses))
                    for index, plane in zip(each.indices, part(number, each.indices, each.box), strict=True):
                        target[analysis.channel.key(index, each.box)] = plane
            _copy_alpha(self.stack, target)

        def fill(target: Writable) -> Task[None]:
            return map_steps((write or write_by_parts)(target), default_torch_state()(next))

        channels = [analysis.channel for analysis in self.analyses]
        read = default_torch_state()(make_plane_reader(channels, part, dtype, along=self.analyses[0].context.axis))
        return LazyArray(self.stack.shape, dtype, read, fill)


def write_together(jobs: Sequence[tuple[Restoration, Writable, Writable | None]]) -> Task[None]:
    """Restore several stacks, each into its result and any residual. Small ones share the device's batches."""
    targets = {
        predictor: (result, residual)
        for restoration, result, residual in jobs
        for predictor in restoration.predictors(with_residual=residual is not None)
    }
    total = sum(predictor.analysis.channel.pixels for predictor in targets)
    pixels = 0
    outliers: Counter[Predictor] = Counter()
    yield Progress("Restoring", 0)
    with closing(restore(list(targets))) as parts:
        for restored in parts:
            if restored is None:  # it begins again
                pixels = 0
                outliers.clear()
                continue
            part, delivered = restored
            result, residual = targets[part.predictor]
            store(part, delivered.result, result)
            if residual is not None and delivered.residual is not None:
                store(part, delivered.residual, residual)
            outliers[part.predictor] += int(delivered.outliers)
            pixels += len(part.indices) * math.prod(box_shape(part.box))
            yield Progress("Restoring", pixels / total)
    for predictor, count in (+outliers).items():
        yield _tell_outliers(predictor.analysis, count)
    for restoration, *arrays in jobs:
        for array in arrays:
            if array is not None:
                _copy_alpha(restoration.stack, array)


def _tell_outliers(analysis: ChannelAnalysis, count: int) -> Notice:
    fate = "kept" if analysis.keeps_outliers else "filled from their surroundings (--keep-outliers leaves them)"
    pixels = "pixel" if count == 1 else "pixels"
    return Notice(f"{analysis.title}: {count} hot, dead or struck {pixels}, {fate}.")


def _copy_alpha(stack: Stack, target: Writable) -> None:
    for alpha in list_alpha_channels(stack):
        alpha.copy_to(target)


def with_record(result: Stack, job: str, settings: Checked, **facts: Any) -> Stack:
    """How it was made, for its file's header."""
    record = {"software": f"napari-esure {version('napari-esure')}", "source": result.name, "job": job}
    record |= {"options": " ".join(as_options(settings)), **facts}
    return replace(result, extras={**result.extras, "record": json.dumps(record)})


def read_result(channel: Channel, result: Stack, index: Index, box: Box) -> Array:
    """A part of a result, in the terms in which `channel` reads the input."""
    return channel.in_stack(result).read(index, box)
