"""The steps by which a channel's noise is measured. After each finding, it is measured again."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from napari_esure.analysis import detector, exposures
from napari_esure.analysis.exposures import SecondExposure
from napari_esure.analysis.neighbours import find_context
from napari_esure.analysis.recordings import Recordings
from napari_esure.analysis.sample import Sample
from napari_esure.corrections.outliers import Outliers
from napari_esure.data.channel import Channel
from napari_esure.data.context import Context
from napari_esure.data.correction import Correction
from napari_esure.data.motion import Motion, all_pass
from napari_esure.data.stack import Array, Stack
from napari_esure.data.validity import measured
from napari_esure.errors import InputError
from napari_esure.events import Progress, Work
from napari_esure.noise import families, family
from napari_esure.noise.estimation import overrides
from napari_esure.noise.estimation.compression import is_jpeg
from napari_esure.noise.estimation.fitting import estimate
from napari_esure.noise.estimation.lags import autocorrelation_of_noise
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

MAP_ROUNDS = 2  # the first model mixes up place and brightness, so the map is measured once more
MEAN_SIDE = 33  # pixels; wider than the blocks in which the noise is measured


@dataclass(frozen=True)
class Auxiliary:
    """What a user may have besides the image. The planes along `repeats` never serve as neighbours."""

    pair: Stack | None = None
    repeats: str | None = None
    recordings: Recordings = field(default_factory=Recordings)
    for_training: bool = True


NO_AUXILIARY = Auxiliary()


class Measurement:
    """After `correct` and `run`, `measured` comes from the data alone and `used` includes the settings."""

    measured: tuple[NoiseModel, ...]
    used: tuple[NoiseModel, ...]

    def __init__(self, sample: Sample, settings: NoiseSettings, auxiliary: Auxiliary) -> None:
        self.sample, self._all_settings, self._auxiliary = sample, settings, auxiliary
        self.settings, self.context, self.outliers = settings.for_channel(sample.channel.place), Context(), 0.0
        self.partner: SecondExposure | None = None
        self.noise_map: NoiseMap | None = None
        self._details: list[Array] | None = None  # show the sample's noise with less of the scene, and without the map
        self.has_unused_map = False
        self.is_jpeg = self.settings.seeks("jpeg") and is_jpeg(sample.images(0))
        self._with_defects = sample
        self._models: list[NoiseModel] = []
        self._candidates = self._families()

    @property
    def channel(self) -> Channel:
        return self.sample.channel

    def correct(self) -> Work[None]:
        """The first half. Motion is measured between the two, since a sensor's faults would hold it still."""
        self._choose_family()
        recordings, model = self._auxiliary.recordings, self._models[0]
        if not model.is_additive and (recordings.dark or recordings.noise_map):
            raise InputError(f"Dark frames and a noise map do not apply to {model.model}.")
        if model.is_additive:
            yield Progress("Measuring the noise", 0.3)
            self._correct()

    def run(self, motion: Motion | None, shift_of_pair: Array) -> Work[None]:
        if is_additive := self._models[0].is_additive:
            yield Progress("Measuring the noise", 0.6)
            self.context = find_context(self.channel, self._auxiliary.repeats, self._all_settings.context, motion)
            self._details = self._differences(self.sample)
            if (
                self._has_faults
                and (sample := detector.without_ripple(self.sample, self._details, self.settings)) is not self.sample
            ):
                self._details = None
                self._go_on_with(sample)
                self._details = self._differences(sample)
        self.partner = self._second_exposure(motion, shift_of_pair)
        if is_additive:
            self._details = self._differences(self.sample) if self.partner else self._details
            if self._details:
                self._estimate()
            yield Progress("Measuring the noise", 0.8)
            self._map()
        self._conclude()

    @property
    def _has_faults(self) -> bool:
        """Whether it may have a camera's or a scanner's. In complex data, what stands out of a pixel is a target."""
        return self.channel.encoding.has_offset and all(model.sigma > 0 for model in self._models)

    def _families(self) -> list[type[NoiseModel]]:
        """Those that are tried. Complex data do not vary with brightness, and colours share an additive model."""
        if not self.channel.encoding.has_offset:
            return [Gaussian]
        is_open = self.settings.kind == "auto" and self.channel.encoding.components == 1
        is_open &= not self.is_jpeg  # compression erases weak noise, which bends a line into speckle's parabola
        return [each for each in families() if is_open or each.is_additive]

    def _choose_family(self) -> None:
        self._estimate()
        found, stored, kind = type(self._models[0]), self.channel.encoding, self.settings.kind
        chosen = found if kind == "auto" else family(kind)
        with self._about_the_stack():
            encoding = chosen.encoding_for(stored, self.sample.windows, self.settings)
        if encoding != stored or chosen.batch is not found.batch:
            self._candidates = [chosen]
            self._go_on_with(Sample.of(replace(self.channel, encoding=encoding)))
        else:
            self._candidates = [each for each in self._candidates if each.batch is found.batch]

    def _correct(self) -> None:
        sample = self.sample
        for part in range(self.channel.encoding.components):
            for correction in self._auxiliary.recordings.corrections(
                self.channel, part, self._models[part % len(self._models)]
            ):
                sample = sample.with_correction(correction, part)
        self._go_on_with(sample)
        if self._has_faults:
            self._go_on_with(detector.without_periodic_gain(self.sample, self._models, self.settings))
            self._with_defects = self.sample
            self._go_on_with(detector.without_defects(self.sample, self._models, self.settings))

    def _go_on_with(self, sample: Sample) -> None:
        is_changed, self.sample = sample.windows is not self.sample.windows, sample
        if is_changed:
            self._estimate()

    def _estimate(self) -> None:
        self._models = []
        for windows, details in self._by_noise_model():
            is_noise_alone = details and self.partner and self.partner.independent
            lags = autocorrelation_of_noise(details) if details and is_noise_alone else None
            self._models.append(estimate(windows, self._candidates, details, lags, is_compressed=self.is_jpeg))

    def _by_noise_model(self) -> Iterator[tuple[list[Array], list[Array] | None]]:
        split, details = self.channel.encoding.by_noise_model, self._details
        if (scale := self.noise_map) is not None:
            views = zip(details or self.sample.windows, self.sample.boxes, strict=True)
            details = [_levelled(view, scale.at(box)) for view, box in views]
        for part, windows in enumerate(split(self.sample.windows)):
            yield windows, split(details)[part] if details else None

    def _map(self) -> None:
        given, recordings = self.settings, self._auxiliary.recordings
        is_told = recordings.noise or any(figure is not None for figure in (given.sigma, given.gain, given.intercept))
        self.noise_map = recordings.given_map(self.channel)
        if self.noise_map is not None:
            self._estimate()
        elif given.seeks("noise-map") and not is_told and self._models[0].sigma > 0:
            for _ in range(MAP_ROUNDS):
                found = detector.measured_map(self.sample, self._models[0], self._differences, self._details)
                if found is None or found.may_be_texture:
                    self.has_unused_map = found is not None and self.noise_map is None
                    break
                self.noise_map = found
                self._estimate()

    def _conclude(self) -> None:
        channel, used = self.channel, []
        recording = self._auxiliary.recordings.noise_alone(channel)
        for part, (model, views) in enumerate(zip(self._models, self._by_noise_model(), strict=True)):
            given = self._all_settings.for_channel(channel.place + part)
            given = replace(given, looks=given.looks or channel.encoding.looks)
            with self._about_the_stack():
                used.append(overrides.with_settings(model, *views, given, recording[part] if recording else None))
        self.measured, self.used = tuple(self._models), tuple(used)
        if not channel.encoding.has_offset:
            count = channel.encoding.components
            self.measured, self.used = ((replace(each[0], level=0.0),) * count for each in (self._models, used))
        corrections = tuple(map(self._refitted, channel.corrections)) if all(model.sigma > 0 for model in used) else ()
        self.sample = replace(self.sample, channel=replace(channel, corrections=corrections))
        if any(each.fills for each in corrections) and self.sample.windows is not self._with_defects.windows:
            filled = sum(self.channel.inspect(*place).filled.sum() for place in self.sample.places)
            self.outliers = float(filled / self.sample.pixels)

    def _refitted(self, correction: Correction) -> Correction:
        """Outliers are judged by the final model, which they no longer disturb."""
        if not isinstance(correction, Outliers):
            return correction
        part, sample = correction.component, self._with_defects
        return replace(correction, noise=self.used[part], noise_map=self.noise_map).fitted(
            sample.images(part), sample.boxes
        )

    def _second_exposure(self, motion: Motion | None, shift: Array) -> SecondExposure | None:
        auxiliary, channel = self._auxiliary, self.channel
        if auxiliary.pair is not None and auxiliary.repeats:
            raise InputError("Give a second exposure or an axis of repeats, not both.")
        if auxiliary.pair is not None:
            other = self.channel_of(auxiliary.pair)
            return replace(self._analysed(exposures.shifted(other, shift)), channel=other, shift=shift)
        if auxiliary.repeats:
            # A model is also applied to stacks that lack its repeats, or in which they drift.
            with suppress(*[InputError] * (not auxiliary.for_training)):
                source = exposures.other_repeats(channel, auxiliary.repeats, motion)
                return self._analysed(source, channel.stack.size(auxiliary.repeats))
        return None

    def channel_of(self, pair: Stack) -> Channel:
        """With the same sensor's corrections. Its outliers are judged by its own noise, as its scale may differ."""
        if (pair.dtype.kind == "c") != (self.channel.stack.dtype.kind == "c"):
            raise InputError("One exposure is complex and the other is not.")
        sample = Sample.of(self.channel.of(pair))

        def own(correction: Correction) -> Correction:
            if not (isinstance(correction, Outliers) and sample.windows):
                return correction
            return replace(correction, noise=estimate(sample.images(correction.component), self._candidates))

        return replace(self.channel, stack=pair, corrections=tuple(map(own, self.channel.corrections)))

    def _analysed(self, source: exposures.Reader, repeats: int | None = None) -> SecondExposure:
        second = [measured(source(*place, all_pass)) for place in self.sample.places]
        return exposures.analyse(source, self.sample.windows, second, self._models[0], repeats)

    def _differences(self, sample: Sample) -> list[Array] | None:
        """The windows less an independent view of the same scene, scaled to the noise of one."""
        pairings, channel, partner = list(zip(sample.places, sample.windows, strict=True)), sample.channel, self.partner
        if partner is not None and partner.independent:
            return [
                (window - measured(partner.read(*place, all_pass))) / np.sqrt(partner.apart)
                for place, window in pairings
            ]
        if self.context.axis is None:
            return None
        differences = []
        for (index, box), window in pairings:
            other = self.context.beside(channel, index, box)
            difference = window - (np.nan if other is None else other)
            differences.append(measured(difference) / np.sqrt(2))  # a duplicated frame leaves a blank
        return differences if any(np.isfinite(difference).any() for difference in differences) else None

    @contextmanager
    def _about_the_stack(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.channel.stack.name}: {error}.") from error


def _levelled(view: Array, scale: Array) -> Array:
    """Its detail divided by a map of σ. The mean is taken off first, or the map would print itself on it."""
    known = np.isfinite(view)
    sums, counts = (
        ndimage.uniform_filter(a, (1, MEAN_SIDE, MEAN_SIDE)) for a in (np.where(known, view, 0), known * 1.0)
    )
    return np.asarray((view - sums / np.maximum(counts, 1e-6)) / scale)
