"""The conditioning: a few numbers that tell the denoising network about the spatial structure of the noise.

These numbers give the correlation between pixels by their distance (the lag), and the size of any stripes, which are
offsets that a whole row or column shares. With these inputs, one network serves white, correlated and striped noise. A
patch is one image of a batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from napari_esure.noise.autocorrelation import SpatialNoise, correlation_at, sum_tails

if TYPE_CHECKING:
    from torch import Tensor

# The columns of the conditioning, in pairs for Y and X. The trained weights depend on their order.
_LAG_ONE = slice(0, 2)
_LAG_TWO = slice(2, 4)
_STRIPES = slice(4, 6)
_TAILS = slice(6, 8)
CONDITIONING_COLUMNS = _TAILS.stop  # the number of columns

# The tail is the sum of the correlations beyond lag 2. This factor brings its asinh to the size of the other columns.
TAIL_SCALE = 0.3


@dataclass(frozen=True)
class Conditioning:
    """The correlation and the stripes of each patch's noise, as one tensor of shape (patch, CONDITIONING_COLUMNS).

    Each named part is a view of shape (patch, 2), with one column for Y and one for X. White noise has only zeros.
    """

    values: Tensor

    @classmethod
    def from_parts(cls, *, lag_one: Tensor, lag_two: Tensor, stripes: Tensor, tails: Tensor) -> Conditioning:
        """Join the parts, which have the shape (patch, 2)."""
        import torch

        return cls(torch.cat([lag_one, lag_two, stripes, tails], 1))

    @property
    def lag_one(self) -> Tensor:
        """The correlation between adjacent pixels."""
        return self.values[:, _LAG_ONE]

    @property
    def lag_two(self) -> Tensor:
        """The correlation between pixels that are two apart."""
        return self.values[:, _LAG_TWO]

    @property
    def stripes(self) -> Tensor:
        """The standard deviations of the offsets of rows and of columns, over that of the other noise."""
        return self.values[:, _STRIPES]

    @property
    def tails(self) -> Tensor:
        """The sum s of the correlations at longer lags, as ``TAIL_SCALE * asinh(s)``."""
        return self.values[:, _TAILS]

    def with_stripes(self, stripes: Tensor) -> Conditioning:
        """Return the conditioning of the same noise with other stripes."""
        return self.from_parts(lag_one=self.lag_one, lag_two=self.lag_two, stripes=stripes, tails=self.tails)

    def transpose(self) -> Conditioning:
        """Return the conditioning of the same patches with Y and X swapped."""
        return Conditioning(self.values.unflatten(1, (-1, 2)).flip(2).flatten(1))


def compute_conditioning_row(model: SpatialNoise) -> list[float]:
    """Return the row of `Conditioning.values` for a patch with this noise."""
    lags = model.autocorrelation
    row = [0.0] * CONDITIONING_COLUMNS
    row[_LAG_ONE] = [correlation_at(lags, y=1, x=0), correlation_at(lags, y=0, x=1)]
    row[_LAG_TWO] = [correlation_at(lags, y=2, x=0), correlation_at(lags, y=0, x=2)]
    row[_STRIPES] = [model.row_sigma / model.sigma, model.column_sigma / model.sigma]
    row[_TAILS] = TAIL_SCALE * np.arcsinh(sum_tails(lags))
    return row
