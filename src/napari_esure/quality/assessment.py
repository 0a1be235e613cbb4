"""Assess a denoised result without a clean image, on a sample of windows from each channel.

Three things are measured: the error, by Stein's unbiased risk estimate or SURE (`error.py`), whether what was removed
looks like noise (`residuals.py`), and how much of a faint spot is kept (`recovery/`). `verdict.py` puts an assessment
into words.

A window is a rectangle, or box, of one or more planes. The strength of a result is the weight of the network's output
in it; the rest is the input. A channel that `is_noisy` is one in which the analysis found any noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Notice, Progress, Task
from napari_esure.inference.pipeline import gather_batches
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.optimism import NO_OPTIMISM, Optimism
from napari_esure.quality.error import MIN_ESTIMATE_PIXELS, ChannelRisk, ErrorEstimate, RiskAccumulator, combine_risks
from napari_esure.quality.recovery.measure import RecoveryCurves, RestoredWindow, measure_recovery
from napari_esure.quality.residuals import ResidualAccumulator, ResidualCheck
from napari_esure.quality.sure import ReadWindow, measure_terms
from napari_esure.quality.windows import sample_windows

# The sample of windows.
ASSESSED_PIXELS = 600_000  # of all channels together; more would hardly narrow the interval
MIN_CHANNEL_PIXELS = 128**2  # in the sample of any channel; this is room for some 80 spots
BATCH_SAMPLE_FRACTION = 1 / 8  # of the pixels of each file in a batch; a sampled pixel is restored three more times

# SURE needs probes: small random changes of the input, to which the network's response is measured. Their errors
# average out over the pixels, so a small image needs several.
PROBED_PIXELS = 200_000  # the target for pixels times probes; a larger one is slower, and gives a steadier estimate
MAX_PROBES = 8  # each costs a pass of the network

MAX_RELATIVE_ERROR = 1.2  # of the result's mean squared error to the input's, before a warning; it allows for chance


@dataclass(frozen=True)
class Assessment:
    """What was measured on the result of one channel, at full strength.

    Attributes
    ----------
    analysis : ChannelAnalysis
        The channel and its noise.
    risk : ChannelRisk or None
        The mean terms of SURE, from which the error is estimated. None if it cannot be estimated.
    residual : ResidualCheck or None
        The check of what was removed, unless the channel is too small or has no noise.
    recovery : dict
        How much of a faint spot and, in a movie, of a transient is kept, as far as that could be measured.
    """

    analysis: ChannelAnalysis
    risk: ChannelRisk | None = None
    residual: ResidualCheck | None = None
    recovery: RecoveryCurves = field(default_factory=dict)


def combine_errors(assessments: Sequence[Assessment], strength: float = 1.0) -> ErrorEstimate | None:
    """Return the error of all channels that have noise together, or None if any of them has no estimate."""
    noisy = [assessment for assessment in assessments if assessment.analysis.is_noisy]
    risks = [assessment.risk for assessment in noisy if assessment.risk is not None]
    if len(risks) < len(noisy):
        return None
    return combine_risks([assessment.analysis for assessment in noisy], risks, strength)


def choose_batch_effort(pixels: int) -> float:
    """Return the `effort` with which to assess a file of so many pixels, if it is one of a batch."""
    return min(BATCH_SAMPLE_FRACTION * max(pixels, 1) / ASSESSED_PIXELS, 1.0)


def assess(
    predictors: Sequence[Predictor],
    optimism: Optimism = NO_OPTIMISM,
    result: Stack | None = None,
    effort: float = 1.0,
    *,
    with_error: bool = True,
    with_recovery: bool = True,
) -> Task[list[Assessment]]:
    """Check each channel's residual, estimate its error, and measure its recovery curves.

    Parameters
    ----------
    predictors : sequence of Predictor
        The model, set up for each channel.
    optimism : Optimism
        How much too low SURE reads, if these are the data that the model was trained on.
    result : Stack, optional
        The result, if it exists already. It is then read, and not computed again.
    effort : float
        The fraction of the usual sample that is measured. It is under 1 for the files of a batch.
        0 is a special case: only the residual is checked, on a sample of the usual size.
    with_error, with_recovery : bool
        Whether the error is estimated, and whether the recovery curves are measured.

    Returns
    -------
    list of Assessment
        One for each predictor.
    """
    pixel_counts = [each.analysis.channel.pixels for each in predictors if each.analysis.is_noisy]
    probes = _choose_probe_count(sum(pixel_counts), effort)
    pixel_budget = max((effort or 1) * ASSESSED_PIXELS / max(len(pixel_counts), 1), MIN_CHANNEL_PIXELS)
    assessments = []
    for number, predictor in enumerate(predictors):
        if not predictor.analysis.is_noisy:
            assessments.append(Assessment(predictor.analysis))
            continue
        assessor = _ChannelAssessor(predictor, result, probes if with_error else 0, with_recovery and probes > 0)
        for windows in assessor.read_batches(pixel_budget):
            done = min(assessor.pixel_count / pixel_budget, 1)
            yield Progress("Estimating the error", (number + done) / len(predictors))
            assessor.add_windows(windows)
        predictor.clear_cache()
        assessment = yield from assessor.conclude(optimism, effort)
        assessments.append(assessment)
    return assessments


class _ChannelAssessor:
    """The measurements of one channel so far. If `probes` is 0, no error is estimated."""

    def __init__(self, predictor: Predictor, result: Stack | None, probes: int, with_recovery: bool) -> None:
        self.pixel_count = 0
        self._predictor = predictor
        self._analysis = predictor.analysis
        self._result = result
        self._probes = probes
        self._with_recovery = with_recovery
        self._windows: list[RestoredWindow] = []
        self._residuals = ResidualAccumulator(self._analysis)
        self._risks = RiskAccumulator(self._analysis) if self._analysis.can_estimate_error and probes else None

    def read_batches(self, pixel_budget: float) -> Iterator[list[ReadWindow]]:
        """Read a sample of about `pixel_budget` valid pixels, in batches that can go through the network together."""
        windows = self._read_windows(pixel_budget)
        return gather_batches(windows, lambda window: self._predictor.make_part(window.indices, window.box))

    def add_windows(self, windows: Sequence[ReadWindow]) -> None:
        """Measure one batch of windows."""
        if self._risks is None:
            for window in windows:
                restored = self._restore(window.indices, window.box) if window.result is None else window.result
                self._add_expected(window, self._analysis.noise[0].expected_value(restored))
        else:
            all_terms = measure_terms(self._predictor, windows, self._probes)
            for window, terms in zip(windows, all_terms, strict=True):
                self._risks.add(terms, window.weight)
                self._add_expected(window, self._analysis.from_standard(terms.network.restored))

    def conclude(self, optimism: Optimism, effort: float) -> Task[Assessment]:
        """Return the assessment of the windows so far, and warn of a result that did harm."""
        check = self._residuals.check()
        if self._analysis.can_estimate_error and self._is_worse_than_input(check):
            text = "the result may be further from the truth than the input is. Train longer."
            yield Notice(f"{self._analysis.title}: {text}", warning=True)
        risk = None
        if self._risks is not None:
            risk = yield from self._risks.to_risk(optimism)
        if risk is not None and check is not None:
            risk = risk._replace(forced=sum(removal.rms**2 for removal in check.forced_removals))
        recovery = measure_recovery(self._predictor, self._result, self._windows, effort)
        return Assessment(self._analysis, risk, check, recovery)

    def _read_windows(self, pixel_budget: float) -> Iterator[ReadWindow]:
        channel = self._analysis.channel
        pixels_read = 0
        for indices, box, weight in sample_windows(self._predictor, pixel_budget):
            planes = channel.inspect_planes(indices, box)
            if planes.invalid.all():
                continue
            restored = None
            if self._result is not None:
                restored = channel.in_stack(self._result).inspect_planes(indices, box).values
            window = ReadWindow(indices, box, planes, restored, weight)
            yield window
            pixels_read += _count_measured_pixels(window)
            if pixels_read >= pixel_budget:
                return

    def _add_expected(self, window: ReadWindow, expected: Array) -> None:
        """Take note of the mean that a window's noisy data would have if the result were true."""
        self._residuals.add(window.indices, window.box, window.planes, expected)
        if self._with_recovery:
            masked = np.where(window.planes.invalid[:, None], np.nan, expected)
            self._windows.append(RestoredWindow(window.indices, window.box, masked))
        self.pixel_count += _count_measured_pixels(window)

    def _is_worse_than_input(self, check: ResidualCheck | None) -> bool:
        """Return whether the result seems to have a larger error than the input has.

        SURE decides, if it was measured. Otherwise there are two signs: the residual's variance exceeds the noise's
        by more than the input's own error, or the result is rougher than the input.
        """
        if self._risks is not None:
            return self._risks.relative_sure > MAX_RELATIVE_ERROR
        return check is not None and max(check.variance_ratio - 1, check.roughness) > MAX_RELATIVE_ERROR

    def _restore(self, indices: Sequence[Index], box: Box) -> Array:
        """Restore a window, in the data's units.

        No margin of surrounding pixels is read for the network, since that would cost as much as the window itself.
        """
        return np.asarray(self._analysis.from_standard(self._predictor.run(indices, box).cpu().numpy()))


def _count_measured_pixels(window: ReadWindow) -> int:
    """Return how many of a window's pixels hold a measurement, and were not replaced as outliers."""
    return int(np.sum(~(window.planes.invalid | window.planes.replaced)))


def _choose_probe_count(pixel_count: int, effort: float) -> int:
    """Return how many probes to average, or 0 if there are too few pixels for an estimate or `effort` is 0."""
    if pixel_count < MIN_ESTIMATE_PIXELS:
        return 0
    return min(math.ceil(effort * PROBED_PIXELS / max(pixel_count, 1)), MAX_PROBES)
