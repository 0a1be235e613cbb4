import numpy as np
import pytest
from scenes import coloured

from napari_esure.noise.estimation.lags import measure_autocorrelation
from napari_esure.noise.gaussian import Gaussian
from napari_esure.quality.mismatch import ModelMismatch

SHAPE = 256, 256
SMOOTH = coloured(SHAPE, 0.8)
WHITE = np.random.default_rng(5).normal(size=SHAPE)


def frequency_misfit(model, residual):
    misfit = ModelMismatch(model)
    ones = np.ones((1, *SHAPE))
    misfit.add(ones > 0, 0 * ones, residual[None], 0 * ones, ones)
    return misfit.measure()["frequency"]


def test_white_noise_that_is_too_strong_is_a_misfit():
    assert frequency_misfit(Gaussian(0, 1), 1.3 * WHITE) == pytest.approx(0.69, abs=0.03)


def test_a_small_excess_where_the_spectrum_is_weak_is_a_small_misfit():
    model = Gaussian(0, 1, autocorrelation=measure_autocorrelation([SMOOTH]))
    assert frequency_misfit(model, SMOOTH + 0.4 * WHITE) < 0.2
    assert frequency_misfit(model, SMOOTH + WHITE) > 0.8
