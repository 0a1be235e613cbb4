import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import blobs, camera, coloured, rmse, white

import napari_esure as ne
from napari_esure.data.lazy_array import LazyArray
from napari_esure.events import run_task
from napari_esure.inference.stages import Stages
from napari_esure.io.guard import Guard
from napari_esure.io.writing import save_stack
from napari_esure.results.restoration import choose_passes


def faulty_movie(shape, axes):
    image = camera(np.broadcast_to(30 * blobs(shape[-2:]), shape))
    image[..., 100:120, 10:15] = np.nan
    image[..., 130, 8] += 900
    return ne.Stack(image, axes)


@settings(max_examples=6)
@given(
    st.tuples(st.sampled_from([1, 2, 11]), st.integers(230, 330), st.integers(20, 60)),
    st.sampled_from(["TYX", "QYX", "CYX"]),
    st.sampled_from([128, 210, 1024]),
    st.sampled_from([1, 30_000, 10**6]),
)
def test_any_split_gives_the_same_pixels(denoiser, with_blocks, shape, axes, side, pixels):
    restoration = run_task(denoiser.prepare(faulty_movie(shape, axes), passes=1))
    with_blocks(1024, 50_000)
    usual = run_task(restoration.compute()).data
    with_blocks(side, pixels)
    np.testing.assert_allclose(run_task(restoration.compute()).data, usual, atol=2e-3)


def test_tiles_that_are_cut_both_ways_leave_no_seams(denoiser, with_blocks):
    restoration = run_task(denoiser.prepare(faulty_movie((300, 290), "YX"), passes=1))
    whole = run_task(restoration.compute()).data
    with_blocks(256, 10**6)
    np.testing.assert_allclose(run_task(restoration.compute()).data, whole, atol=1e-3)


@pytest.mark.parametrize("axes", ["TYX", "QYX", "CYX"])
def test_tiny_frames_and_channels_share_a_batch(denoiser, network_calls, axes):
    denoiser.apply(white(np.stack([100 * blobs((32, 32))] * 12), 10), axes=axes, passes=1, joint="none")
    assert network_calls == [(12, 1, 32, 32)]


def test_channels_that_share_a_batch_keep_their_own_noise(denoiser, clean):
    image = np.stack([white(clean, 3), camera(clean), clean + 9 * coloured(clean.shape, (0, 0.7))])
    alone = [denoiser.apply(plane, passes=1) for plane in image]
    np.testing.assert_allclose(denoiser.apply(image, axes="CYX", passes=1), alone, atol=1e-3)


def test_passes_are_the_mean_over_distinct_flips(denoiser, noisy):
    image = noisy[:64, :48]
    turned = denoiser.apply(np.rot90(image), passes=8, sigma=10, noise="gaussian")
    assert rmse(np.rot90(turned, -1), denoiser.apply(image, passes=8, sigma=10, noise="gaussian")) < 1e-3
    assert [choose_passes(planes * 512**2) for planes in (1, 16, 9000)] == [8, 4, 1]


@pytest.mark.parametrize("shape", [(1, 600, 40), (9, 128, 40)], ids=["smaller tiles", "fewer planes"])
def test_blocks_shrink_when_memory_runs_out(denoiser, monkeypatch, shape):
    image = white(np.broadcast_to(100 * blobs(shape[1:]), shape), 10)
    expected = denoiser.apply(image, axes="TYX", passes=1)
    mean = Stages.mean

    def cramped(stages, y, *others):
        if y.numel() > 520 * 40:
            raise torch.OutOfMemoryError
        return mean(stages, y, *others)

    monkeypatch.setattr(Stages, "mean", cramped)
    np.testing.assert_allclose(denoiser.apply(image, axes="TYX", passes=1), expected, atol=1e-3)
    np.testing.assert_allclose(denoiser.apply_lazily(image, axes="TYX", passes=1).data[:], expected, atol=1e-3)


def test_memory_that_never_suffices_is_an_error(denoiser, noisy, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stages, "mean", fail)
    with pytest.raises(torch.OutOfMemoryError):
        denoiser.apply(noisy)


def test_blocks_restored_side_by_side_give_the_plain_result(denoiser, with_threads, with_blocks):
    restoration = run_task(denoiser.prepare(faulty_movie((9, 300, 40), "ZYX"), passes=1))
    assert restoration.analyses[0].context_axis == "Z"
    plain = [restoration.result().data[z] for z in range(9)]
    with_threads(4)
    with_blocks(256, 1)
    np.testing.assert_allclose(run_task(restoration.compute()).data, plain, atol=1e-3)


@pytest.mark.parametrize("dtype", [">u2", "u4", "i8", "f2", ">f4", "g"])
def test_any_stored_type_gives_the_same_result(denoiser, clean, dtype):
    counts = np.random.default_rng(0).poisson(clean / 4)
    np.testing.assert_allclose(
        denoiser.apply(counts.astype(dtype), passes=1), denoiser.apply(counts.astype("u1"), passes=1), atol=1e-3
    )


@pytest.mark.parametrize("failing", ["data.channel.Channel.read_stored", "io.writing.CastingWriter.__setitem__", None])
def test_a_failure_or_a_stop_leaves_no_file_and_no_thread(
    denoiser, noisy, tmp_path, monkeypatch, with_threads, with_blocks, failing
):
    with_threads(2)
    with_blocks(256, 1)

    def fail(*arguments):
        raise ne.InputError("The disk is gone")

    restoration = run_task(denoiser.prepare(ne.Stack(np.stack([noisy] * 4), "QYX"), passes=1))
    output = Guard().claim(tmp_path / "out.tif")
    work, threads = save_stack(output, restoration.result()), set(threading.enumerate())
    if failing:
        monkeypatch.setattr(f"napari_esure.{failing}", fail)
        with pytest.raises(ne.InputError, match="is gone"):
            run_task(work)
    else:
        assert [next(work).fraction for _ in range(2)] == [0, 0.25]
        work.close()
    assert set(threading.enumerate()) <= threads
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("contrast", "is_low"), [(10, True), (1000, False)])
def test_bfloat16_serves_large_jobs_only_where_its_rounding_is_far_under_the_noise(
    denoiser, monkeypatch, contrast, is_low
):
    image = white(contrast * np.tri(64), 1)
    exact = denoiser.apply(image, passes=1, sigma=1)
    monkeypatch.setattr("napari_esure.inference.predictor.has_bfloat16", lambda device: True)
    assert np.array_equal(denoiser.apply(image, passes=1, sigma=1), exact)
    monkeypatch.setattr("napari_esure.inference.predictor.MIN_LOW_PRECISION_PIXELS", 1000)
    difference = rmse(denoiser.apply(image, passes=1, sigma=1), exact)
    assert (difference > 0) == is_low
    assert difference < 0.02


def test_workers_never_read_one_stack_at_once(denoiser, with_threads, with_blocks):
    image, in_use = white(np.stack([100 * blobs((64, 64))] * 4), 10), threading.Lock()

    def read(key):
        assert in_use.acquire(blocking=False)
        time.sleep(0.01)
        in_use.release()
        return image[key]

    with_threads(4)
    with_blocks(256, 1)
    restored = denoiser.apply(LazyArray(image.shape, image.dtype, read), axes="CYX", passes=1)
    assert rmse(restored, 100 * blobs((64, 64))) < 5
