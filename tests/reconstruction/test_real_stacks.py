"""Deconvolution where the PSF is aberrated or untidy, and what a run leaves on record."""

import json

import numpy as np
import pytest
import tifffile
from scenes import blobs, blurred, camera, gaussian_psf, rmse, spots, white
from scipy import ndimage, signal
from script import run

import napari_esure as ne
from napari_esure.data.optics import Optics
from napari_esure.events import Notice, run_task
from napari_esure.io.records import read_record
from napari_esure.reconstruction.choice import choose_reconstruction
from napari_esure.reconstruction.deconvolution import convolution, job
from napari_esure.reconstruction.deconvolution.aberration import Aberration
from napari_esure.reconstruction.deconvolution.diffraction import compute_psf
from napari_esure.reconstruction.deconvolution.resampling import fit_to_image

OPTICS = {"na": 1.2, "wavelength": 520, "immersion": 1.515, "pixel_size": 0.15, "z_step": 0.35}
PSF = gaussian_psf((1.8, 1.8), 8)
POINTS = 5 + 2000 * spots((80, 80), np.random.default_rng(0).uniform(8, 72, (14, 2)), 1)
IMAGE = camera(blurred(POINTS, PSF))


def propagate(sample_index, depth, na=1.2, half_depth=16, half_side=40):
    """A PSF by Fourier transforms of a square pupil, unlike ours. Its planes run into the specimen."""
    aperture = 0.52 * np.hypot(*np.meshgrid(*[np.fft.fftfreq(384, 0.075)] * 2))
    is_passed = aperture < min(na, sample_index)
    in_sample, in_oil = (np.sqrt((index**2 - aperture**2).clip(0)) for index in (sample_index, 1.515))

    def pupil(z):
        return is_passed * np.exp(2j * np.pi / 0.52 * (depth * in_sample - z * in_oil))

    focus = max(np.linspace(depth, 2 * depth, 200), key=lambda z: abs(pupil(z).sum()))
    planes = [abs(np.fft.ifft2(pupil(focus + 0.35 * step))) ** 2 for step in range(-half_depth, half_depth + 1)]
    binned = ndimage.convolve(np.fft.fftshift(planes, (1, 2)), np.outer([1, 4, 1], [1, 4, 1])[None])[:, ::2, ::2]
    middle = slice(96 - half_side, 97 + half_side)
    return binned[:, middle, middle] / binned.sum((1, 2)).max() / half_depth


def image_of(truth, psf, margin=16):
    field = (slice(None), slice(margin, -margin), slice(margin, -margin))
    return camera(signal.fftconvolve(truth, psf, "same")[field].clip(0)), truth[field]


def make_puncta(seed=0):
    has_point = np.random.default_rng(seed).random((16, 80, 80)) < 0.002
    has_point[:2] = has_point[-2:] = False
    return 2 + 4e4 * ndimage.gaussian_filter(1.0 * has_point, (0.6, 1, 1))


def error_after_scaling(result, truth):
    return rmse(np.polyval(np.polyfit(result.ravel(), truth.ravel(), 1), result), truth)


def solve(image, psf=None, **settings):
    """Return the result, and what the run said."""
    stack = ne.Stack(image, "ZYX"[-image.ndim :])
    events = []
    chosen = choose_reconstruction(stack, ne.ReconstructionSettings(steps=1, **settings), psf)
    result = run_task(chosen.prepare(), events.append).data[...]
    return result, " ".join(event.text for event in events if isinstance(event, Notice))


@pytest.mark.parametrize(("sample_index", "depth"), [(1.33, 8), (1.45, 20), (1.15, 3)])
def test_a_mismatched_medium_gives_the_psf_of_a_propagated_pupil(sample_index, depth):
    optics = Optics(1.2, 520, 1.515, "widefield")
    ours = compute_psf(optics, (0.35, 0.15, 0.15), (13, 41, 41), Aberration(sample_index, depth))
    theirs = propagate(sample_index, depth)
    assert np.abs(ours / ours.max() - theirs / theirs.max()).max() < 0.08
    assert np.abs(ours[::-1] / ours.max() - theirs / theirs.max()).max() > 0.12


@pytest.mark.parametrize(("direction", "words"), [(1, "away from the coverslip"), (-1, "towards the coverslip")])
def test_with_a_given_depth_the_direction_of_z_is_found(direction, words):
    image, _ = image_of(make_puncta(), propagate(1.33, 8)[::direction])
    assert words in solve(image, sample_index=1.33, depth=8, iterations=1, **OPTICS)[1]


def test_an_aberration_that_is_not_given_is_fitted():
    image, truth = image_of(make_puncta(), propagate(1.33, 8))
    fitted, said = solve(image, iterations=80, **OPTICS)
    perfect, _ = solve(image, depth=0, iterations=80, **OPTICS)
    assert "waves of spherical aberration" in said
    assert error_after_scaling(fitted, truth) < 0.85 * error_after_scaling(perfect, truth)


