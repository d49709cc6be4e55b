"""Load a table file, or its shards, as a dataset."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from torch_gd.config.data import VALIDATION_TARGET_RULE, Data
from torch_gd.config.formula import parse_formula
from torch_gd.errors import DataError
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.encoding.building import (
    ChunkSource,
    ColumnSelection,
    encode_chunks,
    select_training_columns,
)
from torch_gd.tables.encoding.direct import load_npy_directly
from torch_gd.tables.encoding.sparse_files import load_sparse_files
from torch_gd.tables.formulas.selection import resolve_targets
from torch_gd.tables.labels import parse_labels
from torch_gd.tables.loaded import DEFAULT_REQUEST, LoadedTable, ModelRequest
from torch_gd.tables.readers.context import ReadContext
from torch_gd.tables.readers.formats import STREAM_THRESHOLD_BYTES, TableReader, append_targets, open_table
from torch_gd.tables.readers.opening import prefix_errors
from torch_gd.tables.readers.shards import find_shards
from torch_gd.tables.readers.sparse_files import detect_sparse_format
from torch_gd.tables.readers.target_files import TargetFiles, find_target_files
from torch_gd.tables.rules import DEFAULT_RULES, TableRules
from torch_gd.tables.schema.matching import match_columns
from torch_gd.tables.table import Table, find_column_index, find_column_indices


def load_table(
    data: Data,
    encoding: Encoding | None = None,
    all_levels: bool = False,
    rules: TableRules = DEFAULT_RULES,
    request: ModelRequest = DEFAULT_REQUEST,
) -> LoadedTable:
    """Read and encode `data.path`.

    Args:
        data: the path, the target and the options for reading.
        encoding: a trained encoding to apply, with its own rules. If None, one is learned from the table.
        all_levels: keep the first level of each categorical column, unless `data.levels` overrides it.
        rules: the rules under which an encoding is learned.
        request: what the model needs from the table.

    Raises:
        DataError: if a file cannot be read, or has no usable rows or columns.
    """
    assert data.path is not None
    with prefix_errors(data.path):
        paths, notices = find_shards(data.path)
        if target_files := find_target_files(paths, data):
            paths = target_files.exclude_from(paths)
            notices += target_files.notices
        # The config cannot check this, because only the file system tells a directory from a column name.
        if data.validation_data and bool(target_files) != bool(data.validation_target):
            raise DataError(f"data.{VALIDATION_TARGET_RULE}")
        if detect_sparse_format(paths[0], data):
            if request.formula is not None:
                raise DataError("A formula needs a table with named columns, but this is a sparse file. Remove it.")
            loaded = load_sparse_files(paths, target_files, data, encoding)
        else:
            expected_names = encoding.columns if encoding else [*data.targets, *(data.features or [])]
            if request.formula is not None:
                expected_names = [*expected_names, *parse_formula(request.formula).named_columns]
            context = ReadContext(data, list(map(str, expected_names)), encoding, encoding.rules if encoding else rules)
            loaded = _load_tabular_files(paths, target_files, context, all_levels, request)
    return loaded._replace(notices=notices + loaded.notices, labels=loaded.labels and parse_labels(loaded.labels))


def _load_tabular_files(
    paths: list[Path], target_files: TargetFiles | None, context: ReadContext, all_levels: bool, request: ModelRequest
) -> LoadedTable:
    reader = open_table(paths, context)
    if target_files:
        reader = append_targets(reader, paths, target_files)
    stream = context.data.stream
    if stream and not reader.is_streamable:
        raise DataError("data.stream=true needs .npy, Parquet or shards. Convert the file, or remove the option.")
    if stream is None:
        stream = reader.is_streamable and reader.nbytes > STREAM_THRESHOLD_BYTES
    cached_chunks = None if stream or reader.npy_files else list(reader.read_chunks())

    def read_chunks() -> Iterable[Table]:
        return cached_chunks or reader.read_chunks()

    selection = _select_columns(reader, read_chunks, context, all_levels, request)
    dtypes = selection.select_dtypes(read_chunks() if reader.is_sharded else islice(read_chunks(), 1))
    loaded = load_npy_directly(reader.npy_files, selection, dtypes, stream) if reader.npy_files else None
    return loaded or encode_chunks(read_chunks, selection, dtypes, stream)


def _select_columns(
    reader: TableReader, read_chunks: ChunkSource, context: ReadContext, all_levels: bool, request: ModelRequest
) -> ColumnSelection:
    first_chunk = next(iter(read_chunks()))
    data = context.data
    weight_columns = [] if data.sample_weight is None else [data.sample_weight]
    if encoding := context.encoding:
        names = encoding.columns
        weight_names = [names[find_column_index(names, column, "data.sample_weight")] for column in weight_columns]
        column_indices, notices = match_columns(first_chunk, encoding, [*encoding.targets, *weight_names])
        return ColumnSelection(encoding, column_indices, weight_names, notices, is_training=False, request=request)
    if reader.appended_target_count:
        target_indices = list(range(len(first_chunk.columns)))[-reader.appended_target_count :]
    else:
        target_indices = find_column_indices(first_chunk, data.targets, "data.target")
    target_indices = resolve_targets(first_chunk, request, target_indices)
    weight_indices = find_column_indices(first_chunk, weight_columns, "data.sample_weight")
    key_indices = [
        None if column is None else find_column_indices(first_chunk, [column], option_name)[0]
        for option_name, column in (("data.groups", data.groups), ("data.order_by", data.order_by))
    ]
    return select_training_columns(
        first_chunk, read_chunks, data, target_indices, weight_indices, all_levels, context.rules, request, *key_indices
    )
