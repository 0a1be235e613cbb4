"""Generated frames with a model's noise, and the result that an export must give for them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from napari_esure.data.array_types import Array
from napari_esure.data.sample_images import cells
from napari_esure.errors import InputError
from napari_esure.export.graph import Graph
from napari_esure.noise.model import NoiseModel

TOLERANCE = 1 / 50  # of σ, at any pixel; what the documentation promises
CONTRAST = 12  # σ, from the darkest pixel of the scene to the brightest; a judgement of what is usual


@dataclass(frozen=True)
class ReferenceFrames:
    """Both arrays are float32, of (batch, 1, y, x)."""

    noisy: Array
    restored: Array
    sigma: float

    @classmethod
    def generate(cls, graph: Graph, noise: NoiseModel, count: int, height: int, width: int) -> ReferenceFrames:
        """Draw frames, and restore them with the graph before it is traced."""
        scene = cells(max(height, width)).clean[:height, :width]
        darkest = noise.points[0][0] if noise.points else noise.level
        clean = darkest + CONTRAST * noise.sigma * (scene - scene.min()) / np.ptp(scene)
        like = torch.empty(count, 1, height, width, dtype=torch.float32)
        draws = (graph.noise.draw(frame[None], torch.Generator().manual_seed(n))[0] for n, frame in enumerate(like))
        noisy = (clean + noise.std(clean) * np.stack([*draws])).astype(np.float32)
        if np.spacing(np.abs(noisy).max()) > TOLERANCE * noise.sigma:
            raise InputError("An export takes float32, which is too coarse for noise so faint beside the brightness.")
        with torch.no_grad():
            return cls(noisy, graph(torch.from_numpy(noisy)).numpy(), noise.sigma)

    def check(self, result: Array, name: str) -> None:
        apart = np.abs(result - self.restored).max() / self.sigma if result.shape == self.restored.shape else np.inf
        if not apart <= TOLERANCE:
            raise InputError(
                f"As {name}, the model's result is off by {apart:.2g} σ, so nothing was written. "
                f"Please report this, with the version of torch ({torch.__version__})."
            )
