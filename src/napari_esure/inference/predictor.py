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

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.boxes import align_box, box_shape, clip_box, cut_tiles, pad_box
from napari_esure.data.channel import Index
from napari_esure.data.stack import Box
from napari_esure.inference.block_size import HALO, BlockSize
from napari_esure.inference.blocks import crop_noise
from napari_esure.inference.context import BlockReader
from napari_esure.inference.output import OutputStage
from napari_esure.inference.stages import Stages
from napari_esure.networks.devices import has_bfloat16
from napari_esure.networks.model import GRID, Model
from napari_esure.noise.batch import BatchNoise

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
        return len(self.indices) * math.prod(box_shape(self.window))

    @property
    def kind(self) -> object:
        """What must be equal for parts to share a batch."""
        if self.reader is None:
            return None
        analysis = self.predictor.analysis
        has = analysis.context.axis is not None, analysis.noise_map is not None
        return self.predictor.stages, analysis.noise[0].batch, box_shape(self.window), has


class Predictor:
    """Holds what restoring one surveyed channel takes: its noise on the device, its stages, and its block size.

    `batch_pixels` are those of all the files that its stack is one of.
    """

    def __init__(
        self,
        model: Model,
        analysis: ChannelAnalysis,
        passes: int = 1,
        strength: float = 1.0,
        with_residual: bool = False,
        batch_pixels: int = 0,
    ) -> None:
        self.analysis = analysis
        self.device = next(model.parameters()).device
        self.output_stage = OutputStage(self.analysis, strength, with_residual)
        self.size = BlockSize.for_device(self.device, model.network, analysis.context.axis is not None)
        is_large = max(analysis.channel.stack.pixels, batch_pixels) * passes > MIN_LOW_PRECISION_PIXELS
        self.stages = Stages.for_channel(
            model, analysis, passes, is_large and _suits_low_precision(analysis, self.device)
        )

    @functools.cached_property
    def noise(self) -> BatchNoise:
        return BatchNoise.from_models([self.analysis.noise]).to(self.device)

    @functools.cached_property
    def reader(self) -> BlockReader:
        """A reader that lasts, and so keeps the planes around those that were last asked for."""
        return self.new_reader()

    def new_reader(self) -> BlockReader:
        return BlockReader(self.analysis, self.noise, self.size.pixels)

    def shrink(self) -> None:
        """Use smaller blocks from now on, and free the planes that are kept."""
        self.size = self.size.shrink()
        self.forget()

    def forget(self) -> None:
        """Free the planes that the lasting reader keeps."""
        vars(self).pop("reader", None)

    @torch.inference_mode()
    def run(self, indices: Sequence[Index], box: Box) -> Tensor:
        """Return the stages' output for one block without a halo, in standard units and with its holes filled."""
        block, neighbours = self.reader.read(indices, box)
        return self.stages(block.standard, crop_noise(self.analysis, self.noise, box), neighbours, block.flux)

    def parts(self, indices: Sequence[Index] | None = None, box: Box | None = None) -> Iterator[Part]:
        """Divide a box of some planes, or by default the whole channel."""
        analysis = self.analysis
        shape = analysis.channel.plane_shape
        boxes = self._tiles(box or (slice(0, shape[0]), slice(0, shape[1])))
        is_restored = analysis.is_noisy and self.output_stage.strength > 0
        for tile in boxes:
            window = self.output_stage.needed_for(tile)
            if is_restored:
                window = clip_box(align_box(pad_box(window, (HALO, HALO)), GRID), shape)
            for line in analysis.context.lines(indices or analysis.context.in_order(analysis.channel.grid)):
                reader = None
                if is_restored:  # each line has its own, since lanes may be at work on two
                    reader = self.reader if indices and len(boxes) == 1 else self.new_reader()
                yield from (Part(self, reader, lot, tile, window) for lot in self._in_lots(line, window))

    def blocks_of(self, indices: Iterable[Index], box: Box) -> Iterator[list[Index]]:
        """Divide some planes into those whose box is read as one block."""
        for line in self.analysis.context.lines(indices):
            yield from self._in_lots(line, box)

    def _in_lots(self, indices: Iterable[Index], box: Box) -> Iterator[list[Index]]:
        count = min(max(self.size.pixels // math.prod(box_shape(box)), 1), MAX_PART_PLANES)
        remaining = iter(indices)
        while lot := list(itertools.islice(remaining, count)):
            yield lot

    def _tiles(self, box: Box) -> list[Box]:
        analysis = self.analysis
        margin = max(analysis.motion.margins) if analysis.motion and analysis.is_registered else 0
        return [tile.kept for tile in cut_tiles(box, self.size.side, min(HALO + margin, self.size.side // 4))]


def _suits_low_precision(analysis: ChannelAnalysis, device: torch.device) -> bool:
    """Decide for the whole channel, so that no pixel depends on which others share its block."""
    if not analysis.is_noisy or not has_bfloat16(device):
        return False
    noise = analysis.noise[0]
    # The network sees stabilised noise, in which a range of brightness counts by the σ along it.
    return bool(analysis.peak <= MAX_LOW_PRECISION_RANGE * noise.std(noise.level + analysis.peak / 4))
