"""Expand a directory, a glob or a list to shard files, and give their chunks the same columns."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.tables.cells import fold_text
from torch_gd.tables.readers.opening import translate_read_errors
from torch_gd.tables.table import Table
from torch_gd.tables.text_column import TextColumn

_TABLE_SUFFIXES = {".csv", ".tsv", ".gz", ".parquet", ".pq", ".npy", ".npz", ".xlsx"}


def find_shards(patterns: str | Path | Sequence[str]) -> tuple[list[Path], list[str]]:
    """Return the files, in the order of `patterns` and then of their names, and a notice about ignored files."""
    paths = []
    ignored_names = []
    for pattern in [patterns] if isinstance(patterns, str | Path) else patterns:
        root = Path(pattern)
        if root.is_dir():
            # Spark and similar tools write metadata files such as _SUCCESS and .part-0.crc.
            visible = [
                path
                for path in root.rglob("*")
                if path.is_file() and not any(part[0] in "._" for part in path.relative_to(root).parts)
            ]
            matches = [path for path in visible if path.suffix.lower() in _TABLE_SUFFIXES] or visible
            ignored_names += sorted(path.name for path in set(visible) - set(matches))
        elif root.is_file():
            matches = [root]
        else:
            matches = [path for path in map(Path, glob.glob(str(pattern), recursive=True)) if path.is_file()]  # noqa: PTH207
        if not matches:
            message = "The directory contains no file" if root.is_dir() else "There is no such file"
            raise DataError(message + ("." if isinstance(patterns, str | Path) else f": {quote_text(str(pattern))}."))
        paths += sorted(matches, key=_make_natural_sort_key)
    return paths, [f"Ignored {format_names(ignored_names)}: not a table file extension."] if ignored_names else []


def _make_natural_sort_key(path: Path) -> list[str]:
    """Return a key that sorts part-2 before part-10."""
    return [re.sub(r"\d+", lambda match: match[0].zfill(20), part) for part in path.parts]


def drop_empty_files(paths: Sequence[Path]) -> Sequence[Path]:
    """Return `paths` without zero-byte shards, unless all are empty."""
    return [path for path in paths if path.stat().st_size] or paths


def get_partition_keys(path: Path) -> list[str]:
    """Return the key of each Hive partition directory, such as city=Oslo, in `path`."""
    return [unquote(directory.partition("=")[0]) for directory in path.parent.parts if "=" in directory]


def append_partition_columns(table: Table, relative_path: Path) -> Table:
    """Return `table` with a constant text column for each Hive partition of `relative_path` that it lacks."""
    keys = [key for key in dict.fromkeys(get_partition_keys(relative_path)) if key not in table.names]
    if not keys:
        return table
    import pyarrow.dataset as ds

    with translate_read_errors("The partition directory", pa.ArrowException, UnicodeError):
        partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
        values = ds.get_partition_keys(partitioning.parse(relative_path.as_posix()))
    codes = np.zeros(len(table), np.intp)
    columns = [TextColumn.from_codes([values[key] or ""] if len(table) else [], codes) for key in keys]
    return replace(table, header=[*(table.header or table.names), *keys], columns=[*table.columns, *columns])


def align_columns(table: Table, template: Table) -> Table:
    """Return `table` with its columns in the order of `template`, the first shard."""
    if table.names == template.names:
        return table
    columns_by_name = {fold_text(name): column for name, column in zip(table.names, table.columns, strict=True)}
    expected_names = list(map(fold_text, template.names))
    # pandas writes an index only if it is not 0, 1, 2, …, so some shards may lack it.
    optional_names = set(map(fold_text, table.index_columns + template.index_columns))
    if (columns_by_name.keys() ^ set(expected_names)) - optional_names or len(columns_by_name) < len(table.names):
        raise DataError(
            f"{quote_text(table.shard_name)} has the columns {format_names(table.names, 20)}, but "
            f"{quote_text(template.shard_name)} has {format_names(template.names, 20)}. Shards need the same columns."
        )
    columns = [
        columns_by_name[name] if name in columns_by_name else np.full(len(table), np.nan) for name in expected_names
    ]
    return replace(table, header=template.header, columns=columns, index_columns=template.index_columns)
