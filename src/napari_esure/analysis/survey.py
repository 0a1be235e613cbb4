"""Everything that is learnt about a channel before training: its noise, neighbours and partner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice

import numpy as np

from napari_esure.analysis.exposures import SecondExposure
from napari_esure.analysis.labels import is_label_image
from napari_esure.analysis.measuring import NO_AUXILIARY, Auxiliary, Measurement
from napari_esure.analysis.sample import SAMPLE_SIDE, Sample
from napari_esure.analysis.sharing import compare
from napari_esure.analysis.tracking import MOST_VIEWS, axis_of_motion, find_motion, find_shift
from napari_esure.analysis.uniformity import split_where_noise_changes
from napari_esure.data.channel import Channel, channels_of, separate_channels
from napari_esure.data.context import Context, Neighbourhood
from napari_esure.data.jumps import JUMP_SIDE
from napari_esure.data.motion import Motion
from napari_esure.data.precision import needs_double
from napari_esure.data.sampling import scattered
from napari_esure.data.spans import SpanReader
from napari_esure.data.stack import Array, Box, Stack
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Work
from napari_esure.noise import families, family
from napari_esure.noise.estimation import overrides
from napari_esure.noise.estimation.fitting import estimate
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel, number
from napari_esure.noise.photon import Photon
from napari_esure.settings import NoiseSettings

# All of these are empirical choices.
SCAN_SIDE = 1024  # of the windows in which a stack is searched for a second value
# A given figure that is this many times σ or the data's range, or a σ that many times too small, is a slip.
MOST_OVER_SIGMA, MOST_OVER_RANGE = 1e4, 100
# Remarks are made if σ is under this share of the image's standard deviation, or a given σ is off by about this share.
LITTLE_NOISE, SIGMA_TOLERANCE = 0.06, 0.2
# A colour with this share of another's variance is unused, and colours whose noise correlates more are restored apart.
UNUSED_COLOUR, MOST_COLOUR_CORRELATION = 1e-6, 0.2
MOST_CORRELATION_APART = 0.1  # between neighbours, from colour to colour; demosaicing sets green 0.25 apart


@dataclass(frozen=True)
class Survey:
    """`measured` comes from the data alone, and `noise` is what is used; each has a model a component."""

    channel: Channel
    measured: tuple[NoiseModel, ...]
    noise: tuple[NoiseModel, ...]
    spread: float = 0.0
    peak: float = 0.0
    context: Context = field(default_factory=Context)
    partner: SecondExposure | None = None
    noise_map: NoiseMap | None = None
    outliers: float = 0.0  # their share of the pixels
    keeps_outliers: bool = False
    phase: float | None = 0.0  # as `Encoding.fixed_phase` gives it
    misfit: str | None = None  # why no model fits this noise
    motion: Motion | None = None
    is_steadied: bool = False  # whether the result is delivered without that motion

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.channel.stack.name, self.channel.name)))

    def __str__(self) -> str:
        text = f"{self.title}: {self.noise[0]}"
        text += "".join(f"; {finding}" for finding in self.findings)
        if isinstance(context := self.context, Neighbourhood):
            text += f"; neighbouring planes along {self.context_axis} help, up to {context.reach} planes away"
        if self.partner is not None:
            text += "; the exposures are independent" if self.partner.independent else "; the exposures share noise"
        return f"{text}."

    @property
    def findings(self) -> list[str]:
        """Besides the noise model."""
        found = [str(each) for each in self.channel.corrections if not each.fills]
        found += [str(each) for each in (self.noise_map, self.motion) if each is not None]
        if self.partner is not None and self.partner.shift.any():
            found.append(
                "a second exposure that is shifted by {:.1f} pixels in Y and {:.1f} in X".format(*self.partner.shift)
            )
        if count := self.outliers * math.prod(self.channel.plane_shape):
            found.append(f"hot, dead or struck pixels ({number(count)}{' a plane' * bool(self.channel.grid)})")
        return [*dict.fromkeys(found)]

    def telling(self) -> Work[None]:
        if self.findings:
            yield Notice(f"{self.title}: {'; '.join(self.findings)}.")

    @property
    def is_noisy(self) -> bool:
        return all(model.sigma > 0 for model in self.noise)

    @property
    def context_axis(self) -> str | None:
        return None if self.context.axis is None else self.channel.grid_axes[self.context.axis]

    @property
    def has_error(self) -> bool:
        """Whether the error of a result can be estimated."""
        return self.is_noisy and self.noise[0].is_additive and self.misfit is None

    @property
    def correction_error(self) -> float:
        """The mean square that the corrections add to a result's error, unseen by SURE."""
        return sum(each.error for each in self.channel.corrections) / self.channel.encoding.components

    @property
    def units(self) -> Array:
        return np.array([model.unit for model in self.noise])[:, None, None]

    @property
    def _origins(self) -> Array:
        return np.array([model.origin for model in self.noise])[:, None, None]

    def sigmas(self, box: Box) -> Array:
        """σ at the mean brightness, for each component and pixel."""
        scale = np.ones([part.stop - part.start for part in box]) if self.noise_map is None else self.noise_map.at(box)
        return np.array([model.sigma for model in self.noise])[:, None, None] * scale

    def span_reader(self) -> SpanReader | None:
        """A new reader of the planes' context, in standard units."""
        if not isinstance(self.context, Neighbourhood):
            return None
        return SpanReader(self.channel, self.context, self.to_standard, self._variance_of_boxes)

    def _variance_of_boxes(self, box: Box, means: Array) -> Array:
        """In standard units."""
        variances = [
            np.square(model.spread(mean * model.unit + model.origin) / model.unit) * model.variance_of_mean(JUMP_SIDE)
            for model, mean in zip(self.noise, means, strict=True)
        ]
        return np.stack(variances) * (1 if self.noise_map is None else np.square(self.noise_map.at(box)))

    def to_standard(self, plane: Array) -> Array:
        plane = self.channel.encoding.turned(plane, -(self.phase or 0.0))
        return np.asarray(np.divide(plane - self._origins, self.units, out=np.empty(plane.shape, np.float32)))

    def from_standard(self, plane: Array) -> Array:
        scaled = self.change_from_standard(plane)
        scaled += self._origins
        return scaled

    def change_from_standard(self, change: Array) -> Array:
        return self.channel.encoding.turned(change * self.units, self.phase or 0.0)


