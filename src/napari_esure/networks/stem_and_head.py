"""The first layers (the stem) and the last layer (the head) of a denoising network.

The stem turns the inputs into features for the hidden layers, and the head turns features into the predicted noise.
They alone depend on the number of components (one for a grey image, two for a complex one, three for RGB), so the
same hidden layers serve all three.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.context import SLOT_COUNT
from napari_esure.noise.conditioning import CONDITIONING_COLUMNS

# These empirical factors bring the inputs to the size of the features. Every trained model depends on them.
INPUT_SCALE = 0.5  # for the variance-stabilised image
CONDITIONING_SCALE = 3  # for the numbers that describe the noise's correlation and stripes

# The input planes for each component.
IMAGE_INPUTS = 2  # the image, and the skewness of its noise
CONTEXT_INPUTS = SLOT_COUNT + 2  # each mean of neighbouring planes, the plane itself, and the variance of their average

INITIAL_NOISE_FRACTION = 0.5  # of the input image, which a new head takes for noise; a mild filter learns faster

# Channels last is faster, but in several versions of torch it breaks the backward pass on MPS.
MEMORY_FORMAT = torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last


def to_layer_layout(images: Tensor) -> Tensor:
    """Return images of (patch, channel, y, x) in the order in memory that the layers work in."""
    count, channels = images.shape[:2]
    is_cpu_bfloat16 = images.is_cpu and torch.is_autocast_enabled("cpu")
    if not is_cpu_bfloat16 or channels < CONTEXT_INPUTS:
        return images.contiguous(memory_format=MEMORY_FORMAT)
    # Here a product with the identity matrix reorders many channels in a quarter of a copy's time.
    identity = torch.eye(channels, dtype=images.dtype, device=images.device).expand(count, -1, -1)
    pixels = torch.bmm(images.flatten(2).mT, identity)
    return pixels.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)


class StemAndHead(nn.Module):
    """The layers that turn images into features, and features into the predicted noise.

    Parameters
    ----------
    components : int
        The number of components of an image.
    channels : int
        The number of feature channels.
    unshuffle_factor : int
        The side of the squares of pixels that the stem folds into channels, and the head unfolds. The features'
        resolution is lower than the image's by this factor.

    Attributes
    ----------
    image, neighbours, conditioning : nn.Module
        The stem's layer for each of its inputs. These names are keys in model files.
    noise : nn.Conv2d
        The head's layer.
    """

    def __init__(self, components: int, channels: int, unshuffle_factor: int) -> None:
        super().__init__()
        self.unshuffle_factor = unshuffle_factor
        planes = components * unshuffle_factor**2  # of one unshuffled image
        self.image = nn.Conv2d(IMAGE_INPUTS * planes, channels, kernel_size=3, padding=1)
        self.neighbours = nn.Conv2d(CONTEXT_INPUTS * planes, channels, kernel_size=3, padding=1, bias=False)
        self.conditioning = nn.Linear(CONDITIONING_COLUMNS, channels, bias=False)
        self.noise = nn.Conv2d(channels, planes, kernel_size=3, padding=1)

        # Start as a linear filter: the first feature channels copy the image, and the head reads only those.
        with torch.no_grad():
            self.neighbours.weight.zero_()
            self.noise.weight.zero_()
            self.image.weight[:planes].zero_()
            self.image.weight[:planes, :planes, 1, 1] = torch.eye(planes)
            self.noise.weight[:, :planes, 1, 1] = torch.eye(planes) * INITIAL_NOISE_FRACTION / INPUT_SCALE

    def stem(self, image_inputs: Tensor, context_inputs: Tensor | None, conditioning: Tensor) -> Tensor:
        """Return the features, as (patch, channel, y, x) at the lower resolution.

        Parameters
        ----------
        image_inputs : tensor of (patch, IMAGE_INPUTS × component, y, x)
            The image and its noise's skewness.
        context_inputs : tensor of (patch, CONTEXT_INPUTS × component, y, x), or None
            What the neighbouring planes show, if there are any.
        conditioning : tensor of (patch, CONDITIONS) or (1, CONDITIONS)
            The description of the noise, which sets the bias of each feature channel.
        """
        biases = CONDITIONING_SCALE * self.conditioning(conditioning) + self.image.bias
        if len(biases) == 1:  # the convolution can add a bias that all patches share, at no cost
            features = self._convolve_unshuffled(self.image, image_inputs, biases[0])
        else:
            features = self._convolve_unshuffled(self.image, image_inputs)
            features += biases[..., None, None].to(features.dtype)  # mixed types take five times as long
        if context_inputs is not None:
            features += self._convolve_unshuffled(self.neighbours, context_inputs)
        return features

    def head(self, features: Tensor) -> Tensor:
        """Return the predicted noise, as (patch, component, y, x) at the image's resolution."""
        return functional.pixel_shuffle(self.noise(features).contiguous(), self.unshuffle_factor)

    def _convolve_unshuffled(self, layer: nn.Conv2d, images: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply a pixel unshuffle and then a layer, as one strided convolution, which is twice as quick."""
        factor = self.unshuffle_factor
        kernel = functional.pixel_shuffle(layer.weight.contiguous(), factor).contiguous(memory_format=MEMORY_FORMAT)
        return functional.conv2d(to_layer_layout(images), kernel, bias, stride=factor, padding=factor)
