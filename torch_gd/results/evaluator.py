"""`FitEvaluator`: measures an iterate on the training data. Values that cost passes are computed on first use."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.engines.base import Engine
from torch_gd.model.glm import GlmLoss
from torch_gd.model.losses import MSE
from torch_gd.model.null_model import estimate_mean_curvature
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_median_residual
from torch_gd.preconditioning.moments import compress_to_moments
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.preparation import Objective, parameterize_problem
from torch_gd.preconditioning.statistics import ColumnStatistics, compute_target_statistics
from torch_gd.results.output_dtype import (
    MAX_RELATIVE_CHANGE_SMOOTH,
    UNIT_ROUNDOFF,
    compute_max_term_rms,
    is_float32_sufficient,
)
from torch_gd.results.prediction import has_identity_link
from torch_gd.solvers.optimum import Optimum, find_optimum
from torch_gd.solvers.selection import has_certificate
from torch_gd.solvers.tolerance import get_default_tolerance
from torch_gd.solvers.trajectory import Trajectory

STOPPING_MARGIN = 0.9  # the fraction of the tolerance at which a run stops, since θ has yet to be rounded
FLOAT32_TOLERANCE = 1e-6  # the smallest default tolerance for float32 arithmetic
MAX_LOSS_ROUNDING = 0.05  # as a fraction of the tolerance; beyond it, the gradient measures the suboptimality
MAX_PENALTY_FRACTION = 0.99  # of the loss; beyond it, subtracting the penalty leaves too few digits of the MSE
MAX_GRAM_COLUMNS = 1000  # for standard errors, and for compressing streamed data to its moments
CHEAP_GRAM_COLUMNS = 128  # up to which that compression costs little more than reading the data


class FitEvaluator:
    """Holds a reference to the training data. Gradients come from an engine of the same class as the run's."""

    def __init__(
        self, dataset: Dataset, parameterization: Parameterization, objective: Objective, engine: Engine
    ) -> None:
        self.dataset = dataset
        self.parameterization = parameterization
        self.objective = objective
        self.engine = engine
        self.options = parameterization.options
        self.training_problem = engine.problem
        self.known_optimum: Optimum | None = None  # a run whose solver has a certificate supplies it
        self.validation_dataset: Dataset | None = None  # for the diagnostic plots
        self._evaluation_dataset: Dataset | None = None

    @property
    def tolerance(self) -> float:
        """The relative suboptimality up to which a run has converged."""
        default = get_default_tolerance(self.parameterization.loss, self.options.method == "batch")
        if self.parameterization.dtype == torch.float32:
            default = max(default, FLOAT32_TOLERANCE)
        return self.options.tol or default

    @property
    def stopping_tolerance(self) -> float:
        """The relative suboptimality at which a run stops."""
        return STOPPING_MARGIN * self.tolerance

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is a multiple of the squared error of the predictions."""
        loss = self.parameterization.loss
        return loss.quadratic and loss.is_residual_based and has_identity_link(loss)

    @cached_property
    def problem(self) -> Problem:
        """The training problem in float64."""
        return self.training_problem.with_dtype(torch.float64)

    @property
    def evaluation_dataset(self) -> Dataset:
        """The training data, or its moments if it is streamed, so that all later measurements share one pass."""
        if self._evaluation_dataset is None:
            self._evaluation_dataset = self._build_evaluation_dataset()
        return self._evaluation_dataset

    def _build_evaluation_dataset(self) -> Dataset:
        dataset, parameterization = self.dataset, self.parameterization
        is_dense_linear = parameterization.term_model is None and dataset.matrix_type in DENSE_MATRIX_TYPES
        is_narrow = dataset.n_features + dataset.n_targets <= min(MAX_GRAM_COLUMNS, dataset.n_samples // 2)
        is_compressible = self.is_least_squares and is_dense_linear and is_narrow
        # A batch solver on whitened features has found the optimum already.
        is_solved = self.options.has_automatic_lr and self.options.method == "batch" and parameterization.is_whitened
        if dataset.is_streamed_on_any_rank() and is_compressible and not is_solved:
            return compress_to_moments(dataset, self.training_problem.weight_sum)
        return dataset

    @cached_property
    def evaluation_problem(self) -> Problem:
        """`problem` on `evaluation_dataset`."""
        if self.evaluation_dataset is self.dataset:
            return self.problem
        return self.build_float64_problem(self.evaluation_dataset)

    def build_float64_problem(self, dataset: Dataset) -> Problem:
        """Return the run's objective on `dataset`, without any copy that was made for training."""
        term_problem = self.parameterization.build_term_problem(dataset)
        return self.parameterization.apply_preconditioner(term_problem).with_dtype(torch.float64)

    @property
    def optimum(self) -> Optimum | None:
        """The minimizer of the objective, found on first use; None for a loss that has no optimality certificate."""
        if self.known_optimum is None and has_certificate(self.problem):
            self.known_optimum = self._find_optimum()
        return self.known_optimum

    def _find_optimum(self) -> Optimum:
        has_automatic_preconditioner = self.options.has_automatic_lr and self.options.precondition == "auto"
        if has_automatic_preconditioner and (self.problem.is_whitened or not self.problem.is_smooth):
            return find_optimum(self.engine, self.parameterization, self.evaluation_problem, self.dataset.dtype)
        return self.solve_problem(precondition="auto")

    def solve_problem(self, precondition: str) -> Optimum:
        """Minimize the objective by a batch solver, with a new preconditioner of the kind `precondition`."""
        options = self.options.model_copy(update={"lr": "auto", "method": "batch", "precondition": precondition})
        parameterization, problem = parameterize_problem(self.evaluation_dataset, options, self.objective)
        return find_optimum(self.engine, parameterization, problem, self.dataset.dtype)

    def needs_float64_copy(self) -> bool:
        """Return whether SGD with lr="auto" would use a whitened float32 copy whose rounding affects the loss."""
        training_dataset = self.training_problem.dataset
        is_float32_copy = training_dataset.dtype == torch.float32 and training_dataset is not self.dataset
        if not (self.options.has_automatic_lr and self.options.method != "batch" and is_float32_copy and self.optimum):
            return False
        return bool(self.optimum.estimate_float32_rounding().max() > MAX_LOSS_ROUNDING * self.tolerance)

    def compute_excess(self, trajectory: Trajectory) -> ndarray:
        """Return the relative suboptimality, of shape (n_points, n_targets); NaN where it is unknown."""
        optimum, parameterization = self.optimum, self.parameterization
        if optimum is None or np.count_nonzero(optimum.parameterization.target_unit != parameterization.target_unit):
            return np.full(trajectory.loss.shape, np.nan)
        is_comparable = parameterization.dtype == torch.float64 and self.evaluation_dataset is self.dataset
        loss = trajectory.loss if is_comparable else passes.compute_losses(self.evaluation_problem, trajectory.phi)
        gap = loss - optimum.loss
        is_loss_imprecise = optimum.loss_rounding > MAX_LOSS_ROUNDING * self.tolerance * optimum.reference_loss
        unresolved_mask = is_loss_imprecise & (gap < optimum.loss_rounding / MAX_LOSS_ROUNDING)
        if unresolved_mask.any():
            unresolved_mask &= (trajectory.phi != self.optimal_phi).any(1)
            for index in np.flatnonzero(unresolved_mask.any(1)):
                gradient_gap = self._compute_gap_from_gradient(trajectory.phi[index])
                gap[index] = np.where(unresolved_mask[index], gradient_gap, gap[index])
        return optimum.compute_excess(gap, parameterization.dtype)

    @cached_property
    def optimal_phi(self) -> ndarray:
        """The optimum in the run's parameterization."""
        assert self.optimum is not None
        if self.optimum.parameterization is self.parameterization:
            return self.optimum.phi
        return self.parameterization.to_phi(self.optimum.theta)

    def _compute_gap_from_gradient(self, phi: ndarray) -> ndarray:
        """Bound the optimality gap by convexity: f(φ) − f(φ*) ≤ ∇f(φ)·(φ − φ*)."""
        problem, optimal_phi = self.evaluation_problem, self.optimal_phi
        _, gradient = self.engine.create_for_problem(problem, phi.shape[1]).compute_gradient(phi)
        linear_gap = problem.share_among_columns((gradient * (phi - optimal_phi)).sum(0))
        if problem.is_smooth:
            return linear_gap / 2 if problem.loss.quadratic else linear_gap
        # The gradient includes the smooth part of the penalty.
        decay = 0 if problem.decay is None else problem.decay
        ridge_gap = problem.share_among_columns((decay * (phi**2 - optimal_phi**2)).sum(0) / 2)
        return linear_gap + problem.compute_penalty(phi) - problem.compute_penalty(optimal_phi) - ridge_gap

    def compute_mse(self, point: Trajectory) -> ndarray:
        """Return the MSE of the predictions per target, in the solver's units. Least squares needs no pass."""
        problem, phi, loss = self.problem, point.phi[0], point.loss[0]
        if self.is_least_squares:
            penalty = problem.compute_penalty(phi)
            if (penalty <= MAX_PENALTY_FRACTION * loss).all():
                return 2 * (loss - penalty) / problem.curvature
        return passes.compute_unpenalized_loss(replace(self.evaluation_problem, loss=MSE()), phi)

    @cached_property
    def target_statistics(self) -> ColumnStatistics:
        """The statistics of y, in the solver's units."""
        is_cheap = self._evaluation_dataset is not None or self.dataset.n_features <= CHEAP_GRAM_COLUMNS
        return compute_target_statistics(self.evaluation_problem if is_cheap else self.problem)

    @cached_property
    def sample_count(self) -> float:
        """The number of rows with a positive weight; with `frequency_weights`, the sum of the weights."""
        if self.options.frequency_weights:
            return self.training_problem.weight_sum
        if not self.dataset.is_weighted:
            return self.dataset.n_samples

        def count_weighted_rows(block: Block) -> torch.Tensor:
            assert block.weight is not None
            return block.weight.count_nonzero().double()[None]

        return float(self.dataset.reduce_chunks(count_weighted_rows, parallel=False)[0])

    def select_output_dtype(self, point: Trajectory) -> torch.dtype:
        """Return the dtype in which to report θ: that of X, unless rounding to float32 could lose the fit."""
        parameterization, phi = self.parameterization, point.phi[0]
        if self.dataset.dtype == torch.float64 or parameterization.dtype == torch.float32:
            return self.dataset.dtype
        if isinstance(parameterization.loss, GlmLoss):  # the change of z that would double the loss
            residual = np.sqrt(2 * point.loss[0] / estimate_mean_curvature(self.problem, phi))
            max_term_rms = MAX_RELATIVE_CHANGE_SMOOTH * residual / UNIT_ROUNDOFF
        elif parameterization.loss.is_residual_based:
            max_term_rms = self._compute_max_term_rms(point)
        else:  # there is no residual to compare the rounding error with
            return parameterization.dtype
        if is_float32_sufficient(parameterization, phi, self.dataset, self.training_problem.dataset, max_term_rms):
            return torch.float32
        return torch.float64

    def _compute_max_term_rms(self, point: Trajectory) -> ndarray:
        if self.is_least_squares:
            residual = np.sqrt(self.compute_mse(point))
        else:
            residual = compute_median_residual(self.problem, point.phi[0])
        is_exact_fit = self.optimum.is_exact_fit if self.options.has_automatic_lr and self.optimum else False
        return compute_max_term_rms(residual, self.target_statistics, self.problem.loss.is_smooth, is_exact_fit)