def survey_stack(
    stack: Stack, settings: NoiseSettings, auxiliary: Auxiliary = NO_AUXILIARY, joint: bool | None = None
) -> Work[list[Survey]]:
    """Unless `joint` says otherwise, red, green and blue stay together if each has noise of its own."""
    if stack.dtype.kind == "b":
        raise InputError(f"{stack.name} holds only true and false, so it is a mask and not an image.")
    # Only a few channels are held at once. The motion that they show serves all.
    parts, first = _parts(stack, settings, auxiliary, joint), []
    for part in islice(parts, MOST_VIEWS):
        first.append((part, (yield from _corrected(part, settings, auxiliary))))
    motion, shift = yield from _motion([found for _, found in first if found], settings, auxiliary)
    surveys = []
    for part, found in first:
        surveys.append((yield from _survey(part, found, motion, shift)))
    for part in parts:
        found = yield from _corrected(part, settings, auxiliary)
        surveys.append((yield from _survey(part, found, motion, shift)))
    surveys = [replace(each, motion=motion, is_steadied=settings.register and motion is not None) for each in surveys]
    if not any(survey.peak for survey in surveys) and _is_constant(stack):
        raise InputError(f"{stack.name} is constant or holds only NaN, so there is nothing to restore.")
    return surveys


def _parts(stack: Stack, settings: NoiseSettings, auxiliary: Auxiliary, joint: bool | None) -> Iterator[Channel]:
    for whole in channels_of(stack):
        kinds = {settings.for_channel(part.place).kind for part in whole.separated()} - {"auto"}
        may_join = len(whole.samples) > 1 and all(family(kind).is_additive for kind in kinds)
        together = may_join and (has_own_noises(whole) if joint is None else joint)
        for channel in [whole] if together else whole.separated():
            yield from [channel] if auxiliary.repeats or settings.has_figures else _even_parts(channel)


def _corrected(channel: Channel, settings: NoiseSettings, auxiliary: Auxiliary) -> Work[Measurement | None]:
    """Return None for a channel that has no noise to measure, which is left as it is."""
    yield Progress("Measuring the noise", 0)
    sample = Sample.of(channel)
    title = f"{channel.stack.name} {channel.name}".strip()
    if not sample.windows:
        yield Notice(f"{title} is blank, with little noise to remove or none.")
        return None
    if settings.for_channel(channel.place).seeks("labels") and is_label_image(sample):
        yield Notice(f"{title} shows no noise, like labels or a mask, so it is left as it is (see --ignore).")
        return None
    found = Measurement(sample, settings, auxiliary)
    yield from found.correct()
    return found


def _motion(
    seen: Sequence[Measurement], settings: NoiseSettings, auxiliary: Auxiliary
) -> Work[tuple[Motion | None, Array]]:
    """That of the stack, and the shift of any second exposure."""
    seen = [*{found.channel.place: found for found in seen}.values()]  # one part of each channel
    channels, motion, shift = [found.channel for found in seen], None, np.zeros(2)
    if not channels or not settings.seeks("motion"):
        return motion, shift
    if auxiliary.pair is not None:
        shift = find_shift(channels, [found.channel_of(auxiliary.pair) for found in seen])
    if (axis := axis_of_motion(channels[0].stack, auxiliary.repeats, settings.register)) is not None:
        motion = yield from find_motion(channels, axis, thoroughly=settings.register)
    if settings.register and motion is None:
        yield Notice(f"{channels[0].stack.name}: no motion was found, so there is none to remove.")
    return motion, shift


