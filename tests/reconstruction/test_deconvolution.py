import json
import re
from functools import partial

import numpy as np
import pytest
import tifffile
import torch
from scenes import blobs, blurred, camera, complex_noise, gaussian_psf, rmse, spots, white
from scipy import ndimage, signal
from script import run

import napari_esure as ne
from napari_esure.events import Notice, run_task
from napari_esure.inference.predictor import Predictor
from napari_esure.io.writing import load_into_memory
from napari_esure.networks.model import load_starting_model
from napari_esure.reconstruction import solver
from napari_esure.reconstruction.choice import choose_reconstruction
from napari_esure.reconstruction.deconvolution import convolution, tiling
from napari_esure.reconstruction.deconvolution.offset import estimate_offset
from napari_esure.reconstruction.solver import Solver

PSF, CLEAN = gaussian_psf((1.8, 1.8), 8), 100 * blobs((48, 48))
BEADS = 0.3 + 600 * spots((80, 80), np.random.default_rng(0).uniform(5, 75, (14, 2)), 1)
CELLS = 0.5 + 60 * blobs((80, 80), width=2) ** 4
OPTICS = {"na": 1.0, "wavelength": 520, "immersion": "water", "pixel_size": 0.12, "z_step": 0.4}


def solved(image, axes="YX", psf=None, **settings):
    """And the plan, and what the run said."""
    job, events = choose_reconstruction(ne.Stack(image, axes), ne.ReconstructionSettings(steps=1, **settings), psf), []
    result = run_task(load_into_memory(run_task(job.prepare(), events.append)), events.append).data
    return result, job.solvers[0].plan, " ".join(event.text for event in events if isinstance(event, Notice))


def richardson_lucy(counts, iterations):
    x = np.full(counts.shape, counts.mean())
    for _ in range(iterations):
        yield (x := x * blurred(counts / blurred(x, PSF), PSF))


@pytest.mark.parametrize("shape", [(72, 80), (8, 48, 48)])
def test_it_beats_the_blurred_image(shape):
    """A box leaves gaps in the spectrum, so it takes rounds to do as well as this."""
    clean, psf = 100 * (blobs(shape, width=3) > 0.5), np.ones((3, 5, 5)[-len(shape) :])
    soft = blurred(clean, psf)
    assert rmse(ne.reconstruct(white(soft, 2), psf=psf, steps=2), clean) < 0.6 * rmse(soft, clean)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_on_cells_it_beats_richardson_lucy_at_its_best_iteration(seed):
    counts = np.random.default_rng(seed).poisson(blurred(CELLS, PSF))
    assert rmse(solved(counts, psf=PSF)[0], CELLS) < 0.97 * min(rmse(x, CELLS) for x in richardson_lucy(counts, 100))


def test_it_stops_by_itself_on_beads():
    """The ratio to Richardson-Lucy varies much with the draw for so few beads; this one is ahead."""
    counts = np.random.default_rng(1).poisson(blurred(BEADS, PSF))
    result, plan, said = solved(counts, psf=PSF)
    assert rmse(result, BEADS) < 0.9 * min(rmse(x, BEADS) for x in richardson_lucy(counts, 250))
    assert f"stops after {plan.iterations} iterations, smoothed" in said
    assert result.min() >= -1e-5
    assert result.sum() == pytest.approx(counts.sum(), rel=1e-3)


def test_fewer_photons_stop_it_sooner_and_the_denoiser_helps(monkeypatch):
    scene = 0.2 + blobs((96, 96), width=1.5)
    (dim, sooner, _), (_, later, _) = (solved(camera(n * blurred(scene, PSF)), psf=PSF) for n in (10, 3000))
    assert sooner.iterations < later.iterations
    monkeypatch.setattr(Predictor, "run", lambda self, *block: self.reader.read(*block)[0].standard)
    raw = solved(camera(10 * blurred(scene, PSF)), psf=PSF, iterations=3 * sooner.iterations)[0]
    monkeypatch.undo()
    denoised = solved(camera(10 * blurred(scene, PSF)), psf=PSF, iterations=3 * sooner.iterations)[0]
    assert max(rmse(each, 20 * scene + 100) for each in (dim, denoised)) < 0.95 * rmse(raw, 20 * scene + 100)


