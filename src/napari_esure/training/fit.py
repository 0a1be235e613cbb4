"""From stacks and settings to a trained model: the choices that are made on the way."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from napari_esure.analysis.merging import merged_if_asked
from napari_esure.analysis.pipeline import survey_stack
from napari_esure.analysis.recordings import Recordings
from napari_esure.analysis.survey import Survey
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser, with_training_noise
from napari_esure.errors import InputError
from napari_esure.events import Notice, Work, finish
from napari_esure.inference.restoration import Restoration, passes_for
from napari_esure.io.inputs import reading_notices
from napari_esure.networks.costs import estimate_cpu_seconds
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import starting_model
from napari_esure.networks.model_header import Description, TrainingNoise
from napari_esure.networks.optimism import NO_OPTIMISM
from napari_esure.noise.gaussian import Gaussian
from napari_esure.settings import FINDINGS, Settings
from napari_esure.training.method import choose_pairing
from napari_esure.training.patches import Patches, Unreadable, collect
from napari_esure.training.schedule import schedule_for
from napari_esure.training.trainer import Trainer
from napari_esure.training.validation import optimism

FAINT_NOISE_DIVISOR = 1000  # a clean image is given this fraction of the largest blind σ, too little to matter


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
        recordings: Recordings | None = None,
        start: Denoiser | None = None,
        skips_failures: bool = False,
    ) -> None:
        self.sources, self.settings, self.recordings = list(sources), settings, recordings or Recordings()
        self.device = choose_device(settings.device, cpu_seconds=0)  # `auto` is settled when the job is known
        self.surveys: list[list[Survey]] = []
        self._start, self._skips_failures = start, skips_failures
        has_shipped = settings.network == "unet" and not settings.from_scratch
        self._origin = "model" if start else "shipped" if has_shipped else "random"
        self._optimism = NO_OPTIMISM
        self._prepared = False
        self._untrained: Denoiser | None = None
        self._trainer: Trainer | None = None  # stays None if there is no noise to train on
        if len({source.pair is None for source in sources}) > 1:
            raise InputError("Give a second exposure for every image, or for none.")

    @property
    def denoiser(self) -> Denoiser | None:
        if (trainer := self._trainer) is None or self._untrained is None:
            return self._untrained
        so_far = replace(self._untrained.description, steps=trainer.steps, seconds=trainer.seconds)
        description = replace(so_far, history=tuple(trainer.history), optimism=self._optimism)
        return replace(self._untrained, model=trainer.best, description=description)

    @property
    def trained(self) -> Denoiser | None:
        """`denoiser`, once it is more than the starting weights, or there has proved to be no noise to learn."""
        return self.denoiser if self._prepared and (self._trainer is None or self._trainer.has_learnt) else None

    @property
    def _has_context(self) -> bool:
        return any(survey.context_axis for surveys in self.surveys for survey in surveys)

    def run(self) -> Work[Denoiser]:
        while not self._prepared:
            try:
                yield from self._prepare()
            except Unreadable as error:
                number = next(n for n, surveys in enumerate(self.surveys) if surveys[0].channel.stack is error.stack)
                yield from self._skip(self.sources[number], error)
        if self._trainer is not None:
            facts = self._trainer.patches.pixels, self._origin == "random", self.device.type == "cpu"
            yield from self._trainer.run(schedule_for(self.settings, self.surveys[0][0], *facts))
            self.measure_optimism()
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser

    def restoration(self, number: int = 0, passes: int | None = None, strength: float = 1.0) -> Restoration:
        """Set the best weights so far to work on one of the sources."""
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser.restoration(self.surveys[number], passes, strength, self._optimism)

    def measure_optimism(self) -> None:
        """A run that reaches its end does this itself."""
        if self._trainer is not None and self._trainer.pairing.measures_error:
            untrained = starting_model("unet", self._trainer.best.components, for_stacks=self._has_context).to(
                self.device
            )
            untrained.follows_phase = self._trainer.best.follows_phase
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
            yield Notice(str(survey))
        if self.recordings.noise is None and not self.settings.after_merging().has_figures:
            self.surveys = [finish(with_training_noise(surveys, calibrations)) for surveys in self.surveys]
        usable, references = self._usable()
        settings, components = self.settings, typical[0].channel.encoding.components
        model = starting_model(settings.network, components, settings.from_scratch, settings.seed, self._has_context)
        if self._start is not None:
            if self._start.model.components != components:
                raise InputError("The model to continue was trained on another kind of image (grey, RGB or complex).")
            model = copy.deepcopy(self._start.model)
        model.follows_phase = 2 * sum(survey.phase is None for survey in typical) >= len(typical)
        pairing = yield from choose_pairing(settings, usable or typical)
        settings = replace(settings, network=model.network)
        self.device = choose_device(settings.device, self._estimate_cpu_seconds(settings, usable or typical))
        description = Description(settings, calibrations, pairing.method, self.device.type, self._origin)
        read: list[Source | Recordings | Denoiser | None] = [*self.sources, self.recordings, self._start]
        inputs = [path for each in read if each is not None for path in each.inputs]
        self._untrained = Denoiser(model.to(self.device).requires_grad_(False), description, tuple(inputs))
        if usable:
            planes = yield from collect(usable, references, pairing, self.device)
            self._trainer = Trainer(model, Patches(planes, usable, pairing, self.device), pairing, settings.seed)
        self._prepared = True

    def _estimate_cpu_seconds(self, settings: Settings, surveys: Sequence[Survey]) -> float:
        pixels = sum(survey.channel.pixels for survey in surveys)
        budget = schedule_for(settings, surveys[0], pixels, self._origin == "random", on_cpu=True).budget
        return estimate_cpu_seconds(settings.network, self._has_context, pixels * passes_for(pixels), budget)

    def _survey(self, joint: bool | None) -> Work[list[list[Survey]]]:
        surveys, settings = [], self.settings.after_merging()
        if self.settings.blind:
            ignore = ",".join(name for name in FINDINGS if name != "motion")
            settings = replace(settings, noise="gaussian", ignore=ignore, remove=None)
        for source in list(self.sources):
            yield from reading_notices(source.stack)
            try:
                stack, auxiliary = yield from merged_if_asked(source.stack, self.settings, source.pair, self.recordings)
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
        """The channels that have noise; of families that cannot share a batch, the most numerous."""
        pairs = [
            (self._for_training(survey), None if self.settings.merge and self.settings.repeats else source.reference)
            for source, surveys in zip(self.sources, self.surveys, strict=True)
            for survey in surveys
        ]
        pairs = [pair for pair in pairs if pair[0].is_noisy]
        # The first of equally numerous families wins, so those for which SURE holds are put first.
        models = sorted((survey.noise[0] for survey, _ in pairs), key=lambda model: not model.traits.sure_holds)
        counts = Counter(model.batch for model in models)
        commonest = max(models, key=lambda model: counts[model.batch], default=None)
        pairs = [pair for pair in pairs if commonest and pair[0].noise[0].shares_batch_with(commonest)]
        return [survey for survey, _ in pairs], [reference for _, reference in pairs]

    def _for_training(self, survey: Survey) -> Survey:
        """Standard units need some sigma."""
        if survey.is_noisy or not (blind := self.settings.blind):
            return survey
        return replace(survey, noise=tuple(Gaussian(m.level, blind[1] / FAINT_NOISE_DIVISOR) for m in survey.noise))
