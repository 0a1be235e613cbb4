"""Solving y = Ax + w by iterations that fit the measurements and then denoise, the last of which is trained.

They are half-quadratic splitting with a denoiser as the prior (Zhang and others, IEEE TPAMI 2021).
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor
from torch.nn import functional

from napari_esure.analysis.survey import MOST_OVER_SIGMA
from napari_esure.data.stack import Array
from napari_esure.errors import InputError
from napari_esure.events import Progress, Work
from napari_esure.networks.model import GRID, ORIENTATIONS, Model
from napari_esure.networks.optimiser import Optimiser
from napari_esure.noise.gaussian import Gaussian
from napari_esure.noise.tensors import BatchNoise
from napari_esure.reconstruction.gsure import from_parts, gsure, to_parts, total_variation
from napari_esure.reconstruction.operators import Operator
from napari_esure.settings import ReconstructionSettings

# Values of one plane or volume, which is solved whole; and their range in σ, as squares are summed in float32.
MOST_VALUES, WIDEST_RANGE = 2**26, 1e9
# The rest are empirical choices. Iterations, each of which costs a denoising; how hard the fit is pulled towards the
# denoised image; and the last denoising's σ, in units of the noise. A rough fit by conjugate gradients serves for each.
ITERATIONS, COUPLING, FINAL_SIGMA, CG_TOLERANCE, CG_STEPS = 8, 0.17, 0.85, 1e-3, 12
# The step of the finite difference, and the weight of total variation; in units of the noise, so they need no tuning to
# the data.
PERTURBATION, TV_WEIGHT = 0.2, 0.02
# Training ends at the steps or the seconds. Its rate rises over some steps, and falls in a line from the peak to 0.05.
STEPS, MOST_SECONDS, LEARNING_RATE, WARM_UP_STEPS, RATE_PEAK = 100, 60.0, 5e-4, 5, 1.05
# For speed, a step restores one window, whose rim is context only; and flips are averaged only under so many values.
WINDOW_SIDE, RIM, MOST_AVERAGED = 128, 8, 2**21


@dataclass(frozen=True)
class Problem:
    """Scaled so that the noise has a mean variance of 1 and the operator a norm of about 1."""

    operator: Operator
    y: Array
    variance: Array  # 0 where nothing was measured


def in_sigmas(y: Array, sigma: float) -> Array:
    if not sigma / MOST_OVER_SIGMA <= (np.abs(y).max() or sigma) <= WIDEST_RANGE * sigma:
        raise InputError(f"σ = {sigma:g} is out of all proportion to the measurements.")
    return y / sigma


def denoised(model: Model, x: Tensor, sigma: float, orientation: int = 0) -> Tensor:
    """Parts (part, ..., y, x), plane by plane, as if they had white noise of this sigma."""
    device, (height, width) = next(model.parameters()).device, x.shape[-2:]
    noise = BatchNoise.of([[Gaussian(0.0, 1.0)] * len(x)]).to(device)
    planes = functional.pad(x.reshape(len(x), -1, height, width), (0, -width % GRID, 0, -height % GRID), "replicate")
    restored = [model(plane[None].to(device) / sigma, noise, None, orientation)[0].cpu() for plane in planes.unbind(1)]
    return (torch.stack(restored, 1)[..., :height, :width] * sigma).reshape(x.shape)


def approach(model: Model, problem: Problem, perturbation: Array | float = 0.0) -> Work[Tensor]:
    """All but the last denoising, which is the part that training adapts."""
    operator, y = problem.operator, problem.y + perturbation
    weight = np.divide(1, problem.variance, np.zeros_like(problem.variance), where=problem.variance > 0)
    fitted, x = operator.adjoint(weight * y), operator.adjoint(y)
    strongest = max(float(operator.adjoint(problem.y).std()), FINAL_SIGMA)
    sigmas = np.geomspace(strongest, FINAL_SIGMA, ITERATIONS)
    prior = x
    for iteration, sigma in enumerate(sigmas.tolist()):
        yield Progress("Reconstructing", iteration / ITERATIONS)
        x = _fit(operator, weight, fitted, prior, COUPLING / sigma**2)
        if iteration < ITERATIONS - 1:
            with torch.no_grad():
                prior = from_parts(denoised(model, to_parts(x), sigma, iteration % ORIENTATIONS))
    return to_parts(x)


def adapt(
    model: Model, problems: Sequence[Problem], settings: ReconstructionSettings
) -> Work[tuple[int, list[Tensor]]]:
    """Train the last denoising by GSURE and total variation. Returns the steps, and each problem's approach."""
    rng, prepared = np.random.default_rng(settings.seed), []
    for problem in problems:
        parts = to_parts(problem.y)
        probe = torch.from_numpy(rng.standard_normal(parts.shape, np.float32) * (problem.variance > 0))
        start = yield from approach(model, problem)
        perturbed = yield from approach(model, problem, PERTURBATION * from_parts(probe))
        with torch.no_grad():
            prepared.append((problem, parts, probe, start, perturbed, denoised(model, start, FINAL_SIGMA)))
    steps = settings.steps or (math.inf if settings.time else STEPS)
    seconds = settings.time or (math.inf if settings.steps else MOST_SECONDS)
    optimiser, began, step, done = Optimiser(model.body, [model.ends]), time.perf_counter(), 0, 0.0
    while done < 1:
        problem, y, probe, start, perturbed, whole = prepared[step % len(prepared)]
        box, inner = _window(start.shape, rng)
        turn = int(rng.integers(ORIENTATIONS))
        # Only a window is restored anew; the rest of the image keeps its first solution.
        x, moved = whole.clone(), whole.clone()
        anew = (denoised(model, z[box], FINAL_SIGMA, turn)[inner] for z in (start, perturbed))
        x[box][inner], moved[box][inner] = anew
        variance = torch.from_numpy(problem.variance)
        risk = (
            gsure(problem.operator, y, x, moved, probe, PERTURBATION, variance) / variance.where(variance > 0, math.inf)
        ).sum()
        loss = risk + settings.regulariser * TV_WEIGHT * total_variation(x[box])
        optimiser.step(loss / x[box].numel(), LEARNING_RATE * min((step + 1) / WARM_UP_STEPS, RATE_PEAK - done))
        step += 1
        done = min(max(step / steps, (time.perf_counter() - began) / seconds), 1)
        yield Progress("Training", done)
    return step, [start for _, _, _, start, _, _ in prepared]


