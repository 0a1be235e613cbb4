"""Add targets of known amplitude to a channel, restore it again, and measure how much of each comes back.

A target is a spot (`spots.py`) or a transient (`transients.py`). Those files say where the targets lie, and how bright
they are in each plane. The result without the targets is subtracted from the result with them, so the specimen and most
of the noise cancel.

A box is a rectangle of a plane. A component is one of a pixel's real values, such as one colour of RGB.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import fft

from napari_esure.analysis.result import ChannelAnalysis
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import box_shape, pad_box
from napari_esure.data.channel import Index
from napari_esure.data.motion import resample
from napari_esure.data.perturbed import PerturbedChannel
from napari_esure.data.stack import Box, Stack
from napari_esure.inference.pipeline import gather_batches
from napari_esure.inference.predictor import Part, Predictor
from napari_esure.noise.autocorrelation import KERNEL_RADIUS, WHITE, Lags, correlating_kernel, correlation_area

MAX_MARGIN_FRACTION = 0.25  # of a box's side, that is left free on each side so that moving targets stay inside it

# A function that gives the amplitude of each target in one plane, in the data's units.
Amplitudes: TypeAlias = Callable[[Index], Array]


class Purpose(IntEnum):
    """What random numbers are for. Each purpose has a stream of its own, so that they are independent."""

    PLACES = auto()
    AMPLITUDES = auto()
    SHOT_NOISE = auto()


@dataclass(frozen=True)
class Targets:
    """The places and shapes of some targets. Each pixel belongs to one target, so they never overlap.

    Attributes
    ----------
    owners : ndarray of (y, x)
        The number of the target that each pixel belongs to.
    profiles : ndarray of (y, x)
        The targets' shapes, each with a peak of 1.
    apertures : ndarray of (y, x)
        The weight of each pixel in its target's measured intensity.
    peaks : tuple of two ndarrays
        The row and the column of each target's peak.
    """

    owners: Array
    profiles: Array
    apertures: Array
    peaks: tuple[Array, Array]

    def __len__(self) -> int:
        return len(self.peaks[0])

    @property
    def areas(self) -> Array:
        """The number of pixels that count positively in each target's intensity."""
        return np.bincount(self.owners[self.apertures > 0], minlength=len(self))

    def sum_apertures(self, plane: Array) -> Array:
        """Return the intensity of each target in a plane of (y, x). It is NaN if any of its pixels is."""
        inside = self.apertures != 0
        return np.bincount(self.owners[inside], self.apertures[inside] * plane[inside], minlength=len(self))


class Intensities(NamedTuple):
    """The intensity that was added to each target, and that which came back, as (plane, target)."""

    added: Array
    recovered: Array


class Experiment(NamedTuple):
    """Some planes to which targets have been added, and which are yet to be restored.

    Attributes
    ----------
    parts : list of Part
        The planes, in blocks.
    measure : callable
        A function that measures the targets, given those planes after `_restore`.
    """

    parts: list[Part]
    measure: Callable[[Array], Intensities]


