"""The loss on a two-dimensional slice of parameter space.

A quadratic loss is exact and costs at most one pass. Any other loss is evaluated on a sample of the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.data.dataset import Dataset
from torch_gd.model.glm import Logistic
from torch_gd.model.losses import LOSSES
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.solvers.optimum import Optimum
from torch_gd.system.devices import to_host

# Grid points per axis. On a sample, each point costs thousands of residuals.
QUADRATIC_GRID_SIZE = 121
SAMPLED_GRID_SIZE = 41
STENCIL = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1], [1, 1]])  # six values determine a quadratic in 2-D


@dataclass(frozen=True)
class Plane:
    """Two components of the first target's θ, or if `is_preconditioned`, of the solver's coordinates φ."""

    evaluator: FitEvaluator
    components: tuple[int, int]
    is_preconditioned: bool = False

    def to_phi(self, thetas: ndarray) -> ndarray:
        """Convert `thetas` of shape (n_points, n_params) to the solver's coordinates."""
        parameterization = self.evaluator.parameterization
        unit = np.ravel(parameterization.target_unit)[0]
        shift = np.ravel(parameterization.target_shift)[0]
        return replace(parameterization, target_unit=unit, target_shift=shift).to_phi(thetas.T).T

    def project_points(self, thetas: ndarray) -> ndarray:
        """Return the plot coordinates of `thetas`: shape (n_points, n_params) to (n_points, 2)."""
        points = self.to_phi(thetas) if self.is_preconditioned else thetas
        return points[:, list(self.components)]

    def compute_directions(self, step_sizes: ndarray) -> ndarray:
        """Return the change in φ for a step of `step_sizes` along each plot axis, of shape (2, n_params)."""
        space = self.evaluator.problem if self.is_preconditioned else self.evaluator.parameterization
        steps = np.zeros((2, space.n_params))
        steps[[0, 1], self.components] = step_sizes
        return steps if self.is_preconditioned else self.to_phi(steps) - self.to_phi(np.zeros_like(steps))


