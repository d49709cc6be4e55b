"""Settings of the table pipeline that have no user option."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableRules:
    """The defaults apply to new runs. `tables.migration` passes other values to resume a stored run."""

    verify_footers: bool = True  # skip a row labeled "mean" only if its numbers are the mean
    fill_merged_cells: bool = True
    comment_prefixes: tuple[str, ...] = ()  # a ragged row with one of these is a comment whatever it contains
    infer_century: bool = True  # otherwise two-digit years are 1969 to 2068
    year_9999_is_missing: bool = True
    int96_timestamp_unit: str = "us"  # in "ns", the year 9999 overflows to 1816
    ignore_zero_padding: bool = True  # the code 2134 matches the level 02134
    allow_sparse_levels: bool = True
    use_common_dtype: bool = False  # X, y and the weights are float32 only if all their columns are


DEFAULT_RULES = TableRules()
