"""Prediction intervals, classical or conformal, including the variance that imputed inputs add."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.errors import ConfigError, warn
from torch_gd.model.glm import Gamma, Poisson
from torch_gd.model.hypotheses import FeatureMapModel, Linear, Polynomial
from torch_gd.model.losses import LossFunction, PointwiseLoss
from torch_gd.model.polynomials import PolynomialTerms
from torch_gd.results.conformal import compute_conformal_quantile, compute_noise_scale
from torch_gd.results.diagnostics import Diagnostics, StoredDiagnostics
from torch_gd.results.inference import OptionalUncertainty, Uncertainty, compute_critical_value
from torch_gd.results.prediction import apply_inverse_link, has_identity_link, split_rows
from torch_gd.system.devices import from_host, to_host
from torch_gd.tables.encoding import Encoding


@torch.no_grad()
def compute_prediction_bounds(
    model: nn.Module,
    compute_z: Callable[[Matrix], Tensor],
    loss: PointwiseLoss | LossFunction | None,
    diagnostics: Diagnostics | StoredDiagnostics,
    X: Matrix,
    level: float,
    encoding: Encoding | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (prediction, lower, upper) on the scale of the training y, computed on the model's device.

    If `encoding` is given, X is on the host, and is encoded by `encoding.with_imputation_flags`.
    """
    uncertainty, device = diagnostics.uncertainty, next(model.parameters()).device
    is_classical = uncertainty.has_prediction_intervals
    values_per_row = X.shape[1] if encoding else X.values_per_row
    if isinstance(uncertainty, Uncertainty) and is_classical:
        critical_value = compute_critical_value(level, uncertainty.degrees_of_freedom)
        compute_prediction_std = _make_prediction_std_function(model, uncertainty, device)
        values_per_row = sum(uncertainty.optimal_theta.shape)
    elif diagnostics.held_out_residuals is not None:
        critical_value = compute_critical_value(level, None)
        quantile = from_host(compute_conformal_quantile(diagnostics.held_out_residuals, level), device)
    else:
        raise _make_undefined_error(uncertainty)
    host_model = copy.deepcopy(model).cpu() if encoding and device.type != "cpu" else model

    columns = []
    for chunk in split_rows(X, values_per_row, X.device if encoding else device):
        imputation_std = None
        if encoding is not None:
            values, imputed_mask = encoding.split_imputation_flags(to_host(chunk.to_dense()))
            chunk = DenseMatrix(torch.from_numpy(values).to(chunk.dtype))
            imputation_std = _estimate_imputation_std(host_model, diagnostics, encoding, values, imputed_mask)
        z = compute_z(chunk)
        prediction = apply_inverse_link(loss, z)
        if is_classical:
            half_width = critical_value * compute_prediction_std(chunk).view_as(z)
        else:
            half_width = (quantile * compute_noise_scale(loss, prediction)).expand_as(z)
        if imputation_std is not None:
            std = from_host(imputation_std, device).view_as(z)
            if not has_identity_link(loss):
                std = (apply_inverse_link(loss, z + std) - apply_inverse_link(loss, z - std)) / 2
            half_width = half_width.hypot(critical_value * std)
        half_width = half_width.to(z.dtype)
        columns.append((prediction, prediction - half_width, prediction + half_width))
    prediction, lower, upper = map(torch.cat, zip(*columns, strict=True))
    return prediction, lower.clamp(min=0) if isinstance(loss, Poisson | Gamma) else lower, upper


def _make_undefined_error(uncertainty: OptionalUncertainty) -> ConfigError:
    if not isinstance(uncertainty, Uncertainty):
        reason = uncertainty.reason
    elif uncertainty.covariance_factor is None:
        reason = "they require a squared loss"
    else:
        reason = "they are centered on the optimum, which this run has not reached. Fit without lr"
    return ConfigError(
        "The model has no held-out residuals for conformal prediction intervals: fit with validation_fraction=0.2, "
        f"validation_data or l2=cv. Classical intervals are not defined: {reason}."
    )


def _make_prediction_std_function(
    model: nn.Module, uncertainty: Uncertainty, device: torch.device
) -> Callable[[Matrix], Tensor]:
    """Return the function from X to the standard deviation of y − prediction, for rows of the mean training weight."""
    assert isinstance(model, Linear) and uncertainty.covariance_factor is not None
    assert uncertainty.noise_scale is not None
    factor, noise_scale = from_host(uncertainty.covariance_factor, device), from_host(uncertainty.noise_scale, device)
    intercept = int(model.bias is not None)

    def compute_prediction_std(X: Matrix) -> Tensor:
        terms = model.compute_terms(X.to_dense().to(model.weight)).double()
        leverage = (terms @ factor[intercept:] + factor[:intercept].sum(0)).square().sum(1, keepdim=True)
        return (uncertainty.sample_count + leverage).sqrt() * noise_scale

    return compute_prediction_std


