"""Whether a θ that was trained in float64 on float32 data can be rounded to float32 without losing the fit."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray

from torch_gd.data.dataset import Dataset
from torch_gd.model.hypotheses import Polynomial
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.statistics import EPS32, ColumnStatistics
from torch_gd.system.devices import to_host

UNIT_ROUNDOFF = EPS32 / 2
# The largest change of the predictions that rounding θ may cause, as a fraction of a typical residual.
MAX_RELATIVE_CHANGE_SMOOTH = 3e-4  # a smooth loss grows with the square of the change
MAX_RELATIVE_CHANGE_NONSMOOTH = 3e-6  # a non-smooth loss grows in proportion to it
MAX_CANCELLATION = 1e3  # for an exact fit: the RMS of the terms, divided by the standard deviation of y
SAMPLE_ROW_COUNT = 64


def compute_max_term_rms(
    residual: ndarray, target_statistics: ColumnStatistics, is_smooth: bool, is_exact_fit: ndarray | bool
) -> ndarray:
    """Return, per target, the largest RMS of the terms θⱼxⱼ at which their float32 rounding is negligible."""
    is_exact_fit = is_exact_fit | (residual <= EPS32 * target_statistics.rms)
    target_scale = np.where(target_statistics.std > 0, target_statistics.std, target_statistics.rms)
    max_relative_change = MAX_RELATIVE_CHANGE_SMOOTH if is_smooth else MAX_RELATIVE_CHANGE_NONSMOOTH
    return np.where(is_exact_fit, MAX_CANCELLATION * target_scale, max_relative_change * residual / UNIT_ROUNDOFF)


def is_float32_sufficient(
    parameterization: Parameterization, phi: ndarray, dataset: Dataset, term_dataset: Dataset, max_term_rms: ndarray
) -> bool:
    """Return whether θ is within `max_term_rms`. `dataset` has the raw inputs, and `term_dataset` their terms."""
    for theta, term_rms in _iterate_representations(parameterization, phi, dataset, term_dataset):
        column_rms = np.concatenate([np.ones(int(parameterization.options.intercept)), term_rms])
        scaled_error = abs(theta.astype(np.float32) - theta) / UNIT_ROUNDOFF  # exceeds |θ| on overflow or underflow
        total_rms = np.hypot.reduce(np.maximum(abs(theta), scaled_error) * column_rms[:, None])
        if not (total_rms <= max_term_rms * parameterization.target_unit).all():
            return False
    return True


def _iterate_representations(
    parameterization: Parameterization, phi: ndarray, dataset: Dataset, term_dataset: Dataset
) -> Iterator[tuple[ndarray, ndarray]]:
    """Yield θ as the model stores it and as it is reported, each with the RMS of the terms that it multiplies."""
    statistics, model = parameterization.analysis.statistics, parameterization.term_model
    yield parameterization.to_model_theta(phi), statistics.rms if statistics else _estimate_column_rms(term_dataset)
    if isinstance(model, Polynomial) and parameterization.power_matrix is not None:
        column_rms = _estimate_column_rms(dataset)
        monomial_rms = np.array([column_rms[list(factors)].prod() for factors in model.products.factors])
        yield parameterization.to_theta(phi), monomial_rms


def _estimate_column_rms(dataset: Dataset) -> ndarray:
    X = dataset.sample_evenly(SAMPLE_ROW_COUNT).X
    scale = torch.ones(X.shape[1], dtype=torch.float64)
    moment_sums = X.to(scale.dtype, scale.device).sum_moments(torch.zeros_like(scale), scale, None)
    return np.sqrt(to_host(moment_sums)[1] / len(X))
