"""The whole way from noisy stacks and settings to a trained denoiser.

`Fit` analyses the noise of each channel of each stack, and chooses the channels that can be trained on together, the
starting weights, the loss and the device. Then it reads the training data, and hands them to `trainer.py`.

A channel has one component if it is grey, two if it is complex, and three if it is RGB. One model serves only one
number of components. Blind training is for a whole range of noise levels, and adds that noise to low-noise images.

A `Task` is a generator that yields events, such as progress and notices, and returns its result at the end.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.joint.pipeline import analyse_for_denoising
from napari_esure.analysis.merging import merge_if_asked
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.stack import Stack
from napari_esure.denoiser import Denoiser, adopt_training_noise
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task, record_warnings, run_task
from napari_esure.io.inputs import announce_reading
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import Model, load_starting_model
from napari_esure.networks.model_header import Description, TrainingNoise
from napari_esure.networks.optimism import NO_OPTIMISM
from napari_esure.noise.gaussian import Gaussian
from napari_esure.optimisation.costs import estimate_cpu_seconds
from napari_esure.results.restoration import Restoration, choose_passes
from napari_esure.settings import FINDINGS, Settings
from napari_esure.training.method import choose_loss
from napari_esure.training.patches import Patches, UnreadableStackError, read_training_planes
from napari_esure.training.schedule import choose_schedule
from napari_esure.training.trainer import Trainer
from napari_esure.training.validation import measure_optimism

# Images are scaled by their noise's standard deviation σ, but blind training may be given clean images, whose σ is 0.
# Their σ is then taken to be the largest of the blind range divided by this, which is too little to matter.
FAINT_NOISE_DIVISOR = 1000


@dataclass(frozen=True)
class TrainingSource:
    """A stack to train on, with what belongs to it.

    Attributes
    ----------
    stack : Stack
        The noisy data.
    pair : Stack, optional
        A second exposure of the same scene.
    reference : Stack, optional
        The clean scene. It serves only to report the true error, and never steers training.
    """

    stack: Stack
    pair: Stack | None = None
    reference: Stack | None = None

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The files that these stacks are read from."""
        return tuple(path for stack in (self.stack, self.pair, self.reference) if stack for path in stack.inputs)


