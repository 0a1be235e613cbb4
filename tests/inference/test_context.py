import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import blobs, moving, spots, white

import napari_esure as ne
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.channel import Channel
from napari_esure.data.context import Neighbourhood
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.motion import Motion
from napari_esure.inference import context
from napari_esure.inference.block_size import KEPT_VALUES
from napari_esure.networks import fusion
from napari_esure.networks.fusion import Neighbours
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.gaussian import Gaussian

BOX = slice(0, 16), slice(0, 16)


def reader(movie, planes=4, kept_values=KEPT_VALUES, **neighbourhood):
    """For noise of σ = 1 and a block of so many planes. The noise has room to spare, so that it makes no jump."""
    unit, roomy = (Gaussian(0.0, 1.0),), BatchNoise.from_models([[Gaussian(0.0, 1.0)]]).scale_variance(2)
    analysis = ChannelAnalysis(Channel(ne.Stack(movie, "TYX")), unit, unit, context=Neighbourhood(**neighbourhood))
    return context.BlockReader(analysis, roomy, planes * 16 * 16, kept_values)


def context_of(reader, *places, box=BOX):
    """The means and the counts, for one plane or several."""
    _, neighbours = reader.read([(place,) for place in places], box)
    return Neighbours(*(each.squeeze(0).numpy() for each in neighbours))


@given(st.integers(1, 400), st.integers(0, 399), st.integers(1, 4), st.integers(0, 500))
def test_spans_hold_other_planes_once_and_within_reach(length, place, stride, reach):
    place %= length
    held = [each for span in Neighbourhood(0, stride, reach).list_spans(place, length) for each in span]
    assert len(set(held)) == len(held)
    assert all(0 <= each < length and stride <= abs(each - place) <= reach for each in held)
    if stride == 1:
        assert len(held) == min(place, reach) + min(length - 1 - place, reach)


@pytest.mark.parametrize("stride", [1, 2])
def test_means_are_the_same_in_any_order_and_leave_out_what_is_blank(stride):
    movie = white(np.zeros((150, 16, 16)), 1)
    movie[70:90, 3, 4], movie[40, 5, 5] = np.nan, 1e30
    sliding = reader(movie, stride=stride)
    for places in [*np.arange(150).reshape(-1, 5).tolist(), [20, 140], [75, 74]]:
        for place, means, counts in zip(places, *context_of(sliding, *places), strict=True):
            for slot, span in enumerate(Neighbourhood(stride=stride).list_spans(place, 150)):
                known = np.abs(movie[span]) < 1e9
                np.testing.assert_allclose(counts[slot, 0], known.sum(0))
                sums = movie[span].sum(0, where=known)
                np.testing.assert_allclose(means[slot, 0] * counts[slot, 0], sums, atol=1e-4)


def test_a_bright_spell_leaves_no_trace_in_later_sums():
    movie = white(np.zeros((400, 16, 16)), 1).astype("f4")
    movie[10:40] += 50_000
    sliding = reader(movie, max_distance=30)
    for place in range(400):
        means, _ = context_of(sliding, place)
    np.testing.assert_allclose(means, context_of(reader(movie, max_distance=30), 399).planes, atol=1e-5)


def test_a_flash_is_left_out_of_the_means_where_it_lies():
    movie = white(np.zeros((30, 16, 16)), 0.001)
    movie[[5, 14, 22]] += 6 * spots((16, 16), [(4, 4)])
    means, counts = context_of(reader(movie), 0)
    assert np.abs(means).max() < 0.01
    assert (counts[:, 0, 4, 4].sum(), counts[:, 0, 12, 12].sum()) == (23, 29)


@pytest.mark.parametrize(("kept_values", "reach", "most_reads"), [(2**24, 500, 1), (0, 63, 1), (0, 500, 4)])
def test_each_frame_is_read_a_bounded_number_of_times(kept_values, reach, most_reads):
    movie, reads = white(np.zeros((500, 16, 16)), 1), np.zeros(500, int)

    def read(key):
        reads[key[0]] += 1
        return movie[key]

    sliding = reader(LazyArray(movie.shape, movie.dtype, read), kept_values=kept_values, max_distance=reach)
    for places in np.arange(500).reshape(-1, 4).tolist():
        context_of(sliding, *places)
        assert kept_values or len(sliding._line._planes) < 170
    assert reads.max() <= most_reads


