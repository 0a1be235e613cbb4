import logging

import numpy as np
import pytest
from scenes import blobs, camera, coloured, rmse, white
from scipy import ndimage
from skimage import data

import napari_esure as ne
from napari_esure.noise.autocorrelation import WHITE, correlation_at
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian

SCENE = blobs((256, 256), width=10)


def first(image, **options):
    return ne.estimate_noise(image, **options).channels[0]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_mad_is_right_on_thin_stacks(depth):
    found = first(white(np.stack([100 * SCENE] * depth), 10), axes="ZYX")
    assert (found.model, found.sigma_mad, found.sigma) == ("gaussian", *[pytest.approx(10, rel=0.04)] * 2)


@pytest.mark.parametrize("missing", [0.3, 0.5, 0.8, "columns"])
def test_noise_is_measured_between_scattered_nans(missing):
    draws = np.random.default_rng(0).random(SCENE.shape)
    invalid = np.indices(SCENE.shape)[1] % 2 if missing == "columns" else draws < missing
    assert first(np.where(invalid, np.nan, white(100 * SCENE, 10))).sigma == pytest.approx(10, rel=0.07)


@pytest.mark.parametrize("fill", [0, np.nan, 4095])
def test_blank_regions_do_not_bias_sigma(fill):
    image = white(1000 + 100 * SCENE, 10)
    image[:130], image[:, :3] = fill, fill
    found = first(image)
    assert [found.sigma_mad, found.sigma] == pytest.approx([10, 10], rel=0.04)


def test_clipping_quantisation_and_hot_pixels_do_not_bias_sigma():
    image = white(280 * SCENE - 10, 8).clip(0, 255).round()
    image.flat[::997] = 255
    assert first(image.astype(np.uint8)).variance(128) ** 0.5 == pytest.approx(8, rel=0.05)


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
def test_texture_does_not_pass_for_noise():
    found = first(white(data.gravel(), 5))
    assert found.sigma == pytest.approx(5, rel=0.25)
    assert found.sigma_mad > 7
    assert found.correlation == {"Y": 0, "X": 0}


@pytest.mark.parametrize("peak", [3, 30, 1000])
def test_photon_noise_is_fitted(peak):
    found = first(camera(peak * SCENE))
    levels = 100 + 2 * peak * np.array([0.1, 0.9])
    assert (found.model, found.gain) == ("photon", pytest.approx(2, rel=0.12))
    assert found.variance(levels) == pytest.approx(2 * (levels - 100) + 9, rel=0.08)


def test_read_noise_is_not_taken_as_skewed():
    assert first(camera(4 * blobs((512, 512), width=10))).read_noise == pytest.approx(3, rel=0.25)


def test_sparse_counts_are_not_taken_as_masked():
    found = first(np.random.default_rng(0).poisson(0.2 * SCENE))
    assert (found.gain, found.intercept) == (pytest.approx(1, rel=0.08), pytest.approx(0, abs=0.01))


@pytest.mark.parametrize("widths", [(0, 0.4), (0.6, 0.6), (0.9, 0.45)])
def test_correlation_is_found(widths):
    noise = coloured(SCENE.shape, widths)
    found = first(100 * SCENE + 10 * noise)
    truth = {"Y": np.mean(noise[1:] * noise[:-1]), "X": np.mean(noise[:, 1:] * noise[:, :-1])}
    assert found.correlation == pytest.approx(truth, abs=0.05)
    assert found.sigma == pytest.approx(10, rel=0.07)


def test_a_recording_gives_the_spectrum():
    image, recording = (10 * coloured(SCENE.shape, 1.3, seed) for seed in (1, 2))
    with pytest.warns(ne.DenoisingWarning, match="the data show"):
        found = first(image + 3 * data.gravel()[:256, :256].astype(float), noise_from=recording)
    assert (found.correlation["X"], found.sigma) == pytest.approx((0.86, 10), rel=0.04)


def test_row_offsets_are_found_and_a_grating_is_not():
    image = white(100 * SCENE, 10)
    found = first(image + white(np.zeros((256, 1)), 5, seed=2))
    assert (found.row_sigma, found.column_sigma) == (pytest.approx(5, rel=0.2), 0)
    assert first(image + 8 * np.sin(np.arange(256) * 1.3)[:, None]).row_sigma == 0


@pytest.mark.parametrize("looks", [1, 4])
@pytest.mark.parametrize("scale", ["intensity", "amplitude"])
def test_speckle_is_recognised(looks, scale):
    intensity = (0.1 + SCENE) ** 3 * np.random.default_rng(0).gamma(looks, 1 / looks, SCENE.shape)
    found = ne.estimate_noise(intensity if scale == "intensity" else np.sqrt(intensity))
    assert found.channels[0].looks == pytest.approx(looks, rel=0.08)
    assert scale in found.advice


