"""A sample of the training rows, the validation rows or new data, with a model's predictions on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torch_gd.data.dataset import Dataset
from torch_gd.errors import ConfigError
from torch_gd.inputs.arrays import as_matrix
from torch_gd.model.glm import GlmLoss, Logistic, Softmax
from torch_gd.report.context import PlotContext, Results
from torch_gd.report.styles import METHOD_STYLES, Style, build_styles
from torch_gd.results.prediction import apply_inverse_link, compute_linear_predictor
from torch_gd.results.predictor import Predictor
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host


@dataclass(frozen=True, eq=False)
class Sample:
    """Up to about 2,000 rows of `dataset`, without those of weight 0.

    The arrays describe the first target, on the scale on which it was fitted: that of `log(y)` for such a formula.
    """

    predictor: Predictor
    dataset: Dataset
    row_kind: str  # "training", "validation" or "new"
    style: Style

    @cached_property
    def _row_indices(self) -> ndarray:
        block = self.dataset.sample
        indices = np.arange(len(block.y))
        return indices if block.weight is None or not block.weight.any() else indices[to_host(block.weight) > 0]

    @cached_property
    def X(self) -> Any:
        """The encoded features, as a `Matrix`."""
        return self.dataset.sample.X.take_rows(torch.from_numpy(self._row_indices))

    @cached_property
    def y(self) -> ndarray:
        """The targets; for a classifier, the class indices."""
        y = to_host(self.dataset.sample.y[:, 0])[self._row_indices]
        return y.astype(int) if self.predictor.classes else y

    @cached_property
    def weight(self) -> ndarray:
        """The sample weights, which are 1 by default."""
        weight = self.dataset.sample.weight
        return np.ones(len(self.y)) if weight is None else to_host(weight)[self._row_indices]

    @cached_property
    def actual(self) -> ndarray:
        """The values that `predicted` estimates. For softmax they are 1 for the first class, and 0 for the others."""
        return 1.0 * (self.y == 0 if isinstance(self.predictor.loss_function, Softmax) else self.y)

    @cached_property
    def predicted(self) -> ndarray:
        """The predicted mean; for a classifier, a probability."""
        return predict_first_output(self.predictor, self.X)

    @property
    def has_deviance_residuals(self) -> bool:
        """Whether the loss is that of a generalized linear model, whose raw residuals have unequal variances."""
        return isinstance(self.predictor.loss_function, GlmLoss)

    def compute_residuals(self) -> ndarray:
        """Return actual − predicted; or the deviance residuals, which have its sign and the magnitude √(2·loss)."""
        errors = self.actual - self.predicted
        if not self.has_deviance_residuals:
            return errors
        loss: Any = self.predictor.loss_function
        z = compute_outputs(self.predictor, self.X)
        if isinstance(loss, Softmax):  # the first class against the others
            loss, z = Logistic(), z[:, :1] - z[:, 1:].logsumexp(1, keepdim=True)
        losses = loss.value(z[:, 0], torch.tensor(self.actual))
        return np.sign(errors) * to_host((2 * losses.clamp(min=0)).sqrt())

    def describe_rows(self) -> str:
        """Return, for example, `2,048 of 9,000 validation rows`."""
        total = self.dataset.n_samples
        return f"{f'{len(self.y):,} of ' if len(self.y) < total else ''}{total:,} {self.row_kind} rows"


def select_training_samples(context: PlotContext) -> list[Sample]:
    """Return each run's sample of its training rows."""
    styles = zip(context, build_styles(context.runs), strict=True)
    return [Sample(run, context.get_evaluator(run).dataset, "training", style) for run, style in styles]


def select_diagnostic_samples(results: Results | Predictor, X: Any, y: Any) -> list[Sample]:
    """Return each run's sample of X and y; without them, of its validation rows, or else of its training rows.

    Raises:
        ConfigError: if y is given without X, or there is neither X nor a reference to the training data.
        DataError: if X and y do not match the model.
    """
    if X is None and y is not None:
        raise ConfigError("y was given without X. Pass the new data as X=X, y=y.")
    if isinstance(results, Predictor) and not isinstance(results, Result):
        if X is None:
            raise ConfigError("A loaded model has no reference to its training data. Pass data as X=X, y=y.")
        return [Sample(results, results.encode_dataset(X, y), "new", METHOD_STYLES["batch"])]
    context = PlotContext.from_runs(results)
    samples = []
    for run, style in zip(context, build_styles(context.runs), strict=True):
        if X is not None:
            samples.append(Sample(run, run.encode_dataset(X, y), "new", style))
        elif (evaluator := context.get_evaluator(run)).validation_dataset is not None:
            samples.append(Sample(run, evaluator.validation_dataset, "validation", style))
        else:
            samples.append(Sample(run, evaluator.dataset, "training", style))
    return samples


def describe_samples(samples: list[Sample]) -> str:
    """Return the part of a title that names the rows of `samples`."""
    row_kinds = list(dict.fromkeys(sample.row_kind for sample in samples))
    descriptions = {sample.describe_rows() for sample in samples}
    return ", on " + (descriptions.pop() if len(descriptions) == 1 else f"{' or '.join(row_kinds)} rows")


def compute_outputs(predictor: Predictor, X: Any, model: nn.Module | None = None) -> Tensor:
    """Return the linear predictor of `model`, by default the predictor's own, as (n, n_outputs) CPU float64 values."""
    X = as_matrix(X, predictor.features)
    z = compute_linear_predictor(model or predictor.model, X, len(predictor.theta), predictor.n_outputs)
    return torch.tensor(to_host(z), dtype=torch.float64).reshape(len(X), predictor.n_outputs)


def predict_first_output(predictor: Predictor, X: Any, model: nn.Module | None = None) -> ndarray:
    """Return the inverse link of `compute_outputs` for the first target, or for softmax the first class."""
    return to_host(apply_inverse_link(predictor.loss_function, compute_outputs(predictor, X, model))[:, 0])


def compute_logits(predictor: Predictor, X: Any, model: nn.Module | None = None) -> Tensor:
    """Return a classifier's logits, of shape (n, n_classes). For the logistic loss, that of the first class is 0."""
    z = compute_outputs(predictor, X, model)
    return nn.functional.pad(z, (1, 0)) if z.shape[1] == 1 else z
