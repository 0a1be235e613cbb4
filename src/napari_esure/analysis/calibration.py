"""What other images tell of a channel's noise: a recording of it alone, dark frames, and a map of σ."""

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
from napari_esure.corrections.outliers import Outliers, outlier_search_of
from napari_esure.corrections.peaks import Peaks
from napari_esure.data.array_types import Array
from napari_esure.data.channel import Channel
from napari_esure.data.correction import Correction
from napari_esure.data.encodings import Encoding
from napari_esure.data.stack import WHOLE, Stack
from napari_esure.errors import InputError
from napari_esure.io.inputs import Region, as_stack_beside, crop_region
from napari_esure.noise.estimation.fitting import estimate_model
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

# All of these are empirical choices.
MAX_DARK_FRAMES = 400  # more cost reading and gain little
# A map is smoothed by a median over this side, and a pixel is noisier than its neighbours
# past this ratio. The network cannot be told of σ under the last share of the median.
MAP_SIDE, NOISIER, MIN_SIGMA = 3, 1.1, 0.1
MIN_NOISIER = 1e-3  # of the pixels; fewer are the corners of tiles
MAP_BLUR = 4  # pixels; a sharper step in a map prints itself on the scene that the network sees


@dataclass(frozen=True)
class Calibration:
    noise: Stack | None = None
    dark: Stack | None = None
    noise_map: Stack | None = None
    _darks: dict[object, Dark] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def open_for_stack(
        cls, stack: Stack, noise_from: Any = None, dark: Any = None, noise_map: Any = None, region: Region | None = None
    ) -> "Calibration":
        """From images of any kind. A `region` is one of `noise_from`, or else of the stack."""
        noise, *others = (None if image is None else _like(stack, image) for image in (noise_from, dark, noise_map))
        return cls(noise if region is None else crop_region(noise or stack, *region), *others)

    @property
    def inputs(self) -> tuple[Path, ...]:
        return tuple(path for stack in (self.noise, self.dark, self.noise_map) if stack for path in stack.inputs)

    def noise_alone(self, channel: Channel) -> list[list[Array]] | None:
        """Windows for each noise model."""
        if self.noise is None:
            return None
        _check_channels(channel.stack, self.noise, "noise recording")
        is_same_sensor = channel.plane_shape == (self.noise.size("Y"), self.noise.size("X"))
        patterns = tuple(each for each in channel.corrections if is_same_sensor and not each.fills)
        sample = Sample.from_channel(replace(channel, stack=self.noise, part=None, corrections=patterns))
        if not sample.windows:
            raise InputError("The noise-only recording or region is constant.")
        for part in {each.component for each in channel.corrections if outlier_search_of(each)}:
            # A recording of the noise has no specimen, so whatever stands out of it is a fault.
            outliers = Outliers(noise=estimate_model(sample.images(part), [Gaussian]))
            peaks = Peaks.join(map(outliers.find_peaks, sample.images(part), sample.boxes))
            sample = sample.with_correction(outliers.fit(peaks, sample.pixels), part)
        return channel.encoding.by_noise_model(sample.windows)

    def corrections(self, channel: Channel, component: int, noise: NoiseModel) -> Iterator[Correction]:
        excesses = []
        if self.dark is not None:
            dark = self._dark(_same_sensor(channel, self.dark, "dark frames"), component)
            if dark.offsets.any():
                yield Offsets(offsets=dark.offsets, kind="pixel")
            excesses.append(dark.excess)
        if (sigmas := self._sigmas(channel)) is not None:
            own = sigmas[component % len(sigmas)]
            smooth = ndimage.median_filter(own, MAP_SIDE)
            if (noisier := own > NOISIER * smooth).mean() > MIN_NOISIER:
                excesses.append(noisier * (own**2 - smooth**2) * noise.sigma**2 / np.mean(own**2))
        yield from (NoisyPixels(noise=noise, excess=each) for each in excesses if each is not None and noise.sigma > 0)

    def _dark(self, dark: Channel, component: int) -> Dark:
        """Measured once, for all the files and parts that it serves."""
        if (key := (dark.number, dark.samples, component)) not in self._darks:
            planes = islice(np.ndindex(*dark.grid), MAX_DARK_FRAMES)
            self._darks[key] = measure_dark(dark.read(index, WHOLE)[component] for index in planes)
        return self._darks[key]

    def given_map(self, channel: Channel) -> NoiseMap | None:
        """Only its shape is used, so that a g-factor serves as well as σ."""
        sigmas = self._sigmas(channel)
        if sigmas is None:
            return None
        variances = ndimage.median_filter(sigmas, (1, MAP_SIDE, MAP_SIDE)) ** 2
        return NoiseMap.of(np.sqrt(ndimage.gaussian_filter(variances, (0, MAP_BLUR, MAP_BLUR))))

    def _sigmas(self, channel: Channel) -> Array | None:
        if (stack := self.noise_map) is None:
            return None
        _check_plane(channel.stack, stack, "noise map")
        is_shared = stack.size("C") == stack.size("S") == 1
        if not is_shared:
            _check_channels(channel.stack, stack, "noise map", may_be_real=True)
        source = Channel(stack) if is_shared else Channel(stack, channel.number, channel.samples, Encoding())
        if np.prod(source.grid) > 1 or stack.dtype.kind == "c":
            raise InputError(
                f"The noise map must be one real plane, or one for each channel; its axes are {stack.axes}."
            )
        sigmas = source.read((0,) * len(source.grid), WHOLE)
        if (sigmas < 0).any() or not (known := sigmas[np.isfinite(sigmas) & (sigmas > 0)]).size:
            raise InputError("The noise map must hold standard deviations, which are positive.")
        typical = np.median(known)  # stands in where the map is masked, as outside a body
        return np.where(np.isfinite(sigmas) & (sigmas > 0), sigmas / typical, 1).clip(MIN_SIGMA)


