"""The passes and the linear algebra behind standard errors.

Each `problem` here is unpenalized, in float64, and whitened: z is a row of its design, whose Gram matrix is about the
identity. A `factor` F is a square root of a covariance FFᵀ.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends import passes
from torch_gd.data.dataset import Block
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.glm import GlmLoss
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.statistics import EPS
from torch_gd.results.prediction import split_block

MAX_DEFERRED_WHITENING_NORM = 100  # whitening a Gram matrix, in place of its rows, then loses at most four digits
MIN_NULL_STD = 1e-12  # the rounding error of a standardized row along a direction of the null space
MAX_NULL_VARIANCE_RATIO = 9  # for an identifiable coefficient, the ratio in `find_unidentifiable` is at most about 1
MAX_CONVERGED_STEP = 0.05  # a Newton step changes the linear predictor of a separated row by more
NULL_TOLERANCE = 1e-10  # a squared norm below this fraction of its maximum is rounding error
LEVERAGE_TOLERANCE = 1e-9  # a leverage within this distance of 1 is 1


def compute_whitened_gram(problem: Problem) -> ndarray:
    """Return the weighted mean of zzᵀ."""
    if problem.preconditioner is not None:
        standardized_problem, whitening = _split_whitening(problem)
        if np.linalg.norm(whitening, axis=0).max(initial=0) <= MAX_DEFERRED_WHITENING_NORM:
            return whitening.T @ passes.compute_gram(standardized_problem) @ whitening
    return passes.compute_gram(problem)


def compute_information(problem: Problem, phi: ndarray, is_observed: bool) -> ndarray:
    """Return the Hessian of the mean loss of one target at `phi` if `is_observed`, and else its expectation over y."""
    device_phi, loss = problem.to_tensor(phi), problem.loss
    assert isinstance(loss, GlmLoss)

    def reweight_rows(block: Block) -> Block:
        Z, y, weight = problem.build_design(block)
        z = Z @ device_phi
        curvature = loss.second_derivative(z, y if is_observed else loss.inverse_link(z))[:, 0]
        return Block(block.X, y, curvature if weight is None else torch.where(weight > 0, weight * curvature, 0))

    return compute_whitened_gram(replace(problem, dataset=problem.dataset.map_blocks(reweight_rows)))


def compute_mean_squared_derivative(problem: Problem, phi: ndarray) -> ndarray:
    """Return the weighted mean of the squared loss derivative. For the gamma loss, it is Pearson's χ² per row."""
    device_phi = problem.to_tensor(phi)

    def sum_chunk(block: Block) -> Tensor:
        Z, y, weight = problem.build_design(block)
        squares = problem.loss.derivative(Z @ device_phi, y) ** 2
        return squares.sum(0) if weight is None else weight[weight > 0] @ squares[weight > 0]

    return problem.dataset.reduce_chunks(sum_chunk, parallel=False) / problem.weight_sum


def factorize_inverse(matrix: ndarray) -> ndarray:
    """Return a factor of the inverse of a positive semidefinite `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, EPS * eigenvalues.max(initial=0)))


def compute_row_norms(factor: ndarray) -> ndarray:
    """Return the square roots of the diagonal of FFᵀ, without overflow."""
    return np.hypot.reduce(factor, axis=1, initial=0)


def to_theta_factor(parameterization: Parameterization, factor: ndarray) -> ndarray:
    """Convert a factor of the covariance of φ to one of θ, in the solver's unit of y."""
    assert parameterization.preconditioner is not None
    factor = parameterization.preconditioner.to_theta(factor, parameterization.options.intercept)
    return factor if parameterization.power_matrix is None else parameterization.power_matrix @ factor


def compute_sandwich_std_errors(
    parameterization: Parameterization, problem: Problem, phi: ndarray, factor: ndarray, uses_leverage: bool
) -> ndarray:
    """Return the HC0 standard errors of θ, or the HC3 ones if `uses_leverage`, of shape (n_params, n_targets).

    Each variance is Σ (influence · loss derivative)² over the rows, so no covariance matrix is formed per target.
    HC3 is NaN for a coefficient that depends on a row of leverage 1, whose residual is always 0.

    Args:
        parameterization, problem, phi: those of the optimum.
        factor: of the inverse of the Hessian of the mean loss. For least squares, the derivative is the residual.
        uses_leverage: whether to divide each residual by 1 − leverage.
    """
    theta_factor = to_theta_factor(parameterization, factor)
    row_norms = compute_row_norms(theta_factor)[:, None]
    standardized_problem, whitening = _split_whitening(problem)
    leverage_matrix = problem.to_tensor(whitening @ factor)
    influence_matrix = leverage_matrix @ problem.to_tensor((theta_factor / np.where(row_norms > 0, row_norms, 1)).T)
    coef = problem.to_tensor(whitening @ phi)
    has_frequencies = parameterization.options.frequency_weights

    def sum_rows(block: Block) -> Tensor:
        Z, y, weight = standardized_problem.build_design(block)
        row_fraction = (y.new_ones(len(y)) if weight is None else weight)[:, None] / problem.weight_sum
        # With frequency weights, a row is `weight` independent observations.
        observation_fraction = 1 / problem.weight_sum if has_frequencies else row_fraction
        derivatives = Z @ coef - y if problem.loss.quadratic else problem.loss.derivative(Z @ coef, y)
        is_interpolated = torch.zeros_like(row_fraction, dtype=torch.bool)
        if uses_leverage:
            complement = 1 - observation_fraction * (Z @ leverage_matrix).square().sum(1, keepdim=True)
            is_interpolated = complement.abs() < LEVERAGE_TOLERANCE
            derivatives = torch.where(is_interpolated, 0, derivatives / complement)
        squares = torch.cat([observation_fraction * derivatives**2, is_interpolated], 1)
        return (Z @ influence_matrix).square().T @ torch.where(row_fraction > 0, row_fraction * squares, 0)

    values_per_row = len(theta_factor) + phi.shape[1]
    sums = problem.dataset.reduce_chunks(
        lambda block: sum(map(sum_rows, split_block(block, values_per_row))), parallel=False
    )
    return np.where(sums[:, -1:] > LEVERAGE_TOLERANCE, np.nan, row_norms * np.sqrt(sums[:, :-1]))


