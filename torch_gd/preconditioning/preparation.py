"""Derive the `Parameterization` of a run from its data and options: terms, then preconditioner, then penalty."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.errors import ConfigError, DataError
from torch_gd.model.hypotheses import FeatureMap, Polynomial
from torch_gd.model.losses import PointwiseLoss
from torch_gd.model.penalties import ElasticNet, Penalty, parse_strength
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_median_deviation
from torch_gd.preconditioning.checks import sum_weights
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.selection import get_precondition_mode, select_preconditioner
from torch_gd.preconditioning.statistics import ColumnStatistics, compute_column_statistics, round_up_to_power_of_two
from torch_gd.preconditioning.terms import build_mapped_model, build_polynomial, center_factors, convert_to_newton_form
from torch_gd.system.devices import to_host
from torch_gd.system.limits import get_limits

MIN_TARGET_MAGNITUDE = 1e-100  # below this, the squares of small residuals would underflow
MAX_TARGET_OFFSET = 1e3  # in median deviations; a target with a larger median is centered


@dataclass(frozen=True)
class Objective:
    """The parts of the objective that `Options` cannot express."""

    loss: PointwiseLoss
    feature_map: FeatureMap | None = None
    penalty: Penalty | None = None  # a custom penalty on the coefficients
    indicator_mask: ndarray | None = None  # marks the one-hot columns, which `standardize_penalty` does not scale


def parameterize_problem(dataset: Dataset, options: Options, objective: Objective) -> tuple[Parameterization, Problem]:
    """Return the parameterization of a run, and its training problem.

    Raises:
        ConfigError: if `precondition` or the hypothesis does not suit the penalty or the data.
        DataError: if a value or a weight is invalid.
    """
    mode = get_precondition_mode(options)
    is_smooth = _is_penalty_smooth(options, objective)
    if mode == "whiten" and not is_smooth:
        raise ConfigError(
            "precondition='whiten' cannot be combined with l1 or a custom penalty, which act on each coefficient "
            "separately. Use precondition=standardize."
        )
    for allow_newton_form in (is_smooth and mode in ("auto", "whiten"), False):
        parameterization = create_parameterization(dataset, options, objective, allow_newton_form)
        problem = parameterization.build_term_problem(dataset)
        float64_problem = problem.with_dtype(torch.float64)
        penalty_scales = None
        if np.any(options.l2) or not is_smooth:
            penalty_scales = _compute_penalty_scales(parameterization, dataset, float64_problem, objective)
        parameterization = add_preconditioner(parameterization, dataset, float64_problem, penalty_scales, objective)
        # In Newton's form, only whitening makes the penalty diagonal.
        if parameterization.is_whitened or not parameterization.penalizes_monomials:
            break
    return parameterization, parameterization.build_training_problem(problem)


def create_parameterization(
    dataset: Dataset, options: Options, objective: Objective, allow_newton_form: bool
) -> Parameterization:
    """Return the terms and the target scaling, without a preconditioner. A polynomial may use Newton's form."""
    # With lr="auto", float32 data is not converted, but φ and the sums are float64.
    dtype = torch.float64 if options.has_automatic_lr else torch.promote_types(dataset.dtype, dataset.target_dtype)
    parameterization = Parameterization(options, objective.loss, dataset.n_features, dataset.n_targets, dtype)
    if options.has_automatic_lr and dataset.target_dtype == torch.float64:
        parameterization = replace(parameterization, target_unit=_select_target_unit(dataset, options, objective))
    if (
        options.has_automatic_lr
        and options.intercept
        and objective.loss.is_residual_based
        and not objective.loss.quadratic
    ):
        parameterization = replace(parameterization, target_shift=_select_target_shift(dataset))
    n_outputs = objective.loss.count_outputs(dataset.n_targets)
    if objective.feature_map:
        mapped_model = build_mapped_model(dataset, objective.feature_map, options, n_outputs, dtype)
        return replace(parameterization, term_model=mapped_model)
    if options.degree == 1:
        return parameterization

    model = build_polynomial(dataset, options, n_outputs, dtype)
    is_centered = parameterization.penalizes_centered_terms
    if not (allow_newton_form or is_centered) or len(model.weight) > get_limits().max_whitened_columns:
        return replace(parameterization, term_model=model)
    if is_centered:
        problem = Problem(dataset, objective.loss, True, torch.float64, sum_weights(dataset), options.kernel)
        power_matrix = center_factors(model, compute_column_statistics(problem), objective.indicator_mask)
    else:
        power_matrix = convert_to_newton_form(model, dataset, options.intercept)
    return replace(parameterization, term_model=model, power_matrix=power_matrix)


