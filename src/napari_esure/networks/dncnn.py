"""The hidden layers of DnCNN, the plain convolutional network that can be chosen in place of the default U-Net.

References
----------
.. [1] Zhang, Zuo, Chen, Meng and Zhang, IEEE TIP 2017.
"""

from torch import nn

# The size of the published network for grey images.
HIDDEN_CHANNELS = 64
DEPTH = 17  # convolutions, of which the first and the last are in `stem_and_head.py`


def make_hidden_layers() -> nn.Sequential:
    """Return the layers between the first convolution and the last.

    They have the smooth SiLU in place of the published ReLU. Some losses contain the derivative of the network's output
    by its input, and ReLU's derivative is a step, which gives training no gradient.
    """
    layers: list[nn.Module] = [nn.SiLU()]
    for _ in range(DEPTH - 2):
        layers.append(nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, kernel_size=3, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(HIDDEN_CHANNELS))
        layers.append(nn.SiLU())
    return nn.Sequential(*layers)
