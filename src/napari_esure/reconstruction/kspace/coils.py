"""Estimate the sensitivity maps of MRI receive coils from the fully sampled centre of k-space, by ESPIRiT.

Sensitivities are smooth, so small windows of all coils' k-space span only a subspace. In the image, the projection onto
that subspace is a matrix for each pixel, whose leading eigenvector holds the sensitivities there.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.reconstruction.kspace.fourier import to_coil_images

# The values are empirical. The calibration region is the fully sampled box around the centre of k-space.
MIN_CALIBRATION_RADIUS = 2  # samples on each side of the centre; with fewer, the data are refused
MAX_CALIBRATION_RADIUS = 16  # samples on each side of the centre; more would cost time
KERNEL_SIDE_2D = 6  # samples, of the window that slides over the region; a larger one allows finer maps
KERNEL_SIDE_3D = 4  # samples; smaller than in 2D, since the work grows with the window's volume
MIN_SINGULAR_FRACTION = 0.01  # of the largest singular value; weaker directions are left out of the subspace
EIGENVECTOR_POWER_STEPS = 20  # iterations of the power method; more are slower but closer
# At each pixel, the second set of maps has a weight of 0 if its eigenvalue is under the first of these values, and of 1
# if it is over the second.
SECOND_SET_FADE = (0.3, 0.9)

MIN_VECTOR_NORM = 1e-150  # only prevents a division by zero


def estimate_coil_maps(kspace: Array, mask: Array, sigma: float) -> Array:
    """Estimate one or two sets of coil sensitivities by ESPIRiT [1]_.

    Parameters
    ----------
    kspace : ndarray
        Centred k-space, as (coil, y, x) or (coil, z, y, x).
    mask : ndarray of bool
        Where it was sampled. It has no axis of coils.
    sigma : float
        The standard deviation of the noise in the real or the imaginary part.

    Returns
    -------
    ndarray
        The maps, as (coil, set, ...). The first set has a root sum of squares of 1, so its image is on the scale of
        the coils' root sum of squares. There is a second set only if the object reaches past the field of view, so
        that two of its parts fall on one pixel.

    References
    ----------
    .. [1] Uecker and others, Magnetic Resonance in Medicine, 2014.
    """
    if len(kspace) == 1:
        return np.ones(kspace.shape)[:, None]
    radii = _find_calibration_radii(mask)
    projection = _find_projection(kspace[:, *_central_box(mask.shape, radii)], sigma)
    # The power method keeps the phase of its first guess. Starting from the coils' blurred images puts the object's
    # smooth phase into the maps, so that the reconstructed image is almost real.
    maps = np.stack([_to_blurred_images(kspace, radii), np.ones(kspace.shape)], axis=1)
    lag_counts = projection.shape[: mask.ndim]
    transforms = [_inverse_dft_matrix(side, count) for side, count in zip(mask.shape, lag_counts, strict=True)]

    # One line of pixels at a time, since a matrix for each pixel of the image would take much memory.
    maps_by_pixel = np.moveaxis(maps, (0, 1), (-2, -1))
    for line in np.ndindex(mask.shape[:-1]):
        matrices = projection
        for transform, position in zip(transforms[:-1], line, strict=True):
            matrices = np.tensordot(transform[position], matrices, axes=1)
        matrices = np.tensordot(transforms[-1], matrices, axes=1)
        maps_by_pixel[line] = _find_two_sets(matrices, maps_by_pixel[line])
    has_second_set = maps[:, 1].any()
    return maps if has_second_set else maps[:, :1]


def _inverse_dft_matrix(side: int, lag_count: int) -> Array:
    """Return the matrix (pixel, lag) that takes lags in k-space to pixels along one axis. Both are centred."""
    positions = np.arange(side) / side - side // 2 / side
    lags = np.arange(lag_count) - lag_count // 2
    return np.exp(2j * np.pi * np.outer(positions, lags))


def _find_two_sets(matrices: Array, guesses: Array) -> Array:
    """Return the two leading eigenvectors of (pixel, coil, coil), as (pixel, coil, set) like the `guesses`."""
    first, _ = _find_leading_eigenvectors(matrices, guesses[..., :1])
    without_first = np.eye(matrices.shape[-1]) - first @ first.conj().swapaxes(1, 2)
    second, eigenvalues = _find_leading_eigenvectors(without_first @ matrices @ without_first, guesses[..., 1:])
    weights = np.interp(eigenvalues, SECOND_SET_FADE, (0, 1))
    return np.concatenate([first, second * weights], axis=2)


def _find_leading_eigenvectors(matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """Return each matrix's leading eigenvector and its eigenvalue, by the power method from these `vectors`."""
    for _ in range(EIGENVECTOR_POWER_STEPS):
        vectors = matrices @ vectors
        eigenvalues = np.linalg.norm(vectors, axis=1, keepdims=True).clip(MIN_VECTOR_NORM)
        vectors /= eigenvalues
    return vectors, eigenvalues


