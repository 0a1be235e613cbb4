"""Apply a trained model to a stack whose channels are denoised together. `analysis/joint/` explains the words.

The eigenimages have a `Restoration` of their own. Each tile of each plane is then examined once, and mixed into the
channels, a chunk of them at a time. So the memory does not grow with their number.
"""

import functools
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from napari_esure.analysis.joint.result import JointAnalysis
from napari_esure.blas import one_blas_thread
from napari_esure.data.array_types import Array, Key, Sliceable, Writable
from napari_esure.data.boxes import box_shape, clip_box, pad_box, relative_box
from napari_esure.data.channel import Index
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.memo import ArrayMemo
from napari_esure.data.planes import make_plane_reader
from napari_esure.data.stack import Box, Stack
from napari_esure.events import Progress, Task, map_steps
from napari_esure.inference.joint.recombination import ExaminedBox, examine_remainder, recombine
from napari_esure.inference.output import OutputStage, blend
from napari_esure.io.raw import RawArray
from napari_esure.networks.devices import default_torch_state
from napari_esure.quality.assessment import Assessment
from napari_esure.quality.joint import assess_jointly
from napari_esure.results.restoration import Restoration

TILE_MARGIN = 32  # pixels around a tile in which the remainder is examined too; it holds the widest filter of that test
MAX_SCRATCH_BYTES = 2**27  # of restored eigenimages that are held in memory; more go to a temporary file

# A function that gives some channels of one box and plane, as (channel, y, x).
_ReadChannels: TypeAlias = Callable[[slice, Index, Box], Array]


@dataclass(frozen=True)
class JointRestoration(Restoration):
    """A model that is ready to restore joined channels. It has one analysis for each group of them."""

    analyses: Sequence[JointAnalysis]
    is_by_channel: ClassVar[bool] = False

    def write(self, result: Writable, residual: Writable | None = None) -> Task[None]:
        return map_steps(self._write(result, residual), one_blas_thread()(next))

    def assess(self, result: Stack | None = None, effort: float = 1.0) -> Task[list[Assessment]]:
        is_network_output = not self.is_registered and self.strength == 1
        assessments = []
        for analysis in self.analyses:
            known = result if is_network_output else None
            task = assess_jointly(self.model, analysis, self.passes, self.optimism, known, effort)
            assessment = yield from map_steps(task, one_blas_thread()(next))
            assessments.append(assessment)
        return assessments

    def live_result(self) -> Stack:
        return self.to_result(LazyArray(self.stack.shape, self.dtype, lambda key: self._make_lazy_result()[key]))

    def error_map(self) -> Stack:
        dtype = np.finfo(self.dtype).dtype
        return self._to_map(self._assemble([self._make_error_reader(analysis) for analysis in self.analyses], dtype))

    def residual(self, result: Stack) -> Stack:
        def read(key: Key) -> Array:
            with np.errstate(invalid="ignore"):  # an infinite pixel gives NaN
                return (self.stack.values(key) - result.values(key)).astype(self.dtype)

        return self._to_map(LazyArray(self.stack.shape, self.dtype, read))

    def _make_lazy_result(self) -> LazyArray:
        mixers = [
            _Mixer(analysis, self._restore_eigenimages(analysis).result().data, self.strength, keeps_tiles=True)
            for analysis in self.analyses
        ]
        array = self._assemble([mixer.read for mixer in mixers], self.dtype)
        return replace(array, fill=lambda target: map_steps(self.write(target), default_torch_state()(next)))

    def _restore_eigenimages(self, analysis: JointAnalysis) -> Restoration:
        eigenimages = analysis.eigenimage_analyses
        return Restoration(
            self.model,
            self.description,
            eigenimages,
            self.passes,
            saved_model=self.saved_model,
            batch_pixels=self.batch_pixels,
        )

    def _write(self, result: Writable, residual: Writable | None) -> Task[None]:
        for analysis in self.analyses:
            joined = analysis.joined
            restoration = self._restore_eigenimages(analysis)
            with _make_scratch(restoration.stack.shape, restoration.dtype) as restored:
                if self.strength > 0:
                    yield from restoration.write(restored)
                mixer = _Mixer(analysis, restored, self.strength, keeps_tiles=analysis.is_registered)
                parts = list(itertools.product(np.ndindex(*joined[0].grid), analysis.eigenimages.tiles))
                for (done, (index, box)), numbers in itertools.product(enumerate(parts), joined.chunks):
                    yield Progress("Mixing the channels", (done + numbers.start / len(joined)) / len(parts))
                    planes, removed = mixer.read_with_residual(numbers, index, box)
                    joined.write(result, numbers, index, box, planes.astype(self.dtype))
                    if residual is not None:
                        joined.write(residual, numbers, index, box, removed.astype(self.dtype))

    def _make_error_reader(self, analysis: JointAnalysis) -> _ReadChannels:
        """Return a reader of the channels' local error, which is that of the eigenimages, mixed in quadrature."""
        basis = analysis.basis
        eigenimage_errors = self._restore_eigenimages(analysis).error_map()
        tiles = analysis.eigenimages.tiles
        memo = ArrayMemo[tuple[Index, int]](
            lambda key: [eigenimage_errors.read((slice(None), *key[0], *tiles[key[1]]))]
        )
        output_stage = OutputStage(analysis)
        input_weight = 1 - self.strength

        def read(numbers: slice, index: Index, box: Box) -> Array:
            window = output_stage.find_input_box(box)
            errors = np.empty((basis.rank, *box_shape(window)))
            for number, overlap in analysis.eigenimages.find_tiles(window):
                (tile,) = memo.get((index, number))
                errors[:, *relative_box(overlap, window)] = tile[:, *relative_box(overlap, tiles[number])]
            # With a strength s, the error is about s (2 - s) times that of the result, plus (1 - s)² times the noise.
            squares = (1 - input_weight**2) * np.tensordot(basis.powers[numbers], errors**2, axes=1)
            squares += input_weight**2 * analysis.channel.encoding.components * basis.variances[numbers, None, None]
            planes = (basis.scales[numbers, None, None] * np.sqrt(squares))[:, None]
            return np.asarray(output_stage.register(planes, np.isnan(planes), [index] * len(planes), window, box)[:, 0])

        return read

    def _assemble(self, readers: Sequence[_ReadChannels], dtype: np.dtype[Any]) -> LazyArray:
        """Return an array of the stack's shape, whose planes come from one reader for each group of channels."""
        channels = [channel for analysis in self.analyses for channel in analysis.channels]

        def compute(position: int, indices: Sequence[Index], box: Box) -> Iterator[Array]:
            group, number = divmod(position, len(self.analyses[0].joined))
            for index in indices:
                yield channels[position].lay_out(readers[group](slice(number, number + 1), index, box))

        return LazyArray(self.stack.shape, dtype, default_torch_state()(make_plane_reader(channels, compute, dtype)))