class Site:
    """One box of a channel, in which targets are tried. They follow any motion of the specimen.

    Parameters
    ----------
    predictor : Predictor
        The model, set up for the channel.
    result : Stack or None
        The result, if it is in memory. It is then read, and not computed again.
    anchor : Index
        The plane in whose coordinates the targets are given.
    box : Box
        The box that is restored.
    seed : int
        It decides the targets' exact places, their amplitudes and their noise.

    Attributes
    ----------
    shape : tuple of two ints
        The height and the width of the area for the targets, which is the box less a margin for motion.
    """

    def __init__(self, predictor: Predictor, result: Stack | None, anchor: Index, box: Box, seed: int) -> None:
        self.analysis = predictor.analysis
        self.anchor = anchor
        self._predictor = predictor
        self._seed = seed
        self._result = result
        self._box = box
        self._restored: dict[Index, Array] = {}
        # Motion matters only if a plane is restored with the help of others.
        self._motion = None if self.analysis.context.axis is None else self.analysis.motion
        self._area = pad_box(box, [-margin for margin in self._choose_margins()])
        self.shape = box_shape(self._area)

    @property
    def scene(self) -> Array:
        """The restored anchor plane without targets, as (component, y, x), with NaN for invalid pixels."""
        return np.asarray(self.read_restored([self.anchor])[0])

    def read_restored(self, indices: Sequence[Index]) -> Array:
        """Return some restored planes without targets, as (plane, component, y, x), with NaN for invalid pixels."""
        new = [index for index in indices if index not in self._restored]
        if new:
            self._restored.update(zip(new, self._register(self._restore_without_targets(new), new), strict=True))
        return np.stack([self._restored[index] for index in indices])

    def measure_noise(self, targets: Targets, scene: Array) -> Array:
        """Return the standard deviation of the noise at each target's peak, given a plane from `read_restored`."""
        noise = map_noise(self.analysis, scene, self._area)
        return np.asarray(noise[self._choose_components(targets), *targets.peaks])

    def draw_snr(self, targets: Targets, index: Index, z_range: tuple[float, float]) -> Array:
        """Return a peak signal-to-noise ratio for each target, in a random order and even on a logarithmic scale.

        `z_range` gives the ends as the z-scores that a matched filter would find for a typical target in one plane.
        Dimming begins at much the same z-score, whatever the target's size and the noise's correlation are.
        """
        energies = np.bincount(targets.owners.ravel(), targets.profiles.ravel() ** 2)
        snr_per_z = math.sqrt(correlation_area(self.analysis.noise[0].autocorrelation) / np.median(energies))
        snr_per_z /= self.analysis.signal_gain
        generator = self.make_generator(index, Purpose.AMPLITUDES)
        fractions = (generator.permutation(len(targets)) + generator.random(len(targets))) / len(targets)
        low, high = z_range
        return np.asarray(snr_per_z * low * (high / low) ** fractions)

    def try_targets(self, targets: Targets, get_amplitudes: Amplitudes, indices: Sequence[Index]) -> Intensities:
        """Add the targets to the channel, restore some of its planes, and measure the targets in them."""
        (intensities,) = run_experiments([self.add_targets(targets, get_amplitudes, indices)])
        return intensities

    def add_targets(self, targets: Targets, get_amplitudes: Amplitudes, indices: Sequence[Index]) -> Experiment:
        """Return the experiment that `try_targets` would run, so that several can share a call of the network."""
        components = self._choose_components(targets)[targets.owners]
        is_own_component = components == np.arange(len(self.analysis.noise))[:, None, None]
        profiles = targets.profiles * is_own_component

        shot_noise = np.zeros((len(indices), len(profiles), *box_shape(self._box)))

        def draw_targets(index: Index) -> Array | None:
            amplitudes = np.nan_to_num(get_amplitudes(index))
            if not amplitudes.any():
                return None
            signal = self._move(amplitudes[targets.owners] * profiles, index)
            noise = self._draw_shot_noise(signal, index)
            if index in indices:
                shot_noise[indices.index(index)] = noise
            return signal + noise

        def measure(restored: Array) -> Intensities:
            # A bright target keeps most of its own shot noise. That has a mean of 0, so taking it out only lessens the
            # scatter between targets.
            with_targets = self._register(restored - shot_noise, indices)
            change = np.where(is_own_component, with_targets - self.read_restored(indices), 0).sum(axis=1)
            unit_intensities = targets.sum_apertures(targets.profiles)
            return Intensities(
                added=np.stack([get_amplitudes(index) * unit_intensities for index in indices]),
                recovered=np.stack([targets.sum_apertures(plane) for plane in change]),
            )

        channel = PerturbedChannel(**vars(self.analysis.channel), box=self._box, get_added=draw_targets)
        return Experiment(self._make_parts(self._predictor.with_channel(channel), indices), measure)

    def make_generator(self, index: Index, purpose: Purpose) -> np.random.Generator:
        """Return random numbers that depend only on the seed, the plane and their purpose."""
        return np.random.default_rng([purpose, self._seed, *index])

    def _choose_components(self, targets: Targets) -> Array:
        """Return the one component that each target is added to, since a stain shows in one colour."""
        return np.arange(len(targets)) % len(self.analysis.noise)

    def _restore_without_targets(self, indices: Sequence[Index]) -> Array:
        channel = self.analysis.channel
        if self._result is None:
            restored = np.concatenate(_restore(self._make_parts(self._predictor, indices)))
        else:
            stored = channel.in_stack(self._result).inspect_planes(indices, self._box).values
            restored = self.analysis.noise[0].expected_value(stored)
        invalid = channel.without_corrections().inspect_planes(indices, self._box).invalid
        return np.where(invalid[:, None], np.nan, restored)

    def _make_parts(self, predictor: Predictor, indices: Sequence[Index]) -> list[Part]:
        return [predictor.make_part(block, self._box) for block in predictor.group_into_blocks(indices, self._box)]

    def _draw_shot_noise(self, signal: Array, index: Index) -> Array:
        """Return the noise that the photons of a signal bring with them. It is 0 if the noise is not Poisson."""
        generator = self.make_generator(index, Purpose.SHOT_NOISE)
        noise = np.zeros_like(signal)
        for component, model in enumerate(self.analysis.noise):
            if model.photon_value <= 0:
                continue
            photons = signal[component].clip(0) / model.photon_value
            shot_noise = model.photon_value * (generator.poisson(photons) - photons)
            noise[component] = _correlate(shot_noise, model.autocorrelation)
        if self.analysis.noise_map is not None:
            noise *= self.analysis.noise_map.crop(self._box)
        return noise

    def _choose_margins(self) -> list[int]:
        if self._motion is None:
            return [0, 0]
        shifts = self._motion.shifts.reshape(-1, 2) - self._motion.get_shift(self.analysis.channel, self.anchor)
        largest = np.ceil(np.abs(shifts).max(axis=0))
        return np.minimum(largest, MAX_MARGIN_FRACTION * np.array(box_shape(self._box))).astype(int).tolist()

    def _get_shifts(self, indices: Sequence[Index]) -> Array:
        """Return how far the specimen in each plane lies from its place in the anchor plane."""
        if self._motion is None:
            return np.zeros((len(indices), 2))
        channel = self.analysis.channel
        return self._motion.get_shifts(channel, indices) - self._motion.get_shift(channel, self.anchor)

    def _move(self, signal: Array, index: Index) -> Array:
        """Return a signal that covers the targets' area as it lies in the box of one plane."""
        return np.asarray(resample(signal[None], self._area, self._box, -self._get_shifts([index]))[0])

    def _register(self, planes: Array, indices: Sequence[Index]) -> Array:
        """Return the targets' area of some planes that cover the box."""
        return resample(planes, self._box, self._area, self._get_shifts(indices), beyond="edge")


