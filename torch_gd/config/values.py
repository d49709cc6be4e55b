"""The value types of options."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _convert_to_builtin(value: Any) -> Any:
    """Convert arrays, tensors, tuples and ranges to lists, and NumPy scalars to Python scalars."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _convert_to_integer(value: Any) -> Any:
    """Convert an integral float to an int, since Python and YAML parse 1e6 as a float."""
    value = _convert_to_builtin(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


AsBuiltin = BeforeValidator(_convert_to_builtin)
Flag = Annotated[bool, AsBuiltin]
Number = Annotated[float, Field(allow_inf_nan=False), AsBuiltin]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), AsBuiltin]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), AsBuiltin]
Fraction = Annotated[float, Field(ge=0, lt=1), AsBuiltin]
Index = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_convert_to_integer)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_convert_to_integer)]
Degree = Annotated[int, Field(ge=1, le=100), BeforeValidator(_convert_to_integer)]
Numbers = Annotated[list[Number], Field(min_length=1), AsBuiltin]
Column = str | int
ColumnList = Annotated[list[Column], BeforeValidator(lambda value: [value] if isinstance(value, Column) else value)]


class Section(BaseModel):
    """A group of options. Each description appears in error messages and in docs/options.md."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


def option(default: Any, description: str) -> Any:
    """Return a field of a `Section`. A default of `...` makes it required."""
    return Field(default, description=description)
