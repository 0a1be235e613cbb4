"""A network that measures the noise of one image: its variance at each place, and its power spectrum.

It gives three quantiles of each value, so it also says when the image does not tell noise from specimen. The names of
the layers are the keys of its saved weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.noise.estimation.cells import CELL

QUANTILES = (0.1, 0.5, 0.9)
BLOCK = 2 * CELL  # pixels; local spectra are taken in blocks that overlap by half
BANDS = (BLOCK // 2) ** 2  # of a local spectrum, each the mean of 2 × 2 cosine coefficients
FREQUENCIES = 17  # of the estimated spectrum along each axis, from 0 to half a cycle per pixel
SPECTRUM_FLOOR = 0.02  # is added to the spectrum, whose mean is 1, before its logarithm is taken
WIDTH = 112  # features of each cell
SUMMARY_WIDTH = 256  # features of the whole image
ATTENTION_HEADS = 4
ROUNDS = 3
MASKED_LOGIT = 30  # is subtracted for a cell without noise, which leaves it no attention


class NetworkEstimate(NamedTuple):
    """The `QUANTILES` of the noise's properties, along axis 1."""

    log_variance: Tensor  # (image, quantile, y, x), for each cell, in the image's units
    log_spectrum: Tensor  # (image, quantile, FREQUENCIES, FREQUENCIES): log(power + SPECTRUM_FLOOR)


def box_filter(planes: Tensor, side: int) -> Tensor:
    """Return the mean of the square around each pixel."""
    means: Tensor = box_sums(planes, side) / box_sums(torch.ones_like(planes[:1, :1]), side)
    return means


def average_blocks(planes: Tensor) -> Tensor:
    """Return the mean of the block around each cell."""
    return functional.avg_pool2d(planes, BLOCK, CELL, CELL // 2, count_include_pad=False)


def upsample_cells(cells: Tensor) -> Tensor:
    """Interpolate from one value for each cell to one for each pixel."""
    return functional.interpolate(cells, scale_factor=CELL, mode="bilinear")


class Residual(nn.Module):
    """A residual block of two convolutions."""

    def __init__(self, width: int, kernel_size: int = 3) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2)
        self.second = nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(functional.silu(x))
        return x + self.second(functional.silu(hidden))


class Round(nn.Module):
    """Mixes neighbouring cells, pools them by attention into a summary of the image, and passes that to every cell."""

    def __init__(self) -> None:
        super().__init__()
        self.local = Residual(WIDTH)
        self.each = Residual(WIDTH, kernel_size=1)
        self.attention = nn.Conv2d(WIDTH, ATTENTION_HEADS, 1)
        self.gather = nn.Conv2d(ATTENTION_HEADS * WIDTH, SUMMARY_WIDTH, 1)
        self.think = Residual(SUMMARY_WIDTH, kernel_size=1)
        self.tell = nn.Conv2d(SUMMARY_WIDTH, WIDTH, 1)

    def forward(self, cells: Tensor, summary: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.local(cells)
        logits = self.attention(cells).float()
        weights = torch.where(is_valid, logits, logits - MASKED_LOGIT).flatten(2).softmax(2)
        pooled = (weights @ cells.flatten(2).mT).flatten(1)[..., None, None]
        summary = self.think(summary + self.gather(pooled))
        return self.each(cells + self.tell(summary)), summary


class NoiseEstimator(nn.Module):
    """Estimates the noise of images (image, 1, y, x) in any units, whose sides are multiples of `CELL`."""

    basis: Tensor

    def __init__(self) -> None:
        super().__init__()
        positions = (torch.arange(BLOCK, dtype=torch.float32) + 0.5) / BLOCK
        cosines = (math.pi * torch.arange(BLOCK, dtype=torch.float32)[:, None] * positions).cos()
        basis = cosines * (math.pi * positions).sin()  # the window keeps a gradient out of the high frequencies
        self.register_buffer("basis", basis / basis.norm(dim=1, keepdim=True), persistent=False)
        self.pixels = nn.Sequential(
            nn.Conv2d(2, 32, 4, stride=2, padding=1),
            Residual(32),
            nn.Conv2d(32, 48, 2, stride=2),
            Residual(48),
            nn.Conv2d(48, WIDTH, 2, stride=2),
        )
        self.spectra = nn.Conv2d(BANDS + 3, WIDTH, 1)
        self.rounds = nn.ModuleList(Round() for _ in range(ROUNDS))
        self.variance = nn.Conv2d(WIDTH, len(QUANTILES), 1)
        self.spectrum = nn.Conv2d(SUMMARY_WIDTH, len(QUANTILES) * FREQUENCIES**2, 1)

    def forward(self, image: Tensor) -> NetworkEstimate:
        image = image - image.mean((2, 3), keepdim=True)
        unit = (image - box_filter(image, 3)).std((1, 2, 3), keepdim=True) + 1e-30
        image = image / unit
        features, log_energy, is_valid = self._describe_blocks(image)
        details = _normalise_details(image)
        with torch.autocast("cuda", torch.bfloat16, enabled=image.is_cuda, cache_enabled=False):
            cells = self.spectra(features) + self.pixels(details.contiguous(memory_format=torch.channels_last))
            summary = cells.new_zeros(())
            for layer in self.rounds:
                cells, summary = layer(cells, summary, is_valid)
        log_variance = self.variance(cells.float()) + log_energy + 2 * unit.log()
        log_spectrum = self.spectrum(summary.float()).reshape(len(image), -1, FREQUENCIES, FREQUENCIES)
        return NetworkEstimate(log_variance, log_spectrum)

    def _describe_blocks(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Describe the block around each cell by its spectrum and brightness.

        Returns
        -------
        features : Tensor
            The shape of the spectrum, its level against the image's, and the brightness in local and in typical σ.
        log_energy : Tensor
            The mean of the log spectrum, which the estimated log variance is a correction to.
        is_valid : Tensor
            False where the block is constant.
        """
        padded = functional.pad(image, (CELL // 2,) * 4, "reflect")
        blocks = padded.unfold(2, BLOCK, CELL).unfold(3, BLOCK, CELL)[:, 0]
        block_means = blocks.mean((3, 4), keepdim=True)
        energy = (self.basis @ (blocks - block_means) @ self.basis.T).square()
        bands = energy.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).mean((4, 6))
        bands = bands.flatten(3).permute(0, 3, 1, 2)
        mean_energy = bands.mean(1, keepdim=True)
        is_valid = mean_energy > 1e-8
        log_bands = (bands + 1e-6 * mean_energy + 1e-6).log()
        log_energy = log_bands.mean(1, keepdim=True)
        valid_count = is_valid.sum((2, 3), keepdim=True).clamp(min=1)
        typical_log_energy = log_energy.where(is_valid, 0).sum((2, 3), keepdim=True) / valid_count

        brightness = block_means[:, None, :, :, 0, 0]
        brightness = brightness - brightness.amin((2, 3), keepdim=True)
        local_snr = (brightness * (-log_energy / 2).exp()).asinh()
        typical_snr = (brightness * (-typical_log_energy / 2).exp()).asinh()
        features = torch.cat([log_bands - log_energy, log_energy - typical_log_energy, local_snr, typical_snr], 1)
        return features / 2, log_energy, is_valid


def _normalise_details(image: Tensor) -> Tensor:
    """Return two high-pass images, each divided by its local standard deviation and compressed."""
    details = torch.cat([image - box_filter(image, 3), image - box_filter(image, 9)], 1)
    local_variance = upsample_cells(average_blocks(details.square()) + 1e-6)
    return (details * local_variance.rsqrt()).asinh()
