"""The eigenimages of joined channels, as a lazy stack that is denoised like any other.

A pixel of an eigenimage takes all the channels to compute. So each tile is computed once, when it is first read, and
is then kept with the variance of its noise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from napari_esure.analysis.joint.basis import Basis
from napari_esure.analysis.neighbours import find_context
from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.analysis.sample import Sample
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape, clip_box, cut_boxes, intersect_boxes, pad_box, relative_box
from napari_esure.data.channel import Channel, Index, list_channels
from napari_esure.data.joined import JoinedChannels
from napari_esure.data.lazy_array import LazyArray
from napari_esure.data.memo import ArrayMemo
from napari_esure.data.motion import Motion
from napari_esure.data.planes import make_plane_reader
from napari_esure.data.stack import Box, Stack
from napari_esure.data.validity import find_missing
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap

TILE_SIDE = 512  # pixels; a chunk of channels of this size takes some tens of megabytes

# The variance of the noise follows the brightness, which is smoothed so that it does not follow the noise itself.
VARIANCE_BLUR = 1.5  # pixels; the standard deviation of a Gaussian. From 0.8 to 3 it matters by tenths of a dB
VARIANCE_MARGIN = 5  # pixels, which hold that filter
MIN_RELATIVE_VARIANCE = 0.05  # of the mean; the fitted line is too uncertain to be trusted below this

SIGMA_UNCERTAINTY = 0.02  # relative, of an eigenimage's noise, which comes from the lines of many channels


class Eigenimages:
    """The projection of joined channels onto their basis.

    Attributes
    ----------
    tiles : list of Box
        The boxes in which a plane is computed.
    stack : Stack
        The eigenimages along C, in whitened units. A pixel that no channel has a value for is NaN.
    """

    def __init__(self, joined: JoinedChannels, basis: Basis) -> None:
        self._joined = joined
        self._basis = basis
        self._memo = ArrayMemo(self._compute_tile)
        first = joined[0]
        self.tiles = cut_boxes(first.plane_shape, TILE_SIDE)
        self._dtype = first.encoding.result_dtype(first.needs_double)

        shape = (basis.rank, *first.grid, *first.plane_shape)
        names = tuple(f"principal component {number + 1}" for number in range(basis.rank))
        placeholder = Stack(
            np.broadcast_to(np.zeros((), self._dtype), shape),
            f"C{first.grid_axes}YX",
            channels=names,
            name=first.stack.name,
            guessed=first.stack.guessed,
        )
        read = make_plane_reader(list_channels(placeholder), self._read_planes, self._dtype)
        self.stack = replace(placeholder, data=LazyArray(shape, self._dtype, read))

    def read_variance(self, number: int, index: Index, box: Box) -> Array:
        """Return the variance of the noise in a box of one eigenimage. Beyond the plane, its edge is repeated."""
        padded = pad_box(box, (VARIANCE_MARGIN, VARIANCE_MARGIN))
        inside = clip_box(padded, self._joined.whole.plane_shape)
        variance = ndimage.gaussian_filter(self._assemble(self._basis.rank + number, index, inside), VARIANCE_BLUR)
        rows, columns = (np.arange(part.start, part.stop) for part in relative_box(box, inside))
        return np.asarray(variance.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip"))

    def find_tiles(self, box: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number of each tile that a box overlaps, and the overlap."""
        for tile_number, tile in enumerate(self.tiles):
            overlap = intersect_boxes(tile, box)
            if min(box_shape(overlap)) > 0:
                yield tile_number, overlap

    def _read_planes(self, number: int, indices: Sequence[Index], box: Box) -> Iterator[Array]:
        return (self._assemble(number, index, box) for index in indices)

    def _assemble(self, layer: int, index: Index, box: Box) -> Array:
        """Return a box of one of the arrays that `_compute_tile` gives."""
        plane = np.empty(box_shape(box), self._dtype if layer < self._basis.rank else np.float32)
        for tile_number, overlap in self.find_tiles(box):
            (values,) = self._memo.get((index, tile_number), slice(layer, layer + 1))
            plane[relative_box(overlap, box)] = values[relative_box(overlap, self.tiles[tile_number])]
        return plane

    def _compute_tile(self, key: tuple[Index, int]) -> list[Array]:
        """Return each eigenimage in one tile of one plane, and then the variance of each."""
        index, tile_number = key
        box = self.tiles[tile_number]
        basis = self._basis
        eigenimages = np.zeros((basis.rank, *box_shape(box)), basis.spectra.dtype)
        has_value = np.zeros(box_shape(box), bool)
        for numbers in self._joined.chunks:
            planes = self._joined.read(numbers, index, box)
            has_value |= ~find_missing(planes[:, None]).all(axis=0)
            eigenimages += basis.project(basis.whiten(planes, numbers), numbers)
        variances = basis.predict_eigenimage_variances(eigenimages)
        eigenimages[:, ~has_value] = np.nan
        return [*eigenimages.astype(self._dtype), *variances.astype(np.float32)]


@dataclass(frozen=True, eq=False)
class EigenimageNoiseMap(NoiseMap):
    """The noise of one eigenimage, which differs from plane to plane since it follows the channels' brightness.

    The inherited `factors` are those that the channels have in all planes.
    """

    eigenimages: Eigenimages = field(kw_only=True)
    number: int = field(kw_only=True)
    mean_variance: float = field(kw_only=True)

    def crop_planes(self, indices: Sequence[Index], box: Box) -> Array:
        variances = np.stack([self.eigenimages.read_variance(self.number, index, box) for index in indices])
        factors = np.sqrt((variances / self.mean_variance).clip(MIN_RELATIVE_VARIANCE))
        return np.asarray(factors[:, None] * self.crop(box), np.float32)


def analyse_eigenimage(
    channel: Channel,
    eigenimages: Eigenimages,
    basis: Basis,
    typical: ChannelAnalysis,
    farthest: int | None,
    motion: Motion | None,
) -> ChannelAnalysis:
    """Return the analysis of one channel of `eigenimages.stack`. Its noise is known, so none is measured.

    The noise has the correlation, the stripes and the map of that of a `typical` channel. `farthest` and `motion` are
    as for `find_context`.
    """
    variance = float(basis.powers[:, channel.number] @ basis.variances)
    sigma = variance**0.5
    pattern = typical.noise[0]
    model = Gaussian(
        level=0.0,
        sigma=sigma,
        autocorrelation=pattern.autocorrelation,
        row_sigma=sigma * pattern.row_sigma / pattern.sigma,
        column_sigma=sigma * pattern.column_sigma / pattern.sigma,
        uncertainty=SIGMA_UNCERTAINTY,
    )
    shared_map = typical.noise_map or NoiseMap(np.ones((1, 1, 1), np.float32), cell_side=TILE_SIDE)
    noise_map = EigenimageNoiseMap(
        shared_map.factors, shared_map.cell_side, eigenimages=eigenimages, number=channel.number, mean_variance=variance
    )
    windows = Sample.from_channel(channel).windows
    values = np.concatenate([[0.0], *(window[np.isfinite(window)] for window in windows)])  # the mean is 0
    models = (model,) * channel.encoding.components
    return ChannelAnalysis(
        replace(channel, needs_double=np.finfo(channel.stack.dtype).bits > 32),
        measured=models,
        noise=models,
        std=float(values.std()),
        value_range=float(np.ptp(values)),
        context=find_context(channel, repeats=None, farthest=farthest, motion=motion),
        noise_map=noise_map,
        phase=channel.encoding.find_global_phase(windows, sigma),
        motion=motion,
    )
