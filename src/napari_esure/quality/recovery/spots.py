"""Try Gaussian spots of many amplitudes on a channel, and measure each as a user would, by aperture photometry.

A spot's intensity is the sum within a disc, less the background that a ring around it shows. In a movie the spots are
steady, and in a volume they reach over a few planes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.data.channel import Index, replace_coordinate
from napari_esure.noise.autocorrelation import correlation_area
from napari_esure.quality.recovery.curve import Trials
from napari_esure.quality.recovery.size import measure_axial_sigma
from napari_esure.quality.recovery.targets import Experiment, Purpose, Site, Targets, run_experiments

# Distances from a spot's centre, in its standard deviations.
DISC_RADIUS = 2.7  # which holds 97% of its light
RING_INNER_RADIUS = 3.8
RING_OUTER_RADIUS = 5.5

# The pixels between spots. Nearer ones fare otherwise than a lone spot does. In correlated noise that reaches further,
# so there the pitch is multiplied by the noise's correlation length, as far as a site has room for a few spots a side.
MIN_PITCH = 14
MIN_SPOTS_PER_SIDE = 3

# The range of amplitudes that is tried; see `Site.draw_snr`. Dimming usually begins at a z-score of 5 to 8.
Z_RANGE = (1.5, 25.0)
Z_RANGE_WITH_CONTEXT = (0.3, 15.0)  # neighbouring planes let much fainter spots come through

STEADY_PLANES = 3  # in which a steady spot is measured, since the result differs little between them
AXIAL_RADIUS = 2  # standard deviations along Z, within which a spot is summed


class FlatSpots(NamedTuple):
    """Spots that have been added to planes that are each restored alone, and their SNR as (plane, spot)."""

    experiment: Experiment
    snr: Array


def add_flat_spots(site: Site, sigma: float, indices: Sequence[Index], count: int) -> FlatSpots | None:
    """Add spots to as many of the planes as `count` spots take, or return None if the site has no room for any."""
    spots = _lay_out_spots(site, sigma)
    if spots is None:
        return None
    indices = indices[: math.ceil(count / len(spots))]
    scenes = dict(zip(indices, site.read_restored(indices), strict=True))
    noise = {index: site.measure_noise(spots, scenes[index]) for index in indices}
    snr = {index: site.draw_snr(spots, index, Z_RANGE) for index in indices}
    experiment = site.add_targets(spots, lambda index: snr[index] * noise[index], indices)
    return FlatSpots(experiment, np.stack(list(snr.values())))


def try_flat_spots(groups: Sequence[FlatSpots]) -> list[Trials]:
    """Restore the planes of some groups of spots together, and return what became of each group."""
    intensities = run_experiments([group.experiment for group in groups])
    return [
        Trials(group.snr.ravel(), (recovered / added).ravel())
        for group, (added, recovered) in zip(groups, intensities, strict=True)
    ]


def try_steady_spots(site: Site, sigma: float, axis: int) -> list[Trials]:
    """Try spots that are in every frame of a movie, whose frames lie along an `axis` of the channel's grid."""
    frame_count = site.analysis.channel.grid[axis]
    first = max(min(site.anchor[axis], frame_count - STEADY_PLANES), 0)
    measured = range(first, min(first + STEADY_PLANES, frame_count))
    return _try_extended_spots(site, sigma, axis, np.ones(frame_count), measured)


def try_spots_in_volume(site: Site, sigma: float, axis: int) -> list[Trials]:
    """Try spots that are as long as the finest detail is along an `axis` of the channel's grid."""
    depth = site.analysis.channel.grid[axis]
    centre = site.anchor[axis]
    adjacent = replace_coordinate(site.anchor, axis, centre - 1 if centre else 1)
    axial_sigma = measure_axial_sigma(site.scene, site.read_restored([adjacent])[0])
    axial_profile = np.exp(-(((np.arange(depth) - centre) / axial_sigma) ** 2) / 2)
    radius = round(AXIAL_RADIUS * axial_sigma)
    measured = range(max(centre - radius, 0), min(centre + radius + 1, depth))
    return _try_extended_spots(site, sigma, axis, axial_profile, measured)


def _try_extended_spots(site: Site, sigma: float, axis: int, profile: Array, measured: range) -> list[Trials]:
    """Try spots that have a `profile` along an axis of the grid, and sum each over the `measured` planes."""
    spots = _lay_out_spots(site, sigma)
    if spots is None:
        return []
    noise = site.measure_noise(spots, site.scene)
    snr = site.draw_snr(spots, site.anchor, Z_RANGE_WITH_CONTEXT)
    indices = [replace_coordinate(site.anchor, axis, position) for position in measured]
    added, recovered = site.try_targets(spots, lambda index: profile[index[axis]] * snr * noise, indices)
    return [Trials(snr, recovered.sum(axis=0) / added.sum(axis=0))]


def _lay_out_spots(site: Site, sigma: float) -> Targets | None:
    """Put a spot near the middle of each square of a lattice, or return None if not even one square fits."""
    correlation_length = math.sqrt(correlation_area(site.analysis.noise[0].autocorrelation))
    lone_pitch = min(round(MIN_PITCH * correlation_length), min(site.shape) // MIN_SPOTS_PER_SIDE)
    pitch = max(math.ceil(2 * RING_OUTER_RADIUS * sigma), lone_pitch, MIN_PITCH)
    height, width = site.shape
    rows = height // pitch
    columns = width // pitch
    if not rows or not columns:
        return None
    y, x = np.indices(site.shape)
    # The pixels beyond the last whole square belong to the spot in that square.
    owners = np.minimum(y // pitch, rows - 1) * columns + np.minimum(x // pitch, columns - 1)
    middles = np.indices((rows, columns)).reshape(2, -1) * pitch + (pitch - 1) / 2
    centre_y, centre_x = middles + site.make_generator(site.anchor, Purpose.PLACES).uniform(-0.5, 0.5, middles.shape)
    distances = np.hypot(y - centre_y[owners], x - centre_x[owners]) / sigma

    disc = distances <= DISC_RADIUS
    ring = (distances >= RING_INNER_RADIUS) & (distances <= RING_OUTER_RADIUS)
    ring_weights = np.bincount(owners[disc]) / np.bincount(owners[ring])
    return Targets(
        owners,
        profiles=np.exp(-(distances**2) / 2),
        apertures=disc - ring * ring_weights[owners],
        peaks=(centre_y.round().astype(int), centre_x.round().astype(int)),
    )
