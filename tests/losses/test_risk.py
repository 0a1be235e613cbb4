"""Each risk is compared with the true error, over many draws of the noise."""

import numpy as np
import pytest
import torch
from scenes import blobs
from torch.nn import functional

from napari_esure.losses import divergence, gamma
from napari_esure.losses.additive import BlindLoss, ESureLoss, SureLoss, TwoExposureLoss
from napari_esure.losses.batch import Batch
from napari_esure.losses.divergence import DivergenceMethod
from napari_esure.losses.stein import risk
from napari_esure.losses.thinning import REMOVED_FRACTION, ThinningLoss, draw_thinning
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.estimation.lags import gaussian_autocorrelation
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.poisson_gaussian import PoissonGaussian
from napari_esure.noise.speckle import Speckle

DRAWS = 600
X = torch.tensor(6 * blobs((32, 32), width=2), dtype=torch.float32).expand(DRAWS, 1, 32, 32)
WHITE = Gaussian(0, 1)


def shrink(y):
    """A nonlinear denoiser."""
    mean = functional.avg_pool2d(y.flatten(0, -4), 3, 1, 1, count_include_pad=False).view_as(y)
    return y - 0.9 * torch.tanh(y - mean)


def normal(seed):
    return torch.randn(X.shape, generator=torch.Generator().manual_seed(seed))


def standard_errors(estimates, truths):
    gaps = (estimates - truths).detach().mean((1, 2, 3))
    return float(gaps.mean() / gaps.std() * DRAWS**0.5)


def gap(loss_function, y, target=None, share=1.0, model=WHITE, x=X, constant=0.0, denoiser=shrink):
    """How many standard errors the product's own loss lies from the error of the outputs that it saw."""
    outputs = []

    def network(versions, *_):
        outputs.append(denoiser(versions))
        return outputs[-1]

    ones = torch.ones(DRAWS, 1, 1, 1)
    noise = BatchNoise.from_models([[model]]).select(torch.zeros(DRAWS, dtype=torch.long))
    batch = Batch(y, y if target is None else target, None, ones, noise, share * ones, ones, None, target is not None)
    losses = loss_function(network, batch, torch.Generator().manual_seed(9))
    seen = outputs[0].view(-1, *X.shape)
    errors = (seen if loss_function.divergence is DivergenceMethod.ADDED_NOISE else seen[:1]).sub(x).square().mean(0)
    scale = loss_function.sigmas[1] ** 2 if isinstance(loss_function, BlindLoss) else 1
    return standard_errors(losses.risk * scale - constant, errors)


@pytest.mark.parametrize("estimator", [DivergenceMethod.FINITE_DIFFERENCE, DivergenceMethod.EXACT])
def test_sure_is_unbiased(estimator):
    assert abs(gap(SureLoss("sure", estimator), X + normal(1))) < 3


@pytest.mark.parametrize(
    "estimator", [DivergenceMethod.ADDED_NOISE, DivergenceMethod.FINITE_DIFFERENCE, DivergenceMethod.EXACT]
)
def test_esure_is_unbiased_on_one_stack(estimator):
    assert abs(gap(ESureLoss("esure", estimator), X + normal(1))) < 3


def test_esure_and_noise2noise_are_unbiased_on_independent_exposures():
    a, b = X + normal(1), X + normal(2)
    assert abs(gap(ESureLoss("esure", DivergenceMethod.ADDED_NOISE), a, (a + b) / 2, share=0.5)) < 3
    assert abs(gap(TwoExposureLoss("n2n", DivergenceMethod.NONE), a, b, share=0, constant=1)) < 3


COUNTS = PoissonGaussian(1.0, 1.0, gain=1.0, skew=0.5, is_counted=True)  # whose standard units are photons less 1


def test_thinning_charges_a_denoiser_that_rounds_counts_off_as_a_little_added_noise_does_not():
    rate = X.clamp(min=0) / 6 + 0.3
    counts = torch.poisson(rate, torch.Generator().manual_seed(1))

    def gap_of(loss_function):
        return gap(loss_function, counts - 1, model=COUNTS, x=rate - 1, denoiser=torch.round)

    assert abs(gap_of(ThinningLoss("esure", DivergenceMethod.ADDED_NOISE))) < 3
    assert gap_of(ESureLoss("esure", DivergenceMethod.ADDED_NOISE, alpha=0.15)) < -10


