import numpy as np
import pytest
from scenes import FROM_SCRATCH, blobs, coloured, rmse, white

import napari_esure as ne
from napari_esure.data import sample_images
from napari_esure.data.encodings import ENCODINGS, Complex

STILL = np.stack([100 * blobs((96, 96), width=2)] * 9)
REFLECTIVITY = (0.2 + blobs((160, 160), width=8)) ** 2
CLEAN = 100 * blobs((48, 48))
NOISY = white(CLEAN, 10)


def test_rgb_is_restored_and_alpha_passes_through():
    clean = STILL[0, ..., None] * [1, 0.7, 0.4, 1]
    image = white(clean, [10, 10, 10, 0])
    restored = ne.denoise(image, steps=2)
    assert rmse(restored[..., :3], clean[..., :3]) < 4.5
    np.testing.assert_allclose(restored[..., 3], image[..., 3], rtol=1e-6)


@pytest.mark.parametrize("tint", [[1, 1, 1], [0, 1, 0]])
def test_grey_or_one_colour_saved_as_rgb_is_restored_as_well_as_grey(noisy, restored_noisy, tint):
    restored = ne.denoise(noisy[..., None] * tint, steps=3, passes=1, device="cpu")
    assert rmse(restored, restored_noisy[..., None] * tint) < 0.2


def test_an_rgb_model_refuses_an_image_with_an_empty_colour(noisy):
    colour = white(STILL[0, ..., None] * [1, 0.7, 0.4], 10)
    with pytest.raises(ne.InputError, match="colour"):
        ne.train(colour, steps=1).apply(colour * [1, 1, 0])


def test_complex_data_keep_their_phase():
    noisy, clean = sample_images.make_complex_rf(128)
    restored, turned = (ne.denoise(noisy.data * np.exp(1j * angle), steps=3) for angle in (0, 1))
    assert restored.dtype == np.complex64
    assert rmse(restored, clean) < 0.5 * rmse(noisy.data, clean)
    assert rmse(turned * np.exp(-1j), restored) < 0.2 * rmse(restored, clean)


def test_colour_is_learnt(clean):
    colour = clean[..., None] * [1, 0.7, 0.4]
    trained = ne.train(image := white(colour, 10), **FROM_SCRATCH)
    assert trained.model.components == 3
    assert rmse(trained.apply(image, passes=1), colour) < 5


def test_complex_data_are_learnt(clean):
    field = clean * np.exp(3j * blobs(seed=2, width=12))
    restored = ne.denoise(white(field.real, 10) + 1j * white(field.imag, 10, 2), passes=1, **FROM_SCRATCH)
    assert rmse(restored, field) < 8


@pytest.mark.parametrize(
    ("scale", "stored"), [("auto", np.positive), ("auto", np.sqrt), ("db", lambda value: 10 * np.log10(value))]
)
def test_despeckling_returns_what_it_was_given(scale, stored):
    image = stored(REFLECTIVITY * np.random.default_rng(0).gamma(2, 1 / 2, REFLECTIVITY.shape))
    restored = ne.denoise(image, speckle_scale=scale, steps=3)
    assert rmse(restored, stored(REFLECTIVITY)) < 0.3 * rmse(image, stored(REFLECTIVITY))


@pytest.mark.parametrize("samples", [2, 4])
def test_a_noisy_last_sample_is_a_channel_though_the_file_calls_it_alpha(tmp_path, denoiser, samples):
    image = white(np.stack([CLEAN + 100] * samples, -1), 10).astype(np.uint16)
    ne.write_stack(tmp_path / "a.png", ne.Stack(image, "YXS"))
    for given in (image, tmp_path / "a.png"):
        assert rmse(denoiser.apply(given, passes=1)[..., -1], CLEAN + 100) < 5


@pytest.mark.parametrize(
    ("gain", "offset", "dtype"), [(1, 2**30, "i4"), (1e-3, 1e6, "f8"), (1e40, 0, "f8"), (1e-48, 0, "f8")]
)
def test_values_that_float32_cannot_hold_get_float64(denoiser, gain, offset, dtype):
    image = (NOISY * gain + offset).astype(dtype)
    for result in (denoiser.apply(image, passes=1), ne.denoise(image, steps=1, passes=1)):
        assert rmse((result - offset) / gain, CLEAN) < 5
    assert rmse((ne.reconstruct(image, psf=np.ones((1, 1)), steps=1) - offset) / gain, CLEAN) < 6
    assert denoiser.apply(NOISY.astype(dtype), passes=1).dtype == np.float32


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_result_reads_back_as_what_was_stored(name):
    encoding = ENCODINGS[name]
    plane = np.random.default_rng(0).uniform(1, 9, (encoding.components, 4, 5))
    np.testing.assert_allclose(encoding.decode(encoding.encode(plane)), plane)
    assert np.iscomplexobj(encoding.encode(plane)) == (encoding.result_dtype(needs_double=False).kind == "c")


@pytest.mark.filterwarnings("ignore:.*looks like speckle")
def test_still_speckle_shows_no_flow_after_a_wall_filter(monkeypatch):
    tissue = 6 * (coloured((64, 64), 1, 3) + 1j * coloured((64, 64), 1, 4))
    frames = white(np.stack([tissue.real] * 10), 1, 1) + 1j * white(np.stack([tissue.imag] * 10), 1, 2)
    denoiser = ne.train(frames, axes="TYX", steps=2)
    restored, turned = (denoiser.apply(frames * turn, axes="TYX", passes=2) / turn for turn in (1, np.exp(0.7j)))
    assert rmse(turned, restored) < 0.03
    flow = restored.var(0).max()
    monkeypatch.setattr(Complex, "find_global_phase", lambda *_: None)
    assert flow < 0.8 * min(frames.var(0).max(), denoiser.apply(frames, axes="TYX", passes=2).var(0).max())
