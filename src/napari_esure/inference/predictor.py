"""Restoring a channel tile by tile. The tiles overlap by all that the network sees, so they leave no seams."""

import copy
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from napari_esure.analysis.survey import Survey
from napari_esure.data.channel import Index
from napari_esure.data.correction import undone
from napari_esure.data.lazy import LazyArray, one_at_a_time
from napari_esure.data.motion import lanczos, linear, resampled, unweighted, weighted
from napari_esure.data.sampling import inside, sides, within
from napari_esure.data.stack import Array, Box, Writable
from napari_esure.inference.light import conserved, window_cells
from napari_esure.inference.tiles import Tile, boxes_for, padded, with_halo
from napari_esure.inference.transients import with_flashes, with_rises
from napari_esure.networks.devices import has_bfloat16, is_out_of_memory
from napari_esure.networks.fusion import Neighbours
from napari_esure.networks.lanes import in_lanes, turn_on
from napari_esure.networks.model import Model
from napari_esure.noise.tensors import BatchNoise

FINEST_RESOLVED = 2**21  # in σ; beyond it float32 has steps of more than σ / 8
# Sides of tiles: large ones waste less on halos, but need more memory, and are halved down to the last if it runs out.
# These are judgements; that for a GPU has not been measured on one.
CUDA_TILE, OTHER_TILE, SMALLEST_TILE = 2048, 1280, 128
HEAVY_SHARE, CONTEXT_SHARE = 0.4, 0.6  # of that side, for DnCNN and for planes with a context
# A channel of this many pixels, over all passes, gets bfloat16 where that is in hardware, for the tiles that span at
# most so many σ. Its rounding grows with the contrast.
LOW_PRECISION_PIXELS, LOW_PRECISION_RANGE = 2_000_000, 100
ORIENTATION_ORDER = (0, 6, 3, 5, 1, 2, 4, 7)  # quarter turns first, whose errors differ most


