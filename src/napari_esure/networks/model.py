"""The denoiser that is trained and applied: a network, and the transforms that let it serve any noise model.

Images are in standard units, that is, shifted and scaled so that the noise's standard deviation σ is 1 at the mean
brightness. An image has one component if it is grey, two if it is complex, and three if it is RGB. In code, `y` is the
noisy image. In a shape such as (patch, component, y, x), y and x are the axes of rows and columns.

A plane of a stack may come with its context, which is a set of means over spans (runs) of neighbouring planes. The
plane is then first averaged with those spans that show the same scene. That step is the fusion, and its result is the
fused plane.
"""

import functools
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.data.encodings import Complex
from napari_esure.networks import dncnn, unet
from napari_esure.networks.devices import use_precision
from napari_esure.networks.fusion import Fused, Fusion, Neighbours, iterate_slot_chunks
from napari_esure.networks.orientations import TRANSPOSE, Orientation, choose_by_bit, orient, undo_orientation
from napari_esure.networks.stem_and_head import INPUT_SCALE, MEMORY_FORMAT, StemAndHead
from napari_esure.noise.batch import BatchNoise
from napari_esure.settings import Network

GRID = 8  # pixels; image sides and tile origins are multiples of it, since the U-Net halves them three times
# The side, in cells of GRID pixels, of the window whose mean is subtracted from the network's input. Every trained
# model depends on it.
LOCAL_MEAN_CELLS = 3

# The local phase of a complex image.
PHASE_WINDOW = 15  # pixels over which the image is smoothed; empirical: more lose fringes, and fewer keep noise
PHASE_SMOOTHING_PASSES = 2  # of a box filter, which together make a triangular window
PHASE_OFFSET = 1e-6  # in units of σ; added to the real and the imaginary part, so that zero has a phase too

# How the context is shown to the network. The values are empirical.
SPAN_TEST_SIDE = 3  # pixels; the side of the box over which a span is compared with the plane
# In units of σ. Where a span's mean over that box differs from the plane's by more, the span is hidden from the
# network. It fades out over the last 1σ below this limit.
MAX_SPAN_DIFFERENCE = 3.2
LOG_VARIANCE_SCALE = 0.15  # brings the logarithm of the fused plane's variance to the size of the other inputs

# A guard against images unlike those of training. The predicted noise should have a variance of 1. Where its local
# variance v is too high, it is divided by 1 + DAMPING * (v - MAX_PREDICTED_VARIANCE). The values are empirical.
GUARD_CELL_SIDE = GRID // 2  # pixels
GUARD_WINDOW = 5  # cells; the side of the square over which v is measured
MAX_PREDICTED_VARIANCE = 1.5  # in units of σ²; a lower limit would also damp predictions that are high only by chance
DAMPING = 2  # a higher value leaves more of the input unchanged where the guard acts
MAX_PREDICTED_NOISE = 8.0  # in units of σ; the prediction is clipped to this, whatever the weights are

# The pretrained weights from which training starts, for single planes and for planes with a context.
SHIPPED_FOR_PLANES = Path(__file__).with_name("warm_start.safetensors")
SHIPPED_FOR_STACKS = Path(__file__).with_name("warm_start_stacks.safetensors")


