"""Calibration images, which describe the detector and not the specimen, and what they tell of a channel's noise.

There are three kinds: a recording of the noise alone, dark frames, and a map of the noise's standard deviation σ.
Two classes hold them, one after the other:

- `CalibrationImages` holds them as the user gave them, such as paths, arrays or napari layers. It reads nothing.
- `Calibration` holds them opened as stacks, with axes that match the image to be denoised, and measures them.

`CalibrationImages.open_for` turns the former into the latter.

A channel is the part of a stack that is analysed as one, and a component is one of its real values at each pixel, such
as a colour. A correction mends one fault of the detector in each plane as that is read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from scipy import ndimage

from napari_esure.analysis.sample import Sample
from napari_esure.corrections.dark import Dark, measure_dark
from napari_esure.corrections.noisy_pixels import NoisyPixels
from napari_esure.corrections.offsets import Offsets
from napari_esure.corrections.outliers import Outliers, as_outlier_search
from napari_esure.corrections.peaks import Peaks
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.correction import Correction
from napari_esure.data.encodings import Encoding
from napari_esure.data.stack import WHOLE_PLANE, Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import Region, as_stack_beside, crop_region
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

# At most this many dark frames are averaged. More take longer to read and gain little (empirical).
MAX_DARK_FRAMES = 400

# A given map of σ is split in two: a smooth map for the network, and single noisy pixels, which are corrected.
# All the values are empirical.
MAP_MEDIAN_SIDE = 3  # pixels; a median filter of this side removes the single noisy pixels from the map
# The map is then blurred by a Gaussian of this σ, in pixels. A sharp step in the map would show as an edge in the image
# that the network is given.
MAP_BLUR_SIGMA = 4
NOISY_PIXEL_RATIO = 1.1  # a pixel is noisy if its σ exceeds the local median by this factor
# Noisy pixels are corrected only if more than this fraction of the pixels are noisy. Fewer are taken for the corners of
# steps in the map, which the median filter rounds off.
MIN_NOISY_FRACTION = 1e-3
# Values under this fraction of the map's median are raised to it, as the network cannot be told of so low a σ.
MIN_RELATIVE_SIGMA = 0.1


@dataclass(frozen=True)
class Calibration:
    """The calibration images, opened as stacks that match the image to be denoised. Each may be missing.

    Attributes
    ----------
    noise
        A recording of the noise alone, or a region of the image that holds no specimen.
    dark
        Dark frames, for each pixel's offset and read noise.
    noise_map
        One plane in proportion to σ, or one for each channel.
    """

    noise: Stack | None = None
    dark: Stack | None = None
    noise_map: Stack | None = None
    _dark_cache: dict[object, Dark] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def open_for_stack(
        cls, stack: Stack, noise_from: Any = None, dark: Any = None, noise_map: Any = None, region: Region | None = None
    ) -> "Calibration":
        """Open paths, arrays or stacks with axes that match `stack`.

        A `region` that holds only noise is cut from `noise_from` if that is given, and else from the stack itself.
        """
        noise_stack = _open_like(stack, noise_from)
        dark_stack = _open_like(stack, dark)
        map_stack = _open_like(stack, noise_map)
        if region is not None:
            noise_stack = crop_region(noise_stack or stack, *region)
        return cls(noise_stack, dark_stack, map_stack)

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The files that the calibration images are read from."""
        return tuple(path for stack in (self.noise, self.dark, self.noise_map) if stack for path in stack.inputs)

    def sample_noise_recording(self, channel: Channel) -> list[list[Array]] | None:
        """Return windows of the noise recording for each of a channel's noise models, or None without a recording."""
        if self.noise is None:
            return None
        _check_channels(channel.stack, self.noise, "noise recording")
        # Corrections of fixed patterns carry over only to a recording of the same pixels.
        patterns: tuple[Correction, ...] = ()
        if channel.plane_shape == (self.noise.size("Y"), self.noise.size("X")):
            patterns = tuple(each for each in channel.corrections if not each.replaces_pixels)
        sample = Sample.from_channel(replace(channel, stack=self.noise, part=None, corrections=patterns))
        if not sample.windows:
            raise InputError("The noise-only recording or region is constant.")
        for component in {each.component for each in channel.corrections if as_outlier_search(each)}:
            # A recording of the noise has no specimen, so whatever stands out of it is a fault.
            outliers = Outliers(noise=estimate_model(sample.images(component), [Gaussian]))
            peaks = Peaks.join(map(outliers.find_peaks, sample.images(component), sample.boxes))
            sample = sample.with_correction(outliers.fit(peaks, sample.pixels), component)
        return channel.encoding.group_by_noise_model(sample.windows)

    def make_corrections(self, channel: Channel, component: int, noise: NoiseModel) -> Iterator[Correction]:
        """Yield corrections for the offsets and the noisy pixels that the dark frames and the map of σ show."""
        excess_variances = []
        if self.dark is not None:
            dark = self._measure_dark_once(_find_matching_channel(channel, self.dark, "dark frames"), component)
            # The dark frames give each pixel's offset, and how far its noise variance exceeds the usual.
            if dark.offsets.any():
                yield Offsets(offsets=dark.offsets, kind="pixel")
            excess_variances.append(dark.excess)
        sigmas = self._read_relative_sigmas(channel)
        if sigmas is not None:
            # A map with a single component serves all of them.
            own = sigmas[component % len(sigmas)]
            smooth = ndimage.median_filter(own, MAP_MEDIAN_SIDE)
            is_noisy = own > NOISY_PIXEL_RATIO * smooth
            if is_noisy.mean() > MIN_NOISY_FRACTION:
                # The map's scale is arbitrary, so its mean square is set to the noise model's variance.
                excess_variances.append(is_noisy * (own**2 - smooth**2) * noise.sigma**2 / np.mean(own**2))
        for excess in excess_variances:
            if excess is not None and noise.sigma > 0:
                yield NoisyPixels(noise=noise, excess=excess)

    def make_noise_map(self, channel: Channel) -> NoiseMap | None:
        """Return the smooth part of the given map. Its scale is ignored, so that a g-factor serves as well as σ."""
        sigmas = self._read_relative_sigmas(channel)
        if sigmas is None:
            return None
        variances = ndimage.median_filter(sigmas, (1, MAP_MEDIAN_SIDE, MAP_MEDIAN_SIDE)) ** 2
        return NoiseMap.from_sigmas(np.sqrt(ndimage.gaussian_filter(variances, (0, MAP_BLUR_SIGMA, MAP_BLUR_SIGMA))))

    def _measure_dark_once(self, dark: Channel, component: int) -> Dark:
        """Measure the dark frames, and remember the result for all the files and channels that they serve."""
        key = (dark.number, dark.samples, component)
        if key not in self._dark_cache:
            indices = islice(np.ndindex(*dark.grid), MAX_DARK_FRAMES)
            self._dark_cache[key] = measure_dark(dark.read(index, WHOLE_PLANE)[component] for index in indices)
        return self._dark_cache[key]

    def _read_relative_sigmas(self, channel: Channel) -> Array | None:
        """Return the given map over its median, as (component, y, x), or None if there is no map."""
        stack = self.noise_map
        if stack is None:
            return None
        _check_plane_shape(channel.stack, stack, "noise map")
        if stack.size("C") == stack.size("S") == 1:  # one map serves all channels
            source = Channel(stack)
        else:
            _check_channels(channel.stack, stack, "noise map", may_be_real=True)
            source = Channel(stack, channel.number, channel.samples, Encoding())
        if np.prod(source.grid) > 1 or stack.dtype.kind == "c":
            raise InputError(
                f"The noise map must be one real plane, or one for each channel; its axes are {stack.axes}."
            )
        sigmas = source.read((0,) * len(source.grid), WHOLE_PLANE)
        is_valid = np.isfinite(sigmas) & (sigmas > 0)
        if (sigmas < 0).any() or not is_valid.any():
            raise InputError("The noise map must hold standard deviations, which are positive.")
        # The median also stands in where the map is 0 or NaN, as it may be outside the body in MRI.
        median = np.median(sigmas[is_valid])
        return np.where(is_valid, sigmas / median, 1).clip(MIN_RELATIVE_SIGMA)


