"""The one formula by which a denoiser's squared error is estimated without a clean image.

Stein's unbiased risk estimate (SURE), extended SURE (eSURE) and Noise2Noise are its special cases.
"""

from torch import Tensor

from napari_esure.losses.divergence import Response


def risk(response: Response, target: Tensor, variance: Tensor | float, covariance: Tensor | float) -> Tensor:
    """Return ``(t - h(y))² - var(t) + 2 c div h(y)`` for each pixel, whose mean is that of ``(x - h(y))²``.

    The input y of the denoiser h and the target t both have the clean image x as their mean, and c is the covariance
    of their noises [1]_. The divergence div h(y) is the derivative of each output pixel by the same input pixel.

    - SURE: t is y, and c its variance.
    - Noise2Noise: t is independent of y, and c is 0.
    - eSURE: y is t plus further noise, and c is the variance of t.

    The formula is exact for Gaussian noise. For skewed noise, c is instead the weight τ for which
    ``E[(y - x) h(y)] = E[τ h'(y)]``, which `BatchNoise.stein_weight` gives for each pixel.

    Parameters
    ----------
    response : Response
        h(y) and div h(y). If it has outputs for several versions of y, their squared differences from t are averaged.
    target : tensor of (patch, ...)
        t, the image that the output is compared with.
    variance : tensor or float
        var(t). It shifts the risk, but not its minimum.
    covariance : tensor or float
        c, the covariance between the noises of the target and the input.

    References
    ----------
    .. [1] Zhussip, Soltanayev and Chun, NeurIPS 2019, theorem 3.
    """
    return (target - response.outputs).square().mean(0) - variance + 2 * covariance * response.divergence
