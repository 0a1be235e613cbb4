"""One pass of a model as a module that can be traced: from counts to counts, with the noise model fixed."""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from napari_esure.inference.flux import window_cells
from napari_esure.inference.stages import Stages
from napari_esure.networks.model import Model
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.model import NoiseModel

INPUT, OUTPUT = "noisy", "denoised"


class Graph(nn.Module):
    """The stages for a whole plane that has no faults and no context. It takes (batch, 1, y, x)."""

    def __init__(self, model: Model, noise: NoiseModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu()
        self.origin, self.unit, self.noise = float(noise.origin), float(noise.unit), BatchNoise.from_models([[noise]])
        self.stages = Stages(self.model, flux_cells=window_cells(noise))
        for name, value in vars(self.noise).items():
            if isinstance(value, Tensor):  # as buffers, they follow a traced module to another device
                self.register_buffer(name, value)
        self.eval().requires_grad_(False)

    def forward(self, counts: Tensor) -> Tensor:
        buffers: dict[str, Any] = dict(self.named_buffers(recurse=False))
        noise = replace(self.noise, **buffers)
        restored = self.stages((counts - self.origin) / self.unit, noise)
        return restored * self.unit + self.origin
