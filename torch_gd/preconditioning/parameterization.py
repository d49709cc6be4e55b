"""`Parameterization`: from a dataset to the problem that the solver sees, and from its solution back to θ."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends import passes
from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.data.sparse import SparseMatrix
from torch_gd.model.hypotheses import Linear
from torch_gd.model.losses import PointwiseLoss
from torch_gd.model.penalties import Penalty
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import sum_weights
from torch_gd.preconditioning.collinearity import Collinearity
from torch_gd.preconditioning.statistics import ColumnStatistics
from torch_gd.preconditioning.terms import expand_terms
from torch_gd.system.devices import NUMPY_DTYPES, from_host

MAX_SPARSE_MEAN_TO_STD = 30  # a sparse column with a larger ratio has almost no zeros, and is stored densely


@dataclass(eq=False)
class FeatureAnalysis:
    """What was measured about the features to build the preconditioner."""

    statistics: ColumnStatistics | None = None  # None without a preconditioner
    collinearity: Collinearity = field(default_factory=Collinearity)  # deferred whitening sets it during the run
    is_approximate: bool = False  # the Gram matrix was summed in float32, so whitening is accurate to three digits
    defers_whitening: bool = False  # the features are only standardized, and are whitened if the solver is slow


@dataclass(frozen=True, eq=False)
class Parameterization:
    """The map from features to the hypothesis's terms to preconditioned columns. It has no reference to the data.

    The solver's parameters on the preconditioned columns are φ, and the user's are θ. Both have one column per
    target, and most methods also accept a stack with a leading axis of points.
    """

    options: Options
    loss: PointwiseLoss
    n_features: int
    n_targets: int
    dtype: torch.dtype  # of φ
    term_model: Linear | None = None  # a `Polynomial` or a `FeatureMapModel`; None for the raw features
    power_matrix: ndarray | None = None  # converts the coefficients of a polynomial in Newton's form to θ
    preconditioner: Preconditioner | None = None
    penalty: Penalty | None = None  # on φ
    target_shift: Any = 0.0  # the solver fits (y − target_shift) / target_unit
    target_unit: Any = 1.0
    analysis: FeatureAnalysis = field(default_factory=FeatureAnalysis)

    @property
    def is_whitened(self) -> bool:
        """Whether the Hessian of a quadratic loss in φ is a multiple of the identity."""
        return self.preconditioner is not None and self.preconditioner.whitens_all_columns

    @property
    def penalizes_centered_terms(self) -> bool:
        """Whether a polynomial's penalty acts on the coefficients of products of centered columns."""
        return self.options.standardize_penalty == "centered" and self.options.intercept

    @property
    def penalizes_monomials(self) -> bool:
        """Whether the penalty acts on the coefficients that `power_matrix` gives, instead of the model's own."""
        return self.power_matrix is not None and not self.penalizes_centered_terms

    @property
    def n_params(self) -> int:
        """The length of θ."""
        return self.options.intercept + (self.n_features if self.term_model is None else len(self.term_model.weight))

    @cached_property
    def transforms_targets(self) -> bool:
        """Whether the solver fits a shifted or rescaled y."""
        return bool(np.count_nonzero(self.target_unit != 1) or np.count_nonzero(self.target_shift))

    def build_problem(self, dataset: Dataset, float64_copy: bool = False) -> Problem:
        """Return the problem in φ for any dataset with the training columns. See `build_training_problem`."""
        return self.build_training_problem(self.build_term_problem(dataset), float64_copy)

    def build_term_problem(self, dataset: Dataset) -> Problem:
        """Return the problem on the hypothesis's terms, without the preconditioner and the penalty."""
        options = self.options
        weight_sum = sum_weights(dataset)
        if self.transforms_targets:
            dataset = dataset.map_targets(
                lambda y: (y - y.new_tensor(self.target_shift)) / y.new_tensor(self.target_unit)
            )
        if self.term_model is not None:
            dataset = expand_terms(dataset, self.term_model, self.dtype, options.kernel)
        return Problem(dataset, self.loss, options.intercept, self.dtype, weight_sum, options.kernel)

    def apply_preconditioner(self, problem: Problem) -> Problem:
        """Add the preconditioner and the penalty to the result of `build_term_problem`."""
        dataset, preconditioner = problem.dataset, self.preconditioner
        if preconditioner is None and self.penalty is None:
            return problem
        if dataset.matrix_type is SparseMatrix and preconditioner is not None:
            # Sparse columns are centered after each product, so a large mean would cause cancellation.
            columns = np.flatnonzero(abs(preconditioner.shift * preconditioner.scale) > MAX_SPARSE_MEAN_TO_STD)
            if len(columns):
                dataset = dataset.map_features(partial(_densify_columns, problem.to_tensor(columns)), dataset.dtype)
        return replace(
            problem, dataset=dataset, preconditioner=preconditioner, penalty=self.penalty, is_whitened=self.is_whitened
        )

    def build_training_problem(self, problem: Problem, float64_copy: bool = False) -> Problem:
        """Like `apply_preconditioner`, but stochastic methods get whitened rows, so that no step has to whiten.

        The whitened copy has the dtype of the data, or float64 with `float64_copy`.
        """
        problem = self.apply_preconditioner(problem)
        has_whitening_matrix = self.preconditioner is not None and self.preconditioner.whitening_matrix is not None
        if not has_whitening_matrix or self.options.method == "batch":
            return problem
        dataset = problem.dataset
        if self.is_whitened:  # the copy is dense
            dataset = replace(dataset, values_per_row=dataset.n_features)
        transform = _transform_to_dense if self.is_whitened else _transform_to_sparse
        dtype = torch.float64 if float64_copy else dataset.dtype
        dataset = dataset.map_features(partial(transform, replace(problem, dtype=torch.float64)), dtype)
        return replace(problem, dataset=dataset, preconditioner=None)

    def compute_gradient_at_zero(self, curvature: float) -> tuple[ndarray, ndarray] | None:
        """Return a quadratic training loss and its gradient at φ = 0, or None without measured target moments."""
        statistics = self.analysis.statistics
        if self.preconditioner is None or statistics is None or statistics.targets is None:
            return None
        mean, mean_square, covariance = statistics.targets
        products = [mean[None][: self.options.intercept], self.preconditioner.transform_gradient(covariance)]
        return curvature * mean_square / 2, -curvature * np.concatenate(products)

    def to_theta(self, phi: ndarray) -> ndarray:
        """Convert φ to θ."""
        theta = self.to_model_theta(phi)
        return theta if self.power_matrix is None else self.power_matrix @ theta

    def to_total_loss(self, losses: ndarray) -> ndarray:
        """Convert losses of shape (n_points, n_targets) to the user's units, and sum them over the targets."""
        return (losses * self.target_unit * self.target_unit if self.transforms_targets else losses).sum(1)

    def to_model_theta(self, phi: ndarray) -> ndarray:
        """Convert φ to the parameters of the model, which differ from θ only for a polynomial in Newton's form."""
        theta = self.preconditioner.to_theta(phi, self.options.intercept) if self.preconditioner else phi
        if self.transforms_targets:
            theta = theta * self.target_unit
            theta[..., : self.options.intercept, :] += self.target_shift
        return theta

    def to_phi(self, theta: ndarray) -> ndarray:
        """Convert one θ of shape (n_params, n_targets) to φ."""
        if self.power_matrix is not None:
            theta = np.linalg.solve(self.power_matrix, theta)
        if self.transforms_targets:
            theta = theta / self.target_unit
            theta[: self.options.intercept] -= self.target_shift / self.target_unit
        return self.preconditioner.to_phi(theta, self.options.intercept) if self.preconditioner else theta

    def build_model(self, phi: ndarray, dtype: torch.dtype, device: torch.device) -> Linear:
        """Return the model that maps raw features to the predictions at `phi`."""
        theta = to_output_tensor(self.to_model_theta(phi), dtype, device)
        if self.term_model is None:
            return Linear(self.n_features, self.options.intercept, theta=theta)
        model = copy.deepcopy(self.term_model).to(device, dtype)
        model.load_theta(theta)
        return model


