"""Assess channels that were denoised together, and give one assessment for all. `analysis/joint/` explains the words.

Nearly all of the error lies in the eigenimages, so it is estimated there. The recovery curves are measured in the
strongest channel. The residual is checked in both.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.data.stack import Stack
from napari_esure.events import Task
from napari_esure.inference.joint.predictor import JointPredictor
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import Model
from napari_esure.networks.optimism import Optimism
from napari_esure.quality.assessment import Assessment, assess
from napari_esure.quality.error import ChannelRisk

# Each trial of spots reads all the channels. With more than this many, fewer spots are tried in proportion.
FULL_EFFORT_CHANNELS = 32


def assess_jointly(
    model: Model, analysis: JointAnalysis, passes: int, optimism: Optimism, result: Stack | None, effort: float
) -> Task[Assessment]:
    """Return the assessment of joined channels. `assess` has the parameters."""
    channel_effort = effort * min(FULL_EFFORT_CHANNELS / len(analysis.joined), 1)
    predictor = JointPredictor(model, analysis)
    (assessment,) = yield from assess([predictor], result=result, effort=channel_effort, with_error=False)
    if not effort:
        return assessment

    predictors = [Predictor(model, each, passes) for each in analysis.eigenimage_analyses]
    parts = yield from assess(predictors, optimism, effort=effort, with_recovery=False)
    check = assessment.residual
    # The first eigenimage is so clear that little is taken from it, and that little always resembles it. So only the
    # variance of an eigenimage's residual counts.
    failed = [part.residual for part in parts if part.residual is not None and part.residual.exceeds_noise]
    if check is not None and failed:
        check = replace(failed[0], brightness_change=check.brightness_change, removals=check.removals)
    risks = [part.risk for part in parts if part.risk is not None]
    risk = _combine_risks(analysis, risks) if len(risks) == len(parts) else None
    return replace(assessment, risk=risk, residual=check)


def _combine_risks(analysis: JointAnalysis, risks: Sequence[ChannelRisk]) -> ChannelRisk:
    """Return the mean risk of the channels, in the data's units, from that of each eigenimage."""
    basis = analysis.basis
    weights = basis.scales**2 @ basis.powers / len(basis.scales)
    total = ChannelRisk._make(weights @ np.array(risks))
    variance = float(np.mean(basis.sigmas**2))
    # The spectra and the means were fitted to noisy pixels, and each takes up the noise of one of them.
    from_basis = variance * (basis.rank + 1) / basis.sampled_pixels
    return total._replace(
        sure=total.sure + from_basis,
        propagated=total.propagated + from_basis,
        variance=variance,
        sampling_error=float(np.linalg.norm(weights * [risk.sampling_error for risk in risks])),
    )
