"""Coordinates and Fourier filters for square patches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MARGIN = 4  # pixels that are cut off each side of a finished patch, since the filters wrap around


@dataclass(frozen=True)
class Grid:
    """The pixels of a patch with its margins. Transfer functions are laid out as `torch.fft.rfft2` has them."""

    side: int
    device: torch.device

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """Return a column of Y and a row of X, in whole pixels from the centre."""
        steps = torch.arange(self.side, device=self.device) - self.side // 2
        return steps[:, None], steps

    def frequencies(self) -> tuple[Tensor, Tensor]:
        """Return a column of Y frequencies and a row of X frequencies, in cycles per pixel."""
        y = torch.fft.fftfreq(self.side, device=self.device)
        x = torch.fft.rfftfreq(self.side, device=self.device)
        return y[:, None], x

    def gaussian_transfer(self, sigma_y: Tensor | float, sigma_x: Tensor | float) -> Tensor:
        """Return the transfer function of a Gaussian blur."""
        y, x = self.frequencies()
        return (-2 * math.pi**2 * ((y * sigma_y) ** 2 + (x * sigma_x) ** 2)).exp()

    def kernel_transfer(self, kernels: Tensor) -> Tensor:
        """Return the transfer functions of kernels (patch, y, x) that are symmetric along both axes."""
        y, x = self.frequencies()
        radius = kernels.shape[-1] // 2
        lags = torch.arange(-radius, radius + 1, device=self.device)
        return (math.tau * y * lags).cos() @ kernels[:, None] @ (math.tau * lags[:, None] * x).cos()

    def autocovariance(self, transfer: Tensor) -> Tensor:
        """Return the autocovariance of unit white noise after a filter, with lag 0 first."""
        power = transfer.square()
        return torch.fft.irfft2(torch.complex(power, torch.zeros_like(power)), (self.side, self.side))


def apply_filter(planes: Tensor, transfer: Tensor) -> Tensor:
    """Convolve circularly with the filter that has this transfer function."""
    return torch.fft.irfft2(torch.fft.rfft2(planes) * transfer, planes.shape[-2:])


def trim_margin(planes: Tensor) -> Tensor:
    """Cut off the edges that the filters have wrapped around."""
    return planes[..., MARGIN:-MARGIN, MARGIN:-MARGIN].contiguous()
