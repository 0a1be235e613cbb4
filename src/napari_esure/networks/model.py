"""A network together with the transforms that let it serve any noise model."""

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
from napari_esure.networks.orientations import TRANSPOSE, Orientation, choose, orient, undo_orientation
from napari_esure.networks.stem_and_head import INPUT_SCALE, LAYOUT, StemAndHead
from napari_esure.noise.batch import BatchNoise
from napari_esure.settings import Network

GRID = 8  # pixels; image sides and tile origins are multiples of it, since the U-Net halves them three times
# The rest are empirical choices. The phase is smoothed over this many pixels: more lose fringes, and fewer keep noise.
# A neighbour is ignored where its mean over 3 × 3 pixels differs by so many σ; it fades out over the last one.
PHASE_WINDOW, UNLIKE_SIGMAS = 15, 3.2
# Over this many cells of half the grid, the change may have a multiple of the noise's energy; an excess divides it by 1
# plus so many times as much. No pixel is moved by more σ than the last figure, whatever the weights are.
ENERGY_CELLS, MAX_ENERGY, HOLD_BACK, LARGEST_CHANGE = 5, 1.5, 2, 8.0
VARIANCE_SCALE = 0.15  # brings the logarithm of the fused plane's variance to the size of the other inputs
SHIPPED, SHIPPED_FOR_STACKS = (Path(__file__).with_name(f"warm_start{name}.safetensors") for name in ("", "_stacks"))


class Model(nn.Module):
    """Restores batches (patch, component, y, x) that are in standard units.

    The network sees the variance-stabilised image less its local mean, so its noise always has
    unit variance. That is why one set of weights serves any gain, offset and noise level.
    """

    def __init__(self, network: Network, components: int, seed: int = 0) -> None:
        super().__init__()
        self.network, self.components = network, components
        self.low_precision = False
        self.follows_phase = components == Complex.components  # not for speckle, whose local mean is full of vortices
        with torch.random.fork_rng(devices=[]):  # layers draw their weights from the global generator
            torch.default_generator.manual_seed(seed)
            if network == "unet":
                self.body: nn.Module = unet.UNetLevel()
                self.ends = StemAndHead(components, unet.WIDTHS[0], fold=2)
            else:
                self.body = dncnn.hidden_layers()
                self.ends = StemAndHead(components, dncnn.WIDTH, fold=1)
            self.fusion = Fusion()
        self.to(torch.float32, memory_format=LAYOUT)  # type: ignore[call-overload]

    def forward(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None = None, *orientations: Orientation
    ) -> Tensor:
        """With several orientations, the mean over them."""
        if not self.follows_phase:
            return self.restore(y, noise, neighbours, *orientations)
        # Taking out the local phase leaves an almost real image, and makes a global phase irrelevant.
        phase = _local_phase(y)
        back = torch.stack([phase[:, 0], -phase[:, 1]], 1)
        if neighbours is not None:
            neighbours = neighbours._replace(planes=_times(neighbours.planes, back[:, None]))
        return _times(self.restore(_times(y, back), noise, neighbours, *orientations), phase)

    def restore(
        self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None, *orientations: Orientation
    ) -> Tensor:
        differences = None
        if neighbours is not None:
            fused = self.fusion(y, noise, neighbours, self.low_precision)
            differences = _differences(y, noise, neighbours, fused)
            y, noise = fused.mean, noise.with_map(fused.variance.sqrt())
        u = noise.stabilise(y)
        # A map of σ is taken out of the mean, or it would print itself on any scene that is far from the origin.
        mean = _local_mean(u) if noise.scale is None else _local_mean(u * noise.scale) / noise.scale
        image = torch.cat([(u - mean) * INPUT_SCALE, noise.skewness(y)], 1)
        turns = orientations or (0,)
        restored = (noise.unstabilise(u - self._noise_in(image, differences, noise, each)) for each in turns)
        return functools.reduce(torch.add, restored) / len(turns)

    def _noise_in(
        self, image: Tensor, differences: Tensor | None, noise: BatchNoise, orientation: Orientation
    ) -> Tensor:
        conditioning = choose(orientation & TRANSPOSE, noise.conditioning.transpose().values, noise.conditioning.values)
        turned = None if differences is None else orient(differences, orientation)
        with use_precision(image.device, self.low_precision):
            found = self.ends.head(self.body(self.ends.stem(orient(image, orientation), turned, conditioning)))
        change = undo_orientation(found.float(), orientation).clamp(-LARGEST_CHANGE, LARGEST_CHANGE)
        if self.training:
            return change
        # Where more is taken out than the noise holds, the network is out of its depth and is held back.
        energy = _local_mean(change.square().mean(1, keepdim=True), GRID // 2, ENERGY_CELLS) / (
            1 + noise.stripe_fraction
        )
        held_back: Tensor = change / (1 + HOLD_BACK * (energy - MAX_ENERGY).clamp(min=0))
        return held_back