class Model(nn.Module):
    """A denoiser for batches of (patch, component, y, x) in standard units, whose sides are multiples of `GRID`.

    With f the variance-stabilising transform of the noise model, it computes::

        restored = f⁻¹(f(y) - network(f(y) - local mean of f(y)))

    So the network predicts noise that always has unit variance, and one set of weights serves any gain, offset and
    noise level. If there is a context, y is first averaged with it, as `fusion.py` describes.

    Parameters
    ----------
    network : {"unet", "dncnn"}
        The architecture of the hidden layers.
    components : int
        The number of components of an image.
    seed : int
        The seed of the random initial weights.

    Attributes
    ----------
    body, ends, fusion : nn.Module
        `body` is the hidden layers, and `ends` is the first and last layers (a `StemAndHead`). `fusion` is the small
        network that averages a plane with its context. These names are keys in model files.
    low_precision : bool
        Whether the layers compute in bfloat16.
    follows_phase : bool
        Whether the local phase of a complex image is taken out before the network, and put back after it. That does
        not suit speckle, which has no smooth phase: its local mean is full of phase vortices.
    """

    def __init__(self, network: Network, components: int, seed: int = 0) -> None:
        super().__init__()
        self.network = network
        self.components = components
        self.low_precision = False
        self.follows_phase = components == Complex.components
        with torch.random.fork_rng(devices=[]):  # layers draw their weights from the global generator
            torch.default_generator.manual_seed(seed)
            if network == "unet":
                self.body: nn.Module = unet.UNetLevel()
                self.ends = StemAndHead(components, unet.LEVEL_CHANNELS[0], unshuffle_factor=2)
            else:
                self.body = dncnn.make_hidden_layers()
                self.ends = StemAndHead(components, dncnn.HIDDEN_CHANNELS, unshuffle_factor=1)
            self.fusion = Fusion()
        self.to(torch.float32, memory_format=MEMORY_FORMAT)  # type: ignore[call-overload]

    def forward(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None = None, *orientations: Orientation
    ) -> Tensor:
        """Return the restored images, in the shape and units of `y`.

        Parameters
        ----------
        y : tensor of (patch, component, y, x)
            The noisy images.
        noise : BatchNoise
            The noise model of each patch.
        neighbours : Neighbours, optional
            The context of each patch. Without it, there is no fusion.
        *orientations
            The flips and transposes over which the result is averaged. By default the images are taken as they are.
        """
        if not self.follows_phase:
            return self.restore(y, noise, neighbours, *orientations)
        # Taking out the local phase leaves an almost real image, and makes a global phase irrelevant.
        phase = _estimate_local_phase(y)
        conjugate = torch.stack([phase[:, 0], -phase[:, 1]], 1)
        if neighbours is not None:
            neighbours = neighbours._replace(planes=_multiply_complex(neighbours.planes, conjugate[:, None]))
        restored = self.restore(_multiply_complex(y, conjugate), noise, neighbours, *orientations)
        return _multiply_complex(restored, phase)

    def restore(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None, *orientations: Orientation
    ) -> Tensor:
        """Restore images as `forward` does, but without taking out their phase."""
        context_inputs = None
        if neighbours is not None:
            fused = self.fusion(y, noise, neighbours, self.low_precision)
            context_inputs = _make_context_inputs(y, noise, neighbours, fused, self.low_precision)
            y = fused.mean
            noise = noise.with_map(fused.variance.sqrt())

        stabilised = noise.stabilise(y)
        # Where σ varies over the plane, stabilising has divided the image by the map `noise.scale`. The mean is taken
        # with that undone. Otherwise the map's pattern would show in regions much brighter or darker than average.
        mean = _local_mean(stabilised) if noise.scale is None else _local_mean(stabilised * noise.scale) / noise.scale
        image_inputs = torch.cat([(stabilised - mean) * INPUT_SCALE, noise.skewness(y)], 1)

        orientations = orientations or (0,)
        results = (  # made one at a time, to save memory
            noise.unstabilise(stabilised - self._predict_noise(image_inputs, context_inputs, noise, orientation))
            for orientation in orientations
        )
        return functools.reduce(torch.add, results) / len(orientations)

    def _predict_noise(
        self, image_inputs: Tensor, context_inputs: Tensor | None, noise: BatchNoise, orientation: Orientation
    ) -> Tensor:
        """Run the network on flipped or transposed inputs, and return its predicted noise in the original orientation.

        The conditioning describes the noise's correlation and stripes along Y and X, so it is transposed with the
        image. The guard of `_damp_excess` is left out in training mode.
        """
        conditioning = choose_by_bit(
            orientation & TRANSPOSE, noise.conditioning.transpose().values, noise.conditioning.values
        )
        if context_inputs is not None:
            context_inputs = orient(context_inputs, orientation)
        with use_precision(image_inputs.device, self.low_precision):
            features = self.ends.stem(orient(image_inputs, orientation), context_inputs, conditioning)
            features = self.body(features)
            predicted = self.ends.head(features)
        predicted = undo_orientation(predicted.float(), orientation).clamp(-MAX_PREDICTED_NOISE, MAX_PREDICTED_NOISE)
        if self.training:
            return predicted
        return _damp_excess(predicted, noise)


def load_starting_model(
    network: Network, components: int, from_scratch: bool = False, seed: int = 0, for_stacks: bool = False
) -> Model:
    """Return a model with the weights from which training starts.

    The U-Net gets the pretrained weights that are shipped with the package, unless `from_scratch` is set. In that case,
    and always for DnCNN, the weights are drawn at random from `seed`. The fusion network always gets the shipped
    weights, since training on single planes would never set them.
    `for_stacks` chooses the shipped weights that suit planes with a context.
    """
    model = Model(network, components, seed)
    is_pretrained = network == "unet" and not from_scratch
    shipped = load_file(SHIPPED_FOR_STACKS if for_stacks else SHIPPED_FOR_PLANES)
    # The file has first and last layers for each number of components, under that number as a prefix.
    shipped = {name.removeprefix(f"{components}."): weight for name, weight in shipped.items()}
    weights = dict(model.state_dict())
    for name in weights:
        if is_pretrained or name.startswith("fusion."):
            weights[name] = shipped[name]
    model.load_state_dict(weights)
    return model.eval()


