"""A predictor for joined channels, by which they are assessed as one ordinary channel is.

It restores all of them, and shows only the strongest. Spots that are added to that one alone are the hardest to keep,
since no other channel bears them out.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel, Index
from napari_esure.data.perturbed import PerturbedChannel
from napari_esure.data.stack import Box
from napari_esure.inference.joint.recombination import examine_remainder, recombine
from napari_esure.inference.predictor import Predictor
from napari_esure.networks.model import Model


class JointPredictor(Predictor):
    """The model, set up for joined channels, with one pass."""

    analysis: JointAnalysis

    def __init__(self, model: Model, analysis: JointAnalysis) -> None:
        super().__init__(model, analysis)
        self._eigenimage_predictors = [Predictor(model, each) for each in analysis.eigenimage_analyses]

    def with_channel(self, channel: Channel) -> JointPredictor:
        """Return a predictor for which the strongest channel is perturbed, and the eigenimages with it."""
        assert isinstance(channel, PerturbedChannel)
        analysis = self.analysis
        get_added = functools.cache(channel.get_added)
        weights = analysis.basis.spectra[analysis.strongest].conj() / analysis.basis.scales[analysis.strongest]

        def get_weighted(weight: complex, index: Index) -> Array | None:
            added = get_added(index)
            return None if added is None else channel.encoding.decode(weight * channel.encoding.encode(added))

        other = copy.copy(self)
        corrected = {**analysis.joined.corrected, analysis.strongest: replace(channel, get_added=get_added)}
        other.analysis = replace(analysis, joined=replace(analysis.joined, corrected=corrected))
        other._eigenimage_predictors = [
            predictor.with_channel(
                PerturbedChannel(
                    **vars(predictor.analysis.channel),
                    box=channel.box,
                    get_added=functools.partial(get_weighted, weight),
                )
            )
            for predictor, weight in zip(self._eigenimage_predictors, weights, strict=True)
        ]
        return other

    def run(self, indices: Sequence[Index], box: Box) -> Tensor:
        """Denoise a box of some planes without a halo, and return the strongest channel in its standard units."""
        analysis = self.analysis
        encoding = analysis.channel.encoding
        noisy = []
        restored = []
        for predictor in self._eigenimage_predictors:
            noisy.append(encoding.encode(predictor.analysis.channel.inspect_planes(indices, box).values))
            restored.append(
                encoding.encode(predictor.analysis.from_standard(predictor.run(indices, box).cpu().numpy()))
            )

        strongest = slice(analysis.strongest, analysis.strongest + 1)
        planes = []
        for index, before, after in zip(indices, np.concatenate(noisy, 1), np.concatenate(restored, 1), strict=True):
            examined = examine_remainder(analysis, index, box, before, after)
            planes.append(encoding.decode(recombine(analysis, examined, strongest, index, box, box)))
        return torch.from_numpy(analysis.to_standard(np.stack(planes)))
