"""What a long context promises. The model is trained on a still movie, so it has seen none of what happens here."""

import numpy as np
import pytest
import torch
from scenes import FROM_SCRATCH, blobs, camera, coloured, rmse, spots, white
from scipy import ndimage

import napari_esure as ne
from napari_esure.data.context import SLOT_COUNT
from napari_esure.inference.refits import refit_onsets
from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.gaussian import Gaussian

FRAMES, SHAPE, SIGMA = 60, (64, 64), 10
SCENE = 100 + 40 * blobs(SHAPE, width=1.5)
STILL = np.stack([SCENE] * FRAMES)
PLACES = [(y + 0.3, x + 0.6) for y in (11, 32, 53) for x in (11, 32, 53)]


@pytest.fixture(scope="module")
def model():
    return ne.train(white(STILL, SIGMA), axes="TYX", steps=10, device="cpu")


def restored(model, clean, frames=slice(26, 35), **settings):
    """Always with the same noise."""
    return model.apply_lazily(white(clean, SIGMA), axes="TYX", sigma=SIGMA, passes=1, **settings).data[frames]


def share(images, pattern):
    return (images * pattern).sum((-2, -1)) / np.square(pattern).sum()


@pytest.fixture(scope="module")
def plain(model):
    return restored(model, STILL)


def test_far_frames_help_the_first_and_the_last_too(model):
    for frame in (0, 30, FRAMES - 1):
        far, near = (rmse(restored(model, STILL, frame, context=reach), SCENE) for reach in (None, 3))
        assert far < 0.65 * near


def test_context_bounds_the_frames_that_help(model):
    def leak(distance):
        changed = STILL.copy()
        changed[30 + distance] += coloured(SHAPE, 0, seed=5)
        return rmse(*(restored(model, clean, 30, context=9) for clean in (changed, STILL)))

    assert leak(10) < 0.003 < leak(9)
    alone = model.apply(white(STILL, SIGMA)[30], sigma=SIGMA, passes=1)
    np.testing.assert_allclose(restored(model, STILL, 30, context=0), alone, atol=0.02)


def test_a_model_keeps_the_context_that_it_was_trained_with():
    movie = white(STILL[:4], SIGMA)
    alone = ne.train(movie, axes="TYX", context=0, steps=1)
    assert rmse(alone.apply(movie, axes="TYX", context=3, passes=1), SCENE) < 0.8 * rmse(
        alone.apply(movie, axes="TYX", passes=1), SCENE
    )


@pytest.mark.parametrize("width", [1.5, 3])
def test_an_event_of_one_frame_keeps_its_amplitude_and_its_frame(model, plain, width):
    event, movie = 4 * SIGMA * spots(SHAPE, PLACES, width), STILL.copy()
    movie[30] += event
    kept = share(restored(model, movie) - plain, event)
    assert 0.94 < kept[4] < 1.06
    assert np.abs(np.delete(kept, 4)).max() < 0.03


def test_blinking_molecules_are_bright_when_on_and_dark_when_off():
    is_on = np.random.default_rng(0).random((FRAMES, len(PLACES))) < 0.1
    molecules = np.stack([4 * SIGMA * spots(SHAPE, [place]) for place in PLACES])
    result = ne.denoise(white(STILL + np.tensordot(is_on, molecules, 1), SIGMA), axes="TYX", steps=40, passes=1)
    kept = np.stack([share(result - SCENE, molecule) for molecule in molecules], 1)
    assert kept[is_on].mean() > 0.94
    assert abs(kept[~is_on].mean()) < 0.03


def test_noise_alone_makes_no_events(model):
    photons = 0.02 + 0.2 * blobs(SHAPE, width=6)
    counts = np.random.default_rng(0).poisson(photons, STILL.shape)
    excess = model.apply(counts, axes="TYX", passes=1) - photons
    assert excess.max() < 0.5  # photons
    assert np.count_nonzero(excess > 0.2) < 30


def test_a_peak_that_chance_could_give_is_not_taken_for_an_event(model):
    """Under a matched filter each stands 5.4 standard errors out, as the highest peak of a whole movie may."""
    movie = white(np.full(STILL.shape, 100.0), SIGMA)
    peaks = 5.4 / np.sqrt(np.pi) * SIGMA * spots(SHAPE, [*PLACES, (0, 20), (62, 62)], 1)
    near_peaks = ndimage.maximum_filter(peaks > SIGMA, 5)
    movie[27:34, near_peaks] = 100
    movie[30] += peaks
    assert model.apply(movie, axes="TYX", passes=1, sigma=SIGMA)[30].max() < 100 + 0.2 * SIGMA


