"""Apply a trained model to one stack, and get the result, its residual and its error map.

Each of those can be a lazy stack, whose pixels are computed where they are read. `write` and `compute` restore the
whole stack at once, which is quicker. The package `inference` does the work on the pixels, with a `Predictor` for each
channel: the model, set up for that channel's noise. An index names one plane of a channel, and a box is a rectangle of
a plane. An alpha channel is never restored, only copied.
"""

import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeAlias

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
from napari_esure.inference.block_size import LASTING_KEPT_VALUES
from napari_esure.inference.output import blend
from napari_esure.inference.pipeline import restore, restore_planes, store
from napari_esure.inference.predictor import Predictor
from napari_esure.io.guard import Output
from napari_esure.io.shifts import write_shifts
from napari_esure.memory import reuse_freed_memory
from napari_esure.motion.tracking import find_motion, require_shift_axis
from napari_esure.networks import model_file
from napari_esure.networks.devices import default_torch_state
from napari_esure.networks.model import Model
from napari_esure.networks.model_file import SavedModel
from napari_esure.networks.model_header import Description
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.networks.orientations import ORIENTATIONS
from napari_esure.quality.assessment import Assessment, assess
from napari_esure.quality.error_map import local_error
from napari_esure.results.record import with_record

# The most work that averaging over flips may take, in pixels times passes. It is about 10 s on two cores.
MAX_PIXEL_PASSES = 20_000_000
# A lazy stack keeps this many predictors, enough for red, green and blue. Each holds the planes that it read last.
CACHED_PREDICTORS = 3

# A function that yields one box of some planes of a channel, each plane in the layout in which the stack stores it.
_ComputePlanes: TypeAlias = Callable[[Predictor, Sequence[Index], Box], Iterable[Array]]


