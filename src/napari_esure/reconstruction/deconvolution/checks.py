"""Find signs that data do not follow the model of deconvolution: a PSF that does not fit, and saturated pixels."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.noise.model import NoiseModel
from napari_esure.reconstruction.deconvolution.convolution import Convolution, is_open
from napari_esure.reconstruction.deconvolution.resampling import resample
from napari_esure.reconstruction.planning import measure_lowest_risk
from napari_esure.reconstruction.problem import ProbedProblem, Problem

logger = logging.getLogger(__name__)

# Limits on the RMS, in units of the noise's standard deviation σ, by which the result misses the data when it is
# blurred again. They are judgements.
MAX_DENOISED_RESIDUAL = 1.2  # against the denoised data; a right PSF leaves 0.1 to 0.7, and a wrong one 1.7 or more
MAX_RAW_RESIDUAL = 1.4  # against the raw data; noise alone leaves 1, and with a right PSF it is up to 1.2

# A PSF is refused only if it misses half of the pixels by this many σ, and not merely those around one bright point.
MIN_REFUSED_MEDIAN_RESIDUAL = 0.5

# A PSF that is too wide can still fit closely, by an image that rings. A narrower one then has the lower risk.
NARROWER_SCALE = 0.85  # of the PSF's size
MIN_RISK_GAIN = 0.02  # the fraction by which it must be lower; with a right PSF it is under 0.005
MAX_SUSPECT_SMOOTHING = 0.6  # pixels; a solver that smooths more has found no detail too fine for the PSF

# Saturation needs at least this many pixels at the highest value. With fewer, the tie may be chance.
MIN_SATURATED_PIXELS = 4


def check_fit(problems: Sequence[Problem], images: Sequence[Tensor], title: str, *, has_own_plan: bool) -> Task[bool]:
    """Return whether the solutions of some problems, blurred again, are like their data, and warn if they are not.

    If they miss most of the denoised data and are also less sharp than those, raise an InputError. `title` names the
    channel in the messages. Unless it `has_own_plan`, the iterations may be to blame, and nothing is refused.
    """
    solved = list(zip(problems, images, strict=True))
    pixels = max(sum(float(problem.valid.sum()) for problem in problems), 1)
    denoised_residual = math.sqrt(sum(problem.chi_squared_to_target(x) for problem, x in solved) / pixels)
    raw_residual = math.sqrt(sum(problem.chi_squared_to_measurements(x) for problem, x in solved) / pixels)
    logger.debug(
        "%s: blurred again, it misses the denoised data by %.2f σ, and the raw by %.2f σ.",
        title,
        denoised_residual,
        raw_residual,
    )
    if denoised_residual < MAX_DENOISED_RESIDUAL:
        # Only the raw data can show detail that the denoiser itself took away.
        if raw_residual > MAX_RAW_RESIDUAL:
            text = f"the result, blurred again, misses the raw data by {raw_residual:.1f} σ, where noise explains 1 σ"
            yield Notice(f"{title}: {text}. Detail may be lost, so compare it with the input.", warning=True)
        return raw_residual <= MAX_RAW_RESIDUAL

    if not has_own_plan:
        text = f"the result, blurred again, misses the data by {denoised_residual:.1f} σ"
        advice = "The batch's iterations, or the PSF, do not suit this image. Deconvolve it alone to see which"
        yield Notice(f"{title}: {text}. {advice}.", warning=True)
        return False
    text = (
        f"{title}: the PSF does not fit, since the result, blurred again, misses the data by {denoised_residual:.1f} σ."
    )
    result_sharpness = sum(_measure_sharpness(problem.to_result(x)) for problem, x in solved)
    data_sharpness = sum(_measure_sharpness(problem.target) for problem in problems)
    median_residual = max(_measure_median_residual(problem, x) for problem, x in solved)
    if result_sharpness < data_sharpness and median_residual > MIN_REFUSED_MEDIAN_RESIDUAL:
        raise InputError(
            f"{text} It would be softer than the input. "
            "Check --microscope, the other optics and the voxel size. A raw bead, with its background, needs --bead."
        )
    yield Notice(f"{text} Expect halos or rings, and check --microscope and the other optics.", warning=True)
    return False


def check_width(samples: Sequence[ProbedProblem], psf: Array, smoothing: float, title: str) -> Task[None]:
    """Warn if a narrower PSF explains some samples better, with the `smoothing` that the solver has chosen."""
    shape = samples[0].problem.y.shape[1:]
    # An open stack is stopped before it has converged, which would favour any narrower PSF.
    if smoothing > MAX_SUSPECT_SMOOTHING or is_open(psf, shape[0]):
        return
    middle = np.array(psf.shape) // 2
    narrower = resample(psf, middle, middle, np.full(psf.ndim, 1 / NARROWER_SCALE))
    narrower_samples = [
        sample.with_operator(Convolution(narrower, sample.problem.y.shape[1:], sample.probe.device, smoothing))
        for sample in samples
    ]
    narrower_risk = yield from measure_lowest_risk(narrower_samples)
    risk = yield from measure_lowest_risk([sample.with_smoothing(smoothing) for sample in samples])
    logger.debug("%s: the risk is %.1f, and with a narrower PSF %.1f.", title, risk, narrower_risk)
    if narrower_risk < risk - MIN_RISK_GAIN * abs(risk):
        text = f"the PSF seems too wide, since one that is {1 - NARROWER_SCALE:.0%} narrower fits the data better"
        advice = "Expect rings and false detail, and check the optics, the voxel size and the size of any bead"
        yield Notice(f"{title}: {text}. {advice}.", warning=True)


def _measure_median_residual(problem: Problem, x: Tensor) -> float:
    """Return the median by which a solution, blurred again, misses the denoised data, in units of σ."""
    residuals = (problem.operator.forward(x) - problem.target).abs() * problem.weights().sqrt()
    return float(residuals[problem.valid > 0].median())


def _measure_sharpness(image: Tensor) -> float:
    """Return the sum of the squared gradients within the planes."""
    return sum(float(image.diff(dim=axis).square().sum()) for axis in (-2, -1))


def find_saturated(values: Array, noise: NoiseModel) -> Array:
    """Return a mask of the saturated pixels among raw `values`, in which invalid pixels are NaN.

    Clipping piles pixels up at one value, which noise would otherwise scatter. So the pixels with the highest value are
    saturated if they outnumber the pixels just below that value. "Just below" means within 1 σ, or at the next lower
    value if that is further away.
    """
    highest = np.nanmax(values, initial=-np.inf)
    is_highest = values == highest
    highest_count = is_highest.sum()
    if highest_count < MIN_SATURATED_PIXELS:
        return np.zeros_like(is_highest)
    second_highest = np.max(values, initial=-np.inf, where=values < highest)
    distance = max(float(noise.std(highest)), highest - second_highest)
    just_below_count = (values >= highest - distance).sum() - highest_count
    return is_highest if highest_count > just_below_count else np.zeros_like(is_highest)
