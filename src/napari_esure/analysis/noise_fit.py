"""Fit noise models to the sample of a channel: the family, the variance, and any map of the standard deviation σ.

A family is a kind of noise, such as Gaussian, Poisson-Gaussian or speckle. The estimators themselves are in
`noise.estimation`. This module chooses the images that the estimators are given, and keeps those with the result so
that `pipeline` can fit again as it learns more.

A sample is a set of windows from all over the channel. An encoding says how stored values become components, the real
values that are restored at each pixel: grey, three colours, the parts of a complex value, or a radar intensity.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from scipy import ndimage

from napari_esure.analysis.sample import FULL_READ_SIDE, Sample
from napari_esure.data.array_types import Array
from napari_esure.data.boxes import cut_boxes
from napari_esure.data.channel import Channel
from napari_esure.data.stack import Box
from napari_esure.data.validity import mask_invalid
from napari_esure.noise import get_family, list_families
from napari_esure.noise.estimation.cells import CellEstimates, estimate_cells
from napari_esure.noise.estimation.fitting import estimate_model_and_cells
from napari_esure.noise.estimation.lags import measure_autocorrelation
from napari_esure.noise.estimation.noise_map import fit_noise_map, varies_with_position
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel
from napari_esure.settings import NoiseSettings

logger = logging.getLogger(__name__)

# A function that subtracts from a sample's windows another image of the same scene, whose noise is independent. The
# differences are scaled to have the noise of one window. It returns None if there is no such image.
Differences: TypeAlias = Callable[[Sample], list[Array] | None]

# Fitting a map of σ.
#
# For speed, about this many pixels are read, but always at least one whole plane.
MAP_PIXELS = 1_000_000
MAP_ROUNDS = 2  # the first model confuses the effects of position and brightness, so the map is fitted once more
# The side, in pixels, of the local mean that is subtracted before dividing by a map. It is wider than the blocks in
# which the noise is measured.
LOCAL_MEAN_SIDE = 33


@dataclass(frozen=True)
class NoiseFit:
    """The noise models of a sample, with what they were fitted to.

    Attributes
    ----------
    sample
        The windows in which the noise was measured.
    candidates
        The families that were tried.
    details
        For each window, an image that shows its noise with less of the scene, such as its difference from the next
        plane. None if there are no such images.
    is_noise_alone
        Whether the details hold none of the scene, so that they show the noise's autocorrelation directly.
    noise_map
        How σ varies across the plane, if it does.
    models
        One for each colour. The two parts of a complex value share one.
    cells
        What the network that estimates noise found in each small square (cell) of the windows, for the first model.
    """

    sample: Sample
    candidates: Sequence[type[NoiseModel]]
    details: list[Array] | None
    is_noise_alone: bool
    noise_map: NoiseMap | None
    models: tuple[NoiseModel, ...] = ()
    cells: CellEstimates | None = None

    def split_by_model(self) -> list[tuple[list[Array], list[Array] | None]]:
        """Return for each model its windows, and any details, which are divided by the map of σ if there is one."""
        split = self.sample.channel.encoding.group_by_noise_model
        details = self.details
        if self.noise_map is not None:
            with_boxes = zip(details or self.sample.windows, self.sample.boxes, strict=True)
            details = [_divide_detail(window, self.noise_map.crop(box)) for window, box in with_boxes]
        windows = split(self.sample.windows)
        return [(images, split(details)[number] if details else None) for number, images in enumerate(windows)]


def fit_noise(
    sample: Sample,
    candidates: Sequence[type[NoiseModel]],
    details: list[Array] | None = None,
    *,
    is_noise_alone: bool = False,
    noise_map: NoiseMap | None = None,
) -> NoiseFit:
    """Fit a model of one of the candidate families to each colour. `NoiseFit` describes the parameters."""
    fit = NoiseFit(sample, candidates, details, is_noise_alone, noise_map)
    estimates = []
    for windows, differences in fit.split_by_model():
        autocorrelation = measure_autocorrelation(differences) if differences and is_noise_alone else None
        estimates.append(estimate_model_and_cells(windows, candidates, differences, autocorrelation))
    return replace(fit, models=tuple(model for model, _ in estimates), cells=estimates[0][1])


def choose_family(sample: Sample, settings: NoiseSettings, is_jpeg: bool) -> NoiseFit:
    """Fit the noise for the first time. The family decides how the values are read, so the sample may be a new one."""
    stored = sample.channel.encoding
    if not stored.is_real:  # complex values have no brightness for the variance to follow
        candidates: list[type[NoiseModel]] = [Gaussian]
    elif settings.kind == "auto" and stored.components == 1 and not is_jpeg:
        candidates = list_families()
    else:
        # Only the additive families that suit colour are tried. They serve JPEG images too, since JPEG erases weak
        # noise, and so makes the variance seem to grow with the square of the brightness, as that of speckle does.
        candidates = [each for each in list_families() if each.traits.suits_colour]
    fit = fit_noise(sample, candidates)

    found = type(fit.models[0])
    chosen = found if settings.kind == "auto" else get_family(settings.kind)
    encoding = chosen.recogniser.choose_encoding(stored, sample.windows, settings)
    # Families that share a batch class, as Gaussian and Poisson-Gaussian noise do, have one form on tensors. The fit
    # then stands, and later fits choose only among those families.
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
    # A model is exact if its variance is known from the kind of data, so that no estimate may overrule it.
    if fit.cells is None or model.sigma == 0 or model.is_exact or not varies_with_position(fit.cells, model):
        return fit
    channel = fit.sample.channel
    cells_by_box = list(_estimate_whole_planes(channel, differences))
    if not cells_by_box:
        return fit
    for _ in range(MAP_ROUNDS):
        fit = with_noise_map(fit, fit_noise_map(cells_by_box, fit.models[0], channel.plane_shape))
    return fit


def _estimate_whole_planes(channel: Channel, differences: Differences) -> Iterator[tuple[CellEstimates, list[Box]]]:
    """Run the network that estimates noise over a few planes that are spread evenly through the channel."""
    total = math.prod(channel.grid)
    count = int(np.clip(MAP_PIXELS // math.prod(channel.plane_shape), 1, total))
    numbers = (2 * np.arange(count) + 1) * total // (2 * count)  # the middles of equal runs of planes
    planes = [tuple(map(int, np.unravel_index(number, channel.grid))) for number in numbers]
    for index, box in itertools.product(planes, cut_boxes(channel.plane_shape, FULL_READ_SIDE)):
        sample = Sample(channel, [(index, box)], [mask_invalid(channel.read(index, box))])
        windows = channel.encoding.group_by_noise_model(sample.windows)[0]
        details = channel.encoding.group_by_noise_model(differences(sample) or sample.windows)[0]
        cells = estimate_cells(windows, details, max_pixels=math.inf)
        if cells:
            yield cells, [box] * len(windows)


def _divide_detail(window: Array, scale: Array) -> Array:
    """Divide a window by a map of σ. The local mean is subtracted first, or the map would show in the result."""
    is_valid = np.isfinite(window)
    size = (1, LOCAL_MEAN_SIDE, LOCAL_MEAN_SIDE)
    sums = ndimage.uniform_filter(np.where(is_valid, window, 0), size)
    counts = ndimage.uniform_filter(is_valid.astype(float), size)
    # The floor only prevents a division by zero where no pixel is valid.
    return np.asarray((window - sums / np.maximum(counts, 1e-6)) / scale)
