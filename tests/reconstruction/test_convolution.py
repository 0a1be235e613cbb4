import numpy as np
import pytest
import torch
from scenes import blobs, blurred, gaussian_psf
from scipy import ndimage, signal

from napari_esure.reconstruction.deconvolution.convolution import OUTER_PIXELS, OUTER_PLANES, Convolution
from napari_esure.reconstruction.deconvolution.tiling import Tiling
from napari_esure.reconstruction.operators import to_components

RNG, CPU = np.random.default_rng(0), torch.device("cpu")


@pytest.mark.parametrize("psf", [RNG.random((5, 3)), RNG.random((4, 6)), gaussian_psf((1, 2)), RNG.random((3, 6, 1))])
def test_it_mirrors_at_the_borders(psf):
    x = blobs((7, 20, 30)[-psf.ndim :])
    np.testing.assert_allclose(Convolution(psf, x.shape, CPU).forward(to_components(x))[0], blurred(x, psf), atol=1e-5)


def test_a_psf_deeper_than_the_stack_sees_no_mirror_image():
    side = 12 + 2 * OUTER_PIXELS
    psf, x = RNG.random((21, 3, 3)), RNG.random((5 + 2 * OUTER_PLANES, side, side))

    def recorded(volume):
        field = slice(OUTER_PIXELS, -OUTER_PIXELS)
        return signal.convolve(volume, psf, "same")[OUTER_PLANES:-OUTER_PLANES, field, field]

    found = Convolution(psf, (5, 12, 12), CPU).forward(to_components(x))[0]
    np.testing.assert_allclose(found, recorded(x) / recorded(np.ones(x.shape)), atol=1e-5)


@pytest.mark.parametrize(("size", "shape"), [((5, 4), (20, 13)), ((3, 6, 1), (3, 9, 8)), ((9, 3, 3), (4, 9, 8))])
def test_it_has_its_adjoint(size, shape):
    operator = Convolution(RNG.random(size), shape, CPU, 0.7)
    y = to_components(RNG.normal(size=shape))
    x = to_components(RNG.normal(size=operator.initial_guess(y).shape[1:]))
    assert float((operator.forward(x) * y).sum()) == pytest.approx(float((x * operator.adjoint(y)).sum()), abs=1e-4)


def test_smoothing_comes_before_the_blur():
    plain, x = Convolution(RNG.random((5, 4)), (20, 13), CPU), to_components(RNG.random((20, 13)))
    smooth = plain.with_smoothing(1.1)
    np.testing.assert_allclose(smooth.smooth(x)[0], ndimage.gaussian_filter(x[0], 1.1), atol=1e-3)
    np.testing.assert_allclose(smooth.forward(x), plain.forward(smooth.smooth(x)), atol=1e-5)


@pytest.mark.parametrize("shape", [(100, 100), (161, 700), (401, 333)])
def test_tiles_cover_a_plane_once_and_fade_into_one_another(shape):
    tiling, image = Tiling(shape, 160, 32), RNG.random((2, *shape))
    result, counts = np.zeros(image.shape), np.zeros(shape)
    for number, box in enumerate(tiling.boxes):
        finished, block = tiling.blend(number, image[:, *box] + [[[0]], [[number % 2]]])
        result[:, *finished], counts[finished] = block, counts[finished] + 1
    assert (counts == 1).all()
    np.testing.assert_allclose(result[0], image[0])
    assert max(np.abs(np.diff(result[1] - image[1], axis=axis)).max() for axis in (0, 1)) < 0.05
