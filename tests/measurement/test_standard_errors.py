"""The raw mean's distance from the truth, in standard errors, has a standard deviation near 1."""

import numpy as np
import pytest
from scenes import blobs, camera, coloured, complex_noise, moving, spots, squares, white
from scipy import ndimage

import napari_esure as ne
from napari_esure.measurement import regions
from napari_esure.measurement.variance import sum_correlations
from napari_esure.noise.rician import Rician

SHAPE = (16, 96, 96)
SCENE = np.broadcast_to(blobs(SHAPE[1:], width=8), SHAPE)
TRUTH = 100 + 50 * SCENE


def draw(name):
    """The noisy movie, and its mean."""
    rng = np.random.default_rng(0)
    stripes = rng.normal(0, 4, (16, 96, 1)) + rng.normal(0, 3, (16, 1, 96))
    return {
        "white": (white(TRUTH, 10), TRUTH),
        "camera": (camera(2 + 40 * SCENE), 104 + 80 * SCENE),
        "counted": (rng.poisson(0.5 + 8 * SCENE), 0.5 + 8 * SCENE),
        "correlated": (TRUTH + 10 * coloured(SHAPE, (0, 0.7, 0.7)), TRUTH),
        "striped": (white(TRUTH, 10) + stripes, TRUTH),
        "uneven": (white(TRUTH, np.linspace(5, 20, 96)), TRUTH),
        "speckle": (TRUTH * rng.gamma(4, 0.25, SHAPE), TRUTH),
    }[name]


