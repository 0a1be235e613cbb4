"""The trained noise estimator: a network that gives the local variance and the power spectrum of an image's noise.

The image is divided into cells of 8 × 8 pixels. Each cell is described by the cosine spectrum of the block of 16 × 16
pixels around it, and by learnt features of its pixels. A few rounds of attention then compare the cells across the
image. The network gives three quantiles of each value, so it also says when the image does not tell noise from
specimen.

The names of the layers are the keys of its saved weights. The constants, including the small numbers that keep
logarithms and divisions finite, are those that it was trained with, and cannot be changed without training it again.
`planes` are tensors of (image, feature, y, x), and σ is the noise's standard deviation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.noise.estimation.cell_size import CELL_SIDE

# The outputs.
QUANTILES = (0.1, 0.5, 0.9)  # the low end of an interval, the best estimate, and the high end
# The frequencies of the estimated spectrum along each axis, from 0 to half a cycle per pixel in steps of 1 / 32.
SPECTRUM_FREQUENCIES = 17
SPECTRUM_FLOOR = 0.02  # is added to the spectrum, whose mean is 1, so that its logarithm stays bounded

# The inputs.
BLOCK_SIDE = 2 * CELL_SIDE  # pixels; local spectra are taken in blocks that overlap by half
SPECTRAL_BANDS = (BLOCK_SIDE // 2) ** 2  # the bands of a local spectrum, each the mean of 2 × 2 cosine coefficients
LEVEL_FEATURES = 3  # a block's features besides its bands: its energy, and its brightness in local and in typical σ
# Two high-pass images are made, by subtracting the mean over squares of these sides, in pixels.
FINE_FILTER_SIDE = 3
COARSE_FILTER_SIDE = 9
MIN_BLOCK_ENERGY = 1e-8  # as a fraction of the finer high-pass image's variance; a block with less is constant

# The size of the network, which trades accuracy against time.
HALF_SIZE_FEATURES = 32  # for each 2 × 2 pixels
QUARTER_SIZE_FEATURES = 48  # for each 4 × 4 pixels
CELL_FEATURES = 112  # for each cell
SUMMARY_FEATURES = 256  # for the whole image
ATTENTION_HEADS = 4  # the number of weighted means of the cells that each round takes
ROUNDS = 3  # the number of exchanges between the cells and the summary (see `Round`)

MASKED_LOGIT = 30  # is subtracted from the logit of a constant cell, which leaves it no attention


class NetworkEstimate(NamedTuple):
    """The `QUANTILES` of the noise's properties.

    Attributes
    ----------
    log_variance
        The logarithm of each cell's variance in the image's units, as (image, quantile, y, x).
    log_spectrum
        ``log(power + SPECTRUM_FLOOR)``, as (image, quantile, SPECTRUM_FREQUENCIES, SPECTRUM_FREQUENCIES).
    """

    log_variance: Tensor
    log_spectrum: Tensor


def box_filter(planes: Tensor, side: int) -> Tensor:
    """Return the mean of the square around each pixel."""
    means: Tensor = box_sums(planes, side) / box_sums(torch.ones_like(planes[:1, :1]), side)
    return means


def average_blocks(planes: Tensor) -> Tensor:
    """Return the mean of the block around each cell."""
    return functional.avg_pool2d(planes, BLOCK_SIDE, stride=CELL_SIDE, padding=CELL_SIDE // 2, count_include_pad=False)


def upsample_cells(cells: Tensor) -> Tensor:
    """Interpolate from one value for each cell to one for each pixel."""
    return functional.interpolate(cells, scale_factor=CELL_SIDE, mode="bilinear")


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
    """One exchange between the cells and a summary of the whole image.

    `local` mixes neighbouring cells. `attention` weighs the cells, `gather` adds their weighted means to the summary,
    and `think` transforms the summary. `tell` passes the summary back to every cell, and `each` transforms the cells
    one by one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.local = Residual(CELL_FEATURES)
        self.each = Residual(CELL_FEATURES, kernel_size=1)
        self.attention = nn.Conv2d(CELL_FEATURES, ATTENTION_HEADS, 1)
        self.gather = nn.Conv2d(ATTENTION_HEADS * CELL_FEATURES, SUMMARY_FEATURES, 1)
        self.think = Residual(SUMMARY_FEATURES, kernel_size=1)
        self.tell = nn.Conv2d(SUMMARY_FEATURES, CELL_FEATURES, 1)

    def forward(self, cells: Tensor, summary: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.local(cells)
        logits = self.attention(cells).float()
        weights = torch.where(is_valid, logits, logits - MASKED_LOGIT).flatten(2).softmax(2)
        pooled = (weights @ cells.flatten(2).mT).flatten(1)[..., None, None]
        summary = self.think(summary + self.gather(pooled))
        return self.each(cells + self.tell(summary)), summary


class NoiseEstimator(nn.Module):
    """The estimator. It takes images (image, 1, y, x) in any units, whose sides are multiples of `CELL_SIDE`."""

    basis: Tensor  # windowed cosines, as (frequency, pixel)

    def __init__(self) -> None:
        super().__init__()
        positions = (torch.arange(BLOCK_SIDE, dtype=torch.float32) + 0.5) / BLOCK_SIDE
        cosines = (math.pi * torch.arange(BLOCK_SIDE, dtype=torch.float32)[:, None] * positions).cos()
        basis = cosines * (math.pi * positions).sin()  # the window keeps a gradient out of the high frequencies
        self.register_buffer("basis", basis / basis.norm(dim=1, keepdim=True), persistent=False)
        self.pixels = nn.Sequential(
            nn.Conv2d(2, HALF_SIZE_FEATURES, 4, stride=2, padding=1),
            Residual(HALF_SIZE_FEATURES),
            nn.Conv2d(HALF_SIZE_FEATURES, QUARTER_SIZE_FEATURES, 2, stride=2),
            Residual(QUARTER_SIZE_FEATURES),
            nn.Conv2d(QUARTER_SIZE_FEATURES, CELL_FEATURES, 2, stride=2),
        )
        self.spectra = nn.Conv2d(SPECTRAL_BANDS + LEVEL_FEATURES, CELL_FEATURES, 1)
        self.rounds = nn.ModuleList(Round() for _ in range(ROUNDS))
        self.variance = nn.Conv2d(CELL_FEATURES, len(QUANTILES), 1)
        self.spectrum = nn.Conv2d(SUMMARY_FEATURES, len(QUANTILES) * SPECTRUM_FREQUENCIES**2, 1)

    def forward(self, image: Tensor) -> NetworkEstimate:
        # The image is normalised, so that the estimate does not depend on its offset and scale.
        image = image - image.mean((2, 3), keepdim=True)
        unit = (image - box_filter(image, FINE_FILTER_SIDE)).std((1, 2, 3), keepdim=True) + 1e-30
        image = image / unit
        features, log_energy, is_valid = self._describe_blocks(image)
        details = _normalise_details(image)
        with torch.autocast("cuda", torch.bfloat16, enabled=image.is_cuda, cache_enabled=False):
            cells = self.spectra(features) + self.pixels(details.contiguous(memory_format=torch.channels_last))
            summary = cells.new_zeros(())
            for layer in self.rounds:
                cells, summary = layer(cells, summary, is_valid)
        log_variance = self.variance(cells.float()) + log_energy + 2 * unit.log()
        log_spectrum = self.spectrum(summary.float()).reshape(
            len(image), -1, SPECTRUM_FREQUENCIES, SPECTRUM_FREQUENCIES
        )
        return NetworkEstimate(log_variance, log_spectrum)

    def _describe_blocks(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Describe the block around each cell by its spectrum and brightness.

        Returns
        -------
        features : Tensor
            For each cell: the shape of its log spectrum, its energy against the image's typical energy, and its
            brightness in units of the local and of the typical σ. All are halved, which is only a fixed scaling.
        log_energy : Tensor
            The mean of the log spectrum, which the estimated log variance is a correction to.
        is_valid : Tensor
            False where the block is constant.
        """
        padded = functional.pad(image, (CELL_SIDE // 2,) * 4, "reflect")
        blocks = padded.unfold(2, BLOCK_SIDE, CELL_SIDE).unfold(3, BLOCK_SIDE, CELL_SIDE)[:, 0]
        block_means = blocks.mean((3, 4), keepdim=True)
        energy = (self.basis @ (blocks - block_means) @ self.basis.T).square()
        row_pairs = energy[..., ::2, :] + energy[..., 1::2, :]
        bands = (row_pairs[..., ::2] + row_pairs[..., 1::2]) / 4  # the mean of 2 × 2 coefficients
        bands = bands.flatten(3).permute(0, 3, 1, 2)
        mean_energy = bands.mean(1, keepdim=True)
        is_valid = mean_energy > MIN_BLOCK_ENERGY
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
    """Return two high-pass images, each divided by its local standard deviation, with asinh to shrink large values."""
    details = torch.cat([image - box_filter(image, FINE_FILTER_SIDE), image - box_filter(image, COARSE_FILTER_SIDE)], 1)
    local_variance = upsample_cells(average_blocks(details.square()) + 1e-6)
    return _asinh(details * local_variance.rsqrt())


def _asinh(values: Tensor) -> Tensor:
    """Return the inverse hyperbolic sine, several times as quickly as torch's own function on a processor.

    This formula suits only inputs, since its gradient at 0 is wrong, and only values whose squares do not overflow.
    """
    return (values.abs() + (values.square() + 1).sqrt()).log().copysign(values)
