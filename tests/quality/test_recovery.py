"""The reported limits, against what becomes of spots and transients that are in the scene from the start."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scenes import blobs, camera, coloured, complex_noise, moving, spots, white
from scipy import ndimage
from script import run

import napari_esure as ne
from napari_esure.events import run_task
from napari_esure.quality.assessment import assess, choose_batch_effort, combine_errors
from napari_esure.quality.recovery.curve import RecoveryCurve, Trials
from napari_esure.quality.recovery.size import measure_axial_sigma, measure_spot_sigma
from napari_esure.quality.recovery.transients import _find_blobs
from napari_esure.quality.sure import ReadWindow, measure_terms

pytestmark = pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")

PITCH = 16
PLACES = [(row + 0.3, column - 0.2) for row in range(8, 192, PITCH) for column in range(8, 192, PITCH)]
LATTICE = spots((192, 192), PLACES, width=1.3)


def get_verdict(denoiser, image, **options):
    (verdict,) = ne.examine(denoiser, image, passes=1, **options).verdicts
    return verdict


def measure_lattice(image):
    """The sum in the spots' discs, less the background between them."""
    return image[LATTICE > 0.03].mean() - image[LATTICE < 0.001].mean()


@pytest.mark.parametrize(
    "record",
    [
        lambda scene: white(scene, 5),
        lambda scene: camera(scene + 2, gain=1, offset=0, read=1),
        lambda scene: scene + 5 * coloured(scene.shape, 0.6),
    ],
    ids=["white", "photons", "correlated"],
)
def test_spots_well_under_the_limit_are_dimmed_and_those_over_it_are_not(denoiser, record):
    sparse = spots((192, 192), PLACES[::7], width=1.3)
    noise_from = record(np.zeros((192, 192)))
    options = {} if abs(noise_from.mean() - 2) < 0.5 else {"noise_from": noise_from}
    limit = get_verdict(denoiser, record(60 * sparse), **options).reliable_above["spots"]
    faint, bright = (
        measure_lattice(denoiser.apply(record(scene), passes=1, **options)) / measure_lattice(scene)
        for scene in (limit / 2 * LATTICE, limit * 1.5 * LATTICE)
    )
    assert faint < 0.85
    assert bright > 0.9


def test_the_rounds_of_a_small_image_share_a_call_of_the_network(denoiser, noisy, network_calls):
    restoration = run_task(denoiser.prepare(ne.Stack(noisy[:48, :48], "YX"), passes=1))
    result = run_task(restoration.compute())

    def measure(block_pixels):
        (predictor,) = restoration.make_predictors()
        predictor.size = replace(predictor.size, pixels=block_pixels)
        network_calls.clear()
        (assessment,) = run_task(assess([predictor], result=result, with_error=False))
        return assessment.recovery["spots"].limit, len(network_calls)

    limit_together, calls_together = measure(block_pixels=10**6)
    limit_apart, calls_apart = measure(block_pixels=1)
    assert (calls_together, calls_apart) == (1, 6)
    assert limit_together == pytest.approx(limit_apart, rel=1e-3)


def test_the_limit_is_in_the_image_s_units_and_falls_with_the_strength(denoiser, noisy):
    limit = get_verdict(denoiser, noisy).reliable_above["spots"]
    assert get_verdict(denoiser, 1000 + 7 * noisy).reliable_above["spots"] == pytest.approx(7 * limit, rel=0.05)
    assert get_verdict(denoiser, noisy, strength=0.3).reliable_above["spots"] < 0.8 * limit


def test_a_bright_background_gets_a_limit_of_its_own(denoiser):
    photons = np.where(blobs((192, 192), width=16) > 0.9, 400, 4) * (1 + 0.2 * blobs((192, 192), seed=3))
    assert "on the brightest background" in get_verdict(denoiser, camera(photons)).text
    assert "on the brightest background" not in get_verdict(denoiser, white(photons, 5)).text


def make_cells(side):
    y, x = np.indices((side, side))
    centres = np.indices((4, 4)).reshape(2, -1).T * 18 + 8.5 + np.random.default_rng(0).uniform(-3, 3, (16, 2))
    return ndimage.gaussian_filter(sum(1.0 * (np.hypot(y - row, x - column) < 4) for row, column in centres), 0.8)