def _damp_excess(predicted: Tensor, noise: BatchNoise) -> Tensor:
    """Shrink the predicted noise where it is stronger than the real noise, stripes included, can be."""
    variance = _local_mean(predicted.square().mean(1, keepdim=True), GUARD_CELL_SIDE, GUARD_WINDOW)
    variance = variance / (1 + noise.stripe_fraction)
    return predicted / (1 + DAMPING * (variance - MAX_PREDICTED_VARIANCE).clamp(min=0))


def _local_mean(images: Tensor, cell_side: int = GRID, window_cells: int = LOCAL_MEAN_CELLS) -> Tensor:
    """Return a smooth mean around each pixel: the images are binned into cells, box-filtered and interpolated back."""
    binned = functional.avg_pool2d(images, cell_side)
    smooth = functional.avg_pool2d(binned, window_cells, stride=1, padding=window_cells // 2, count_include_pad=False)
    return functional.interpolate(smooth, scale_factor=cell_side, mode="bilinear")


def _make_context_inputs(
    y: Tensor, noise: BatchNoise, neighbours: Neighbours, fused: Fused, low_precision: bool
) -> Tensor:
    """Return the inputs that tell the network of the context, as (patch, input × component, y, x).

    The inputs are, in order:

    1. For each span, its difference from the fused plane. This is zero where the span is absent. It is also zero where
       the span clearly shows something else than the plane, so that no event leaks from one plane into another.
    2. The difference of the plane itself from the fused plane.
    3. The logarithm of the fused plane's variance.

    The differences are scaled so that all have about the same noise. With `low_precision` they are in bfloat16.
    """
    box_pixels = SPAN_TEST_SIDE**2
    with torch.no_grad():
        # Correlated noise averages out less over the box, so a larger difference must be allowed.
        correlation_factor = 1 + noise.conditioning.lag_one.sum(1).clamp(min=0)
        std = noise.std(box_sums(y, SPAN_TEST_SIDE) / box_pixels) * correlation_factor[:, None, None, None]
    stabilised_fused = noise.stabilise(fused.mean)
    sum_to_negative_sigmas = -1 / (box_pixels * std)

    dtype = torch.bfloat16 if low_precision else y.dtype

    def subtract_fused(values: Tensor, counts: Tensor) -> Tensor:
        difference = noise.stabilise(values).sub_(stabilised_fused)
        # An absent span has the count 0, and the clamp keeps it from dividing by zero.
        relative_variance = counts.clamp(min=1).reciprocal_().add_(fused.variance)
        # With the √2, the difference between two single planes is scaled by just INPUT_SCALE, as the image is.
        return difference.mul_(relative_variance.rsqrt_()).mul_(INPUT_SCALE * 2**0.5).to(dtype)

    inputs: list[Tensor] = []
    for planes, counts in iterate_slot_chunks(y, *neighbours):
        with torch.no_grad():
            is_present = counts.sign()
            # The visibility is MAX_SPAN_DIFFERENCE - |mean difference over the box| / σ, clipped to between 0 and 1.
            visibility = box_sums((planes - y).mul_(is_present), SPAN_TEST_SIDE).abs_()
            visibility.mul_(sum_to_negative_sigmas).add_(MAX_SPAN_DIFFERENCE).clamp_(0, 1).mul_(is_present)
        inputs.extend(subtract_fused(torch.lerp(fused.mean, planes, visibility), counts))
    inputs.append(subtract_fused(y, torch.ones_like(fused.variance)))
    inputs.append((LOG_VARIANCE_SCALE * fused.variance.log()).to(dtype).expand_as(y))
    return torch.cat(inputs, 1)


def _estimate_local_phase(y: Tensor) -> Tensor:
    """Return the phase of the smoothed images, as complex numbers of modulus 1."""
    radius = PHASE_WINDOW // 2
    for _ in range(PHASE_SMOOTHING_PASSES):
        y = functional.avg_pool2d(y, (PHASE_WINDOW, 1), stride=1, padding=(radius, 0))
        y = functional.avg_pool2d(y, (1, PHASE_WINDOW), stride=1, padding=(0, radius))
    y = y + PHASE_OFFSET
    return y / y.square().sum(1, keepdim=True).sqrt()


def _multiply_complex(first: Tensor, second: Tensor) -> Tensor:
    """Return (a + ib)(c + id), with real and imaginary parts along the third axis from the end."""
    a, b = first.unbind(-3)
    c, d = second.unbind(-3)
    return torch.stack([a * c - b * d, a * d + b * c], -3)
