"""The first and last layers, which alone depend on the number of components."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.context import SLOTS
from napari_esure.noise.conditioning import CONDITIONS

# Empirical scales that bring the image and the noise's description to the size of the features. Every trained model,
# the shipped one too, depends on them.
INPUT_SCALE, CONDITIONING_SCALE = 0.5, 3
CONTEXT_INPUTS = SLOTS + 2  # the spans, the plane itself, and how much noise their mean has
# Channels last is faster, but in several versions of torch it breaks the backward pass on MPS.
LAYOUT = torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last


def to_layer_layout(images: Tensor) -> Tensor:
    """Return images in the order in memory that the layers work in.

    On a processor in bfloat16, a product with the identity matrix reorders many channels in a quarter of a copy's time.
    """
    count, channels = images.shape[:2]
    if not (images.is_cpu and torch.is_autocast_enabled("cpu")) or channels < CONTEXT_INPUTS:
        return images.contiguous(memory_format=LAYOUT)
    identity = torch.eye(channels, dtype=images.dtype, device=images.device).expand(count, -1, -1)
    pixels = torch.bmm(images.flatten(2).mT, identity)
    return pixels.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)


class StemAndHead(nn.Module):
    """Turns images into features at 1 / `fold` of their size, and features into images."""

    def __init__(self, components: int, width: int, fold: int) -> None:
        super().__init__()
        self.fold = fold
        planes = components * fold**2
        self.image = nn.Conv2d(2 * planes, width, 3, padding=1)
        self.neighbours = nn.Conv2d(CONTEXT_INPUTS * planes, width, 3, padding=1, bias=False)
        self.conditioning = nn.Linear(CONDITIONS, width, bias=False)
        self.noise = nn.Conv2d(width, planes, 3, padding=1)
        with torch.no_grad():  # start as a mild linear filter, from which learning is faster
            for silent in (self.neighbours.weight, self.noise.weight, self.image.weight[:planes]):
                silent.zero_()
            self.image.weight[:planes, :planes, 1, 1] = torch.eye(planes)
            self.noise.weight[:, :planes, 1, 1] = torch.eye(planes) * 0.5 / INPUT_SCALE

    def stem(self, image: Tensor, neighbours: Tensor | None, conditioning: Tensor) -> Tensor:
        biases = CONDITIONING_SCALE * self.conditioning(conditioning) + self.image.bias
        if len(biases) == 1:  # the convolution adds one for nothing
            features = self._on_folded(self.image, image, biases[0])
        else:
            features = self._on_folded(self.image, image)
            features += biases[..., None, None].to(features.dtype)  # mixed types take five times as long
        if neighbours is not None:
            features += self._on_folded(self.neighbours, neighbours)
        return features

    def head(self, features: Tensor) -> Tensor:
        return functional.pixel_shuffle(self.noise(features).contiguous(), self.fold)

    def _on_folded(self, layer: nn.Conv2d, image: Tensor, bias: Tensor | None = None) -> Tensor:
        """The layer after a pixel unshuffle, as one strided convolution, which is twice as quick."""
        cells = functional.pixel_shuffle(layer.weight.contiguous(), self.fold).contiguous(memory_format=LAYOUT)
        return functional.conv2d(to_layer_layout(image), cells, bias, self.fold, self.fold)
