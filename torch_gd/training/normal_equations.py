"""The normal equation, as a reference solution. `fit` never calls it."""

import numpy as np
import torch

from torch_gd.backends import passes
from torch_gd.config.options import Options
from torch_gd.errors import ConfigError
from torch_gd.inputs.conversion import Inputs
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.training.preparation import RunSpec, prepare_problem, use_training_context

SOLVE_COUNT = 3  # one solve, and two steps of iterative refinement


def solve_normal_equations(inputs: Inputs, options: Options) -> torch.Tensor:
    """Return the minimizer θ of a quadratic loss, by a linear solve on the whitened features."""
    if isinstance(options.l2, list):
        raise ConfigError("normal_equation takes one l2 for all targets; got a list. Use fit, or one call per target.")
    prepared = prepare_problem(inputs, RunSpec(options))
    problem = prepared.engine.problem
    with use_training_context(inputs):
        hessian = passes.compute_hessian(problem)
        phi = np.zeros((problem.n_params, problem.dataset.n_targets))
        for _ in range(SOLVE_COUNT):
            loss, gradient = passes.compute_gradient(problem, phi)
            phi -= np.linalg.solve(hessian, gradient)
        if not np.isfinite(phi).all():
            raise NonFiniteError
        dtype = prepared.evaluator.select_output_dtype(Trajectory.create([0], [0], phi[None], loss[None], [0]))
        return torch.from_numpy(prepared.parameterization.to_theta(phi)).squeeze(1).to(inputs.dataset.device, dtype)