ImageT = TypeVar("ImageT", covariant=True)
ConvertedT = TypeVar("ConvertedT")


@dataclass(frozen=True)
class CalibrationImages(Generic[ImageT]):
    """The calibration images before they are opened: as paths, arrays or layers. Each may be missing.

    Attributes
    ----------
    noise_from
        A recording of the noise alone.
    dark
        Dark frames, for each pixel's offset and read noise.
    noise_map
        One plane in proportion to σ, such as a g-factor map.
    """

    noise_from: ImageT | None = None
    dark: ImageT | None = None
    noise_map: ImageT | None = None

    def given(self) -> dict[str, ImageT]:
        """Return the images that are not missing, by the names of their options."""
        return {name: image for name, image in vars(self).items() if image is not None}

    def map(self, convert: Callable[[ImageT], ConvertedT]) -> "CalibrationImages[ConvertedT]":
        """Convert each image that is given."""
        return CalibrationImages(**{name: convert(image) for name, image in self.given().items()})

    def open_for(self, stack: Stack, noise_region: Region | None = None) -> Calibration:
        """Open the images with axes that match `stack`.

        A `noise_region` is cut from `noise_from` if that is given, and else from the stack itself.
        """
        return Calibration.open_for_stack(stack, self.noise_from, self.dark, self.noise_map, noise_region)


