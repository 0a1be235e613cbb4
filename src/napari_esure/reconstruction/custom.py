"""Inverting an operator of the user's own."""

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Task
from napari_esure.networks.devices import choose_device
from napari_esure.reconstruction.operators import OnArrays, Operator, from_parts
from napari_esure.reconstruction.problem import ProbedProblem, check_range, with_unit_noise
from napari_esure.reconstruction.solver import MAX_VALUES, Solver
from napari_esure.settings import ReconstructionSettings

# Empirical choices. Steps of the power method, and a margin, since it approaches the norm from below; how far an
# adjoint may be off, which allows for discretised ones; and a round's iterations, enough if it is ill-conditioned.
POWER_STEPS, NORM_MARGIN, ADJOINT_TOLERANCE, ITERATIONS = 20, 1.03, 0.05, 30


def solve_any(y: Array, operator: Operator, settings: ReconstructionSettings) -> Task[Array]:
    if settings.sigma is None:
        raise InputError("The noise behind an operator of your own cannot be measured; give sigma.")
    x, rng = np.asarray(operator.adjoint(y)), np.random.default_rng(settings.seed)
    if x.ndim < 2 or x.size > MAX_VALUES or not np.isfinite(x).all():
        raise InputError(
            f"The adjoint must give a finite image of at most {MAX_VALUES} pixels; it gave shape {x.shape}."
        )
    trial = rng.normal(size=x.shape).astype(np.result_type(x, np.float32))
    for _ in range(POWER_STEPS):
        measured = np.asarray(operator.forward(trial := trial / np.linalg.norm(trial)))
        returned = np.asarray(operator.adjoint(measured))
        if measured.shape != y.shape or not np.isclose(
            np.vdot(trial, returned).real, np.vdot(measured, measured).real, ADJOINT_TOLERANCE, 0
        ):
            raise InputError(
                "The operator's forward must give the measurements' shape, and its adjoint must be the true adjoint."
            )
        trial = returned
    scaled = OnArrays(operator, ITERATIONS, NORM_MARGIN * float(np.linalg.norm(measured)))
    check_range(np.abs(y).max(), settings.sigma)
    standard = (y / settings.sigma).astype(np.result_type(y, measured))
    problem, solver = with_unit_noise(scaled, standard, measured != 0, choose_device(settings.device)), Solver(settings)
    yield from solver.adapt([ProbedProblem.with_white_noise(problem, rng)])
    return from_parts((yield from solver.solve(problem))) * (settings.sigma / scaled.norm)
