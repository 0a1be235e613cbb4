"""Averaging a plane with its context, pixel by pixel, over as long as the scene stays the same.

A small network weighs each span of planes by how far it differs, in standard errors, from those that are nearer. It
sees only the size of these differences, so one set of weights serves grey, colour and complex images.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_esure.data.arrays import box_sums
from napari_esure.data.context import NEAREST, SLOTS
from napari_esure.networks import unet
from napari_esure.networks.boxes import pooled
from napari_esure.networks.devices import precision
from napari_esure.networks.ends import LAYOUT
from napari_esure.noise.tensors import BatchNoise

# All of these are empirical choices, on which the shipped weights depend. Weights are set for cells of this side.
CELL, WIDTH = 4, 48
BOXES = (2, 2), (4, 2), (8, 4), (16, 8)  # the side and the step of those in which planes are compared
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

    def noisier(self, size: Tensor, noise: BatchNoise, generator: torch.Generator) -> "Neighbours":
        """As if noise of this size had been added to every plane."""
        draws = noise.draw(self.planes.flatten(1, 2), generator).view(self.planes.shape)
        return self._replace(planes=self.planes + size[:, None] * draws * self.counts.clamp(min=1).rsqrt())


Restorer: TypeAlias = Callable[[Tensor, BatchNoise, Neighbours | None], Tensor]  # a model, or stages around one


class Fused(NamedTuple):
    mean: Tensor
    variance: Tensor  # as a share of one plane's


def _comparisons() -> Tensor:
    """(far or near, comparison, plane): which planes are pooled. The plane itself comes after the slots.

    Each span is held against those nearer on its side, which finds a cut; each pair of spans against all that are
    nearer, in which a steady change cancels; and the nearest planes against the plane, which finds a brief event.
    """
    groups = [([slot], range(slot % 2, slot, 2)) for slot in range(SLOTS)]
    groups += [([slot, slot + 1], range(slot)) for slot in range(0, SLOTS, 2)]
    groups += [([*range(NEAREST)], range(0))]
    members = [
        [[plane in group for plane in range(SLOTS + 1)] for group in (far, [*near, SLOTS])] for far, near in groups
    ]
    return torch.tensor(members, dtype=torch.float32).transpose(0, 1)


class Fusion(nn.Module):
    comparisons: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("comparisons", _comparisons(), persistent=False)
        features = self.comparisons.shape[1] * len(BOXES) + 2 * SLOTS + 3
        self.enter, self.body, self.leave = (
            nn.Conv2d(features, WIDTH, 1),
            unet.Level((WIDTH,)),
            nn.Conv2d(WIDTH, SLOTS, 1),
        )

    def forward(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours, low_precision: bool) -> Fused:
        planes, counts = neighbours
        differences = planes - y[:, None]
        trust = self._trust(y, noise, neighbours, differences, low_precision).contiguous()
        trust = functional.interpolate(trust, scale_factor=CELL, mode="bilinear")[:, :, None]
        weights = trust * counts
        total = 1 + weights.sum(1)
        return Fused(y + (weights * differences).sum(1) / total, (1 + (weights * trust).sum(1)) / total.square())

    def _trust(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours, differences: Tensor, is_low: bool) -> Tensor:
        """For each cell and span, the weight of one of its planes beside that of the plane itself."""
        own = pooled(y[:, None], 2, 2)
        counts = torch.cat([pooled(neighbours.counts, 2, 2), torch.ones_like(own[:, :, :1])], 1)
        sums = torch.cat([pooled(neighbours.planes * neighbours.counts, 2, 2), own], 1)
        noise = noise.pooled(partial(pooled, side=2, step=2))
        features = [self._scores(sums, counts, noise, side, step) for side, step in BOXES]
        worst = torch.stack([scores[:, :SLOTS] for scores in features])

        level = _nearest_level(sums, counts)
        square, counts = noise.spread(level).square(), pooled(counts[:, :SLOTS, 0], 2, 2)
        finest = pooled(differences.square().mul_(neighbours.counts.clamp(max=1)), CELL, CELL).mean(2)
        texture = (level - functional.avg_pool2d(level, 3, 1, 1, count_include_pad=False)).square() / square
        texture, square, skewness = (
            pooled(each.mean(1, keepdim=True), 2, 2) for each in (texture, square, noise.skewness(level))
        )
        features += [finest / square / (1 + 1 / counts.clamp(min=1)), counts.sqrt(), 10 * texture, skewness]
        features += [(CELL**2 * noise.variance_of_mean(CELL)).expand_as(skewness)]

        told = torch.cat(features, 1).add_(1).log().sub_(0.5).contiguous(memory_format=LAYOUT)
        with precision(y.device, is_low):
            logits = self.leave(self.body(self.enter(told)))
        trust = torch.sigmoid(logits.float() - counts.log1p() / 2)
        return trust * ((UNLIKE_ERRORS - (worst.amax(0) + 1e-6).sqrt()) / FADE).clamp(0, 1) * _before_a_cut(worst[1])

    def _scores(self, sums: Tensor, counts: Tensor, noise: BatchNoise, side: int, step: int) -> Tensor:
        """By cell, the square of each comparison's difference in standard errors. The arguments are binned by 2."""
        pool = partial(pooled, side=side // 2, step=step // 2)
        sums, counts, noise = pool(sums), pool(counts), noise.pooled(pool)
        level, share = _nearest_level(sums, counts), noise.variance_of_mean(side)
        floor = LONE_PHOTONS * (noise.spread(level).square() - noise.variance(level)).clamp(min=0) / side**4

        by_slot = [each.transpose(0, 1).contiguous() for each in (sums, counts)]

        def of(comparisons: Tensor) -> Tensor:
            (far, near), (far_count, near_count) = (
                torch.tensordot(comparisons.transpose(0, 1), each, 1) for each in by_slot
            )
            per_far, per_near = far_count.clamp(min=1e-3).reciprocal_(), near_count.reciprocal()
            variance = noise.variance((far + near) / (far_count + near_count)) * (per_far + per_near).mul_(share)
            variance = variance.addcmul_(floor, per_far.maximum(per_near).square_()).add_(1e-12)
            scores = (far.addcmul(near, per_near * far_count, value=-1) * per_far).square() / variance
            return _per_cell(scores.flatten(0, 1), step).mean(1).unflatten(0, scores.shape[:2])

        return torch.cat([*map(of, in_lots(self.comparisons.transpose(0, 1), level))]).transpose(0, 1)


def _nearest_level(sums: Tensor, counts: Tensor) -> Tensor:
    """The mean of the plane and the nearest ones."""
    return (sums[:, :NEAREST].sum(1) + sums[:, -1]) / (counts[:, :NEAREST].sum(1) + counts[:, -1])


def in_lots(rows: Tensor, plane: Tensor) -> tuple[Tensor, ...]:
    """Split rows so that as many planes stay in the processor's cache. A GPU takes them all at once."""
    if not rows.is_cpu:
        return (rows,)
    return rows.split(max(CACHED_VALUES // plane.numel(), 1))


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
        return pooled(planes, CELL // step, CELL // step)
    return functional.interpolate(planes, scale_factor=step // CELL, mode="bilinear")