def _to_blurred_images(kspace: Array, radii: Array) -> Array:
    """Return each coil's image from the calibration region alone, under a Hann window."""
    window = np.ones(())
    for side, radius in zip(kspace.shape[1:], radii, strict=True):
        positions = (np.arange(side) - side // 2) / (radius + 1)
        hann = np.cos(np.pi / 2 * positions) ** 2 * (np.abs(positions) < 1)
        window = np.multiply.outer(window, hann)
    return to_coil_images(kspace * window)


def _find_projection(calibration: Array, sigma: float) -> Array:
    """Return the projection onto the subspace that the windows of (coil, ...) span, as a convolution kernel.

    Its entries are summed by the lag between two samples, so its shape is (lag along each axis, coil, coil).
    """
    coil_count = len(calibration)
    axes = tuple(range(1, calibration.ndim))
    max_side = KERNEL_SIDE_2D if len(axes) == 2 else KERNEL_SIDE_3D
    # A window takes at most about half of the region along each axis, so that it has room to slide.
    window_shape = tuple(min(max_side, (side + 1) // 2) for side in calibration.shape[1:])
    windows = np.moveaxis(sliding_window_view(calibration, window_shape, axes), 0, -1)
    calibration_matrix = windows.reshape(-1, np.prod(window_shape) * coil_count)

    _, singular_values, basis = np.linalg.svd(calibration_matrix, full_matrices=False)
    largest = singular_values[0]
    # An m × n matrix of noise has a largest singular value of about √m + √n times the standard deviation of an entry,
    # which is √2 σ for complex entries.
    largest_of_noise = sigma * np.sqrt(2) * np.sqrt(calibration_matrix.shape).sum()
    threshold = min(max(MIN_SINGULAR_FRACTION * largest, largest_of_noise), largest)
    basis = basis[singular_values >= threshold]
    projection = (basis.T @ basis.conj()).reshape(*window_shape, coil_count, *window_shape, coil_count)

    lag_counts = [2 * side - 1 for side in window_shape]
    by_lag = np.zeros((*lag_counts, coil_count, coil_count), complex)
    for position in np.ndindex(window_shape):
        lags = [slice(side - 1 - at, 2 * side - 1 - at) for side, at in zip(window_shape, position, strict=True)]
        by_lag[tuple(lags)] += projection[..., *position, :]
    return by_lag / np.prod(window_shape)


def _find_calibration_radii(mask: Array) -> Array:
    """Return how far k-space is fully sampled from its centre along each axis. The box grows along each in turn."""
    max_radii = np.minimum((np.array(mask.shape) - 1) // 2, MAX_CALIBRATION_RADIUS)
    radii = np.zeros(mask.ndim, int)
    for _ in range(MAX_CALIBRATION_RADIUS):
        for axis in range(mask.ndim):
            wider = radii.copy()
            wider[axis] = min(radii[axis] + 1, max_radii[axis])
            if mask[_central_box(mask.shape, wider)].all():
                radii = wider
    if (radii < np.minimum(MIN_CALIBRATION_RADIUS, max_radii)).any():
        raise InputError(
            "Coil maps need a fully sampled middle of k-space, "
            f"at least {2 * MIN_CALIBRATION_RADIUS + 1} samples wide; "
            f"this one is {' × '.join(map(str, 2 * radii + 1))}."
        )
    return radii


def _central_box(shape: tuple[int, ...], radii: Array) -> tuple[slice, ...]:
    """Return the slices that reach these radii on each side of the centre of k-space."""
    return tuple(slice(side // 2 - radius, side // 2 + radius + 1) for side, radius in zip(shape, radii, strict=True))
