"""The result of analysing channels that are denoised together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from napari_esure.analysis.joint.basis import Basis
from napari_esure.analysis.joint.eigenimages import Eigenimages
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.joined import JoinedChannels

NEEDED_FRACTION = 0.9  # of a spot in the strongest channel; the same from which its sum counts as reliable


@dataclass(frozen=True)
class JointAnalysis(ChannelAnalysis):
    """Everything that is learnt about joined channels before training.

    The inherited attributes describe the strongest of the channels, which stands for all in pictures and in checks.

    Attributes
    ----------
    joined
        The channels.
    strongest
        The number of the strongest.
    basis
        Their spectra and their noise.
    family_sigmas
        The parameter `sigma` that the family of their noise has in each. A bias of the noise is in proportion to it.
    eigenimages
        Their projection onto those spectra.
    eigenimage_analyses
        The noise and the context of each eigenimage.
    """

    joined: JoinedChannels = field(kw_only=True)
    strongest: int = field(kw_only=True)
    basis: Basis = field(kw_only=True)
    family_sigmas: Array = field(kw_only=True, compare=False)
    eigenimages: Eigenimages = field(kw_only=True)
    eigenimage_analyses: tuple[ChannelAnalysis, ...] = field(kw_only=True)

    @property
    def name(self) -> str:
        return self.joined.name

    @property
    def channels(self) -> Sequence[Channel]:
        return list(self.joined)

    @property
    def network_inputs(self) -> Sequence[ChannelAnalysis]:
        return self.eigenimage_analyses

    @property
    def usual_spectrum(self) -> Array:
        """By how much each eigenimage rises on average, where the whitened strongest channel rises by 1."""
        variances = np.array([each.std**2 for each in self.eigenimage_analyses])
        weights = self.basis.spectra[self.strongest]
        return np.asarray(variances * weights.conj() / (variances @ np.abs(weights) ** 2))

    @property
    def signal_gain(self) -> float:
        # A spot comes back only if the weaker eigenimages keep it too. So the weakest of those that it needs counts.
        gains = np.abs(self.usual_spectrum)
        fractions = gains * np.abs(self.basis.spectra[self.strongest])
        order = np.argsort(-gains)
        last_needed = np.searchsorted(np.cumsum(fractions[order]), NEEDED_FRACTION)
        return float(gains[order[last_needed]])

    @property
    def findings(self) -> list[str]:
        rank = self.basis.rank
        components = "one principal component" if rank == 1 else f"{rank} principal components"
        return [f"denoised together, as {components} (--joint none denoises each alone)", *super().findings]

    def describe_noise(self) -> str:
        return f"{super().describe_noise()} in the strongest"