def test_transients_well_under_the_limit_are_dimmed_and_those_over_it_are_not(denoiser):
    cells = make_cells(72)
    at_rest = np.tile(2 + 6 * cells, (70, 1, 1))
    limit = get_verdict(denoiser, camera(at_rest, gain=1, read=1), axes="TYX").reliable_above["transients"]

    def measure_rise(movie):
        return movie[30:33, cells > 0.6].mean() - movie[20:27, cells > 0.6].mean()

    time_course = np.where(np.arange(70) >= 30, np.exp((30 - np.arange(70)) / 5), 0)[:, None, None]
    some_cells = cells * ((np.indices(cells.shape) // 18).sum(0) % 2)
    faint, bright = (
        measure_rise(denoiser.apply(camera(scene, gain=1, read=1), axes="TYX", passes=1)) / measure_rise(scene)
        for scene in (at_rest + amplitude * time_course * some_cells for amplitude in (limit / 3, limit * 2))
    )
    assert faint < 0.85
    assert bright > 0.88


def test_the_targets_follow_the_motion_and_a_movie_keeps_fainter_spots_than_one_frame(denoiser):
    scene = 60 * blobs((128, 128), width=2)
    shifts = np.random.default_rng(0).normal(0, 2, (24, 2))
    still, shaken = (white(moving(scene, scale * shifts, 96), 10) for scale in (0, 1))
    single = get_verdict(denoiser, still[0]).reliable_above["spots"]
    for movie in (still, shaken):
        verdict = get_verdict(denoiser, movie, axes="TYX")
        assert verdict.reliable_above["spots"] < 0.7 * single
        assert "Steady spots" in verdict.text


def test_a_volume_has_no_transients(denoiser):
    beads = ndimage.gaussian_filter(1.0 * (np.random.default_rng(0).random((12, 96, 96)) < 1e-4), 1.5)
    verdict = get_verdict(denoiser, white(5000 * beads, 10), axes="ZYX")
    assert list(verdict.reliable_above) == ["spots"]
    assert 5 < verdict.reliable_above["spots"] < 30


def test_missing_pixels_are_passed_over(denoiser):
    whole = white(100 * blobs((192, 192)), 10)
    holed = whole.copy()
    holed[:70] = holed[100, ::30] = np.nan
    limits = [get_verdict(denoiser, image).reliable_above["spots"] for image in (whole, holed)]
    assert limits[1] == pytest.approx(limits[0], rel=0.35)


@pytest.mark.parametrize("kind", ["colour", "complex"])
def test_images_of_several_components_have_a_limit(kind):
    clean = 100 * blobs((128, 128), width=8)
    image = (
        white(np.dstack([clean, clean.T, 100 - clean]), 10)
        if kind == "colour"
        else clean + 10 * complex_noise(clean.shape)
    )
    axes = "YXS" if kind == "colour" else "YX"
    verdict = get_verdict(ne.train(image, axes=axes, steps=1), image, axes=axes)
    assert 5 < verdict.reliable_above["spots"] < 60


@pytest.mark.parametrize(("side", "has_limit"), [(8, False), (64, True)])
def test_only_a_tiny_image_has_no_limit(denoiser, noisy, side, has_limit):
    assert bool(get_verdict(denoiser, noisy[:side, :side], sigma=10).reliable_above) == has_limit


def test_the_script_gives_the_limit_as_json(tmp_path, model_path, noisy, denoiser):
    np.save(tmp_path / "in.npy", noisy)
    done = run("apply", model_path, tmp_path / "in.npy", "-o", tmp_path / "out.npy", "--passes", 1, "--json")
    (channel,) = json.loads(done.stdout)["channels"]
    assert channel["reliable_above"] == pytest.approx(get_verdict(denoiser, noisy).reliable_above)


@pytest.mark.parametrize("width", [0.9, 1.3, 2.2])
def test_the_size_of_the_finest_detail_is_that_of_its_spots(width):
    image = spots((192, 192), PLACES[::5], width) + 3 * blobs((192, 192), width=25)
    assert measure_spot_sigma([image[None]]) == pytest.approx(width, rel=0.15)


def test_the_length_of_the_detail_along_z_is_that_of_its_spots():
    volume = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(12, 1, 192, 192)), (1.2, 0, 1.5, 1.5))
    assert measure_axial_sigma(volume[5], volume[6]) == pytest.approx(1.2, rel=0.1)


@pytest.mark.parametrize(("top", "limit"), [(1.0, 3 * 6), (0.8, None)])
def test_the_limit_is_where_the_curve_reaches_90_percent(top, limit):
    snr = np.geomspace(0.5, 20, 600)
    kept = white(top / (1 + (2 / snr) ** 2), 0.1)
    curve = RecoveryCurve.fit([Trials(snr, kept)], noise=np.full(10, 3.0), width=3.0)
    assert curve.limit == (limit and pytest.approx(limit, rel=0.12))


@pytest.mark.parametrize("corner", [(10, 10), (80, 150), (200, 70)])
def test_a_small_sample_finds_the_one_cell_of_a_sparse_field(denoiser, corner):
    scene = np.full((256, 256), 3.0)
    scene[corner[0] : corner[0] + 30, corner[1] : corner[1] + 30] = 150 * blobs((30, 30), width=1.2)
    noisy = camera(scene, gain=1, offset=0, read=1)
    restoration = run_task(denoiser.prepare(ne.Stack(noisy, "YX"), passes=1))
    small, whole = (
        combine_errors(run_task(restoration.assess(effort=effort))) for effort in (choose_batch_effort(noisy.size), 1)
    )
    assert small.value == pytest.approx(whole.value, rel=0.25)


def test_the_windows_of_a_small_sample_share_the_network_and_keep_their_own_terms(denoiser, network_calls):
    noisy = camera(100 * spots((256, 256), [(40, 40), (200, 100)], width=20), gain=1, offset=0, read=1)
    (predictor,) = run_task(denoiser.prepare(ne.Stack(noisy, "YX"), passes=1)).make_predictors()
    run_task(assess([predictor], effort=choose_batch_effort(noisy.size), with_recovery=False))
    assert len(network_calls) == 3  # for the result, and with and without the probe
    assert network_calls[0][0] > 1

    boxes = np.s_[0:64, 0:64], np.s_[128:192, 192:256]
    windows = [ReadWindow([()], box, predictor.analysis.channel.inspect_planes([()], box)) for box in boxes]
    for window, together in zip(windows, measure_terms(predictor, windows), strict=True):
        (alone,) = measure_terms(predictor, [window])
        np.testing.assert_allclose(together.network.restored, alone.network.restored, atol=1e-3)
        assert together.propagated.mean() == pytest.approx(alone.propagated.mean(), rel=0.5)


def test_the_ripples_around_a_few_cells_are_not_taken_for_structures():
    image = spots((96, 96), [(30, 30), (60, 70)], width=3) + 0.02 * blobs((96, 96), width=1.5)
    assert [(row, column) for row, column, _ in sorted(_find_blobs(image, noise=0.3))] == [(30, 30), (60, 70)]