def to_output_tensor(theta: ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy θ, or a stack of them, to a tensor. The target axis is dropped if there is one target."""
    theta = theta[..., 0] if theta.shape[-1] == 1 else theta
    return from_host(theta.astype(NUMPY_DTYPES[dtype], order="C"), device)


def _densify_columns(columns: Tensor, X: Matrix) -> SparseMatrix:
    """Return X with `columns` added to its dense columns."""
    assert isinstance(X, SparseMatrix)
    columns = torch.cat([X.dense_columns, columns.to(X.device)]).unique()
    return X.replace_dense_columns(columns, X.select_columns(columns), X.dense_values.new_ones(X.n_features))


def _transform_to_dense(problem: Problem, X: Matrix) -> DenseMatrix:
    """Apply a preconditioner that whitens all columns."""
    return DenseMatrix(passes.transform_features(problem, X))


def _transform_to_sparse(problem: Problem, X: Matrix) -> SparseMatrix:
    """Apply a preconditioner that shifts only its `whitened_columns`, which preserves the sparsity of the others."""
    preconditioner = problem.device_preconditioner
    assert preconditioner is not None
    assert isinstance(X, SparseMatrix)
    columns = preconditioner.whitened_columns
    standardized = (X.select_columns(columns) - preconditioner.shift[columns]) * preconditioner.scale[columns]
    return X.replace_dense_columns(columns, standardized @ preconditioner.whitening_matrix, preconditioner.scale)
