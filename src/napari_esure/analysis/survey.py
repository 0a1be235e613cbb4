"""Everything that is learnt about a channel before training: its noise, neighbours and partner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from napari_esure.analysis import exposures
from napari_esure.analysis.exposures import SecondExposure
from napari_esure.analysis.neighbours import find_context
from napari_esure.analysis.sharing import compare
from napari_esure.analysis.uniformity import split_where_noise_changes
from napari_esure.data.channel import Box, Channel, Index, channels_of
from napari_esure.data.context import Context
from napari_esure.data.precision import needs_double
from napari_esure.data.sampling import scattered
from napari_esure.data.stack import Array, Stack
from napari_esure.data.validity import measured
from napari_esure.errors import InputError
from napari_esure.events import Notice, Progress, Work
from napari_esure.noise import families, family
from napari_esure.noise.estimation import overrides
from napari_esure.noise.estimation.fitting import estimate
from napari_esure.noise.estimation.spectrum import autocorrelation_of_noise
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

# All but the range of values are empirical choices. For speed, this many pixels are measured, and at most so many read
# in search of them; however small a window is, reading it is counted as the last figure.
SAMPLE_PIXELS, MOST_READ, LEAST_READ = 700_000, 16_000_000, 10_000
# Sides of the windows: small to spread a sample over a channel, larger if all is used, and for a plain scan.
SAMPLE_SIDE, WHOLE_SIDE, SCAN_SIDE = 192, 512, 1024
WIDEST_RANGE = 1e60  # the fits take fourth powers of the values, in float64
# A given figure that is this many times σ or the data's range, or a σ that many times too small, is a slip.
MOST_OVER_SIGMA, MOST_OVER_RANGE = 1e4, 100
# Remarks are made if σ is under this share of the image's standard deviation, or a given σ is off by about this share.
LITTLE_NOISE, SIGMA_TOLERANCE = 0.06, 0.2
# A colour with this share of another's variance is unused, and colours whose noise correlates more are restored apart.
UNUSED_COLOUR, MOST_COLOUR_CORRELATION = 1e-6, 0.2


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

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.channel.stack.name, self.channel.name)))

    def __str__(self) -> str:
        text = f"{self.title}: {self.noise[0]}"
        text += f"; neighbouring planes along {self.context_axis} help" * bool(self.context_axis)
        if self.partner is not None:
            text += "; the exposures are independent" if self.partner.independent else "; the exposures share noise"
        return f"{text}."

    @property
    def is_noisy(self) -> bool:
        return all(model.sigma > 0 for model in self.noise)

    @property
    def context_axis(self) -> str | None:
        return None if self.context.axis is None else self.channel.grid_axes[self.context.axis]

    @property
    def has_error(self) -> bool:
        """Whether the error of a result can be estimated."""
        return self.is_noisy and self.noise[0].is_additive

    @property
    def units(self) -> Array:
        return np.array([model.unit for model in self.noise])[:, None, None]

    @property
    def _origins(self) -> Array:
        return np.array([model.origin for model in self.noise])[:, None, None]

    def to_standard(self, plane: Array) -> Array:
        return np.asarray(np.divide(plane - self._origins, self.units, out=np.empty(plane.shape, np.float32)))

    def from_standard(self, plane: Array) -> Array:
        scaled: Array = plane * self.units
        scaled += self._origins
        return scaled


@dataclass(frozen=True)
class Auxiliary:
    """What a user may have besides the image. The planes along `repeats` never serve as neighbours."""

    pair: Stack | None = None
    repeats: str | None = None
    recording: Stack | None = None
    for_training: bool = True


NO_AUXILIARY = Auxiliary()


def survey_stack(
    stack: Stack, settings: NoiseSettings, auxiliary: Auxiliary = NO_AUXILIARY, joint: bool | None = None
) -> Work[list[Survey]]:
    """Unless `joint` says otherwise, red, green and blue stay together if each has noise of its own."""
    if stack.dtype.kind == "b":
        raise InputError(f"{stack.name} holds only true and false, so it is a mask and not an image.")
    surveys, channels = [], channels_of(stack)
    for number, whole in enumerate(channels):
        yield Progress("Measuring the noise", number / len(channels))
        kinds = {settings.for_channel(part.place).kind for part in whole.separated()} - {"auto"}
        may_join = len(whole.samples) > 1 and all(family(kind).is_additive for kind in kinds)
        together = may_join and (has_own_noises(whole) if joint is None else joint)
        for channel in [whole] if together else whole.separated():
            for part in [channel] if auxiliary.repeats or settings.has_figures else _even_parts(channel):
                survey = yield from _survey(part, settings, auxiliary)
                precise = needs_double(survey.channel, min(model.sigma for model in survey.noise))
                surveys.append(replace(survey, channel=replace(survey.channel, precise=precise)))
    if not any(survey.peak for survey in surveys) and _is_constant(stack):
        raise InputError(f"{stack.name} is constant or holds only NaN, so there is nothing to restore.")
    return surveys


def _even_parts(channel: Channel) -> Iterator[Channel]:
    (index,), box = next(scattered(channel, SAMPLE_SIDE))
    halves = split_where_noise_changes(channel, index, box)
    if halves is None:
        yield channel
    for half in halves or ():
        yield from _even_parts(half)


def _sample(channel: Channel) -> tuple[list[tuple[Index, Box]], list[Array]]:
    places, windows, read, found = [], [], 0, 0
    for (index,), box in scattered(channel, WHOLE_SIDE if channel.pixels <= SAMPLE_PIXELS else SAMPLE_SIDE):
        window = measured(channel.read(index, box))
        if (size := np.fmax.reduce(np.abs(window), None)) > WIDEST_RANGE or 0 < size < 1 / WIDEST_RANGE:
            raise InputError(
                f"{channel.stack.name} has values of {size:.0e}, too far from 1 to compute with. Rescale it."
            )
        read += max(window[0].size, LEAST_READ)
        if count := int(np.isfinite(window[0]).sum()):
            places.append((index, box))
            windows.append(window)
            found += count
        if found >= SAMPLE_PIXELS or (read >= MOST_READ and found):
            break
    return places, windows


def _is_constant(stack: Stack) -> bool:
    for channel in (part for whole in channels_of(stack) for part in whole.separated()):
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
    windows = _sample(channel)[1]
    for one, other in combinations(range(3), 2):
        shared = compare([w[one] for w in windows], [w[other] for w in windows]) if windows else None
        if shared is None or min(shared.first, shared.second) < UNUSED_COLOUR * shared.difference:
            return False
        if abs(shared.noise_correlation) > MOST_COLOUR_CORRELATION or not shared.difference:
            return False
    return True


def _survey(channel: Channel, all_settings: NoiseSettings, auxiliary: Auxiliary) -> Work[Survey]:
    settings = all_settings.for_channel(channel.place)
    (places, windows), stored = _sample(channel), channel.encoding
    if not windows:
        yield Notice(f"{channel.stack.name} {channel.name}".strip() + " is blank, with little noise to remove or none.")
        silent = (Gaussian(0.0, 0.0),) * channel.encoding.components
        return Survey(channel, silent, silent)
    candidates = _candidates(channel, settings)
    first = estimate(stored.by_noise_model(windows)[0], candidates)
    chosen = type(first) if settings.kind == "auto" else family(settings.kind)
    with _about(channel):
        channel = replace(channel, encoding=chosen.encoding_for(stored, windows, settings))
    if channel.encoding != stored:
        (places, windows), candidates = _sample(channel), [chosen]
        first = estimate(channel.encoding.by_noise_model(windows)[0], candidates)
    yield Progress("Measuring the noise", 0.5)
    context = find_context(channel, auxiliary.repeats) if first.is_additive else Context()
    partner = _partner(channel, places, windows, first, auxiliary)
    apart = _differences(channel, places, windows, context, partner) if first.is_additive else None
    recording = None if auxiliary.recording is None else _recorded(channel, auxiliary.recording)
    found, used = [], []
    for part, planes in enumerate(channel.encoding.by_noise_model(windows)):
        differences = channel.encoding.by_noise_model(apart)[part] if apart else None
        lags = autocorrelation_of_noise(differences) if differences and partner and partner.independent else None
        found.append(estimate(planes, candidates, differences, lags) if part or apart else first)
        given = all_settings.for_channel(channel.place + part)
        given = replace(given, looks=given.looks or channel.encoding.looks)
        with _about(channel):
            used.append(
                overrides.with_settings(found[-1], planes, differences, given, recording[part] if recording else None)
            )
    if not channel.encoding.has_offset:
        found, used = ([replace(models[0], level=0.0)] * channel.encoding.components for models in (found, used))
    values = np.concatenate([window[np.isfinite(window)] for window in windows])
    survey = Survey(channel, tuple(found), tuple(used), float(values.std()), float(np.ptp(values)), context, partner)
    _check_figures(survey)
    yield from _remarks(survey, windows)
    return survey


def _candidates(channel: Channel, settings: NoiseSettings) -> list[type[NoiseModel]]:
    """The families that are tried. Complex data do not vary with brightness, and colours share an additive model."""
    if not channel.encoding.has_offset:
        return [Gaussian]
    is_open = settings.kind == "auto" and channel.encoding.components == 1
    return [each for each in families() if is_open or each.is_additive]


@contextmanager
def _about(channel: Channel) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{channel.stack.name}: {error}.") from error


def _partner(
    channel: Channel,
    places: Sequence[tuple[Index, Box]],
    windows: Sequence[Array],
    model: NoiseModel,
    auxiliary: Auxiliary,
) -> SecondExposure | None:
    if auxiliary.pair is not None and auxiliary.repeats:
        raise InputError("Give a second exposure or an axis of repeats, not both.")
    if auxiliary.pair is not None:
        if (auxiliary.pair.dtype.kind == "c") != (channel.stack.dtype.kind == "c"):
            raise InputError("One exposure is complex and the other is not.")
        source: exposures.Reader = replace(channel, stack=auxiliary.pair).read
    elif auxiliary.repeats and auxiliary.for_training:
        source = exposures.other_repeats(channel, auxiliary.repeats)
    else:
        return None
    return exposures.analyse(source, windows, [measured(source(*place)) for place in places], model)


def _differences(
    channel: Channel,
    places: Sequence[tuple[Index, Box]],
    windows: Sequence[Array],
    context: Context,
    partner: SecondExposure | None,
) -> list[Array] | None:
    """The windows less an independent view of the same scene, scaled to the noise of one."""
    pairings = list(zip(places, windows, strict=True))
    if partner is not None and partner.independent:
        return [(window - measured(partner.read(*place))) / np.sqrt(partner.apart) for place, window in pairings]
    if context.axis is None:
        return None
    differences = []
    for (index, box), window in pairings:
        other = context.nearest(index, channel.grid)
        difference = window - measured(channel.read(other, box)) if other else window * np.nan
        differences.append(measured(difference) / np.sqrt(2))  # a duplicated frame leaves a blank
    return differences if any(np.isfinite(difference).any() for difference in differences) else None


def _recorded(channel: Channel, recording: Stack) -> list[list[Array]]:
    alike = (recording.dtype.kind == "c") == (channel.stack.dtype.kind == "c")
    if not alike or any(recording.size(axis) != channel.stack.size(axis) for axis in "CS"):
        raise InputError(
            f"The noise recording must have the channels of {channel.stack.name}, and be complex if it is."
        )
    windows = _sample(replace(channel, stack=recording, part=None))[1]
    if not windows:
        raise InputError("The noise-only recording or region is constant.")
    return channel.encoding.by_noise_model(windows)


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


def _remarks(survey: Survey, windows: Sequence[Array]) -> Work[None]:
    found, used, channel = survey.measured[0], survey.noise[0], survey.channel
    if used != found and used.sigma > 0 and not overrides.agree(used, found, SIGMA_TOLERANCE):
        yield Notice(f"{survey.title}: the settings say {used}, but the data show {found}.", True)
    if used.is_additive and used.sigma < LITTLE_NOISE * survey.spread:
        yield Notice(f"{survey.title}: there is little noise to remove, so it changes little.")
    for doubt in (doubt for each in families() for doubt in each.doubts(channel.encoding, windows, found)):
        yield Notice(f"{survey.title} {doubt}.", True)
