"""A second exposure in the target."""

from __future__ import annotations

from napari_esure.analysis.exposures import SecondExposure
from napari_esure.losses.pairings.plain import Pairing, Target


class Exposures(Pairing):
    """The target is the mean with the least noise, as in eSURE.

    Without a divergence, as in Noise2Noise, it must share no noise with the input, so it is the second exposure alone.
    """

    def target(self, partner: SecondExposure | None) -> Target:
        if self.divergence == "none":
            return Target(0.0, 0.0)
        return super().target(None) if partner is None else Target(partner.weight, partner.share)