class Fit:
    """A training run. It can be stopped at any event that `run` yields, and be run again.

    Parameters
    ----------
    sources : sequence of TrainingSource
        The stacks to train on.
    settings : Settings
        The user's settings.
    calibration : Calibration, optional
        Calibration images of the detector, such as dark frames.
    start : Denoiser, optional
        A model to go on training, in place of the shipped or random weights.
    skips_failures : bool
        Whether a source that cannot be used is dropped with a warning, so long as another is left.

    Attributes
    ----------
    sources : list of TrainingSource
        The sources that have not been dropped.
    analyses : list of lists of ChannelAnalysis
        For each of them, what was found in each channel. It is filled by `run`.
    warnings : dict
        For the stack of each source, the warnings that its analysis gave.
    device : torch.device
        Where training runs.
    """

    def __init__(
        self,
        sources: Sequence[TrainingSource],
        settings: Settings,
        calibration: Calibration | None = None,
        start: Denoiser | None = None,
        skips_failures: bool = False,
    ) -> None:
        self.sources = list(sources)
        self.settings = settings
        self.calibration = calibration or Calibration()
        self.device = choose_device(settings.device, cpu_seconds=0)  # "auto" is settled when the job's size is known
        self.analyses: list[list[ChannelAnalysis]] = []
        self.warnings: dict[Stack, list[str]] = {}
        self._start = start
        self._skips_failures = skips_failures
        self._start_name = _name_starting_weights(settings, start)
        self._optimism = NO_OPTIMISM
        self._is_prepared = False
        self._untrained: Denoiser | None = None
        self._trainer: Trainer | None = None  # stays None if there is no noise to train on
        if len({source.pair is None for source in sources}) > 1:
            raise InputError("Give a second exposure for every image, or for none.")

    @property
    def denoiser(self) -> Denoiser | None:
        """The denoiser with the best weights so far, which may be the starting ones. None until those are chosen."""
        trainer = self._trainer
        if trainer is None or self._untrained is None:
            return self._untrained
        description = replace(
            self._untrained.description,
            steps=trainer.steps,
            seconds=trainer.seconds,
            history=tuple(trainer.history),
            optimism=self._optimism,
        )
        return replace(self._untrained, model=trainer.best_model, description=description)

    @property
    def trained(self) -> Denoiser | None:
        """The denoiser, once training has accepted new weights or the data have proved free of noise; else None."""
        if self._is_prepared and (self._trainer is None or self._trainer.has_learnt):
            return self.denoiser
        return None

    @property
    def _has_context(self) -> bool:
        """Whether any channel is restored with the help of its neighbouring planes."""
        return any(analysis.context_axis for channels in self.analyses for analysis in channels)

    def run(self) -> Task[Denoiser]:
        """Analyse the sources if that is yet to be done, train, and return the denoiser. It yields events meanwhile."""
        while not self._is_prepared:
            try:
                yield from self._prepare()
            except UnreadableStackError as error:
                yield from self._skip(self._find_source(error.stack), error)
        if self._trainer is not None:
            schedule = choose_schedule(
                self.settings,
                self.analyses[0][0].network_inputs[0],
                self._trainer.patches.pixels,
                from_scratch=self._start_name == "random",
                on_cpu=self.device.type == "cpu",
            )
            yield from self._trainer.run(schedule)
            self.measure_optimism()
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser

    def make_restoration(self, number: int = 0, passes: int | None = None, strength: float = 1.0) -> Restoration:
        """Return the restoration of one source by the best weights so far, without analysing that source again.

        Parameters
        ----------
        number : int
            The source's index in `sources`.
        passes : int, optional
            The number of flips and transposes that are averaged. By default it suits the stack's size.
        strength : float
            From 0, which keeps the input, to 1, which denoises fully.
        """
        denoiser = self.denoiser
        assert denoiser is not None
        return denoiser.restoration(self.analyses[number], passes, strength, self._optimism)

    def measure_optimism(self) -> None:
        """Measure and keep the optimism, which is how much too low the estimated error reads on the training data.

        A run that reaches its end does this itself, so call it only after stopping one early.
        """
        if self._trainer is None or not self._trainer.loss_function.measures_error:
            return
        model = self._trainer.best_model
        # The baseline only has to be a denoiser that never saw these data, so the shipped U-Net serves any network.
        untrained = load_starting_model("unet", model.components, for_stacks=self._has_context).to(self.device)
        untrained.follows_phase = model.follows_phase
        self._optimism = measure_optimism(model, untrained, self._trainer.patches)

    def _prepare(self) -> Task[None]:
        """Do all that comes before the first training step."""
        yield from self._analyse_with_equal_components()
        typical = self._find_typical_channels()
        training_noise = tuple(
            TrainingNoise(analysis.measured, analysis.noise, analysis.channel.encoding.name) for analysis in typical
        )
        for analysis in typical:
            yield Notice(str(analysis))
        is_noise_given = self.calibration.noise is not None or self.settings.after_merging().has_parameters
        if not is_noise_given:
            # A stack whose noise is close to the typical stack's takes that noise model, so both are treated alike.
            self.analyses = [run_task(adopt_training_noise(channels, training_noise)) for channels in self.analyses]

        trainable, references = self._select_trainable_channels()
        model = self._make_starting_model(typical)
        loss_function = yield from choose_loss(self.settings, trainable or typical)
        settings = replace(self.settings, network=model.network)
        self.device = choose_device(settings.device, self._estimate_cpu_seconds(settings, trainable or typical))
        description = Description(settings, training_noise, loss_function.method, self.device.type, self._start_name)
        self._untrained = Denoiser(model.to(self.device).requires_grad_(False), description, self._list_input_files())

        if trainable:
            planes = yield from read_training_planes(trainable, references, loss_function, self.device)
            patches = Patches(planes, trainable, loss_function, self.device)
            self._trainer = Trainer(model, patches, loss_function, settings.seed)
        self._is_prepared = True

    def _analyse_with_equal_components(self) -> Task[None]:
        """Fill `analyses`, so that all channels have the same number of components."""
        # Blind training adds independent noise to each colour, whatever the images hold, so colours stay together.
        self.analyses = yield from self._analyse_sources(joins_colours=True if self.settings.blind else None)
        if self._has_mixed_components():  # RGB and grey can be mixed, if each colour is taken as grey
            self.analyses = yield from self._analyse_sources(joins_colours=False)
        if self._has_mixed_components():  # but complex and real cannot
            yield from self._skip_rarer_components()
            self.analyses = yield from self._analyse_sources(joins_colours=False)

    def _has_mixed_components(self) -> bool:
        return len({analysis.channel.encoding.components for channels in self.analyses for analysis in channels}) > 1

    def _analyse_sources(self, joins_colours: bool | None) -> Task[list[list[ChannelAnalysis]]]:
        """Analyse each source. With `joins_colours` None, the data decide whether colours stay together."""
        settings = self.settings.after_merging()
        if self.settings.blind:  # the images have little noise, so no faults of the detector are sought in them
            ignore = ",".join(name for name in FINDINGS if name != "motion")
            settings = replace(settings, noise="gaussian", ignore=ignore, remove=None, joint="none")

        def analyse(source: TrainingSource) -> Task[list[ChannelAnalysis]]:
            yield from announce_reading(source.stack)
            stack, auxiliary = yield from merge_if_asked(source.stack, self.settings, source.pair, self.calibration)
            return (yield from analyse_for_denoising(stack, settings, auxiliary, joins_colours))

        analyses = []
        for source in list(self.sources):  # a copy, since a source may be dropped
            self.warnings[source.stack] = []
            try:
                channels = yield from record_warnings(analyse(source), self.warnings[source.stack])
            except Exception as error:
                yield from self._skip(source, error)
            else:
                analyses.append(channels)
        return analyses

    def _skip_rarer_components(self) -> Task[None]:
        """Drop the complex sources or the real ones, whichever are fewer. In a tie the real ones stay."""
        components = [channels[0].channel.encoding.components for channels in self.analyses]
        commonest = max(sorted(components), key=components.count)
        for source, own_components in zip(list(self.sources), components, strict=True):
            if own_components != commonest:
                error = InputError("Complex and real images cannot share a model; restore them separately.")
                yield from self._skip(source, error)

    def _skip(self, source: TrainingSource, error: Exception) -> Task[None]:
        """Drop a source with a warning if that is allowed, and otherwise raise its error."""
        if not self._skips_failures or len(self.sources) == 1:
            raise error
        self.sources.remove(source)
        yield Notice(f"Not training on {source.stack.name}: {error}", warning=True)

    def _find_source(self, analysed_stack: Stack) -> TrainingSource:
        pairs = zip(self.sources, self.analyses, strict=True)
        return next(source for source, channels in pairs if channels[0].channel.stack is analysed_stack)

    def _find_typical_channels(self) -> list[ChannelAnalysis]:
        """Return the channels of the source whose first channel has the median noise level."""
        by_sigma = sorted(self.analyses, key=lambda channels: channels[0].measured[0].sigma)
        return by_sigma[len(by_sigma) // 2]

    def _select_trainable_channels(self) -> tuple[list[ChannelAnalysis], list[Stack | None]]:
        """Return the channels to train on, and the clean reference of each.

        They are the channels that have noise. Some families of noise, such as Gaussian and speckle, cannot share a
        training batch. If there are such, only the channels that can share one with the commonest family are kept.
        """
        # Merging repeated exposures takes away their axis, so the stack no longer has the shape of its reference.
        merges_repeats = self.settings.merge and self.settings.repeats
        noisy: list[tuple[ChannelAnalysis, Stack | None]] = []
        for source, channels in zip(self.sources, self.analyses, strict=True):
            reference = None if merges_repeats else source.reference
            for analysis in map(self._add_faint_noise_if_blind, channels):
                # A reference shows the channels, and not the eigenimages that stand for them if they are joined.
                noisy += [
                    (image, reference if image is analysis else None)
                    for image in analysis.network_inputs
                    if image.is_noisy
                ]
        if not noisy:
            return [], []

        # The first of equally common families wins, so those for which Stein's unbiased risk estimate holds go first.
        # `model.batch` is the class that holds a family's noise as tensors; families with the same one count together.
        models = sorted((analysis.noise[0] for analysis, _ in noisy), key=lambda model: not model.traits.sure_holds)
        counts = Counter(model.batch for model in models)
        commonest = max(models, key=lambda model: counts[model.batch])
        kept = [
            (analysis, reference) for analysis, reference in noisy if analysis.noise[0].shares_batch_with(commonest)
        ]
        return [analysis for analysis, _ in kept], [reference for _, reference in kept]

    def _add_faint_noise_if_blind(self, analysis: ChannelAnalysis) -> ChannelAnalysis:
        """Give a clean channel a noise model, so that blind training can use it. The pixels are not changed."""
        if analysis.is_noisy or not self.settings.blind:
            return analysis
        _, highest_sigma = self.settings.blind
        faint_sigma = highest_sigma / FAINT_NOISE_DIVISOR
        return replace(analysis, noise=tuple(Gaussian(model.level, faint_sigma) for model in analysis.noise))

    def _make_starting_model(self, typical: Sequence[ChannelAnalysis]) -> Model:
        settings = self.settings
        components = typical[0].channel.encoding.components
        model = load_starting_model(
            settings.network, components, settings.from_scratch, settings.seed, self._has_context
        )
        if self._start is not None:
            if self._start.model.components != components:
                raise InputError("The model to continue was trained on another kind of image (grey, RGB or complex).")
            model = copy.deepcopy(self._start.model)
        # `phase` is None for a complex channel whose phase varies over the image. The model takes out the local phase
        # if at least half of the channels are of that kind.
        channels_with_local_phase = sum(analysis.phase is None for analysis in typical)
        model.follows_phase = channels_with_local_phase >= len(typical) / 2
        return model

    def _estimate_cpu_seconds(self, settings: Settings, analyses: Sequence[ChannelAnalysis]) -> float:
        """Return about how long the processor would take to train on these channels and to restore them."""
        pixels = sum(analysis.channel.pixels for analysis in analyses)
        from_scratch = self._start_name == "random"
        budget = choose_schedule(settings, analyses[0], pixels, from_scratch, on_cpu=True).budget
        return estimate_cpu_seconds(settings.network, self._has_context, pixels * choose_passes(pixels), budget)

    def _list_input_files(self) -> tuple[Path, ...]:
        """Return every file that the run reads, so that saving the model cannot overwrite one."""
        paths = [path for source in self.sources for path in source.inputs]
        paths += self.calibration.inputs
        if self._start is not None:
            paths += self._start.inputs
        return tuple(paths)


def _name_starting_weights(settings: Settings, start: Denoiser | None) -> str:
    """Return the name under which a model file records the weights that training began with."""
    if start:
        return "model"
    if settings.network == "unet" and not settings.from_scratch:
        return "shipped"
    return "random"