def _open_like(stack: Stack, image: Any) -> Stack | None:
    """Open an image, if there is one. Axes that it does not name are taken from `stack`, where its shape allows."""
    if image is None:
        return None
    other = as_stack_beside(image, stack)
    if not other.guessed:
        return other
    if len(other.shape) == len(stack.shape):
        sizes = zip(stack.axes, stack.shape, other.shape, strict=True)
        if all(size == other_size for axis, size, other_size in sizes if axis in "CS"):
            return other.with_axes(stack.axes)
    # An image with one more axis in front is a series of frames. Q names an axis of no particular kind.
    is_series = other.shape[1:] == stack.shape and "Q" not in stack.axes
    return other.with_axes(f"Q{stack.axes}") if is_series else other


def _check_channels(stack: Stack, other: Stack, role: str, *, may_be_real: bool = False) -> None:
    """Refuse a calibration image whose channels (axis C) or colours (axis S) differ from the stack's.

    Both must also be real, or both complex, unless the image `may_be_real` whatever the stack is. `role` names the
    image in the error.
    """
    is_same_kind = may_be_real or (other.dtype.kind == "c") == (stack.dtype.kind == "c")
    if not is_same_kind or any(other.size(axis) != stack.size(axis) for axis in "CS"):
        raise InputError(f"The {role} must have the channels of {stack.name}, and be complex if it is.")


def _check_plane_shape(stack: Stack, other: Stack, role: str) -> None:
    """Refuse a calibration image whose height or width differs from the stack's."""
    own, given = (f"{each.size('Y')} × {each.size('X')}" for each in (stack, other))
    if own != given:
        raise InputError(f"The {role} must cover the {own} pixels of {stack.name}, and not {given}.")


def _find_matching_channel(channel: Channel, other: Stack, role: str) -> Channel:
    """Return the channel of a calibration image that describes `channel`.

    One camera often records all the channels, so an image with a single channel serves for each.
    """
    _check_plane_shape(channel.stack, other, role)
    has_channels = other.size("C") > 1
    matching = replace(
        channel.without_corrections(), stack=other, part=None, number=channel.number if has_channels else 0
    )
    is_any_complex = "c" in (other.dtype.kind, channel.stack.dtype.kind)
    if has_channels or other.size("S") != channel.stack.size("S") or is_any_complex:
        _check_channels(channel.stack, other, role)
    return matching
