"""The library in other people's programs, and on arrays that are not plain."""

import contextlib

import numpy as np
import pytest
import scipy.io
import tifffile
import torch
import xarray
from scenes import blobs, rmse, white
from scipy import ndimage

import napari_esure as ne
from napari_esure import restoration
from napari_esure.data.lazy import LazyArray
from napari_esure.devices import choose_device
from napari_esure.events import finish

CLEAN = 100 * blobs((48, 48))
NOISY = white(CLEAN, 10)


@contextlib.contextmanager
def default_type(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "no gradients": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("meta"),
    "double": lambda: default_type(torch.float64),
    "half": lambda: default_type(torch.float16),
}


def everything(folder):
    ne.train(NOISY, blind=(10, 20), steps=1, device="cpu").save(folder / "model")
    denoiser = ne.Denoiser.load(folder / "model", device="cpu")
    ne.write_stack(folder / "a.npy", lazy := denoiser.apply_lazily(NOISY, passes=1))
    return [
        np.load(folder / "a.npy"),
        np.asarray(lazy.data),
        denoiser.estimate_error(NOISY, passes=1).value,
        ne.denoise(np.stack([NOISY, white(CLEAN, 10, 2)]), axes="TYX", steps=1, passes=1, device="cpu"),
        ne.reconstruct(NOISY, psf=np.ones((3, 3)), steps=1, device="cpu"),
    ]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("usual"))


@pytest.mark.filterwarnings("ignore::napari_esure.errors.DenoisingWarning")
@pytest.mark.parametrize("mode", MODES)
def test_the_caller_s_torch_neither_matters_nor_changes(tmp_path, usual, mode):
    state = torch.get_rng_state()
    with MODES[mode]():
        before = torch.is_grad_enabled(), torch.get_default_dtype()
        results = everything(tmp_path)
        assert (torch.is_grad_enabled(), torch.get_default_dtype()) == before
    assert torch.get_rng_state().equal(state)
    for result, expected in zip(results, usual, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("built", "cards", "chosen"),
    [
        (["sm_75", "sm_80", "sm_120"], [(6, 1)], "cpu"),
        (["sm_75", "sm_80", "sm_120"], [(6, 1), (8, 6)], "cuda:1"),
        (["sm_80", "sm_90a"], [(12, 0)], "cpu"),
        (["sm_80", "compute_90"], [(12, 0)], "cuda:0"),
        (["gfx90a"], [(9, 0)], "cuda:0"),
    ],
)
def test_auto_takes_only_a_card_that_torch_has_kernels_for(monkeypatch, built, cards, chosen):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    assert str(choose_device()) == chosen


@pytest.mark.parametrize(
    ("dims", "axes"),
    [
        (("channel", "y", "x"), "CYX"),
        (("lat", "lon", "time"), "YXT"),
        (("time", "range", "beam"), "TYX"),
        (("angle", "Y", "X"), "ZYX"),
        (("dim_0", "dim_1", "dim_2"), "ZYX"),
    ],
)
def test_named_dimensions_are_believed(denoiser, dims, axes):
    array = xarray.DataArray(white(np.zeros((20, 20, 20)), 1), dims=dims)
    assert denoiser.apply_lazily(array).axes == axes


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


@pytest.mark.parametrize(
    "figures", [{"sigma": 1e300}, {"sigma": 1e30}, {"sigma": 1e-30}, {"gain": 1e30}, {"stripes": (1e30, 0)}]
)
def test_an_absurd_figure_is_refused(figures):
    with pytest.raises(ne.InputError, match=r"between|out of all proportion"):
        ne.denoise(NOISY, steps=1, **figures)


def test_a_second_exposure_is_for_every_image_or_none():
    with pytest.raises(ne.InputError, match="every image"):
        ne.train([NOISY, NOISY], pair=[white(CLEAN, 10, 2), None], steps=1)


def test_a_second_exposure_may_have_its_axes_in_another_order():
    first, second = (white(np.stack([CLEAN, CLEAN.T]), 10, seed) for seed in (1, 2))
    found = ne.estimate_noise(ne.Stack(first, "CYX"), pair=ne.Stack(np.moveaxis(second, 0, -1), "YXC"))
    assert "independent" in found.advice


def test_a_psf_s_axes_are_believed(tmp_path):
    psf = ndimage.gaussian_filter(np.pad([[[1.0]]], 2), (2, 0.6, 0.6), mode="constant")
    blurred = white(ndimage.convolve(100 * blobs((6, 24, 24), width=2), psf), 2)
    scipy.io.savemat(tmp_path / "psf.mat", {"psf": np.moveaxis(psf, 0, -1)})
    five_axes = ne.Stack(psf[None, None], "TCZYX")
    results = [ne.reconstruct(blurred, psf=given, steps=1) for given in (psf, tmp_path / "psf.mat", five_axes)]
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=0.05)


def test_reconstruction_leaves_out_no_data(tmp_path):
    blurred = white(ndimage.uniform_filter(CLEAN, 3), 2).astype(np.float32)
    blurred[30, 30] = -9999
    tifffile.imwrite(tmp_path / "a.tif", blurred, extratags=[(42113, 2, 0, "-9999", True)])
    result, known = ne.reconstruct(tmp_path / "a.tif", psf=np.ones((3, 3)), steps=1), blurred != -9999
    assert (result[30, 30], rmse(result[known], CLEAN[known]) < 2) == (-9999, True)


def test_writing_a_lazy_result_reads_each_plane_once(tmp_path, denoiser):
    movie, reads = white(np.broadcast_to(CLEAN, (12, 2, 48, 48)), 10), []
    lazy = denoiser.apply_lazily(
        LazyArray(movie.shape, movie.dtype, lambda key: reads.append(key) or movie[key]), axes="TCYX"
    )
    reads.clear()
    ne.write_stack(tmp_path / "a.npy", lazy)
    assert len(reads) == 24
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), np.asarray(lazy.data), atol=1e-3)


def test_a_residual_sets_up_each_channel_a_fixed_number_of_times(tmp_path, denoiser, monkeypatch):
    image, made, predictor = white(np.stack([CLEAN] * 10), 10), [], restoration.Predictor
    ready = finish(denoiser.prepare(ne.Stack(image, "CYX"), passes=1))
    monkeypatch.setattr(predictor, "__init__", lambda *a, init=predictor.__init__: made.append(1) or init(*a))
    ne.write_stack(tmp_path / "a.npy", ready.residual(ready.result()))
    assert len(made) == 20
    assert rmse(image - np.load(tmp_path / "a.npy"), CLEAN) < 5
