import numpy as np
import pytest
from scenes import blobs, camera, rmse, white
from scipy import ndimage
from skimage import data

import napari_esure as ne
from napari_esure.analysis.calibration import Calibration
from napari_esure.analysis.merging import merge_if_asked
from napari_esure.events import Notice, run_task
from napari_esure.io.writing import load_into_memory

PHOTONS = 5 + 30 * blobs()
CLEAN = 100 + 2 * PHOTONS


def scattered(count, seed=0):
    """Pixels that lie well apart."""
    marks, rng = np.zeros(CLEAN.shape, bool), np.random.default_rng(seed)
    cells = np.random.default_rng(0).permutation(12**2)[:: -1 if seed else 1][:count]
    marks[*(10 * np.array(np.divmod(cells, 12)) + rng.integers(4, 9, (2, count)))] = True
    return marks


def found(image, **options):
    return np.asarray(ne.estimate_noise(image, **options).outliers().data) > 0


def test_hot_dead_and_struck_pixels_are_filled_and_counted(denoiser):
    image, hot, dead = camera(PHOTONS), scattered(30), scattered(10, 1)
    image[hot] += np.geomspace(200, 60000, 30)
    image[dead] = 0
    image[61, 63:66] += [3000, 9000, 2000]
    events = []
    restored = run_task(
        load_into_memory(run_task(denoiser.prepare(ne.Stack(image, "YX"), passes=1)).result()), events.append
    ).data
    assert np.abs(restored - CLEAN).max() < 20
    assert rmse(restored, CLEAN) < 1.03 * rmse(denoiser.apply(camera(PHOTONS), passes=1), CLEAN)
    assert any("43 hot, dead or struck pixels, filled" in e.text for e in events if isinstance(e, Notice))


@pytest.mark.filterwarnings("ignore:.*fine grain")
def test_kept_outliers_are_unchanged_and_spoil_nothing(denoiser):
    image, hot = camera(PHOTONS).astype(np.float32), scattered(50)
    image[hot] += 5000
    filled, kept = (denoiser.apply(image, passes=1, keep_outliers=keep) for keep in (False, True))
    np.testing.assert_array_equal(kept, np.where(hot, image, filled))
    assert not found(image, ignore="outliers").any()


@pytest.mark.parametrize("photons", [150, 1000, 20000])
def test_sharp_spots_are_kept_even_among_cosmic_rays(photons):
    spots, rays = scattered(60), scattered(20, 1)
    image = camera(PHOTONS + photons * ndimage.gaussian_filter(spots * 1.0, 0.55)) + 20000 * rays
    np.testing.assert_array_equal(found(image), rays)


@pytest.mark.filterwarnings("ignore:.*fine grain")
@pytest.mark.parametrize(
    "image",
    [
        np.random.default_rng(0).poisson(0.04 * blobs((256, 256))),
        white(np.random.default_rng(0).gamma(np.random.default_rng(1).poisson(0.1 * blobs()), 60), 8),
        white(np.where(np.indices((128, 128))[0] % 16, 0, 200), 5),
        white(data.brick()[:256, :256], 4),
    ],
    ids=["lone photons", "amplified photons", "thin lines", "a photograph"],
)
def test_a_specimen_is_not_taken_for_outliers(image):
    assert not found(image).any()


def test_a_hot_pixel_on_a_punctum_is_found():
    hot = scattered(12)
    puncta = 500 * ndimage.gaussian_filter(hot * (np.arange(128) < 64)[:, None] * 1.0, 1.5)
    np.testing.assert_array_equal(found(camera(8 + puncta) + 450 * hot), hot)


def test_a_radar_point_target_is_kept(denoiser):
    image, targets = np.random.default_rng(0).exponential(CLEAN**2), scattered(10)
    image[targets] *= 1e5
    assert denoiser.apply(image, noise="speckle", passes=1)[targets] == pytest.approx(image[targets], rel=1e-3)


def test_a_movie_shows_hot_pixels_that_one_frame_hides():
    hot = scattered(20)
    movie = camera(np.stack([20 + 10 * blobs(width=10)] * 24)) + 28 * hot
    assert found(movie[0]).sum() < 5
    np.testing.assert_array_equal(found(movie, axes="TYX").all(0), hot)


def test_the_tail_of_the_read_noise_leaves_no_specks(denoiser):
    photons, rng = 1 + 3 * blobs((256, 256), width=8), np.random.default_rng(0)
    image = camera(photons, read=3 * rng.lognormal(0, 0.5, photons.shape))
    restored = denoiser.apply(image, passes=2)
    assert (restored - 100 - 2 * photons).min() > -8
    assert restored.mean() - 100 == pytest.approx(image.mean() - 100, rel=0.002)


def test_any_part_gives_the_same_pixels():
    image = camera(PHOTONS) + 900 * (np.random.default_rng(0).random(CLEAN.shape) < 0.004)
    outliers = ne.estimate_noise(image).outliers().data
    halves = np.concatenate([outliers[:37], outliers[37:]])
    assert halves.sum() > 40
    np.testing.assert_array_equal(halves, np.asarray(outliers))


def test_undersampled_stars_are_known_by_their_number():
    image = camera(PHOTONS + 400 * ndimage.gaussian_filter(scattered(40) * 1.0, 0.4))
    assert not found(image).any()
    assert "--remove outliers" in ne.estimate_noise(image).findings[0][0]


def test_the_end_of_a_thin_line_is_no_track():
    assert not found(camera(PHOTONS) + 600 * np.pad(np.eye(60), 34)).any()


@pytest.mark.parametrize("struck", [0, 1])
@pytest.mark.parametrize("how", ["pair", "repeats"])
def test_a_struck_pixel_is_left_out_of_a_merge(struck, how):
    exposures = camera(np.stack([PHOTONS] * 2))
    exposures[struck, 20, 20] = 900
    first, second = (ne.Stack(each, "YX") for each in exposures)
    stack, repeats, pair = (first, None, second) if how == "pair" else (ne.Stack(exposures, "TYX"), "T", None)
    merged, _ = run_task(merge_if_asked(stack, ne.Settings(merge=True, repeats=repeats), pair, Calibration()))
    assert np.asarray(merged.data)[20, 20] == pytest.approx(exposures[1 - struck, 20, 20], abs=3)


def test_hot_pixels_in_a_recording_of_the_noise_are_no_noise():
    image, recording = white(CLEAN, 5), white(0 * CLEAN, 5, 2) + 900 * scattered(20)
    assert ne.estimate_noise(image, noise_from=recording).channels[0].sigma == pytest.approx(5, rel=0.03)