class _Mixer:
    """A reader of the restored channels of one group.

    Parameters
    ----------
    analysis : JointAnalysis
        The group.
    restored : array
        Its restored eigenimages.
    strength : float
        From 0, which keeps the input, to 1, which denoises fully.
    keeps_tiles : bool
        Whether every tile that was examined is kept, so that they can be read in any order. Otherwise only the last is.
    """

    def __init__(self, analysis: JointAnalysis, restored: Sliceable, strength: float, keeps_tiles: bool) -> None:
        self._analysis = analysis
        self._restored = restored
        self._strength = strength
        self._output_stage = OutputStage(analysis)
        examine_tile = functools.partial(_examine_tile, analysis, restored)
        self._get_tile = functools.lru_cache(1)(ArrayMemo(examine_tile).get if keeps_tiles else examine_tile)

    def read(self, numbers: slice, index: Index, box: Box) -> Array:
        """Return a box of some channels of the result, as (channel, y, x)."""
        return self.read_with_residual(numbers, index, box)[0]

    def read_with_residual(self, numbers: slice, index: Index, box: Box) -> tuple[Array, Array]:
        """Return a box of some channels of the result, and what was removed there before any registration."""
        analysis = self._analysis
        window = self._output_stage.find_input_box(box)
        recorded = analysis.joined.read_recorded(numbers, index, window)
        planes = recorded
        if self._strength > 0:
            planes = self._restore(numbers, index, window)
        if 0 < self._strength < 1:
            planes = blend(planes, recorded, self._strength)
        with np.errstate(invalid="ignore"):  # an infinite pixel gives NaN
            residual = (recorded - planes)[:, *relative_box(box, window)]

        if analysis.is_registered:
            encoding = analysis.channel.encoding
            images = encoding.decode(planes[:, None])
            is_missing = ~np.isfinite(planes[:, None])
            registered = self._output_stage.register(images, is_missing, [index] * len(images), window, box)
            planes = encoding.encode(registered)[:, 0]
        nodata = analysis.channel.stack.extras.get("nodata")
        return planes if nodata is None else np.where(np.isnan(planes), nodata, planes), residual

    def _restore(self, numbers: slice, index: Index, box: Box) -> Array:
        analysis = self._analysis
        planes = np.empty((numbers.stop - numbers.start, *box_shape(box)), analysis.basis.spectra.dtype)
        for number, overlap in analysis.eigenimages.find_tiles(box):
            noisy, restored, is_valid, *gates = self._get_tile((index, number))
            examined = ExaminedBox(noisy, restored, is_valid, gates)
            tile = analysis.eigenimages.tiles[number]
            whole_tile = recombine(analysis, examined, numbers, index, _add_margin(analysis, tile), tile)
            planes[:, *relative_box(overlap, box)] = whole_tile[:, *relative_box(overlap, tile)]
        return planes


def _examine_tile(analysis: JointAnalysis, restored: Sliceable, key: tuple[Index, int]) -> list[Array]:
    """Return the arrays of the `ExaminedBox` of a plane's tile, with its margin."""
    index, number = key
    window = _add_margin(analysis, analysis.eigenimages.tiles[number])
    in_stack: Key = (slice(None), *index, *window)
    noisy = analysis.eigenimages.stack.read(in_stack)
    examined = examine_remainder(analysis, index, window, noisy, np.asarray(restored[in_stack]))
    return [examined.noisy, examined.restored, examined.is_valid, *examined.gates]


def _add_margin(analysis: JointAnalysis, tile: Box) -> Box:
    return clip_box(pad_box(tile, (TILE_MARGIN, TILE_MARGIN)), analysis.channel.plane_shape)


@contextmanager
def _make_scratch(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Array | RawArray]:
    """Give an array to work in, which lies in a temporary file if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size <= MAX_SCRATCH_BYTES:
        yield np.empty(shape, dtype)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "eigenimages")
        with path.open("wb") as file:
            file.truncate(size)
        yield RawArray(path, 0, shape, dtype).allocate()