def test_each_channel_has_its_own_model_and_settings():
    image = np.stack([white(SCENE, 0.1), white(1000 * SCENE, 100, seed=2)])
    assert [c.sigma for c in ne.estimate_noise(image, axes="CYX").channels] == pytest.approx([0.1, 100], rel=0.03)
    given = ne.estimate_noise(image, axes="CYX", by_channel='[{}, {"sigma": 95}]').channels
    assert [given[0].sigma, given[1].sigma] == [pytest.approx(0.1, rel=0.03), 95]


def test_a_sigma_far_from_the_data_is_used_but_questioned():
    with pytest.warns(ne.DenoisingWarning, match="σ = 20.*data show"):
        assert first(white(100 * SCENE, 10), sigma=20).sigma == 20


def carrier(frequency, shape=(256, 96)):
    """Ultrasound RF that fills the frame, with unit variance."""
    echo = (coloured(shape, (2.5, 1), 3) + 1j * coloured(shape, (2.5, 1), 4)) * np.exp(
        2j * np.pi * frequency * np.arange(shape[0])
    )[:, None]
    return echo.real


@pytest.mark.parametrize("frequency", [0.13, 0.22])
@pytest.mark.parametrize("ratio", [2, 10])
def test_band_pass_signal_is_not_taken_for_noise(ratio, frequency):
    found = first(white(ratio * carrier(frequency), 1))
    assert (found.sigma, found.correlation) == (pytest.approx(1, rel=0.1), {"Y": 0, "X": 0})


@pytest.mark.parametrize("how", [{}, {"repeats": "T"}])
def test_still_speckle_is_not_taken_for_noise(how):
    speckle = 10 * coloured((96, 96), 0.3, seed=3)
    assert first(white(np.stack([speckle] * 10), 1), axes="TYX", **how).sigma == pytest.approx(1, rel=0.05)


def test_interpolation_is_found_under_a_specimen():
    noise = ndimage.rotate(white(np.zeros((256, 256)), 10), 20, reshape=False, order=1, mode="reflect")
    found = first(40 * blobs((256, 256), width=2) + noise)
    assert found.correlation == pytest.approx({"Y": 0.26, "X": 0.26}, abs=0.06)
    assert found.sigma == pytest.approx(noise.std(), rel=0.08)


def test_the_correlation_of_a_demosaiced_green_channel_is_found():
    """Every second pixel is the rounded mean of its neighbours, so half of the Laplacians are next to nothing."""
    cross = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    is_green = np.indices((160, 160)).sum(0) % 2
    counts = 41 * np.random.default_rng(0).poisson(10 + 30 * blobs((160, 160)))
    green = ndimage.convolve(counts * is_green * 1.0, cross, mode="mirror").round()
    found = ne.estimate_noise(green).channels[0]
    assert correlation_at(found.autocorrelation, 0, 1) == pytest.approx(0.4, abs=0.06)


def test_demosaicing_is_found():
    def demosaiced(raw):
        return ndimage.convolve(raw * np.tile([[1, 0], [0, 0]], (96, 96)), np.outer([1, 2, 1], [1, 2, 1]) / 4)

    photons = 5 + 40 * blobs((192, 192), width=3)
    image = demosaiced(4.0 * np.random.default_rng(0).poisson(photons)).round()
    found = first(image)
    assert found.correlation["X"] == pytest.approx(2 / 3, abs=0.04)
    assert found.sigma == pytest.approx((image - demosaiced(4 * photons)).std(), rel=0.12)


def test_a_long_tail_is_found_where_the_image_is_empty():
    noise = coloured((384, 384), 0.7) + 0.45 * coloured((384, 384), 2, seed=2)
    found = first(10 * noise + 80 * (blobs((384, 384), width=20) - 0.7).clip(0))
    assert correlation_at(found.autocorrelation, 0, 4) == pytest.approx(
        np.mean(noise[:, 4:] * noise[:, :-4]) / noise.var(), abs=0.025
    )
    assert found.sigma == pytest.approx(10 * noise.std(), rel=0.04)


@pytest.mark.parametrize(
    "specimen",
    [10 * coloured(SCENE.shape, 0.8), 100 * SCENE + 30 * blobs(SCENE.shape, seed=5, width=1.5)],
    ids=["nothing but grain", "as smooth as optics"],
)
def test_a_grain_that_fills_the_frame_is_kept_and_the_doubt_is_told(specimen):
    with pytest.warns(ne.DenoisingWarning, match="may be noise of up to.*second exposure"):
        assert first(white(100 + specimen, 2)).sigma < 4  # with the grain, it would be over 10


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
def test_packed_particles_are_not_taken_for_noise():
    particles = ndimage.gaussian_filter(1.0 * (np.random.default_rng(3).random(SCENE.shape) < 0.1), 0.7)
    is_packed = ndimage.gaussian_filter(1.0 * (SCENE < 0.9), 1)
    found = first(white(100 + 20 * is_packed * particles / particles.std(), 4))
    assert 3 < found.sigma < 6  # with the particles, it would be 20


FREQUENCY = np.abs(np.fft.fftfreq(256))
FILTERS = {"ramp": np.tile(FREQUENCY * np.sinc(FREQUENCY), (256, 1)), "zero-filled": np.outer(*[FREQUENCY < 0.25] * 2)}


