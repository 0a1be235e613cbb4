"""From stacks and settings to a trained model: the choices that are made on the way."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_esure.analysis.merging import merging
from napari_esure.analysis.survey import Auxiliary, Survey, survey_stack
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser, calibrated
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work, finish
from napari_esure.inference.restoration import Restoration, passes_for
from napari_esure.io.inputs import reading_notices
from napari_esure.losses.objective import Objective, added_share
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import starting_model
from napari_esure.networks.model_file import Description, TrainingNoise
from napari_esure.noise.gaussian import Gaussian
from napari_esure.settings import Settings
from napari_esure.training.patches import Patches, Unreadable, collect
from napari_esure.training.trainer import Schedule, Trainer
from napari_esure.training.validation import optimism

LONGEST = 180.0  # seconds that a default run may train


@dataclass(frozen=True)
class Source:
    """A stack to train on. The reference only ever reaches the reported true error."""

    stack: Stack
    pair: Stack | None = None
    reference: Stack | None = None

    @property
    def inputs(self) -> tuple[Path, ...]:
        return tuple(path for stack in (self.stack, self.pair, self.reference) if stack for path in stack.inputs)


class Fit:
    """A training run. It can be stopped at any event and run again, and `denoiser` is its best so far."""

    def __init__(
        self,
        sources: Sequence[Source],
        settings: Settings,
        recording: Stack | None = None,
        start: Denoiser | None = None,
        skips_failures: bool = False,
    ) -> None:
        self.sources, self.settings, self.recording = list(sources), settings, recording
        self.device = choose_device(settings.device)
        self.surveys: list[list[Survey]] = []
        self._start, self._skips_failures = start, skips_failures
        self._optimism, self._prepared = (0.0, 0.0), False
        self._untrained: Denoiser | None = None
        self._trainer: Trainer | None = None  # stays None if there is no noise to train on
        if len({source.pair is None for source in sources}) > 1:
            raise InputError("Give a second exposure for every image, or for none.")
        has_partner = bool(settings.repeats) or all(source.pair is not None for source in sources)
        if (
            settings.method == "n2n"
            and not (settings.blind or settings.kind == "speckle")
            and (settings.merge or not has_partner)
        ):
            raise InputError(
                "Noise2Noise needs a second exposure that is not merged (--pair or --repeats), or good images to "
                "add noise to (--blind). For a single stack, use eSURE."
            )
        if settings.blind and has_partner and not settings.merge:
            raise InputError("Blind training makes its own noisier inputs; leave out the second exposure, or merge it.")

    @property
    def denoiser(self) -> Denoiser | None:
        if (trainer := self._trainer) is None or self._untrained is None:
            return self._untrained
        description = replace(
            self._untrained.description,
            steps=trainer.steps,
            seconds=trainer.seconds,
            history=tuple(trainer.history),
            optimism=self._optimism,
        )
        return replace(self._untrained, model=trainer.best, description=description)

    @property
    def trained(self) -> Denoiser | None:
        """`denoiser`, once it is more than the starting weights, or there has proved to be no noise to learn."""
        return self.denoiser if self._prepared and (self._trainer is None or self._trainer.has_learnt) else None

    def run(self) -> Work[Denoiser]:
        while not self._prepared:
            try:
                yield from self._prepare()
            except Unreadable as error:
                number = next(n for n, surveys in enumerate(self.surveys) if surveys[0].channel.stack is error.stack)
                yield from self._skip(self.sources[number], error)
        if self._trainer is not None:
            yield from self._trainer.run(self._schedule(self._trainer.patches.pixels))
            self.measure_optimism()
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser

    def restoration(self, number: int = 0, passes: int | None = None) -> Restoration:
        """Of one of the sources, by the best weights so far."""
        denoiser, surveys = self.denoiser, self.surveys[number]
        assert denoiser is not None
        passes = passes or passes_for(surveys[0].channel.stack)
        return Restoration(denoiser.model, surveys, passes, self._optimism, denoiser.inputs)

    def measure_optimism(self) -> None:
        """A run that reaches its end does this itself."""
        if self._trainer is not None and not (self.settings.blind or (not self.surveys[0][0].noise[0].is_additive)):
            untrained = starting_model("unet", self._trainer.best.components).to(self.device)
            self._optimism = optimism(self._trainer.best, untrained, self._trainer.patches)

    def _prepare(self) -> Work[None]:
        # Blind training adds independent noise to each colour, whatever the images hold.
        self.surveys = yield from self._survey(joint=True if self.settings.blind else None)
        if len({survey.channel.encoding.components for surveys in self.surveys for survey in surveys}) > 1:
            self.surveys = yield from self._survey(joint=False)
        if len({survey.channel.encoding.components for surveys in self.surveys for survey in surveys}) > 1:
            yield from self._keep_the_commoner_kind()
        typical = sorted(self.surveys, key=lambda surveys: surveys[0].measured[0].sigma)[len(self.surveys) // 2]
        calibrations = tuple(TrainingNoise(s.measured, s.noise, s.channel.encoding.name) for s in typical)
        for survey in typical:
            yield Notice(f"{survey.title}: {survey.noise[0]}{_help(survey)}.")
        if self.recording is None and not self.settings.after_merging().has_figures:
            self.surveys = [finish(calibrated(surveys, calibrations)) for surveys in self.surveys]
        usable, references = self._usable()
        settings, components = self.settings, typical[0].channel.encoding.components
        model = starting_model(settings.network, components, settings.from_scratch, settings.seed)
        if self._start is not None:
            if self._start.model.components != components:
                raise InputError("The model to continue was trained on another kind of image (grey, RGB or complex).")
            model = copy.deepcopy(self._start.model)
        objective = yield from self._objective((usable or typical)[0])
        start = (
            "model" if self._start else "random" if settings.from_scratch or settings.network != "unet" else "shipped"
        )
        description = Description(
            replace(settings, network=model.network), calibrations, objective.method, self.device.type, start
        )
        read: list[Source | Stack | Denoiser | None] = [*self.sources, self.recording, self._start]
        inputs = [path for each in read if each is not None for path in each.inputs]
        self._untrained = Denoiser(model.to(self.device).requires_grad_(False), description, tuple(inputs))
        if usable:
            planes = yield from collect(usable, references, objective.method)
            self._trainer = Trainer(
                model, Patches(planes, usable, objective.method, self.device), objective, settings.seed
            )
        self._prepared = True

    def _survey(self, joint: bool | None) -> Work[list[list[Survey]]]:
        surveys, settings = [], self.settings.after_merging()
        if self.settings.blind:
            settings = replace(settings, noise="gaussian")
        for source in list(self.sources):
            yield from reading_notices(source.stack)
            stack, auxiliary = source.stack, Auxiliary(source.pair, self.settings.repeats, self.recording)
            try:
                if self.settings.merge:
                    stack, auxiliary = (yield from merging(stack, self.settings, auxiliary)), Auxiliary()
                surveys.append((yield from survey_stack(stack, settings, auxiliary, joint)))
            except Exception as error:
                yield from self._skip(source, error)
        return surveys

    def _keep_the_commoner_kind(self) -> Work[None]:
        kinds = [surveys[0].channel.encoding.components for surveys in self.surveys]
        commonest = max(sorted(kinds), key=kinds.count)
        for source, kind in list(zip(self.sources, kinds, strict=True)):
            if kind != commonest:
                error = InputError("Complex and real images cannot share a model; restore them separately.")
                yield from self._skip(source, error)
        self.surveys = yield from self._survey(joint=False)

    def _skip(self, source: Source, error: Exception) -> Work[None]:
        if not self._skips_failures or len(self.sources) == 1:
            raise error
        self.sources.remove(source)
        yield Notice(f"Not training on {source.stack.name}: {error}", True)

    def _usable(self) -> tuple[list[Survey], list[Stack | None]]:
        """The channels that have noise; of speckled and other ones, the more numerous."""
        pairs = [
            (self._for_training(survey), None if self.settings.merge and self.settings.repeats else source.reference)
            for source, surveys in zip(self.sources, self.surveys, strict=True)
            for survey in surveys
        ]
        pairs = [pair for pair in pairs if pair[0].is_noisy]
        speckled = 2 * sum(bool(not survey.noise[0].is_additive) for survey, _ in pairs) > len(pairs)
        pairs = [pair for pair in pairs if bool(not pair[0].noise[0].is_additive) == speckled]
        return [survey for survey, _ in pairs], [reference for _, reference in pairs]

    def _for_training(self, survey: Survey) -> Survey:
        blind = self.settings.blind
        return _with_faint_noise(survey, blind[1] / 1000) if blind and not survey.is_noisy else survey

    def _objective(self, survey: Survey) -> Work[Objective]:
        settings, partner = self.settings, survey.partner
        method = "esure" if settings.method == "auto" else settings.method
        if not survey.noise[0].is_additive:
            if settings.method in ("sure", "esure"):
                raise InputError(
                    "SURE and eSURE do not hold for speckle. Leave the method at auto, or set another noise type."
                )
            if partner is not None and not partner.independent:
                raise InputError("The exposures share their speckle; leave the second one out.")
            method = "n2n"
        if method == "n2n" and partner is not None and not partner.independent:
            yield Notice("The exposures share noise, which Noise2Noise learns to keep. eSURE does not.", True)
        if settings.blind and settings.blind[1] <= survey.noise[0].sigma:
            raise InputError(f"The images have {survey.noise[0]} already; the blind range must reach above that.")
        divergence = settings.divergence
        if divergence == "auto":
            divergence = "added-noise" if method == "esure" else "finite-difference"
        if method == "sure" and divergence == "added-noise":
            raise InputError("SURE with added noise is eSURE; choose that method, or another divergence.")
        single = method == "esure" and partner is None
        return Objective(
            method,
            "" if method == "n2n" else divergence,
            settings.epsilon,
            settings.blind,
            single,
            added_share(survey.noise[0]),
        )

    def _schedule(self, pixels: int) -> Schedule:
        """More data bear more steps, and a higher learning rate, before the network learns their noise."""
        settings, frames = self.settings, pixels / 512**2
        on_cpu = self.device.type == "cpu"
        batch = settings.batch or (4 if on_cpu else 16)
        cold = self._start is None and (settings.from_scratch or settings.network != "unet")
        channel = self.surveys[0][0].channel
        steps = float(np.clip(200 * frames, 150 if (not self.surveys[0][0].noise[0].is_additive) else 200, 1600))
        learning_rate = float(np.clip(1e-3 * frames, 1.2e-3, 5e-3))
        if (
            channel.encoding.components == 1 and self.surveys[0][0].noise[0].is_additive
        ):  # the starting weights suit these best
            steps -= 100
        if cold:
            steps, learning_rate = 2000, 0.04 if settings.network == "unet" else 0.02
        if settings.steps or settings.time:
            learning_rate *= min(math.sqrt(steps / (settings.steps or steps)), 1)
            return Schedule(settings.steps or math.inf, settings.time or math.inf, learning_rate, batch)
        return Schedule(round(steps), LONGEST, learning_rate, batch, stops_itself=not cold)


def _with_faint_noise(survey: Survey, sigma: float) -> Survey:
    """Standard units need some sigma."""
    noise = [Gaussian(model.level, sigma) for model in survey.noise]
    return replace(survey, noise=tuple(noise))


def _help(survey: Survey) -> str:
    text = ""
    if survey.context_axis:
        text += f"; neighbouring planes along {survey.context_axis} help"
    if survey.partner is not None:
        text += "; the exposures are independent" if survey.partner.independent else "; the exposures share noise"
    return text
