"""A model at work on one channel, which it divides into parts: some planes of one tile each.

The tiles overlap by all that the network sees, so they leave no seams.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from napari_esure.analysis.survey import Survey
from napari_esure.data.boxes import aligned, inside, sides, tiles, widened
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box
from napari_esure.inference.blocks import noise_in
from napari_esure.inference.delivery import Delivery
from napari_esure.inference.sizes import HALO, BlockSize
from napari_esure.inference.spans import BlockReader
from napari_esure.inference.stages import Stages
from napari_esure.networks.devices import has_bfloat16
from napari_esure.networks.model import GRID, Model
from napari_esure.noise.tensors import BatchNoise

MAX_PART_PLANES = 256  # the table of a part's spans grows as their square; parts of tiny frames still share a batch
MIN_LOW_PRECISION_PIXELS = 2_000_000  # of a job, over all its passes; for fewer, bfloat16 saves little time
MAX_LOW_PRECISION_RANGE = 100  # σ; bfloat16's rounding grows with the contrast


@dataclass(frozen=True)
class Part:
    """A `box` of some planes. The network is given the `window` around it."""

    predictor: Predictor
    reader: BlockReader | None  # None if the planes are delivered as they are
    indices: Sequence[Index]
    box: Box
    window: Box

    @property
    def pixels(self) -> int:
        """How many the network is given."""
        return len(self.indices) * math.prod(sides(self.window))

    @property
    def kind(self) -> object:
        """What must be equal for parts to share a batch."""
        if self.reader is None:
            return None
        survey = self.predictor.survey
        has = survey.context.axis is not None, survey.noise_map is not None
        return self.predictor.stages, survey.noise[0].batch, sides(self.window), has


class Predictor:
    """Holds what restoring one surveyed channel takes: its noise on the device, its stages, and its block size.

    `batch_pixels` are those of all the files that its stack is one of.
    """

    def __init__(
        self,
        model: Model,
        survey: Survey,
        passes: int = 1,
        strength: float = 1.0,
        with_residual: bool = False,
        batch_pixels: int = 0,
    ) -> None:
        self.survey = survey
        self.device = next(model.parameters()).device
        self.delivery = Delivery(self.survey, strength, with_residual)
        self.size = BlockSize.for_device(self.device, model.network, survey.context.axis is not None)
        is_large = max(survey.channel.stack.pixels, batch_pixels) * passes > MIN_LOW_PRECISION_PIXELS
        self.stages = Stages.of(model, survey, passes, is_large and _suits_low_precision(survey, self.device))

    @functools.cached_property
    def noise(self) -> BatchNoise:
        return BatchNoise.of([self.survey.noise]).to(self.device)

    @functools.cached_property
    def reader(self) -> BlockReader:
        """A reader that lasts, and so keeps the planes around those that were last asked for."""
        return self.new_reader()

    def new_reader(self) -> BlockReader:
        return BlockReader(self.survey, self.noise, self.size.pixels)

    def shrink(self) -> None:
        """Use smaller blocks from now on, and free the planes that are kept."""
        self.size = self.size.shrunk()
        self.forget()

    def forget(self) -> None:
        """Free the planes that the lasting reader keeps."""
        vars(self).pop("reader", None)

    @torch.inference_mode()
    def run(self, indices: Sequence[Index], box: Box) -> Tensor:
        """Return the stages' output for one block without a halo, in standard units and with its holes filled."""
        block, neighbours = self.reader.read(indices, box)
        return self.stages(block.standard, noise_in(self.survey, self.noise, box), neighbours, block.flux)

    def parts(self, indices: Sequence[Index] | None = None, box: Box | None = None) -> Iterator[Part]:
        """Divide a box of some planes, or by default the whole channel."""
        survey = self.survey
        shape = survey.channel.plane_shape
        boxes = self._tiles(box or (slice(0, shape[0]), slice(0, shape[1])))
        is_restored = survey.is_noisy and self.delivery.strength > 0
        for tile in boxes:
            window = self.delivery.needed_for(tile)
            if is_restored:
                window = inside(aligned(widened(window, (HALO, HALO)), GRID), shape)
            for line in survey.context.lines(indices or survey.context.in_order(survey.channel.grid)):
                reader = None
                if is_restored:  # each line has its own, since lanes may be at work on two
                    reader = self.reader if indices and len(boxes) == 1 else self.new_reader()
                yield from (Part(self, reader, lot, tile, window) for lot in self._in_lots(line, window))

    def blocks_of(self, indices: Iterable[Index], box: Box) -> Iterator[list[Index]]:
        """Divide some planes into those whose box is read as one block."""
        for line in self.survey.context.lines(indices):
            yield from self._in_lots(line, box)

    def _in_lots(self, indices: Iterable[Index], box: Box) -> Iterator[list[Index]]:
        count = min(max(self.size.pixels // math.prod(sides(box)), 1), MAX_PART_PLANES)
        remaining = iter(indices)
        while lot := list(itertools.islice(remaining, count)):
            yield lot

    def _tiles(self, box: Box) -> list[Box]:
        survey = self.survey
        margin = max(survey.motion.margins) if survey.motion and survey.is_steadied else 0
        return [tile.kept for tile in tiles(box, self.size.side, min(HALO + margin, self.size.side // 4))]


def _suits_low_precision(survey: Survey, device: torch.device) -> bool:
    """Decide for the whole channel, so that no pixel depends on which others share its block."""
    if not survey.is_noisy or not has_bfloat16(device):
        return False
    noise = survey.noise[0]
    # The network sees stabilised noise, in which a range of brightness counts by the σ along it.
    return bool(survey.peak <= MAX_LOW_PRECISION_RANGE * noise.spread(noise.level + survey.peak / 4))
