"""The runs in a plot. Plots of the same context share their passes over the training data."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.errors import ConfigError
from torch_gd.report.loss_slice import LossSlice
from torch_gd.report.styles import escape_label
from torch_gd.results.comparison import has_same_objective
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.results.predictor import Predictor
from torch_gd.results.result import Result
from torch_gd.solvers.optimum import Optimum
from torch_gd.system.devices import to_host

Results = Result | Iterable[Result]

MAX_CURVE_POINTS = 20_000


class PlotContext:
    """One or more runs, with the values that several plots of them reuse."""

    def __init__(self, runs: list[Result]) -> None:
        self.runs = runs
        self.slice_cache: dict[Any, LossSlice] = {}  # a zoomed contour plot reuses the slice of the full one
        self._verified_dataset_ids: set[int] = set()

    @classmethod
    def from_runs(cls, results: Results) -> "PlotContext":
        """Return the context for the `results` argument of a plotting function."""
        if isinstance(results, PlotContext):
            return results
        runs = list(results) if isinstance(results, Iterable) else [results]
        if not runs or not all(isinstance(run, Result) for run in runs):
            type_names = sorted({type(run).__name__ for run in runs})
            raise ConfigError(
                "results must be the return value of fit or compare, or a list of at least one Result; "
                f"got {', '.join(type_names) or 'an empty list'}. For the trajectory of your own loop, call "
                "plots.contour(trajectory, X=X, y=y)."
            )
        return cls(runs)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.runs)

    @property
    def has_training_data(self) -> bool:
        """Whether every run has a reference to its training data."""
        return all(run.diagnostics.evaluator for run in self.runs)

    @property
    def has_contour(self) -> bool:
        """Whether a contour plot can be drawn."""
        return self.has_training_data and all(len(run.theta) > 1 for run in self.runs)

    @cached_property
    def representatives(self) -> list[Result]:
        """For each run, the first run with the same objective."""
        representatives: list[Result] = []
        for run in self.runs:
            matches = (other for other in dict.fromkeys(representatives) if has_same_objective(run, other))
            representatives.append(next(matches, run))
        return representatives

    def get_evaluator(self, run: Result) -> FitEvaluator:
        """Return the run's evaluator. An in-memory dataset is checked for modification once per context."""
        evaluator = run.diagnostics.evaluator
        if evaluator is None:
            raise ConfigError(
                "This plot needs the training data, which a result lacks if it was pickled or has a custom module or "
                "loss function. Use plots.loss instead."
            )
        dataset = evaluator.dataset
        if id(dataset) not in self._verified_dataset_ids and not dataset.is_streamed_on_any_rank() and not run.diverged:
            run.diagnostics.query_evaluator(lambda _: None, None)  # raises DataError if the data was modified
            self._verified_dataset_ids.add(id(dataset))
        return evaluator

    def find_optimum(self, run: Result) -> Optimum | None:
        """Return the optimum of the run's objective; None if it is unknown, or needs passes over streamed data."""
        evaluator = run.diagnostics.evaluator
        if evaluator is None:
            return None
        if evaluator.known_optimum is not None:
            return get_attained_optimum(evaluator.known_optimum)
        if evaluator.dataset.is_streamed_on_any_rank():
            return None
        return get_attained_optimum(self.get_evaluator(self.representatives[self.runs.index(run)]).optimum)


def get_attained_optimum(optimum: Optimum | None) -> Optimum | None:
    """Return `optimum`, or None if the objective has no minimizer, as for separable classes."""
    return None if optimum is None or optimum.is_unattained else optimum


def describe_first_output(model: Predictor) -> str:
    """Return a second line for a title, which names the plotted target or softmax class; empty if there is only one."""
    if model.targets > 1:
        return f"\nfor {escape_label(model.target_names[0])}, the first of {model.targets:,} targets"
    if model.classes and model.theta.dim() > 1:
        return f"\nfor class {escape_label(str(model.classes[0]))}, the first of {len(model.classes):,}"
    return ""


def format_target_label(model: Predictor, names_class: bool = True) -> str:
    """Return the axis label of the first target, on the scale of the fit; with `names_class`, as a probability."""
    name = escape_label(model.target_names[0])
    if model.classes and names_class:
        return f"P({name} = {escape_label(str(model.classes[0 if model.theta.dim() > 1 else 1]))})"
    return f"{model.target_transform}({name})" if model.target_transform else name


def select_first_output(run: Result, thetas: Any) -> ndarray:
    """Return the column of the first target or class, from a θ of this run or a stack of them."""
    return to_host(thetas[..., 0] if run.theta.dim() > 1 else thetas)


def subsample_indices(count: int) -> ndarray:
    """Return at most `MAX_CURVE_POINTS` indices below `count`, log-spaced because early steps are the largest."""
    if count <= MAX_CURVE_POINTS:
        return np.arange(count)
    return np.unique(np.geomspace(1, count, MAX_CURVE_POINTS).round().astype(int)) - 1
