"""The coils' sensitivities, from the fully sampled middle of k-space, by ESPIRiT (Uecker and others, MRM 2014).

Sensitivities are smooth, so small windows of all coils' k-space span only a subspace. In the image, the projection onto
it is a matrix for each pixel, whose leading eigenvector is the sensitivities there.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.reconstruction.kspace.fourier import coil_images

# Empirical choices: the samples on each side of the centre; the side of a window, by the number of axes; the singular
# values that count, as a share of the largest; and the steps of the power method.
MIN_SAMPLES, MAX_SAMPLES, WINDOW_SIDES, MIN_SINGULAR, POWER_STEPS = 2, 16, {2: 6, 3: 4}, 0.01, 20
SECOND_EIGENVALUES = 0.3, 0.9  # between these the second set fades in


def coil_maps(kspace: Array, mask: Array, sigma: float) -> Array:
    """(coil, set, ...). The first set's root sum of squares is 1, so its image is on the scale of that of the coils.

    Where the object reaches past the field of view, two of its parts fall on one pixel. There a second set is not 0.
    """
    if len(kspace) == 1:
        return np.ones(kspace.shape)[:, None]
    centre, halves = np.array(mask.shape) // 2, _calibrated(mask)
    middle = kspace[:, *map(slice, centre - halves, centre + halves + 1)]
    lags, maps = _projection(middle, sigma), np.stack([_blurred_images(kspace, halves), np.ones(kspace.shape)], 1)
    waves = [
        np.exp(2j * np.pi * np.outer(np.arange(side) / side - side // 2 / side, np.arange(count) - count // 2))
        for side, count in zip(mask.shape, lags.shape, strict=False)
    ]
    for line in np.ndindex(mask.shape[:-1]):
        matrices = lags
        for wave in [*(along[place] for along, place in zip(waves, line, strict=False)), waves[-1]]:
            matrices = np.tensordot(wave, matrices, 1)
        starts = np.moveaxis(maps, (0, 1), (-2, -1))[line]  # pixel, coil, set
        first, _ = _leading(matrices, starts[..., :1])
        rest = np.eye(len(kspace)) - first @ first.conj().swapaxes(1, 2)
        second, value = _leading(rest @ matrices @ rest, starts[..., 1:])
        starts[:] = np.concatenate([first, second * np.interp(value, SECOND_EIGENVALUES, (0, 1))], 2)
    return maps if maps[:, 1].any() else maps[:, :1]


def _leading(matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """Eigenvectors and their values, by the power method."""
    for _ in range(POWER_STEPS):
        vectors = matrices @ vectors
        vectors /= (values := np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-150))
    return vectors, values


def _blurred_images(kspace: Array, halves: Array) -> Array:
    """The power method starts from these, and so keeps their phase, which leaves an almost real image to solve."""
    window = np.ones(())
    for side, half in zip(kspace.shape[1:], halves, strict=True):
        places = (np.arange(side) - side // 2) / (half + 1)
        window = np.multiply.outer(window, np.cos(np.pi / 2 * places) ** 2 * (np.abs(places) < 1))
    return coil_images(kspace * window)


def _projection(middle: Array, sigma: float) -> Array:
    """Summed by the lag between two samples: (lag along each axis, coil, coil)."""
    coils, axes = len(middle), tuple(range(1, middle.ndim))
    window = tuple(min(WINDOW_SIDES[len(axes)], (side + 1) // 2) for side in middle.shape[1:])
    rows = np.moveaxis(sliding_window_view(middle, window, axes), 0, -1).reshape(-1, np.prod(window) * coils)
    _, singular, basis = np.linalg.svd(rows, full_matrices=False)
    noise = sigma * np.sqrt(2) * np.sqrt(rows.shape).sum()  # the largest singular value of noise alone
    basis = basis[singular >= min(max(MIN_SINGULAR * singular[0], noise), singular[0])]
    projection = (basis.T @ basis.conj()).reshape(*window, coils, *window, coils)
    lags = np.zeros((*(2 * side - 1 for side in window), coils, coils), complex)
    for place in np.ndindex(window):
        starts = np.subtract(window, 1) - place
        lags[*map(slice, starts, starts + window)] += projection[..., *place, :]
    return lags / np.prod(window)


def _calibrated(mask: Array) -> Array:
    """How far the middle is fully sampled along each axis. It grows along all in turn."""
    centre, halves = np.array(mask.shape) // 2, np.zeros(mask.ndim, int)
    most = np.minimum((np.array(mask.shape) - 1) // 2, MAX_SAMPLES)
    for axis in [*range(mask.ndim)] * MAX_SAMPLES:
        wider = np.minimum(halves + (np.arange(mask.ndim) == axis), most)
        halves = wider if mask[*map(slice, centre - wider, centre + wider + 1)].all() else halves
    if (halves < np.minimum(MIN_SAMPLES, most)).any():
        raise InputError(
            f"Coil maps need a fully sampled middle of k-space, at least {2 * MIN_SAMPLES + 1} samples wide; "
            f"this one is {' × '.join(map(str, 2 * halves + 1))}."
        )
    return halves
