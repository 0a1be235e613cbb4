"""A model at work on one stack."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from napari_esure.analysis.survey import Survey
from napari_esure.analysis.tracking import axis_for_shifts, find_motion
from napari_esure.data.channel import Channel, Index, alpha_of
from napari_esure.data.lazy import LazyArray
from napari_esure.data.motion import Motion
from napari_esure.data.planes import by_plane
from napari_esure.data.stack import Array, Box, Stack, Writable
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Work, relayed
from napari_esure.inference.assessment import Assessment, assess
from napari_esure.inference.predictor import Predictor, mixed
from napari_esure.inference.terms import local_error
from napari_esure.io.guard import Output
from napari_esure.io.shifts import write_shifts
from napari_esure.networks import model_file
from napari_esure.networks.devices import own_modes
from napari_esure.networks.model import ORIENTATIONS, Model
from napari_esure.networks.model_file import SavedModel
from napari_esure.networks.model_header import Description
from napari_esure.settings import Checked, as_options

PIXEL_PASSES = 20_000_000  # the most work that averaging over flips may add up to: some 10 s on two cores


def check_delivery(passes: int | None, strength: float) -> None:
    if passes is not None and not 1 <= passes <= ORIENTATIONS:
        raise InputError(f"passes is {passes}; it must be between 1 and {ORIENTATIONS}.")
    if not 0 <= strength <= 1:
        raise InputError(f"strength is {strength}; it must be between 0, for the input, and 1.")


def passes_for(pixels: int) -> int:
    """The passes after the first gain some hundredths of a dB, so they are for small jobs."""
    return min(2 ** int(math.log2(max(PIXEL_PASSES // pixels, 1))), ORIENTATIONS)


@dataclass(frozen=True)
class Restoration:
    """Nothing is computed until a part of it is asked for."""

    model: Model
    description: Description
    surveys: Sequence[Survey]
    passes: int
    optimism: tuple[float, float] = (0.0, 0.0)
    inputs: tuple[Path, ...] = ()  # besides the stack's own
    strength: float = 1.0
    saved_model: SavedModel | None = None

    @property
    def stack(self) -> Stack:
        return self.surveys[0].channel.stack

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(survey.channel.result_dtype for survey in self.surveys))

    @property
    def job(self) -> str:
        return " and ".join(dict.fromkeys(survey.channel.encoding.job for survey in self.surveys))

    @property
    def is_steadied(self) -> bool:
        return any(survey.is_steadied for survey in self.surveys)

    def unsteadied(self) -> "Restoration":
        return replace(self, surveys=[replace(survey, is_steadied=False) for survey in self.surveys])

    def write_shifts(self, output: Output) -> Work[None]:
        """If a sample of the frames showed no motion, all are looked at now."""
        channels, motion = [*{s.channel.place: s.channel for s in self.surveys}.values()], self.surveys[0].motion
        if motion is None:
            axis, still = (
                axis_for_shifts(self.stack, self.description.settings.repeats),
                np.zeros((*replace(channels[0], part=None).grid, 2)),
            )
            motion = (yield from find_motion(channels, axis, thoroughly=True)) or Motion(axis, still)
        write_shifts(output, motion, channels[0].grid_axes)

    def predictors(self) -> Iterator[Predictor]:
        return (Predictor(self.model, survey, self.passes, self.strength) for survey in self.surveys)

    def write(self, target: Writable) -> Work[None]:
        total, done = sum(survey.channel.pixels for survey in self.surveys), 0
        for survey in self.surveys:
            yield Progress("Restoring", done / total)
            predictor = Predictor(self.model, survey, self.passes, self.strength)
            with closing(predictor.write(target)) as written:
                for pixels in written:
                    yield Progress("Restoring", (done + pixels) / total)
            done += survey.channel.pixels
            if count := sum(predictor.outliers):
                fate = (
                    "kept" if survey.keeps_outliers else "filled from their surroundings (--keep-outliers leaves them)"
                )
                yield Notice(f"{survey.title}: {count} hot, dead or struck pixel{'s' * (count > 1)}, {fate}.")
        for alpha in alpha_of(self.stack):
            alpha.copy_to(target)

    def assess(self, result: Stack | None = None) -> Work[list[Assessment]]:
        return assess(self.predictors(), self.optimism, None if self.is_steadied or self.strength < 1 else result)

    def result(self) -> Stack:
        return self._with_record(self._lazy(Predictor.stored, self.dtype, self.write))

    def mixed_from(self, full: Stack) -> Stack:
        """The result, given that at full strength, so that no network runs."""
        original = self._lazy(Predictor.original, self.dtype)
        data = LazyArray(full.shape, full.dtype, lambda key: mixed(full.read(key), original.read(key), self.strength))
        return self._with_record(full if self.strength == 1 else replace(full, data=data))

    def error_map(self) -> Stack:
        """The local RMSE, from the noise that reaches the result. It leaves out detail that was lost."""

        def compute(predictor: Predictor, index: Index, box: Box) -> Array:
            channel = predictor.survey.channel

            def local(part: Box) -> Array:
                return np.where(np.isnan(channel.read(index, part)), np.nan, local_error(predictor, index, part))

            return np.abs(channel.as_stored(predictor.delivered(local, index, box)))

        return _marked_by_nan(self._lazy(compute, np.finfo(self.dtype).dtype))

    def residual(self, result: Stack) -> Stack:
        """The input less its result; for despeckled data, divided by it."""

        def compute(predictor: Predictor, index: Index, box: Box) -> Array:
            channel = predictor.survey.channel.uncorrected()
            noisy, restored = channel.read(index, box), read_result(channel, result, index, box)
            return channel.as_stored(channel.encoding.residual(noisy, restored))

        return _marked_by_nan(self._lazy(compute, self.dtype))

    def _with_record(self, result: Stack) -> Stack:
        noise = [str(model) for survey in self.surveys for model in survey.noise]
        noise += [finding for survey in self.surveys for finding in survey.findings]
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
        compute: Callable[[Predictor, Index, Box], Array],
        dtype: np.dtype[Any],
        write: Callable[[Writable], Work[None]] | None = None,
    ) -> Stack:
        stack, channels = self.stack, [survey.channel for survey in self.surveys]

        @functools.lru_cache(3)  # for red, green and blue; each keeps the planes that it read last
        def predictor(number: int) -> Predictor:
            return Predictor(self.model, self.surveys[number], self.passes, self.strength)

        def part(number: int, index: Index, box: Box) -> Array:
            return compute(predictor(number), index, box)

        read = own_modes()(by_plane(channels, part, dtype, along=self.surveys[0].context.axis))

        def fill(target: Writable) -> Work[None]:
            for number, survey in enumerate(self.surveys):
                for index, box in predictor(number).parts():
                    yield Progress("Writing", number / len(self.surveys))
                    target[survey.channel.key(index, box)] = compute(predictor(number), index, box)
            for alpha in alpha_of(stack):
                alpha.copy_to(target)

        data = LazyArray(stack.shape, dtype, read, lambda target: relayed((write or fill)(target), own_modes()(next)))
        return stack.derived(data, *self.inputs)


def _marked_by_nan(stack: Stack) -> Stack:
    """A mark such as 0 is an ordinary value of a residual."""
    return replace(stack, extras={**stack.extras, "nodata": math.nan}) if "nodata" in stack.extras else stack


def with_record(result: Stack, job: str, settings: Checked, **facts: Any) -> Stack:
    """How it was made, for its file's header."""
    record = {"software": f"napari-esure {version('napari-esure')}", "source": result.name, "job": job}
    record |= {"options": " ".join(as_options(settings)), **facts}
    return replace(result, extras={**result.extras, "record": json.dumps(record)})


def read_result(channel: Channel, result: Stack, index: Index, box: Box) -> Array:
    """A part of a result, in the terms in which `channel` reads the input."""
    return channel.of(result).read(index, box)
