"""Reconstruct an image from measurements y = Ax + noise, where the user supplies the linear operator A.

This is `reconstruct(y, operator=A, sigma=...)`. The operator is checked and scaled to a norm of at most 1, as the
solver needs. The noise is taken as white and Gaussian.
"""

import numpy as np

from napari_esure.data.array_types import Array
from napari_esure.errors import InputError
from napari_esure.events import Task
from napari_esure.networks.devices import choose_device
from napari_esure.reconstruction.operators import NumpyOperator, Operator, from_components
from napari_esure.reconstruction.problem import ProbedProblem, Problem, check_range
from napari_esure.reconstruction.solver import MAX_SOLVED_VALUES, Solver
from napari_esure.settings import ReconstructionSettings

# The values are empirical.
NORM_POWER_STEPS = 20  # iterations of the power method that estimates the operator's norm; more are slower but closer
NORM_MARGIN = 1.03  # factor on that estimate, since the power method approaches the norm from below
ADJOINT_TOLERANCE = 0.05  # relative error of the dot-product test; it allows for an adjoint that was discretised
# The solver alternates between fitting the measurements and denoising. Each fit takes this many iterations, which is
# enough for an ill-conditioned operator.
CUSTOM_ITERATIONS_PER_ROUND = 30


def solve_with_operator(y: Array, operator: Operator, settings: ReconstructionSettings) -> Task[Array]:
    """Reconstruct the image that an operator has measured.

    Parameters
    ----------
    y : ndarray
        The measurements, real or complex, of any shape.
    operator : Operator
        The forward model and its adjoint.
    settings : ReconstructionSettings
        They must give `sigma`, the standard deviation of the noise in `y`.

    Returns
    -------
    ndarray
        The image, with the shape that the adjoint gives.
    """
    if settings.sigma is None:
        raise InputError("The noise behind an operator of your own cannot be measured; give sigma.")
    x = np.asarray(operator.adjoint(y))
    if x.ndim < 2 or x.size > MAX_SOLVED_VALUES or not np.isfinite(x).all():
        raise InputError(
            f"The adjoint must give a finite image of at most {MAX_SOLVED_VALUES} pixels; it gave shape {x.shape}."
        )

    rng = np.random.default_rng(settings.seed)
    random_image = rng.normal(size=x.shape).astype(np.result_type(x, np.float32))
    strongest_response = _run_power_method(operator, random_image, y.shape)
    norm = NORM_MARGIN * float(np.linalg.norm(strongest_response))
    scaled_operator = NumpyOperator(operator, CUSTOM_ITERATIONS_PER_ROUND, norm)

    check_range(np.abs(y).max(), settings.sigma)
    y_in_sigmas = (y / settings.sigma).astype(np.result_type(y, strongest_response))
    valid = strongest_response != 0  # a value that no image affects was not measured
    problem = Problem.with_unit_noise(scaled_operator, y_in_sigmas, valid, choose_device(settings.device))

    solver = Solver(settings)
    # The solver tunes itself by an estimate of the error, which needs the problem again with a little noise added.
    yield from solver.adapt([ProbedProblem.with_white_noise(problem, rng)])
    solution = yield from solver.solve(problem)
    return from_components(solution) * (settings.sigma / norm)


def _run_power_method(operator: Operator, image: Array, measured_shape: tuple[int, ...]) -> Array:
    """Return Av for the unit image v that A amplifies most, so that its length is the norm of A.

    Each step also makes the dot-product test of the adjoint, ``<v, AᵀAv> = <Av, Av>``.
    """
    for _ in range(NORM_POWER_STEPS):
        image = image / np.linalg.norm(image)
        response = np.asarray(operator.forward(image))
        returned = np.asarray(operator.adjoint(response))
        if response.shape != measured_shape or not np.isclose(
            np.vdot(image, returned).real, np.vdot(response, response).real, rtol=ADJOINT_TOLERANCE, atol=0
        ):
            raise InputError(
                "The operator's forward must give the measurements' shape, and its adjoint must be the true adjoint."
            )
        image = returned
    return response