def test_a_movie_whose_far_spans_hold_every_frame_is_read_once():
    shape = (512, 256, 256)
    frames = white(np.zeros((7, *shape[1:])), 1).astype("f4")
    reads = np.zeros(shape[0], int)

    def read(key):
        reads[key[0]] += 1
        return frames[np.arange(shape[0])[key[0]] % len(frames)]

    assert Neighbourhood().list_spans(0, shape[0], shape[1] * shape[2])[-1].step == 1
    sliding = reader(LazyArray(shape, frames.dtype, read), planes=1024)
    for place in (0, 200):
        context_of(sliding, place, box=(slice(0, 256),) * 2)
    assert reads.max() == 1


@pytest.mark.parametrize("motion", [None, Motion(0, np.random.default_rng(0).normal(0, 1, (90, 2)))])
def test_the_context_does_not_depend_on_how_it_is_split_for_the_cache(monkeypatch, motion):
    movie = white(np.zeros((90, 16, 16)), 1)
    whole = context_of(reader(movie, motion=motion), *range(40, 47))
    monkeypatch.setattr(fusion, "CACHED_VALUES", 3 * 8 * 16 * 16)  # three planes' far spans
    np.testing.assert_allclose(context_of(reader(movie, motion=motion), *range(40, 47)), whole, atol=1e-4)


def test_adjacent_planes_are_read_for_any_boxes_and_are_masked():
    movie = white(np.zeros((5, 16, 16)), 1)
    movie[2, 3, 4] = np.inf
    corner = (slice(8, 16), slice(0, 8))
    places = [((1,), BOX), ((4,), BOX), ((0,), corner)]
    planes = Neighbourhood().read_adjacent(Channel(ne.Stack(movie, "TYX")), places)
    expected = [np.where(np.isinf(movie[2]), np.nan, movie[2]), movie[3], movie[1][corner]]
    for plane, each in zip(planes, expected, strict=True):
        np.testing.assert_array_equal(plane[0], each)
    assert Neighbourhood(stride=9).read_adjacent(Channel(ne.Stack(movie, "TYX")), places) == [None] * 3


def test_a_frame_that_was_saved_twice_is_no_context():
    movie = white(np.zeros((4, 16, 16)), 1)[[0, 1, 1, 2]]
    assert context_of(reader(movie), 1).counts[:4, 0, 0, 0].tolist() == [1, 0, 0, 1]


def test_the_context_is_shifted_onto_the_frame_out_to_its_edges():
    shifts = np.random.default_rng(0).normal(0, 2, (30, 2))
    movie, whole = moving(blobs((64, 64), width=3), shifts, 32), (slice(0, 32),) * 2
    means, counts = context_of(reader(movie, motion=Motion(0, shifts)), 12, box=whole)
    assert np.sqrt(np.mean((means - movie[12])[counts > 0] ** 2)) < 0.01
    assert np.mean(counts.sum(0) > 3) > 0.97
    part = context_of(reader(movie, motion=Motion(0, shifts)), 12, box=(slice(8, 24), slice(16, 32)))
    np.testing.assert_allclose(part.planes, means[..., 8:24, 16:], atol=1e-5)


def test_a_long_drift_does_not_enlarge_the_sums():
    shifts = np.outer(np.arange(-150, 150), [0, 1.0])
    movie = np.stack([blobs((16, 320), width=3)[:, 300 - place :][:, :16] for place in range(300)])
    sliding = reader(movie, motion=Motion(0, shifts))
    for place in range(100, 200):
        means, counts = context_of(sliding, place)
        assert np.abs(means - movie[place])[counts > 0].max() < 1e-5
        assert sliding._line._absent.values.shape[-1] < 120
