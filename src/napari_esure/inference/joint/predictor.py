"""A predictor for joined channels, by which they are assessed as one ordinary channel is.

It restores the eigenimages, and shows the strongest channel that they make up. The remainder is left out.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index
from napari_esure.data.perturbed import PerturbedChannel
from napari_esure.data.stack import Box
from napari_esure.inference.predictor import Part, Predictor
from napari_esure.networks.model import Model


class JointPredictor(Predictor):
    """The model, set up for joined channels, with one pass."""

    analysis: JointAnalysis

    def __init__(self, model: Model, analysis: JointAnalysis) -> None:
        super().__init__(model, analysis)
        self._eigenimage_predictors = [Predictor(model, each) for each in analysis.eigenimage_analyses]

    def with_channel(self, channel: Channel) -> JointPredictor:
        """Return a predictor for which what is added to the strongest channel has the usual spectrum in all others."""
        assert isinstance(channel, PerturbedChannel)
        get_added = functools.cache(channel.get_added)

        def get_weighted(weight: complex, index: Index) -> Array | None:
            added = get_added(index)
            return None if added is None else channel.encoding.decode(weight * channel.encoding.encode(added))

        weights = self.analysis.usual_spectrum / self.analysis.basis.scales[self.analysis.strongest]
        other = copy.copy(self)
        other._eigenimage_predictors = []
        for predictor, weight in zip(self._eigenimage_predictors, weights, strict=True):
            get_own = functools.partial(get_weighted, weight)
            perturbed = PerturbedChannel(**vars(predictor.analysis.channel), box=channel.box, get_added=get_own)
            other._eigenimage_predictors.append(predictor.with_channel(perturbed))
        return other

    def restore_eigenimages(self, indices: Sequence[Index], box: Box) -> Array:
        """Denoise a box of some planes without a halo, and return it as (plane, eigenimage, y, x)."""
        restored = []
        for predictor in self._eigenimage_predictors:
            values = predictor.analysis.from_standard(predictor.run(indices, box).cpu().numpy())
            restored.append(predictor.analysis.channel.encoding.encode(values))
            predictor.clear_cache()  # or the neighbouring planes of every eigenimage would be held at once
        return np.concatenate(restored, axis=1)

    @staticmethod
    def run_together(parts: Sequence[Part]) -> Sequence[Tensor]:
        """Run the parts one by one, since each stands for many eigenimages."""
        return [part.predictor.run(part.indices, part.window) for part in parts]

    def run(self, indices: Sequence[Index], box: Box) -> Tensor:
        analysis = self.analysis
        strongest = slice(analysis.strongest, analysis.strongest + 1)
        planes = np.stack(
            [analysis.basis.to_channels(each, strongest) for each in self.restore_eigenimages(indices, box)]
        )
        standard = torch.from_numpy(analysis.to_standard(analysis.channel.encoding.decode(planes))).to(self.device)
        return self.noise.correct_bias(standard, standard)
