"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torch_gd.backends.selection import BackendSelection
from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.results.conformal import sample_residuals
from torch_gd.results.diagnostics import Diagnostics
from torch_gd.results.penalty_path import PenaltyPath
from torch_gd.results.prediction import is_classification
from torch_gd.results.predictor import Predictor
from torch_gd.results.summary import format_summary, format_summary_html
from torch_gd.system.devices import to_host


@dataclass(frozen=True, eq=False)
class History:
    """The iterates of a run. Row 0 is the start.

    A very long run keeps every 2nd, 4th, … row and the last one; `epoch` and `step` identify them. With several
    targets, each loss is the sum over the targets.
    """

    theta: Tensor
    loss: Tensor
    epoch: Tensor
    step: Tensor
    lr: Tensor  # of the step that led to the row
    validation_loss: Tensor | None

    def __len__(self) -> int:
        return len(self.loss)


@dataclass(eq=False, repr=False)
class Result(Predictor):
    """A trained model and the record of its run. The properties are computed by `diagnostics` on first use."""

    history: History
    options: Options
    rows: int
    epochs: int
    steps: int
    seconds: float
    loss: float  # at `theta`, with the penalty
    validation_loss: float | None  # on the validation rows, without the penalty
    validation_scores: dict[str, Any] | None  # `evaluate` on those rows, if they are in memory
    solver: str  # a description of the algorithm
    backend: BackendSelection | None  # the manual engine's back end, and why it was selected; None for autograd
    path: PenaltyPath | None  # the penalty strengths that cross-validation tried
    diagnostics: Diagnostics
    label: str = field(default="", kw_only=True)  # in a comparison, the options that differ
    diverged: bool = field(default=False, kw_only=True)  # only in a comparison; `fit` raises instead

    @property
    def excess(self) -> float:
        """(loss − optimal loss) / optimal loss, for the worst target; NaN if it is unknown."""
        return self.diagnostics.excess

    @property
    def converged(self) -> bool:
        """Whether `excess` is within `tol`: by default 1e-9 for batch descent and 1e-4 for the other methods."""
        return self.diagnostics.converged

    @property
    def training_scores(self) -> dict[str, list[float]]:
        """The metrics on the training rows, each with one value per target.

        A classifier has `loss` and `accuracy`. Any other model has `mse` and `r2` in the target's original units. It
        also has `loss` if the loss has a link, and otherwise `transformed_r2` if a formula transforms the target.
        """
        scores = self.diagnostics.training_scores
        if is_classification(self.loss_function) and "accuracy" not in scores:  # there is no training data
            return {name: [np.nan] * self.targets for name in ("loss", "accuracy")}
        return scores

    @property
    def mse(self) -> float:
        """The mean squared error on the training rows, averaged over the targets; NaN for a classifier."""
        return float(np.mean(self.training_scores.get("mse", np.nan)))

    @property
    def r2(self) -> float:
        """R² on the training rows, like `mse`. Without an intercept, the baseline predicts 0."""
        return float(np.mean(self.training_scores.get("r2", np.nan)))

    @property
    def accuracy(self) -> float:
        """The weighted fraction of the training rows that a classifier predicts correctly; otherwise NaN."""
        return float(np.mean(self.training_scores.get("accuracy", np.nan)))

    def measure_held_out_rows(self, validation_dataset: Dataset | None) -> None:
        """Set `validation_scores`, and keep the residuals for conformal intervals. This is a collective call."""
        if validation_dataset is not None and not validation_dataset.is_streamed_on_any_rank():
            self.validation_scores = self.evaluate_dataset(validation_dataset)
        if is_classification(self.loss_function):
            return
        residuals = self.path.held_out_residuals if self.path else None
        if validation_dataset is not None:
            sampled = sample_residuals(validation_dataset, self.compute_linear_predictor, self.loss_function)
            residuals = sampled if residuals is None else np.concatenate([residuals, sampled])
        self.diagnostics.held_out_residuals = residuals

    def summary(self) -> str:
        """Return the coefficients, the quality of the fit, the algorithm and the distance to the optimum as text."""
        return format_summary(self)

    def _get_diagnostics(self) -> Diagnostics:
        return self.diagnostics

    def _repr_html_(self) -> str:
        return format_summary_html(self)

    def __repr__(self) -> str:
        theta = np.array2string(to_host(self.theta), precision=6, threshold=12, separator=", ")
        return f"Result(theta={theta}, loss={self.loss:.6g}, epochs={self.epochs})"
