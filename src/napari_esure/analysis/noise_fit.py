"""Fitting noise models to the sample of a channel: the family, the variance, and any map of σ."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from scipy import ndimage

from napari_esure.analysis.sample import WHOLE_SIDE, Sample
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.channel import Channel
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid
from napari_esure.noise import families, family
from napari_esure.noise.estimation.cells import CellEstimates, estimate_cells
from napari_esure.noise.estimation.fitting import estimate_model_and_cells
from napari_esure.noise.estimation.lags import autocorrelation_of_noise
from napari_esure.noise.estimation.noise_map import fit_noise_map, varies_with_position
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

logger = logging.getLogger(__name__)

# Gives a sample's windows less an independent view of the same scene, scaled to the noise of one; or None.
Differences: TypeAlias = Callable[[Sample], list[Array] | None]

MAP_PIXELS = 1_000_000  # that are read for a map of σ, or one plane if that has more
MAP_ROUNDS = 2  # the first model mixes up place and brightness, so the map is fitted once more
MEAN_SIDE = 33  # pixels; wider than the blocks in which the noise is measured


@dataclass(frozen=True)
class NoiseFit:
    """The noise models of a sample, with what they were fitted to.

    Attributes
    ----------
    candidates
        The families that were tried.
    details
        What shows each window's noise with less of the scene, if anything does.
    is_noise_alone
        Whether the details hold none of the scene, so that they show the correlation directly.
    models
        One for each colour. The two parts of a complex value share one.
    reading
        What the estimator said of the first model's cells.
    """

    sample: Sample
    candidates: Sequence[type[NoiseModel]]
    details: list[Array] | None
    is_noise_alone: bool
    noise_map: NoiseMap | None
    models: tuple[NoiseModel, ...] = ()
    cells: CellEstimates | None = None

    def views(self) -> list[tuple[list[Array], list[Array] | None]]:
        """Return the images of each model, and what shows their noise without the scene and the map."""
        split = self.sample.channel.encoding.by_noise_model
        details = self.details
        if self.noise_map is not None:
            placed = zip(details or self.sample.windows, self.sample.boxes, strict=True)
            details = [_divide_detail(view, self.noise_map.at(box)) for view, box in placed]
        windows = split(self.sample.windows)
        return [(images, split(details)[part] if details else None) for part, images in enumerate(windows)]


def fit_noise(
    sample: Sample,
    candidates: Sequence[type[NoiseModel]],
    details: list[Array] | None = None,
    *,
    is_noise_alone: bool = False,
    noise_map: NoiseMap | None = None,
) -> NoiseFit:
    """Fit a model of one of the candidate families to each component."""
    fit = NoiseFit(sample, candidates, details, is_noise_alone, noise_map)
    estimates = []
    for windows, differences in fit.views():
        lags = autocorrelation_of_noise(differences) if differences and is_noise_alone else None
        estimates.append(estimate_model_and_cells(windows, candidates, differences, lags))
    return replace(fit, models=tuple(model for model, _ in estimates), cells=estimates[0][1])


def choose_family(sample: Sample, settings: NoiseSettings, is_jpeg: bool) -> NoiseFit:
    """Fit the noise for the first time. The family decides how the values are read, so the sample may be a new one."""
    stored = sample.channel.encoding
    if not stored.has_offset:  # complex values have no brightness for the variance to follow
        candidates: list[type[NoiseModel]] = [Gaussian]
    elif settings.kind == "auto" and stored.components == 1 and not is_jpeg:
        candidates = families()
    else:  # colours share an additive model, and JPEG erases weak noise, which bends a line into speckle's parabola
        candidates = [each for each in families() if each.traits.suits_colour]
    fit = fit_noise(sample, candidates)

    found = type(fit.models[0])
    chosen = found if settings.kind == "auto" else family(settings.kind)
    encoding = chosen.recogniser.choose_encoding(stored, sample.windows, settings)
    if encoding == stored and chosen.shares_batch_with(found):
        return replace(fit, candidates=[each for each in candidates if each.shares_batch_with(found)])
    logger.debug("The values are read as %s, with %s noise.", encoding.name, chosen.model)
    return fit_noise(Sample.from_channel(replace(sample.channel, encoding=encoding)), [chosen])


def with_noise_map(fit: NoiseFit, noise_map: NoiseMap) -> NoiseFit:
    """Fit the noise again, with σ in proportion to a map."""
    return fit_noise(fit.sample, fit.candidates, fit.details, is_noise_alone=fit.is_noise_alone, noise_map=noise_map)


def find_noise_map(fit: NoiseFit, differences: Differences) -> NoiseFit:
    """Return the fit with a map of σ, if the sample shows that σ varies with position."""
    model = fit.models[0]
    if fit.cells is None or model.sigma == 0 or model.is_exact or not varies_with_position(fit.cells, model):
        return fit
    channel = fit.sample.channel
    readings = list(_read_whole_planes(channel, differences))
    if not readings:
        return fit
    for _ in range(MAP_ROUNDS):
        fit = with_noise_map(fit, fit_noise_map(readings, fit.models[0], channel.plane_shape))
    return fit


def _read_whole_planes(channel: Channel, differences: Differences) -> Iterator[tuple[CellEstimates, list[Box]]]:
    """Run the estimator over a few planes that are spread evenly through the channel."""
    total = math.prod(channel.grid)
    count = int(np.clip(MAP_PIXELS // math.prod(channel.plane_shape), 1, total))
    numbers = (2 * np.arange(count) + 1) * total // (2 * count)
    planes = [tuple(map(int, np.unravel_index(number, channel.grid))) for number in numbers]
    for index, box in itertools.product(planes, cut_boxes(channel.plane_shape, WHOLE_SIDE)):
        part = Sample(channel, [(index, box)], [mask_invalid(channel.read(index, box))])
        windows = channel.encoding.by_noise_model(part.windows)[0]
        details = channel.encoding.by_noise_model(differences(part) or part.windows)[0]
        if reading := estimate_cells(windows, details, max_pixels=math.inf):
            yield reading, [box] * len(windows)


def _divide_detail(view: Array, scale: Array) -> Array:
    """Divide a view's detail by a map of σ. The mean is taken off first, or the map would print itself on it."""
    is_known = np.isfinite(view)
    size = (1, MEAN_SIDE, MEAN_SIDE)
    sums = ndimage.uniform_filter(np.where(is_known, view, 0), size)
    counts = ndimage.uniform_filter(is_known.astype(float), size)
    return np.asarray((view - sums / np.maximum(counts, 1e-6)) / scale)
