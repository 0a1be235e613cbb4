"""Fit the basis of joined channels, together with the noise of each.

This is factor analysis. The channels are whitened, the principal components above the noise are found, and the
remainder gives a better estimate of the noise, for a few rounds. The eigenvalues of pure noise end at the
Marchenko-Pastur edge, ``(1 + √(channels / samples))²`` (Veraart and others, 2016, NeuroImage 142, 394).
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from napari_esure.analysis.joint.basis import Basis, invert_scales
from napari_esure.analysis.joint.sample import CELL_SIDE, CELLS_PER_BLOCK, JointSample
from napari_esure.data.array_types import Array
from napari_esure.noise.autocorrelation import Lags, correlation_at, variance_of_box_mean
from napari_esure.noise.map import NoiseMap
from napari_esure.noise.model import NoiseModel

ROUNDS = 3  # a further one changes the noise by about 1%

# The principal components.
MAX_RANK = 48  # which bounds the time and the memory; what more would hold is left to the test of the remainder
EDGE_MARGIN = 1.15  # by which an eigenvalue must exceed the edge, since the noise is itself estimated
SPARE_DIRECTIONS = 8  # that subspace iteration follows beyond `MAX_RANK`, so that the last ones converge too
SUBSPACE_ITERATIONS = 2  # in each round, which goes on from the one before

# The noise.
MAX_LEVERAGE = 0.6  # a channel with more has too little in the remainder for its noise to be measured there
# The sums may show this many times the variance that the differences do, since the noise's correlation is uncertain.
# More than that is specimen.
MAX_VARIANCE_RATIO = 1.5
FAMILY_ITERATIONS = 10  # of a fixed point, each of which about halves its error
MIN_PHOTONS = 30  # a channel is whitened as if the sample had this many more, so that a few photons cannot dominate
PRIOR_PIXELS = 100  # the weight, in pixels of unit variance, of the guess that a channel's smallest step is a photon


class BasisFitter:
    """The fit of a basis to a sample.

    Parameters
    ----------
    sample : JointSample
        The channels.
    autocorrelation : Lags
        That of their noise, within a plane.
    noise_map : NoiseMap or None
        How their noise varies across the plane, if it does.
    """

    def __init__(self, sample: JointSample, autocorrelation: Lags, noise_map: NoiseMap | None) -> None:
        self._sample = sample
        # The variance of a sum and of a difference, over that of a pixel's real or imaginary part.
        parts = 2 if np.iscomplexobj(sample.sums) else 1
        self._sum_gain = parts * CELL_SIDE**2 * variance_of_box_mean(autocorrelation, CELL_SIDE)
        block_side = CELL_SIDE * CELLS_PER_BLOCK
        self._block_gain = parts * block_side**2 * variance_of_box_mean(autocorrelation, block_side)
        self._difference_gain = parts * (1 - correlation_at(autocorrelation, 1, 1))
        self._map_variances = 1.0 if noise_map is None else sample.look_up(noise_map) ** 2

        self._variances = _mean_square(sample.differences) / self._difference_gain  # in the data's units
        self._independent_fraction = 1.0  # of the cells, that the sample counts as
        shape = (len(sample.sums), min(MAX_RANK + SPARE_DIRECTIONS, *sample.sums.shape))
        self._directions: Array = np.random.default_rng(0).normal(size=shape)

    def fit(self, models: Mapping[int, NoiseModel], rounds: int = ROUNDS) -> Basis:
        """Improve the fit for some rounds, and return it. `models` has the known noise of channels, by number."""
        for number, model in models.items():
            self._variances[number] = model.sigma**2
        for _ in range(rounds):
            basis = self._fit_once(models)
            self._variances = basis.sigmas**2
        return basis

    def fit_family_sigmas(self, basis: Basis, model: NoiseModel) -> Array:
        """Return the `sigma` with which a model's family gives each channel the variance that it has.

        That differs from the standard deviation only for biased noise, such as Rician, whose variance is lower in the
        dark.
        """
        sigmas = basis.sigmas
        if model.traits.keeps_brightness:
            return sigmas
        whitened = self._sample.sums * invert_scales(basis.scales)[:, None]
        explained = basis.spectra @ (basis.spectra.T @ whitened) / CELL_SIDE
        brightness = basis.means[:, None] + basis.scales[:, None] * explained
        unit_model = replace(model, sigma=1.0)
        for _ in range(FAMILY_ITERATIONS):
            relative_variances = unit_model.variance(brightness * invert_scales(sigmas)[:, None]).mean(axis=1)
            sigmas = basis.sigmas / np.sqrt(relative_variances)
        return sigmas

    def _fit_once(self, models: Mapping[int, NoiseModel]) -> Basis:
        sample = self._sample
        floors = MIN_PHOTONS * sample.steps**2 / sample.pixels
        scales = np.where(self._variances > 0, np.sqrt(self._variances + floors), 0)
        weights = invert_scales(scales)
        sums = _narrow(sample.sums * weights[:, None])
        differences = _narrow(sample.differences * weights[:, None])
        spectra = self._find_spectra(sums, _narrow(sample.block_sums * weights[:, None]))
        explained = spectra @ (spectra.conj().T @ sums)
        brightness = explained.real / CELL_SIDE
        sum_squares = np.abs(sums - explained) ** 2
        difference_squares = np.abs(differences - spectra @ (spectra.conj().T @ differences)) ** 2

        # Where the noise differs between cells, the loud ones dominate, and the sample counts as a smaller one.
        energies = sum_squares.sum(axis=0, dtype=float)
        if energies.any():
            self._independent_fraction = energies.mean() ** 2 / (energies**2).mean()

        leverages = (np.abs(spectra) ** 2).sum(axis=1)
        remainder_fractions = 1 - leverages.clip(max=MAX_LEVERAGE)
        local_variances = (sum_squares + difference_squares) / self._map_variances
        local_variances /= (self._sum_gain + self._difference_gain) * remainder_fractions[:, None]
        fine_variances = difference_squares.mean(axis=1) / self._difference_gain / remainder_fractions
        variances = np.minimum(local_variances.mean(axis=1), MAX_VARIANCE_RATIO * fine_variances)
        variances = np.where(leverages > MAX_LEVERAGE, self._variances * weights**2, variances)
        for number, model in models.items():
            in_data_units = sample.means[number].real + scales[number] * brightness[number].astype(float)
            local_variances[number] = model.variance(in_data_units) * weights[number] ** 2
            variances[number] = local_variances[number].mean()

        slopes = _regress(local_variances, brightness, prior=sample.steps * weights)
        return Basis(sample.means, scales, _orthonormalise(spectra), variances, slopes, sample.pixels)

    def _find_spectra(self, sums: Array, block_sums: Array) -> Array:
        """Return at least one spectrum: those that the cells show, and then those that only the blocks do."""
        self._directions, variances = _decompose(sums, self._directions)
        rank = max(self._count_above_noise(variances / self._sum_gain, sums.shape[1]), 1)
        spectra = self._directions[:, : min(rank, MAX_RANK)]
        if not block_sums.size:
            return spectra
        remainder = block_sums - spectra @ (spectra.conj().T @ block_sums)
        faint_spectra, variances = _decompose(remainder, self._directions)
        faint_rank = self._count_above_noise(variances / self._block_gain, remainder.shape[1])
        return np.concatenate([spectra, faint_spectra[:, :faint_rank]], axis=1)[:, :MAX_RANK]

    def _count_above_noise(self, eigenvalues: Array, sample_count: int) -> int:
        channel_count = np.count_nonzero(self._variances)
        edge = (1 + math.sqrt(channel_count / (self._independent_fraction * sample_count))) ** 2
        return int(np.count_nonzero(eigenvalues > EDGE_MARGIN * edge))


def _decompose(samples: Array, start: Array) -> tuple[Array, Array]:
    """Return the leading principal components of (channel, sample) and their variances, given some to `start` from.

    Subspace iteration takes a time in proportion to the channels, where a full decomposition would take its cube.
    """
    directions = start.astype(samples.dtype)
    for _ in range(SUBSPACE_ITERATIONS):
        scores, _ = np.linalg.qr((directions.conj().T @ samples).conj().T)
        directions, singular_values, _ = np.linalg.svd(samples @ scores, full_matrices=False)
    return directions, singular_values**2 / samples.shape[1]


def _regress(variances: Array, brightness: Array, prior: Array) -> Array:
    """Return each channel's slope of the variance against the centred brightness, drawn a little towards a prior."""
    prior_weight = PRIOR_PIXELS / CELL_SIDE**2 / brightness.shape[1]
    covariances = (variances * brightness).mean(axis=1)
    slopes = (covariances + prior_weight * prior) / (_mean_square(brightness) + prior_weight)
    return np.asarray(slopes.clip(0))


def _mean_square(values: Array) -> Array:
    return np.asarray((np.abs(values) ** 2).mean(axis=1))


def _narrow(values: Array) -> Array:
    """Return whitened values in single precision, which halves the time and the memory."""
    return values.astype(np.complex64 if np.iscomplexobj(values) else np.float32)


def _orthonormalise(spectra: Array) -> Array:
    """Return the spectra in double precision, each with the sign or the phase that makes its sum positive."""
    spectra, _ = np.linalg.qr(spectra.astype(np.result_type(spectra, float)))
    totals = spectra.sum(axis=0)
    totals[totals == 0] = 1
    return np.asarray(spectra * np.abs(totals) / totals)
