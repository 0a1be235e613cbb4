import numpy as np
import pytest
import torch
from scenes import blobs, coloured, rmse, white
from scipy import ndimage

import napari_esure as ne
from napari_esure import samples
from napari_esure.operators.convolution import Convolution
from napari_esure.operators.fourier import Fourier
from napari_esure.risk.gsure import gsure, to_parts

RNG = np.random.default_rng(0)
MASK = np.repeat((RNG.random((64, 1)) < 0.4) | (abs(np.arange(64) - 32) < 5)[:, None], 48, 1)
REFLECTIVITY = (0.2 + blobs((160, 160), width=8)) ** 2


def complex_noise(shape, seed=1):
    return white(np.zeros(shape), 1, seed) + 1j * white(np.zeros(shape), 1, seed + 1000)


def test_complex_data_keep_their_phase():
    noisy, clean = samples.complex_rf(128)
    restored, turned = (ne.denoise(noisy.data * np.exp(1j * angle), steps=3) for angle in (0, 1))
    assert restored.dtype == np.complex64
    assert rmse(restored, clean) < 0.5 * rmse(noisy.data, clean)
    assert rmse(turned * np.exp(-1j), restored) < 0.2 * rmse(restored, clean)


@pytest.mark.parametrize(
    ("scale", "stored"), [("auto", np.positive), ("auto", np.sqrt), ("db", lambda value: 10 * np.log10(value))]
)
def test_despeckling_returns_what_it_was_given(scale, stored):
    image = stored(REFLECTIVITY * np.random.default_rng(0).gamma(2, 1 / 2, REFLECTIVITY.shape))
    restored = ne.denoise(image, speckle_scale=scale, steps=3)
    assert rmse(restored, stored(REFLECTIVITY)) < 0.3 * rmse(image, stored(REFLECTIVITY))


def test_despeckling_keeps_the_mean_and_point_targets():
    image = REFLECTIVITY * np.random.default_rng(0).exponential(size=REFLECTIVITY.shape)
    image[80, 80] = 1e6
    restored = ne.denoise(image, noise="speckle", steps=10)
    assert np.mean(image / restored) == pytest.approx(1, abs=0.05)
    assert restored[80, 80] == pytest.approx(1e6, rel=0.01)
    assert restored[83, 83] < 10


def test_single_look_complex_is_despeckled_on_request_and_hinted_at_otherwise():
    slc = np.sqrt(REFLECTIVITY / 2) * (coloured((160, 160), 0.7, 1) + 1j * coloured((160, 160), 0.7, 2))
    restored = ne.denoise(slc, noise="speckle", steps=20)
    assert restored.dtype == np.float32
    assert np.mean(abs(slc) ** 2 / restored) == pytest.approx(1, abs=0.02)
    assert np.std(restored / REFLECTIVITY) < 0.32
    with pytest.warns(ne.DenoisingWarning, match="--noise speckle"):
        ne.estimate_noise(slc)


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
