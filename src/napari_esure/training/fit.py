"""From stacks and settings to a trained model: the choices that are made on the way."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.merging import merge_if_asked
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser, adopt_training_noise
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task, run_task
from napari_esure.io.inputs import reading_notices
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import starting_model
from napari_esure.networks.model_header import Description, TrainingNoise
from napari_esure.networks.optimism import NO_OPTIMISM
from napari_esure.noise.gaussian import Gaussian
from napari_esure.optimisation.costs import estimate_cpu_seconds
from napari_esure.results.restoration import Restoration, choose_passes
from napari_esure.settings import FINDINGS, Settings
from napari_esure.training.method import choose_loss
from napari_esure.training.patches import Patches, Unreadable, collect
from napari_esure.training.schedule import choose_schedule
from napari_esure.training.trainer import Trainer
from napari_esure.training.validation import optimism

FAINT_NOISE_DIVISOR = 1000  # a clean image is given this fraction of the largest blind σ, too little to matter


@dataclass(frozen=True)
class TrainingSource:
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
        sources: Sequence[TrainingSource],
        settings: Settings,
        recordings: Calibration | None = None,
        start: Denoiser | None = None,
        skips_failures: bool = False,
    ) -> None:
        self.sources, self.settings, self.recordings = list(sources), settings, recordings or Calibration()
        self.device = choose_device(settings.device, cpu_seconds=0)  # `auto` is settled when the job is known
        self.analyses: list[list[ChannelAnalysis]] = []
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
        return any(analysis.context_axis for analyses in self.analyses for analysis in analyses)

    def run(self) -> Task[Denoiser]:
        while not self._prepared:
            try:
                yield from self._prepare()
            except Unreadable as error:
                number = next(n for n, analyses in enumerate(self.analyses) if analyses[0].channel.stack is error.stack)
                yield from self._skip(self.sources[number], error)
        if self._trainer is not None:
            facts = self._trainer.patches.pixels, self._origin == "random", self.device.type == "cpu"
            yield from self._trainer.run(choose_schedule(self.settings, self.analyses[0][0], *facts))
            self.measure_optimism()
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser

    def restoration(self, number: int = 0, passes: int | None = None, strength: float = 1.0) -> Restoration:
        """Set the best weights so far to work on one of the sources."""
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser.restoration(self.analyses[number], passes, strength, self._optimism)

    def measure_optimism(self) -> None:
        """A run that reaches its end does this itself."""
        if self._trainer is not None and self._trainer.loss_function.measures_error:
            untrained = starting_model("unet", self._trainer.best.components, for_stacks=self._has_context).to(
                self.device
            )
            untrained.follows_phase = self._trainer.best.follows_phase
            self._optimism = optimism(self._trainer.best, untrained, self._trainer.patches)

    def _prepare(self) -> Task[None]:
        # Blind training adds independent noise to each colour, whatever the images hold.
        self.analyses = yield from self._analysis(joint=True if self.settings.blind else None)
        if len({analysis.channel.encoding.components for analyses in self.analyses for analysis in analyses}) > 1:
            self.analyses = yield from self._analysis(joint=False)
        if len({analysis.channel.encoding.components for analyses in self.analyses for analysis in analyses}) > 1:
            yield from self._keep_the_commoner_kind()
        typical = sorted(self.analyses, key=lambda analyses: analyses[0].measured[0].sigma)[len(self.analyses) // 2]
        calibrations = tuple(TrainingNoise(s.measured, s.noise, s.channel.encoding.name) for s in typical)
        for analysis in typical:
            yield Notice(str(analysis))
        if self.recordings.noise is None and not self.settings.after_merging().has_parameters:
            self.analyses = [run_task(adopt_training_noise(analyses, calibrations)) for analyses in self.analyses]
        usable, references = self._usable()
        settings, components = self.settings, typical[0].channel.encoding.components
        model = starting_model(settings.network, components, settings.from_scratch, settings.seed, self._has_context)
        if self._start is not None:
            if self._start.model.components != components:
                raise InputError("The model to continue was trained on another kind of image (grey, RGB or complex).")
            model = copy.deepcopy(self._start.model)
        model.follows_phase = 2 * sum(analysis.phase is None for analysis in typical) >= len(typical)
        loss_function = yield from choose_loss(settings, usable or typical)
        settings = replace(settings, network=model.network)
        self.device = choose_device(settings.device, self._estimate_cpu_seconds(settings, usable or typical))
        description = Description(settings, calibrations, loss_function.method, self.device.type, self._origin)
        read: list[TrainingSource | Calibration | Denoiser | None] = [*self.sources, self.recordings, self._start]
        inputs = [path for each in read if each is not None for path in each.inputs]
        self._untrained = Denoiser(model.to(self.device).requires_grad_(False), description, tuple(inputs))
        if usable:
            planes = yield from collect(usable, references, loss_function, self.device)
            self._trainer = Trainer(
                model, Patches(planes, usable, loss_function, self.device), loss_function, settings.seed
            )
        self._prepared = True

    def _estimate_cpu_seconds(self, settings: Settings, analyses: Sequence[ChannelAnalysis]) -> float:
        pixels = sum(analysis.channel.pixels for analysis in analyses)
        budget = choose_schedule(settings, analyses[0], pixels, self._origin == "random", on_cpu=True).budget
        return estimate_cpu_seconds(settings.network, self._has_context, pixels * choose_passes(pixels), budget)

    def _analysis(self, joint: bool | None) -> Task[list[list[ChannelAnalysis]]]:
        analyses, settings = [], self.settings.after_merging()
        if self.settings.blind:
            ignore = ",".join(name for name in FINDINGS if name != "motion")
            settings = replace(settings, noise="gaussian", ignore=ignore, remove=None)
        for source in list(self.sources):
            yield from reading_notices(source.stack)
            try:
                stack, auxiliary = yield from merge_if_asked(source.stack, self.settings, source.pair, self.recordings)
                analyses.append((yield from analyse_stack(stack, settings, auxiliary, joint)))
            except Exception as error:
                yield from self._skip(source, error)
        return analyses

    def _keep_the_commoner_kind(self) -> Task[None]:
        kinds = [analyses[0].channel.encoding.components for analyses in self.analyses]
        commonest = max(sorted(kinds), key=kinds.count)
        for source, kind in list(zip(self.sources, kinds, strict=True)):
            if kind != commonest:
                error = InputError("Complex and real images cannot share a model; restore them separately.")
                yield from self._skip(source, error)
        self.analyses = yield from self._analysis(joint=False)

    def _skip(self, source: TrainingSource, error: Exception) -> Task[None]:
        if not self._skips_failures or len(self.sources) == 1:
            raise error
        self.sources.remove(source)
        yield Notice(f"Not training on {source.stack.name}: {error}", True)

    def _usable(self) -> tuple[list[ChannelAnalysis], list[Stack | None]]:
        """The channels that have noise; of families that cannot share a batch, the most numerous."""
        pairs = [
            (self._for_training(analysis), None if self.settings.merge and self.settings.repeats else source.reference)
            for source, analyses in zip(self.sources, self.analyses, strict=True)
            for analysis in analyses
        ]
        pairs = [pair for pair in pairs if pair[0].is_noisy]
        # The first of equally numerous families wins, so those for which SURE holds are put first.
        models = sorted((analysis.noise[0] for analysis, _ in pairs), key=lambda model: not model.traits.sure_holds)
        counts = Counter(model.batch for model in models)
        commonest = max(models, key=lambda model: counts[model.batch], default=None)
        pairs = [pair for pair in pairs if commonest and pair[0].noise[0].shares_batch_with(commonest)]
        return [analysis for analysis, _ in pairs], [reference for _, reference in pairs]

    def _for_training(self, analysis: ChannelAnalysis) -> ChannelAnalysis:
        """Standard units need some sigma."""
        if analysis.is_noisy or not (blind := self.settings.blind):
            return analysis
        return replace(analysis, noise=tuple(Gaussian(m.level, blind[1] / FAINT_NOISE_DIVISOR) for m in analysis.noise))
