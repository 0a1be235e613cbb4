import numpy as np
import pytest
import torch
from scenes import blobs, coloured

from napari_esure.inference.flux import choose_window_cells, refit_flux
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.poisson_gaussian import PoissonGaussian

IS_DIM = np.indices((256, 256))[1] < 160


@pytest.mark.parametrize("dim", [0.02, 0.3])
def test_light_is_conserved_in_a_dim_region_beside_a_bright_one(denoiser, dim):
    counts = np.random.default_rng(0).poisson(np.where(IS_DIM, dim, 60) * (0.5 + blobs((256, 256))))
    restored = denoiser.apply(counts, passes=1)
    assert restored.sum() == pytest.approx(counts.sum(), rel=5e-4)
    assert restored[:, :152].sum() == pytest.approx(counts[:, :152].sum(), rel=0.02)
    assert restored[:, 120:152].sum() == pytest.approx(counts[:, 120:152].sum(), rel=0.14)  # it pays for the edge


def test_what_a_bright_region_lacks_does_not_reach_a_dim_one():
    y = torch.tensor(np.where(IS_DIM, 0.05, 50) - 1, dtype=torch.float32)[None, None]
    restored = refit_flux(
        y,
        y - torch.tensor(np.where(IS_DIM, -0.01, 5)).float(),
        BatchNoise.from_models([[PoissonGaussian(1, 1, gain=1)]]),
        cells=5,
    )
    np.testing.assert_allclose(restored[..., :150] + 1, 0.05, rtol=0.1)
    assert float(restored[..., 168:].mean() + 1) == pytest.approx(50, rel=0.01)


def test_the_wide_window_gives_less_of_correlated_noise_back():
    noise = Gaussian(1, 1, autocorrelation=((0.5, 0.7, 0.5), (0.7, 1, 0.7), (0.5, 0.7, 0.5)))
    y = torch.tensor(coloured((256, 256), 1), dtype=torch.float32)[None, None]
    narrow, wide = (
        refit_flux(y, torch.zeros_like(y), BatchNoise.from_models([[noise]]), cells=choose_window_cells(each))
        for each in (Gaussian(1, 1), noise)
    )
    assert wide.std() < 0.8 * narrow.std()
