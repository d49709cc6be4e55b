"""Standard errors, p-values and confidence intervals, as statsmodels' `OLS`, `WLS` and `GLM` compute them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn, Self

import numpy as np
import torch
from numpy import ndarray

from torch_gd.errors import ConfigError
from torch_gd.model.glm import Gamma, Logistic, Poisson
from torch_gd.model.problem import Problem
from torch_gd.results import covariance
from torch_gd.results.evaluator import MAX_GRAM_COLUMNS, FitEvaluator
from torch_gd.solvers.certified import LARGE_PROBLEM_VALUES
from torch_gd.solvers.optimum import Optimum


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The sampling distribution of the unpenalized optimum.

    For least squares with noise of one variance, the coefficients of the model's own terms have the covariance
    noise_scale²·FFᵀ for each target, where F is `covariance_factor`. Prediction intervals use it for any `cov_type`.
    """

    optimal_theta: ndarray  # (n_params, n_targets), in the user's units
    std_errors: ndarray  # of `optimal_theta`; NaN for a coefficient that is not identifiable, or has no finite optimum
    covariance_factor: ndarray | None  # (n_params, rank); None except for least squares
    noise_scale: ndarray | None  # (n_targets,): the standard deviation of the residuals, divided by √sample_count
    degrees_of_freedom: float  # sample_count − rank
    sample_count: float
    is_at_optimum: bool = True  # whether the model's own θ is near `optimal_theta`
    use_t: bool = True  # whether p-values and confidence intervals use Student's t, and not the normal distribution

    def require_defined(self, quantity: str) -> Self:
        """Return this object. `UndefinedUncertainty` raises instead."""
        return self

    @property
    def has_prediction_intervals(self) -> bool:
        """Whether the classical prediction intervals of least squares apply to the model."""
        return self.covariance_factor is not None and self.is_at_optimum

    @property
    def has_invertible_factor(self) -> bool:
        """Whether `covariance_factor` exists and is square."""
        return self.covariance_factor is not None and len(set(self.covariance_factor.shape)) == 1

    @cached_property
    def inverse_covariance_factor(self) -> ndarray | None:
        """The inverse of `covariance_factor`, if it has one. With an intercept, it is a moment factor."""
        factor = self.covariance_factor
        if factor is None or not self.has_invertible_factor:
            return None
        row_norms = covariance.compute_row_norms(factor)
        return np.linalg.inv(factor / row_norms[:, None]) / row_norms

    def compute_p_values(self) -> ndarray:
        """Return the two-sided p-value of each coefficient against 0, of shape (n_params, n_targets)."""
        from scipy.special import ndtr, stdtr

        with np.errstate(all="ignore"):
            statistic = -abs(self.optimal_theta / self.std_errors)
        return 2 * (stdtr(self.degrees_of_freedom, statistic) if self.use_t else ndtr(statistic))

    def compute_confidence_intervals(self, level: float) -> ndarray:
        """Return the lower and the upper bounds, of shape (n_params, n_targets, 2)."""
        half_width = compute_critical_value(level, self.degrees_of_freedom if self.use_t else None) * self.std_errors
        return self.optimal_theta[..., None] + half_width[..., None] * [-1, 1]


@dataclass(frozen=True)
class UndefinedUncertainty:
    """The null object for a model that has no standard errors."""

    reason: str
    std_errors = None
    inverse_covariance_factor = None
    has_invertible_factor = False
    has_prediction_intervals = False

    def require_defined(self, quantity: str) -> NoReturn:
        """Raise a `ConfigError` that says why `quantity`, a plural noun, is not defined."""
        raise ConfigError(f"{quantity} are not defined: {self.reason}.")


OptionalUncertainty = Uncertainty | UndefinedUncertainty

NOT_STORED = UndefinedUncertainty("the model was saved without them. Resume its run, or train it again")


def validate_level(level: float) -> None:
    """Raise a `ConfigError` unless `level` is a coverage probability."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ConfigError(f"level cannot be {level!r}. It must be a number above 0 and below 1, such as 0.95.")


def compute_critical_value(level: float, degrees_of_freedom: float | None) -> float:
    """Return the quantile for a two-sided interval: of Student's t, or of the normal distribution for None."""
    from scipy.special import ndtri, stdtrit

    validate_level(level)
    probability = (1 + level) / 2
    return float(ndtri(probability) if degrees_of_freedom is None else stdtrit(degrees_of_freedom, probability))


def get_unsupported_reason(evaluator: FitEvaluator | None) -> str | None:
    """Return why this kind of model has no standard errors, whatever the data; None if it may have them."""
    if evaluator is None:
        return "a custom module or loss function has no known optimum"
    parameterization, loss = evaluator.parameterization, evaluator.parameterization.loss
    if not (evaluator.is_least_squares or isinstance(loss, Logistic | Poisson | Gamma)):
        return f"they require a squared loss, or loss=logistic, poisson or gamma, not {loss}"
    if parameterization.penalty:
        return "a penalty biases the coefficients"
    if parameterization.n_params > MAX_GRAM_COLUMNS:
        return f"the model has {parameterization.n_params:,} terms, and the limit is {MAX_GRAM_COLUMNS:,}"
    return None