@pytest.mark.parametrize(("offset", "least"), [(None, 94), (100, 99.999)])
def test_it_stays_above_the_camera_s_offset(offset, least):
    result, _, said = solved(image := camera(blurred(BEADS, PSF)), psf=PSF, offset=offset)
    assert least < result.min() < 101
    assert result.mean() == pytest.approx(image.mean(), rel=1e-4)
    assert rmse(result, 2 * BEADS + 100) < 0.25 * rmse(image, 2 * BEADS + 100)
    assert ("measured" if offset is None else "given") in said


def test_an_offset_above_the_data_is_refused():
    with pytest.raises(ne.InputError, match="above the light"):
        solved(camera(blurred(BEADS, PSF)), psf=PSF, offset=1000)


@pytest.fixture(scope="module")
def specimen():
    """Through a widefield microscope. There is nothing above or below these 20 planes."""
    truth = 3000 * ndimage.gaussian_filter(1.0 * (np.random.default_rng(0).random((20, 48, 48)) < 0.003), (0.6, 1, 1))
    psf = choose_reconstruction(ne.Stack(truth, "ZYX"), ne.ReconstructionSettings(**OPTICS)).psf().data
    mirrored = np.pad(truth, [(0, 0), (47, 47), (47, 47)], "symmetric")
    return truth, signal.fftconvolve(mirrored, psf * len(psf) / 20, "same")[:, 47:-47, 47:-47].clip(0)


def test_the_optics_are_enough_for_a_widefield_stack(specimen):
    truth, photons = specimen
    result = ne.reconstruct(camera(5 * photons), axes="ZYX", iterations=60, steps=1, **OPTICS)
    assert rmse(result, 10 * truth + 100) < 0.5 * rmse(photons, truth) * 10


def test_light_from_beyond_the_stack_does_not_brighten_its_ends(specimen, monkeypatch):
    def ends():
        result = ne.reconstruct(camera(5 * specimen[1][6:14]), axes="ZYX", iterations=40, steps=1, **OPTICS) - 100
        return result[[0, -1]].mean() / result[1:-1].mean() / (truth[[0, -1]].mean() / truth[1:-1].mean())

    truth = specimen[0][6:14]
    excess = ends() - 1
    monkeypatch.setattr(convolution, "OUTER_PLANES", 0)
    assert abs(excess) < 0.8 * (ends() - 1)


def test_tiles_leave_no_seams(monkeypatch):
    image = camera(blurred(30 * blobs((40, 400), width=2), PSF))
    whole = solved(image, psf=PSF, iterations=10)[0]
    monkeypatch.setattr(tiling, "MAX_TILE_SIDE", 160)
    tiled = solved(image, psf=PSF, iterations=10)[0]
    assert 0 < np.sqrt(np.mean((tiled - whole) ** 2, 0))[:-32].max() < 0.8  # in any column; σ is 8


def test_saturation_is_told_and_brightens_nothing_else():
    image = camera(blurred(15 + 8000 * spots((64, 96), [(30, 20)], 4), PSF))
    (whole, *_), (clipped, _, said) = (solved(each, psf=PSF, iterations=20) for each in (image, image.clip(0, 4095)))
    assert clipped[:, 60:].mean() == pytest.approx(whole[:, 60:].mean(), abs=1)
    assert "saturated" in said


def test_saturated_pixels_are_at_least_as_bright():
    truth = 15 + 4000 * spots((64, 64), [(20, 20), (40, 44)], 1.5)
    result, _, said = solved(camera(blurred(truth, PSF)).clip(0, 2500).round(), psf=PSF)
    assert result.max() == pytest.approx(2 * truth.max(), rel=0.25)
    assert "saturated" in said
    assert "saturated" not in solved(np.random.default_rng(0).poisson(0.1 * blobs((48, 48))), psf=PSF, iterations=2)[2]


def test_the_estimate_offset_does_not_cut_into_a_background_of_five_photons():
    for seed in range(8):
        photons = blurred(5 + 100 * blobs((64, 64), seed, 2), PSF)
        assert (
            estimate_offset(ne.estimate_noise(camera(photons, seed=seed)).channels[0], 2 * photons + 100, is_light=True)
            < 110
        )


