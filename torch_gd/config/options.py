"""The `model` and `train` sections. Together they are the keyword options of `fit`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

from pydantic import BeforeValidator, ConfigDict, Field, InstanceOf, model_validator

from torch_gd.config.formula import parse_formula
from torch_gd.config.values import (
    AsBuiltin,
    Count,
    Degree,
    Flag,
    Fraction,
    Index,
    NonNegative,
    Numbers,
    Positive,
    Section,
    option,
)

Method = Literal["batch", "sgd", "minibatch"]
EngineName = Literal["manual", "autograd"]


class LossSpec(NamedTuple):
    """A built-in loss. It refers to its class by name, because model/losses.py imports torch."""

    class_name: str
    option_names: tuple[str, ...] = ()  # the dataclass fields of the class, each an option of `Train`
    is_classification: bool = False  # whether y has labels


LOSS_SPECS = {
    "mse": LossSpec("MSE"),
    "half_mse": LossSpec("HalfMSE"),
    "half_sse": LossSpec("HalfSSE"),
    "huber": LossSpec("Huber", ("huber_delta",)),
    "quantile": LossSpec("Quantile", ("quantile",)),
    "epsilon_insensitive": LossSpec("EpsilonInsensitive", ("epsilon",)),
    "squared_epsilon_insensitive": LossSpec("SquaredEpsilonInsensitive", ("epsilon",)),
    "logistic": LossSpec("Logistic", is_classification=True),
    "softmax": LossSpec("Softmax", is_classification=True),
    "poisson": LossSpec("Poisson"),
    "gamma": LossSpec("Gamma"),
}
LOSS_OPTION_NAMES = [name for spec in LOSS_SPECS.values() for name in spec.option_names]
if TYPE_CHECKING:
    LossName = str
else:
    LossName = Literal[*LOSS_SPECS]


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validation splitter."""

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterable[tuple[Any, Any]]:
        """Yield the train indices and the validation indices of each fold."""

    def get_n_splits(self) -> int:
        """Return the number of folds."""


Splits = Annotated[list[Any], Field(min_length=1), AsBuiltin]  # of (train indices, validation indices)
Strength = NonNegative | Literal["cv"] | Annotated[list[NonNegative], Field(min_length=1), AsBuiltin]


class InverseTime(Section):
    """η = t0 / (t + t1)"""

    schedule: Literal["inverse_time"]
    t0: Positive = option(..., "the numerator of η = t0 / (t + t1), above 0")
    t1: Positive = option(..., "the offset in η = t0 / (t + t1), above 0")


class Power(Section):
    """η = start / (1 + t / t1)^power"""

    schedule: Literal["power"]
    start: Positive = option(..., "the initial learning rate in η = start / (1 + t / t1)^power, above 0")
    power: Positive = option(0.25, "the exponent, above 0")
    t1: Positive = option(1.0, "the time scale of the decay in rows, above 0")


class Cosine(Section):
    """Cosine annealing from `start` to `end`, over the entire run."""

    schedule: Literal["cosine"]
    start: Positive = option(..., "the initial learning rate, above 0")
    end: NonNegative = option(0.0, "the learning rate at the end of the last epoch, 0 or above")


Schedule = Annotated[InverseTime | Power | Cosine, Field(discriminator="schedule")]


class Optimizer(Section):
    """The name of a `torch.optim` class. Further keys are arguments of that class."""

    model_config = ConfigDict(extra="allow")
    name: str


def _get_dtype_name(value: Any) -> Any:
    """Return "float32" for torch.float32, np.float32 and np.dtype("float32"), and likewise for other dtypes."""
    return value and getattr(value, "__name__", str(value)).removeprefix("torch.")


class Model(Section):
    """The hypothesis."""

    degree: Degree = option(1, "the degree of the polynomial: an integer from 1 (linear) to 100")
    intercept: Flag = option(True, "`true` to fit θ₀, `false` for a model through the origin")
    binary_powers: Flag = option(False, "`true` to include the powers of 0/1 columns, which duplicate those columns")
    formula: str | None = option(
        None, "the target and the terms, for a table or a data frame, as in `log(price) ~ log(area) * grade + C(zip)`"
    )


