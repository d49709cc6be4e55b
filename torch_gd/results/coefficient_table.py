"""The columns of `Predictor.to_frame`."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.results.diagnostics import Diagnostics, StoredDiagnostics
from torch_gd.results.inference import Uncertainty, validate_level
from torch_gd.system.devices import to_host

MAX_COEFFICIENT_OFFSET = 0.25  # from the optimum, in standard errors, up to which its p-values and intervals apply


def build_coefficient_table(
    theta: Tensor, diagnostics: Diagnostics | StoredDiagnostics, level: float
) -> dict[str, ndarray]:
    """Return each column in the shape (n_params, n_outputs), with NaN where a value is not defined."""
    validate_level(level)
    coef = to_host(theta).reshape(len(theta), -1).copy()
    table = {"coefficient": coef}
    table |= {name: np.full_like(coef, np.nan) for name in ("standardized", "std_error", "p_value", "lower", "upper")}
    uncertainty = diagnostics.uncertainty
    if isinstance(uncertainty, Uncertainty):
        table["std_error"] = uncertainty.std_errors.copy()
        rounding = torch.finfo(theta.dtype).eps * abs(uncertainty.optimal_theta)
        max_offset = MAX_COEFFICIENT_OFFSET * uncertainty.std_errors + rounding
        is_centered = ~(abs(coef - uncertainty.optimal_theta) > max_offset).any(0) & np.isfinite(coef).all(0)
        lower, upper = np.moveaxis(uncertainty.compute_confidence_intervals(level), -1, 0)
        for name, values in {"p_value": uncertainty.compute_p_values(), "lower": lower, "upper": upper}.items():
            table[name] = np.where(is_centered, values, np.nan)
    if (std := diagnostics.standard_deviations) is not None:
        terms = slice(len(coef) - len(std.terms), None)
        table["standardized"][terms] = coef[terms] * std.terms[:, None] / np.where(std.targets > 0, std.targets, np.nan)
    return table
