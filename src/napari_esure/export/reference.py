"""Generate noisy test frames, with the result that an exported model must give for them.

Tracing a model can silently change what it computes, so every export is run on such frames before it is written. They
are also the test images of a bioimage.io package, which therefore holds none of the user's pixels.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from napari_esure.data.array_types import Array
from napari_esure.data.sample_images import make_cells
from napari_esure.errors import InputError
from napari_esure.export.graph import Graph
from napari_esure.noise.model import NoiseModel

# The documentation promises that no pixel of an export is off by more than this, in units of the noise's standard
# deviation σ.
TOLERANCE = 1 / 50
# The range from the darkest pixel of the test scene to the brightest, in units of σ. It is a judgement of what is
# usual.
SCENE_CONTRAST = 12


@dataclass(frozen=True)
class ReferenceFrames:
    """Test frames, and their correct result.

    Attributes
    ----------
    noisy, restored
        The input and the result, as float32 of shape (batch, 1, y, x) and in the units of the training images.
    sigma
        The standard deviation of the noise, in the same units.
    """

    noisy: Array
    restored: Array
    sigma: float

    @classmethod
    def generate(cls, graph: Graph, noise: NoiseModel, count: int, height: int, width: int) -> ReferenceFrames:
        """Add noise to `count` copies of a generated image of cells, and restore them with the untraced `graph`."""
        scene = make_cells(max(height, width)).clean[:height, :width]
        # The scene starts at the lowest brightness at which the noise was measured, or else at the typical one.
        # `points` are the measured (brightness, variance), darkest first.
        darkest = noise.points[0][0] if noise.points else noise.level
        clean = darkest + SCENE_CONTRAST * noise.sigma * (scene - scene.min()) / np.ptp(scene)

        template = torch.empty(1, 1, height, width, dtype=torch.float32)  # the noise is drawn in its shape and type
        unit_noise = [graph.noise.draw(template, torch.Generator().manual_seed(seed))[0] for seed in range(count)]
        noisy = (clean + noise.std(clean) * np.stack(unit_noise)).astype(np.float32)
        if np.spacing(np.abs(noisy).max()) > TOLERANCE * noise.sigma:
            raise InputError("An export takes float32, which is too coarse for noise so faint beside the brightness.")
        with torch.no_grad():
            restored = graph(torch.from_numpy(noisy)).numpy()
        return cls(noisy, restored, noise.sigma)

    def check(self, result: Array, format_name: str) -> None:
        """Raise an InputError unless an export's result for the noisy frames is within `TOLERANCE` at every pixel."""
        max_error = np.inf
        if result.shape == self.restored.shape:
            max_error = np.abs(result - self.restored).max() / self.sigma
        if not max_error <= TOLERANCE:  # written so that NaN fails too
            raise InputError(
                f"As {format_name}, the model's result is off by {max_error:.2g} σ, so nothing was written. "
                f"Please report this, with the version of torch ({torch.__version__})."
            )
