"""Blur by a point spread function.

An image that is mirrored at its borders is a sum of cosines, each of which a blur only scales and shifts. So a blur is
a product with a small matrix along each axis, and costs the same however wide the PSF is.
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

# Empirical choices. So many planes beyond each end of an open stack take the light that comes from there, which would
# otherwise brighten its first and last.
OUTER_PLANES = 4
ITERATIONS_A_ROUND = 20  # far too few for the haze of an open stack
MIN_COVERAGE = 0.02  # a pixel that is seen less takes smaller steps
MAX_RESCALING = 2.0  # of the light; more is only asked for where there is hardly any


class _Basis(NamedTuple):
    """Along one axis, with a row for each wave. They are in groups that are even or odd about the middle."""

    analysis: list[Array]
    synthesis: list[Array]
    response: Array  # to each place of the PSF


class _Transform:
    """From a plane or a volume to the coefficients of its waves, and back."""

    def __init__(self, waves: Sequence[list[Array]], device: torch.device) -> None:
        self._rows = FoldedWaves(waves[-2], -2, device)
        self._columns = FoldedWaves(waves[-1], -1, device)
        # An open stack has more waves than planes, so its depth is transformed last, and first on the way back.
        self._depth = None
        if len(waves) == 3:
            self._depth = torch.tensor(np.concatenate(waves[0]), dtype=torch.float32, device=device)

    def analyse(self, x: Tensor) -> Tensor:
        x = _by_planes(lambda planes: self._rows.analyse(self._columns.analyse(planes)), x)
        return x if self._depth is None else _along_depth(self._depth, x)

    def synthesise(self, coefficients: Tensor) -> Tensor:
        x = coefficients if self._depth is None else _along_depth(self._depth.T, coefficients)
        return _by_planes(lambda planes: self._columns.synthesise(self._rows.synthesise(planes)), x)


class Convolution(Linear):
    """The PSF is scaled to sum to 1 and centred on index ``size // 2``.

    The image is mirrored at its borders. But a PSF that is deeper than the stack, as a widefield one is, would then
    show each object's mirror image in every plane. Such a stack is open: only the recorded planes are modelled, each
    divided by the blur of ones, and the solution has some outer planes.
    """

    has_gaps = False

    def __init__(self, psf: Array, shape: Sequence[int], device: torch.device, smoothing: float = 0.0) -> None:
        self._smoothed = functools.lru_cache(1)(functools.partial(Convolution, psf, shape, device))
        self._outer = _outer_planes(psf, shape[0])
        self.iterations_a_round = 0 if self._outer else ITERATIONS_A_ROUND
        gains = np.pad(psf / psf.sum(dtype=float), [(0, 1 - size % 2) for size in psf.shape]).astype(np.float32)
        self._overshoot = float(np.abs(gains).sum()) ** 2
        bases = [
            _basis(gains, axis, length, self._outer * (axis == 0), smoothing * (axis >= psf.ndim - 2))
            for axis, length in enumerate(shape)
        ]
        for basis in bases:
            gains = np.tensordot(gains, basis.response.astype(np.float32), (0, 1))

        def tensor(values: Array) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        self._gains = tensor(gains)
        self._smoothing = [tensor(_gaussian(length, smoothing)) for length in shape[-2:]] if smoothing else None
        self._of_image = _Transform([basis.analysis for basis in bases], device)
        self._of_blurred = _Transform([basis.synthesis for basis in bases], device)

    @staticmethod
    def coefficients_a_pixel(psf: Array, planes: int) -> int:
        """Of a plane, for the memory that a blur needs."""
        depth = planes + 2 * _margin(len(psf), _outer_planes(psf, planes))
        return depth * 2 ** sum(not _is_symmetric(psf, axis) for axis in range(psf.ndim))

    def forward(self, x: Tensor) -> Tensor:
        return self._of_blurred.synthesise(self._of_image.analyse(x).mul_(self._gains))

    def adjoint(self, y: Tensor) -> Tensor:
        return self._of_image.synthesise(self._of_blurred.analyse(y).mul_(self._gains))

    def start(self, y: Tensor) -> Tensor:
        """Flat, so that whatever shows in the result was asked for by the measurements."""
        shape = len(y), y.shape[1] + 2 * self._outer, *y.shape[2:]
        return y.mean(list(range(1, y.ndim)), keepdim=True).expand(shape).contiguous()

    def coverage(self, known: Tensor) -> Tensor:
        return self.adjoint(known).clamp_(min=MIN_COVERAGE).mul_(self._overshoot)

    def smoothed(self, width: float) -> Linear:
        return self._smoothed(width) if width else self

    def smooth(self, x: Tensor) -> Tensor:
        return x if self._smoothing is None else self._smoothing[0] @ functional.linear(x, self._smoothing[1])

    def image(self, x: Tensor, y: Tensor, known: Tensor, floor: float) -> Tensor:
        """With the light that was recorded. That of the outer planes is left as it was seen."""
        light = x - floor if floor > -math.inf else x.clone()
        if floor > -math.inf:  # held against what it explains, since some may lie in pixels that are not known
            share = ((y - floor) * known).sum() / (self.forward(light.clamp_(min=0)) * known).sum().clamp(min=1e-12)
            light.mul_(share.clamp(0, MAX_RESCALING))
        if outer := self._outer:
            inner = (light * self.adjoint(torch.ones_like(known)))[:, outer:-outer]
            light[:, outer:-outer] = 0
            light = inner.add_(self.forward(light))
        return light.clamp_(min=0).add_(floor) if floor > -math.inf else light


def _basis(psf: Array, axis: int, length: int, outer: int, smoothing: float) -> _Basis:
    """Sines are needed only if the PSF is not symmetric."""
    radius = psf.shape[axis] // 2
    margin = _margin(psf.shape[axis], outer)
    cosines, sines, frequencies = _waves(length + 2 * margin)
    phases = np.outer(frequencies, np.arange(-radius, radius + 1))
    scale = _gaussian_response(frequencies, smoothing)[:, None]
    analysis, synthesis, response = cosines, cosines, scale * np.cos(phases)
    if not _is_symmetric(psf, axis):
        analysis, synthesis = np.concatenate([cosines, cosines]), np.concatenate([cosines, sines])
        response = np.concatenate([response, scale * np.sin(phases)])
    synthesis = synthesis[:, margin : margin + length]
    if outer:
        ones = np.convolve(psf.sum((1, 2)), np.ones(length + 2 * outer))
        synthesis = synthesis / ones[radius + outer : radius + outer + length].clip(1e-6)
    analysis = analysis[:, margin - outer : margin + length + outer]
    # Waves are even and odd in turn.
    groups = [rows[first::2] for rows in np.arange(len(analysis)).reshape(-1, len(cosines)) for first in (0, 1)]
    return _Basis(
        [analysis[rows] for rows in groups], [synthesis[rows] for rows in groups], response[np.hstack(groups)]
    )


def _outer_planes(psf: Array, planes: int) -> int:
    return OUTER_PLANES * (psf.ndim == 3 and len(psf) > planes)


def _margin(size: int, outer: int) -> int:
    """An open axis is made so long that nothing is seen in its mirrors."""
    return outer + max(math.ceil((size // 2 - outer) / 2), 0) if outer else 0


def _is_symmetric(psf: Array, axis: int) -> bool:
    return psf.shape[axis] % 2 == 1 and bool(np.abs(psf / psf.max() - np.flip(psf, axis) / psf.max()).max() < 1e-6)


def _waves(length: int) -> tuple[Array, Array, Array]:
    """The orthonormal cosine transform, the sines that go with it, and their frequencies."""
    frequencies = np.pi * np.arange(length) / length
    phases, norms = np.outer(frequencies, np.arange(length) + 0.5), np.sqrt((1 + (frequencies > 0)) / length)[:, None]
    return norms * np.cos(phases), norms * np.sin(phases), frequencies


def _gaussian_response(frequencies: Array, sigma: float) -> Array:
    """That of the sampled kernel, which has no negative lobes."""
    places = np.arange(-math.ceil(4 * sigma), math.ceil(4 * sigma) + 1)
    kernel = np.exp(-((places / (sigma or 1)) ** 2) / 2)
    return np.cos(np.outer(frequencies, places)) @ (kernel / kernel.sum())


def _gaussian(length: int, sigma: float) -> Array:
    cosines, _, frequencies = _waves(length)
    return cosines.T * _gaussian_response(frequencies, sigma) @ cosines


def _by_planes(transform: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Transform a few planes at a time, which then stay in the processor's cache."""
    planes = x.flatten(0, -3)
    return torch.cat([transform(lot) for lot in split_for_cache(planes, planes[0])]).unflatten(0, x.shape[:-2])


def _along_depth(matrix: Tensor, x: Tensor) -> Tensor:
    return (matrix @ x.flatten(-2)).unflatten(-1, x.shape[-2:])
