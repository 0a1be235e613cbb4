from functools import partial

import numpy as np
import pytest
import scipy.io
import tifffile
import torch
from scenes import blobs, rmse, white
from scipy import ndimage

import napari_esure as ne
from napari_esure.networks.model import starting_model
from napari_esure.reconstruction import job, solver
from napari_esure.reconstruction.gsure import gsure, to_parts
from napari_esure.reconstruction.operators.convolution import Convolution
from napari_esure.reconstruction.operators.fourier import Fourier

RNG = np.random.default_rng(0)
MASK = np.repeat((RNG.random((64, 1)) < 0.4) | (abs(np.arange(64) - 32) < 5)[:, None], 48, 1)
CLEAN = 100 * blobs((48, 48))


def complex_noise(shape, seed=1):
    return white(np.zeros(shape), 1, seed) + 1j * white(np.zeros(shape), 1, seed + 1000)


@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (Convolution(RNG.random((5, 4))), (20, 13)),
        (Convolution(RNG.random((3, 6, 1))), (3, 9, 8)),
        (Fourier(MASK[:63]), (63, 48)),
    ],
)
def test_operators_have_their_adjoints(operator, shape):
    x, y = complex_noise(shape, 1), complex_noise(shape, 2)
    assert np.vdot(operator.forward(x), y) == pytest.approx(np.vdot(x, operator.adjoint(y)), rel=1e-4)


@pytest.mark.parametrize("size", [(5, 3), (4, 6)])
def test_convolution_mirrors_at_the_borders(size):
    operator, x = Convolution(np.random.default_rng(0).random(size)), blobs((20, 30))
    np.testing.assert_allclose(operator.forward(x), ndimage.convolve(x, operator.psf, mode="reflect"), atol=1e-5)


def test_gsure_is_unbiased_for_the_projected_error_and_blind_to_the_null_space():
    operator, x, gaps = Fourier(MASK), 5 * blobs(MASK.shape) * np.exp(0.5j), []
    variance, unseen = torch.tensor(MASK, dtype=torch.float32), Fourier(~MASK).adjoint(complex_noise(MASK.shape))

    def h(y):
        image = operator.adjoint(y)
        return np.tanh(abs(image) / 3) * image

    for seed in range(100):
        y, probe = (
            operator.forward(x) + MASK * complex_noise(MASK.shape, seed),
            MASK * complex_noise(MASK.shape, seed + 200),
        )
        estimate, shifted = (
            float(
                gsure(
                    operator, *map(to_parts, (y, h(y) + extra, h(y + 0.01 * probe) + extra, probe)), 0.01, variance
                ).sum()
            )
            for extra in (0, unseen)
        )
        assert shifted == pytest.approx(estimate, abs=0.1)
        gaps.append(estimate - np.sum(abs(operator.forward(h(y) - x)) ** 2))
    assert abs(np.mean(gaps)) < 3 * np.std(gaps) / 10


@pytest.mark.parametrize("shape", [(72, 80), (8, 48, 48)])
def test_deconvolution_beats_the_blurred_image(shape):
    clean, psf = 100 * (blobs(shape, width=3) > 0.5), np.ones((3, 5, 5)[-len(shape) :])
    blurred = Convolution(psf).forward(clean.astype(float))
    assert rmse(ne.reconstruct(white(blurred, 2), psf=psf, steps=2), clean) < 0.7 * rmse(blurred, clean)


@pytest.fixture
def deconvolve_from_scratch(monkeypatch):
    """The shipped weights leave training little to gain; random ones leave much, at a learning rate to suit them."""
    monkeypatch.setattr(job, "starting_model", partial(starting_model, from_scratch=True))
    monkeypatch.setattr(solver, "LEARNING_RATE", 0.01)
    psf = np.array([[0, 1, 0], [1, 8, 1], [0, 1, 0.0]])
    return lambda clean, **options: ne.reconstruct(
        white(Convolution(psf).forward(clean), 10), psf=psf, sigma=10, **options
    )


