"""One risk for SURE, eSURE and Noise2Noise, and its form for linear measurements."""

from torch import Tensor

from napari_esure.losses.divergence import Response


def risk(response: Response, target: Tensor, variance: Tensor | float, covariance: Tensor | float) -> Tensor:
    """``(t - h(y))² - var(t) + 2 c div h(y)``, whose mean is that of ``(x - h(y))²``.

    The input y and the target t both have mean x, and c is the covariance of their noises
    (Zhussip, Soltanayev and Chun, NeurIPS 2019, theorem 3):

    - SURE: t is y, and c its variance.
    - Noise2Noise: t is independent of y, and c is 0.
    - eSURE: y is t plus further noise, and c is the variance of t.

    It is exact for Gaussian noise. For skewed noise, c is the Stein weight of each pixel.
    """
    return (target - response.outputs).square().mean(0) - variance + 2 * covariance * response.divergence
