import numpy as np
from scenes import white

import napari_esure as ne
from napari_esure.reconstruction.deconvolution.groups import group_by_noise


def noise_of(sigmas):
    return white(np.zeros((*np.shape(sigmas), 32, 32)), np.asarray(sigmas)[..., None, None])


def test_a_group_reads_its_own_planes_along_each_axis():
    pixels = noise_of([[1, 5, 1], [20, 20, 20]])
    groups = group_by_noise(ne.Stack(pixels, "QTYX"), "YX")
    assert [group.indices for group in groups] == [{0: [0], 1: [0, 2]}, {0: [0], 1: [1]}, {0: [1]}]
    np.testing.assert_array_equal(groups[0].stack.data[...], pixels[:1, ::2])
    np.testing.assert_array_equal(groups[0].stack.data[0, 1, 3:9], pixels[0, 2, 3:9])


def test_volumes_similar_frames_and_blank_ones_stay_together():
    for sigmas, axes, solved in (([1, 5, 20], "ZYX", "ZYX"), ([10, 9, 8], "TYX", "YX"), ([5, 0, 5], "TYX", "YX")):
        stack = ne.Stack(noise_of(sigmas), axes)
        assert [group.stack for group in group_by_noise(stack, solved)] == [stack]
