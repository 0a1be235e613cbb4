"""Training of the noise estimator, by quantile regression on the noise that several exposures reveal."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from napari_esure.noise.estimation.network import (
    QUANTILES,
    SPECTRUM_FLOOR,
    SPECTRUM_FREQUENCIES,
    NoiseEstimator,
    average_blocks,
    box_filter,
    upsample_cells,
)
from warm_start.synthesis.exposures import make_exposures
from warm_start.synthesis.sources import Sources
from warm_start.training.optimiser import GraphableOptimiser
from warm_start.training.trainer import BatchSize, Step, Trainer

# The tasks differ only in the size of the images, so that the attention serves any size.
TASK_PROBABILITIES = {"medium": 0.7, "small": 0.15, "large": 0.15}
BATCH_SIZES = {
    "medium": BatchSize(patches=24, side=160),
    "small": BatchSize(patches=48, side=80),
    "large": BatchSize(patches=13, side=216),
}
MIN_RELATIVE_VARIANCE = 1e-4  # of the image's mean; a cell with less is masked or saturated, and does not count
MAX_LOG_ERROR = 12  # larger errors give no gradient


class EstimatorTrainer(Trainer):
    """Trains the noise estimator, from random weights if there is no file at `start`."""

    def __init__(self, sources: Sources, start: Path, peak_rate: float, batch_size: BatchSize | None) -> None:
        device = sources.banks.device
        self.network = NoiseEstimator().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if start.exists():
            self.network.load_state_dict(load_file(start))
        self.quantiles = torch.tensor(QUANTILES, device=device)[:, None, None]
        optimiser = GraphableOptimiser(self.network, hidden=[self.network.pixels[1:], self.network.rounds])
        super().__init__(sources, optimiser, TASK_PROBABILITIES, peak_rate, batch_size)

    def compute_loss(self, step: Step) -> Tensor:
        exposures = make_exposures(self.make_sampler(BATCH_SIZES[step.task]), self.sources)
        estimate = self.network(exposures[:, :1])
        variance, spectrum = measure_noise(exposures)
        has_noise = variance > MIN_RELATIVE_VARIANCE * variance.mean((2, 3), keepdim=True)
        variance_loss = self._pinball_loss((variance + 1e-20).log() - estimate.log_variance)
        spectrum_loss = self._pinball_loss((spectrum + SPECTRUM_FLOOR).log() - estimate.log_spectrum)
        return variance_loss.where(has_noise, 0).mean() + spectrum_loss.mean()

    def collect_weights(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def _pinball_loss(self, error: Tensor) -> Tensor:
        """Return ``max(q e, (q - 1) e)`` for e = truth - estimate, whose mean is least at the quantile q."""
        error = error.clamp(-MAX_LOG_ERROR, MAX_LOG_ERROR)
        return torch.maximum(self.quantiles * error, (self.quantiles - 1) * error)


def measure_noise(exposures: Tensor) -> tuple[Tensor, Tensor]:
    """Measure the noise of exposures (patch, exposure, y, x) from their differences.

    Returns
    -------
    variance : Tensor
        The variance in the block around each cell.
    spectrum : Tensor
        Welch's power spectrum of the noise divided by its local σ, scaled to a mean of 1.
    """
    count = exposures.shape[1]
    noise = (exposures - exposures.mean(1, keepdim=True)) * math.sqrt(count / (count - 1))
    variance = average_blocks(noise.square().mean(1, keepdim=True))
    smooth_variance = box_filter(variance, 3)
    floor = 0.02 * smooth_variance.mean((2, 3), keepdim=True)
    noise = noise * upsample_cells(smooth_variance + floor + 1e-20).rsqrt()

    side = 2 * (SPECTRUM_FREQUENCIES - 1)
    window = (math.pi * (torch.arange(side, device=noise.device) + 0.5) / side).sin()
    segments = noise.unfold(2, side, side // 2).unfold(3, side, side // 2) * window[:, None] * window
    power = torch.view_as_real(torch.fft.fft2(segments)).square().sum(-1).mean((1, 2, 3))[:, None]
    mirrored = power.flip(2).roll(1, 2)  # at the opposite Y frequencies, so that one quadrant says it all
    spectrum = (power + mirrored) / 2 / (power.mean((2, 3), keepdim=True) + 1e-20)
    return variance, spectrum[..., :SPECTRUM_FREQUENCIES, :SPECTRUM_FREQUENCIES]