def estimate_uncertainty(evaluator: FitEvaluator) -> OptionalUncertainty:
    """Return the uncertainty of the optimal θ for the option `cov_type`, given no `get_unsupported_reason`."""
    optimum = evaluator.optimum
    if optimum is not None and not optimum.parameterization.is_whitened:
        optimum = evaluator.solve_problem(precondition="whiten")
    if optimum is not None and evaluator.sample_count <= optimum.problem.n_params:
        return UndefinedUncertainty("there are no more rows than terms")
    if optimum is None or np.isnan(optimum.gap).any():
        return UndefinedUncertainty("the optimum could not be found")
    if optimum.is_unattained and (optimum.loss * evaluator.dataset.n_samples < np.log(2)).all():
        return UndefinedUncertainty("the features separate all rows, so the loss has no minimum")

    uncertainty = (_estimate_least_squares if evaluator.is_least_squares else _estimate_glm)(evaluator, optimum)
    whitener = optimum.parameterization.preconditioner
    assert whitener is not None
    if optimum.problem.n_params == optimum.parameterization.n_params:
        return uncertainty
    is_collinear = whitener.n_outputs < np.count_nonzero(whitener.scale)
    row_problem = _build_row_problem(evaluator, optimum) if is_collinear else None
    unidentifiable_mask = covariance.find_unidentifiable(optimum.parameterization, row_problem)
    return replace(uncertainty, std_errors=np.where(unidentifiable_mask[:, None], np.nan, uncertainty.std_errors))


def _estimate_least_squares(evaluator: FitEvaluator, optimum: Optimum) -> Uncertainty:
    parameterization, cov_type, sample_count = (
        optimum.parameterization,
        evaluator.options.cov_type,
        evaluator.sample_count,
    )
    assert parameterization.preconditioner is not None
    is_robust = cov_type != "nonrobust"
    problem = _build_row_problem(evaluator, optimum) if is_robust else optimum.problem
    # The Gram matrix is the identity up to about 1e-8. On large data, only leverages need the last digits.
    is_large = problem.dataset.n_samples * problem.n_params > LARGE_PROBLEM_VALUES
    is_approximate = parameterization.analysis.is_approximate and problem.preconditioner is not None
    factor = np.eye(problem.n_params)
    if is_approximate or cov_type == "HC3" or not is_large:
        factor = covariance.factorize_inverse(covariance.compute_whitened_gram(problem))
    theta_factor = covariance.to_theta_factor(parameterization, factor)

    degrees_of_freedom = sample_count - problem.n_params
    mse = 2 * np.maximum(optimum.loss, 0) / problem.curvature
    noise_scale = np.sqrt(mse / degrees_of_freedom) * parameterization.target_unit
    if is_robust:
        std_errors = covariance.compute_sandwich_std_errors(
            parameterization, problem, optimum.phi, factor, uses_leverage=cov_type == "HC3"
        )
        correction = np.sqrt(sample_count / degrees_of_freedom) if cov_type == "HC1" else 1
        std_errors *= correction * parameterization.target_unit
    else:
        std_errors = np.outer(covariance.compute_row_norms(theta_factor), noise_scale)
    term_factor = theta_factor
    if evaluator.parameterization.power_matrix is not None:  # the trained model's terms are in Newton's form
        term_factor = parameterization.preconditioner.to_theta(factor, problem.intercept)
    return Uncertainty(
        optimum.theta, std_errors, term_factor, noise_scale, degrees_of_freedom, sample_count, use_t=not is_robust
    )


def _estimate_glm(evaluator: FitEvaluator, optimum: Optimum) -> Uncertainty:
    """Use the expected information, or a sandwich around the observed one, which statsmodels does not correct."""
    parameterization, all_targets_problem = optimum.parameterization, _build_row_problem(evaluator, optimum)
    is_robust = evaluator.options.cov_type != "nonrobust"
    degrees_of_freedom = evaluator.sample_count - all_targets_problem.n_params
    std_errors = np.empty_like(optimum.theta)
    for target in range(std_errors.shape[1]):
        problem, phi = all_targets_problem.select_target(target), optimum.phi[:, [target]]
        factor = covariance.factorize_inverse(covariance.compute_information(problem, phi, is_observed=is_robust))
        if is_robust:
            values = covariance.compute_sandwich_std_errors(parameterization, problem, phi, factor, uses_leverage=False)
        else:
            variance = 1 / problem.weight_sum
            if isinstance(problem.loss, Gamma):  # the only one whose dispersion is not 1
                variance = covariance.compute_mean_squared_derivative(problem, phi)[0] / degrees_of_freedom
            values = np.sqrt(variance) * covariance.compute_row_norms(
                covariance.to_theta_factor(parameterization, factor)
            )
        std_errors[:, target] = values.ravel()
        if np.isinf(optimum.gap[target]):
            std_errors[covariance.find_diverging(parameterization, problem, phi, factor), target] = np.nan
    return Uncertainty(optimum.theta, std_errors, None, None, degrees_of_freedom, evaluator.sample_count, use_t=False)


def _build_row_problem(evaluator: FitEvaluator, optimum: Optimum) -> Problem:
    """Return the optimum's problem on the training rows, and not on their moments or on a whitened copy."""
    if optimum.problem.preconditioner is not None and evaluator.evaluation_dataset is evaluator.dataset:
        return optimum.problem.with_dtype(torch.float64)
    parameterization = optimum.parameterization
    term_problem = parameterization.build_term_problem(evaluator.dataset)
    return parameterization.apply_preconditioner(term_problem).with_dtype(torch.float64)