class Train(Section):
    """The training options."""

    method: Method = option("batch", "`batch`, `sgd` or `minibatch`")
    engine: EngineName = option("manual", "`manual` (hand-derived gradients) or `autograd`")
    loss: LossName = option("mse", "one of " + ", ".join(f"`{name}`" for name in LOSS_SPECS))
    lr: Literal["auto"] | Positive | Schedule | Callable[[float], Any] = option(
        "auto",
        "the learning rate: `auto`, a finite number above 0, or a schedule (`inverse_time`, `power`, `cosine`) "
        "such as `{schedule: inverse_time, t0: 5, t1: 50}`; in Python, also a function of t",
    )
    epochs: Count | None = option(
        None, "an integer above 0: exact with an explicit `lr` (100 if omitted), a maximum with `auto` or `tol`"
    )
    tol: Positive | None = option(
        None, "a number above 0: stop once the loss is within this fraction of the optimal loss"
    )
    batch_size: Count = option(32, "the rows in a mini-batch: an integer above 0")
    steps_per_batch: Count = option(1, "the updates made on each mini-batch: an integer above 0")
    sampling: (
        Literal["shuffle", "replacement", "sequential"] | Annotated[list[Index], Field(min_length=1), AsBuiltin]
    ) = option("shuffle", "`shuffle`, `replacement`, `sequential`, or a list of row indices counted from 0")
    init: Literal["zeros", "random"] | Numbers | Annotated[list[Numbers], AsBuiltin] = option(
        "zeros",
        "`zeros`, `random`, or a list of numbers, intercept first; for several targets, also of lists",
    )
    momentum: Fraction = option(0.0, "a number from 0 to below 1, as in `torch.optim.SGD`")
    nesterov: Flag = option(False, "`true` for Nesterov's form of momentum")
    average: Flag | Index = option(
        False, "`true` to report the mean of all iterates, or the number of initial epochs to exclude from that mean"
    )
    precondition: Literal["auto", "none", "standardize", "whiten"] = option(
        "auto", "`none`, `standardize`, `whiten`, or `auto`: `none` with an explicit `lr`, else selected from the data"
    )
    l1: Strength = option(
        0.0,
        "the L1 (lasso) regularization, 0 or above: adds l1·‖θ without θ₀‖₁; a list with one value per target; "
        "or `cv` to select it by cross-validation",
    )
    l2: Strength = option(
        0.0,
        "the L2 (ridge) regularization, 0 or above: adds (l2 / 2)·‖θ without θ₀‖²; a list with one value per target; "
        "or `cv` to select it by cross-validation",
    )
    folds: Annotated[Count, Field(ge=2)] | InstanceOf[Splitter] | Splits = option(
        5,
        "the folds of cross-validation: an integer, 2 or above; in Python, also a scikit-learn splitter or a list of "
        "(train indices, validation indices)",
    )
    standardize_penalty: Flag | Literal["auto", "centered"] = option(
        "auto",
        "`true` to penalize the coefficients of numeric columns scaled to variance 1; `centered` also centers the "
        "factors of a polynomial, and leaves sparse columns unscaled; `auto`: `centered` with `cv`, else `false`",
    )
    huber_delta: Positive = option(1.0, "the residual, above 0, at which the Huber loss becomes linear")
    quantile: Annotated[Positive, Field(lt=1)] = option(0.5, "the quantile to predict, above 0 and below 1")
    epsilon: NonNegative = option(0.1, "the residual, 0 or above, up to which the ε-insensitive losses are 0")
    frequency_weights: Flag = option(False, "`true` if the weights count repeated rows, for the standard errors")
    cov_type: Literal["nonrobust", "HC1", "HC3"] = option(
        "nonrobust", "the standard errors: `nonrobust`, or the heteroskedasticity-robust `HC1` or `HC3`"
    )
    validation_fraction: Fraction = option(0.0, "the fraction of rows held out for validation, from 0 to below 1")
    patience: Count | None = option(
        None, "the number of epochs without a lower validation loss before early stopping, which keeps the best θ"
    )
    optimizer: Annotated[
        Optimizer | None, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)
    ] = option(None, "a `torch.optim` name such as `Adam`, or `{name: Adam, betas: [0.9, 0.99]}`")
    record: Literal["epoch", "step"] = option("epoch", "`epoch` or `step`: how often the history gets a row")
    seed: Index = option(0, "the random seed of row orders, splits and `init: random`: an integer, 0 or above")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), BeforeValidator(lambda value: str(value))] = (
        option("auto", "`cpu`, `cuda`, `cuda:N`, or `auto`: the device of the data")
    )
    dtype: Annotated[Literal["auto", "float32", "float64"], BeforeValidator(_get_dtype_name)] = option(
        "auto", "`float32`, `float64`, or `auto`: float32 for float32 data, else float64"
    )
    kernel: Literal["auto", "plain", "scan", "triton"] = option(
        "auto",
        "the manual engine's back end: `plain` (eager torch), the parallel `scan`, `triton`, or `auto` for the fastest",
    )

    @property
    def has_automatic_lr(self) -> bool:
        """Whether the learning rate is selected automatically."""
        return self.lr == "auto"

    @property
    def has_automatic_preconditioner(self) -> bool:
        """Whether `precondition` allows whitening, on which the certificates of the batch solvers rely."""
        return self.precondition in ("auto", "whiten")

    @property
    def is_classification(self) -> bool:
        """Whether y has class labels."""
        return LOSS_SPECS[self.loss].is_classification

    @property
    def cv_penalty_name(self) -> str | None:
        """The name of the penalty whose strength cross-validation selects, if any."""
        return "l1" if self.l1 == "cv" else "l2" if self.l2 == "cv" else None

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.nesterov and not self.momentum and not self.has_automatic_lr:
            raise ValueError("nesterov needs momentum, but momentum=0. Add momentum=0.9, or remove nesterov.")
        if isinstance(self.init, list) and len({len(row) if isinstance(row, list) else 0 for row in self.init}) != 1:
            raise ValueError("init has lists of different lengths. Give one number for each target in each.")
        if self.l1 == self.l2 == "cv":
            raise ValueError("l1 and l2 are both cv. Give a number for one of them.")
        if self.l1 and self.precondition == "whiten":
            raise ValueError(
                f"whitening mixes the coefficients that l1={self.l1} sets to 0. Use precondition=standardize."
            )
        if self.l1 and self.optimizer and self.optimizer.name.lower() != "sgd":
            raise ValueError(
                f"l1 needs proximal SGD steps, and {self.optimizer.name} rescales them. Remove the optimizer."
            )
        if self.optimizer and (self.engine == "manual" or self.has_automatic_lr):
            raise ValueError(
                f"optimizer {self.optimizer.name} runs in torch.optim with an explicit learning rate. "
                "Set engine=autograd and a number for lr."
            )
        return self

    def find_unused_options(self) -> dict[str, str]:
        """Return the options that were set but have no effect on this run, each with the reason."""
        return {
            name: reason
            for name, reason in self.find_inapplicable_options().items()
            if name in self.model_fields_set and getattr(self, name) != Train.model_fields[name].default
        }

    def find_inapplicable_options(self) -> dict[str, str]:
        """Return the options that have no effect on this run, whether set or not, each with the reason."""
        other_loss_options = [name for name in LOSS_OPTION_NAMES if name not in LOSS_SPECS[self.loss].option_names]
        rules = [
            (self.method != "minibatch", f"method={self.method}", ["batch_size", "steps_per_batch"]),
            (self.method == "batch", "method=batch", ["sampling", "average"]),
            (self.has_automatic_lr, "lr=auto", ["momentum", "nesterov", "average"]),
            (True, f"loss={self.loss}", other_loss_options),
            (not self.cv_penalty_name, "no penalty set to cv", ["folds"]),
            (self.engine == "autograd", "engine=autograd", ["kernel"]),
        ]
        return {name: reason for applies, reason, names in rules if applies for name in names}


class Options(Train, Model):
    """All options of a fit, except the data."""

    @model_validator(mode="before")
    @classmethod
    def _apply_formula_intercept(cls, values: Any) -> Any:
        """Validate `formula`, and omit the intercept if it has `- 1` or `+ 0`."""
        formula = values.get("formula") if isinstance(values, dict) else None
        if isinstance(formula, str) and not parse_formula(formula).has_intercept:
            return values | {"intercept": False}
        return values
