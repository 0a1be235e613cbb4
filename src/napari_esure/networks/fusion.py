"""Averaging a plane with its context, pixel by pixel, over as long as the scene stays the same.

A small network weighs each span of planes by how far it differs, in standard errors, from those that are nearer. It
sees only the size of these differences, so one set of weights serves grey, colour and complex images.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.data.context import NEAREST, SLOTS
from napari_esure.networks import unet
from napari_esure.networks.devices import use_precision
from napari_esure.networks.resizing import average_pool, upsample
from napari_esure.networks.stem_and_head import to_layer_layout
from napari_esure.noise.batch import BatchNoise

# All of these are empirical choices, on which the shipped weights depend. Weights are set for cells of this side.
CELL, WIDTH = 4, 48
BOXES = (2, 2), (4, 2), (8, 4), (16, 8)  # the side and the step of those in which planes are compared
COMPARISONS = SLOTS + SLOTS // 2 + 1  # in each box; see `_comparisons`
LONE_PHOTONS = 4.0  # times Anscombe's shift is added to the variance of a box's sum, so that one photon is no event
# Whatever the network says, a span is left out where it differs by so many standard errors. It fades over the last two.
UNLIKE_ERRORS, FADE = 8.0, 2.0
# So it is where log(1 + squared errors) of the second boxes lies between these, over so many cells. Noise gives 0.53.
CUT_LEVELS, CUT_CELLS = (1.1, 1.6), 9
CACHED_VALUES = 2**19  # two megabytes; of the powers of two around it, the quickest
CLOSED = 30.0  # a logit whose sigmoid is below the precision of float32


class Neighbours(NamedTuple):
    """The means of a plane's context, in the order of its slots. Where the count is 0, any finite value will do."""

    planes: Tensor  # patch, slot, component, y, x
    counts: Tensor  # patch, slot, 1, y, x: of the planes in each mean

    def add_noise(self, size: Tensor, noise: BatchNoise, generator: torch.Generator) -> "Neighbours":
        """As if noise of this size had been added to every plane."""
        draws = noise.draw(self.planes.flatten(1, 2), generator).view(self.planes.shape)
        return self._replace(planes=self.planes + size[:, None] * draws * self.counts.clamp(min=1).rsqrt())


Restorer: TypeAlias = Callable[[Tensor, BatchNoise, Neighbours | None], Tensor]  # a model, or stages around one


class Fused(NamedTuple):
    mean: Tensor
    variance: Tensor  # as a share of one plane's


class Fusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        features = COMPARISONS * len(BOXES) + 2 * SLOTS + 3
        self.enter, self.body, self.leave = (
            nn.Conv2d(features, WIDTH, 1),
            unet.UNetLevel((WIDTH,)),
            nn.Conv2d(WIDTH, SLOTS, 1),
        )

    def forward(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours, low_precision: bool) -> Fused:
        trust = self._trust(y, noise, neighbours, low_precision)
        total = torch.ones_like(y[:, :1])
        squares = torch.ones_like(total)
        change = torch.zeros_like(y)
        for planes, counts, coarse in iterate_slot_chunks(y, *neighbours, trust[:, :, None]):
            fine = upsample(coarse, CELL)
            weights = fine * counts
            total += weights.sum(0)
            squares += (weights * fine).sum(0)
            change += (planes - y).mul_(weights).sum(0)
        return Fused(y + change / total, squares / total.square())

    def _trust(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours, is_low: bool) -> Tensor:
        """For each cell and span, the weight of one of its planes beside that of the plane itself."""
        sums, counts, finest = _bin_context(y, neighbours)
        noise = noise.resize_maps(partial(average_pool, side=2, step=2))
        features = [self._scores(sums, counts, noise, side, step) for side, step in BOXES]
        worst = torch.stack([scores[:, :SLOTS] for scores in features])

        level = _nearest_level(sums, counts)
        square, counts = noise.std(level).square(), average_pool(counts[:SLOTS, :, 0], 2, 2).transpose(0, 1)
        texture = (level - functional.avg_pool2d(level, 3, 1, 1, count_include_pad=False)).square() / square
        texture, square, skewness = (
            average_pool(each.mean(1, keepdim=True), 2, 2) for each in (texture, square, noise.skewness(level))
        )
        features += [finest / square / (1 + 1 / counts.clamp(min=1)), counts.sqrt(), 10 * texture, skewness]
        features += [(CELL**2 * noise.variance_of_mean(CELL)).expand_as(skewness)]

        told = torch.cat(features, 1).log1p_().sub_(0.5)
        with use_precision(y.device, is_low):
            logits = self.leave(self.body(self.enter(to_layer_layout(told))))
        trust = torch.sigmoid(logits.float() - counts.log1p() / 2)
        return trust * ((UNLIKE_ERRORS - (worst.amax(0) + 1e-6).sqrt()) / FADE).clamp(0, 1) * _before_a_cut(worst[1])

    def _scores(self, sums: Tensor, counts: Tensor, noise: BatchNoise, side: int, step: int) -> Tensor:
        """By cell, the square of each comparison's difference in standard errors. The arguments are binned by 2."""
        pool = partial(average_pool, side=side // 2, step=step // 2)
        sums, counts, noise = pool(sums), pool(counts), noise.resize_maps(pool)
        level, share = _nearest_level(sums, counts), noise.variance_of_mean(side)
        floor = LONE_PHOTONS * (noise.std(level).square() - noise.variance(level)).clamp(min=0) / side**4

        of_means = noise.scale_variance(share)

        scores = []
        for (far, near), (far_count, near_count) in zip(_comparisons(sums), _comparisons(counts), strict=True):
            per_far = far_count.clamp(min=1e-3).reciprocal_()
            per_near = near_count.reciprocal()
            variance = of_means.variance((far + near).div_(far_count + near_count)).mul_(per_far + per_near)
            variance.addcmul_(floor, per_far.maximum(per_near).square_()).add_(1e-12)
            difference = (near * per_near).mul_(far_count).sub_(far).mul_(per_far)
            scores.append(_per_cell(difference.square_().div_(variance), step))
        return torch.cat(scores).mean(2).transpose(0, 1)


def _comparisons(planes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield three kinds of comparison, as the sums of the far planes and of the near ones, along the first axis.

    That axis of `planes` holds the slots, and then the plane itself, which is always among the near ones.
    """
    own = planes[-1:]
    sides = planes[:-1].unflatten(0, (-1, 2))
    nearer = torch.stack(list(accumulate(sides[:-1], initial=own.expand_as(sides[0]))))
    yield planes[:-1], nearer.flatten(0, 1)  # each span against those nearer on its side, which finds a cut
    pairs = sides[:, 0] + sides[:, 1]
    yield pairs, (nearer[:, 0] + nearer[:, 1]).sub_(own)  # both sides at once, in which a steady change cancels
    yield pairs[: NEAREST // 2].sum(0, keepdim=True), own  # the nearest against the plane, which finds a brief event


def _bin_context(y: Tensor, neighbours: Neighbours) -> tuple[Tensor, Tensor, Tensor]:
    """Shrink the context to what is compared.

    Returns
    -------
    sums, counts : tensor of (slot, patch, component, y, x)
        The spans, and after them the plane itself, binned by 2.
    squares : tensor of (patch, slot, y, x)
        For each cell, the mean squared difference of a span from the plane.
    """
    sums = []
    counts = []
    squares = []
    for planes, count in iterate_slot_chunks(y, *neighbours):
        sums.append(average_pool(planes * count, 2, 2))
        counts.append(average_pool(count, 2, 2))
        squares.append(average_pool((planes - y).square_().mul_(count.clamp(max=1)), CELL, CELL).mean(2))
    own = average_pool(y, 2, 2)[None]
    once = torch.ones_like(own[:, :, :1])
    return torch.cat([*sums, own]), torch.cat([*counts, once]), torch.cat(squares).transpose(0, 1)


def _nearest_level(sums: Tensor, counts: Tensor) -> Tensor:
    """The mean of the plane and the nearest ones."""
    return (sums[:NEAREST].sum(0) + sums[-1]) / (counts[:NEAREST].sum(0) + counts[-1])


def split_for_cache(rows: Tensor, plane: Tensor) -> tuple[Tensor, ...]:
    """Split rows so that as many planes stay in the processor's cache. A GPU takes them all at once."""
    if not rows.is_cpu:
        return (rows,)
    return rows.split(max(CACHED_VALUES // plane.numel(), 1))


def iterate_slot_chunks(y: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Go through tensors of (patch, slot, ...) together, some slots at a time, as (slot, patch, ...)."""
    return zip(*(split_for_cache(tensor.transpose(0, 1), y) for tensor in tensors), strict=True)


def _before_a_cut(scores: Tensor) -> Tensor:
    """0 for a span that differs all around, and for those beyond it, or cells that agree by chance would leak."""
    typical = box_sums(scores.log1p(), CUT_CELLS) / box_sums(torch.ones_like(scores[:1, :1]), CUT_CELLS)
    same = ((CUT_LEVELS[1] - typical) / (CUT_LEVELS[1] - CUT_LEVELS[0])).clamp(0, 1).unflatten(1, (-1, 2))
    return torch.stack([*accumulate(same.unbind(1), torch.minimum)], 1).flatten(1, 2)


def closed_weights() -> dict[str, Tensor]:
    """With which no span is trusted, and the plane is left as it is."""
    with torch.device("meta"):
        shapes = Fusion().state_dict()
    weights = {name: torch.zeros(weight.shape, dtype=torch.float32) for name, weight in shapes.items()}
    return weights | {"leave.bias": weights["leave.bias"] - CLOSED}


def _per_cell(planes: Tensor, step: int) -> Tensor:
    if step <= CELL:
        return average_pool(planes, CELL // step, CELL // step)
    return upsample(planes, step // CELL)
