"""Averaging a plane of a stack with its neighbours, pixel by pixel, over as long as the scene stays the same.

A plane's context is a fixed list of slots. Each slot holds the mean of a span, which is a run of neighbouring planes.
The slots come in pairs, before the plane and after it, from the nearest pair to the farthest. The first
`NEAREST_SLOT_COUNT` slots hold one plane each.

A small network weighs each span by how far it differs, in standard errors, from the spans that are nearer. The network
sees only the size of these differences, so it serves grey, colour and complex images alike. `model.py` then denoises
the weighted mean, which is called the fused plane.

Values are in standard units, in which the noise's standard deviation is 1 at the mean brightness. An image has one
component if it is grey, two if it is complex, and three if it is RGB. In code, `y` is the noisy plane. In a shape, y
and x are the axes of rows and columns.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.data.context import NEAREST_SLOT_COUNT, SLOT_COUNT
from napari_esure.networks import unet
from napari_esure.networks.devices import use_precision
from napari_esure.networks.resizing import average_pool, upsample
from napari_esure.networks.stem_and_head import MEMORY_FORMAT
from napari_esure.noise.batch import BatchNoise

# The network and its inputs. The values are empirical, and the shipped weights depend on them.
CELL_SIDE = 4  # pixels; a span gets one weight for each square cell, and the weights are interpolated between cells
FUSION_CHANNELS = 48  # of the hidden layers
# The side and the step, in pixels, of the boxes over which means are compared. Large boxes show fainter changes.
COMPARISON_BOXES = ((2, 2), (4, 2), (8, 4), (16, 8))
# The comparisons for each size of box: one for each span, one for each pair of spans, and one for the plane itself.
COMPARISONS = SLOT_COUNT + SLOT_COUNT // 2 + 1
PLANE_FEATURES = 3  # the plane's texture, its noise's skewness, and how slowly its noise averages out
TEXTURE_SIDE = 3  # pixels, after binning by 2; texture is the squared difference from the mean over such a square
TEXTURE_SCALE = 10  # brings the texture to the size of the other features
FEATURE_CENTRE = 0.5  # is taken off each log(1 + feature), which brings a comparison of pure noise near 0
# The Anscombe transform, which stabilises the variance of Poisson noise, adds a constant offset to the counts. This
# multiple of that offset is added to the variance of a box's sum, so that one photon in the dark does not pass for a
# change of the scene.
LONE_PHOTON_FACTOR = 4.0

# A span that clearly differs is left out, whatever the network says. The values are empirical.
MAX_Z_SCORE = 8.0  # standard errors, in a box of any size
Z_SCORE_FADE = 2.0  # standard errors under that maximum, over which the span's weight falls to 0

# A cut is an abrupt change to another scene, as in a film. A span beyond one is left out too. The test is on the local
# mean of log(1 + z²), for the z-scores z of one size of box. Pure noise gives 0.53. The values are empirical.
CUT_BOX_INDEX = 1  # in COMPARISON_BOXES
CUT_WINDOW = 9  # cells; the side of the local mean
CUT_FADE_START = 1.1  # the span's weight begins to fall here
CUT_FADE_END = 1.6  # and it is 0 from here on

# These keep divisions and gradients finite.
MIN_DIVISOR_COUNT = 1e-3  # planes; in a division, it replaces the count 0 of an absent span
VARIANCE_EPSILON = 1e-12
SQUARE_ROOT_EPSILON = 1e-6

CACHED_VALUES = 2**19  # float32 values that are worked on at once; two megabytes stay in a processor's cache
CLOSED_LOGIT = -30.0  # its sigmoid is below the precision of float32, so the span has no weight


class Neighbours(NamedTuple):
    """The context of a batch of planes.

    Attributes
    ----------
    planes : tensor of (patch, slot, component, y, x)
        The mean of each slot's span, in standard units. Where the count is 0, any finite value will do.
    counts : tensor of (patch, slot, 1, y, x)
        The number of planes in each mean.
    """

    planes: Tensor
    counts: Tensor

    def add_noise(self, size: Tensor, noise: BatchNoise, generator: torch.Generator) -> "Neighbours":
        """Return the means as they would be if noise of standard deviation `size` had been added to every plane.

        A mean of n planes gets ``size / √n``. An empty slot is treated as one plane, to avoid dividing by zero.
        """
        draws = noise.draw(self.planes.flatten(1, 2), generator).view(self.planes.shape)
        return self._replace(planes=self.planes + size[:, None] * draws * self.counts.clamp(min=1).rsqrt())


# Anything that restores a batch, given its noise and any context: a model, or a model with steps around it.
Restorer: TypeAlias = Callable[[Tensor, BatchNoise, Neighbours | None], Tensor]


class Fused(NamedTuple):
    """The weighted mean of a plane and its context.

    Attributes
    ----------
    mean : tensor of (patch, component, y, x)
        The mean, in standard units.
    variance : tensor of (patch, 1, y, x)
        The variance of its noise, as a fraction of one plane's.
    """

    mean: Tensor
    variance: Tensor


class Fusion(nn.Module):
    """The small network that weighs each span, and the weighted mean that follows.

    The plane y has the weight 1. Span s is the mean m_s of n_s planes, each of which has a weight w_s from 0 to 1::

        mean = y + Σ w_s n_s (m_s - y) / (1 + Σ w_s n_s)
        variance = (1 + Σ w_s² n_s) / (1 + Σ w_s n_s)²

    Attributes
    ----------
    enter, body, leave : nn.Module
        The first layer, the hidden layers, and the last layer. These names are keys in model files.
    """

    def __init__(self) -> None:
        super().__init__()
        span_features = 2 * SLOT_COUNT  # each span's squared difference from the plane, and its count
        features = COMPARISONS * len(COMPARISON_BOXES) + span_features + PLANE_FEATURES
        self.enter = nn.Conv2d(features, FUSION_CHANNELS, kernel_size=1)
        self.body = unet.UNetLevel((FUSION_CHANNELS,))
        self.leave = nn.Conv2d(FUSION_CHANNELS, SLOT_COUNT, kernel_size=1)

    def forward(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours, low_precision: bool) -> Fused:
        """Average planes of (patch, component, y, x) with their context. `low_precision` means bfloat16 layers."""
        all_cell_weights = self._weigh_spans(y, noise, neighbours, low_precision)
        weight_sum = torch.ones_like(y[:, :1])
        squared_weight_sum = torch.ones_like(weight_sum)
        change = torch.zeros_like(y)
        for planes, counts, cell_weights in iterate_slot_chunks(y, *neighbours, all_cell_weights[:, :, None]):
            for plane, count, plane_weight in zip(planes, counts, upsample(cell_weights, CELL_SIDE), strict=True):
                span_weight = plane_weight * count
                weight_sum += span_weight
                squared_weight_sum.addcmul_(span_weight, plane_weight)
                change.addcmul_(span_weight, plane - y)
        return Fused(y + change / weight_sum, squared_weight_sum / weight_sum.square())

    def _weigh_spans(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours, low_precision: bool) -> Tensor:
        """Return the weight of one plane of each span, from 0 to 1, as (patch, slot, cell y, cell x)."""
        sums, counts, squared_differences = _bin_context(y, neighbours)
        noise = noise.resize_maps(_bin_by_two)
        scores = [_score_comparisons(sums, counts, noise, side, step) for side, step in COMPARISON_BOXES]
        span_scores = torch.stack([box_scores[:, :SLOT_COUNT] for box_scores in scores])

        brightness = _estimate_brightness(sums, counts)
        variance = noise.std(brightness).square()
        cell_counts = _bin_by_two(counts[:SLOT_COUNT, :, 0]).transpose(0, 1)
        smooth = functional.avg_pool2d(
            brightness, TEXTURE_SIDE, stride=1, padding=TEXTURE_SIDE // 2, count_include_pad=False
        )
        texture = (brightness - smooth).square() / variance
        skewness = noise.skewness(brightness)
        cell_texture = _bin_by_two(texture.mean(1, keepdim=True))
        cell_variance = _bin_by_two(variance.mean(1, keepdim=True))
        cell_skewness = _bin_by_two(skewness.mean(1, keepdim=True))
        features = [
            *scores,
            squared_differences / cell_variance / (1 + 1 / cell_counts.clamp(min=1)),
            cell_counts.sqrt(),
            TEXTURE_SCALE * cell_texture,
            cell_skewness,
            (CELL_SIDE**2 * noise.variance_of_mean(CELL_SIDE)).expand_as(cell_skewness),  # 1 for white noise
        ]

        inputs = torch.cat(features, 1).log1p_().sub_(FEATURE_CENTRE)
        with use_precision(y.device, low_precision):
            logits = self.leave(self.body(_mix_channels(self.enter, inputs)))
        # The odds are divided by √(1 + count), so a long span needs a higher logit for the same weight per plane.
        weights = torch.sigmoid(logits.float() - cell_counts.log1p() / 2)
        return weights * _fade_unlike_spans(span_scores) * _fade_beyond_cuts(span_scores[CUT_BOX_INDEX])


def make_closed_weights() -> dict[str, Tensor]:
    """Return a state dictionary for `Fusion` with which no span counts, so that the plane is left as it is."""
    with torch.device("meta"):
        shapes = Fusion().state_dict()
    weights = {name: torch.zeros(weight.shape, dtype=torch.float32) for name, weight in shapes.items()}
    weights["leave.bias"] += CLOSED_LOGIT
    return weights


def count_cached_rows(rows: Tensor, row_values: int) -> int:
    """Return how many entries along a tensor's first axis stay in the processor's cache, or on a GPU all of them.

    The work on each entry, or row, is assumed to take `row_values` values.
    """
    return max(CACHED_VALUES // row_values if rows.is_cpu else len(rows), 1)


def split_for_cache(rows: Tensor, plane: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor along its first axis into chunks that stay in the cache, if each row is as large as `plane`."""
    return rows.split(count_cached_rows(rows, plane.numel()))