def test_gsure_alone_trains_the_deconvolution(deconvolve_from_scratch):
    clean = 100 * blobs((64, 64))
    before, after = (rmse(deconvolve_from_scratch(clean, steps=steps, regulariser=0), clean) for steps in (1, 30))
    assert after < 0.8 * before


def test_the_regulariser_smooths(deconvolve_from_scratch):
    free, held = (
        np.abs(np.diff(deconvolve_from_scratch(CLEAN, steps=12, regulariser=weight))).mean() for weight in (0, 1000)
    )
    assert held < 0.85 * free


def test_padding_is_not_deconvolved():
    clean, psf = 100 * blobs((64, 64)) + 500, np.ones((5, 5))
    blurred = white(Convolution(psf).forward(clean), 2)
    blurred[:, :15] = 0
    sharp = ne.reconstruct(np.stack([blurred, 0 * blurred]), axes="CYX", psf=psf, steps=1)
    assert not sharp[0, :, :15].any()
    assert not sharp[1].any()
    assert rmse(sharp[0, :, 15:], clean[:, 15:]) < 3


def test_uncentred_kspace_is_refused():
    with pytest.raises(ne.InputError, match="fftshift"):
        ne.reconstruct(np.fft.fft2(blobs(MASK.shape)), mask=np.ones(MASK.shape), sigma=1)


def test_any_operator_can_be_inverted():
    class Scaled:
        def forward(self, x):
            return 7 * Fourier(MASK).forward(x)

        def adjoint(self, y):
            return 7 * Fourier(MASK).adjoint(y)

    clean = 100 * (blobs(MASK.shape) > 0.5) * np.exp(1j)
    kspace = Fourier(MASK).forward(clean) + 2 * MASK * complex_noise(MASK.shape)
    zero_filled = rmse(Fourier(MASK).adjoint(kspace), clean)
    assert rmse(ne.reconstruct(kspace, mask=MASK, steps=2), clean) < 0.8 * zero_filled
    assert rmse(ne.reconstruct(7 * kspace, operator=Scaled(), sigma=14, steps=2), clean) < 0.8 * zero_filled


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"psf": np.ones((99, 3))}, "does not fit"),
        ({"psf": np.ones((3, 3, 3))}, "Z axis"),
        ({"psf": np.ones(3)}, "2D or 3D"),
        ({"mask": MASK.T}, "mask has shape"),
    ],
)
def test_an_operator_of_the_wrong_shape_is_refused(given, message):
    with pytest.raises(ne.InputError, match=message):
        ne.reconstruct(complex_noise(MASK.shape), **given)


def test_a_psf_s_axes_are_believed(tmp_path):
    psf = ndimage.gaussian_filter(np.pad([[[1.0]]], 2), (2, 0.6, 0.6), mode="constant")
    blurred = white(ndimage.convolve(100 * blobs((6, 24, 24), width=2), psf), 2)
    scipy.io.savemat(tmp_path / "psf.mat", {"psf": np.moveaxis(psf, 0, -1)})
    five_axes = ne.Stack(psf[None, None], "TCZYX")
    results = [ne.reconstruct(blurred, psf=given, steps=1) for given in (psf, tmp_path / "psf.mat", five_axes)]
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=0.05)


def test_reconstruction_leaves_out_no_data(tmp_path):
    blurred = white(ndimage.uniform_filter(CLEAN, 3), 2).astype(np.float32)
    blurred[30, 30] = -9999
    tifffile.imwrite(tmp_path / "a.tif", blurred, extratags=[(42113, 2, 0, "-9999", True)])
    result, known = ne.reconstruct(tmp_path / "a.tif", psf=np.ones((3, 3)), steps=1), blurred != -9999
    assert (result[30, 30], rmse(result[known], CLEAN[known]) < 2) == (-9999, True)