def choose_passes(pixels: int) -> int:
    """Return how many flips and transposes to average for a job of this size, as a power of 2.

    The passes after the first gain only some hundredths of a dB, so they are for small jobs.
    """
    affordable = max(MAX_PIXEL_PASSES // pixels, 1)
    return min(2 ** int(math.log2(affordable)), ORIENTATIONS)


@dataclass(frozen=True)
class Restoration:
    """A model that is ready to restore one stack. Nothing is computed until it is asked for.

    Attributes
    ----------
    model : Model
        The network.
    description : Description
        How the network was trained.
    analyses : sequence of ChannelAnalysis
        The channels of the stack, with their noise. One whose noise differs between planes has several analyses.
    passes : int
        How many flips and transposes are averaged.
    optimism : Optimism
        How much too low the estimated error reads, if the model was trained on this stack.
    inputs : tuple of Path
        The files that the result depends on, besides the stack's own. Writing it must not replace them.
    strength : float
        The result is ``strength * restored + (1 - strength) * input``.
    saved_model : SavedModel or None
        The model's file, if it has one.
    batch_pixels : int
        The pixels of all files of the batch, if the stack is one of a batch. A large job is worth a lower precision.
    """

    model: Model
    description: Description
    analyses: Sequence[ChannelAnalysis]
    passes: int
    optimism: Optimism = NO_OPTIMISM
    inputs: tuple[Path, ...] = ()
    strength: float = 1.0
    saved_model: SavedModel | None = None
    batch_pixels: int = 0

    # Whether each channel is restored by itself, so that `write_together` and a cluster can share the work out.
    is_by_channel: ClassVar[bool] = True

    @property
    def stack(self) -> Stack:
        """The input."""
        return self.analyses[0].channel.stack

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which the result is computed."""
        return np.result_type(*(analysis.channel.result_dtype for analysis in self.analyses))

    @property
    def job(self) -> str:
        """What is done to the stack, as a word for messages, such as "denoised"."""
        return " and ".join(dict.fromkeys(analysis.channel.encoding.job for analysis in self.analyses))

    @property
    def is_registered(self) -> bool:
        """Whether the motion between frames is removed from the result."""
        return any(analysis.is_registered for analysis in self.analyses)

    def without_registration(self) -> "Restoration":
        """Return the same restoration, but without motion correction, so that its result lines up with the input."""
        return replace(self, analyses=[replace(analysis, is_registered=False) for analysis in self.analyses])

    def write_shifts(self, output: Output) -> Task[None]:
        """Write the shift of each frame as a table.

        The analysis looks for motion in only a sample of the frames. If it found none, all are looked at now.
        """
        # A channel may have several analyses. Its position in the stack is the same in all, so it is listed once.
        by_position = {analysis.channel.position: analysis.channel for analysis in self.analyses}
        channels = list(by_position.values())
        motion = self.analyses[0].motion
        if motion is None:
            axis = require_shift_axis(self.stack, self.description.settings.repeats)
            motion = yield from find_motion(channels, axis, thoroughly=True)
            if motion is None:  # nothing moved, so each plane gets a shift of (0, 0)
                whole_grid = replace(channels[0], part=None).grid
                motion = Motion(axis, np.zeros((*whole_grid, 2)))
        write_shifts(output, motion, channels[0].grid_axes)

    def make_predictors(self, with_residual: bool = False) -> list[Predictor]:
        """Return the model, set up for each of the analyses."""
        return [self._make_predictor(analysis, with_residual) for analysis in self.analyses]

    def write(self, result: Writable, residual: Writable | None = None) -> Task[None]:
        """Restore the stack into an array of its shape. Any residual is made in the same pass."""
        return write_together([Destination(self, result, residual)])

    def compute(self) -> Task[Stack]:
        """Return the result in memory."""
        data = np.empty(self.stack.shape, self.dtype)
        yield from self.write(data)
        return self.to_result(data)

    def to_result(self, data: Sliceable) -> Stack:
        """Return the result's pixels with the input's axes and calibration, and the record of how they were made."""
        return self._with_record(self.stack.derive(data, *self.inputs))

    def assess(self, result: Stack | None = None, effort: float = 1.0) -> Task[list[Assessment]]:
        """Estimate the error and check the residual, on a sample; `quality.assessment.assess` has the parameters."""
        # The assessment is of the network's own output, so a result that is shifted or blended cannot stand in for it.
        is_network_output = not self.is_registered and self.strength == 1
        task = assess(self.make_predictors(), self.optimism, result if is_network_output else None, effort)
        # BLAS is limited to one thread during each step of the task, but not between steps, when the caller runs.
        return map_steps(task, one_blas_thread()(next))

    def result(self) -> Stack:
        """Return the result, which is computed where it is read."""
        return self.to_result(self._make_lazy_result())

    def live_result(self) -> Stack:
        """Return a lazy result that keeps no restored pixels, so that it follows changes to the model's weights."""
        return self.result()

    def blend_from(self, full: Stack) -> Stack:
        """Return the result at this strength as a lazy blend of the input and the `full` result. No network runs."""
        if self.strength == 1:
            return full
        # At strength 0 the "result" is the input, in the result's type and with any registration applied.
        original = replace(self, strength=0.0)._make_lazy_result()
        data = LazyArray(full.shape, full.dtype, lambda key: blend(full.read(key), original[key], self.strength))
        record = json.loads(full.extras["record"]) | {"strength": float(self.strength)}
        return replace(full, data=data, extras={**full.extras, "record": json.dumps(record)})

    def error_map(self) -> Stack:
        """Return the local RMSE, from the noise that reaches the result. It leaves out detail that was lost."""

        def compute(predictor: Predictor, indices: Sequence[Index], box: Box) -> Iterator[Array]:
            channel = predictor.analysis.channel
            source_box = predictor.output_stage.find_input_box(box)  # the box before registration shifts it
            # The error is measured with random probes. Taking one plane at a time keeps a plane's probes, and so its
            # map, the same whichever other planes are read with it.
            for index in indices:
                planes = channel.inspect_planes([index], source_box)
                errors = np.where(np.isnan(planes.values), np.nan, local_error(predictor, [index], source_box))
                (plane,) = predictor.output_stage.register(errors, planes.invalid[:, None], [index], source_box, box)
                yield np.abs(channel.as_stored(plane))

        return self._to_map(self._make_lazy_array(compute, np.finfo(self.dtype).dtype))

    def residual(self, result: Stack) -> Stack:
        """Return the input less `result`, as a lazy stack. For speckle it is the input divided by `result`."""

        def compute(predictor: Predictor, indices: Sequence[Index], box: Box) -> Iterator[Array]:
            channel = predictor.analysis.channel.without_corrections()
            for index in indices:
                noisy = channel.read(index, box)
                restored = read_result(channel, result, index, box)
                yield channel.as_stored(channel.encoding.residual(noisy, restored))

        return self._to_map(self._make_lazy_array(compute, self.dtype))

    def _make_lazy_result(self) -> LazyArray:
        return self._make_lazy_array(restore_planes, self.dtype, self.write)

    def _make_predictor(self, analysis: ChannelAnalysis, with_residual: bool = False) -> Predictor:
        return Predictor(self.model, analysis, self.passes, self.strength, with_residual, self.batch_pixels)

    def _to_map(self, data: Sliceable) -> Stack:
        return self.stack.derive_map(data, *self.inputs)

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
        """The checksum of the model's file, or of the file that saving it would give."""
        if self.saved_model is not None:
            return self.saved_model.sha256
        return model_file.compute_sha256(model_file.encode(self.model, self.description))

    def _make_lazy_array(
        self, compute: _ComputePlanes, dtype: np.dtype[Any], write: Callable[[Writable], Task[None]] | None = None
    ) -> LazyArray:
        """Return an array of the stack's shape, whose planes `compute` gives when they are read.

        `write` is a quicker way to store the whole array, if there is one. Without it, the array is stored part by
        part through `compute`.
        """

        @functools.lru_cache(CACHED_PREDICTORS)
        def get_predictor(number: int) -> Predictor:
            predictor = self._make_predictor(self.analyses[number])
            predictor.size = replace(predictor.size, kept_values=LASTING_KEPT_VALUES)
            return predictor

        def compute_planes(number: int, indices: Sequence[Index], box: Box) -> Iterable[Array]:
            return compute(get_predictor(number), indices, box)

        def write_by_parts(target: Writable) -> Task[None]:
            for number, analysis in enumerate(self.analyses):
                for part in get_predictor(number).iterate_parts():
                    yield Progress("Writing", number / len(self.analyses))
                    planes = compute_planes(number, part.indices, part.box)
                    for index, plane in zip(part.indices, planes, strict=True):
                        target[analysis.channel.key(index, part.box)] = plane
            _copy_alpha(self.stack, target)

        def fill(target: Writable) -> Task[None]:
            task = write_by_parts(target) if write is None else write(target)
            return map_steps(task, default_torch_state()(next))

        channels = [analysis.channel for analysis in self.analyses]
        # Planes are read in order along the axis of their neighbours, so that a predictor can reuse what it has read.
        read = make_plane_reader(channels, compute_planes, dtype, fastest_axis=self.analyses[0].context.axis)
        # Whoever reads the array may have changed torch's modes, such as autocast, for work of their own.
        return LazyArray(self.stack.shape, dtype, default_torch_state()(read), fill)


class Destination(NamedTuple):
    """A restoration, and the arrays into which its result and any residual are to be written."""

    restoration: Restoration
    result: Writable
    residual: Writable | None = None


def write_together(destinations: Sequence[Destination]) -> Task[None]:
    """Restore several stacks in one go, so that small ones go through the network together."""
    by_predictor = {
        predictor: destination
        for destination in destinations
        for predictor in destination.restoration.make_predictors(with_residual=destination.residual is not None)
    }
    total_pixels = sum(predictor.analysis.channel.pixels for predictor in by_predictor)
    done_pixels = 0
    outlier_counts: Counter[Predictor] = Counter()
    yield Progress("Restoring", 0)
    with reuse_freed_memory(), closing(restore(list(by_predictor))) as restored_parts:
        for restored in restored_parts:
            if restored is None:  # memory ran out, and the work begins again with smaller blocks
                done_pixels = 0
                outlier_counts.clear()
                continue
            part, output = restored
            destination = by_predictor[part.predictor]
            store(part, output.result, destination.result)
            if destination.residual is not None and output.residual is not None:
                store(part, output.residual, destination.residual)
            outlier_counts[part.predictor] += int(output.outliers)
            done_pixels += len(part.indices) * math.prod(box_shape(part.box))
            yield Progress("Restoring", done_pixels / total_pixels)

    for predictor, count in outlier_counts.items():
        if count > 0:
            yield _describe_outliers(predictor.analysis, count)
    for restoration, result, residual in destinations:
        _copy_alpha(restoration.stack, result)
        if residual is not None:
            _copy_alpha(restoration.stack, residual)


def _describe_outliers(analysis: ChannelAnalysis, count: int) -> Notice:
    fate = "kept" if analysis.keeps_outliers else "filled from their surroundings (--keep-outliers leaves them)"
    pixels = "pixel" if count == 1 else "pixels"
    return Notice(f"{analysis.title}: {count} hot, dead or struck {pixels}, {fate}.")


def _copy_alpha(stack: Stack, target: Writable) -> None:
    for alpha in list_alpha_channels(stack):
        alpha.copy_to(target)


def read_result(channel: Channel, result: Stack, index: Index, box: Box) -> Array:
    """Read one box of one plane of a result, in the same way as `channel` reads its input."""
    return channel.in_stack(result).read(index, box)