def add_preconditioner(
    parameterization: Parameterization,
    dataset: Dataset,
    problem: Problem,
    penalty_scales: ndarray | None,
    objective: Objective,
    statistics: ColumnStatistics | None = None,
) -> Parameterization:
    """Return `parameterization` with a preconditioner, and with the penalty on φ.

    Args:
        parameterization: the result of `create_parameterization`.
        dataset: the raw data.
        problem: the float64 problem on the terms.
        penalty_scales: the factor on each coefficient inside the penalty; None without a penalty.
        objective: provides the custom penalty.
        statistics: those of the terms, if this is one of many fits on the same data. Wide data is then not whitened.
    """
    options = parameterization.options
    is_smooth = _is_penalty_smooth(options, objective)
    parameterization = select_preconditioner(parameterization, dataset, problem, penalty_scales, is_smooth, statistics)
    if penalty_scales is None or parameterization.penalty is not None:
        return parameterization
    # The columns were not whitened, so the penalty only needs rescaling.
    if parameterization.preconditioner is not None:
        penalty_scales = penalty_scales * parameterization.preconditioner.scale
    penalty = objective.penalty or ElasticNet(parse_strength(options.l1), parse_strength(options.l2))
    return replace(parameterization, penalty=penalty.rescale(np.r_[[0.0] * options.intercept, penalty_scales]))


def find_standardized_terms(parameterization: Parameterization, objective: Objective) -> ndarray:
    """Return a mask of the terms that `standardize_penalty` scales: all but one-hot columns and their products."""
    indicator_mask = objective.indicator_mask
    if indicator_mask is None or objective.feature_map:
        return np.ones(parameterization.n_params - parameterization.options.intercept, bool)
    if isinstance(model := parameterization.term_model, Polynomial):
        return np.array([not indicator_mask[list(term)].all() for term in model.products.factors])
    return ~indicator_mask


def _is_penalty_smooth(options: Options, objective: Objective) -> bool:
    return not (np.any(options.l1) or objective.penalty)


def _compute_penalty_scales(
    parameterization: Parameterization, dataset: Dataset, problem: Problem, objective: Objective
) -> ndarray:
    """Return the factor on each of the user's coefficients inside the penalty. `problem` is on the terms."""
    options = parameterization.options
    if options.standardize_penalty not in (True, "centered"):
        return np.ones(problem.dataset.n_features)
    if parameterization.penalizes_monomials:
        monomials = create_parameterization(dataset, options, objective, allow_newton_form=False)
        problem = replace(monomials.build_term_problem(dataset), dtype=torch.float64)
    std = compute_column_statistics(replace(problem, intercept=True)).std
    return np.where(find_standardized_terms(parameterization, objective) & (std > 0), std, 1.0)


def _select_target_shift(dataset: Dataset) -> ndarray:
    """Return the median of each target that is far from 0, where rounding would hide a loss's quadratic region."""
    y = to_host(dataset.sample.y)
    median = np.sort(y, axis=0)[len(y) // 2]
    return np.where(abs(median) > MAX_TARGET_OFFSET * compute_median_deviation(y), median, 0)


def _select_target_unit(dataset: Dataset, options: Options, objective: Objective) -> ndarray | float:
    """Return the divisor of each target that keeps its squared residuals from underflowing."""
    magnitude = np.abs(to_host(dataset.sample.y)).max(0)
    underflows = (magnitude > 0) & (magnitude < MIN_TARGET_MAGNITUDE)
    if not underflows.any():
        return 1.0
    if not objective.loss.quadratic or not _is_penalty_smooth(options, objective):  # θ is then not linear in y
        raise DataError(
            f"y has magnitude {magnitude[underflows][0]:.0e}, so its squares underflow. Express it in smaller units."
        )
    return np.where(underflows, round_up_to_power_of_two(magnitude), 1.0)
