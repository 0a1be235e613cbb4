"""One pass of a model as a module that can be traced: from counts to counts, with the noise model fixed."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from napari_esure.inference.light import conserved, window_cells
from napari_esure.networks.model import GRID, Model
from napari_esure.noise.model import NoiseModel
from napari_esure.noise.tensors import BatchNoise

INPUT, OUTPUT = "noisy", "denoised"


class Graph(nn.Module):
    """What `Predictor` does to a whole plane that has no faults and no context. It takes (batch, 1, y, x)."""

    def __init__(self, model: Model, noise: NoiseModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu()
        self.origin, self.unit, self.noise = float(noise.origin), float(noise.unit), BatchNoise.of([[noise]])
        self.cells = window_cells(noise)
        for name, value in vars(self.noise).items():
            if isinstance(value, Tensor):  # as buffers, they follow a traced module to another device
                self.register_buffer(name, value)
        self.eval().requires_grad_(False)

    def forward(self, counts: Tensor) -> Tensor:
        buffers: dict[str, Any] = dict(self.named_buffers(recurse=False))
        noise = replace(self.noise, **buffers)
        y = _padded(_padded((counts - self.origin) / self.unit, 2), 3)
        restored = conserved(y, self.model(y, noise), noise, cells=self.cells)
        restored = noise.finished(y, restored)
        return restored[:, :, : counts.size(2), : counts.size(3)] * self.unit + self.origin


def _padded(planes: Tensor, axis: int) -> Tensor:
    """As `tiles.padded`. It goes by indices, since torch and ONNX reflect only once, too little for a short side."""
    side = planes.size(axis)
    places = torch.arange(side + (GRID - side % GRID) % GRID, device=planes.device)
    period = (2 * side - 2 + torch.zeros_like(places)).clamp(min=1)
    places = places % period
    return planes.index_select(axis, places.where(places < side, period - places))