def test_a_faint_flash_of_a_whole_cell_is_kept(model, plain):
    flash, movie = 0.9 * SIGMA * (spots(SHAPE, [(32, 32)], 8) > 0.5), STILL.copy()
    movie[30] += flash
    assert share(restored(model, movie) - plain, flash)[4] > 0.8


def test_a_faint_transient_keeps_most_of_its_rise(model):
    cells = spots(SHAPE, PLACES, 2.5)
    trace = np.where(np.arange(FRAMES) >= 28, np.exp((28 - np.arange(FRAMES)) / 12), 0)[:, None, None]
    quiet = np.stack([100 + 30 * cells] * FRAMES)
    change = restored(model, quiet + 0.7 * SIGMA * cells * trace) - restored(model, quiet)
    assert share(change, 0.7 * SIGMA * cells)[3:6].sum() / trace[29:32].sum() > 0.8


def test_bleaching_and_a_stimulus_are_followed(model):
    frames = np.arange(FRAMES)[:, None, None]
    clean = STILL * np.exp(-frames / 150) + (frames >= 30) * 20 * (cell := spots(SHAPE, [(32, 32)], 6))
    error = restored(model, clean, slice(None)) - clean
    assert np.abs(error.mean((1, 2))).max() < 0.06 * SIGMA
    assert np.abs(share(error, 20 * cell)).max() < 0.15


@pytest.mark.parametrize(
    ("own", "others"), [(29, slice(30, None)), (30, np.arange(FRAMES) != 30)], ids=["cut", "stray frame"]
)
def test_other_scenes_lend_nothing(model, own, others):
    movie = STILL.copy()
    movie[others] = other = 100 + 40 * blobs(SHAPE, seed=1, width=1.5)
    assert abs(share(restored(model, movie, own) - SCENE, other - other.mean())) < 0.04


def test_a_moving_vesicle_leaves_no_trail(model, plain):
    path = np.stack([4 * SIGMA * spots(SHAPE, [(y, 32 + 2 * (t - 30)) for y in (11, 32, 53)]) for t in range(FRAMES)])
    change = restored(model, STILL + path)[4] - plain[4]
    assert share(change, path[30]) > 0.75
    assert max(abs(share(change, path[t])) for t in (20, 24, 26, 34, 36)) < 0.05


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")  # in one plane, this scene is nearly as fine as noise
def test_a_model_of_a_movie_serves_a_short_stack_and_a_plane(model):
    movie = white(STILL[:3], SIGMA, 7)
    assert rmse(model.apply(movie, axes="ZYX", passes=1), SCENE) < 0.8 * rmse(model.apply(movie[0], passes=1), SCENE)
    assert rmse(model.apply(movie[0], passes=1), SCENE) < 0.55 * SIGMA


def test_still_speckle_in_a_complex_movie_is_averaged():
    tissue = 4 * (coloured(SHAPE, 0.7, seed=2) + 1j * coloured(SHAPE, 0.7, seed=3))
    movie = white(np.stack([tissue.real] * 24), 1) + 1j * white(np.stack([tissue.imag] * 24), 1, 4)
    assert rmse(ne.denoise(movie, axes="TYX", steps=2, passes=1), tissue) < 1.3 * rmse(movie.mean(0), tissue)


def test_the_error_of_a_movie_is_covered(model):
    photons = (STILL - 95) / 15
    movie = camera(photons)
    error = model.estimate_error(movie, axes="TYX", passes=1)
    assert error.low < rmse(model.apply(movie, axes="TYX", passes=1), 2 * photons + 100) < error.high


def test_a_network_that_never_saw_a_context_keeps_events_too():
    model, movie = ne.train(white(SCENE, SIGMA), **FROM_SCRATCH), STILL[:9].copy()
    movie[4] += (event := 4 * SIGMA * spots(SHAPE, PLACES))
    kept = share(restored(model, movie, slice(3, 6)) - restored(model, STILL[:9], slice(3, 6)), event)
    assert kept[1] > 0.9
    assert kept[[0, 2]].max() < 0.08


@pytest.mark.parametrize("is_cell", [False, True])
def test_a_rise_is_refitted_only_where_other_planes_show_a_structure(is_cell):
    """The network has kept a fifth of a peak, which in an empty field is chance."""
    peak = torch.tensor(spots(SHAPE, [(32, 32)]), dtype=torch.float32)[None, None]
    rest = is_cell * peak
    counts = torch.full((1, SLOT_COUNT, 1, *SHAPE), 8.0)
    neighbours = Neighbours(rest[:, None].expand_as(counts), counts)
    refitted = refit_onsets(rest + 3 * peak, rest + 0.6 * peak, BatchNoise.from_models([[Gaussian(0, 1)]]), neighbours)
    assert float((refitted - rest).max()) == (pytest.approx(3, abs=0.6) if is_cell else pytest.approx(0.6))
