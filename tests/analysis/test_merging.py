import numpy as np
import pytest
from scenes import blobs, moving, rmse, spots, white

import napari_esure as ne
from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.merging import merge_if_asked
from napari_esure.events import Notice, run_task

PHOTONS = 20 + 200 * blobs(width=6)


def merge(image, pair=None, **settings):
    """Return the merged image, before it is denoised, and what the user was told."""
    stack = ne.Stack(image, "ZTYX"[-image.ndim :])
    second = None if pair is None else ne.Stack(pair, "YX")
    events = []
    merged, _ = run_task(
        merge_if_asked(stack, ne.Settings(merge=True, **settings), second, Calibration()), events.append
    )
    return merged.data[:], " ".join(event.text for event in events if isinstance(event, Notice))


def count(photons, seed=0):
    return np.random.default_rng(seed).poisson(photons).astype(np.uint16)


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


@pytest.mark.parametrize("is_first", [True, False])
def test_the_short_exposure_stands_in_where_the_long_one_saturates(is_first):
    short = count(PHOTONS)
    long = count(4 * PHOTONS, seed=1).clip(0, 750)
    merged, told = merge(long, short) if is_first else merge(short, long)
    photons = merged / 4 if is_first else merged
    is_bright = PHOTONS > 190
    is_dim = PHOTONS < 100
    assert photons[is_bright].mean() == pytest.approx(PHOTONS[is_bright].mean(), rel=0.01)
    assert rmse(photons[is_dim], PHOTONS[is_dim]) < 0.55 * rmse(short[is_dim], PHOTONS[is_dim])
    assert "saturates at 750" in told


def test_a_saturated_exposure_is_no_target_for_training(drawn):
    ne.train(count(PHOTONS), pair=count(4 * PHOTONS, seed=1).clip(0, 750), steps=1, batch=16)
    batch = drawn[0]
    is_counted = batch.loss_mask > 0
    assert abs(float((batch.target - batch.y)[is_counted].mean())) < 0.05  # in σ
    assert is_counted.float().mean() < 0.75


STRAYS = {
    "closed shutter": 2 + 0 * PHOTONS,
    "flash": 3 * PHOTONS,
    "another field": PHOTONS.T,
    "particle": PHOTONS + 150 * spots(PHOTONS.shape, [(40, 40)], 6),
}


@pytest.mark.parametrize("kind", STRAYS)
@pytest.mark.parametrize(("repeats", "place"), [(3, 0), (8, 5)])
def test_a_stray_repeat_is_left_out_and_named(kind, repeats, place):
    frames = count([PHOTONS] * repeats)
    frames[place] = count(STRAYS[kind], seed=1)
    merged, told = merge(frames, repeats="T", keep_outliers=True)
    np.testing.assert_allclose(merged, np.delete(frames, place, 0).mean(0))
    assert f"(T = {place}," in told


def test_a_stray_plane_costs_the_other_slices_nothing():
    frames = count([[PHOTONS] * 4] * 2)
    frames[1, 2] = count(STRAYS["flash"], seed=1)
    merged, _ = merge(frames, repeats="T", keep_outliers=True)
    np.testing.assert_allclose(merged, [frames[0].mean(0), frames[1, [0, 1, 3]].mean(0)])


def test_neither_bleaching_nor_drift_makes_strays():
    fading = np.multiply.outer(np.exp(-np.arange(10) / 20), PHOTONS)
    drifting = moving(20 + 200 * blobs((160, 160), width=2), np.outer([0, 1, 2, 3, 8], [1, -0.7]), 128)
    for photons in (fading, drifting.clip(0)):
        assert "left out" not in merge(count(photons), repeats="T")[1]