def test_an_empty_background_is_the_offset_whatever_the_read_noise():
    assert solved(camera(blurred(BEADS, PSF), read=20), psf=PSF)[0].min() > 85


def test_a_small_shadow_in_an_even_glow_is_deepened():
    image = camera(blurred(truth := 400 - 380 * spots((200, 200), [(90, 90)], 1.5), PSF))
    assert solved(image, psf=PSF)[0][90, 90] < 2 * blurred(truth, PSF)[90, 90] + 100 - 20


def test_a_psf_that_does_not_fit_is_told_or_refused():
    image = camera(blurred(30 * BEADS, PSF))
    assert "does not fit" not in solved(image, psf=PSF)[2]
    assert "does not fit" in solved(image, psf=gaussian_psf((2.3, 2.3), 8))[2]
    with pytest.raises(ne.InputError, match="--bead"):
        solved(image, psf=np.pad(PSF, 20) + PSF.max() / 10)


def test_a_result_that_misses_the_raw_data_is_told(monkeypatch):
    noisy = np.random.default_rng(0).poisson(blurred(CELLS, PSF))
    assert "raw data" not in solved(noisy, psf=PSF)[2]
    # A denoiser that takes half of the contrast leaves data that the solver fits well.
    denoise = Predictor.run
    monkeypatch.setattr(Predictor, "run", lambda *given: 0.5 * denoise(*given))
    assert "misses the raw data" in solved(noisy, psf=PSF)[2]


def test_each_frame_of_a_fading_movie_is_solved_with_its_own_noise():
    clean = np.multiply.outer([1, 0.9, 0.2, 0.02], 5 + 300 * blobs((64, 64), width=2))
    noisy = np.random.default_rng(0).poisson([blurred(frame, PSF) for frame in clean])
    result, _, said = solved(noisy, "TYX", PSF)
    assert "T 0 to 1" in said
    assert [float(gain) for gain in re.findall(r"variance = (\S+) ×", said)] == pytest.approx([1, 1, 1], rel=0.15)
    assert all(
        rmse(after, true) < 0.7 * rmse(before, true) for after, before, true in zip(result, noisy, clean, strict=True)
    )


def test_a_noisy_position_does_not_blur_the_others():
    clean = 100 * np.array([blobs((64, 64), seed, 2) for seed in range(3)])
    noisy = white(np.array([blurred(each, PSF) for each in clean]), np.reshape([1, 30, 1], (3, 1, 1)))
    result = solved(noisy, "QYX", PSF)[0]
    assert rmse(result[::2], clean[::2]) < 0.5 * rmse(noisy[::2], clean[::2])
    assert rmse(result[1], clean[1]) < 0.6 * rmse(noisy[1], clean[1])


def test_a_hot_pixel_is_not_amplified():
    image = camera(blurred(scene := 5 + 30 * blobs((64, 64)), PSF))
    image[30, 30] = 4000
    assert np.abs(solved(image, psf=PSF)[0] - 2 * scene - 100).max() < 25


def test_complex_data_keep_their_phase():
    clean, psf = 100 * (blobs((64, 64), width=3) > 0.5) * np.exp(2j), np.ones((5, 5))
    soft = blurred(np.abs(clean), psf) * np.exp(2j)
    assert rmse(ne.reconstruct(soft + 2 * complex_noise(soft.shape), psf=psf, steps=1), clean) < 0.7 * rmse(soft, clean)


def test_padding_is_not_deconvolved():
    clean, psf = 100 * blobs((64, 64)) + 500, np.ones((5, 5))
    image = white(blurred(clean, psf), 2)
    image[:, :15] = 0
    sharp = ne.reconstruct(np.stack([image, 0 * image]), axes="CYX", psf=psf, steps=1)
    assert not sharp[0, :, :15].any()
    assert not sharp[1].any()
    assert rmse(sharp[0, :, 15:], clean[:, 15:]) < 3


