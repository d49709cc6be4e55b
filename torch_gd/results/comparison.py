"""What `compare` returns, and the tests for whether two results are comparable."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from torch_gd.data.dataset import Dataset
from torch_gd.errors import DivergenceError
from torch_gd.model.losses import LOSSES
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.results.result import Result
from torch_gd.system.formatting import TextTable

# The options that define the objective, apart from the data, the loss and the custom objects.
OBJECTIVE_OPTIONS = ("degree", "intercept", "binary_powers", "l1", "l2")
TARGET_SAMPLE_ROWS = 256


class RunOutcome(NamedTuple):
    """One run of a sweep."""

    result: Result
    divergence: DivergenceError | None


@dataclass(frozen=True, repr=False)
class Comparison(Sequence[Result]):
    """The results, in the order of their settings. Index it by position or by label."""

    runs: list[Result]
    failures: dict[str, str] = field(default_factory=dict)  # the error message of each diverged run, by label

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[RunOutcome]) -> "Comparison":
        """Return the comparison of a sweep's runs."""
        failures = {result.label: str(divergence) for result, divergence in outcomes if divergence is not None}
        return cls([outcome.result for outcome in outcomes], failures)

    @overload
    def __getitem__(self, key: int | str) -> Result: ...
    @overload
    def __getitem__(self, key: slice) -> "Comparison": ...
    def __getitem__(self, key: int | str | slice) -> "Result | Comparison":
        if isinstance(key, slice):
            failures = {label: message for label, message in self.failures.items() if label in self.labels[key]}
            return Comparison(self.runs[key], failures)
        if not isinstance(key, str):
            return self.runs[key]
        if key not in self.labels:
            raise KeyError(f"No run has the label {key!r}. The labels are {self.labels}.")
        return self.runs[self.labels.index(key)]

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def labels(self) -> list[str]:
        """One per run."""
        return [run.label for run in self.runs]

    @cached_property
    def best(self) -> Result | None:
        """The run with the lowest validation loss, or without validation rows the lowest loss.

        None if all runs diverged, or if their losses are not comparable.
        """
        runs = [run for run in self.runs if not run.diverged]
        if not runs:
            return None
        if all(run.validation_loss is not None and _has_same_validation_metric(run, runs[0]) for run in runs):
            return min(runs, key=lambda run: run.validation_loss or 0.0)
        if all(has_same_objective(run, runs[0]) for run in runs):
            return min(runs, key=lambda run: run.loss)
        return None

    def compute_all(self) -> None:
        """Compute every lazy value now. In a process group, all ranks must call it together."""
        for run in self.runs:
            run.diagnostics.compute_all()
        _ = self.best

    def summary(self) -> TextTable:
        """Return a table with one row per run, followed by a line on each run that diverged."""
        return format_comparison(self)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def format_comparison(comparison: Comparison, extra_columns: Mapping[str, Sequence[str]] | None = None) -> TextTable:
    """Return the table of `Comparison.summary`, followed by `extra_columns`, which have one entry per run."""
    runs = [run for run in comparison if not run.diverged]
    loss_title = get_loss_title(comparison)
    score_columns: dict[str, Callable[[Result], float | None]] = {
        "validation loss": lambda run: run.validation_loss,
        "MSE": lambda run: _get_training_score(run, "mse"),
        "accuracy": lambda run: _get_training_score(run, "accuracy"),
        "validation accuracy": lambda run: (run.validation_scores or {}).get("accuracy"),
    }
    if loss_title == "loss (mse)" and np.allclose([run.loss for run in runs], [run.mse for run in runs], 1e-6, 0):
        del score_columns["MSE"]  # it would repeat the loss
    columns: dict[str, Callable[[Result], Any]] = {loss_title: lambda run: run.loss}
    columns |= {title: get for title, get in score_columns.items() if any(get(run) is not None for run in runs)}
    columns |= {
        "epochs": lambda run: run.epochs,
        "steps": lambda run: run.steps,
        "seconds": lambda run: float(f"{run.seconds:.2g}"),
    }
    rows = []
    for index, run in enumerate(comparison):
        cells = ["diverged", *[""] * (len(columns) - 1)] if run.diverged else [get(run) for get in columns.values()]
        extra_cells = [values[index] for values in (extra_columns or {}).values()]
        rows.append([run.label, *("" if cell is None else cell for cell in cells), *extra_cells])
    footer = [f"{label}: {message}" for label, message in comparison.failures.items()]
    if any(run.targets > 1 for run in runs):
        footer.insert(0, "The losses are sums over the targets, and the MSE is their mean.")
    return TextTable(["run", *columns, *(extra_columns or {})], rows, footer)


