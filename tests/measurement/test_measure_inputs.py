import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scenes import blobs, complex_noise, squares, white

import napari_esure as ne

CLEAN = 100 + 100 * blobs((64, 64))
RAW = white(CLEAN, 10)
LABELS = squares((64, 64), 32)


def test_a_movie_has_a_row_for_each_region_channel_and_time_point():
    clean = np.broadcast_to(CLEAN, (3, 2, 64, 64))
    raw = white(clean, np.array([5, 20])[:, None, None])
    stack = ne.Stack(raw, "TCYX", {"T": 0.5}, ("DAPI", "GFP"))
    table = pd.DataFrame(ne.measure(stack, xr.DataArray(clean, dims=list("TCYX")), LABELS))
    assert len(table) == 24
    (row,) = table.query("label == 2 and t == 2 and channel_name == 'GFP'").itertuples()
    assert (row.channel, row.time, row.pixels) == (1, 1.0, 1024)
    assert row.raw_mean == pytest.approx(raw[2, 1, :32, 32:].mean())
    assert row.restored_mean == pytest.approx(CLEAN[:32, 32:].mean())
    assert table.groupby("channel").raw_standard_error.mean().tolist() == pytest.approx([5 / 32, 20 / 32], rel=0.1)


def test_labels_with_z_are_volumes_and_labels_with_t_are_tracks():
    clean = np.broadcast_to(CLEAN, (5, 64, 64))
    raw = white(clean, 10)
    labels = np.zeros(raw.shape, int)
    labels[1, :4, :4] = labels[3, 8:12, :8] = 7
    volume = ne.measure(raw, clean, labels, axes="ZYX")
    assert volume["raw_mean"] == pytest.approx([raw[labels == 7].mean()])
    tracks = ne.measure(raw, clean, labels, axes="TYX")
    assert (tracks["t"].tolist(), tracks["pixels"].tolist()) == ([1, 3], [16, 32])
    assert ne.measure(raw, clean, labels[1], axes="ZYX")["z"].tolist() == [0, 1, 2, 3, 4]
    with pytest.warns(ne.DenoisingWarning, match="one volume"):
        ne.measure(raw, clean, labels)


def test_colours_are_channels_and_the_plane_need_not_come_last():
    clean = np.stack([CLEAN[:, :48]] * 3, axis=-1)
    raw = white(clean, 10)
    table = ne.measure(raw, clean, LABELS[:, :48] == 1)
    assert table["channel_name"].tolist() == ["red", "green", "blue"]
    assert table["raw_mean"] == pytest.approx(raw[:32, :32].mean((0, 1)))
    transposed = ne.measure(raw, clean, ne.Stack(LABELS[:, :48].T == 2, "YX"), axes="XYT")
    assert transposed["raw_mean"] == pytest.approx(raw[:32, 32:].mean((0, 1)))


@pytest.mark.parametrize(
    ("convert", "label"),
    [
        (lambda mask: mask, 1),
        (lambda mask: np.uint8(255) * mask, 255),
        (lambda mask: np.stack([np.uint8(255) * mask] * 3, axis=-1), 255),
        (lambda mask: np.where(mask, 3.0, np.nan)[None], 3),
        (lambda mask: np.uint64(2**64 - 1) * mask, 2**64 - 1),
    ],
)
def test_labels_of_any_type(convert, label):
    table = ne.measure(RAW, CLEAN, convert(LABELS == 4), sigma=10)
    assert table["label"].tolist() == [label]
    assert table["raw_mean"] == pytest.approx([RAW[32:, 32:].mean()])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((RAW, CLEAN, LABELS[:60]), r"shape \(60, 64\), which does not fit"),
        ((RAW, CLEAN[:60], LABELS), "The result has shape"),
        ((RAW, CLEAN, CLEAN), "whole numbers"),
        ((RAW, CLEAN, 0 * LABELS), "no region"),
        ((RAW, CLEAN, np.stack([LABELS, LABELS, 0 * LABELS], axis=-1)), "colour picture"),
        ((CLEAN, RAW, LABELS), "swapped"),
        ((RAW, 100 + 100 * blobs((64, 64), seed=5), LABELS), "same scene"),
        ((CLEAN + 10 * complex_noise((64, 64)), CLEAN + 0j, LABELS), "magnitudes"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ne.InputError, match=message):
        ne.measure(*arguments)


@pytest.mark.parametrize(("result", "message"), [(RAW, "are the same"), (256 * CLEAN, "rescaled")])
def test_a_doubtful_result_is_warned_of(result, message):
    with pytest.warns(ne.DenoisingWarning, match=message):
        ne.measure(RAW, result, LABELS)


def test_invalid_pixels_are_left_out_and_counted():
    raw = RAW.copy()
    raw[:32, :32] = np.nan
    raw[:24, 32:] = -9999
    table = ne.measure(ne.Stack(raw, "YX", extras={"nodata": -9999}), CLEAN, LABELS, sigma=10)
    assert table["invalid_pixels"].tolist() == [1024, 768, 0, 0]
    assert table["pixels"].tolist() == [0, 256, 1024, 1024]
    assert table["raw_mean"][:2] == pytest.approx([np.nan, raw[24:32, 32:].mean()], nan_ok=True)
    assert table["restored_mean"][1] == pytest.approx(CLEAN[24:32, 32:].mean())
    assert table["raw_standard_error"][1] == pytest.approx(10 / 16)


def test_saturated_pixels_are_kept_and_reported():
    raw = RAW.astype(np.uint16)
    clean = CLEAN.copy()
    raw[4:16, 4:16] = clean[4:16, 4:16] = 4095
    with pytest.warns(ne.DenoisingWarning, match="saturated"):
        table = ne.measure(raw, clean, LABELS)
    assert table["saturated_pixels"].tolist() == [144, 0, 0, 0]
    assert table["raw_mean"][0] == pytest.approx(raw[:32, :32].mean())


def test_faults_stay_in_the_raw_mean_and_raise_no_flag():
    offsets = np.zeros((64, 64))
    offsets[10, 10] = 5000
    raw = RAW + offsets
    with pytest.warns(ne.DenoisingWarning, match="detector_bias"):
        table = ne.measure(raw, CLEAN, LABELS, dark=white(np.broadcast_to(offsets, (20, 64, 64)), 1, seed=2))
    assert table["raw_mean"][0] == pytest.approx(raw[:32, :32].mean())
    assert table["detector_bias"] == pytest.approx([5000 / 1024, 0, 0, 0], abs=0.2)
    assert not table["disagrees"].any()


def test_planes_of_unlike_noise_have_their_own_errors():
    clean = np.broadcast_to(CLEAN, (16, 64, 64))
    sigmas = np.repeat([4, 20], 8)
    raw = white(clean, sigmas[:, None, None])
    table = ne.measure(raw, clean, LABELS == 1, axes="TYX")
    assert table["raw_mean"] == pytest.approx(raw[:, :32, :32].mean((1, 2)))
    assert table["raw_standard_error"] == pytest.approx(sigmas / 32, rel=0.1)
