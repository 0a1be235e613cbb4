import numpy as np
import pytest
from scipy import ndimage
from script import run

import napari_esure as ne
from napari_esure.data.sample_images import RARE_SPOT_COUNT, make_spectral


def test_the_spectral_sample_counts_the_photons_of_four_dyes_and_a_background():
    noisy, clean = make_spectral()
    assert (noisy.axes, noisy.shape, noisy.dtype) == ("CYX", (32, 256, 256), np.uint16)
    assert np.mean((noisy.data - clean) ** 2 / clean) == pytest.approx(1, abs=0.01)
    assert np.linalg.matrix_rank(clean.reshape(32, -1)) == 5


def test_the_rare_dye_is_in_a_few_small_spots():
    noisy, clean = make_spectral()
    is_far_red = clean[noisy.channels.index("658 nm")] > 1 + clean[noisy.channels.index("610 nm")]
    assert ndimage.label(is_far_red)[1] == RARE_SPOT_COUNT
    assert is_far_red.mean() < 0.005


def test_the_script_writes_the_spectral_sample_with_its_wavelengths_and_pixel_size(tmp_path):
    run("sample", tmp_path / "spectral.tif", "--kind", "spectral")
    stack = ne.open_stack(tmp_path / "spectral.tif")
    assert (stack.axes, stack.channels[:2]) == ("CYX", ("450 nm", "458 nm"))
    assert stack.scale == pytest.approx({"Y": 0.2, "X": 0.2})
    np.testing.assert_array_equal(stack.data[:], make_spectral().noisy.data)
