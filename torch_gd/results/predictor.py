"""`Predictor`: a trained model with the names of its columns. `load` returns one, and `Result` extends it."""

import os
import pickle
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.errors import ConfigError, warn
from torch_gd.inputs.arrays import as_matrix, is_frame
from torch_gd.inputs.conversion import Inputs, as_inputs, get_column_names, get_target_names
from torch_gd.model.hypotheses import FeatureMapModel, Linear, get_term_names
from torch_gd.model.losses import LossFunction, PointwiseLoss
from torch_gd.preconditioning.checks import check_finite, check_target_domain
from torch_gd.results.coefficient_table import build_coefficient_table
from torch_gd.results.diagnostics import Diagnostics, StoredDiagnostics
from torch_gd.results.inference import OptionalUncertainty
from torch_gd.results.intervals import compute_prediction_bounds
from torch_gd.results.metrics import compute_scores, evaluate_loss_function, summarize_scores
from torch_gd.results.prediction import (
    apply_inverse_link,
    compute_linear_predictor,
    compute_probabilities,
    count_outputs,
    has_identity_link,
    invert_target_transform,
    is_classification,
    select_class_indices,
    split_rows,
)
from torch_gd.results.serialization import ARRAYS_FILE, DESCRIPTION_FILE, StoredModel, write_model
from torch_gd.system.files import fill_empty_directory
from torch_gd.system.settings import use_standard_settings
from torch_gd.tables.encoding import Encoding

if TYPE_CHECKING:
    import pandas as pd


