"""Load the table of a run that began in stored format 1 or 2, under the rules of that format.

The returned encoding carries those rules, so `load_table` applies them to the run's validation file too.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.tables.cells import MISSING_MARKERS
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.files import load_table
from torch_gd.tables.loaded import LoadedTable
from torch_gd.tables.rules import TableRules
from torch_gd.tables.schema.levels import fold_spelling

FORMAT_2_RULES = TableRules(
    verify_footers=False,
    infer_century=False,
    year_9999_is_missing=False,
    int96_timestamp_unit="ns",
    ignore_zero_padding=False,
)
FORMAT_1_RULES = replace(
    FORMAT_2_RULES,
    fill_merged_cells=False,
    comment_prefixes=("#", "//"),
    allow_sparse_levels=False,
    use_common_dtype=True,
)
FORMAT_1_OPTIONS = {"missing": "drop", "dates": [], "levels": "drop_first"}


def load_format_2_table(data: Data, feature_names: list[str], all_levels: bool) -> LoadedTable:
    """Load the table of a format 2 run that stored `feature_names`."""
    return _retry_as_cp1252(lambda data: load_table(data, None, all_levels, FORMAT_2_RULES), data, feature_names)


def load_format_1_table(data: Data, feature_names: list[str]) -> LoadedTable:
    """Load the table of a format 1 run that stored `feature_names`."""

    def load(data: Data) -> LoadedTable:
        try:
            encoding = _learn_encoding(data)
        except DataError:  # format 1 treated some columns with mixed units as categorical
            categorical = {name.partition("=")[0] for name in feature_names if "=" in name}
            encoding = _learn_encoding(data, categorical=[*data.categorical, *categorical])
        if encoding.names != feature_names:
            encoding = _reconstruct_encoding(data, feature_names, encoding)
        return load_table(data, replace(encoding, exact=(), rules=FORMAT_1_RULES))

    return _retry_as_cp1252(load, data.model_copy(update=FORMAT_1_OPTIONS), feature_names)


def _retry_as_cp1252(load: Callable[[Data], LoadedTable], data: Data, feature_names: list[str]) -> LoadedTable:
    """Return `load(data)`, in cp1252 if that gives the stored names: both formats preferred it to chardet's result."""
    for text_encoding in [data.encoding] if data.encoding else [None, "cp1252"]:
        with suppress(DataError):
            loaded = load(data.model_copy(update={"encoding": text_encoding}))
            if loaded.encoding.names == feature_names:
                return loaded
    return load(data)  # the table has changed, which its error or the run's identity check reports


def _learn_encoding(data: Data, **overrides: object) -> Encoding:
    return load_table(data.model_copy(update=overrides), rules=FORMAT_2_RULES).encoding


def _reconstruct_encoding(data: Data, feature_names: list[str], inferred: Encoding) -> Encoding:
    """Derive the encoding from `feature_names`: format 1 inferred other column types and merged more spellings."""
    inputs: dict[str, None] = {}
    named_levels: dict[str, list[str]] = {}  # the levels after the baseline
    for name in feature_names:
        candidates = [column for column in inferred.columns if f"{name}=".startswith(f"{column}=")]
        if not candidates:
            return inferred
        column = max(candidates, key=len)
        inputs[column] = None
        if name != column:
            named_levels.setdefault(column, []).append(name.removeprefix(f"{column}="))
    # A column with one level has no feature name, but its missing values drop rows.
    inputs |= {name: None for name, levels in inferred.levels.items() if len(levels) == 1}
    column_numbers = {name: inferred.columns.index(name) + 1 for name in inputs}
    categorical = [column_numbers[name] for name in named_levels]
    encoding = _learn_encoding(data, features=list(column_numbers.values()), categorical=categorical, exclude=[])
    # A pandas categorical column whose own name is a feature name was read as numbers.
    levels = {name: values for name, values in encoding.levels.items() if name not in feature_names}
    for name, named in named_levels.items():
        spellings = set(map(fold_spelling, named))
        unnamed = [level for level in levels[name] if level not in named and level.casefold() not in MISSING_MARKERS]
        baseline = min(unnamed or levels[name], key=lambda level: fold_spelling(level) in spellings)
        levels[name] = (baseline, *named)
    return replace(encoding, levels=levels)
