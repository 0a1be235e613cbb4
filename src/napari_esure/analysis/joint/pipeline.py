"""Decide whether a stack's channels are denoised together, and analyse them so if they are.

Unasked, they are joined only if they are many and have far fewer principal components.
Otherwise each is analysed alone, by `analysis/pipeline.py`.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from napari_esure.analysis.auxiliary import AuxiliaryInputs
from napari_esure.analysis.joint.axis import find_joint_axis
from napari_esure.analysis.joint.basis import Basis, invert_scales
from napari_esure.analysis.joint.correlation import measure_correlation
from napari_esure.analysis.joint.eigenimages import Eigenimages, analyse_eigenimage
from napari_esure.analysis.joint.fitting import MAX_LEVERAGE, MIN_PHOTONS, BasisFitter
from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.analysis.joint.sample import JointSample, read_sample
from napari_esure.analysis.pipeline import analyse_channel, analyse_stack, find_stack_motion
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.blas import one_blas_thread
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, list_channels
from napari_esure.data.correction import KeptFault
from napari_esure.data.joined import JoinedChannels
from napari_esure.data.stack import Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Task, map_steps, run_task
from napari_esure.noise.autocorrelation import WHITE
from napari_esure.noise.gaussian import Gaussian
from napari_esure.settings import NoiseSettings

logger = logging.getLogger(__name__)

STAGE = "Comparing the channels"

MAX_RANK_FRACTION = 0.5  # of the channels; with more components they are separate stains, and joining gains little
MAX_STAIN_COUNT = 5  # so many channels are an ordinary image, even if blank ones are saved beside them
MIN_RELATIVE_LEVERAGE = 0.02  # of the mean; a channel with less is blank
# The standard deviation that one channel shows alone, over that which it has in the remainder.
MAX_UNREMARKED_SIGMA_RATIO = 1.25  # fine texture always passes for some noise; with more, the user is told of it
MAX_SIGMA_RATIO = 100  # with more, the remainder holds only rounding errors
MAX_SPIKY_CHANNELS = 64  # that are searched for hot pixels of their own, which takes a tenth of a second for each
MAX_REMARKED_CHANNELS = 3  # whose faults are named
MIN_CELLS = 64  # of 2 × 2 pixels in the sample; with fewer, the spectra would be mostly noise
MIN_TYPICAL_PHOTONS = 10 * MIN_PHOTONS  # in the sample of the channel whose noise stands for that of all


class _UnsuitableError(Exception):
    """The reason why some channels are not joined, as a clause."""


def analyse_for_denoising(
    stack: Stack, settings: NoiseSettings, auxiliary: AuxiliaryInputs, joins_colours: bool | None
) -> Task[list[ChannelAnalysis]]:
    """Analyse a stack's channels together if the settings or the data call for that, and else as `analyse_stack` does.

    There is one `JointAnalysis` if C is joined, and one for each channel if another axis is.
    """
    position = find_joint_axis(stack, settings.joint)
    if position is not None:
        try:
            # BLAS is held to one thread during each step of the generator, but not while the caller has control.
            return (
                yield from map_steps(_analyse_jointly(stack, position, settings, auxiliary), one_blas_thread()(next))
            )
        except _UnsuitableError as reason:
            planes = f"{stack.shape[position]} planes along {stack.axes[position]}"
            if settings.joint != "auto":
                raise InputError(f"The {planes} of {stack.name} cannot be joined, since {reason}.") from reason
            yield Notice(f"{stack.name}: each of the {planes} is denoised by itself, since {reason}.")
    return (yield from analyse_stack(stack, settings, auxiliary, joins_colours))


def _analyse_jointly(
    stack: Stack, position: int, settings: NoiseSettings, auxiliary: AuxiliaryInputs
) -> Task[list[ChannelAnalysis]]:
    if "S" in stack.axes or stack.dtype.kind == "b":
        raise _UnsuitableError("they are in colour, or are masks")
    if auxiliary.pair is not None or auxiliary.repeats:
        raise _UnsuitableError("a second exposure is given")
    wholes = list_channels(stack)
    if stack.axes[position] == "C":
        wholes = wholes[:1]
    groups = [_Group(JoinedChannels(whole, position), settings, auxiliary) for whole in wholes]
    for group in groups:
        yield from group.fit()

    # The first eigenimages show the motion best. Their grid has one plane along the joined axis, which all share.
    first_eigenimages = [list_channels(group.eigenimages.stack)[0] for group in groups]
    motion, _ = yield from find_stack_motion(first_eigenimages, settings, auxiliary)
    if motion is not None:
        motion = replace(motion, shifts=np.broadcast_to(motion.shifts, (*wholes[0].grid, 2)))

    analyses: list[ChannelAnalysis] = []
    for group in groups:
        eigenimage_analyses = []
        for channel in list_channels(group.eigenimages.stack):
            yield Progress(STAGE, channel.number / group.basis.rank)
            eigenimage_analyses.append(
                analyse_eigenimage(channel, group.eigenimages, group.basis, group.typical, settings.context, motion)
            )
        strongest = replace(
            group.analyses[group.strongest],
            channel=group.get_channel(group.strongest),
            context=eigenimage_analyses[0].context,
            motion=motion,
            is_registered=settings.register and motion is not None,
        )
        analyses.append(
            JointAnalysis(
                **vars(strongest),
                joined=group.joined,
                strongest=group.strongest,
                basis=group.basis,
                family_sigmas=group.family_sigmas,
                eigenimages=group.eigenimages,
                eigenimage_analyses=tuple(eigenimage_analyses),
            )
        )
        yield from group.remarks
    return analyses


class _Group:
    """Some joined channels, while their basis is fitted.

    The remainder shows the noise of most channels, so only a few are analysed by themselves. All are, if the user has
    described the noise or if the detector has faults.

    Attributes
    ----------
    analyses : dict
        The channels that were analysed by themselves, by their numbers.
    strongest : int
        The number of the channel with the highest signal-to-noise ratio.
    typical : ChannelAnalysis
        A channel with a median ratio, which shows the kind of noise better.
    remarks : list of Notice
        What the analyses of those two had to say.
    """

    strongest: int
    typical: ChannelAnalysis
    basis: Basis
    family_sigmas: Array
    eigenimages: Eigenimages

    def __init__(self, joined: JoinedChannels, settings: NoiseSettings, auxiliary: AuxiliaryInputs) -> None:
        self.joined = joined
        self.analyses: dict[int, ChannelAnalysis] = {}
        self.remarks: list[Notice] = []
        self._settings = settings
        self._auxiliary = auxiliary
        self._notices: dict[int, list[Notice]] = {}

    def get_channel(self, number: int) -> Channel:
        """Return one channel, with the corrections that are made to it."""
        channel = self.joined.corrected.get(number, self.joined[number])
        return replace(channel, needs_double=self.joined.whole.needs_double)

    def fit(self) -> Task[None]:
        """Find the basis and the eigenimages, or raise `_UnsuitableError`."""
        sample = yield from self._read_sample()
        typical_number = yield from self._choose_channels(sample)
        if not self.typical.noise[0].traits.sure_holds:
            raise _UnsuitableError("their noise is speckle")
        knows_all = self._needs_each_analysed()
        known = list(range(len(self.joined))) if knows_all else []
        yield from self._correct_faults(known or sample.spiky_channels[:MAX_SPIKY_CHANNELS])
        if knows_all:
            sample = yield from self._read_sample()

        fitter = self._fit_basis(sample, known)
        pattern = self.typical.noise[0]
        if not knows_all and (pattern.autocorrelation != WHITE or pattern.alternative_sigma):
            self._settle_correlation(typical_number)
            fitter = self._fit_basis(sample, known)
        self._check_rank()
        if not knows_all:
            # A channel that is almost a principal component by itself shows no noise in the remainder.
            known = np.flatnonzero(self.basis.leverages > MAX_LEVERAGE).tolist()
            yield from self._analyse(known)
            self.basis = fitter.fit({number: self.analyses[number].noise[0] for number in known}, rounds=1)
            self._check_rank()
        self.family_sigmas = fitter.fit_family_sigmas(self.basis, self.typical.noise[0])
        if typical_number not in known:
            self._check_shared_grain(typical_number)
        needs_double = any(analysis.channel.needs_double for analysis in self.analyses.values())
        self.joined = replace(self.joined, whole=replace(self.joined.whole, needs_double=needs_double))
        self.eigenimages = Eigenimages(self.joined, self.basis)
        for number in dict.fromkeys((self.strongest, typical_number)):
            self.remarks += self._notices[number]

    def _correct_faults(self, numbers: Sequence[int]) -> Task[None]:
        """Analyse some channels by themselves, and correct the faults that they show. Remark on the first few."""
        yield from self._analyse(numbers)
        self.joined = replace(self.joined, corrected=self._list_corrected())
        faulty = [number for number in numbers if self.analyses[number].faults and number != self.strongest]
        for number in faulty[:MAX_REMARKED_CHANNELS]:
            analysis = self.analyses[number]
            self.remarks.append(Notice(f"{analysis.title}: {'; '.join(analysis.faults)}."))
        if len(faulty) > MAX_REMARKED_CHANNELS:
            name = self.joined.whole.stack.name
            self.remarks.append(Notice(f"{name}: {len(faulty)} of the {self.joined.name} have such faults."))

    def _fit_basis(self, sample: JointSample, known: Sequence[int]) -> BasisFitter:
        """Fit the basis from the start, given the channels whose noise is `known`, and return what can refine it."""
        fitter = BasisFitter(sample, self.typical.noise[0].autocorrelation, self.typical.noise_map)
        self.basis = fitter.fit({number: self.analyses[number].noise[0] for number in known})
        return fitter

    def _settle_correlation(self, typical_number: int) -> None:
        """Give the strongest and the typical channel the correlation that the remainder shows."""
        autocorrelation = measure_correlation(self.joined, self.basis, typical_number)
        for number in {self.strongest, typical_number}:
            analysis = self.analyses[number]
            models = tuple(replace(model, autocorrelation=autocorrelation) for model in analysis.noise)
            self.analyses[number] = replace(analysis, noise=models)
        self.typical = self.analyses[typical_number]

    def _read_sample(self) -> Task[JointSample]:
        sample = yield from read_sample(self.joined)
        if sample is None or sample.sums.shape[1] < MIN_CELLS:
            raise _UnsuitableError("they have too few pixels")
        return sample

    def _choose_channels(self, sample: JointSample) -> Task[int]:
        """Analyse the strongest channel and a typical one, and return the number of the latter."""
        noise = sample.differences.std(axis=1)
        ratios = sample.sums.std(axis=1) * invert_scales(noise)
        photons = sample.pixels * (noise * invert_scales(sample.steps)) ** 2  # if the values are sparse counts
        has_photons = photons > min(MIN_TYPICAL_PHOTONS, photons.max() / 2)
        ranked = [int(number) for number in np.argsort(-ratios) if has_photons[number]]
        found = []
        for candidates in (ranked, ranked[len(ranked) // 2 :] + ranked):
            for number in candidates:  # a channel may be a mask, which has no noise
                yield from self._analyse([number])
                if self.analyses[number].is_noisy:
                    found.append(number)
                    break
            else:
                raise _UnsuitableError("they show too little noise")
        self.strongest, typical_number = found
        self.typical = self.analyses[typical_number]
        return typical_number

    def _analyse(self, numbers: Iterable[int]) -> Task[None]:
        """Analyse some channels by themselves, unless that has been done."""
        new = [number for number in numbers if number not in self.analyses]
        for done, number in enumerate(new):
            yield Progress(STAGE, done / len(new))
            events: list[object] = []
            task = analyse_channel(self.joined[number], self._settings, self._auxiliary)
            analysis = run_task(task, events.append)
            notices = [event for event in events if isinstance(event, Notice)]
            if analysis.mismatch and any(model.alternative_sigma for model in analysis.noise):
                # The channel alone leaves open whether its grain is noise. The remainder settles that.
                notices = [notice for notice in notices if analysis.mismatch not in notice.text]
                analysis = replace(analysis, mismatch=None)
            self.analyses[number] = analysis
            self._notices[number] = notices

    def _needs_each_analysed(self) -> bool:
        """Return whether the user has described the noise, or a channel has shown a fault that is to be removed."""
        calibration = self._auxiliary.calibration
        is_described = self._settings.has_parameters or calibration.noise is not None or calibration.dark is not None
        corrections = (each for channel in self._list_corrected().values() for each in channel.corrections)
        return is_described or any(correction.describe() for correction in corrections)

    def _list_corrected(self) -> dict[int, Channel]:
        """Return the analysed channels that have corrections, with only those that change the result."""
        corrected = {}
        for number, analysis in self.analyses.items():
            corrections = tuple(
                each
                for each in analysis.channel.corrections
                if not (
                    isinstance(each, KeptFault) or each.is_undone or (each.replaces_pixels and analysis.keeps_outliers)
                )
            )
            if corrections:
                corrected[number] = replace(analysis.channel, corrections=corrections)
        return corrected

    def _check_shared_grain(self, number: int) -> None:
        """Remark on fine grain that all channels have in common. It may be specimen or noise, so it is kept."""
        sigma_alone = self.typical.measured[0].sigma
        independent_sigma = self.basis.sigmas[number]
        if sigma_alone > MAX_SIGMA_RATIO * independent_sigma:
            raise _UnsuitableError("they are copies of each other")
        if sigma_alone <= MAX_UNREMARKED_SIGMA_RATIO * independent_sigma:
            return
        message = (
            f"{self.joined.whole.stack.name}: the {self.joined.name} share a fine grain, which is kept as "
            "specimen. If it is noise, as in channels that were unmixed or smoothed, the estimated error "
            "leaves it out, and --joint none removes it."
        )
        self.remarks.append(Notice(message, warning=True))

        # The strongest channel's own model counts the grain as noise, so the result would be checked against too much.
        analysis = self.analyses[self.strongest]
        model = analysis.noise[0]
        if model.traits.keeps_brightness:
            model = Gaussian(model.level, model.sigma, autocorrelation=model.autocorrelation)
        model = replace(model, sigma=float(self.family_sigmas[self.strongest]))
        self.analyses[self.strongest] = replace(analysis, noise=(model,) * len(analysis.noise))

    def _check_rank(self) -> None:
        leverages = self.basis.leverages
        signal_count = np.count_nonzero(leverages > MIN_RELATIVE_LEVERAGE * leverages.mean())
        logger.debug("%d channels with a signal have %d principal components.", signal_count, self.basis.rank)
        has_few_stains = signal_count <= MAX_STAIN_COUNT
        if self._settings.joint == "auto" and (has_few_stains or self.basis.rank > MAX_RANK_FRACTION * signal_count):
            raise _UnsuitableError("they have too little in common")