@pytest.mark.parametrize(("na", "words"), [(1.2, "show no aberration"), (1.0, "effective NA of 1.0")])
def test_the_haze_is_fitted_and_a_perfect_psf_is_left_alone(na, words):
    image, _ = image_of(make_puncta(), propagate(1.515, 0, na))
    assert words in solve(image, iterations=1, **OPTICS)[1]


def test_a_depth_needs_the_specimen_s_index():
    with pytest.raises(ne.InputError, match=r"sample.index"):
        ne.ReconstructionSettings(depth=5)


def test_light_from_beside_the_field_is_not_taken_for_the_specimen_s(monkeypatch):
    truth = make_puncta()
    truth[6:10, :, :13] += 3000
    image, truth = image_of(truth, propagate(1.515, 0))
    error = error_after_scaling(solve(image, depth=0, iterations=60, **OPTICS)[0], truth)
    monkeypatch.setattr(convolution, "OUTER_PIXELS", 1)
    assert error < 0.85 * error_after_scaling(solve(image, depth=0, iterations=60, **OPTICS)[0], truth)


def test_a_punctum_in_the_haze_of_a_bright_body_survives_a_psf_with_too_much_haze(monkeypatch):
    z, y, x = np.indices((16, 80, 80))
    truth = 40000.0 * (np.hypot(2 * (z - 8), np.hypot(y - 40, x - 34)) < 9)
    truth[8] += 9000 * spots((80, 80), [(40, 52)], 1)
    image, _ = image_of(truth, propagate(1.515, 0, na=0.8))

    def contrast(volume):
        return volume[8, 23:26, 35:38].max() - np.median(volume[8, 19:30, 31:42])

    assert contrast(solve(image, depth=0, iterations=60, **OPTICS)[0]) > 0.6 * contrast(image)
    monkeypatch.setattr(job, "keep_unexplained_detail", lambda result, *_: result)
    assert contrast(solve(image, depth=0, iterations=60, **OPTICS)[0]) < 0.2 * contrast(image)


def test_a_psf_that_is_too_wide_is_told_although_it_fits_closely():
    image = camera(blurred(20 + 1000 * blobs((96, 96), width=2) ** 4, PSF))
    assert "too wide" in solve(image, gaussian_psf((2.2, 2.2), 10))[1]
    assert "too wide" not in solve(image, PSF)[1]


@pytest.mark.filterwarnings("ignore::napari_esure.DenoisingWarning")
def test_one_very_bright_point_does_not_get_a_good_psf_refused():
    scene = 5 + 60 * blobs((80, 80), width=2) ** 4
    image = camera(blurred(scene, PSF) + 3e4 * spots((80, 80), [(15, 15)], 0.7))
    result, _ = solve(image, PSF)
    assert rmse(result[30:], 2 * scene[30:] + 100) < rmse(image[30:], 2 * scene[30:] + 100)


def sampled_gaussian(size, sigma, centre):
    line = np.exp(-((np.arange(size) - centre) ** 2) / (2 * sigma**2))
    return np.outer(line, line)


@pytest.mark.parametrize(
    ("psf", "step"),
    [
        pytest.param(sampled_gaussian(33, 1.8, 21), 0.1, id="off centre"),
        pytest.param(sampled_gaussian(32, 1.8, 15.5), 0.1, id="even, between pixels"),
        pytest.param(sampled_gaussian(32, 1.8, 16), 0.1, id="even, on a pixel"),
        pytest.param(sampled_gaussian(41, 3.565, 20), 0.05, id="finer"),
        pytest.param(sampled_gaussian(15, 1.2, 7), 0.15, id="coarser"),
    ],
)
def test_a_psf_file_gives_what_a_tidy_one_does(psf, step):
    image = ne.Stack(IMAGE, "YX", {"Y": 0.1, "X": 0.1})
    tidy = ne.reconstruct(image, psf=PSF, iterations=20, steps=1)
    result = ne.reconstruct(image, psf=ne.Stack(psf, "YX", {"Y": step, "X": step}), iterations=20, steps=1)
    assert rmse(result, tidy) < 0.1 * rmse(IMAGE, tidy)


def test_a_noisy_psf_between_pixels_gains_no_pedestal():
    psf = fit_to_image(white(sampled_gaussian(64, 1.8, 31.5), 0.01), np.ones(2))
    assert psf[24:41, 24:41].sum() == pytest.approx(1, abs=0.08)


