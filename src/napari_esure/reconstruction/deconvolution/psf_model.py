"""A point spread function (PSF) that is computed from the optics, and the fit of its aberration to the data.

A wrong PSF cannot explain the data by any image without negative light. So each candidate deconvolves a sample for the
same number of iterations, and the one that leaves the smallest misfit is taken (parametric blind deconvolution). That
does not end at a PSF without blur, since every plane of a widefield PSF holds the same light.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from torch.nn import functional

from napari_esure.data.array_types import Array
from napari_esure.data.microscopes import WIDEFIELD
from napari_esure.data.optics import Optics
from napari_esure.events import Progress, Task
from napari_esure.reconstruction.deconvolution.aberration import Aberration
from napari_esure.reconstruction.deconvolution.convolution import Convolution
from napari_esure.reconstruction.deconvolution.diffraction import NM_PER_UM, compute_psf
from napari_esure.reconstruction.problem import Problem

logger = logging.getLogger(__name__)

STAGE = "Fitting the PSF"

_Point: TypeAlias = tuple[int, int]

# One trial.
TRIAL_ITERATIONS = 70  # with fewer, a PSF wins for converging quickly, and too little aberration is found
MIN_MISFIT = 0.002  # of the noise's variance; this is added, since smaller misfits tell nothing about the PSF
CONCENTRATION_POWER = 3  # of the solution's root mean square over its mean, by which the misfit is divided
# The sample is binned, which is several times quicker, and shows the shape of the haze as well.
BINNED_SIDE = 48  # pixels
MAX_BINNED_PIXEL_SIZE = 1.0  # in units of the wavelength over the numerical aperture (NA)
MIN_FITTED_DEPTH = 8  # planes; fewer show too little of the haze

# The search moves over a lattice of two parameters, by ever shorter moves.
SPHERICAL_STEP = 0.1  # waves
MAX_SPHERICAL_STEPS = 28  # with more, the PSF has several peaks along its axis
# The apparent index of the specimen, over the objective's NA. An oil objective of NA 1.49 that looks into water has
# 0.89. Far above 1 the shape of the aberration no longer changes.
RELATIVE_INDICES = (3.01, 1.12, 1.04, 1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.76, 0.72, 0.68)
START = (0, 2)  # the number of steps of spherical aberration, and the position among those indices
COARSE_MOVES = ((4, 0), (-4, 0), (0, 2), (0, -2))
FINE_MOVES = ((2, 0), (-2, 0), (0, 1), (0, -1), (2, -1), (-2, -1))  # a wider pupil holds more waves of an aberration
FINEST_MOVES = ((1, 0), (-1, 0))
MIN_GAIN = 0.02  # the fraction by which a move must lower the misfit, so that a PSF that is right stays as it is
USUAL_TRIALS = 20  # only for the progress bar


@dataclass(frozen=True)
class PsfModel:
    """All that it takes to compute one channel's PSF.

    Attributes
    ----------
    optics : Optics
        The microscope.
    steps : sequence of float
        The voxel size in µm, as (z, y, x) or (y, x).
    aberration : Aberration
        What is known of it so far.
    is_depth_given : bool
        Whether the user has given the specimen's depth. Only the direction of Z is then left to fit.
    """

    optics: Optics
    steps: Sequence[float]
    aberration: Aberration
    is_depth_given: bool

    def compute(self, shape: Sequence[int]) -> Array:
        """Return the PSF for images of this shape."""
        return compute_psf(self.optics, self.steps, shape, self.aberration)

    def __str__(self) -> str:
        voxel_size = " × ".join(f"{step * NM_PER_UM:.4g}" for step in reversed(self.steps))
        departures = self.aberration.describe(self.optics.na)
        return ", ".join([f"the PSF of {self.optics}", f"at {voxel_size} nm", *departures])

    def can_fit(self, shape: Sequence[int]) -> bool:
        """Return whether anything is left to fit, that images of this shape could show."""
        if self.is_depth_given:
            return len(shape) == 3 and not self.aberration.is_symmetric
        # A scanning microscope has no haze, and the misfit alone would always choose its narrowest PSF.
        return len(shape) == 3 and shape[0] >= MIN_FITTED_DEPTH and self.optics.microscope == WIDEFIELD

    def fit(self, sample: Problem) -> Task["PsfModel"]:
        """Return the model with the aberration that explains a sample of the data best."""
        resolution = self.optics.wavelength / NM_PER_UM / self.optics.na
        max_binning = int(MAX_BINNED_PIXEL_SIZE * resolution / max(self.steps[-2:]))
        binning = max(min(round(min(sample.y.shape[-2:]) / BINNED_SIDE), max_binning), 1)
        binned = _bin(sample, binning)
        shape = binned.y.shape[1:]
        steps = np.multiply(self.steps, (1, binning, binning)).tolist()
        misfits: dict[Aberration, float] = {}

        def measure(point: _Point) -> Task[float]:
            aberration = self._get_candidate(point)
            if aberration not in misfits:
                psf = compute_psf(self.optics, steps, shape, aberration)
                problem = replace(binned, operator=Convolution(psf, shape, binned.y.device, binning=binning))
                progress = Progress(STAGE, min(len(misfits) / USUAL_TRIALS, 1))
                misfits[aberration] = yield from _measure_misfit(problem, progress)
                logger.debug("With %s, the misfit is %.3f.", aberration, misfits[aberration])
            return misfits[aberration]

        best = START
        for moves in (COARSE_MOVES, FINE_MOVES, FINEST_MOVES):
            best = yield from _descend(best, moves, measure)
        return replace(self, aberration=self._get_candidate(best))

    def _get_candidate(self, point: _Point) -> Aberration:
        """Return the aberration at a point of the lattice. Beyond its edges it is that at the edge."""
        spherical_steps, position = point
        if self.is_depth_given:
            return replace(self.aberration, is_z_reversed=spherical_steps < 0)
        spherical = SPHERICAL_STEP * float(np.clip(spherical_steps, -MAX_SPHERICAL_STEPS, MAX_SPHERICAL_STEPS))
        relative_index = float(np.take(RELATIVE_INDICES, position, mode="clip"))
        if not spherical and relative_index >= 1:
            return self.aberration
        return replace(self.aberration, spherical=spherical, apparent_index=relative_index * self.optics.na)


def _descend(start: _Point, moves: Sequence[_Point], measure: Callable[[_Point], Task[float]]) -> Task[_Point]:
    """Make the best move for as long as that lowers the misfit by enough, and return where that ends."""
    best = start
    while True:
        misfit = yield from measure(best)
        required = (1 - MIN_GAIN) * misfit
        improvements = {}
        for move in moves:
            neighbour = (best[0] + move[0], best[1] + move[1])
            misfit = yield from measure(neighbour)
            if misfit < required:
                improvements[neighbour] = misfit
        if not improvements:
            return best
        best = min(improvements, key=improvements.__getitem__)


def _measure_misfit(problem: Problem, progress: Progress) -> Task[float]:
    """Return the mean square by which a trial's solution misses the denoised data, lowered by its concentration.

    A PSF with too little aberration fits almost as closely as the right one, since it leaves the rest of the haze in
    the solution. So the solution whose light is more concentrated is preferred.
    """
    images = problem.iterate()
    for _ in itertools.islice(images, TRIAL_ITERATIONS - 1):
        yield progress
    x = next(images)
    misfit = problem.chi_squared_to_target(x) / max(float(problem.valid.sum()), 1) + MIN_MISFIT
    if problem.lower_bound == -math.inf:
        return misfit
    light = problem.to_result(x) - problem.lower_bound
    concentration = float(light.square().mean().sqrt() / light.mean())
    return float(misfit / concentration**CONCENTRATION_POWER) if concentration > 0 else misfit


def _bin(problem: Problem, binning: int) -> Problem:
    """Return the means over squares of a problem's pixels. Its operator is left for the caller to replace."""
    return replace(
        problem,
        y=functional.avg_pool2d(problem.y, binning),
        target=functional.avg_pool2d(problem.target, binning),
        valid=-functional.max_pool2d(-problem.valid, binning),
        saturated=None,
    )