def small_and_large(side=96):
    """Squares of 3 pixels in the upper half, and of 12 in the lower."""
    return np.concatenate([squares((side // 2, side), 3), 10_000 + squares((side // 2, side), 12)])


def true_means(truth, labels):
    return np.concatenate([ndimage.mean(frame, labels, np.unique(labels[labels > 0])) for frame in truth])


def check_z_scores(table, truth):
    z_scores = (table["raw_mean"] - truth) / table["raw_standard_error"]
    is_large = table["label"] >= 10_000
    assert z_scores[~is_large].std() == pytest.approx(1, abs=0.1)
    assert z_scores[is_large].std() == pytest.approx(1, abs=0.15)
    assert table["disagrees"].mean() < 0.008


@pytest.mark.parametrize("name", ["white", "camera", "counted", "correlated", "striped", "uneven", "speckle"])
def test_errors_are_right_for_each_kind_of_noise(name):
    raw, truth = draw(name)
    labels = small_and_large()
    check_z_scores(ne.measure(raw, truth, labels, axes="TYX"), true_means(truth, labels))


def test_the_floor_of_rician_noise_is_no_disagreement():
    signal = 40 * SCENE
    labels = small_and_large()
    table = ne.measure(abs(signal + 10 * complex_noise(SHAPE)), signal, labels, axes="TYX", noise="rician")
    assert (table["raw_mean"] - table["restored_mean"]).mean() > 3
    check_z_scores(table, true_means(Rician(0, 10).expected_value(signal), labels))


def test_noise_that_slices_share_counts_in_a_volume():
    labels = np.stack([squares((96, 96), 4) + 1000 * (z // 8) for z in range(16)])
    table = ne.measure(TRUTH + 10 * coloured(SHAPE, (0.8, 0, 0)), TRUTH, labels, axes="ZYX")
    z_scores = (table["raw_mean"] - table["restored_mean"]) / table["raw_standard_error"]
    assert z_scores.std() == pytest.approx(1, abs=0.15)  # it is 1.6 if the slices are taken to be independent


@pytest.fixture(scope="module")
def movie():
    """A moving scene, its shifts, and the scene at rest. The shifts are whole pixels, plus a fraction."""
    rng = np.random.default_rng(0)
    shifts = rng.integers(-4, 5, (15, 2)) + rng.uniform(-0.3, 0.3, (15, 2))
    shifts[:3] = 0
    shifts -= np.median(shifts, axis=0)
    scene = 100 + 100 * blobs((128, 128), width=3)
    return moving(scene, shifts, 112), shifts, moving(scene, 0 * shifts, 112)


def means_in_moved_regions(truth, labels, shifts):
    moved = (np.roll(labels, shift, (0, 1)) for shift in np.round(shifts).astype(int))
    return np.concatenate([true_means([frame], each) for frame, each in zip(truth, moved, strict=True)])


def test_regions_follow_the_motion_if_the_result_is_registered(movie):
    truth, shifts, registered = movie
    labels = np.pad(small_and_large(), 8)
    table = ne.measure(white(truth, 10), registered, labels, axes="TYX")
    check_z_scores(table, means_in_moved_regions(truth, labels, shifts))
    assert table["restored_mean"] == pytest.approx(true_means(registered, labels))


def test_regions_follow_the_motion_in_both_images_if_asked(movie):
    truth, shifts, _ = movie
    labels = np.pad(small_and_large(), 8)
    with pytest.warns(ne.DenoisingWarning, match="stay in place"):
        fixed = ne.measure(white(truth, 10), truth, labels, axes="TYX")
    assert fixed["restored_mean"] == pytest.approx(true_means(truth, labels))
    followed = ne.measure(white(truth, 10), truth, labels, axes="TYX", register=True)
    assert followed["restored_mean"] == pytest.approx(means_in_moved_regions(truth, labels, shifts))
    check_z_scores(followed, followed["restored_mean"])


def test_pixels_that_leave_the_frame_are_invalid(movie):
    truth, shifts, registered = movie
    labels = np.zeros((112, 112), int)
    labels[:2, 50:60] = 1
    table = ne.measure(white(truth, 10), registered, labels, axes="TYX", stripes=(1, 1))
    lost = 10 * np.clip(-np.round(shifts[:, 0]), 0, 2)
    assert set(lost) == {0, 10, 20}
    assert table["invalid_pixels"].tolist() == lost.tolist()
    assert np.isnan(table["raw_mean"]).tolist() == (lost == 20).tolist()


def test_dimmed_spots_are_flagged_and_kept_ones_are_not():
    places = [(y, x) for y in range(8, 128, 16) for x in range(8, 128, 16)]
    light = 50 * spots((128, 128), places)
    labels, _ = ndimage.label(light > 12)
    result = 100 + light * np.where(np.arange(128) < 64, 0.5, 1)[:, None]
    flags = ne.measure(white(100 + light, 10), result, labels)["disagrees"]
    assert flags[:32].mean() > 0.9
    assert flags[32:].sum() <= 1


def test_weights_are_the_sums_over_pairs():
    rng = np.random.default_rng(0)
    sheet = rng.integers(1, 4, (6, 4))
    lags = rng.uniform(size=(11, 11))
    lags = (lags + lags[::-1, ::-1]) / 2
    lags[5, 5] = 1
    expected = [
        sum(lags[5 + y - row, 5 + x - column] for y, x in np.argwhere(sheet == label))
        for (row, column), label in np.ndenumerate(sheet)
    ]
    assert sum_correlations(sheet, lags).ravel() == pytest.approx(expected, rel=1e-5)


def test_tiles_do_not_change_the_table(monkeypatch):
    raw, truth = draw("striped")
    raw[:, 30:50, 31] = np.nan
    arguments = raw[0], truth[0], squares((96, 96), 24)
    whole = ne.measure(*arguments, correlation=(0.1, 0.1), stripes=(4, 3))
    monkeypatch.setattr(regions, "TILE_SIDE", 40)
    tiled = ne.measure(*arguments, correlation=(0.1, 0.1), stripes=(4, 3))
    for name in ("pixels", "invalid_pixels", "raw_mean", "raw_standard_error", "restored_mean"):
        assert tiled[name] == pytest.approx(whole[name])
