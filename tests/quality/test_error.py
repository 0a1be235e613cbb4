import imagecodecs
import numpy as np
import pytest
import torch
from scenes import blobs, camera, rmse, white
from skimage import data

import napari_esure as ne
from napari_esure.events import run_task
from napari_esure.io.writing import load_into_memory
from napari_esure.losses.batch import ring_mean
from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.quality.assessment import combine_errors
from napari_esure.quality.error import _infer_mse
from napari_esure.quality.sure import measure_stein_terms, output_variance
from napari_esure.results.outcome import restore_and_assess
from napari_esure.training.fit import Fit, TrainingSource


def test_the_error_is_the_same_when_the_result_is_at_hand(denoiser, noisy):
    image = noisy[:125].copy()
    image[40:50, 60:70] = np.nan
    restoration = run_task(denoiser.prepare(ne.Stack(image, "YX")))
    result = run_task(load_into_memory(restoration.result())).data
    computed, read, spoilt = (
        combine_errors(run_task(restoration.assess(given)))
        for given in (None, ne.Stack(result, "YX"), ne.Stack(result + 3, "YX"))
    )
    assert read.value == pytest.approx(computed.value, rel=1e-3)
    assert spoilt.value > 1.1 * computed.value


def test_the_estimated_error_is_near_the_truth():
    clean = data.camera().astype(float)
    fit = Fit([TrainingSource(ne.Stack(white(clean, 25), "YX"))], ne.Settings(sigma=25, steps=5))
    run_task(fit.run())
    restoration = fit.make_restoration(passes=1)
    quality, truth = (
        combine_errors(run_task(restoration.assess())),
        rmse(run_task(load_into_memory(restoration.result())).data, clean),
    )
    assert abs(20 * np.log10(quality.value / truth)) < 0.5
    assert quality.low < truth < quality.high


@pytest.mark.parametrize("sigma", [4, 10, 30])
def test_a_denoiser_estimates_its_error_at_any_noise_level(denoiser, clean, sigma):
    image = white(clean, sigma, 4)
    error, truth = denoiser.estimate_error(image, passes=1), rmse(denoiser.apply(image, passes=1), clean)
    assert error.value == pytest.approx(truth, rel=0.2)
    assert truth / 2 < error.low < truth < error.high < 2 * truth


def test_no_error_is_estimated_for_speckle(denoiser, clean):
    image = (clean + 20) * np.random.default_rng(0).exponential(size=clean.shape)
    assert denoiser.estimate_error(image, noise="speckle", passes=1) is None


def test_the_error_of_sparse_counts_is_honest(denoiser):
    photons = 0.05 + 0.5 * blobs((192, 192), width=6)
    counts = np.random.default_rng(0).poisson(photons)
    error, truth = denoiser.estimate_error(counts, passes=1), rmse(denoiser.apply(counts, passes=1), photons)
    assert error.low < truth < error.high < 2 * error.low


def test_the_error_of_a_jpeg_is_withheld_with_the_reason(denoiser, clean):
    pixels = white(50 + clean, 5).round().astype(np.uint8)
    cropped = imagecodecs.jpeg8_decode(imagecodecs.jpeg8_encode(pixels, level=90))[3:, 5:]
    with pytest.warns(ne.DenoisingWarning, match="JPEG"):
        outcome = run_task(restore_and_assess(run_task(denoiser.prepare(ne.Stack(cropped, "YX"), passes=1))))
    assert outcome.error is None
    assert "JPEG" in str(outcome.verdicts[0])
    assert denoiser.estimate_error(pixels, passes=1) is not None


def test_the_curve_ends_at_the_figure_of_the_result():
    image = camera(30 * blobs((192, 192)) ** 3)
    fit = Fit([TrainingSource(ne.Stack(image, "YX"))], ne.Settings(steps=6))
    for _ in range(2):
        curve = run_task(fit.run()).description.history
        assert curve[-1].estimated_rmse == pytest.approx(
            combine_errors(run_task(fit.make_restoration(passes=1).assess())).value, rel=0.08
        )


@pytest.mark.filterwarnings("ignore:.*the data show")
def test_no_error_is_given_where_the_residual_contradicts_the_model(denoiser):
    """The model says one σ, but the right half has far less."""
    image = white(100 * blobs((192, 192), width=8), np.where(np.arange(192) < 96, 10, 3))
    with pytest.warns(ne.DenoisingWarning, match="differs from the noise model by .* with place"):
        assert denoiser.estimate_error(image, sigma=10, passes=1) is None
    assert denoiser.estimate_error(image, passes=1) is not None


def test_the_noise_that_neighbours_leave_is_counted():
    y, planes = torch.zeros(1, 1, 64, 64), torch.ones(1, 6, 1, 64, 64)
    noise, neighbours = BatchNoise.from_models([[Gaussian(0, 1)]]), Neighbours(planes, torch.full_like(planes, 4))

    def mean_of_neighbours(y, noise, neighbours):
        return neighbours.planes.mean(1)

    variance = output_variance(mean_of_neighbours, y, noise, neighbours, planes.mean(1), torch.Generator())
    assert float(variance.mean()) == pytest.approx(1 / 24, rel=0.1)


def test_the_variance_of_a_result_is_measured_on_counted_photons():
    """A mean that leaves out the pixel itself passes none of its noise, but is noisy all the same."""
    y = torch.poisson(torch.full((1, 1, 256, 256), 0.25), torch.Generator().manual_seed(0))
    noise = BatchNoise.from_models([[PoissonGaussian(0.25, 0.5, gain=1, is_counted=True)]])
    _, passed, _, least, _ = measure_stein_terms(
        lambda y, *_: ring_mean(y), (y - 0.25) / 0.5, noise, None, torch.Generator().manual_seed(1)
    )
    assert float(passed.mean()) == pytest.approx(0, abs=0.02)
    assert float(least.mean()) == pytest.approx(1 / 24, rel=0.25)


def test_an_uncertain_sigma_makes_the_noise_passed_uncertain_too():
    certain, uncertain = (_infer_mse(sure=1, propagated=1, standard_error=10, uncertainty=each) for each in (0, 0.3))
    assert uncertain.high / uncertain.low > 2 * certain.high / certain.low
