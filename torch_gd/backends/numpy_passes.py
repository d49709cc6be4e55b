"""The back end for passes over small dense data. It compiles nothing, so a first fit starts at once.

The size of the data selects it, and never the contents of Numba's cache, so results are reproducible.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends.numba.dense import NumbaDenseBackend
from torch_gd.backends.numba.packing import convert_to_shifted_theta, precondition_gradient
from torch_gd.backends.reference import ReferenceBackend, get_unsupported_loss_reason
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.model.elementwise import Formula, translate_formula
from torch_gd.model.hypotheses import Polynomial
from torch_gd.model.problem import Problem, stack_as_columns
from torch_gd.system.devices import CPU, NUMPY_DTYPES
from torch_gd.system.limits import get_limits

MAX_PREDICTIONS = 2**17  # for the losses at more points, the compiled kernel is several times faster

_ELEMENTWISE_FUNCTIONS = {
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),  # np.clip has a larger fixed cost
    "where": np.where,
    "sign": np.sign,
    "absolute": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
}


class NumpyBackend(ReferenceBackend):
    """It computes in float64, whatever the dtype of the problem."""

    name = "numpy"
    description = "NumPy operations on small data"
    value_seconds = NumbaDenseBackend.value_seconds

    def get_unsupported_reason(self, problem: Problem, steps: bool) -> str | None:
        if steps:
            return "it implements only passes"
        if not is_small_on_cpu(problem.dataset) or problem.dataset.matrix_type is not DenseMatrix:
            return "it is for small dense data on the CPU"
        return get_unsupported_loss_reason(problem)

    def sum_gradient(self, problem: Problem, theta: ndarray) -> ndarray:
        shifted_theta = convert_to_shifted_theta(problem, theta)

        def sum_chunk(block: Block) -> ndarray:
            Z, y = _build_shifted_design(problem, block.X), block.y.numpy()
            prediction = Z @ shifted_theta
            values = _evaluate_formula(problem, problem.loss.value, prediction, y, block.weight)
            derivatives = _evaluate_formula(problem, problem.loss.derivative, prediction, y, block.weight)
            return np.concatenate([values.sum(0, keepdims=True), Z.T @ derivatives])

        sums = problem.dataset.reduce_chunks(sum_chunk)
        return np.concatenate([sums[:1], precondition_gradient(problem, sums[1:])])

    def sum_losses(self, problem: Problem, thetas: ndarray) -> ndarray:
        if len(thetas) * thetas.shape[2] * problem.dataset.n_samples > MAX_PREDICTIONS:
            return NumbaDenseBackend().sum_losses(problem, thetas)
        shifted_thetas = convert_to_shifted_theta(problem, stack_as_columns(thetas))

        def sum_chunk(block: Block) -> ndarray:
            prediction, y = _build_shifted_design(problem, block.X) @ shifted_thetas, block.y.numpy()
            y = y if y.shape[1] == 1 else np.tile(y, len(thetas))
            return _evaluate_formula(problem, problem.loss.value, prediction, y, block.weight).sum(0)

        return problem.dataset.reduce_chunks(sum_chunk).reshape(len(thetas), -1)

    def sum_gram(self, problem: Problem) -> ndarray:
        return self._sum_gram(problem, n_targets=0)

    def sum_gram_with_targets(self, problem: Problem) -> ndarray:
        return self._sum_gram(problem, problem.dataset.n_targets)

    def _sum_gram(self, problem: Problem, n_targets: int) -> ndarray:
        def sum_chunk(block: Block) -> ndarray:
            ones = np.ones((len(block.X), int(problem.intercept)))
            Z = np.concatenate([ones, _transform_features(problem, block.X), block.y.numpy()[:, :n_targets]], axis=1)
            if block.weight is not None:
                Z *= np.sqrt(block.weight.numpy()[:, None], dtype=np.float64)
            return Z.T @ Z

        return problem.dataset.reduce_chunks(sum_chunk)

    def sum_moments(self, problem: Problem) -> ndarray:
        def sum_chunk(block: Block) -> ndarray:
            Z = _transform_features(problem, block.X)
            weighted = Z if block.weight is None else Z * block.weight.numpy()[:, None]
            return np.array([weighted.sum(0), (weighted * Z).sum(0)])

        return problem.dataset.reduce_chunks(sum_chunk)

    def transform_features(self, problem: Problem, X: Matrix) -> Tensor:
        return torch.from_numpy(_transform_features(problem, X).astype(NUMPY_DTYPES[problem.dtype], copy=False))


def is_small_on_cpu(dataset: Dataset) -> bool:
    """Return whether a pass over `dataset` in NumPy takes about as long as the setup of a compiled one."""
    value_count = dataset.n_samples * (max(dataset.n_features, dataset.values_per_row) + dataset.n_targets)
    return value_count <= get_limits().max_uncompiled_values and dataset.device == CPU


def expand_small_polynomial(model: Polynomial, X: Tensor) -> Tensor:
    """Return the same as `numba.expansion.expand_polynomial`."""
    center, inverse_scale, values = model.centre.numpy(), 1 / model.scale.numpy(), X.numpy()
    terms = np.empty((len(X), len(model.products.recurrence)), center.dtype)
    for term, (parent_term, column, power) in enumerate(model.products.recurrence.tolist()):
        terms[:, term] = (values[:, column] - center[power, column]) * inverse_scale[power, column]
        if parent_term >= 0:
            terms[:, term] *= terms[:, parent_term]
    return torch.from_numpy(terms)


def _build_shifted_design(problem: Problem, X: Matrix) -> ndarray:
    """Return X − shift, preceded by the column of ones if there is an intercept."""
    first_feature = int(problem.intercept)
    Z = np.ones((first_feature + X.shape[1], len(X))).T  # column-major, so that NumPy's inner loops are long
    Z[:, first_feature:] = X.to_dense().numpy()
    if problem.preconditioner:
        Z[:, first_feature:] -= problem.preconditioner.shift
    return Z


def _transform_features(problem: Problem, X: Matrix) -> ndarray:
    values = X.to_dense().numpy().astype(np.float64, copy=False)
    return problem.preconditioner.transform_features(values) if problem.preconditioner else values


def _evaluate_formula(
    problem: Problem, formula: Formula, prediction: ndarray, y: ndarray, weight: Tensor | None
) -> ndarray:
    """Return the loss's `value` or `derivative` of each prediction, times the weight of its row."""
    loss = problem.loss
    arguments = (prediction - y,) if loss.is_residual_based else (prediction, y.astype(np.float64, copy=False))
    values = _translate_to_numpy(formula)(*arguments, *loss.parameters)
    return values if weight is None else values * weight.numpy()[:, None]


@lru_cache
def _translate_to_numpy(formula: Formula) -> Any:
    return translate_formula(formula, _ELEMENTWISE_FUNCTIONS)
