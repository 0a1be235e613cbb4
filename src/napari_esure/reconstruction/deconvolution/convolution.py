"""The blur by a point spread function (PSF), as the linear operator that deconvolution inverts.

An image that is mirrored at its borders is a sum of cosine waves (its DCT), each of which a blur only scales and
shifts. So a blur is a transform to waves, a product with the transfer function, and a transform back. Each transform is
a product with a small matrix along each axis, so the cost is the same however wide the PSF is.

A stack that is shallower than its PSF, as a widefield one is, is called open. It is not mirrored along Z, which would
show each object's mirror image in every plane. Instead the solution has a few outer planes beyond each end. It
also has outer pixels beyond each side, since the haze of whatever lies there falls into the field.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from napari_esure.data.array_types import Array
from napari_esure.networks.fusion import split_for_cache
from napari_esure.reconstruction.deconvolution.folding import FoldedWaves
from napari_esure.reconstruction.operators import Linear

# These values are empirical.
#
# The solution of an open stack has this many planes beyond each end. They account for light from outside the stack,
# which would otherwise brighten its first and last planes.
OUTER_PLANES = 4
# And it has this many pixels beyond each side, at which it is mirrored. With half as many, bright
# neighbours leave twice the misfit.
OUTER_PIXELS = 24
# The solver may alternate between fitting and denoising, in rounds. Each fit then takes this many iterations. That is
# far too few to remove the haze of an open stack, so such a stack is never solved in rounds.
BLUR_ITERATIONS_PER_ROUND = 20
# An open stack has more unknowns than measurements, so its misfit goes on falling after the result has stopped
# improving. In simulations that is after about this many iterations.
MAX_OPEN_ITERATIONS = 128
# A pixel's coverage is how strongly the valid measurements see it, and is 1 if it is fully measured. Its inverse is the
# step size, which this floor bounds for a pixel that is hardly measured.
MIN_COVERAGE = 0.02
# A solution is scaled by at most this factor to restore the recorded flux. A larger factor would be called for only
# where there is hardly any light.
MAX_FLUX_RESCALING = 2.0

SYMMETRY_TOLERANCE = 1e-6  # of the peak; a PSF that is this close to its mirror image needs no sine waves
GAUSSIAN_RADIUS = 4  # in units of the smoothing Gaussian's σ, at which its kernel is cut off
MIN_PLANE_WEIGHT = 1e-6  # only prevents a division by zero
MIN_PREDICTED_FLUX = 1e-12  # only prevents a division by zero


class _Basis(NamedTuple):
    """The waves along one axis, a row for each. They are in groups that are even or odd about the middle.

    Attributes
    ----------
    sharp_waves : list of ndarray
        The cosines into which the sharp image is analysed, as (wave, position).
    blurred_waves : list of ndarray
        The waves of which the blurred image is made: those cosines, and for an asymmetric PSF also sines.
    response : ndarray
        What each position of the PSF adds to the gain of each wave, as (wave, position in the PSF).
    """

    sharp_waves: list[Array]
    blurred_waves: list[Array]
    response: Array


class _Transform:
    """The transform from a plane or a volume to the coefficients of some waves along each axis, and its transpose."""

    def __init__(self, waves: Sequence[list[Array]], device: torch.device) -> None:
        self._along_y = FoldedWaves(waves[-2], axis=-2, device=device)
        self._along_x = FoldedWaves(waves[-1], axis=-1, device=device)
        # An open stack has more waves than planes, so Z is transformed last, and first on the way back.
        self._along_z = None
        if len(waves) == 3:
            self._along_z = torch.tensor(np.concatenate(waves[0]), dtype=torch.float32, device=device)

    def analyse(self, x: Tensor) -> Tensor:
        x = _map_planes(lambda planes: self._along_y.analyse(self._along_x.analyse(planes)), x)
        return x if self._along_z is None else _multiply_along_z(self._along_z, x)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        x = coefficients if self._along_z is None else _multiply_along_z(self._along_z.T, coefficients)
        return _map_planes(lambda planes: self._along_x.synthesise(self._along_y.synthesise(planes)), x)


class Convolution(Linear):
    """The convolution of (component, z, y, x) or (component, y, x) with a PSF, with mirrored borders.

    For an open stack, the sharp image has `OUTER_PLANES` more planes at each end than the blurred one, and
    `OUTER_PIXELS` more pixels at each side. Each blurred plane is divided by the blur of ones, so that an even specimen
    gives an even stack.

    Parameters
    ----------
    psf : ndarray
        The PSF, as (z, y, x) or (y, x). It is scaled to sum to 1, and its centre is at index ``size // 2``.
    shape : sequence of int
        The shape of the blurred image, without its axis of components.
    device : torch.device
        Where the images will be.
    smoothing : float
        The σ, in pixels, of a Gaussian blur within each plane that comes before that by the PSF.
    binning : int
        By how much the pixels were binned along each side, which leaves that many times fewer outer ones.
    """

    has_gaps = False

    def __init__(
        self, psf: Array, shape: Sequence[int], device: torch.device, smoothing: float = 0.0, binning: int = 1
    ) -> None:
        make_smoothed = functools.partial(Convolution, psf, shape, device, binning=binning)
        self._get_smoothed = functools.lru_cache(maxsize=1)(make_smoothed)
        self._outer_planes = _count_outer_planes(psf, shape[0])
        self._outer_pixels = OUTER_PIXELS // binning if self._outer_planes else 0
        self.iterations_per_round = 0 if self._outer_planes else BLUR_ITERATIONS_PER_ROUND

        to_odd_sides = [(0, 1 - size % 2) for size in psf.shape]
        kernel = np.pad(psf / psf.sum(dtype=float), to_odd_sides).astype(np.float32)
        self._max_power_gain = float(np.abs(kernel).sum()) ** 2  # over 1 only if the PSF has negative values

        bases = []
        for axis, length in enumerate(shape):
            if axis < psf.ndim - 2:
                bases.append(_make_basis(kernel, axis, length, outer_planes=self._outer_planes))
            else:
                bases.append(_make_basis(kernel, axis, length, outer_pixels=self._outer_pixels, smoothing=smoothing))
        self._sharp_transform = _Transform([basis.sharp_waves for basis in bases], device)
        self._blurred_transform = _Transform([basis.blurred_waves for basis in bases], device)

        transfer = kernel
        for basis in bases:  # each turns the first axis from positions into waves, and moves it to the end
            transfer = np.tensordot(transfer, basis.response.astype(np.float32), axes=(0, 1))
        self._transfer_function = torch.tensor(transfer, dtype=torch.float32, device=device)

        if self._outer_planes:
            self.max_iterations = MAX_OPEN_ITERATIONS
            self._held_fractions = torch.tensor(_measure_held_fractions(kernel, shape[0]), device=device)

        self._smoothing_matrices = None
        if smoothing:
            self._smoothing_matrices = [
                torch.tensor(
                    _gaussian_matrix(length + 2 * self._outer_pixels, smoothing), dtype=torch.float32, device=device
                )
                for length in shape[-2:]
            ]

    @staticmethod
    def count_coefficients_per_pixel(psf: Array, depth: int) -> int:
        """Return how many coefficients a volume of `depth` planes has for each (y, x), which sets the memory needed."""
        padded_depth = depth + 2 * _find_margin(len(psf), _count_outer_planes(psf, depth))
        asymmetric_axes = sum(not _is_symmetric(psf, axis) for axis in range(psf.ndim))
        return padded_depth * 2**asymmetric_axes

    def forward(self, x: Tensor) -> Tensor:
        return self._blurred_transform.synthesise(self._sharp_transform.analyse(x).mul_(self._transfer_function))

    def adjoint(self, y: Tensor) -> Tensor:
        return self._sharp_transform.synthesise(self._blurred_transform.analyse(y).mul_(self._transfer_function))

    def initial_guess(self, y: Tensor) -> Tensor:
        """Return a flat image, so that whatever shows in the result was called for by the measurements."""
        shape = list(y.shape)
        if self._outer_planes:
            shape[1] += 2 * self._outer_planes
            shape[2] += 2 * self._outer_pixels
            shape[3] += 2 * self._outer_pixels
        return y.mean(list(range(1, y.ndim)), keepdim=True).expand(shape).contiguous()

    def coverage(self, valid: Tensor) -> Tensor:
        return self.adjoint(valid).clamp_(min=MIN_COVERAGE).mul_(self._max_power_gain)

    def with_smoothing(self, sigma: float) -> Linear:
        return self._get_smoothed(sigma) if sigma else self

    def smooth(self, x: Tensor) -> Tensor:
        if self._smoothing_matrices is None:
            return x
        along_y, along_x = self._smoothing_matrices
        return along_y @ functional.linear(x, along_x)

    def to_result(self, x: Tensor, y: Tensor, valid: Tensor, lower_bound: float) -> Tensor:
        """Scale a solution to the flux that was recorded above the lower bound, and drop any outer voxels."""
        if lower_bound == -math.inf:
            return self._drop_outer_voxels(x.clone())
        light = (x - lower_bound).clamp_(min=0)
        # Both fluxes are summed over the valid measurements, since some of the light may fall on others.
        recorded_flux = ((y - lower_bound) * valid).sum()
        predicted_flux = (self.forward(light) * valid).sum().clamp(min=MIN_PREDICTED_FLUX)
        light.mul_((recorded_flux / predicted_flux).clamp(0, MAX_FLUX_RESCALING))
        return self._drop_outer_voxels(light).clamp_(min=0).add_(lower_bound)

    def _drop_outer_voxels(self, light: Tensor) -> Tensor:
        """Return the recorded voxels of a solution, plus the blurred light that its outer planes cast on them.

        Each voxel is weighted by the fraction of its light that the stack holds. `light` is overwritten.
        """
        if not self._outer_planes:
            return light
        recorded = slice(self._outer_planes, -self._outer_planes)
        field = slice(self._outer_pixels, -self._outer_pixels)
        inner_light = light[:, recorded, field, field] * self._held_fractions[:, None, None]
        light[:, recorded] = 0
        return inner_light.add_(self.forward(light))


def _make_basis(
    psf: Array, axis: int, length: int, *, outer_planes: int = 0, outer_pixels: int = 0, smoothing: float = 0.0
) -> _Basis:
    """Return the waves along an axis on which the blurred image has this `length`. The PSF has odd sides."""
    radius = psf.shape[axis] // 2
    outer = outer_planes + outer_pixels
    margin = _find_margin(psf.shape[axis], outer_planes) + outer_pixels
    cosines, sines, frequencies = _make_waves(length + 2 * margin)
    phases = np.outer(frequencies, np.arange(-radius, radius + 1))
    attenuation = _gaussian_response(frequencies, smoothing)[:, None]
    if _is_symmetric(psf, axis):
        sharp_waves = cosines
        blurred_waves = cosines
        response = attenuation * np.cos(phases)
    else:  # the PSF shifts each cosine too, which gives it a part that is a sine
        sharp_waves = np.concatenate([cosines, cosines])
        blurred_waves = np.concatenate([cosines, sines])
        response = np.concatenate([attenuation * np.cos(phases), attenuation * np.sin(phases)])

    sharp_waves = sharp_waves[:, margin - outer : margin + length + outer]
    blurred_waves = blurred_waves[:, margin : margin + length]
    if outer_planes:
        blurred_waves = blurred_waves / _blur_ones(psf, length)

    # Among the cosines, and among the sines, waves are even and odd in turn.
    groups = []
    for rows in np.arange(len(sharp_waves)).reshape(-1, len(cosines)):
        groups += [rows[0::2], rows[1::2]]
    return _Basis(
        sharp_waves=[sharp_waves[rows] for rows in groups],
        blurred_waves=[blurred_waves[rows] for rows in groups],
        response=response[np.hstack(groups)],
    )


def _blur_ones(psf: Array, depth: int) -> Array:
    """Return the brightness of each plane of an open stack, if its solution is 1 throughout."""
    blurred = np.convolve(psf.sum((1, 2)), np.ones(depth + 2 * OUTER_PLANES))
    first_plane = len(psf) // 2 + OUTER_PLANES
    return np.asarray(blurred[first_plane : first_plane + depth].clip(MIN_PLANE_WEIGHT))


def _measure_held_fractions(psf: Array, depth: int) -> Array:
    """Return the fraction of the light of each plane of an open stack's solution that falls on the recorded planes."""
    fractions = np.convolve(psf.sum((1, 2))[::-1], 1 / _blur_ones(psf, depth))
    return fractions[len(psf) // 2 :][:depth].astype(np.float32)


def is_open(psf: Array, depth: int) -> bool:
    """Return whether a PSF is deeper than a stack of so many planes."""
    return psf.ndim == 3 and len(psf) > depth


def _count_outer_planes(psf: Array, depth: int) -> int:
    """Return how many planes the solution has beyond each end."""
    return OUTER_PLANES if is_open(psf, depth) else 0


def _find_margin(psf_size: int, outer_planes: int) -> int:
    """Return by how much each end of an open axis is extended, so that the PSF reaches no mirror image."""
    if not outer_planes:
        return 0
    # A mirror puts each image as far behind it as the object is in front, so half of the PSF's excess reach is enough.
    return outer_planes + max(math.ceil((psf_size // 2 - outer_planes) / 2), 0)


def _is_symmetric(psf: Array, axis: int) -> bool:
    if psf.shape[axis] % 2 == 0:
        return False
    relative = psf / psf.max()
    return bool(np.abs(relative - np.flip(relative, axis)).max() < SYMMETRY_TOLERANCE)


def _make_waves(length: int) -> tuple[Array, Array, Array]:
    """Return the rows of the orthonormal DCT-II, the matching sines, and their frequencies in radians per pixel."""
    frequencies = np.pi * np.arange(length) / length
    phases = np.outer(frequencies, np.arange(length) + 0.5)
    norms = np.sqrt(np.where(frequencies > 0, 2, 1) / length)[:, None]
    return norms * np.cos(phases), norms * np.sin(phases), frequencies


def _gaussian_response(frequencies: Array, sigma: float) -> Array:
    """Return the frequency response of a sampled Gaussian kernel, which has no negative lobes. A σ of 0 gives ones."""
    radius = math.ceil(GAUSSIAN_RADIUS * sigma)
    positions = np.arange(-radius, radius + 1)
    kernel = np.exp(-((positions / (sigma or 1)) ** 2) / 2)
    return np.cos(np.outer(frequencies, positions)) @ (kernel / kernel.sum())


def _gaussian_matrix(length: int, sigma: float) -> Array:
    """Return the matrix that blurs a line with mirrored ends."""
    cosines, _, frequencies = _make_waves(length)
    return (cosines.T * _gaussian_response(frequencies, sigma)) @ cosines


def _map_planes(transform: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Transform a few planes at a time, which then stay in the processor's cache."""
    planes = x.flatten(0, -3)
    chunks = [transform(chunk) for chunk in split_for_cache(planes, planes[0])]
    return torch.cat(chunks).unflatten(0, x.shape[:-2])


def _multiply_along_z(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix @ x.flatten(-2)).unflatten(-1, x.shape[-2:])
