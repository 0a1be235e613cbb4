"""Wrap a trained network as one torch module that can be traced for export: from raw values to denoised raw values.

The module holds all that napari-esure does around the network for a single plane, with one fixed noise model.
"""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from napari_esure.inference.flux import choose_window_cells
from napari_esure.inference.stages import Stages
from napari_esure.networks.model import Model
from napari_esure.noise.batch import BatchNoise
from napari_esure.noise.model import NoiseModel

# The names of the exported model's tensors, by which other programs refer to them.
INPUT_NAME = "noisy"
OUTPUT_NAME = "denoised"


class Graph(nn.Module):
    """One pass of a model over whole planes, without neighbouring planes and without correcting a detector's faults.

    Parameters
    ----------
    model
        The trained network. It is copied to the CPU, and the copy is frozen.
    noise
        The noise that every input is taken to have.
    """

    def __init__(self, model: Model, noise: NoiseModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu()
        # The network works in standard units, (raw value - origin) / unit, where the unit is the noise's standard
        # deviation at the typical brightness.
        self.origin = float(noise.origin)
        self.unit = float(noise.unit)
        self.noise = BatchNoise.from_models([[noise]])  # a batch of one image with one component
        # The stages are the network, and then the step that restores the total intensity (flux) of each neighbourhood.
        # `flux_cells` gives the size of those neighbourhoods.
        self.stages = Stages(self.model, flux_cells=choose_window_cells(noise))
        for name, value in vars(self.noise).items():
            if isinstance(value, Tensor):  # as buffers, they follow a traced module to another device
                self.register_buffer(name, value)
        self.eval().requires_grad_(False)

    def forward(self, counts: Tensor) -> Tensor:
        """Denoise raw values of shape (batch, 1, y, x), and return the same shape and units.

        `counts` are the detector's values, which need not be whole numbers or photons.
        """
        buffers: dict[str, Any] = dict(self.named_buffers(recurse=False))
        noise = replace(self.noise, **buffers)
        restored = self.stages((counts - self.origin) / self.unit, noise)
        return restored * self.unit + self.origin
