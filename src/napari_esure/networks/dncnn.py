"""The hidden layers of DnCNN (Zhang, Zuo, Chen, Meng and Zhang, IEEE TIP 2017)."""

from torch import nn

WIDTH, DEPTH = 64, 17  # channels and layers of the published network for grey images


def hidden_layers() -> nn.Sequential:
    """With SiLU for ReLU, so that the exact divergence can be trained through."""
    layers: list[nn.Module] = [nn.SiLU()]
    for _ in range(DEPTH - 2):
        layers += [nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH), nn.SiLU()]
    return nn.Sequential(*layers)
