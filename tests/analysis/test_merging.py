import numpy as np
import pytest
from scenes import rmse, white

import napari_esure as ne


def test_merging_beats_one_exposure(clean, noisy, denoiser):
    single, second = rmse(denoiser.apply(noisy), clean), white(clean, 10, 2)
    assert rmse(ne.denoise(noisy, pair=2 * second + 5, merge=True, steps=2), clean) < 0.9 * single
    merged = ne.denoise(np.stack([noisy, second]), axes="TYX", repeats="t", merge=True, steps=2)
    assert merged.shape == clean.shape
    assert rmse(merged, clean) < 0.9 * single


@pytest.mark.parametrize("fill", [0, np.nan])
def test_merging_leaves_out_what_is_blank_in_one_exposure(clean, noisy, fill):
    second = white(clean + 500, 10, 2)
    second[:12] = fill
    for image, options in (
        (noisy + 500, {"pair": second}),
        (np.stack([second, noisy + 500]), {"axes": "TYX", "repeats": "T"}),
    ):
        assert rmse(ne.denoise(image, merge=True, steps=1, passes=1, **options)[:12], clean[:12] + 500) < 8
