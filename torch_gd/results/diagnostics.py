"""The values of a result that need passes over the training data, and are therefore computed on first use."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from torch_gd.errors import DataError, warn
from torch_gd.results.evaluator import MAX_GRAM_COLUMNS, FitEvaluator
from torch_gd.results.inference import (
    NOT_STORED,
    OptionalUncertainty,
    UndefinedUncertainty,
    estimate_uncertainty,
    get_unsupported_reason,
)
from torch_gd.results.metrics import compute_r2, compute_scores
from torch_gd.results.modification import check_unmodified, compute_fingerprint
from torch_gd.results.prediction import compute_linear_predictor, has_identity_link
from torch_gd.results.term_statistics import StandardDeviations, measure_moment_factor, measure_standard_deviations
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.settings import use_standard_settings

T = TypeVar("T")

ROUNDING_EXCESS = 1e-15  # a relative suboptimality that is only rounding error
MAX_INTERVAL_EXCESS = 0.01  # beyond it, intervals around the run's own predictions would mislead


@dataclass(frozen=True, eq=False)
class StoredDiagnostics:
    """The attributes of `Diagnostics` that a saved model keeps."""

    uncertainty: OptionalUncertainty = NOT_STORED
    standard_deviations: StandardDeviations | None = None
    moment_factor: np.ndarray | None = None
    held_out_residuals: np.ndarray | None = None


@dataclass(eq=False)
class Diagnostics:
    """Owns a result's lazy values and its only reference to the training data, which is `evaluator`."""

    evaluator: FitEvaluator | None  # None for a custom module or loss function, and after unpickling
    final_point: Trajectory  # the reported iterate, in the solver's coordinates
    loss: float  # at that point, in the user's units
    n_targets: int
    has_diverged: bool
    imputes: bool  # whether the model fills in missing inputs
    target_transform: str | None = None  # of a formula; the training y is the transformed target
    held_out_residuals: np.ndarray | None = None  # (m, n_targets), for conformal intervals
    data_fingerprint: np.ndarray | None = None  # a few training values, if the caller can still modify them

    @cached_property
    def excess(self) -> float:
        """The relative suboptimality of the worst target; NaN if it is unknown."""

        def compute_excess(evaluator: FitEvaluator) -> float:
            optimum = evaluator.optimum
            if optimum is None or self.has_diverged:
                return np.nan
            return float((evaluator.compute_excess(self.final_point)[0] + optimum.prediction_excess).max())

        return self.query_evaluator(compute_excess, np.nan)

    @cached_property
    def converged(self) -> bool:
        """Whether `excess` is within the tolerance."""
        return self.evaluator is not None and self.excess <= self.evaluator.tolerance

    @cached_property
    def training_scores(self) -> dict[str, list[float]]:
        """See `Result.training_scores`."""
        scores = self.query_evaluator(self._compute_training_scores, None)
        if scores is None:
            return {name: [np.nan] * self.n_targets for name in ("mse", "r2")}
        return {name: values.tolist() for name, values in scores.items()}

    def _compute_training_scores(self, evaluator: FitEvaluator) -> dict[str, np.ndarray]:
        parameterization, dataset, phi = evaluator.parameterization, evaluator.dataset, self.final_point.phi[0]
        scores = {}
        if has_identity_link(parameterization.loss):
            mse = evaluator.compute_mse(self.final_point)
            r2 = compute_r2(mse, evaluator.target_statistics.std)  # without an intercept, the baseline predicts 0
            if not self.target_transform:
                return {"mse": mse * parameterization.target_unit**2, "r2": r2}
            scores["transformed_r2"] = r2
        model = parameterization.build_model(phi, torch.float64, dataset.device)
        compute_z = partial(compute_linear_predictor, model, n_params=parameterization.n_params, n_outputs=phi.shape[1])
        measured = compute_scores(
            dataset, compute_z, parameterization.loss, self.target_transform, center=evaluator.options.intercept
        )
        omitted_names = ("mae", "loss") if scores else ("mae",)
        return {name: values for name, values in measured.items() if name not in omitted_names} | scores

    @cached_property
    def uncertainty(self) -> OptionalUncertainty:
        """The source of standard errors and of classical intervals."""
        if reason := get_unsupported_reason(self.evaluator):
            return UndefinedUncertainty(reason)
        uncertainty = self.query_evaluator(estimate_uncertainty, None) or NOT_STORED
        if isinstance(uncertainty, UndefinedUncertainty):
            return uncertainty
        return replace(uncertainty, is_at_optimum=self.excess <= MAX_INTERVAL_EXCESS)

    @cached_property
    def standard_deviations(self) -> StandardDeviations | None:
        """Those of the terms and of the targets; None without the training data."""
        return self.query_evaluator(measure_standard_deviations, None)

    @cached_property
    def moment_factor(self) -> np.ndarray | None:
        """The result of `measure_moment_factor`, if prediction intervals need it and `uncertainty` does not have it."""
        evaluator = self.evaluator
        if evaluator is None or not self.imputes or evaluator.parameterization.n_params > MAX_GRAM_COLUMNS:
            return None
        has_intervals = self.uncertainty.has_prediction_intervals or self.held_out_residuals is not None
        if not has_intervals or (evaluator.options.intercept and self.uncertainty.has_invertible_factor):
            return None
        return self.query_evaluator(measure_moment_factor, None)

    @cached_property
    def parameters_per_row(self) -> float:
        """The number of fitted parameters per training row; NaN with a penalty, or away from the optimum."""
        evaluator = self.evaluator
        if evaluator is None or evaluator.parameterization.penalty or not self.excess <= MAX_INTERVAL_EXCESS:
            return np.nan
        assert evaluator.optimum is not None
        # A whitened basis has one column per unit of rank; any other keeps the all-zero columns, at coefficient 0.
        parameter_count = min(evaluator.optimum.problem.n_params, int(evaluator.optimum.theta.any(1).sum()))
        return float(parameter_count / evaluator.sample_count)

    @cached_property
    def distance_description(self) -> str:
        """How far from the optimum the run ended, as a clause."""
        excess, evaluator = self.excess, self.evaluator
        unknown = "the distance to the optimum is not known"
        if np.isnan(excess) or evaluator is None or (optimum := evaluator.optimum) is None:
            return unknown
        if (optimum.gap > evaluator.tolerance * optimum.reference_loss).any():  # `excess` is only an upper bound
            return f"the loss is at most {100 * excess:.2g}% above the optimum" if excess < 0.99 else unknown
        if optimum.is_exact_fit.all():
            return f"the loss is {self.loss:.2g}, and the optimum is 0"
        if excess < ROUNDING_EXCESS:
            return "the loss is at the optimum, up to rounding"
        if excess < 0.99:
            return f"the loss is {100 * excess:.2g}% above the optimum"
        return f"the loss is {1 + excess:.3g} times the optimum"

    def query_evaluator(self, compute: Callable[[FitEvaluator], T], default: T) -> T:
        """Return `compute(self.evaluator)`, or `default` if there is no reference to the training data.

        Raises:
            DataError: if X, y or sample_weight was modified in place after `fit`.
        """
        if self.evaluator is None:
            return default
        with use_standard_settings():
            if self.data_fingerprint is not None and not self.has_diverged:
                check_unmodified(self.evaluator, self.data_fingerprint, self.final_point)
            return compute(self.evaluator)

    def guard_against_modification(self, describes_distance: bool) -> None:
        """Compute the cheap values now, and make the others check that the caller has not modified the data."""
        if self.evaluator is None:
            return
        if self.evaluator.parameterization.loss.is_residual_based and not self.target_transform:
            _ = self.training_scores
        if describes_distance:
            _ = self.distance_description
        self.data_fingerprint = compute_fingerprint(self.evaluator.dataset)

    def compute_all(self) -> None:
        """Compute every lazy value now. In a process group, all ranks must call it together."""
        _ = self.converged, self.distance_description, self.training_scores, self.parameters_per_row
        _ = [getattr(self, field.name) for field in fields(StoredDiagnostics)]

    def to_stored(self) -> StoredDiagnostics:
        """Return the values to save. Those that need the training data are omitted if it was modified."""
        values = {}
        for field in fields(StoredDiagnostics):
            with suppress(DataError):
                values[field.name] = getattr(self, field.name)
        if "uncertainty" not in values:
            warn(
                "X, y or sample_weight was modified after fit, so the model is stored without standard errors and "
                "intervals. To keep them, read std_errors before modifying the data."
            )
            values["uncertainty"] = UndefinedUncertainty("the training data was modified before the model was stored")
        return StoredDiagnostics(**values)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the values and not the data. Values that need modified data become unknown."""
        with suppress(DataError):
            self.compute_all()
        return vars(self) | vars(self.to_stored()) | {"evaluator": None, "data_fingerprint": None}