@pytest.mark.parametrize("kind", FILTERS)
def test_noise_with_an_empty_band_is_found(kind):
    noise = np.fft.ifft2(np.fft.fft2(white(0 * SCENE, 1)) * FILTERS[kind]).real
    noise *= 10 / noise.std()
    found = first(100 * SCENE + noise)
    assert found.sigma == pytest.approx(10, rel=0.08)
    assert found.correlation["X"] == pytest.approx(np.mean(noise[:, 1:] * noise[:, :-1]) / 100, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
def test_a_texture_widens_the_uncertainty():
    assert first(white(data.gravel()[:256, :256], 5)).uncertainty > 10 * first(white(100 * SCENE, 5)).uncertainty


def test_the_skew_of_photons_is_found_in_a_flat_scene():
    image = camera(np.full(SCENE.shape, 2.0))
    found = first(image)
    assert found.model == "photon"
    assert 2 * found.skew * (found.sigma**2 - found.read_noise**2) == pytest.approx(2**3 * 2, rel=0.25)
    assert first(white(0 * SCENE, 4)).model == "gaussian"


@pytest.mark.parametrize("photons", [1e5, 1e6])
def test_very_bright_beads_do_not_confuse_the_estimator(photons):
    beads = ndimage.gaussian_filter(photons * (np.random.default_rng(0).random((160, 160)) < 0.002), 0.9)
    found = first(camera(beads + 4 * blobs((160, 160))))
    assert (found.gain, found.correlation) == (pytest.approx(2, rel=0.1), {"Y": 0, "X": 0})


def test_a_movie_that_fades_fast_has_its_cameras_gain():
    photons = np.multiply.outer([1, 0.5, 0.25, 0.12], 20 + 300 * blobs((96, 96), width=6))
    found = ne.estimate_noise(camera(photons), axes="TYX")
    assert [each.gain for each in found.channels] == pytest.approx([2] * len(found.channels), rel=0.12)


Y, X = np.indices((160, 160))
IS_FILLED = np.random.default_rng(0).random(Y.shape)
DENSE_SPECIMENS = {
    "lattice": 20 + ndimage.gaussian_filter(3000.0 * ((Y % 6 == 0) & (X % 6 == 0) & (IS_FILLED < 0.5)), 0.8),
    "single molecules": 20 + ndimage.gaussian_filter(2000.0 * (IS_FILLED < 0.03), 0.8),
    "thin fibres": 30 + 300 * np.exp(-((coloured(Y.shape, 2) / 0.2) ** 2)),
}


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
@pytest.mark.parametrize("kind", DENSE_SPECIMENS)
@pytest.mark.parametrize(("gain", "offset", "read"), [(1, 0, 0), (2, 100, 3)], ids=["counts", "camera"])
def test_a_dense_sharp_specimen_is_not_erased(denoiser, kind, gain, offset, read):
    image = camera(DENSE_SPECIMENS[kind], gain, offset, read)
    clean = offset + gain * DENSE_SPECIMENS[kind]
    assert rmse(denoiser.apply(image, passes=1), clean) < 1.1 * rmse(image, clean)


@pytest.mark.filterwarnings("ignore:.*may be noise of up to")
@pytest.mark.parametrize(
    ("width", "filled"), [(0.85, 0.9), (0.65, 0.75)], ids=["flanks that look interpolated", "no gaps"]
)
def test_a_lattice_with_vacancies_is_not_taken_for_noise(width, filled):
    photons = 20 + ndimage.gaussian_filter(3000.0 * ((Y % 4 == 1) & (X % 4 == 1) & (filled > IS_FILLED)), width)
    image = camera(photons, gain=2, offset=100, read=3)
    found = first(image)
    assert found.autocorrelation == WHITE
    assert found.sigma == pytest.approx(rmse(image, 100 + 2 * photons), rel=0.25)


def test_the_log_says_why_sigma_is_what_it_is(caplog):
    with caplog.at_level(logging.DEBUG, "napari_esure"):
        found = first(100 * SCENE + 10 * coloured(SCENE.shape, 0.6))
    assert all(text in caplog.text for text in ("White noise lies within", f"blocks show {found}", "uncertain by"))


@pytest.mark.parametrize("seed", range(3))
def test_counted_photons_with_bright_beads_are_not_speckle(seed):
    rng = np.random.default_rng(seed)
    beads = ndimage.gaussian_filter(1e5 * (rng.random((160, 160)) < 0.002), 0.9)
    found = first(rng.poisson(beads + 4 * blobs((160, 160), seed)))
    assert (found.model, found.gain, found.intercept) == ("photon", 1, 0)


def test_a_specimens_own_grain_makes_sigma_less_certain():
    grain = 5 * np.diff(white(np.zeros((256, 257)), 1, seed=2))  # it is finest along X alone
    images = [white(100 * SCENE + each, 10) for each in (0, grain)]
    plain, grainy = (estimate_model([image], [Gaussian], lags=WHITE) for image in images)
    assert grainy.uncertainty > 2 * plain.uncertainty