class Predictor:
    """Restores one surveyed channel, as the mean over `passes` flips and transposes.

    What it stores has the input mixed back in, unless `strength` is 1.
    """

    def __init__(
        self, model: Model, survey: Survey, passes: int = 1, strength: float = 1.0, side: int | None = None
    ) -> None:
        self.strength = strength
        self.model, self.survey, self.passes = copy.copy(model), _safe_for_threads(survey), passes
        self.model.follows_phase = survey.phase is None  # it shares the weights, but suits these data
        self.device = next(model.parameters()).device
        share = HEAVY_SHARE if model.network != "unet" else 1 if survey.context.axis is None else CONTEXT_SHARE
        self.side = side or int((CUDA_TILE if self.device.type == "cuda" else OTHER_TILE) * share)
        self.noise = BatchNoise.of([survey.noise]).to(self.device) if survey.is_noisy else None
        self.outliers: list[int] = []  # in each tile that has been restored
        self._low = copy.copy(self.model)
        self._low.low_precision = survey.channel.pixels * passes > LOW_PRECISION_PIXELS and has_bfloat16(self.device)
        self.spans = self.survey.span_reader()
        self.tile = functools.partial(Tile.read, self.survey, self.spans, self.device)

    def parts(self, indices: Sequence[Index] = (), box: Box | None = None) -> Iterator[tuple[Index, Box]]:
        """The tiles of these planes or of all, with neighbouring planes one after the other."""
        survey, (height, width) = self.survey, self.survey.channel.plane_shape
        margin = max(survey.motion.margins) if survey.motion and survey.is_steadied else 0
        side = self.side if max(height, width) <= self.side else max(self.side - 2 * margin, self.side // 2)
        for part in boxes_for(box or (slice(0, height), slice(0, width)), side):
            yield from ((index, part) for index in indices or survey.context.in_order(survey.channel.grid))

    def restore(self, index: Index, box: Box) -> Array:
        """(component, y, x) in the data's units, for any box."""
        while True:
            with self._smaller_tiles_if_out_of_memory():
                return self._restored(index, box)

    def in_standard_units(self, index: Index, box: Box) -> Array:
        """Of one tile without a halo, with its holes filled. For a caller whose own tiles overlap."""
        return self._output(self.tile(index, with_halo(box, self.survey.channel.plane_shape, 0)), box)

    def stored(self, index: Index, box: Box) -> Array:
        """As `restore`, but delivered, laid out as in the stack, and with the stack's marks for missing pixels."""
        return self._stored(self.restore, index, box)

    def original(self, index: Index, box: Box) -> Array:
        """The input, in the terms of `stored`."""
        read = functools.partial(self.survey.channel.uncorrected().read, index)
        return self._as_stored(self.delivered(read, index, box), index, box)

    def delivered(self, compute: Callable[[Box], Array], index: Index, box: Box) -> Array:
        """Steadied, if that was asked for. Where the scene has left the frame, its edge is repeated."""
        channel, motion = self.survey.channel, self.survey.motion
        if motion is None or not self.survey.is_steadied:
            return compute(box)
        held, shift = inside(motion.around(box), channel.plane_shape), motion.at(channel, index)
        plane = compute(held)
        # Marks and labels have no values in between, so they move by whole pixels.
        nearest = resampled(plane, held, box, np.round(shift), beyond="edge")
        if not self.survey.is_noisy:
            return nearest
        kernel = lanczos if self.survey.noise[0].is_additive else linear
        known = weighted(np.where(channel.inspect(index, held).holes, np.nan, plane))
        steady = unweighted(resampled(known, held, box, shift, kernel, "edge"))
        return np.where(np.isnan(steady), nearest, steady)

    def write(self, target: Writable) -> Generator[int, None, None]:
        """Store every part, and yield how many pixels are done."""

        def block(index: Index, box: Box) -> tuple[Index, Box, Array]:
            return index, box, self._stored(self._restored, index, box)

        while True:
            with self._smaller_tiles_if_out_of_memory():
                done, self.outliers = 0, []
                jobs = (functools.partial(block, *part) for part in self.parts())
                with closing(in_lanes(jobs, self.device)) as blocks:
                    for index, box, values in blocks:
                        target[self.survey.channel.key(index, box)] = values
                        yield (done := done + math.prod(sides(box)))
                return

    def estimate(self, y: Tensor, noise: BatchNoise, neighbours: Neighbours | None) -> Tensor:
        """One pass, with its transients kept. The error is estimated by probing this."""
        return self._with_transients(y, self.model(y, noise, neighbours), noise, neighbours)

    @torch.inference_mode()
    def run(self, tile: Tile) -> Tensor:
        y, noise, neighbours = tile.standard, self.noise_in(tile), tile.neighbours
        model = self._low if np.ptp(tile.prepared) <= LOW_PRECISION_RANGE else self.model
        mean = model(y, noise, neighbours, *ORIENTATION_ORDER[: self.passes])
        mean = self._with_transients(y, mean, noise, neighbours)
        if self.survey.noise[0].is_additive:
            period = max((each.period for each in self.survey.channel.corrections), key=math.prod, default=(1, 1))
            cells = window_cells(self.survey.noise[0], has_neighbours=neighbours is not None)
            mean = conserved(tile.light(self.survey.units), mean, noise, period, cells)
        return noise.finished(y, mean)

    def noise_in(self, tile: Tile) -> BatchNoise:
        assert self.noise is not None
        if self.survey.noise_map is None:
            return self.noise
        return self.noise.mapped(torch.from_numpy(padded(self.survey.noise_map.at(tile.box)))[None].to(self.device))

    def _with_transients(self, y: Tensor, mean: Tensor, noise: BatchNoise, neighbours: Neighbours | None) -> Tensor:
        if neighbours is None:
            return mean
        channel = self.survey.channel
        if channel.encoding.has_offset and channel.stack.may_be_time(self.survey.context_axis or ""):
            mean = with_rises(y, mean, noise, neighbours)
        return with_flashes(y, mean, noise, neighbours)

    def _stored(self, restore: Callable[[Index, Box], Array], index: Index, box: Box) -> Array:
        block = self._as_stored(self.delivered(functools.partial(restore, index), index, box), index, box)
        return block if self.strength == 1 else mixed(block, self.original(index, box), self.strength)

    def _restored(self, index: Index, box: Box) -> Array:
        channel = self.survey.channel
        if self.noise is None:
            return channel.read(index, box)
        restored = np.empty((channel.encoding.components, *sides(box)))
        for part in boxes_for(box, self.side):
            tile = self.tile(index, with_halo(part, channel.plane_shape))
            restored[:, *within(part, box)] = self._in_units(self._output(tile, part), tile, part)
        return restored

    @contextmanager
    def _smaller_tiles_if_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or self.side <= SMALLEST_TILE:
                raise
            self.side //= 2

    def _output(self, tile: Tile, box: Box) -> Array:
        """In standard units."""
        box = within(box, tile.box)
        self.outliers.append(int(tile.plane.removed[:, *box].any(0).sum()))
        if tile.holes[box].all():
            return tile.prepared[:, *box]
        with turn_on(self.device):
            return self.run(tile)[0, :, *box].cpu().numpy()

    def _in_units(self, output: Array, tile: Tile, box: Box) -> Array:
        if not np.isfinite(output).all():
            raise FloatingPointError(f"{self.survey.title} has values too far beyond its noise to be restored.")
        restored, part, plane = self.survey.from_standard(output), within(box, tile.box), tile.plane
        if self.survey.channel.precise:  # float32 holds the change, if not the values
            seen = tile.prepared[:, *part]
            change = np.where(np.abs(seen) < FINEST_RESOLVED, output - seen, 0)
            restored = plane.values[:, *part] + self.survey.change_from_standard(change)
        restored = undone(restored, box, self.survey.channel.corrections)
        kept = plane.holes[part] | (plane.filled[part] & self.survey.keeps_outliers)
        np.copyto(restored, plane.recorded[:, *part], where=kept)
        return restored

    def _as_stored(self, restored: Array, index: Index, box: Box) -> Array:
        channel = self.survey.channel
        block = channel.as_stored(restored)
        if np.isfinite(block).all():
            return block
        marks = channel.stack.read(channel.key(index, box))
        if self.survey.is_steadied or not np.can_cast(marks.dtype, block.dtype, "same_kind"):
            marks = channel.stack.extras.get("nodata", np.nan)
        return np.where(np.isfinite(block), block, marks).astype(block.dtype)


def mixed(restored: Array, original: Array, strength: float) -> Array:
    """Marks for missing pixels, which both have, stay exactly as they are."""
    with np.errstate(invalid="ignore"):
        return np.where(restored == original, original, strength * restored + (1 - strength) * original)


def _safe_for_threads(survey: Survey) -> Survey:
    stack = survey.channel.stack
    data = one_at_a_time(LazyArray(stack.shape, stack.dtype, stack.read))
    return replace(survey, channel=replace(survey.channel, stack=replace(stack, data=data)))
