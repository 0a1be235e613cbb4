"""Preparing a model for one channel of a stack, and dividing that channel into parts that fit in memory.

Each plane is cut into tiles, and a part is one tile of some planes. The network is given each tile with a halo, a
margin that covers all that it sees around a pixel, so the tiles leave no seams. `pipeline.py` restores the parts.

A box is a rectangle of a plane, and a block is one box of several planes, on the device. A plane's context is the
neighbouring planes that help to restore it. A line is a series of planes along the context's axis, such as the frames
of one slice.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.boxes import align_box, box_shape, clip_box, cut_tiles, pad_box
from napari_esure.data.channel import Channel, Index
from napari_esure.data.stack import Box
from napari_esure.inference.block_size import HALO, BlockSize
from napari_esure.inference.blocks import Block, crop_noise
from napari_esure.inference.context import BlockReader
from napari_esure.inference.output import OutputStage
from napari_esure.inference.stage_inputs import StageInputs
from napari_esure.inference.stages import Stages
from napari_esure.networks.devices import has_bfloat16
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.model import GRID, Model
from napari_esure.noise.batch import BatchNoise

# The most planes in one part. `running_sums.py` sums a part's neighbouring planes with a matrix, which grows as the
# square of that number. The limit does not slow tiny frames down, since several parts can share a batch.
MAX_PART_PLANES = 256

# When the network's layers compute in bfloat16, which is quicker but coarser than float32.
MIN_LOW_PRECISION_PIXELS = 2_000_000  # of a job, over all its passes; for fewer, bfloat16 saves little time
# The range of a channel's values, in standard deviations of its noise. Rounding errors grow with that contrast.
MAX_LOW_PRECISION_RANGE = 100


@dataclass(frozen=True)
class Part:
    """One tile of some planes of a channel.

    Attributes
    ----------
    predictor : Predictor
        The channel's predictor.
    reader : BlockReader or None
        What reads the planes for the network. None means that the planes skip the network, and are only converted to
        the result's type. That is so at strength 0, and for a channel without noise.
    indices : sequence of Index
        The position of each plane along the channel's axes other than Y and X.
    box : Box
        The tile, which is what the part adds to the result.
    window : Box
        The box that is read for it, with the halo.
    """

    predictor: Predictor
    reader: BlockReader | None
    indices: Sequence[Index]
    box: Box
    window: Box

    @property
    def pixels(self) -> int:
        """The number of pixels that the network is given."""
        return len(self.indices) * math.prod(box_shape(self.window))

    @property
    def batch_key(self) -> object:
        """A value that is equal for parts that can go through the network in one batch."""
        if self.reader is None:
            return None
        analysis = self.predictor.analysis
        has_context = analysis.context.axis is not None
        has_noise_map = analysis.noise_map is not None
        return self.predictor.stages, analysis.noise[0].batch, box_shape(self.window), has_context, has_noise_map


class Predictor:
    """All that it takes to restore one channel with a model.

    Parameters
    ----------
    model : Model
        The trained model, on the device that is to do the work.
    analysis : ChannelAnalysis
        The channel, with its noise, its context, and the corrections of its detector's faults.
    passes : int
        The number of flips and transposes over which the network's result is averaged.
    strength : float
        From 0, which keeps the input, to 1, which denoises fully.
    with_residual : bool
        Whether what was removed is wanted too.
    batch_pixels : int
        The pixels of all the files together, if the stack is one of a batch of files; this is not a batch of the
        network. It serves only to decide whether the job is large enough to be worth bfloat16.

    Attributes
    ----------
    stages : Stages
        The network, and the steps after it that give back any amplitude that it has shrunk.
    output_stage : OutputStage
        The conversion of their output into the result.
    size : BlockSize
        How much is restored at once.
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
        has_context = analysis.context.axis is not None
        self.size = BlockSize.for_device(self.device, model.network, has_context)
        is_large = max(analysis.channel.stack.pixels, batch_pixels) * passes > MIN_LOW_PRECISION_PIXELS
        low_precision = is_large and _suits_low_precision(analysis, self.device)
        self.stages = Stages.for_channel(model, analysis, passes, low_precision)

    @functools.cached_property
    def noise(self) -> BatchNoise:
        """The channel's noise model, as tensors on the device."""
        return BatchNoise.from_models([self.analysis.noise]).to(self.device)

    @functools.cached_property
    def reader(self) -> BlockReader:
        """A reader that lasts between calls, and so keeps the planes around those that were last asked for."""
        return self._make_reader()

    def with_channel(self, channel: Channel) -> Predictor:
        """Return a predictor whose `run` treats other pixels, which have the same noise, exactly as this one does."""
        other = copy.copy(self)
        other.analysis = replace(self.analysis, channel=channel)
        other.noise = self.noise
        other.clear_cache()
        return other

    def with_one_pass(self) -> Predictor:
        """Return a predictor that does not average over flips, but has the same precision."""
        other = copy.copy(self)
        other.stages = replace(self.stages, orientations=(0,))
        other.clear_cache()
        return other

    def shrink(self) -> None:
        """Use smaller blocks from now on, and free the planes that are kept."""
        self.size = self.size.shrink()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Free the planes that `reader` keeps."""
        vars(self).pop("reader", None)  # which is where the cached property is stored

    @torch.inference_mode()
    def run(self, indices: Sequence[Index], box: Box) -> Tensor:
        """Denoise a box of some planes as one block, without a halo and without the output stage.

        The result is (plane, component, y, x) in standard units, in which the noise's standard deviation is 1 at the
        mean brightness. Pixels that hold no measurement are filled in from those around them.
        """
        return self.stages(*self.read(indices, box))

    @staticmethod
    @torch.inference_mode()
    def run_together(parts: Sequence[Part]) -> Sequence[Tensor]:
        """Return what `run` gives for the window of each part, from one call of the network.

        The parts must have the same `batch_key`.
        """
        inputs = StageInputs.join([part.predictor.read(part.indices, part.window) for part in parts])
        return parts[0].predictor.stages(*inputs).split([len(part.indices) for part in parts])

    def make_part(self, indices: Sequence[Index], box: Box) -> Part:
        """Return a box of some planes as a part without a halo."""
        return Part(self, self.reader, indices, box, window=box)

    def read(self, indices: Sequence[Index], box: Box) -> StageInputs:
        """Read a box of some planes as one block, with its noise and any context."""
        block, neighbours = self.reader.read(indices, box)
        return self.to_inputs(block, neighbours, indices, box)

    def to_inputs(self, block: Block, neighbours: Neighbours | None, indices: Sequence[Index], box: Box) -> StageInputs:
        """Return what the stages are given for a block that was read from this box of these planes."""
        noise = crop_noise(self.analysis, self.noise, indices, box)
        return StageInputs(block.standard, noise, neighbours, block.flux)

    def iterate_parts(self, indices: Sequence[Index] | None = None, box: Box | None = None) -> Iterator[Part]:
        """Yield the parts that make up a box of some planes, or by default the whole channel."""
        analysis = self.analysis
        shape = analysis.channel.plane_shape
        tiles = self._cut_tiles(box or (slice(0, shape[0]), slice(0, shape[1])))
        is_denoised = analysis.is_noisy and self.output_stage.strength > 0
        # A viewer asks for one plane after another, so it gains from the planes that `self.reader` keeps.
        uses_lasting_reader = bool(indices) and len(tiles) == 1
        for tile in tiles:
            window = self.output_stage.find_input_box(tile)
            if is_denoised:
                window = clip_box(align_box(pad_box(window, (HALO, HALO)), GRID), shape)
            for line in analysis.context.group_into_lines(
                indices or analysis.context.iterate_planes(analysis.channel.grid)
            ):
                if not is_denoised:
                    reader = None
                elif uses_lasting_reader:
                    reader = self.reader
                else:  # each line has its own reader, since worker threads may be at work on two lines at once
                    reader = self._make_reader()
                for chunk in self._cut_chunks(line, window):
                    yield Part(self, reader, chunk, tile, window)

    def group_into_blocks(self, indices: Iterable[Index], box: Box) -> Iterator[list[Index]]:
        """Divide some planes into groups, such that a box of each group can be read as one block."""
        for line in self.analysis.context.group_into_lines(indices):
            yield from self._cut_chunks(line, box)

    def _make_reader(self) -> BlockReader:
        return BlockReader(self.analysis, self.noise, self.size.pixels, self.size.kept_values)

    def _cut_chunks(self, indices: Iterable[Index], box: Box) -> Iterator[list[Index]]:
        """Yield successive planes, as many at a time as fit in a block if this box of each is read."""
        count = min(max(self.size.pixels // math.prod(box_shape(box)), 1), MAX_PART_PLANES)
        remaining = iter(indices)
        while chunk := list(itertools.islice(remaining, count)):
            yield chunk

    def _cut_tiles(self, box: Box) -> list[Box]:
        """Cut a box into tiles that leave room, within a block's side, for the halo and for any registration."""
        analysis = self.analysis
        motion_margin = max(analysis.motion.margins) if analysis.motion and analysis.is_registered else 0
        margin = min(HALO + motion_margin, self.size.side // 4)  # so the two margins take at most half a side
        return [tile.kept for tile in cut_tiles(box, self.size.side, margin)]


def _suits_low_precision(analysis: ChannelAnalysis, device: torch.device) -> bool:
    """Return whether bfloat16 is quick on the device, and precise enough for the channel.

    It is decided for the whole channel, so that no pixel depends on which others share its block.
    """
    if not analysis.is_noisy or not has_bfloat16(device):
        return False
    noise = analysis.noise[0]
    # The network sees the image after variance stabilisation. For Poisson noise, that turns a range of brightness from
    # 0 to p into p over the standard deviation at p / 4. `noise.level` is a typical brightness.
    typical_std = noise.std(noise.level + analysis.value_range / 4)
    return bool(analysis.value_range <= MAX_LOW_PRECISION_RANGE * typical_std)
