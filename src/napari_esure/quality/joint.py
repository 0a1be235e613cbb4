"""Assess channels that were denoised together, and give one assessment for all. `analysis/joint/` explains the words.

Nearly all of the error lies in the eigenimages, so it is estimated there. The recovery curves are measured in the
strongest channel. The residual is checked in both.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.data.sampling import shuffle_parts
from napari_esure.data.stack import Stack
from napari_esure.events import Notice, Task, hold_back_notices
from napari_esure.inference.joint.predictor import JointPredictor
from napari_esure.inference.joint.recombination import ExaminedBox, correct_bias, examine_remainder
from napari_esure.inference.joint.remainder import measure_passed_noise
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import Model
from napari_esure.networks.optimism import Optimism
from napari_esure.quality.assessment import Assessment, assess
from napari_esure.quality.error import ChannelRisk

# The windows in which the error outside the eigenimages is measured. Each reads all the channels, so they are few.
WINDOW_SIDE = 96  # pixels
WINDOW_COUNT = 4  # at the usual effort


def assess_jointly(
    model: Model, analysis: JointAnalysis, passes: int, optimism: Optimism, result: Stack | None, effort: float
) -> Task[Assessment]:
    """Return the assessment of joined channels. `assess` has the parameters."""
    predictor = JointPredictor(model, analysis)
    (assessment,) = yield from assess([predictor], result=result, effort=effort, with_error=False, with_recovery=False)
    if not effort:
        return assessment
    # The targets are compared with the predictor's own output, since that differs a little from the result.
    (with_recovery,) = yield from assess([predictor], effort=effort, with_error=False)
    predictors = [Predictor(model, each, passes) for each in analysis.eigenimage_analyses]
    notices: list[Notice] = []  # one on a single eigenimage says little of the channels
    parts = yield from hold_back_notices(assess(predictors, optimism, effort=effort, with_recovery=False), notices)

    # The first eigenimage is so clear that little is taken from it, and that little always resembles it. So only the
    # variance of an eigenimage's residual counts.
    check = assessment.residual
    failed = [part.residual for part in parts if part.residual is not None and part.residual.exceeds_noise]
    if check is not None and failed:
        check = replace(failed[0], brightness_change=check.brightness_change, removals=check.removals)
    risks = [part.risk for part in parts if part.risk is not None]
    if len(risks) < len(parts):
        yield from notices[:1]  # which says why there is no estimate
        return Assessment(analysis, None, check, with_recovery.recovery)
    risk = _combine_risks(analysis, risks, _examine_windows(predictor, effort))
    return Assessment(analysis, risk, check, with_recovery.recovery)


def _examine_windows(predictor: JointPredictor, effort: float) -> list[ExaminedBox]:
    analysis = predictor.analysis
    windows = []
    for (index,), box in islice(shuffle_parts(analysis.channel, WINDOW_SIDE), math.ceil(effort * WINDOW_COUNT)):
        noisy = analysis.eigenimages.stack.read((slice(None), *index, *box))
        (restored,) = predictor.restore_eigenimages([index], box)
        windows.append(examine_remainder(analysis, index, box, noisy, restored))
    return windows


def _combine_risks(
    analysis: JointAnalysis, risks: Sequence[ChannelRisk], windows: Sequence[ExaminedBox]
) -> ChannelRisk:
    """Return the mean risk of the channels, in the data's units, from that of each eigenimage and from some windows."""
    basis = analysis.basis
    weights = basis.scales**2 @ basis.powers / len(basis.scales)
    total = ChannelRisk._make(weights @ np.array(risks))
    variance = float(np.mean(basis.sigmas**2))
    # The spectra and the means were fitted to noisy pixels, and each takes up the noise of one of them.
    added = variance * (basis.rank + 1) / basis.sampled_pixels
    remainder_variance = float(np.mean(basis.sigmas**2 * (1 - basis.leverages)))
    added += remainder_variance * float(np.mean([measure_passed_noise(window.gates) for window in windows]))
    added += _measure_bias_correction(analysis, windows, math.sqrt(total.propagated + added))
    return total._replace(
        sure=total.sure + added,
        propagated=total.propagated + added,
        variance=variance,
        sampling_error=float(np.linalg.norm(weights * [risk.sampling_error for risk in risks])),
    )


def _measure_bias_correction(analysis: JointAnalysis, windows: Sequence[ExaminedBox], error: float) -> float:
    """Return how much removing a bias of the noise, such as the Rician floor, adds to the square of `error`."""
    valid = np.concatenate([window.restored[:, window.is_valid] for window in windows], axis=1)
    if analysis.noise[0].traits.keeps_brightness or not valid.size:
        return 0.0
    total = 0.0
    for numbers in analysis.joined.chunks:
        restored = analysis.basis.to_channels(valid[:, None], numbers)
        corrected = correct_bias(analysis, restored, numbers)
        for moved in (restored - error, restored + error):
            total += np.square(correct_bias(analysis, moved, numbers) - corrected).mean(axis=(1, 2)).sum() / 2
    return max(total / len(analysis.joined) - error**2, 0.0)
