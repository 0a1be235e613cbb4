"""Whether what was removed looks like the noise, and not like the specimen."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy import ndimage

from napari_esure.analysis.survey import Survey
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Stack
from napari_esure.data.validity import blank
from napari_esure.inference.restoration import read_result
from napari_esure.noise.estimation import blocks
from napari_esure.noise.estimation.blocks import Bands

# Empirical choices. A residual of pure noise has at most all of its variance; the rest allows for error in σ. Coarse
# detail is the DCT coefficients up to this order. A photon's variance over the last figure is added, for dark pixels.
MOST_RESIDUAL, COARSE_ORDER, PHOTON_DIVISOR = 1.15, 4, 50
# Windows that are read, bounded for speed: 9 million pixels for the true error, and 0.8 million for the check.
RMSE_SIDE, RMSE_WINDOWS, CHECK_SIDE, CHECK_WINDOWS = 768, 16, 256, 12


@dataclass(frozen=True)
class ResidualCheck:
    """The residual's variance as a share of the noise's: overall, and in coarse detail, where a specimen shows."""

    overall: float
    coarse: float

    @property
    def passed(self) -> bool:
        return self.overall < MOST_RESIDUAL and self.coarse < MOST_RESIDUAL

    def __str__(self) -> str:
        verdict = "looks like noise" if self.passed else "holds more than noise, so some of the specimen was removed"
        return (
            f"The residual {verdict} ({self.overall:.0%} of the noise's variance; {self.coarse:.0%} in coarse detail)."
        )


def true_rmse(surveys: Sequence[Survey], result: Stack, reference: Stack) -> float:
    """Against a clean image; per component, and on at most some millions of pixels a channel."""
    total, count = 0.0, 0
    for survey in surveys:
        for (index,), box in islice(scattered(survey.channel, RMSE_SIDE), RMSE_WINDOWS):
            restored, clean = (
                read_result(survey.channel.uncorrected(), stack, index, box) for stack in (result, reference)
            )
            stored = [survey.channel.encoding.encode(plane) for plane in (restored, clean)]
            total += np.nansum(np.abs(stored[0] - stored[1]) ** 2)
            count += int(np.isfinite(restored - clean).sum())
    return float(np.sqrt(total / max(count, 1)))


def check_residual(survey: Survey, result: Stack) -> ResidualCheck | None:
    if not survey.is_noisy:
        return None
    model, scaled = survey.noise[0], []
    for (index,), box in islice(scattered(survey.channel, CHECK_SIDE), CHECK_WINDOWS):
        noisy, restored = survey.channel.read(index, box), read_result(survey.channel, result, index, box)[0]
        restored = model.expected(restored)
        variance = model.variance(ndimage.uniform_filter(np.nan_to_num(restored), 3) if model.is_additive else restored)
        variance *= 1 if survey.noise_map is None else survey.noise_map.at(box)[0] ** 2
        variance = variance + model.row_sigma**2 + model.column_sigma**2 + model.gain**2 / PHOTON_DIVISOR + 1e-300
        scaled.append(np.where(blank(noisy), np.nan, (noisy[0] - restored) / np.sqrt(variance)))
    cut = blocks.cut([scaled], blocks.SIDE)[0]
    if len(cut) == 0:
        return None
    y, x = np.indices((blocks.SIDE, blocks.SIDE))
    coarse = Bands.of(model).energy(blocks.squared_dct(cut), np.flatnonzero((y + x <= COARSE_ORDER) & (y * x > 0)))
    return ResidualCheck(float(np.mean(cut**2)), float(coarse.mean()))
