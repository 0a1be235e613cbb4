"""A trained model, as users hold it."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from napari_esure.analysis.survey import NO_AUXILIARY, Auxiliary, Survey, has_own_noises, survey_stack
from napari_esure.data.encodings import ENCODINGS, Colour, Encoding
from napari_esure.data.stack import Array, Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work, finish
from napari_esure.inference.error import ErrorEstimate
from napari_esure.inference.restoration import Restoration, check_passes, passes_for
from napari_esure.io.guard import Guard, Output
from napari_esure.io.inputs import Image, as_stack
from napari_esure.networks import model_file
from napari_esure.networks.devices import choose_device, own_modes
from napari_esure.networks.model import Model
from napari_esure.networks.model_file import Description, TrainingNoise
from napari_esure.noise.estimation.overrides import agree
from napari_esure.settings import NoiseSettings, as_options

SAME_NOISE = 0.05  # sigmas this close count as the same


@dataclass(frozen=True)
class Denoiser:
    """Made by `train` or `Denoiser.load`."""

    model: Model
    description: Description
    inputs: tuple[Path, ...] = ()  # the files that it was trained on in this process

    @classmethod
    @own_modes()
    def load(cls, path: str | PathLike[str], *, device: str = "auto") -> Denoiser:
        model, description = model_file.load(Path(path))
        return cls(model.to(choose_device(device)), description)

    def save(self, path: str | PathLike[str]) -> None:
        """An existing file is replaced, unless training read it."""
        self.write(Guard(self.inputs, overwrite=True).claim(Path(path)))

    def write(self, output: Output) -> None:
        output.write_bytes(model_file.encode(self.model, self.description))

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.description.calibrations[0].encoding]

    @property
    def fingerprint(self) -> str:
        return model_file.fingerprint(self.model, self.description)

    @own_modes()
    def apply(self, image: Image, *, axes: str | None = None, passes: int | None = None, **settings: Any) -> Array:
        """Restore an image, which may be brighter or noisier than the training data.

        Parameters
        ----------
        passes
            How many flips and transposes to average, from 1 to 8. By default small images get 8, and large ones 2.
        **settings
            Fields of `NoiseSettings`. By default the noise is measured on the image.
        """
        return finish(self._ready(image, axes, passes, settings).to_array())

    @own_modes()
    def apply_lazily(
        self, image: Image, *, axes: str | None = None, passes: int | None = None, **settings: Any
    ) -> Stack:
        """As `apply`, but the result is computed where it is read, and has the image's calibration."""
        return self._ready(image, axes, passes, settings).result()

    @own_modes()
    def estimate_error(
        self, image: Image, *, axes: str | None = None, passes: int | None = None, **settings: Any
    ) -> ErrorEstimate | None:
        """The error of what `apply` returns; None where no useful estimate exists."""
        return finish(self._ready(image, axes, passes, settings).assess())

    def _ready(self, image: Image, axes: str | None, passes: int | None, settings: dict[str, Any]) -> Restoration:
        return finish(self.prepare(as_stack(image, axes), NoiseSettings(**settings), passes=passes))

    def prepare(
        self,
        stack: Stack,
        settings: NoiseSettings | None = None,
        auxiliary: Auxiliary = NO_AUXILIARY,
        passes: int | None = None,
    ) -> Work[Restoration]:
        """Measure a stack's noise, ready to restore it."""
        check_passes(passes)
        trained, settings = self.description.settings, settings or NoiseSettings()
        told = auxiliary.recording is not None or settings.has_figures
        settings = trained.for_other_data(settings)
        auxiliary = (
            auxiliary
            if auxiliary.repeats or trained.merge
            else replace(auxiliary, repeats=trained.repeats, for_training=False)
        )
        surveys = yield from survey_stack(stack, settings, auxiliary, joint=self.encoding == Colour())
        for survey in surveys:
            if survey.channel.encoding.components != self.model.components:
                raise InputError(
                    f"The model was trained on {self.encoding.name} images, but {stack.name} is "
                    f"{survey.channel.encoding.name}. Train a model on it."
                )
            if self.encoding == Colour() and not has_own_noises(survey.channel) and not trained.blind:
                if not survey.is_noisy:
                    raise InputError(
                        f"A colour of {stack.name} is empty, which an RGB model cannot restore. Train a model on it."
                    )
                yield Notice(
                    f"The colours of {stack.name} share their noise, which this model leaves in. Train on it.",
                    True,
                )
        if not told:
            surveys = yield from calibrated(surveys, self.description.calibrations)
        levels = surveys[0].measured[0].level, self.description.calibrations[0].measured[0].level
        optimism = (
            self.description.optimism if math.isclose(*levels, rel_tol=1e-3) else (0.0, 0.0)
        )  # the training data?
        return Restoration(self.model, surveys, passes or passes_for(stack), optimism, self.inputs)

    def record(self, restoration: Restoration) -> str:
        """How a result was made, for its file's header."""
        about = self.description
        record = {
            "software": f"napari-esure {version('napari-esure')}",
            "source": restoration.stack.name,
            "job": restoration.job,
            **{name: getattr(about, name) for name in ("method", "steps", "device")},
            "options": " ".join(as_options(about.settings)),
            "noise": [str(model) for survey in restoration.surveys for model in survey.noise],
            "passes": restoration.passes,
        }
        return json.dumps(record)


def calibrated(surveys: Sequence[Survey], calibrations: Sequence[TrainingNoise]) -> Work[list[Survey]]:
    """Data with the training's noise get the training's noise model, so that like images are treated alike."""
    adapted = []
    for number, survey in enumerate(surveys):
        tolerance = SAME_NOISE + 2 * survey.measured[0].uncertainty * (survey.channel.pixels < 10_000)
        expected = calibrations[min(number, len(calibrations) - 1)]
        pairs = zip(expected.measured, survey.measured, strict=False)
        if all(agree(a, b, tolerance) for a, b in pairs):
            both = zip(expected.noise, survey.noise, strict=True)
            survey = replace(survey, noise=tuple(model.near(own.level) for model, own in both))
        elif survey.is_noisy and not agree(expected.measured[0], survey.measured[0], 0.2):
            yield Notice(
                f"{survey.title} has {survey.noise[0]}, where training had {expected.noise[0]}; the model adapts to it."
            )
        adapted.append(survey)
    return adapted
