"""Default column names and the row count check. Array inputs use these without importing pyarrow."""

from torch_gd.errors import DataError


def make_numbered_names(count: int) -> list[str]:
    """Return the names of `count` columns that have no header."""
    return [f"column {index + 1}" for index in range(count)]


def make_target_names(count: int) -> list[str]:
    """Return the names of `count` targets that were passed as an array."""
    return ["y"] if count == 1 else [f"y{index + 1}" for index in range(count)]


def check_row_count(expected: int, actual: int, name: str) -> None:
    """Raise a `DataError` unless the targets or weights `name` have the `expected` row count of X."""
    if actual != expected:
        raise DataError(f"X has {expected:,} rows and {name} has {actual:,}. Pass one value per row.")
