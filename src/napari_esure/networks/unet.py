"""The default network: a residual U-Net that starts at half resolution."""

from torch import Tensor, nn
from torch.nn import functional

WIDTHS = (48, 64, 96)  # channels at each resolution; half as many again gained nothing, and took 2.3 times as long


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # Smooth activations: the exact divergence has no gradient through ReLU's kinks.
        change: Tensor = self.second(functional.silu(self.first(functional.silu(x)), inplace=True))
        return change.add_(x)


class Upsample(nn.Conv2d):
    """A 1 × 1 convolution and a pixel shuffle, as one transposed convolution, which is faster."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv_transpose2d(
            x, self.weight.reshape(-1, 2, 2, self.in_channels).permute(3, 0, 1, 2), stride=2
        )


class UNetLevel(nn.Module):
    """One resolution of the U-Net, with the coarser ones inside it."""

    def __init__(self, widths: tuple[int, ...] = WIDTHS) -> None:
        super().__init__()
        width, *coarser = widths
        self.before, self.after = ResidualBlock(width), ResidualBlock(width)
        self.below: nn.Module | None = None
        if coarser:
            self.below = nn.Sequential(
                nn.Conv2d(width, coarser[0], 2, stride=2, bias=False),
                UNetLevel(tuple(coarser)),
                Upsample(coarser[0], 4 * width, 1, bias=False),
            )

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        if self.below is not None:
            x = self.below(x).add_(x)
        x = self.after(x)
        return x