def iterate_slot_chunks(y: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Go through tensors of (patch, slot, ...) together, as chunks of (slot, patch, ...) that suit the size of `y`."""
    chunks = [split_for_cache(tensor.transpose(0, 1), y) for tensor in tensors]
    return zip(*chunks, strict=True)


def _mix_channels(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Apply a 1 × 1 convolution as a product of matrices, which saves reordering its many inputs in memory first."""
    assert layer.bias is not None
    weights = layer.weight.flatten(1).T.expand(len(inputs), -1, -1)  # patch, input channel, output channel
    pixels = inputs.flatten(2).mT  # patch, pixel, input channel
    mixed = torch.baddbmm(layer.bias, pixels, weights).unflatten(1, inputs.shape[2:])  # patch, y, x, output channel
    return mixed.permute(0, 3, 1, 2).contiguous(memory_format=MEMORY_FORMAT)


def _bin_by_two(planes: Tensor) -> Tensor:
    return average_pool(planes, side=2, step=2)


def _bin_context(y: Tensor, neighbours: Neighbours) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce the context to the lower resolutions at which spans are compared.

    Returns
    -------
    sums, counts : tensor of (slot + 1, patch, component or 1, y, x)
        The sum and the number of each span's planes, binned by 2. The last entry is the plane itself, with the count 1.
    squared_differences : tensor of (patch, slot, cell y, cell x)
        For each cell, the mean squared difference of a span from the plane.
    """
    sums = []
    counts = []
    squared_differences = []
    for planes, span_counts in iterate_slot_chunks(y, *neighbours):
        sums.append(_bin_by_two(planes * span_counts))
        counts.append(_bin_by_two(span_counts))
        squares = (planes - y).square_().mul_(span_counts.clamp(max=1))  # the factor is 0 for an absent span
        squared_differences.append(average_pool(squares, CELL_SIDE, CELL_SIDE).mean(2))
    own = _bin_by_two(y)[None]
    sums.append(own)
    counts.append(torch.ones_like(own[:, :, :1]))
    return torch.cat(sums), torch.cat(counts), torch.cat(squared_differences).transpose(0, 1)


def _estimate_brightness(sums: Tensor, counts: Tensor) -> Tensor:
    """Return the mean of the plane and the nearest ones, from the sums and counts of `_bin_context`."""
    return (sums[:NEAREST_SLOT_COUNT].sum(0) + sums[-1]) / (counts[:NEAREST_SLOT_COUNT].sum(0) + counts[-1])


def _score_comparisons(sums: Tensor, counts: Tensor, noise: BatchNoise, side: int, step: int) -> Tensor:
    """Return the squared z-score of each comparison in boxes of one size, as (patch, comparison, cell y, cell x).

    A z-score is the difference between the mean of some far planes and that of some near ones, over its standard
    error. The sums, counts and noise are binned by 2, but `side` and `step` are in the original pixels.
    """
    pool = partial(average_pool, side=side // 2, step=step // 2)
    sums = pool(sums)
    counts = pool(counts)
    noise = noise.resize_maps(pool)
    brightness = _estimate_brightness(sums, counts)
    variance_ratio = noise.variance_of_mean(side)
    # For Poisson-Gaussian noise, the square of `std` exceeds `variance` by the Anscombe transform's offset.
    anscombe_offset = (noise.std(brightness).square() - noise.variance(brightness)).clamp(min=0)
    # A box has side² pixels, so the variance of its mean is that of its sum over side⁴.
    lone_photon_variance = LONE_PHOTON_FACTOR * anscombe_offset / side**4
    box_noise = noise.scale_variance(variance_ratio)

    scores = []
    comparisons = zip(_iterate_comparisons(sums), _iterate_comparisons(counts), strict=True)
    for (far_sum, near_sum), (far_count, near_count) in comparisons:
        per_far = far_count.clamp(min=MIN_DIVISOR_COUNT).reciprocal_()
        per_near = near_count.reciprocal()
        pooled_mean = (far_sum + near_sum).div_(far_count + near_count)
        # This is the far mean less the near one, in a form that gives 0 where there are no far planes.
        difference = torch.addcmul(far_sum, near_sum * per_near, far_count, value=-1).mul_(per_far)
        variance = box_noise.variance(pooled_mean).mul_(per_far + per_near)
        variance.addcmul_(lone_photon_variance, per_far.maximum(per_near).square_()).add_(VARIANCE_EPSILON)
        scores.append(_resize_to_cells(difference.square_().div_(variance), step))
    return torch.cat(scores).mean(2).transpose(0, 1)


def _iterate_comparisons(planes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a pair (far, near) for each of three kinds of comparison. Each is a total over some of the slots.

    `planes` is the sums or the counts of `_bin_context`, so its first axis holds the slots and then the plane itself.
    The plane itself is always part of `near`. The comparisons of one kind lie along the first axis of `far` and `near`.
    """
    own = planes[-1:]
    pairs = planes[:-1].unflatten(0, (-1, 2))  # distance, before or after, ...
    nearer = torch.stack(list(accumulate(pairs[:-1], initial=own.expand_as(pairs[0]))))
    # Each span against the nearer ones on the same side of the plane, which finds a cut to another scene.
    yield planes[:-1], nearer.flatten(0, 1)
    # Both sides at once, in which a steady change cancels.
    both_sides = pairs[:, 0] + pairs[:, 1]
    yield both_sides, (nearer[:, 0] + nearer[:, 1]).sub_(own)
    # The nearest planes against the plane itself, which finds a brief event.
    yield both_sides[: NEAREST_SLOT_COUNT // 2].sum(0, keepdim=True), own


def _resize_to_cells(planes: Tensor, step: int) -> Tensor:
    """Turn planes that have one value every `step` pixels into planes with one for each cell."""
    if step <= CELL_SIDE:
        return average_pool(planes, CELL_SIDE // step, CELL_SIDE // step)
    return upsample(planes, step // CELL_SIDE)


def _fade_unlike_spans(span_scores: Tensor) -> Tensor:
    """Return a factor that falls from 1 to 0 as a span's largest z-score, over the sizes of box, nears the maximum."""
    z_scores = (span_scores.amax(0) + SQUARE_ROOT_EPSILON).sqrt()
    return ((MAX_Z_SCORE - z_scores) / Z_SCORE_FADE).clamp(0, 1)


def _fade_beyond_cuts(scores: Tensor) -> Tensor:
    """Return a factor that is 0 for a span that differs all around a cell, and for the spans beyond that one.

    `scores` is each span's squared z-score, as (patch, slot, cell y, cell x). Without this factor, another scene would
    leak in through the cells that agree by chance.
    """
    local_mean = box_sums(scores.log1p(), CUT_WINDOW) / box_sums(torch.ones_like(scores[:1, :1]), CUT_WINDOW)
    factors = ((CUT_FADE_END - local_mean) / (CUT_FADE_END - CUT_FADE_START)).clamp(0, 1)
    by_distance = factors.unflatten(1, (-1, 2)).unbind(1)
    running_minimum = list(accumulate(by_distance, torch.minimum))
    return torch.stack(running_minimum, 1).flatten(1, 2)
