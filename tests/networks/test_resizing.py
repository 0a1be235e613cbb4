import pytest
import torch
from torch.nn import functional

from napari_esure.networks.resizing import average_pool, upsample

PLANES = torch.randn(2, 3, 12, 20, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("factor", [2, 4])
def test_upsampling_is_bilinear_interpolation(factor):
    expected = functional.interpolate(PLANES, scale_factor=factor, mode="bilinear")
    torch.testing.assert_close(upsample(PLANES, factor), expected)


@pytest.mark.parametrize(("side", "step"), [(2, 2), (4, 4), (4, 2)])
def test_pooling_averages_boxes_and_leaves_its_input_alone(side, step):
    planes = PLANES.clone()
    padded = functional.pad(PLANES, [(side - step) // 2] * 4, "replicate")
    torch.testing.assert_close(average_pool(planes, side, step), functional.avg_pool2d(padded, side, step))
    assert torch.equal(planes, PLANES)
