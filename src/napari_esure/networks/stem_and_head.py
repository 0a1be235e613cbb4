"""The first layers (the stem) and the last layer (the head) of a denoising network.

The stem turns the inputs into features for the hidden layers, and the head turns features into the predicted noise.
They alone depend on the number of components (one for a grey image, two for a complex one, three for RGB), so the
same hidden layers serve all three. Here a channel is always a channel of a tensor, and never one of a microscope.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.context import SLOT_COUNT
from napari_esure.noise.conditioning import CONDITIONING_COLUMNS

# These empirical factors bring the inputs to the size of the features. Every trained model depends on them.
INPUT_SCALE = 0.5  # for the variance-stabilised image; `model.py` applies it before it calls the stem
CONDITIONING_SCALE = 3  # for the numbers that describe the noise's correlation and stripes; the stem applies it

# The input channels for each component.
IMAGE_INPUTS = 2  # the image, and the skewness of its noise
# A plane of a stack may come with SLOT_COUNT means of neighbouring planes, which are its context. There is an input for
# each mean, one for the plane itself, and one for the variance of the weighted average of them all.
CONTEXT_INPUTS = SLOT_COUNT + 2

# The fraction of the input image that the new layers predict to be noise. A network that starts as such a mild filter
# learns faster.
INITIAL_NOISE_FRACTION = 0.5

# From this many channels on, `to_layer_layout` may reorder by a matrix product. That takes in the inputs from the
# context, and leaves out the few of the image alone. It is a judgement about speed.
MIN_CHANNELS_FOR_PRODUCT = 16

# Channels last is faster, but in several versions of torch it breaks the backward pass on MPS.
MEMORY_FORMAT = torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last


def to_layer_layout(images: Tensor) -> Tensor:
    """Return images of (patch, channel, y, x) in the order in memory that the layers work in."""
    count, channels = images.shape[:2]
    is_cpu_autocast = images.is_cpu and torch.is_autocast_enabled("cpu")  # the layers then compute in bfloat16
    if not is_cpu_autocast or channels < MIN_CHANNELS_FOR_PRODUCT:
        return images.contiguous(memory_format=MEMORY_FORMAT)
    # In bfloat16 on a processor, a product with the identity matrix reorders many channels in a quarter of the time
    # that a copy takes.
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
        folded = components * unshuffle_factor**2  # the channels of one image, once its pixels are folded into them
        self.image = nn.Conv2d(IMAGE_INPUTS * folded, channels, kernel_size=3, padding=1)
        self.neighbours = nn.Conv2d(CONTEXT_INPUTS * folded, channels, kernel_size=3, padding=1, bias=False)
        self.conditioning = nn.Linear(CONDITIONING_COLUMNS, channels, bias=False)
        self.noise = nn.Conv2d(channels, folded, kernel_size=3, padding=1)

        # Start as a linear filter: the first feature channels copy the image, and the head reads only those.
        with torch.no_grad():
            self.neighbours.weight.zero_()
            self.noise.weight.zero_()
            self.image.weight[:folded].zero_()
            self.image.weight[:folded, :folded, 1, 1] = torch.eye(folded)  # (1, 1) is the centre of the 3 × 3 kernel
            self.noise.weight[:, :folded, 1, 1] = torch.eye(folded) * INITIAL_NOISE_FRACTION / INPUT_SCALE

    def stem(self, image_inputs: Tensor, context_inputs: Tensor | None, conditioning: Tensor) -> Tensor:
        """Return the features, as (patch, channel, y, x) at the lower resolution.

        Parameters
        ----------
        image_inputs : tensor of (patch, IMAGE_INPUTS × component, y, x)
            The stabilised image, less its local mean and already times `INPUT_SCALE`; and its noise's skewness.
        context_inputs : tensor of (patch, CONTEXT_INPUTS × component, y, x), or None
            What the neighbouring planes show, if there are any.
        conditioning : tensor of (patch, CONDITIONING_COLUMNS) or (1, CONDITIONING_COLUMNS)
            The numbers that describe the noise's correlation and stripes. They set the bias of each feature channel.
        """
        biases = CONDITIONING_SCALE * self.conditioning(conditioning) + self.image.bias
        if len(biases) == 1:  # the convolution can add a bias that all patches share, at no cost
            features = self._convolve_unshuffled(self.image, image_inputs, biases[0])
        else:
            features = self._convolve_unshuffled(self.image, image_inputs)
            # In bfloat16 on a processor, adding whole rows of the same type is five times as quick as broadcasting.
            rows = biases[..., None, None].expand(-1, -1, 1, features.size(-1))
            features += rows.to(features.dtype).contiguous(memory_format=MEMORY_FORMAT)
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
