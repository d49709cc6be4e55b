"""The text of `Result.summary`: a table of the coefficients or the targets, and lines that describe the run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from torch_gd.model.glm import GlmLoss
from torch_gd.model.losses import PointwiseLoss
from torch_gd.results.coefficient_summary import SummaryTable, build_coefficient_table
from torch_gd.system.formatting import (
    escape_unprintable,
    format_count,
    format_html_table,
    format_names,
    format_table,
    quote_text,
)

if TYPE_CHECKING:
    from torch_gd.results.result import Result

METRIC_TITLES = {
    "mse": "MSE",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "transformed_r2": "R² of the transformed target",
    "accuracy": "accuracy",
}
MAX_LISTED_TARGETS = 20  # with more, the table has quantiles over the targets
TARGET_QUANTILES = {"minimum": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "maximum": 1}
WORST_TARGET_COUNT = 3
# An unpenalized model is reported as overfitted from either threshold on.
OVERFIT_PARAMETERS_PER_ROW = 0.3
OVERFIT_R2_DROP = 0.1


def format_summary(result: Result) -> str:
    """Return the summary as plain text."""
    header, rows, footer_lines = _build_table(result)
    sections = [[format_table(header, rows)], footer_lines, _describe_run(result)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def format_summary_html(result: Result) -> str:
    """Return the summary as HTML, for a notebook."""
    header, rows, footer_lines = _build_table(result)
    return format_html_table(header, rows, [*footer_lines, *_describe_run(result)])


def _build_table(result: Result) -> SummaryTable:
    if result.targets > 1 and (columns := _collect_target_columns(result)):
        return _build_target_table(result.target_names, columns)
    return build_coefficient_table(result)


def _collect_target_columns(result: Result) -> dict[str, list[float]]:
    """Return each known score and penalty strength that has one value per target, by its title."""
    if result.diverged or np.isnan(result.mse):
        return {}
    columns = {METRIC_TITLES[name]: result.training_scores[name] for name in ("mse", "r2")}
    if result.validation_scores:
        by_target = [result.validation_scores["by_target"][name] for name in result.target_names]
        for name in ("rmse", "r2"):
            columns[f"validation {METRIC_TITLES[name]}"] = [scores[name] for scores in by_target]
    strengths = {"l1": result.options.l1, "l2": result.options.l2}
    return columns | {name: values for name, values in strengths.items() if isinstance(values, list)}


def _build_target_table(target_names: list[str], columns: dict[str, list[float]]) -> SummaryTable:
    """Return a row per target; or for many targets, the quantiles of each column and the targets that fit worst."""
    footer_lines = ["The coefficients are in theta, with one column per target."]
    values = np.array(list(columns.values()), float)
    title, row_names = "target", target_names
    if len(target_names) > MAX_LISTED_TARGETS:
        title, row_names = f"of {len(target_names):,} targets", list(TARGET_QUANTILES)
        known_values = [column[~np.isnan(column)] if not np.isnan(column).all() else column for column in values]
        values = np.array([np.quantile(column, list(TARGET_QUANTILES.values())) for column in known_values])
        metric = "validation R²" if "validation R²" in columns else "R²"
        worst_indices = np.argsort(columns[metric], kind="stable")[:WORST_TARGET_COUNT]
        entries = [f"{quote_text(target_names[index])} {columns[metric][index]:.3g}" for index in worst_indices]
        footer_lines.insert(0, f"Lowest {metric}: {', '.join(entries)}.")
    rows = [[name, *(float(f"{value:.5g}") for value in row)] for name, row in zip(row_names, values.T, strict=True)]
    return SummaryTable([title, *columns], rows, footer_lines)


def _describe_run(result: Result) -> list[str]:
    """Return lines on the model, the algorithm, the quality of the fit and its convergence."""
    options = result.options
    # This comes first, since on streamed data its pass also yields the scores.
    convergence_lines = _describe_convergence(result)
    prefix = escape_unprintable(f"{result.label}: ") if result.label else ""
    counts = [
        format_count(result.rows, "row"),
        format_count(result.epochs, "epoch"),
        format_count(result.steps, "step"),
    ]
    lines = [
        *_describe_model(result),
        f"{prefix}method={options.method}, engine={options.engine}: {', '.join(counts)}, {result.seconds:.2g} s",
        f"Solver: {result.solver}.",
    ]
    if result.path:
        penalty_name, best = result.path.penalty, result.path.best
        selection = f"{penalty_name} for each target" if isinstance(best, list) else f"{penalty_name}={best:.4g}"
        scaling = str(options.standardize_penalty).lower()
        suffix = "" if scaling in ("auto", "false") else f", with standardize_penalty={scaling}"
        lines.append(f"Cross-validation chose {selection}{suffix}.")
    return [*lines, *_describe_scores(result), *convergence_lines]


def _describe_model(result: Result) -> list[str]:
    """Return lines on the formula, and on the scale of the coefficients of a generalized linear model."""
    formula, loss_name = result.options.formula, result.options.loss
    lines = [f"Formula: {escape_unprintable(' '.join(formula.split()))}"] if formula else []
    labels = [str(label) for label in result.classes or ()]
    if loss_name == "logistic":
        positive, negative = quote_text(labels[1]), quote_text(labels[0])
        lines.append(f"Logistic regression: the coefficients are log odds of class {positive} against {negative}.")
    elif loss_name == "softmax":
        lines.append(f"Softmax regression on {len(labels):,} classes: {format_names(labels)}.")
    elif loss_name in ("poisson", "gamma"):
        lines.append(f"{loss_name.title()} regression: a coefficient c multiplies the mean by exp(c) per unit.")
    return lines


def _describe_convergence(result: Result) -> list[str]:
    if result.diverged:
        return ["Diverged."]
    distance = result.diagnostics.distance_description
    if not _get_mean_scores(result):  # a custom module or loss function
        return []
    loss = result.loss_function
    if isinstance(loss, PointwiseLoss) and not (loss.is_residual_based or _is_glm(result)):
        return [f"Loss {result.loss:.6g}. Convergence is unknown, since this loss has no optimality certificate."]
    evaluator = result.diagnostics.evaluator
    if evaluator and evaluator.known_optimum and evaluator.known_optimum.is_unattained:
        return ["Not converged: the data is separable, so the loss has no minimum. Regularize the model with l2."]
    return [f"{'Converged' if result.converged else 'Not converged'}: {distance}."]


def _describe_scores(result: Result) -> list[str]:
    """Return lines on the training and the validation scores."""
    mean_suffix = f", the means over {result.targets:,} targets" if result.targets > 1 else ""
    sum_suffix = ", summed over the targets" if result.targets > 1 else ""
    training_scores = _get_mean_scores(result)
    metrics = _format_metrics(training_scores)
    if not result.options.intercept:
        metrics = metrics.replace("R²", "R² (about 0)")
    if not training_scores:
        lines = [f"Loss {result.loss:.6g}"]
    elif _is_glm(result):
        lines = [f"Loss {result.loss:.6g}{sum_suffix}    {metrics}{mean_suffix}"]
    else:
        lines = [metrics + mean_suffix]
    lines += _describe_overfitting(result)
    if result.validation_loss is not None:
        epoch = result.diagnostics.final_point.epoch[0]
        lines.append(f"Validation loss {result.validation_loss:.6g}{sum_suffix}, at epoch {epoch:.0f}")
    # With a custom loss function, the outputs need not be on the scale of y: they may be logits.
    scores = result.validation_scores
    if scores and (training_scores or isinstance(result.loss_function, PointwiseLoss)):
        lines.append(f"On the {format_count(scores['rows'], 'validation row')}: {_format_metrics(scores)}{mean_suffix}")
    return lines


def _get_mean_scores(result: Result) -> dict[str, float]:
    """Return the training metrics, averaged over the targets; none if all are unknown."""
    scores = {name: float(np.mean(values)) for name, values in result.training_scores.items() if name in METRIC_TITLES}
    return {} if np.isnan(list(scores.values())).all() else scores


def _format_metrics(scores: dict[str, Any]) -> str:
    return "    ".join(f"{title} {scores[name]:.6g}" for name, title in METRIC_TITLES.items() if name in scores)


def _is_glm(result: Result) -> bool:
    return isinstance(result.loss_function, GlmLoss)


def _describe_overfitting(result: Result) -> list[str]:
    """Return a line if the model is heavily overfitted, with the generalized cross-validation estimate of R²."""
    ratio = result.diagnostics.parameters_per_row
    if len(result.theta) <= 2 or np.isnan(ratio):
        return []
    hint = "Regularize the model with l2=cv."
    if _is_glm(result):
        is_overfitted = ratio >= OVERFIT_PARAMETERS_PER_ROW
        return [f"Probably overfitted, with {ratio:.2g} parameters per row. {hint}"] if is_overfitted else []
    if np.isnan(result.r2):
        return []
    if ratio >= 1:
        return [f"Overfitted: there are no more rows than parameters, so out-of-sample R² is unknown. {hint}"]
    r2 = float(np.mean(result.training_scores.get("transformed_r2", result.r2)))  # on the scale of the fit
    title = METRIC_TITLES["transformed_r2" if result.target_transform else "r2"]
    estimate = 1 - (1 - r2) / (1 - ratio) ** 2
    if ratio < OVERFIT_PARAMETERS_PER_ROW and r2 - estimate < OVERFIT_R2_DROP:
        return []
    return [f"Estimated out-of-sample {title} {estimate:.3g}, with {ratio:.2g} parameters per row. {hint}"]
