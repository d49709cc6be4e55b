"""`GDRegressor` and `GDClassifier`: `fit` behind scikit-learn's interface."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse, special

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import assert_all_finite, check_array, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets, unique_labels
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("The estimators need scikit-learn 1.6 or later: pip install scikit-learn") from error

from torch_gd.config.options import LOSS_SPECS, Options
from torch_gd.config.validation import validate_section
from torch_gd.errors import ConfigError, DataError, warn
from torch_gd.inputs.arrays import as_matrix, as_tensor, is_frame, is_sparse
from torch_gd.inputs.classes import check_class_count
from torch_gd.inputs.conversion import Inputs, as_inputs
from torch_gd.model.hypotheses import Linear, Polynomial
from torch_gd.model.losses import build_loss
from torch_gd.results.predictor import Predictor
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host
from torch_gd.system.settings import use_standard_settings
from torch_gd.tables.leaks import SCREENING_ROW_COUNT, get_column_labels, get_target_labels, match_targets
from torch_gd.training.incremental import IncrementalState, continue_fit, start_fit

CLASSIFICATION_LOSSES = tuple(name for name, spec in LOSS_SPECS.items() if spec.is_classification)
# Training detects NaN in X without an additional pass.
ARRAY_CHECKS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


@dataclass(kw_only=True, eq=False, repr=False)
class _GDEstimator(BaseEstimator):
    """The parameters, the training and the linear predictor of both estimators."""

    method: str = "batch"
    engine: str = "manual"
    loss: str = "mse"
    lr: Any = "auto"
    epochs: int | None = None
    tol: float | None = None
    degree: int = 1
    intercept: bool = True
    binary_powers: bool = False
    batch_size: int = 32
    steps_per_batch: int = 1
    sampling: Any = "shuffle"
    init: Any = "zeros"
    momentum: float = 0.0
    nesterov: bool = False
    average: bool | int = False
    precondition: str = "auto"
    l1: Any = 0.0
    l2: Any = 0.0
    folds: Any = 5
    standardize_penalty: bool | str = "auto"
    frequency_weights: bool = False
    validation_fraction: float = 0.0
    patience: int | None = None
    optimizer: Any = None
    record: str = "epoch"
    seed: int = 0
    device: str = "auto"
    dtype: str = "auto"
    kernel: str = "auto"
    warm_start: bool = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @use_standard_settings()
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, order_by: Any = None) -> Self:
        """Train on these rows.

        Args:
            X: a numeric array, sparse matrix or data frame of shape (n, d).
            y: the targets, of shape (n,) or (n, k); for a classifier, n labels.
            sample_weight: the weights, of shape (n,).
            groups: the group label of each row. `folds` and `validation_fraction` never split a group.
            order_by: the time of each row. `folds` and `validation_fraction` then validate on later rows.

        Returns:
            This estimator.

        Raises:
            ValueError: for an invalid parameter or invalid data.
            DivergenceError: if `lr` is too large.
        """
        is_warm_start = self.warm_start and hasattr(self, "coef_")
        y, target_labels = self._encode_targets(y, reset=not is_warm_start), get_target_labels(y)
        options = self._build_options(init=self._get_theta() if is_warm_start else self.init)
        inputs = self._convert_inputs(
            X, y, sample_weight, options, not is_warm_start, target_labels, groups=groups, order_by=order_by
        )
        if is_warm_start and inputs.classes and len(np.unique(y)) < len(inputs.classes):  # no finite optimum
            raise DataError("y lacks some of classes_, but warm_start=True needs all. Set warm_start=False.")
        if inputs.classes and inputs.dataset.is_weighted:
            _check_class_weights(inputs.classes, y, sample_weight)
        result, state = start_fit(inputs, options)
        self._set_fitted_attributes(result, state)
        self.loss_curve_: list[float] = to_host(result.history.loss).tolist()
        return self

    @use_standard_settings()
    def _continue_training(self, X: Any, y: Any, sample_weight: Any) -> Self:
        previous_state = getattr(self, "_state", None)
        is_first_call = previous_state is None
        y, target_labels = self._encode_targets(y, reset=False), get_target_labels(y) if is_first_call else None
        options = self._build_options()
        inputs = self._convert_inputs(X, y, sample_weight, options, is_first_call, target_labels)
        is_modified = not is_first_call and self._get_predictor() is not self._predictor
        result, state = continue_fit(inputs, options, previous_state, self._get_theta() if is_modified else None)
        self._set_fitted_attributes(result, state)
        losses = to_host(result.history.loss).tolist()
        if is_first_call:
            self.loss_curve_ = losses
        else:
            self.loss_curve_.extend(losses[1:])
        return self

    @use_standard_settings()
    def _compute_linear_predictor(self, X: Any) -> torch.Tensor:
        """Return z on the CPU, from the current `coef_` and `intercept_`, which may have been modified since `fit`."""
        check_is_fitted(self, "coef_")
        X = self._validate_features(X, reset=False)
        predictor = self._get_predictor()
        X = as_matrix(X, predictor.features)
        z = predictor.compute_linear_predictor(X).cpu()
        if not np.isfinite(z.numpy()).all():
            assert_all_finite(X.get_stored_values().numpy(), input_name="X")
        return z

    def _build_options(self, **overrides: Any) -> Options:
        parameters = {name: value for name, value in self.get_params(deep=False).items() if name != "warm_start"}
        return validate_section(Options, parameters | {"loss": self._get_loss_name()} | overrides)

    def _get_loss_name(self) -> str:
        """Return the `loss` option. Raise a `ConfigError` for a loss of the other estimator."""
        raise NotImplementedError

    def _encode_targets(self, y: Any, reset: bool) -> np.ndarray:
        """Validate y, and return it as numbers. With `reset`, a classifier learns its classes from y."""
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return _prepare_for_sklearn(y, "y")

    def _convert_inputs(
        self,
        X: Any,
        y: np.ndarray,
        sample_weight: Any,
        options: Options,
        reset: bool,
        target_labels: list[Any] | None,
        **split_keys: Any,
    ) -> Inputs:
        """Validate the training data.

        With `reset`, record the columns of X instead of checking them. With `target_labels`, check for leaks.
        """
        labels = get_column_labels(X) if is_frame(X) else []
        X = self._validate_features(X, reset)
        if sample_weight is not None:
            sample_weight = _prepare_for_sklearn(sample_weight, "sample_weight")
            sample_weight = _check_sample_weight(sample_weight, y, dtype=np.float64)
        # y has class indices already, of which one batch may lack some, so it is converted like a numeric target.
        numeric_options = options.model_copy(update={"loss": "mse"}) if options.is_classification else options
        inputs = as_inputs(X, y, sample_weight, numeric_options, **split_keys)
        if labels and target_labels is not None:
            _warn_about_leaks(X, labels, y, target_labels)
        # No diagnostics read the data after the fit.
        return replace(inputs, is_borrowed=False, classes=self._get_classes())

    def _get_classes(self) -> tuple[Any, ...] | None:
        return None

    def _validate_features(self, X: Any, reset: bool) -> Any:
        values = X if is_sparse(X) else _prepare_for_sklearn(X, "X")
        if hasattr(X, "iloc") and X.ndim == 2 and any(hasattr(dtype, "fill_value") for dtype in X.dtypes):
            values = _convert_sparse_frame(X)
        if not is_sparse(values):
            return validate_data(self, values, reset=reset, **ARRAY_CHECKS)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return as_matrix(values)  # validates the sparse indices before any code dereferences them

    def _set_fitted_attributes(self, result: Result, state: IncrementalState) -> None:
        theta = result.theta.cpu().numpy().copy()
        offset = int(result.options.intercept)
        intercept = theta[:offset].sum(0)
        self.coef_ = theta[offset:].T
        self.intercept_ = intercept if theta.ndim > 1 else float(intercept)
        self.model_ = result.model
        self.n_iter_ = state.epochs
        strengths = result.options.l1, result.options.l2
        self.l1_, self.l2_ = (np.array(value) if isinstance(value, list) else value for value in strengths)
        self._state = state
        self._predictor = Predictor(
            result.theta,
            result.model,
            result.features,
            None,
            targets=result.targets,
            loss_function=result.loss_function,
        )

    def _get_theta(self) -> np.ndarray:
        """Return the current `intercept_` and `coef_` as θ, of shape (n_params, n_outputs)."""
        coef = np.atleast_2d(np.asarray(self.coef_, np.float64)).T
        intercept = np.broadcast_to(np.asarray(self.intercept_, np.float64), (1, coef.shape[1]))
        return np.r_[intercept, coef] if self.intercept or intercept.any() else coef

    def _get_predictor(self) -> Predictor:
        """Return the fitted predictor, or a new one if `coef_` or `intercept_` has been assigned or modified."""
        theta = self._get_theta()
        fitted: Predictor | None = getattr(self, "_predictor", None)
        if fitted and np.array_equal(theta.ravel(), to_host(fitted.theta).ravel()):
            return fitted
        n_terms = np.shape(self.coef_)[-1]
        n_outputs = theta.shape[1]
        kwargs: dict[str, Any] = {"intercept": len(theta) > n_terms, "targets": n_outputs, "dtype": torch.float64}
        if fitted and isinstance(fitted.model, Polynomial):
            products = fitted.model.products
            model: Linear = Polynomial(products.n_features, products.degree, binary=products.binary, **kwargs)
        else:
            model = Linear(fitted.features if fitted else n_terms, **kwargs)
        if len(model.weight) != n_terms:
            raise DataError(f"coef_ has {n_terms} values for each target, but the model has {len(model.weight)} terms.")
        model.load_theta(torch.from_numpy(theta))
        loss = fitted.loss_function if fitted else build_loss(self._build_options(), self._get_classes())
        n_targets = 1 if self._get_classes() else n_outputs
        return Predictor(model.theta, model, model.features, None, targets=n_targets, loss_function=loss)


@dataclass(kw_only=True, eq=False, repr=False)
class GDRegressor(RegressorMixin, _GDEstimator):
    """Linear, Poisson or gamma regression by gradient descent.

    The parameters are the options of `torch_gd.fit`, and `warm_start`, which makes `fit` start from the last θ.

    Attributes:
        coef_: the coefficients, of shape (n_terms,), or (k, n_terms) for k targets.
        intercept_: a float, or an array of shape (k,).
        n_iter_: the number of epochs.
        loss_curve_: the loss at the start and after each epoch.
        model_: the linear predictor as an `nn.Module`.
        l1_, l2_: the penalty strengths, which cross-validation may have selected: floats, or arrays of shape (k,).
    """

    huber_delta: float = 1.0
    quantile: float = 0.5
    epsilon: float = 0.1

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma")
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Continue training on another batch of rows.

        With an explicit `lr`, run one epoch, which continues the schedule, the momentum and the average. Otherwise
        converge to the least-squares optimum of all rows so far.

        Args:
            X, y, sample_weight: as for `fit`.

        Returns:
            This estimator.

        Raises:
            ValueError: as for `fit`, and if a parameter that defines the model has changed since the previous call.
            DivergenceError: if `lr` is too large.
        """
        return self._continue_training(X, y, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """Predict from the current `coef_` and `intercept_`, which may have been modified since `fit`.

        Args:
            X: a numeric array, sparse matrix or data frame of shape (n, d).

        Returns:
            An array of shape (n,), or (n, k) for k targets.

        Raises:
            NotFittedError: if there is no `coef_`.
            ValueError: if X has other columns than in `fit`, or a value that is not finite.
        """
        z = self._compute_linear_predictor(X)
        return self._get_predictor().to_predictions(z).numpy()

    def _get_loss_name(self) -> str:
        if self.loss in CLASSIFICATION_LOSSES:
            raise ConfigError(f"loss={self.loss!r} is a classification loss. Use GDClassifier.")
        return self.loss

    def _encode_targets(self, y: Any, reset: bool) -> np.ndarray:
        # validate_data(y=y) would also compare feature names, and find none.
        return check_array(super()._encode_targets(y, reset), ensure_2d=False, input_name="y", estimator=self)


@dataclass(kw_only=True, eq=False, repr=False)
class GDClassifier(ClassifierMixin, _GDEstimator):
    """Logistic or softmax regression by gradient descent.

    The parameters are those of `GDRegressor`, with two other defaults. `loss="auto"` is logistic for two classes and
    softmax for more. `l2=1e-4` gives separable classes a finite optimum.

    Attributes:
        classes_: the k sorted labels.
        coef_: the coefficients, of shape (1, n_terms) for the logistic loss, and (k, n_terms) for softmax.
        intercept_: an array of shape (1,) or (k,).
        n_iter_, loss_curve_, model_, l1_, l2_: as for `GDRegressor`.
    """

    loss: str = "auto"
    l2: Any = 1e-4

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss != "logistic"
        return tags

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Run one epoch on another batch of rows. It continues the schedule, the momentum and the average.

        With lr="auto", it is an epoch of SGD with a decaying learning rate that the first batch determines.

        Args:
            X, y, sample_weight: as for `fit`.
            classes: the labels of all batches. The first call requires them.

        Returns:
            This estimator.

        Raises:
            ValueError: as for `GDRegressor.partial_fit`, and if `classes` is missing, has changed or lacks a label.
            DivergenceError: if `lr` is too large.
        """
        if not hasattr(self, "_state"):
            if classes is None:
                raise ConfigError("classes must be passed on the first call to partial_fit: list all labels.")
            self._set_classes(classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise ConfigError(f"partial_fit got classes={classes!r}, but had {self.classes_!r}. Call fit() to restart.")
        return self._continue_training(X, y, sample_weight)

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the logits from the current `coef_` and `intercept_`.

        Args:
            X: a numeric array, sparse matrix or data frame of shape (n, d).

        Returns:
            For two classes, the log odds of `classes_[1]`, of shape (n,). Otherwise an array of shape (n, k).

        Raises:
            NotFittedError, ValueError: as for `GDRegressor.predict`.
        """
        z = self._compute_linear_predictor(X).numpy()
        return z[:, 1] - z[:, 0] if z.shape[1:] == (2,) else z

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label of each row of X."""
        z = self.decision_function(X)
        return self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, of shape (n, k)."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, without underflow."""
        z = self.decision_function(X)
        return special.log_expit(np.c_[-z, z]) if z.ndim == 1 else special.log_softmax(z, axis=1)

    def _get_loss_name(self) -> str:
        if self.loss not in ("auto", *CLASSIFICATION_LOSSES):
            raise ConfigError(f"GDClassifier got loss={self.loss!r}; expected 'auto', 'logistic' or 'softmax'.")
        if self.loss == "auto":
            return "logistic" if len(self.classes_) == 2 else "softmax"
        return self.loss

    def _get_classes(self) -> tuple[Any, ...]:
        return tuple(self.classes_.tolist())

    def _set_classes(self, labels: Any) -> None:
        classes = unique_labels(labels)
        if self.loss == "logistic" and len(classes) > 2:  # scikit-learn's checks require the first sentence
            raise DataError(
                f"Only binary classification is supported. loss='logistic' got {len(classes):,} classes: use 'softmax'."
            )
        check_class_count(tuple(classes.tolist()), "logistic" if self.loss == "logistic" else "softmax")
        self.classes_ = classes

    def _encode_targets(self, y: Any, reset: bool) -> np.ndarray:
        y = column_or_1d(super()._encode_targets(y, reset), warn=True)
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
        check_classification_targets(y)
        if reset or not hasattr(self, "classes_"):
            self._set_classes(y)
        labels, indices = np.unique(y, return_inverse=True)
        index_by_label = {label: index for index, label in enumerate(self._get_classes())}
        if unknown_labels := [label for label in labels.tolist() if label not in index_by_label]:
            raise DataError(
                f"y has the label {unknown_labels[0]!r}, which is not in classes_. "
                "Call fit() with warm_start=False to restart."
            )
        return np.array([index_by_label[label] for label in labels.tolist()])[indices]

    def _set_fitted_attributes(self, result: Result, state: IncrementalState) -> None:
        super()._set_fitted_attributes(result, state)
        self.coef_ = np.atleast_2d(self.coef_)
        self.intercept_ = np.atleast_1d(np.asarray(self.intercept_, self.coef_.dtype))


def _check_class_weights(classes: tuple[Any, ...], class_indices: np.ndarray, sample_weight: Any) -> None:
    """Raise a `DataError` if only one class has rows of positive weight."""
    weight_mask = np.broadcast_to(
        np.asarray(_prepare_for_sklearn(sample_weight, "sample_weight")) > 0, class_indices.shape
    )
    if len(weighted_indices := np.unique(class_indices[weight_mask])) == 1:
        label = classes[weighted_indices[0]]
        raise DataError(f"sample_weight is positive for only one class, {label!r}. At least two classes are needed.")


def _convert_sparse_frame(frame: Any) -> Any:
    """Return a pandas frame with some sparse columns as a CSC array."""
    row_indices, values = [], []
    for _, column in frame.items():
        if np.array_equal(getattr(column.dtype, "fill_value", np.nan), 0):
            row_indices.append(column.array.sp_index.to_int_index().indices)
            values.append(column.array.sp_values)
        else:
            dense_values = check_array(column.to_numpy(), ensure_2d=False, input_name="X", **ARRAY_CHECKS)
            row_indices.append(np.flatnonzero(dense_values))
            values.append(dense_values[row_indices[-1]])
    offsets = np.cumsum([0, *map(len, values)])
    return sparse.csc_array((np.concatenate(values), np.concatenate(row_indices), offsets), frame.shape)


def _warn_about_leaks(X: Any, labels: list[Any], y: np.ndarray, target_labels: list[Any]) -> None:
    """Issue a `Notice` for each column that leaks a target. It stays a feature: `coef_` has one entry per column."""
    matrix = as_matrix(X)

    def read_column(index: int) -> np.ndarray:
        return X[:, index] if isinstance(X, np.ndarray) else matrix.select_columns(torch.tensor([index])).numpy()[:, 0]

    first_rows = matrix.slice_rows(0, min(len(matrix), SCREENING_ROW_COUNT)).to_dense().numpy()
    matches = match_targets(first_rows, read_column, labels, list(y.reshape(len(y), -1).T), target_labels)
    for label in (labels[index] for index, kind in matches.items() if kind != "label"):
        warn(f"Column {label!r} of X leaks the target, and the estimator uses every column. Drop it from X.")


def _prepare_for_sklearn(values: Any, name: str) -> Any:
    """Convert or reject what scikit-learn would misread: it ignores masks, and casts times to arbitrary units."""
    dtypes = getattr(values, "dtypes", [getattr(values, "dtype", None)])
    for dtype in dtypes if hasattr(dtypes, "__iter__") else [dtypes]:
        if getattr(dtype, "kind", "") in ("m", "M") or getattr(dtype, "is_temporal", bool)():
            raise DataError(f"{name} has dtype {dtype}. Convert dates and durations to numbers, or use torch_gd.fit.")
    if isinstance(values, torch.Tensor) or np.ma.isMaskedArray(values):
        values = as_tensor(values, name).cpu()
        return (values.float() if values.dtype in (torch.float16, torch.bfloat16) else values).numpy()
    return values.astype(np.float32) if isinstance(values, np.ndarray) and values.dtype == np.float16 else values