def _even_parts(channel: Channel) -> Iterator[Channel]:
    (index,), box = next(scattered(channel, SAMPLE_SIDE))
    halves = split_where_noise_changes(channel, index, box)
    if halves is None:
        yield channel
    for half in halves or ():
        yield from _even_parts(half)


def _is_constant(stack: Stack) -> bool:
    for channel in separate_channels(stack):
        seen: set[tuple[float, ...]] = set()
        for (index,), box in scattered(channel, SCAN_SIDE):
            plane = channel.read(index, box)
            if (values := plane[:, np.isfinite(plane).all(0)]).size:
                seen |= {tuple(values.min(1)), tuple(values.max(1))}
            if len(seen) > 1:
                return False
    return True


def has_own_noises(channel: Channel) -> bool:
    """Not so in a grey image saved as RGB, after demosaicing, or where a colour is unused."""
    windows = Sample.of(channel).windows
    for one, other in combinations(range(3), 2):
        shared = compare([w[one] for w in windows], [w[other] for w in windows]) if windows else None
        if shared is None or min(shared.first, shared.second) < UNUSED_COLOUR * shared.difference:
            return False
        if abs(shared.noise_correlation) > MOST_COLOUR_CORRELATION or not shared.difference:
            return False
    # Restored together, they would share one correlation.
    models = [estimate([window[part] for window in windows], [Gaussian, Photon]) for part in range(3)]
    return bool(np.ptp([[*model.correlation.values()] for model in models], 0).max() < MOST_CORRELATION_APART)


def _survey(channel: Channel, found: Measurement | None, motion: Motion | None, shift: Array) -> Work[Survey]:
    if found is None:
        silent = (Gaussian(0.0, 0.0),) * channel.encoding.components
        return Survey(replace(channel, precise=needs_double(channel, 0.0)), silent, silent)
    yield from found.run(motion, shift)
    values = np.concatenate([window[np.isfinite(window)] for window in found.sample.windows])
    channel = replace(found.channel, precise=needs_double(found.channel, min(model.sigma for model in found.used)))
    survey = Survey(channel, found.measured, found.used, float(values.std()), float(np.ptp(values)))
    survey = replace(survey, context=found.context, partner=found.partner, noise_map=found.noise_map)
    survey = replace(survey, outliers=found.outliers, keeps_outliers=found.settings.keep_outliers)
    survey = replace(survey, phase=found.channel.encoding.fixed_phase(found.sample.windows, found.used[0].sigma))
    survey = replace(survey, misfit=next(_misfits(survey, found), None))
    _check_figures(survey)
    yield from _remarks(survey, found.sample.windows)
    return survey


def _misfits(survey: Survey, found: Measurement) -> Iterator[str]:
    if found.is_jpeg:
        yield "it was compressed as a JPEG, which distorts the noise. Use the original if you can"
    if rival := max(model.rival_sigma for model in survey.noise):
        grain = f"its fine grain is kept as the specimen's, but may be correlated noise of σ = {number(rival)}"
        yield f"{grain}. A second exposure, --noise-from or --correlation would settle it"
    if found.has_unused_map:
        grain = "the grain of some regions is kept as the specimen's, but may be stronger noise"
        yield f"{grain}. A second exposure, --noise-map or --sigma would settle it"
    if not found.settings.keep_outliers:
        yield from filter(None, (each.doubt for each in survey.channel.corrections))


def _check_figures(survey: Survey) -> None:
    """The network computes in float32, in which a figure of another order than the data's noise overflows."""
    for found, used in zip(survey.measured, survey.noise, strict=True):
        if used != found and used.sigma > 0:
            figures = used.sigma, used.gain, used.skew, used.read_noise, used.row_sigma, used.column_sigma
            most = min(MOST_OVER_SIGMA * used.sigma, MOST_OVER_RANGE * survey.peak)
            if used.sigma < found.sigma / MOST_OVER_SIGMA or max(figures) > most:
                raise InputError(
                    f"{survey.title}: the noise settings are out of all proportion to the data, which show {found}."
                )


def _remarks(survey: Survey, windows: list[Array]) -> Work[None]:
    found, used, channel = survey.measured[0], survey.noise[0], survey.channel
    if used != found and used.sigma > 0 and not overrides.agree(used, found, SIGMA_TOLERANCE):
        yield Notice(f"{survey.title}: the settings say {used}, but the data show {found}.", True)
    if used.is_additive and used.sigma < LITTLE_NOISE * survey.spread:
        yield Notice(f"{survey.title}: there is little noise to remove, so denoising changes little.")
    if survey.misfit:
        yield Notice(f"{survey.title}: {survey.misfit}.", True)
    for doubt in (doubt for each in families() for doubt in each.doubts(channel.encoding, windows, found)):
        yield Notice(f"{survey.title} {doubt}.", True)
