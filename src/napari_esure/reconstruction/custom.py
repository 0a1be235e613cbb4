"""Inverting an operator of the user's own."""

from dataclasses import dataclass, replace

import numpy as np

from napari_esure.data.stack import Array
from napari_esure.errors import InputError
from napari_esure.events import Work
from napari_esure.networks.devices import choose_device
from napari_esure.networks.model import starting_model
from napari_esure.reconstruction import solver
from napari_esure.reconstruction.operators import Operator
from napari_esure.reconstruction.solver import MOST_VALUES, Problem, in_sigmas
from napari_esure.settings import ReconstructionSettings

# Steps of the power method, enough for the rough norm that is needed; and how far an adjoint may be off, which allows
# for discretised ones. Empirical choices.
POWER_STEPS, ADJOINT_TOLERANCE = 12, 0.05


@dataclass(frozen=True)
class _Scaled:
    operator: Operator
    norm: float = 1.0

    def forward(self, x: Array) -> Array:
        return np.asarray(self.operator.forward(x)) / self.norm

    def adjoint(self, y: Array) -> Array:
        return np.asarray(self.operator.adjoint(y)) / self.norm


def solve_any(y: Array, operator: Operator, settings: ReconstructionSettings) -> Work[Array]:
    if settings.sigma is None:
        raise InputError("The noise behind an operator of your own cannot be measured; give sigma.")
    scaled, rng = _Scaled(operator), np.random.default_rng(0)
    x = scaled.adjoint(y)
    if x.ndim < 2 or x.size > MOST_VALUES or not np.isfinite(x).all():
        raise InputError(
            f"The adjoint must give a finite image of at most {MOST_VALUES} pixels; it gave shape {x.shape}."
        )
    trial = rng.normal(size=x.shape).astype(x.dtype)
    for _ in range(POWER_STEPS):
        measured = scaled.forward(trial := trial / np.linalg.norm(trial))
        returned = scaled.adjoint(measured)
        if measured.shape != y.shape or not np.isclose(
            np.vdot(trial, returned).real, np.vdot(measured, measured).real, ADJOINT_TOLERANCE, 0
        ):
            raise InputError(
                "The operator's forward must give the measurements' shape, and its adjoint must be the true adjoint."
            )
        trial = returned
    scaled = replace(scaled, norm=float(np.linalg.norm(measured)))
    model = starting_model("unet", 1 + np.iscomplexobj(x)).to(choose_device(settings.device))
    problem = Problem(scaled, in_sigmas(y, settings.sigma), (measured != 0).astype(np.float32))
    _, (approached,) = yield from solver.adapt(model, [problem], settings)
    return (yield from solver.finished(model, approached)) * (settings.sigma / scaled.norm)
