"""Select the solver for a problem. Only this module and `training.fitting.select_solver` name solver classes."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.engines.base import Engine
from torch_gd.errors import ConfigError
from torch_gd.model.glm import GlmLoss
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.whitening import compute_whitening, estimate_whitening_cost
from torch_gd.solvers import fista
from torch_gd.solvers.base import Solver
from torch_gd.solvers.certified import CertifiedSolver
from torch_gd.solvers.conjugate_gradient import ConjugateGradient
from torch_gd.solvers.fallback import FallbackSolver
from torch_gd.solvers.glm import GlmSolver
from torch_gd.solvers.gradient_descent import GradientDescent
from torch_gd.solvers.lbfgs import Lbfgs
from torch_gd.solvers.newton import LossAndGradient, Newton
from torch_gd.solvers.per_target import PerTargetSolver
from torch_gd.solvers.proximal_newton import ProximalNewton
from torch_gd.solvers.sgd import StochasticGradientDescent
from torch_gd.system.devices import to_host

MAX_BATCH_EPOCHS = 10_000
NO_CERTIFICATE_MESSAGE = (
    "lr=auto needs a loss of the residual with a bound on its curvature, or a built-in loss with no penalty other "
    "than l1 and l2. Give lr, or derive the loss from `Loss` and set its `curvature`."
)


def select_explicit_lr_solver(engine: Engine, options: Options, lr_multipliers: ndarray | None = None) -> Solver[Any]:
    """Return the solver for `options.method`. Column c of θ uses `options.lr` times `lr_multipliers[c]`, if given."""
    if options.method == "batch":
        return GradientDescent(engine, options, lr_multipliers)
    return StochasticGradientDescent(engine, options, lr_multipliers)


def has_certificate(problem: Problem) -> bool:
    """Return whether a batch solver can bound its optimality gap. A non-smooth loss needs smoothed forms for that."""
    loss = problem.loss
    if isinstance(loss, GlmLoss):
        return problem.penalty is None or type(problem.penalty) is ElasticNet
    return loss.is_residual_based and (loss.curvature < np.inf or loss.rounded(1.0) is not None)


def select_batch_solver(
    engine: Engine, parameterization: Parameterization, tol: float | None = None
) -> CertifiedSolver[Any]:
    """Return the batch solver for lr="auto" on the engine's problem.

    Raises:
        ConfigError: if the loss has no certificate.
    """
    problem = engine.problem
    if not has_certificate(problem):
        raise ConfigError(NO_CERTIFICATE_MESSAGE)
    if isinstance(problem.loss, GlmLoss):
        if problem.dataset.n_targets > 1:
            return PerTargetSolver(engine, tol, GlmSolver)
        return GlmSolver(engine, tol, to_host(engine.theta).copy(), parameterization.analysis.is_approximate)
    if not problem.is_smooth:
        is_elastic_net = type(problem.penalty) is ElasticNet
        return PerTargetSolver(engine, tol, _create_elastic_net_solver if is_elastic_net else fista.Fista)
    if not problem.loss.quadratic:
        return PerTargetSolver(engine, tol, Lbfgs)

    known_at_zero = None
    if engine.uses_hand_derived_gradients:
        known_at_zero = parameterization.compute_gradient_at_zero(problem.curvature)
    if problem.is_whitened:
        return Newton(engine, tol, known_at_zero, is_well_conditioned_float32=parameterization.analysis.is_approximate)
    if parameterization.analysis.defers_whitening:
        return _create_deferred_whitening_solver(engine, parameterization, tol, known_at_zero)
    return ConjugateGradient(engine, tol, known_at_zero)


def _create_elastic_net_solver(engine: Engine, tol: float | None, initial_phi: ndarray) -> FallbackSolver:
    primary, fallback = ProximalNewton(engine, tol, initial_phi), fista.Fista(engine, tol, initial_phi)
    return FallbackSolver(primary, fallback, fista.DESCRIPTION)


def _create_deferred_whitening_solver(
    engine: Engine, parameterization: Parameterization, tol: float | None, known_at_zero: LossAndGradient | None
) -> FallbackSolver:
    """Return conjugate gradient on the standardized features, with Newton's method on whitened ones as fallback."""
    problem = engine.problem
    assert problem.preconditioner is not None
    scale = problem.preconditioner.scale
    inverse_scale = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    ridge = None
    if problem.decay is not None:
        ridge = np.sqrt(problem.decay[problem.intercept :, 0] / problem.curvature) * inverse_scale

    @cache
    def get_whitening_matrix() -> ndarray:
        whitening = compute_whitening(replace(problem, preconditioner=None, penalty=None, is_whitened=False), ridge)
        parameterization.analysis.collinearity = whitening.collinearity
        return (whitening.preconditioner.scale * inverse_scale)[:, None] * whitening.preconditioner.whitening_matrix

    return FallbackSolver(
        ConjugateGradient(engine, tol, known_at_zero, estimate_whitening_cost(problem, ridge)),
        Newton(engine, tol, known_at_zero, get_whitening_matrix),
        "conjugate gradient steps, then exact whitening and Newton's step",
    )