class FramePrediction(Tensor):
    """Predictions for a data frame: a tensor that defers mixed arithmetic to pandas and NumPy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __array_priority__ = -1

    def __array_wrap__(self, array: Any, *_: object) -> Any:
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


@dataclass(eq=False)
class Predictor:
    """A trained model.

    With k > 1 targets, θ and every prediction have a last axis of length k. With loss="softmax" there is one target,
    and θ has one column per class, in the order of `classes`.
    """

    theta: Tensor  # in the user's units, intercept first
    model: nn.Module  # maps raw inputs to the linear predictor z
    features: int
    encoding: Encoding | None  # None if the training columns had no names
    targets: int = field(default=1, kw_only=True)
    classes: tuple[Any, ...] | None = field(default=None, kw_only=True)  # the sorted labels of a classifier
    loss_function: PointwiseLoss | LossFunction | None = field(default=None, kw_only=True)  # None if unknown
    stored_diagnostics: StoredDiagnostics = field(default=StoredDiagnostics(), kw_only=True, repr=False)

    @property
    def uncertainty(self) -> OptionalUncertainty:
        """The source of standard errors and of classical intervals."""
        return self._get_diagnostics().uncertainty

    @property
    def n_outputs(self) -> int:
        """The number of columns of θ: the number of classes for softmax, and otherwise that of the targets."""
        return count_outputs(self.loss_function, self.targets)

    @property
    def target_transform(self) -> str | None:
        """The function around the target of a formula: "log", "log1p", "sqrt" or None."""
        return self.encoding.target_transform if self.encoding else None

    @cached_property
    def names(self) -> list[str]:
        """The unique name of each row of θ."""
        model = self.model
        if not isinstance(model, Linear):
            trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
            return [f"{name}[{index}]" for name, parameter in trainable for index in range(parameter.numel())]
        unique_names = {} if model.bias is None else {"intercept": None}  # an ordered set
        for name in get_term_names(model, get_column_names(self.features, self.encoding)):
            while name in unique_names:  # a column may itself be called "intercept" or "x^2"
                name += "'"
            unique_names[name] = None
        return list(unique_names)

    @property
    def target_names(self) -> list[str]:
        """The name of each target."""
        return get_target_names(self.targets, self.encoding)

    @property
    def output_names(self) -> list[str]:
        """The name of each column of θ: a class for softmax, and otherwise a target."""
        if self.n_outputs == self.targets:
            return self.target_names
        return list(map(str, self.classes or range(self.n_outputs)))

    @property
    def coefficients(self) -> dict[str, Any]:
        """θ by name. With several targets, or for softmax, each value is a list in the order of `output_names`."""
        return dict(zip(self.names, self.theta.tolist(), strict=True))

    @use_standard_settings()
    def predict(self, X: Any) -> Any:
        """Predict the targets in their original units, or the most probable class.

        Args:
            X: an array or sparse matrix of shape (n, features), a data frame, or a dict for one row.

        Returns:
            A tensor of shape (n,), or (n, k) for k targets. Labels that are not numbers give a NumPy array.

        Raises:
            DataError: if the columns of X are not those of the training data.
        """
        features = self._encode_features(X, self.encoding)
        if self.classes is None:
            return _wrap_for_frame(self.to_predictions(self.compute_linear_predictor(features)), X)
        chunks = split_rows(features, self.n_outputs, next(self.model.parameters()).device)
        indices = [select_class_indices(self.loss_function, self.compute_linear_predictor(chunk)) for chunk in chunks]
        return _wrap_for_frame(self._to_labels(torch.cat(indices)), X)

    @use_standard_settings()
    def predict_proba(self, X: Any) -> Tensor:
        """Predict the probability of each class.

        Args:
            X: as for `predict`.

        Returns:
            A tensor of shape (n, k), with the k columns in the order of `classes`.

        Raises:
            ConfigError: if the model is not a classifier.
        """
        if not is_classification(self.loss_function):
            raise ConfigError("predict_proba needs a classifier. Fit with loss=logistic or softmax, or call predict.")
        z = self.compute_linear_predictor(self._encode_features(X, self.encoding))
        return _wrap_for_frame(self.to_probabilities(z), X)

    def compute_linear_predictor(self, X: Matrix) -> Tensor:
        """Return z for encoded rows, of shape (n,) or (n, n_outputs)."""
        return compute_linear_predictor(self.model, X, len(self.theta), self.n_outputs)

    def to_predictions(self, z: Tensor) -> Any:
        """Convert the linear predictor `z` to what `predict` returns."""
        if self.classes is not None:
            return self._to_labels(select_class_indices(self.loss_function, z))
        return invert_target_transform(self.target_transform, apply_inverse_link(self.loss_function, z))

    def to_probabilities(self, z: Tensor) -> Tensor:
        """Convert the linear predictor `z` of a classifier to what `predict_proba` returns."""
        return compute_probabilities(self.loss_function, z)

    @use_standard_settings()
    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Compute the interval that contains a new y with the probability `level`.

        Unpenalized least squares has the classical interval. Any other regression has a conformal one, from the
        residuals of its validation rows and of cross-validation. For a row with an imputed value or an unseen level,
        the interval includes the training variance of that input's effect.

        Args:
            X: as for `predict`.
            level: the coverage, between 0 and 1.

        Returns:
            The lower and the upper bounds, each in the shape and the units of `predict`.

        Raises:
            ConfigError: for a classifier, or if a conformal interval is needed and too few rows were held out.
        """
        encoding = self.encoding.with_imputation_flags if self.encoding and is_frame(X) else None
        _, lower, upper = self.predict_with_bounds(self._encode_features(X, encoding), level, encoding is not None)
        return _wrap_for_frame(lower, X), _wrap_for_frame(upper, X)

    def predict_with_bounds(self, X: Matrix, level: float, is_flagged: bool) -> tuple[Tensor, ...]:
        """Return (prediction, lower, upper). If `is_flagged`, X is encoded by `encoding.with_imputation_flags`."""
        if is_classification(self.loss_function):
            raise ConfigError("A classifier has no prediction intervals. Use the probabilities of predict_proba.")
        encoding = self.encoding if is_flagged else None
        columns = compute_prediction_bounds(
            self.model, self.compute_linear_predictor, self.loss_function, self._get_diagnostics(), X, level, encoding
        )
        return tuple(invert_target_transform(self.target_transform, values) for values in columns)

    @use_standard_settings()
    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Measure the model on other data.

        Args:
            X: n rows, in any form that `fit` accepts.
            y: the targets, of shape (n,) or (n, k). With a frame, a column label, or None for the model's own.
            sample_weight: the weights, of shape (n,), or a column label.

        Returns:
            `rows`, and the mean training `loss` without the penalty, which is NaN if unknown. A classifier adds
            `accuracy`, and any other model `rmse`, `mae` and `r2` in the target's original units. With several
            targets, `by_target` has the metrics of each.

        Raises:
            DataError: if the data does not match the model, or has a value that is not finite or is outside
                the domain of the loss.
        """
        return self.evaluate_dataset(self.encode_dataset(X, y, sample_weight))

    def encode_dataset(self, X: Any, y: Any = None, sample_weight: Any = None) -> Dataset:
        """Encode the arguments of `evaluate` as in training: y becomes a class index, or the transformed target."""
        parameter = next(self.model.parameters())
        empty_X = DenseMatrix(parameter.new_empty(0, self.features))
        empty_y = parameter.new_empty(0, self.targets, dtype=torch.float64)
        template = Inputs(Dataset.from_block(Block(empty_X, empty_y)), self.encoding, classes=self.classes)
        inputs = as_inputs(X, y, sample_weight, Options(), like=template)
        for message in inputs.notices:
            warn(message)
        return inputs.dataset

    def evaluate_dataset(self, dataset: Dataset) -> dict[str, Any]:
        """Return the metrics of `evaluate` for an encoded dataset."""
        loss = self.loss_function
        if isinstance(loss, PointwiseLoss):
            check_target_domain(dataset, loss)
        scores = compute_scores(dataset, self.compute_linear_predictor, loss, self.target_transform)
        if not np.isfinite(scores.get("mse", scores["loss"])).all():
            check_finite(dataset, get_column_names(self.features, self.encoding))
        metrics = {"rows": dataset.n_samples} | summarize_scores(scores, self.target_names)
        if loss is not None and not isinstance(loss, PointwiseLoss) and not dataset.is_weighted:
            metrics["loss"] = evaluate_loss_function(dataset, self.compute_linear_predictor, loss)
        return metrics

    @property
    def std_errors(self) -> Tensor | None:
        """The standard errors of the optimal θ for `cov_type`, in its shape; NaN if a coefficient is not identifiable.

        If they are None, `p_values` raises with the reason.
        """
        std_errors = self.uncertainty.std_errors
        return None if std_errors is None else self._to_tensor(std_errors)

    @property
    def p_values(self) -> Tensor:
        """The two-sided p-value of each optimal coefficient against 0, in the shape of θ."""
        return self._to_tensor(self.uncertainty.require_defined("P-values").compute_p_values(), torch.float64)

    def conf_int(self, level: float = 0.95) -> Tensor:
        """Compute the confidence interval of each optimal coefficient.

        Args:
            level: the coverage, between 0 and 1.

        Returns:
            A tensor of shape (*theta.shape, 2), with the lower and the upper bounds.

        Raises:
            ConfigError: if the standard errors are not defined.
        """
        uncertainty = self.uncertainty.require_defined("Confidence intervals")
        return self._to_tensor(uncertainty.compute_confidence_intervals(level))

    def compute_coefficient_table(self, level: float = 0.95) -> dict[str, np.ndarray]:
        """Return the columns of `to_frame`, each of shape (n_params, n_outputs)."""
        return build_coefficient_table(self.theta, self._get_diagnostics(), level)

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """Build the table of the coefficients.

        Args:
            level: the coverage of the confidence intervals, between 0 and 1.

        Returns:
            A pandas frame with the columns `coefficient`, `standardized`, `std_error`, `p_value`, `lower` and `upper`,
            which are NaN where they are not defined. Its index is the term; if θ has several columns, it is
            (target, term) or (class, term).
        """
        import pandas as pd

        table = self.compute_coefficient_table(level)
        index = pd.Index(self.names, name="term")
        if self.theta.dim() > 1:
            outputs = list(self.classes or self.output_names)
            index = pd.MultiIndex.from_product([outputs, index], names=["class" if self.classes else "target", "term"])
        return pd.DataFrame({name: values.T.ravel() for name, values in table.items()}, index)

    def to_linear(self) -> nn.Linear:
        """Export a copy of the model as a `torch.nn.Linear`, with the dtype and the device of θ.

        Returns:
            A layer from the encoded features, of shape (n, features), to the linear predictor z, of shape
            (n, n_outputs). For a classifier, z has the logits.

        Raises:
            ConfigError: if the model is not linear in its inputs.
        """
        model = self.model
        if type(model) is not Linear:
            raise ConfigError(
                f"to_linear needs degree=1, and no feature_map or module; this model is a {type(model).__name__}. "
                "Use the attribute `model`, which is a torch.nn.Module."
            )
        # On the meta device, the initialization draws nothing from the global random generator.
        layer = nn.Linear(self.features, self.n_outputs, bias=model.bias is not None, device="meta")
        weight = model.weight.detach().reshape(self.features, -1).T
        layer.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
        if model.bias is not None:
            layer.bias = nn.Parameter(model.bias.detach().flatten().clone())
        return layer

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model for `torch_gd.load`. A failure leaves no file behind, so the call can be retried.

        Args:
            folder: a new or empty directory.

        Raises:
            ConfigError: if predicting needs your own code: a `module`, a `feature_map` or an `inverse_link`;
                or if a class label is not text, a number or a Boolean.
            RunError: if the directory is not empty, or cannot be written.
        """
        if not isinstance(self.model, Linear) or isinstance(self.model, FeatureMapModel):
            raise ConfigError(
                "save cannot store a custom module or feature_map, which is code. Use model.state_dict()."
            )
        with fill_empty_directory(Path(folder), [ARRAYS_FILE, DESCRIPTION_FILE]):
            self.write_model(Path(folder))

    def write_model(self, directory: Path) -> None:
        """Write the model files into `directory`, replacing any that exist."""
        assert isinstance(self.model, Linear)
        encoding = self.encoding or Encoding.from_numeric_columns(get_column_names(self.features), self.target_names)
        diagnostics = self._get_diagnostics()
        stored = StoredModel(
            theta=self.theta,
            model=self.model,
            encoding=encoding,
            has_column_names=self.encoding is not None,
            loss=self.loss_function,
            classes=self.classes,
            diagnostics=diagnostics.to_stored() if isinstance(diagnostics, Diagnostics) else diagnostics,
        )
        write_model(directory, stored)

    def _get_diagnostics(self) -> Diagnostics | StoredDiagnostics:
        return self.stored_diagnostics

    def __getstate__(self) -> dict[str, Any]:
        """Omit a custom loss that another process could not unpickle, unless `predict` needs its link."""
        if has_identity_link(self.loss_function) and not _is_importable(self.loss_function):
            return vars(self) | {"loss_function": None}
        return vars(self)

    def _to_labels(self, indices: Tensor) -> Any:
        """Return the classes at `indices`: as a tensor on their device if they are numbers, and else as an array."""
        assert self.classes is not None
        if all(isinstance(label, int | float) for label in self.classes):
            labels = np.array(self.classes)
            if labels.dtype.kind in "bif" and tuple(labels.tolist()) == self.classes:  # int64 may not hold them
                return torch.from_numpy(labels).to(indices.device)[indices]
        return np.fromiter(self.classes, object)[indices.cpu().numpy()]

    def _to_tensor(self, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        """Convert an array of shape (n_params, n_targets, …) like θ, which has no axis for a single target."""
        return self.theta.new_tensor(values[:, 0] if self.targets == 1 else values, dtype=dtype)

    def _encode_features(self, X: Any, encoding: Encoding | None) -> Matrix:
        """Convert X to a matrix. The columns of a frame are matched by name, if the model has names."""
        if not (is_frame(X) and (encoding or isinstance(X, dict))):
            return as_matrix(X, self.features)
        from torch_gd.tables.frames import encode_frame_features

        encoding = encoding or Encoding.from_numeric_columns(get_column_names(self.features), ["y"])
        values, notices = encode_frame_features(X, encoding)
        for message in notices:
            warn(message)
        return as_matrix(values)


def _wrap_for_frame(values: Any, X: Any) -> Any:
    is_frame_prediction = hasattr(X, "iloc") and isinstance(values, Tensor) and values.is_cpu
    return values.as_subclass(FramePrediction) if is_frame_prediction else values


def _is_importable(value: Any) -> bool:
    """Return whether another process could unpickle `value`, unlike a lambda or a definition in `__main__`."""
    try:
        return b"__main__" not in pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return False
