"""The hidden layers of the default denoising network, a residual U-Net.

They turn features into features of the same shape, (patch, channel, y, x). The layers of `stem_and_head.py` make the
first features from an image, at half its resolution, and turn the last into the predicted noise. The names of the
attributes that hold layers are keys in model files.
"""

from torch import Tensor, nn
from torch.nn import functional

# Feature channels at each resolution, from the finest. A wider network is slower, and restores no better.
LEVEL_CHANNELS = (48, 64, 96)


class ResidualBlock(nn.Module):
    """Two 3 × 3 convolutions, each after an activation, whose result is added to the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, kernel_size=3, padding=1)
        self.second = nn.Conv2d(channels, channels, kernel_size=3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # SiLU is used since it is smooth. Some losses contain the derivative of the network's output by its input, and
        # ReLU's derivative is a step, which gives training no gradient.
        hidden = functional.silu(self.first(functional.silu(x)), inplace=True)
        change: Tensor = self.second(hidden)
        return change.add_(x)


class Upsample(nn.Conv2d):
    """A layer that doubles the resolution by a 1 × 1 convolution and a pixel shuffle.

    It holds the convolution's weights, but computes both as one transposed convolution, which is faster.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels * 2 * 2, kernel_size=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.reshape(-1, 2, 2, self.in_channels).permute(3, 0, 1, 2)  # input, output, y, x
        return functional.conv_transpose2d(x, kernel, stride=2)


class UNetLevel(nn.Module):
    """One resolution of the U-Net, with the coarser ones inside it. So the finest level is the whole U-Net.

    Parameters
    ----------
    level_channels : tuple of int
        The feature channels of this level, and then those of each coarser one.
    """

    def __init__(self, level_channels: tuple[int, ...] = LEVEL_CHANNELS) -> None:
        super().__init__()
        channels = level_channels[0]
        coarser_channels = level_channels[1:]
        self.before = ResidualBlock(channels)
        self.after = ResidualBlock(channels)
        self.below: nn.Module | None = None
        if coarser_channels:
            self.below = nn.Sequential(
                nn.Conv2d(channels, coarser_channels[0], kernel_size=2, stride=2, bias=False),
                UNetLevel(coarser_channels),
                Upsample(coarser_channels[0], channels),
            )

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        if self.below is not None:
            x = self.below(x).add_(x)  # the skip connection
        return self.after(x)