class LossSlice:
    """The loss at φ = origin + a·directions[0] + b·directions[1].

    Args:
        plane: the two plot axes.
        theta: the origin of the slice, of shape (n_params, n_outputs). Only its first column varies.
        step_sizes: the units of a and b on the plot axes. For accuracy, they are about the ranges of the axes.
        optimum: the optimum of the objective, if it is known. On whitened features it saves the pass.
    """

    def __init__(self, plane: Plane, theta: ndarray, step_sizes: ndarray, optimum: Optimum | None = None) -> None:
        self.evaluator = plane.evaluator
        self.problem = plane.evaluator.problem.select_target(0)
        self.step_sizes = step_sizes
        self.optimum = optimum
        thetas = theta.reshape(len(theta), -1).T[: self.problem.n_outputs]  # softmax depends on every column
        self.projected_origin = plane.project_points(thetas[:1])[0]
        self.origin, *self.other_columns = plane.to_phi(thetas)
        self.directions = plane.compute_directions(step_sizes)

    @property
    def label(self) -> str:
        """The name of the quantity that `evaluate_grid` returns."""
        problem, dataset = self.problem, self.evaluator.dataset
        if problem.loss.quadratic and problem.penalty is None:
            return "MSE"
        loss_type = type(problem.loss)
        label = next((name for name, cls in LOSSES.items() if cls is loss_type), loss_type.__name__) + " loss"
        if problem.penalty is not None:
            label += " with penalty"
        if not problem.loss.quadratic and len(dataset.sample.y) < dataset.n_samples:
            label += f" on {len(dataset.sample.y):,} rows"
        return label

    def evaluate_grid(self, low: ndarray, high: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        """Return the grid coordinates x and y between the corners `low` and `high`, and the loss, indexed [y, x]."""
        problem = self.problem
        points = np.linspace(low, high, QUADRATIC_GRID_SIZE if problem.loss.quadratic else SAMPLED_GRID_SIZE)
        a, b = ((points - self.projected_origin) / self.step_sizes).T
        loss = self._evaluate_quadratic(a[None], b[:, None]) if problem.loss.quadratic else self._evaluate_sample(a, b)
        if problem.penalty is not None:
            loss = loss + self._evaluate_penalty(a, b)
        elif problem.loss.quadratic:
            loss = loss * 2 / problem.curvature  # the MSE
        return points[:, 0], points[:, 1], loss

    @cached_property
    def _stencil_losses(self) -> ndarray:
        """The unpenalized loss at each point of `STENCIL`."""
        problem, optimum = self.problem, self.optimum
        points = self.origin + STENCIL @ self.directions
        if problem.is_whitened and optimum and optimum.parameterization is self.evaluator.parameterization:
            # On whitened features the objective is isotropic around the optimum.
            objective = optimum.loss[0] + problem.curvature * ((points - optimum.phi[:, 0]) ** 2).sum(1) / 2
            return objective - problem.compute_penalty(points.T)
        target_problem = self.evaluator.evaluation_problem.select_target(0)
        return passes.compute_losses(replace(target_problem, penalty=None), points[..., None])[:, 0]

    def _evaluate_quadratic(self, a: ndarray, b: ndarray) -> ndarray:
        center, right, left, up, down, corner = self._stencil_losses
        along_a = (right - left) / 2 * a + ((right + left) / 2 - center) * a**2
        along_b = (up - down) / 2 * b + ((up + down) / 2 - center) * b**2
        return center + along_a + along_b + (corner - right - up + center) * a * b

    def _evaluate_sample(self, a: ndarray, b: ndarray) -> ndarray:
        """Predictions are linear in φ, so three matrix-vector products give them at every grid point."""
        parameterization, sample = self.evaluator.parameterization, build_sample_dataset(self.evaluator.dataset)
        problem = parameterization.apply_preconditioner(parameterization.build_term_problem(sample))
        problem = replace(problem, dtype=torch.float64)
        design, y, weight = problem.build_design(problem.dataset.read_rows(0, sample.n_local_samples))
        at_origin, per_a, per_b = (design @ problem.to_tensor(np.c_[self.origin, self.directions.T])).split(1, dim=1)
        loss, y, constant = problem.loss, y[:, :1], 0.0
        if self.other_columns:
            # Softmax is the logistic loss of the first class against the rest, plus its loss within the rest.
            other_logits = design @ problem.to_tensor(np.transpose(self.other_columns))
            log_sum = other_logits.logsumexp(1, keepdim=True)
            other_losses = ((log_sum - other_logits.gather(1, (y.long() - 1).clamp(min=0))) * (y > 0))[:, 0]
            constant = float(other_losses.sum() if weight is None else weight @ other_losses)
            loss, y, at_origin = Logistic(), (y == 0).to(y.dtype), at_origin - log_sum
        along_a = at_origin + per_a * problem.to_tensor(a)
        totals = [loss.sum_values(along_a + per_b * step, y, weight) for step in b.tolist()]
        return (to_host(totals) + constant) * self.problem.loss_scale / problem.weight_sum

    def _evaluate_penalty(self, a: ndarray, b: ndarray) -> ndarray:
        """The penalty is separable, so only its quadratic part has a cross term in a and b."""
        problem = self.problem
        direction_a, direction_b = self.directions

        def compute_penalty(phi: ndarray) -> float:
            return float(problem.compute_penalty(phi[:, None])[0])

        along_a = [compute_penalty(self.origin + step * direction_a) for step in a]
        along_b = [compute_penalty(self.origin + step * direction_b) for step in b]
        cross_term = 0.0 if problem.decay is None else (problem.decay[:, 0] * direction_a * direction_b).sum()
        constant = sum(map(compute_penalty, self.other_columns)) - compute_penalty(self.origin)
        return np.add.outer(along_b, along_a) + constant + cross_term * np.outer(b, a)


def build_sample_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset.sample` as an in-memory dataset on the same device."""
    return Dataset.from_block(dataset.sample.to(dataset.dtype, dataset.target_dtype, dataset.device))
