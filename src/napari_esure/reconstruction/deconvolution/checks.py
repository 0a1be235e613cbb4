"""Signs that the data are not what the PSF says."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Notice, Task
from napari_esure.noise.model import NoiseModel
from napari_esure.reconstruction.problem import Problem

logger = logging.getLogger(__name__)

# Judgements. Right PSFs missed by 0.1 to 0.7 σ, and wrong ones by 1.7 or more. With fewer pixels, a tie may be chance.
MAX_MISFIT, MIN_SATURATED = 1.2, 4
# In σ. Noise alone leaves 1, and a right PSF that misses the denoised data by 0.7 σ leaves 1.2.
MAX_RESIDUAL = 1.4


def check_fit(problems: Sequence[Problem], images: Sequence[Tensor], title: str) -> Task[None]:
    """Warn of a result that, blurred again, is unlike the data. One that is also softer than they are is refused."""
    pairs = [*zip(problems, images, strict=True)]
    pixels = max(sum(float(each.known.sum()) for each in problems), 1)
    misfit = math.sqrt(sum(each.misfit(x) for each, x in pairs) / pixels)
    residual = math.sqrt(sum(each.chi_squared(x) for each, x in pairs) / pixels)
    logger.debug(
        "%s: blurred again, it misses the denoised data by %.2f σ, and the raw by %.2f σ.", title, misfit, residual
    )
    if misfit < MAX_MISFIT:
        # The denoised data are no witness for what the denoiser itself took away.
        if residual > MAX_RESIDUAL:
            text = f"the result, blurred again, misses the raw data by {residual:.1f} σ, where noise explains 1 σ"
            yield Notice(f"{title}: {text}. Detail may be lost, so compare it with the input.", True)
        return
    text = f"{title}: the PSF does not fit, since the result, blurred again, misses the data by {misfit:.1f} σ."
    if sum(_sharpness(each.image(x)) for each, x in pairs) < sum(_sharpness(each.target) for each in problems):
        advice = (
            "Check --microscope, the other optics and the voxel size. A raw bead, with its background, needs --bead."
        )
        raise InputError(f"{text} It would be softer than the input. {advice}")
    yield Notice(f"{text} Expect halos or rings, and check --microscope and the other optics.", True)


def _sharpness(image: Tensor) -> float:
    return sum(float(image.diff(dim=axis).square().sum()) for axis in (-2, -1))


def saturated(values: Array, noise: NoiseModel) -> Array:
    """Those at the top, if they outnumber those within the noise below it. Blanks are NaN."""
    top = np.nanmax(values, initial=-np.inf)
    at_top = values == top
    if at_top.sum() < MIN_SATURATED:
        return np.zeros_like(at_top)
    reach = max(float(noise.std(top)), top - np.max(values, initial=-np.inf, where=values < top))
    return at_top & (2 * at_top.sum() > (values >= top - reach).sum())
