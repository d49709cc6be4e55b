"""The table of coefficients in `Result.summary`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.inputs.conversion import get_column_names
from torch_gd.model.hypotheses import Linear
from torch_gd.system.devices import to_host
from torch_gd.system.formatting import escape_unprintable, format_count, format_names
from torch_gd.tables.encoding import Encoding

if TYPE_CHECKING:
    from torch_gd.results.result import Result

MAX_TABLE_ROWS = 60
TRUNCATED_TABLE_ROWS = 40  # shown of a table that exceeds MAX_TABLE_ROWS
MAX_TABLE_COLUMNS = 6  # of a θ with one column per class or target
MAX_TABLE_LEVELS = 12  # of all categorical columns together; with more, each column is summarized in one line
SHOWN_EFFECT_COUNT = 4  # in such a line
FORMULA_LEVEL_PATTERN = re.compile(r".*?\[(?:T\.)?(.*)\]", re.DOTALL)  # captures 98101 in C(zip)[T.98101]
MAX_UNNAMED_TERMS = 12  # with more, the table has only the first few
SHOWN_UNNAMED_TERMS = 4


class SummaryTable(NamedTuple):
    """A table, and the lines below it."""

    header: list[str]
    rows: list[list[Any]]
    footer_lines: list[str]


def build_coefficient_table(result: Result) -> SummaryTable:
    """Return a row per term, and a line per categorical column whose levels have no rows."""
    theta = to_host(result.theta).reshape(len(result.theta), -1)
    is_abridged = len(theta) > MAX_UNNAMED_TERMS and (not has_named_features(result) or _is_headerless(result))
    footer_lines = []
    if theta.shape[1] > 1:
        output_names = result.output_names
        columns = dict(zip(output_names[:MAX_TABLE_COLUMNS], theta.T, strict=False))
        if len(columns) < len(output_names):
            footer_lines.append(f"These are the first {len(columns)} of the {len(output_names):,} columns of theta.")
    else:
        columns = {"coefficient": theta[:, 0]} | ({} if is_abridged else _build_inference_columns(result))
        footer_lines += _describe_std_errors(result, columns["std. error"]) if "std. error" in columns else []

    indices_by_column = _find_level_indices(result)
    level_indices = np.concatenate([np.empty(0, int), *indices_by_column.values()])
    indices = np.setdiff1d(np.arange(len(theta)), level_indices, assume_unique=True)
    if len(level_indices) <= MAX_TABLE_LEVELS:
        indices = np.arange(len(theta)) if result.options.formula else np.concatenate([indices, level_indices])
    else:
        footer_lines[:0] = [_describe_levels(result, *column, theta) for column in indices_by_column.items()]

    shown_indices = indices if len(indices) <= MAX_TABLE_ROWS else indices[:TRUNCATED_TABLE_ROWS]
    if is_abridged:
        shown_indices = indices[:SHOWN_UNNAMED_TERMS]
    rows = []
    for index in shown_indices:
        cells = [
            "" if np.isnan(values[index]) and not result.diverged else float(values[index])
            for title, values in columns.items()
        ]
        rows.append([result.names[index], *cells])
    if len(shown_indices) < len(indices):
        rows.append([f"and {len(indices) - len(shown_indices):,} more", *[""] * len(columns)])
    return SummaryTable(["term", *columns], rows, footer_lines)


def has_named_features(result: Result) -> bool:
    """Return whether the features are the columns of a table, and not those of an array or of synthetic data."""
    encoding = result.encoding
    if encoding is None or encoding.first_index is not None:  # a LIBSVM file only numbers its columns
        return False
    return encoding != Encoding.from_numeric_columns(get_column_names(result.features), encoding.targets)


def _is_headerless(result: Result) -> bool:
    """Return whether the features are the numeric columns of a file without a header, such as a `.npy` file."""
    encoding = result.encoding
    if encoding is None or encoding.levels or result.options.formula:
        return False
    return all(re.fullmatch(r"column \d+", name) for name in encoding.inputs)


def _build_inference_columns(result: Result) -> dict[str, Any]:
    """Return the standard errors of a single target, and at the optimum its p-values and confidence intervals."""
    if result.diverged or result.uncertainty.std_errors is None:
        return {}
    table = {name: values[:, 0] for name, values in result.compute_coefficient_table().items()}
    if not result.converged or np.isnan(table["lower"]).all():
        return {"std. error": table["std_error"]}
    lower, upper = _round_bounds(np.c_[table["lower"], table["upper"]]).T
    p_values = [float(f"{p_value:.2g}") for p_value in table["p_value"]]
    return {"std. error": table["std_error"], "p-value": p_values, "95% from": lower, "to": upper}


def _describe_std_errors(result: Result, std_errors: ndarray) -> list[str]:
    """Return lines on what the standard errors describe, and on the terms that have none."""
    cov_type = result.options.cov_type
    lines = [] if cov_type == "nonrobust" else [f"The standard errors are heteroskedasticity-robust ({cov_type})."]
    if not result.converged:
        lines.append("The standard errors are those at the optimum, which this run has not reached.")
    if names := [result.names[index] for index in np.flatnonzero(np.isnan(std_errors))]:
        cause = "Collinear or constant"
        if result.options.loss in ("logistic", "poisson"):
            cause = "Collinear, constant or with no finite optimum"
        elif cov_type == "HC3" and result.options.loss != "gamma":
            cause = "Collinear, constant or dependent on a row of leverage 1"
        lines.append(f"{cause}, so without a standard error: {format_names(names)}.")
    return lines


def _round_bounds(bounds: ndarray) -> ndarray:
    """Round each (lower, upper) pair to 5 digits, unless that moves a bound by over 1% of the interval's width."""
    rounded = np.array([[float(f"{bound:.5g}") for bound in pair] for pair in bounds])
    return np.where(abs(rounded - bounds).max(1, keepdims=True) <= 0.01 * np.diff(bounds), rounded, bounds)


def _find_level_indices(result: Result) -> dict[str, ndarray]:
    """Return, for each categorical column, the indices of its levels in θ."""
    if result.encoding is None or not isinstance(result.model, Linear) or result.model.features != result.features:
        return {}
    offset = int(result.options.intercept)
    return {
        name: offset + np.arange(columns.start, columns.stop)
        for name, columns in result.encoding.categorical_slices.items()
    }


def _describe_levels(result: Result, column_name: str, indices: ndarray, theta: ndarray) -> str:
    """Return a line with the largest effects of one categorical column on the first column of `theta`."""
    assert result.encoding is not None
    effects = []
    for index in indices[np.argsort(-abs(theta[indices, 0]), kind="stable")[:SHOWN_EFFECT_COUNT]]:
        level = result.names[index].removeprefix(f"{column_name}=")
        if result.options.formula and (match := FORMULA_LEVEL_PATTERN.fullmatch(result.names[index])):
            level = match[1]
        effects.append(f"{level[:30]} {theta[index, 0]:+.4g}")
    level_count = format_count(len(result.encoding.levels[column_name]), "level")
    title = f"largest effects on {result.output_names[0]}" if theta.shape[1] > 1 else "largest effects"
    return escape_unprintable(f"{column_name}: {level_count}; {title}: {', '.join(effects)}").replace("\n", " ")