def run_experiments(experiments: Sequence[Experiment]) -> list[Intensities]:
    """Restore the planes of some experiments together, and measure the targets of each."""
    by_part = iter(_restore([part for experiment in experiments for part in experiment.parts]))
    intensities = []
    for experiment in experiments:
        own_parts = list(itertools.islice(by_part, len(experiment.parts)))
        intensities.append(experiment.measure(np.concatenate(own_parts)))
    return intensities


def _restore(parts: Sequence[Part]) -> list[Array]:
    """Restore some parts of a channel, and return for each the mean that its noisy data would then have."""
    by_part = []
    for batch in gather_batches(parts, get_part=lambda part: part):
        predictor = batch[0].predictor
        for standard in predictor.run_together(batch):
            restored = predictor.analysis.from_standard(standard.cpu().numpy())
            by_part.append(predictor.analysis.noise[0].expected_value(restored))
    return by_part


def map_noise(analysis: ChannelAnalysis, scene: Array, box: Box) -> Array:
    """Return the noise's standard deviation in a box of a restored plane of (component, y, x). NaN stays NaN."""
    noise = np.stack([model.std(plane) for model, plane in zip(analysis.noise, scene, strict=True)])
    if analysis.noise_map is not None:
        noise = noise * analysis.noise_map.crop(box)
    return np.where(np.isnan(scene), np.nan, noise)


def _correlate(white: Array, lags: Lags) -> Array:
    """Give a plane of white noise an autocorrelation, and keep its variance."""
    if lags == WHITE:
        return white
    height, width = white.shape
    padded_shape = (fft.next_fast_len(height + 2 * KERNEL_RADIUS), fft.next_fast_len(width + 2 * KERNEL_RADIUS))
    filtered = fft.irfft2(fft.rfft2(white, padded_shape) * _transform_kernel(lags, padded_shape), padded_shape)
    return np.asarray(filtered[KERNEL_RADIUS : KERNEL_RADIUS + height, KERNEL_RADIUS : KERNEL_RADIUS + width])


@functools.lru_cache(1)  # every plane of a movie needs the same one
def _transform_kernel(lags: Lags, shape: tuple[int, int]) -> Array:
    return np.asarray(fft.rfft2(correlating_kernel(lags), shape))