def _estimate_imputation_std(
    model: nn.Module,
    diagnostics: Diagnostics | StoredDiagnostics,
    encoding: Encoding,
    X: ndarray,
    imputed_mask: ndarray,
) -> ndarray | None:
    """Return `_compute_effect_rms` for the rows of X; None if no input is imputed, or the moments are unknown."""
    row_mask = imputed_mask.any(1)
    if not row_mask.any():
        return None
    if not isinstance(model, Linear) or isinstance(model, FeatureMapModel):
        _report_unknown_effects("a feature_map or a custom module")
        return None
    coef = to_host(model.weight.detach()).reshape(len(model.weight), -1)
    moment_factor = diagnostics.moment_factor
    if moment_factor is None and model.bias is not None:
        moment_factor = diagnostics.uncertainty.inverse_covariance_factor
    if moment_factor is None:
        if type(model) is not Linear or diagnostics.standard_deviations is None:
            _report_unknown_effects("a polynomial of this size, or a model that was saved without them")
            return None
        # The columns are too many for a matrix of their moments, and are treated as uncorrelated.
        return np.sqrt(imputed_mask @ (coef * diagnostics.standard_deviations.terms[:, None]) ** 2)

    # An input is constant where its missing indicator is 1, so its effect is identified only where that is 0.
    X = X[row_mask]
    X[:, encoding.missing_indicator_indices] = 0
    products = model.products if isinstance(model, Polynomial) else PolynomialTerms(model.features, 1)
    term_values = to_host(model.compute_terms(torch.from_numpy(X).to(model.weight)))
    std = np.zeros((len(imputed_mask), coef.shape[1]))
    std[row_mask] = _compute_effect_rms(products, term_values, imputed_mask[row_mask], coef, moment_factor)
    return std


def _report_unknown_effects(cause: str) -> None:
    warn(
        "The intervals of rows with an imputed value or an unseen level are too narrow: the training "
        f"variances of the effects are not available for {cause}."
    )


def _compute_effect_rms(
    products: PolynomialTerms, term_values: ndarray, imputed_mask: ndarray, coef: ndarray, moment_factor: ndarray
) -> ndarray:
    """Return the RMS change of each prediction if its imputed inputs are drawn from the training rows, as (n, k).

    Each term is the product of two lower terms: one of the row's imputed inputs, and one of its observed inputs.
    Given the observed inputs, the prediction is linear in the former, whose training moments are known.

    Args:
        products: The model's terms; of degree 1 for a linear model.
        term_values: The terms at the imputed values, of shape (n, terms).
        imputed_mask: Which inputs are imputed, of shape (n, features).
        coef: The coefficients of the terms, of shape (terms, k).
        moment_factor: As `measure_moment_factor` defines it.
    """
    row_count = len(term_values)
    term_count = products.n_terms + 1  # index 0 is the constant term
    parents, columns = products.recurrence[:, 0] + 1, products.recurrence[:, 1]
    product_index = np.zeros((term_count, products.n_features), np.intp)  # of a term times an input
    product_index[parents, columns] = np.arange(1, term_count)
    imputed_index, observed_index = np.zeros((2, term_count, row_count), np.intp)
    for term, (parent, column) in enumerate(zip(parents, columns, strict=True), 1):
        for index, mask in ((imputed_index, imputed_mask[:, column]), (observed_index, ~imputed_mask[:, column])):
            index[term] = np.where(mask, product_index[index[parent], column], index[parent])
    values = np.c_[np.ones(row_count), term_values]
    observed_values = np.take_along_axis(values, observed_index[1:].T, axis=1)
    flat_index = (imputed_index[1:].T + term_count * np.arange(row_count)[:, None]).ravel()
    std = np.empty((row_count, coef.shape[1]))
    for target, target_coef in enumerate(coef.T):
        row_coef = np.bincount(flat_index, (observed_values * target_coef).ravel(), values.size).reshape(values.shape)
        row_coef[:, 0] = -(row_coef * values)[:, 1:].sum(1)  # subtracts the effect at the imputed values
        std[:, target] = np.hypot.reduce(row_coef @ moment_factor.T, axis=1)
    return std