def finished(model: Model, approached: Tensor) -> Work[Array]:
    total, passes = torch.zeros_like(approached), ORIENTATIONS if approached.numel() < MOST_AVERAGED else 1
    for orientation in range(passes):
        yield Progress("Reconstructing", 1)
        with torch.no_grad():
            total += denoised(model, approached, FINAL_SIGMA, orientation)
    return from_parts(total / passes)


def _window(shape: Sequence[int], rng: np.random.Generator) -> tuple[tuple[slice, ...], tuple[Any, ...]]:
    """A part of one plane, and its middle, which has enough around it."""
    lengths = [1] * (len(shape) - 3) + [min(side, WINDOW_SIDE) for side in shape[-2:]]
    starts = [int(rng.integers(side - length + 1)) for side, length in zip(shape[1:], lengths, strict=True)]
    box = (slice(None), *(slice(start, start + length) for start, length in zip(starts, lengths, strict=True)))
    return box, (..., *(slice(RIM, -RIM) if length == WINDOW_SIDE else slice(None) for length in lengths[-2:]))


def _fit(operator: Operator, weight: Array, fitted: Array, prior: Array, pull: float) -> Array:
    """Minimise the weighted misfit plus `pull` times the squared distance from the prior."""

    def normal(flat: Array) -> Array:
        x = flat.reshape(prior.shape)
        return np.ravel(operator.adjoint(weight * operator.forward(x)) + pull * x)

    system = LinearOperator((prior.size, prior.size), normal, dtype=prior.dtype)
    # From the prior, so that the tolerance is relative to its misfit and not to the brightness.
    change = cg(system, np.ravel(fitted + pull * prior) - normal(prior), rtol=CG_TOLERANCE, maxiter=CG_STEPS)[0]
    return np.asarray(prior + change.reshape(prior.shape))
