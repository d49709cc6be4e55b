"""The training statistics of a model's terms, for standardized coefficients and for the effects of imputed inputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.model.hypotheses import Polynomial
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.statistics import compute_column_statistics
from torch_gd.results.evaluator import FitEvaluator


class StandardDeviations(NamedTuple):
    """Weighted standard deviations on the training rows. Without an intercept, they are root mean squares."""

    terms: ndarray  # of the terms that θ multiplies, without the constant
    targets: ndarray  # (n_targets,); 1 if the linear predictor is not on the scale of y


def measure_standard_deviations(evaluator: FitEvaluator) -> StandardDeviations:
    """Return the standard deviations, from the statistics of a preconditioner if it has them."""
    parameterization = evaluator.parameterization
    target_std = np.ones(evaluator.dataset.n_targets)
    if parameterization.loss.is_residual_based:
        target_std = evaluator.target_statistics.std * parameterization.target_unit
    for candidate in (parameterization, evaluator.known_optimum and evaluator.known_optimum.parameterization):
        if candidate and candidate.power_matrix is None and candidate.analysis.statistics:
            return StandardDeviations(candidate.analysis.statistics.std, target_std)

    dataset, model = evaluator.evaluation_dataset, parameterization.term_model
    if isinstance(model, Polynomial):  # θ multiplies the monomials, even if the model is in Newton's form
        model = Polynomial(
            model.features, model.degree, binary=model.products.binary, dtype=torch.float64, device=dataset.device
        )
    problem = replace(parameterization, term_model=model, dtype=torch.float64).build_term_problem(dataset)
    try:
        return StandardDeviations(compute_column_statistics(problem).std, target_std)
    except NonFiniteError:  # a monomial overflows
        return StandardDeviations(np.full(problem.dataset.n_features, np.nan), target_std)


def measure_moment_factor(evaluator: FitEvaluator) -> ndarray:
    """Return A such that AᵀA is the weighted mean of zzᵀ over the training rows z = [1, the model's own terms]."""
    problem = evaluator.parameterization.build_term_problem(evaluator.evaluation_dataset)
    statistics = compute_column_statistics(replace(problem, intercept=True, dtype=torch.float64), correlation=True)
    assert statistics.correlation is not None
    eigenvalues, eigenvectors = np.linalg.eigh(statistics.correlation)
    covariance_factor = np.sqrt(eigenvalues.clip(min=0))[:, None] * eigenvectors.T * statistics.std
    return np.vstack([np.r_[1.0, statistics.mean], np.pad(covariance_factor, [(0, 0), (1, 0)])])