def test_no_data_are_left_out(tmp_path):
    image = white(ndimage.uniform_filter(CLEAN, 3), 2).astype(np.float32)
    image[30, 30] = -9999
    tifffile.imwrite(tmp_path / "a.tif", image, extratags=[(42113, 2, 0, "-9999", True)])
    result, known = ne.reconstruct(tmp_path / "a.tif", psf=np.ones((3, 3)), steps=1), image != -9999
    assert (result[30, 30], rmse(result[known], CLEAN[known]) < 2) == (-9999, True)


def test_the_regulariser_smooths(monkeypatch):
    monkeypatch.setattr(solver, "load_starting_model", partial(load_starting_model, from_scratch=True))
    monkeypatch.setattr(solver, "LEARNING_RATE", 0.01)
    results = (ne.reconstruct(white(CLEAN, 10), psf=np.ones((1, 1)), steps=12, regulariser=each) for each in (0, 1000))
    free, held = (np.abs(np.diff(result)).mean() for result in results)
    assert held < 0.98 * free


def test_the_script_takes_a_wavelength_for_each_channel_of_a_time_series(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = camera(blurred(BEADS[:48, :48], PSF) * np.reshape([1, 2], (2, 1, 1, 1)) * np.ones((3, 1, 1)))
    ne.write_stack("in.tif", ne.Stack(image.astype("f4"), "TCYX", {"Y": 0.06, "X": 0.06}))
    words = "reconstruct", "in.tif", "--iterations", 15, "--steps", 1, "--json"
    done = run(*words, "--na", 1, "--wavelength", 500, 0, 600, "-o", "out.tif", "--save-psf", "psf.tif")
    assert "NA 1, emission at 600 nm, at 60 × 60 nm" in done.stderr
    assert json.loads(done.stdout)["iterations"] == [15, 15]
    result = ne.open_stack("out.tif").data[:]
    np.testing.assert_array_equal(result[:, 1], image[:, 1].astype("f4"))
    assert (result[:, ::2].max((2, 3)) > 1.5 * image[:, ::2].max((2, 3))).all()
    assert run(*words, "--psf", "psf.tif", "-o", "again.tif").exit_code == 0
    assert rmse(ne.open_stack("again.tif").data[:][:, ::2], result[:, ::2]) < 0.3 * rmse(image, result)
    assert "input" in run(*words, "--psf", "psf.tif", "-o", "b.tif", "--save-psf", "in.tif", "--overwrite").stderr


def test_a_folder_goes_on_past_a_failure_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, scale in (("a", {"Y": 0.06, "X": 0.06}), ("b", {}), ("c", {"Y": 0.07, "X": 0.07})):
        ne.write_stack(f"in/{name}.tif", ne.Stack(camera(blurred(BEADS[:48, :48], PSF)).astype("u2"), "YX", scale))
    words = "reconstruct", "in", "-o", "out", "--wavelength", 500, "--steps", 1, "--iterations", 10, "--na"
    assert "b.tif does not give its voxel size" in run(*words, 1).stderr
    assert ne.open_stack("out/c.tif").data[:].max() > 1.3 * ne.open_stack("in/c.tif").data[:].max()
    assert "2 of the results were there already" in run(*words, 1).stderr
    assert "a.tif exists" in run(*words, 1.1).stderr


@pytest.mark.cuda
def test_a_card_gives_the_processor_s_result(specimen):
    image = camera(5 * specimen[1])
    results = [
        ne.reconstruct(image, axes="ZYX", iterations=20, steps=1, device=each, **OPTICS) for each in ("cpu", "cuda")
    ]
    assert rmse(*results) < 0.05 * results[0].std()


def test_it_goes_on_with_smaller_tiles_when_memory_runs_out(monkeypatch):
    def cramped(solver, problem):
        if problem.y.shape[-1] > most:
            raise torch.OutOfMemoryError
        return solve(solver, problem)

    image = camera(blurred(20 + 200 * blobs((48, 300), width=2), PSF))
    whole = solved(image, psf=PSF, iterations=5)[0]
    solve, most = Solver.solve, 200
    monkeypatch.setattr(Solver, "solve", cramped)
    tiled, _, said = solved(image, psf=PSF, iterations=5)
    assert "smaller tiles" in said
    assert rmse(tiled, whole) < 0.02 * whole.std()
    most = 100
    with pytest.raises(torch.OutOfMemoryError):
        solved(image, psf=PSF, iterations=5)
