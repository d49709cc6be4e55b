"""The `data` section: the source of the data, and how its columns are encoded."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from torch_gd.config.values import (
    AsBuiltin,
    Column,
    ColumnList,
    Count,
    Degree,
    Flag,
    Fraction,
    Index,
    NonNegative,
    Number,
    Numbers,
    Section,
    option,
)


def _wrap_scalar_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


AsList = BeforeValidator(_wrap_scalar_in_list)
Paths = str | Annotated[list[str], Field(min_length=1)]
DatePart = Literal["trend", "month", "weekday", "hour"]
VALIDATION_TARGET_RULE = (
    "validation_target goes with validation_data and a target in .npy files. "
    "Give all three, or remove the validation options."
)


class Synthetic(Section):
    """Data generated from a known polynomial."""

    rows: Count = option(1000, "the number of rows")
    features: Count = option(1, "the number of columns")
    degree: Degree = option(1, "the degree of the true polynomial")
    theta: Numbers | None = option(None, "the true θ, intercept first; drawn from the seed if omitted")
    target: Literal["normal", "logistic", "softmax", "poisson", "gamma"] = option(
        "normal", "the distribution of y: `normal`, or that of the loss `logistic`, `softmax`, `poisson` or `gamma`"
    )
    classes: Annotated[Count, Field(ge=2, le=10_000)] = option(
        3, "the number of classes, from 2, with `target: softmax`"
    )
    noise: NonNegative = option(1.0, "the standard deviation of the normal noise on y")
    range: Annotated[Numbers, Field(min_length=2, max_length=2)] | None = option(
        None, "`[low, high]` for uniform columns; standard normal if omitted"
    )
    correlation: Fraction = option(0.0, "the correlation of any two columns, from 0 to below 1")
    seed: Index = option(0, "the random seed of the data: an integer")

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError(f"range is {self.range}. Write it as [low, high], with low below high.")
        return self


class Columns(Section):
    """How the columns of a table or a data frame are selected and encoded."""

    features: ColumnList | None = option(None, "the columns to use, as in `[area, age]`; all others if omitted")
    exclude: ColumnList = option([], "the columns to exclude, as in `id` or `[id, name]`")
    categorical: ColumnList = option([], "the columns to one-hot encode regardless of their type, as in `[zip]`")
    missing: Literal["fill", "drop"] = option(
        "fill", "`fill` to impute missing values and add indicator columns, or `drop` to drop their rows"
    )
    missing_values: Annotated[list[Number | str], AsList, AsBuiltin] = option(
        [], "additional numbers or strings that denote a missing value, as in `[-200, unknown]`"
    )
    dates: Annotated[list[DatePart], AsList, AsBuiltin] = option(
        ["trend"], "the features derived from a date: any of `[trend, month, weekday, hour]`; `[]` excludes dates"
    )
    levels: Literal["auto", "all", "drop_first"] = option(
        "auto", "`all` or `drop_first` of a column's levels; `auto` keeps all with a penalty or no intercept"
    )


class Data(Columns):
    """The source of the data, and the format of its file."""

    path: Paths | None = option(None, "a table file, or a directory, glob or list of shards, relative to the config")
    target: Column | Annotated[list[Column], Field(min_length=1)] | None = option(
        None,
        "the column to predict: a name, a number counted from 1, a list of these, or a `.npy` file, directory or glob",
    )
    sample_weight: Column | None = option(None, "the column with the sample weights")
    groups: Column | None = option(None, "the column of group labels; validation and folds never split a group")
    order_by: Column | None = option(None, "the column that orders the rows in time; validation uses later rows")
    validation_data: Paths | None = option(None, "a second table, on which the validation loss is computed")
    validation_target: str | None = option(
        None, "the `.npy` file, directory or glob with the targets of `validation_data`, if `target` is also a file"
    )
    separator: str | None = option(None, "one character, `tab` or `whitespace`; detected if omitted")
    decimal: Literal[".", ","] | None = option(None, "the decimal mark, `.` or `,`; detected if omitted")
    encoding: str | None = option(None, "the text encoding, such as `cp1252`; detected if omitted")
    day_first: Flag | None = option(
        None, "`true` if 01/02/2024 is in February, `false` if in January; detected if omitted"
    )
    header: Flag | None = option(None, "`true` if the first row names the columns; detected if omitted")
    sheet: Column | None = option(None, "the sheet of a workbook: a name, or a number counted from 1")
    stream: Flag | None = option(
        None, "`true` to train out-of-core on `.npy`, Parquet, shards or synthetic data; by size if omitted"
    )
    x: Numbers | list[Numbers] | None = option(None, "inline inputs: a list of numbers, or a list of rows")
    y: Numbers | None = option(None, "inline targets: a list of numbers")
    synthetic: Synthetic | None = option(None, "settings of the seeded generator")

    @property
    def targets(self) -> list[Column]:
        """`target` as a list."""
        return [] if self.target is None else _wrap_scalar_in_list(self.target)

    @property
    def target_file(self) -> str | None:
        """`target` if it is a file and not a column: it ends in `.npy`, or equals `validation_target`."""
        target = self.targets[0] if len(self.targets) == 1 else None
        if not isinstance(target, str):
            return None
        return target if target.lower().endswith(".npy") or target == self.validation_target else None

    def copy_for_validation(self) -> Self:
        """Return a copy that reads `validation_data` instead of `path`."""
        target = self.validation_target or self.target
        return self.model_copy(update={"path": self.validation_data, "target": target})

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        sources = [name for name in ("path", "synthetic", "x") if getattr(self, name) is not None]
        if len(sources) != 1:
            source_names = " and ".join(sources) or "no source"
            raise ValueError(f"found {source_names}. Give one of: path with target, synthetic, or x with y.")
        if (self.x is None) != (self.y is None):
            raise ValueError("x and y are both required for inline data. Give both lists.")
        if self.validation_target and not self.validation_data:
            raise ValueError(VALIDATION_TARGET_RULE)
        if self.target_file and self.validation_data and not self.validation_target:
            raise ValueError(VALIDATION_TARGET_RULE)
        if self.path is None:
            for name, field in type(self).model_fields.items():
                if name not in ("x", "y", "synthetic", "stream") and getattr(self, name) != field.default:
                    raise ValueError(f"{name}={getattr(self, name)!r} applies only to a file, but path is not set.")
        return self
