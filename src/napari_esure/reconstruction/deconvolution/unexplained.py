"""Keep the detail that a solution could not hold.

Beside a bright object, a point spread function with too much haze predicts more light than was recorded. The solution
there sinks to its lower bound, and whatever lies there would go with it. That detail is then in the residual, and is
put back as it was recorded, much as radio astronomers add the residual map to the result of CLEAN.
"""

import math

from torch import Tensor
from torch.nn import functional

from napari_esure.inference.filters import local_mean
from napari_esure.reconstruction.problem import Problem

HAZE_BLUR = 5  # pixels, of a Gaussian; what is smoother than this in the residual counts as the excess of haze
MIN_DETAIL = 0.7  # standard deviations of the raw noise, which is over twice what denoising leaves of it


def keep_unexplained_detail(result: Tensor, blurred_again: Tensor, problem: Problem) -> Tensor:
    """Return a result that is nowhere darker than the detail which its solution, blurred again, fails to explain."""
    if problem.lower_bound == -math.inf:
        return result
    residual = (problem.target - blurred_again) * problem.valid
    height, width = residual.shape[-2:]
    even_planes = functional.pad(residual.reshape(-1, 1, height, width), (0, width % 2, 0, height % 2), "replicate")
    haze = local_mean(even_planes, HAZE_BLUR)[..., :height, :width]
    detail = (residual - haze.reshape(residual.shape)).clamp_(min=0)
    # This is the non-negative garrotte, which takes next to nothing from what lies well above its threshold.
    squared_z_scores = detail.square() * problem.weights()
    detail *= (1 - MIN_DETAIL**2 / squared_z_scores).clamp_(min=0)
    return result.maximum(detail.add_(problem.lower_bound))