@pytest.mark.parametrize(("rate", "planes"), [(0.3, 1), (8, 1), (200, 1), (0.3, 40)])
def test_thinned_counts_are_counts_of_a_shorter_exposure(rate, planes):
    generator = torch.Generator().manual_seed(0)
    means = torch.poisson(torch.full(X.shape, rate * planes * 1.0), generator) / planes
    thinned = means + draw_thinning(means - 1, BatchNoise.from_models([[COUNTS]]), generator, planes)
    assert float(thinned.mean()) == pytest.approx(rate, rel=0.01)
    assert float(thinned.var()) == pytest.approx(rate / planes / (1 - REMOVED_FRACTION), rel=0.02)


def test_noise2noise_is_biased_on_a_nested_pair_and_esure_is_not():
    short = X + normal(1)
    long = (short + X + normal(2)) / 2
    assert abs(gap(TwoExposureLoss("esure"), short, long, share=0.5)) < 3
    assert gap(TwoExposureLoss("n2n", DivergenceMethod.NONE), short, long, share=0, constant=0.5) < -30


@pytest.mark.parametrize(
    ("method", "estimator"),
    [
        ("esure", DivergenceMethod.FINITE_DIFFERENCE),
        ("esure", DivergenceMethod.ADDED_NOISE),
        ("sure", DivergenceMethod.EXACT),
    ],
)
def test_blind_training_is_unbiased(method, estimator):
    assert abs(gap(BlindLoss(method, estimator, sigmas=(2, 2), is_own_target=method == "sure"), X + normal(1))) < 3


def test_coloured_noise_needs_its_own_probe():
    model = Gaussian(0, 1, autocorrelation=gaussian_autocorrelation(0.6, 0.3), row_sigma=0.3)
    noise = BatchNoise.from_models([[model]] * DRAWS).draw(X, torch.Generator().manual_seed(1))
    assert float((noise[..., 1:, :] * noise[..., :-1, :]).mean()) == pytest.approx(0.6, abs=0.02)
    assert abs(gap(SureLoss("sure"), X + noise, model=model)) < 3
    assert abs(gap(SureLoss("sure"), X + noise)) > 30


def test_the_skew_weight_makes_the_risk_unbiased_for_gamma_noise():
    x = X + 2
    y = torch.tensor(np.random.default_rng(0).gamma(x.numpy()), dtype=torch.float32)
    skewed, plain = (PoissonGaussian(1, 1, gain=1, skew=skew) for skew in (1, 0))
    assert abs(gap(SureLoss("sure", DivergenceMethod.EXACT), y - 1, model=skewed, x=x - 1)) < 3
    assert abs(gap(SureLoss("sure", DivergenceMethod.EXACT), y - 1, model=plain, x=x - 1)) > 6


def test_the_best_linear_shrinkage_is_found():
    y, alpha = X + normal(1), torch.tensor(0.5, requires_grad=True)
    response = divergence.estimate_by_finite_difference(lambda v: alpha * v, y, normal(2).sign(), 0.04)
    assert response.divergence.mean().item() == pytest.approx(0.5, abs=1e-3)
    alphas = torch.linspace(0.8, 1, 101)
    responses = (divergence.estimate_by_autodiff(a.mul, y[:100], normal(2)[:100].sign()) for a in alphas)
    risks = torch.stack([risk(response, y[:100], 1, 1).mean() for response in responses])
    assert float(alphas[risks.argmin()]) == pytest.approx(float(1 - 1 / y[:100].square().mean()), abs=0.002)


def test_the_divergence_of_soft_thresholding_is_the_share_kept():
    y, probe = X + normal(1), normal(2)
    for response in (
        divergence.estimate_by_autodiff(lambda v: functional.softshrink(v, 2), y, probe),
        divergence.estimate_by_finite_difference(lambda v: functional.softshrink(v, 2), y, probe, 0.01),
    ):
        assert response.divergence.mean().item() == pytest.approx(float((y.abs() > 2).float().mean()), abs=0.005)


def test_split_speckle_is_independent_and_keeps_its_mean():
    rng = np.random.default_rng(0)
    y = torch.tensor(rng.gamma(2, 1 / 2, X.shape), dtype=torch.float32)
    shares = BatchNoise.from_models([[Speckle(1, 1, looks=2.0)]] * DRAWS).splits
    first, second = gamma.split_speckle(y, shares, torch.Generator().manual_seed(0))
    assert [float(first.var()), float(second.var())] == pytest.approx([1 / 1.6, 1 / 0.4], rel=0.05)
    assert [float(first.mean()), float(second.mean())] == pytest.approx([1, 1], abs=0.01)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.01
