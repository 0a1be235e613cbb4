import pytest
import torch

from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.photon import Photon


@pytest.mark.parametrize("gain", [0, 1e-4, 0.3, 3])
def test_stabilising_can_be_undone(gain):
    noise, y = BatchNoise.of([[Photon(0, 1, gain=gain)]]), torch.linspace(-20, 200, 500).view(1, 1, 1, -1)
    torch.testing.assert_close(noise.unstabilise(noise.stabilise(y)), y, atol=1e-3, rtol=1e-4)