def find_unidentifiable(parameterization: Parameterization, problem: Problem | None) -> ndarray:
    """Return the mask of the components of θ that change along a direction which whitening has discarded.

    The discarded directions are known only up to the rounding error of X. So a coefficient counts as changing if
    including them would multiply its variance. `problem` is needed unless only constant columns were discarded.
    """
    whitener, intercept = parameterization.preconditioner, parameterization.options.intercept
    assert whitener is not None
    is_constant = whitener.scale == 0
    null_space = np.eye(len(is_constant))[:, is_constant]
    if problem is not None:
        kept = whitener.whitening_matrix[~is_constant]
        discarded = np.zeros((len(is_constant), len(kept) - kept.shape[1]))
        discarded[~is_constant] = np.linalg.qr(kept / np.linalg.norm(kept, axis=0), "complete").Q[:, kept.shape[1] :]
        gram = passes.compute_gram(replace(problem, preconditioner=replace(whitener, whitening_matrix=discarded)))
        covariance = gram[intercept:, intercept:] + MIN_NULL_STD**2 * np.eye(discarded.shape[1])
        null_space = np.c_[null_space, MIN_NULL_STD * discarded @ factorize_inverse(covariance)]

    scale = np.where(is_constant, 1 / np.where(whitener.shift == 0, 1, abs(whitener.shift)), whitener.scale)
    null_parameterization = replace(parameterization, preconditioner=Preconditioner(whitener.shift, scale))
    null_factor = to_theta_factor(null_parameterization, np.pad(null_space, [(int(intercept), 0), (0, 0)]))
    max_norms = np.sqrt(MAX_NULL_VARIANCE_RATIO) * MIN_NULL_STD * _compute_unit_norms(parameterization)
    return compute_row_norms(null_factor) > max_norms


def find_diverging(parameterization: Parameterization, problem: Problem, phi: ndarray, factor: ndarray) -> ndarray:
    """Return the mask of the components of θ that have no finite optimum, if the features separate some rows.

    However far descent has gone, a Newton step changes the linear predictor of those rows by about 1, and that of
    no other row. The other rows leave these components undetermined. `factor` is that of the inverse Hessian at `phi`.
    """
    newton_step = problem.to_tensor(factor @ (factor.T @ passes.compute_gradient(problem, phi)[1]))

    def exclude_separated_rows(block: Block) -> Block:
        Z, y, weight = problem.build_design(block)
        is_kept = ((Z @ newton_step)[:, 0].abs() <= MAX_CONVERGED_STEP).to(y.dtype)
        return Block(block.X, y, is_kept if weight is None else weight * is_kept)

    gram = compute_whitened_gram(replace(problem, dataset=problem.dataset.map_blocks(exclude_separated_rows)))
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    null_factor = to_theta_factor(parameterization, eigenvectors[:, eigenvalues < NULL_TOLERANCE])
    return compute_row_norms(null_factor) > np.sqrt(NULL_TOLERANCE) * _compute_unit_norms(parameterization)


def _compute_unit_norms(parameterization: Parameterization) -> ndarray:
    """Return the largest change of each component of θ that changes the linear predictor by 1 in root mean square."""
    assert parameterization.preconditioner is not None
    rank = parameterization.options.intercept + parameterization.preconditioner.n_outputs
    return compute_row_norms(to_theta_factor(parameterization, np.eye(rank)))


def _split_whitening(problem: Problem) -> tuple[Problem, ndarray]:
    """Return the problem on the standardized columns, and the matrix that whitens its design."""
    whitener, intercept = problem.preconditioner, problem.intercept
    assert whitener is not None
    whitening = np.pad(whitener.whitening_matrix, [(int(intercept), 0)] * 2)
    whitening[:intercept, :intercept] = 1
    return replace(problem, preconditioner=replace(whitener, whitening_matrix=None), is_whitened=False), whitening