def test_a_hot_pixel_is_not_the_centre_of_a_psf():
    psf = sampled_gaussian(21, 1.8, 12)
    psf[3, 4] = 1.5
    centred = fit_to_image(psf, np.ones(2))
    assert centred[len(centred) // 2, len(centred) // 2] == 1


@pytest.mark.parametrize(
    "places", [[(4, x) for x in range(1, 9)], [(1, 1), (2, 1), (3, 1), (4, 2), (5, 3), (5, 4), (5, 5), (4, 6), (3, 7)]]
)
def test_the_trace_of_a_motion_is_left_as_it_is(places):
    psf = np.zeros((9, 9))
    psf[tuple(np.transpose(places))] = 1
    np.testing.assert_array_equal(fit_to_image(psf, np.ones(2)), psf)


def test_a_saved_psf_is_used_as_it_was():
    psf = compute_psf(Optics(1.2, 520, 1.515, "widefield"), (0.35, 0.15, 0.15), (9, 21, 21), Aberration(1.33, 15))
    np.testing.assert_array_equal(fit_to_image(psf, np.ones(3)), psf)


def test_a_placeholder_of_a_calibration_is_named():
    with pytest.raises(ne.InputError, match="too unlike"):
        ne.reconstruct(ne.Stack(IMAGE, "YX", {"Y": 1, "X": 1}), psf=ne.Stack(PSF, "YX", {"Y": 0.11, "X": 0.11}))


@pytest.mark.parametrize(("peak", "limit"), [(3000, 2000), (2250, 4095)])
def test_a_saturated_bead_is_refused(peak, limit):
    bead = camera(5 + peak * sampled_gaussian(31, 1.8, 15.4)).round()
    choose_reconstruction(ne.Stack(IMAGE, "YX"), ne.ReconstructionSettings(), bead=bead)
    with pytest.raises(ne.InputError, match="saturated"):
        ne.reconstruct(IMAGE, bead=bead.clip(0, limit))


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".ome.zarr", ".mrc", ".nii", ".nii.gz"])
def test_a_denoised_file_is_traced_to_its_raw_one(tmp_path, model_path, suffix):
    ne.write_stack(tmp_path / "raw.tif", ne.Stack(IMAGE.astype("f4"), "YX", {"Y": 0.1, "X": 0.1}))
    run("apply", model_path, tmp_path / "raw.tif", "-o", tmp_path / f"clean{suffix}", "--passes", 1)
    with pytest.raises(ne.InputError, match=r"was denoised from raw\.tif\. Deconvolve that"):
        ne.reconstruct(tmp_path / f"clean{suffix}", psf=PSF)


def test_the_record_the_residual_and_the_report_tell_how_it_went(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("psf.npy", PSF)
    tifffile.imwrite("b&.tif", IMAGE.clip(0, 800).round().astype("u2"))
    extras = "--residual", "residual.npy", "--report", "report.html"
    done = run(
        "reconstruct", "b&.tif", "--psf", "psf.npy", "-o", "out.tif", "--offset", 100, "--steps", 1, "--json", *extras
    )
    record = read_record(ne.open_stack("out.tif"))
    (solved,) = record["solved"]
    assert ([solved["iterations"]], solved["offset"]) == (json.loads(done.stdout)["iterations"], 100)
    assert record["psf"] == ["the PSF in psf.npy"]
    assert "saturated" in " ".join(record["warnings"])
    residual = np.load("residual.npy")
    assert residual[IMAGE < 150].std() == pytest.approx(np.sqrt(4 * 7 + 9), rel=0.3)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "b&amp;.tif is saturated" in page
    assert page.count("<img") == 3


def test_the_files_of_a_batch_share_their_iterations_and_smoothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("psf.npy", PSF)
    (tmp_path / "in").mkdir()
    for name, brightness in (("a", 0), ("b", 0.1), ("c", 1)):
        tifffile.imwrite(f"in/{name}.tif", camera(5 + brightness * blurred(POINTS, PSF)).astype("u2"))
    words = "--psf", "psf.npy", "--steps", 1

    def read_plan(path):
        (solved,) = read_record(ne.open_stack(path))["solved"]
        return solved["iterations"], solved["smoothing"]

    for name in "bc":
        run("reconstruct", f"in/{name}.tif", "-o", f"{name}.tif", *words)
    assert read_plan("b.tif") != read_plan("c.tif")
    run("reconstruct", "in", "-o", "out", *words)
    tifffile.imwrite("in/d.tif", camera(5 + 10 * blurred(POINTS, PSF)).astype("u2"))
    run("reconstruct", "in", "-o", "out", *words)
    assert {read_plan(f"out/{name}.tif") for name in "abcd"} == {read_plan("c.tif")}


def test_all_that_is_missing_is_asked_for_at_once():
    with pytest.raises(ne.InputError, match=r"na.*wavelength.*immersion.*pixel.size.*z.step"):
        ne.reconstruct(white(np.zeros((4, 32, 32)), 1), axes="ZYX")