def get_loss_title(runs: Sequence[Result]) -> str:
    """Return a column title that names the loss, if all `runs` have the same built-in one."""
    names = {run.options.loss if type(run.loss_function) is LOSSES[run.options.loss] else None for run in runs}
    return f"loss ({names.pop()})" if len(names) == 1 and None not in names else "loss"


def _get_training_score(run: Result, name: str) -> float | None:
    """Return the mean over the targets, or None if the metric is unknown or does not fit the loss."""
    score = float(np.mean(run.training_scores.get(name, np.nan)))
    return None if np.isnan(score) else score


def has_same_objective(first: Result, second: Result, ignore_loss: bool = False) -> bool:
    """Return whether both runs minimized the same function of θ, and so share an optimum; False if unknown."""
    first_evaluator, second_evaluator = first.diagnostics.evaluator, second.diagnostics.evaluator
    if first_evaluator is None or second_evaluator is None:
        return first is second
    if first_evaluator is second_evaluator:
        return True
    if not ignore_loss and first_evaluator.objective.loss != second_evaluator.objective.loss:
        return False
    if _describe_model(first_evaluator) != _describe_model(second_evaluator):
        return False
    return has_same_data(first_evaluator.dataset, second_evaluator.dataset)


def has_same_data(first: Dataset, second: Dataset) -> bool:
    """Compare the shapes and the samples of two datasets, which costs no pass."""
    if first is second:
        return True
    first_shape, second_shape = ((data.n_samples, data.n_features, data.is_weighted) for data in (first, second))
    if first_shape != second_shape:
        return False
    has_same_features = _are_close(first.sample.X.get_stored_values(), second.sample.X.get_stored_values())
    return has_same_features and _has_same_targets(first, second)


def _has_same_targets(first: Dataset, second: Dataset) -> bool:
    """Compare y and the weights in samples of the same rows, whatever the features."""
    if first is second:
        return True
    if first.n_samples != second.n_samples:
        return False
    is_sample_shared = first.values_per_row == second.values_per_row
    blocks = [data.sample if is_sample_shared else data.sample_evenly(TARGET_SAMPLE_ROWS) for data in (first, second)]
    return _are_close(blocks[0].y, blocks[1].y) and _are_close(blocks[0].weight, blocks[1].weight)


def _are_close(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    rtol = torch.finfo(torch.float32).eps
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), rtol=rtol, atol=0)


def _describe_model(evaluator: FitEvaluator) -> list[Any]:
    """Return values that are equal for two runs with the same hypothesis and penalty."""
    objective, options = evaluator.objective, evaluator.options
    is_standardized = options.standardize_penalty != "auto" and evaluator.parameterization.penalty is not None
    standardization = is_standardized and options.standardize_penalty
    option_values = [getattr(options, name) for name in OBJECTIVE_OPTIONS]
    return [objective.feature_map, id(objective.penalty), standardization, *option_values]


def _has_same_validation_metric(first: Result, second: Result) -> bool:
    """Return whether both runs measure the same loss on the same validation targets; False if unknown."""
    first_evaluator, second_evaluator = first.diagnostics.evaluator, second.diagnostics.evaluator
    if first_evaluator is None or second_evaluator is None:
        return first is second
    if first_evaluator.objective.loss != second_evaluator.objective.loss:
        return False
    first_data, second_data = first_evaluator.validation_dataset, second_evaluator.validation_dataset
    return first_data is not None and second_data is not None and _has_same_targets(first_data, second_data)