def _local_mean(u: Tensor, cell: int = GRID, cells: int = 3) -> Tensor:
    coarse = functional.avg_pool2d(functional.avg_pool2d(u, cell), cells, 1, cells // 2, count_include_pad=False)
    return functional.interpolate(coarse, scale_factor=cell, mode="bilinear")


def _differences(y: Tensor, noise: BatchNoise, neighbours: Neighbours, fused: Fused) -> Tensor:
    """Each span and the plane itself, less the fused plane, scaled so that the noise of all is alike.

    A span that is absent gives zero. So does one that clearly shows something else, so that no event leaks from it.
    """
    with torch.no_grad():
        widening = 1 + noise.conditioning.lag_one.sum(1).clamp(min=0)
        std = noise.std(box_sums(y, 3) / 9) * widening[:, None, None, None]
    centre, per_spread = noise.stabilise(fused.mean), -1 / (9 * std)

    def scaled(values: Tensor, share: Tensor | float) -> Tensor:
        return noise.stabilise(values).sub_(centre).mul_((share + fused.variance).rsqrt_()).mul_(INPUT_SCALE * 2**0.5)

    def of_spans(planes: Tensor, counts: Tensor) -> Tensor:
        with torch.no_grad():
            present = counts.sign()
            alike = box_sums((planes - y).mul_(present), 3).abs_().mul_(per_spread).add_(UNLIKE_SIGMAS)
        return scaled(
            torch.lerp(fused.mean, planes, alike.clamp_(0, 1).mul_(present)), counts.clamp(min=1).reciprocal_()
        )

    spans = [span for lot in iterate_slot_chunks(y, *neighbours) for span in of_spans(*lot)]
    return torch.cat([*spans, scaled(y, 1), VARIANCE_SCALE * fused.variance.log().expand_as(y)], 1)


def _local_phase(y: Tensor) -> Tensor:
    for window in ((PHASE_WINDOW, 1), (1, PHASE_WINDOW)) * 2:
        y = functional.avg_pool2d(y, window, 1, (window[0] // 2, window[1] // 2))
    y = y + 1e-6  # so that zero has a phase too
    return y / y.square().sum(1, keepdim=True).sqrt()


def _times(first: Tensor, second: Tensor) -> Tensor:
    """The complex product, with real and imaginary parts along the third axis from the end."""
    (a, b), (c, d) = first.unbind(-3), second.unbind(-3)
    return torch.stack([a * c - b * d, a * d + b * c], -3)


def starting_model(
    network: Network, components: int, from_scratch: bool = False, seed: int = 0, for_stacks: bool = False
) -> Model:
    """The shipped weights if the network has any, or else seeded random ones.

    Those that weigh the context are always the shipped ones, since training on single planes would never set them.
    """
    model, is_warm = Model(network, components, seed), network == "unet" and not from_scratch
    shipped = load_file(SHIPPED_FOR_STACKS if for_stacks else SHIPPED)
    weights = {name.removeprefix(f"{components}."): weight for name, weight in shipped.items()}
    own = model.state_dict()
    model.load_state_dict(own | {name: weights[name] for name in own if is_warm or name.startswith("fusion.")})
    return model.eval()