ImageT = TypeVar("ImageT", covariant=True)
ConvertedT = TypeVar("ConvertedT")


@dataclass(frozen=True)
class CalibrationImages(Generic[ImageT]):
    """The calibration images as a front end holds them: as paths, arrays or layers. Each may be missing.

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
        """Open them with axes that match `stack`. The region is one of `noise_from`, or else of the stack."""
        return Calibration.open_for_stack(stack, self.noise_from, self.dark, self.noise_map, noise_region)


def _like(stack: Stack, image: Any) -> Stack:
    other = as_stack_beside(image, stack)
    sizes = zip(stack.axes, stack.shape, other.shape, strict=False)
    if other.guessed and len(other.shape) == len(stack.shape) and all(a == b for axis, a, b in sizes if axis in "CS"):
        return other.with_axes(stack.axes)
    is_series = other.guessed and other.shape[1:] == stack.shape and "Q" not in stack.axes
    return other.with_axes(f"Q{stack.axes}") if is_series else other


def _check_channels(stack: Stack, other: Stack, role: str, may_be_real: bool = False) -> None:
    alike = may_be_real or (other.dtype.kind == "c") == (stack.dtype.kind == "c")
    if not alike or any(other.size(axis) != stack.size(axis) for axis in "CS"):
        raise InputError(f"The {role} must have the channels of {stack.name}, and be complex if it is.")


def _check_plane(stack: Stack, other: Stack, role: str) -> None:
    own, given = (f"{each.size('Y')} × {each.size('X')}" for each in (stack, other))
    if own != given:
        raise InputError(f"The {role} must cover the {own} pixels of {stack.name}, and not {given}.")


def _same_sensor(channel: Channel, other: Stack, role: str) -> Channel:
    """One camera often records all the channels, so a single one serves for each."""
    _check_plane(channel.stack, other, role)
    same = replace(channel.uncorrected(), stack=other, part=None, number=channel.number * (other.size("C") > 1))
    if (
        other.size("C") > 1
        or other.size("S") != channel.stack.size("S")
        or "c" in (other.dtype.kind, channel.stack.dtype.kind)
    ):
        _check_channels(channel.stack, other, role)
    return same
