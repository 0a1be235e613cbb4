import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import blobs, moving, spots, white

import napari_esure as ne
from napari_esure.data import spans
from napari_esure.data.channel import Channel
from napari_esure.data.context import Neighbourhood
from napari_esure.data.lazy import LazyArray
from napari_esure.data.motion import Motion

BOX = slice(0, 16), slice(0, 16)


def reader(movie, **context):
    """For noise of σ = 1, with room to spare, so that it makes no jump."""
    channel = Channel(ne.Stack(movie, "TYX"))
    return spans.SpanReader(channel, Neighbourhood(**context), lambda plane: plane.astype("f4"), lambda *_: 0.08)


@given(st.integers(1, 400), st.integers(0, 399), st.integers(1, 4), st.integers(0, 500))
def test_spans_hold_other_planes_once_and_within_reach(length, place, stride, reach):
    place %= length
    held = [each for span in Neighbourhood(0, stride, reach).spans(place, length) for each in span]
    assert len(set(held)) == len(held)
    assert all(0 <= each < length and stride <= abs(each - place) <= reach for each in held)
    if stride == 1:
        assert len(held) == min(place, reach) + min(length - 1 - place, reach)


def test_means_are_the_same_in_any_order_and_leave_out_what_is_blank():
    movie = white(np.zeros((150, 16, 16)), 1)
    movie[70:90, 3, 4], movie[40, 5, 5] = np.nan, 1e30
    sliding = reader(movie)
    for place in [*range(150), 20, 140, 75, 74]:
        means, counts = sliding.at((place,), BOX)
        for slot, span in enumerate(Neighbourhood().spans(place, 150)):
            known = np.abs(movie[span]) < 1e9
            np.testing.assert_allclose(counts[slot, 0], known.sum(0))
            np.testing.assert_allclose(means[slot, 0] * counts[slot, 0], movie[span].sum(0, where=known), atol=1e-4)


def test_a_flash_is_left_out_of_the_means_where_it_lies():
    movie = white(np.zeros((30, 16, 16)), 0.001)
    movie[[5, 14, 22]] += 6 * spots((16, 16), [(4, 4)])
    means, counts = reader(movie).at((0,), BOX)
    assert np.abs(means).max() < 0.01
    assert (counts[:, 0, 4, 4].sum(), counts[:, 0, 12, 12].sum()) == (23, 29)


@pytest.mark.parametrize(("kept_bytes", "most_reads"), [(2**27, 1), (0, 12)])
def test_each_frame_is_read_a_bounded_number_of_times(monkeypatch, kept_bytes, most_reads):
    movie, reads = white(np.zeros((500, 16, 16)), 1), []
    monkeypatch.setattr(spans, "KEPT_BYTES", kept_bytes)
    sliding = reader(LazyArray(movie.shape, movie.dtype, lambda key: reads.append(key[0]) or movie[key]))
    for place in range(500):
        sliding.at((place,), BOX)
    assert np.bincount(reads).max() <= most_reads


def test_a_frame_that_was_saved_twice_is_no_context():
    movie = white(np.zeros((4, 16, 16)), 1)[[0, 1, 1, 2]]
    assert reader(movie).at((1,), BOX).counts[:4, 0, 0, 0].tolist() == [1, 0, 0, 1]


def test_the_context_is_shifted_onto_the_frame_out_to_its_edges():
    shifts = np.random.default_rng(0).normal(0, 2, (30, 2))
    movie, whole = moving(blobs((64, 64), width=3), shifts, 32), (slice(0, 32),) * 2
    means, counts = reader(movie, motion=Motion(0, shifts)).at((12,), whole)
    assert np.sqrt(np.mean((means - movie[12])[counts > 0] ** 2)) < 0.01
    assert np.mean(counts.sum(0) > 3) > 0.97
    part = reader(movie, motion=Motion(0, shifts)).at((12,), (slice(8, 24), slice(16, 32)))
    np.testing.assert_allclose(part.planes, means[..., 8:24, 16:], atol=1e-5)


def test_a_long_drift_does_not_enlarge_the_sums():
    shifts = np.outer(np.arange(-150, 150), [0, 1.0])
    movie = np.stack([blobs((16, 320), width=3)[:, 300 - place :][:, :16] for place in range(300)])
    sliding = reader(movie, motion=Motion(0, shifts))
    for place in range(100, 200):
        means, counts = sliding.at((place,), BOX)
        assert np.abs(means - movie[place])[counts > 0].max() < 1e-5
        assert max(total.shape[-1] for _, total in sliding._sums.values()) < 120
