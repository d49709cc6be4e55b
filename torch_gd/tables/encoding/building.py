"""Encode the chunks of a table as a `Dataset`, in memory or in temporary files."""

import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import IO

import numpy as np

from torch_gd.config.data import Columns
from torch_gd.config.expressions import ELEMENTWISE_FUNCTIONS
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import DataError
from torch_gd.system.distributed import Shard
from torch_gd.system.files import get_scratch_directory
from torch_gd.tables.encoding.encoder import Encoder
from torch_gd.tables.encoding.learning import learn_encoding
from torch_gd.tables.encoding.matrix import (
    Features,
    allocate_matrix,
    assemble_features,
    select_float_dtype,
    should_use_sparse,
    stack_columns,
)
from torch_gd.tables.encoding.parsing import ParsedChunk, make_domain_error, parse_chunks
from torch_gd.tables.encoding.row_keys import KeyColumns, LabelColumnCoder
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.formulas.learning import FormulaLearner
from torch_gd.tables.formulas.matrix import count_numbers
from torch_gd.tables.formulas.selection import infer_formula_schema
from torch_gd.tables.labels import Labels
from torch_gd.tables.loaded import DEFAULT_REQUEST, LoadedTable, ModelRequest
from torch_gd.tables.rules import DEFAULT_RULES, TableRules
from torch_gd.tables.schema.inference import infer_order_type, infer_schema
from torch_gd.tables.schema.numbers import clear_missing_values
from torch_gd.tables.sparse import wrap_array
from torch_gd.tables.table import Table

ChunkSource = Callable[[], Iterable[Table]]

PROBE_ROWS = 64  # rows from which a streamed dataset's dtypes and row size are taken


@dataclass(frozen=True)
class ColumnSelection:
    """The columns of one table that are in use."""

    encoding: Encoding  # if `is_training`, it has the column types but no learned values
    column_indices: dict[str, int]
    weight_names: list[str]  # empty, or the name of the weight column
    notices: list[str]
    is_training: bool
    request: ModelRequest = DEFAULT_REQUEST
    keys: KeyColumns = field(default_factory=KeyColumns)

    @property
    def column_groups(self) -> list[Sequence[str]]:
        """The names of the source columns of X, y and the weights."""
        return [self.encoding.sources, self.encoding.targets, self.weight_names]

    def select_dtypes(self, tables: Iterable[Table]) -> list[type]:
        """Return the dtypes of X, y and the weights, given at least one chunk of each file."""
        all_float64: list[type] = [np.float64] * 3
        if self.encoding.levels or self.encoding.formula:
            return all_float64
        dtypes: list[type] = [np.float32] * 3
        for table in tables:
            groups = [[table.columns[self.column_indices[name]] for name in names] for names in self.column_groups]
            if self.encoding.rules.use_common_dtype:
                is_float32 = all(getattr(column, "dtype", None) == np.float32 for column in chain(*groups))
                return dtypes if is_float32 else all_float64
            chunk_dtypes = list(map(select_float_dtype, groups))
            if chunk_dtypes[0] is np.float64:
                return all_float64
            dtypes = [np.result_type(*pair).type for pair in zip(dtypes, chunk_dtypes, strict=True)]
        return dtypes


def select_training_columns(
    first_chunk: Table,
    read_chunks: ChunkSource,
    options: Columns,
    target_indices: Sequence[int],
    weight_indices: Sequence[int],
    all_levels: bool,
    rules: TableRules = DEFAULT_RULES,
    request: ModelRequest = DEFAULT_REQUEST,
    groups_index: int | None = None,
    order_index: int | None = None,
) -> ColumnSelection:
    """Select the inputs of a training table, and infer their types."""

    def read_cleared_chunks() -> Iterator[Table]:
        return (clear_missing_values(table, options.missing_values) for table in read_chunks())

    keys = KeyColumns(groups_index)
    if order_index is not None:
        keys = KeyColumns(groups_index, order_index, infer_order_type(read_cleared_chunks(), order_index))
    if groups_index is not None and options.features is None:
        options = options.model_copy(update={"exclude": [*options.exclude, groups_index + 1]})
    arguments = first_chunk, read_cleared_chunks(), options, target_indices, weight_indices, rules
    draft, notices = infer_schema(*arguments) if request.formula is None else infer_formula_schema(*arguments, request)
    if options.levels != "auto":
        all_levels = options.levels == "all"
    column_indices = {name: index for index, name in enumerate(first_chunk.names)}
    weight_names = [first_chunk.names[index] for index in weight_indices]
    draft = replace(draft, drop_first=not all_levels)
    return ColumnSelection(draft, column_indices, weight_names, notices, True, request, keys)


def make_block(X: Features, y: np.ndarray, weight: np.ndarray) -> Block:
    """Wrap X, y of shape (n, k), and weights of shape (n, 1), or (n, 0) if there are none."""
    matrix = DenseMatrix(wrap_array(X)) if isinstance(X, np.ndarray) else X
    return Block(matrix, wrap_array(y), wrap_array(weight[:, 0]) if weight.shape[1] else None)


def make_dataset(read_rows: Callable[[int, int], Block], row_count: int, stream: bool) -> Dataset:
    """Return a dataset that calls the thread-safe `read_rows` on each read if `stream`, and otherwise once."""
    if not stream:
        return Dataset.from_block(read_rows(0, row_count))
    probe = Dataset.from_block(read_rows(0, min(row_count, PROBE_ROWS)), Shard(0, row_count))
    return replace(probe, n_local_samples=row_count, read_rows=read_rows, in_memory_block=None)


def encode_chunks(
    read_chunks: ChunkSource, selection: ColumnSelection, dtypes: list[type], stream: bool, column_major: bool = False
) -> LoadedTable:
    """Encode the usable rows, after learning the encoding if `selection.is_training`."""
    encoding = selection.encoding
    notices = selection.notices
    has_labels = selection.request.has_labels
    x_dtype, y_dtype, weight_dtype = dtypes

    def parse_all() -> Iterator[ParsedChunk]:
        output_names = [*selection.encoding.targets, *selection.weight_names]
        chunks = parse_chunks(
            read_chunks(), selection.column_indices, selection.encoding, output_names, selection.is_training, has_labels
        )
        return map(selection.keys.parse_keys, chunks)

    cached_chunks = None if stream else list(parse_all())
    row_count = 0
    if selection.is_training:
        chunks: Iterable[ParsedChunk] = cached_chunks or parse_all()
        if learner := encoding.formula and FormulaLearner(encoding.formula):
            chunks = learner.observe_chunks(chunks)
        learned, learning_notices, row_count = learn_encoding(chunks, encoding, selection.weight_names, has_labels)
        notices = notices + learning_notices
        if row_count:  # otherwise the draft still has the columns whose missing cells the error counts
            encoding = learner.complete_encoding(learned, selection.request.is_distributed) if learner else learned
        else:
            encoding = replace(encoding, formula=None)
    encoder = Encoder(encoding, is_training=selection.is_training)
    class_coder = LabelColumnCoder(encoding.targets[0])
    groups_names = (name for name, index in selection.column_indices.items() if index == selection.keys.groups_index)
    group_coder = LabelColumnCoder(next(groups_names, ""))
    group_codes, order_keys = [], []

    def get_targets(chunk: ParsedChunk, name: str) -> np.ndarray:
        if has_labels:
            return class_coder.encode_column(chunk, chunk.get_labels(name))
        values = chunk.get_numbers(name)
        if encoding.target_transform:
            with np.errstate(all="ignore"):
                values = ELEMENTWISE_FUNCTIONS[encoding.target_transform](values, dtype=np.float64)
            if (undefined_mask := ~np.isfinite(values)).any():
                raise make_domain_error(chunk, [name], undefined_mask, f"{encoding.target_transform}({name})")
        return values

    def encode_chunk(chunk: ParsedChunk) -> list[np.ndarray]:
        numbers, codes = encoder.encode_chunk(chunk, x_dtype, column_major and not encoding.levels)
        y = stack_columns([get_targets(chunk, name) for name in encoding.targets], len(codes), y_dtype)
        weight = stack_columns(list(map(chunk.get_numbers, selection.weight_names)), len(codes), weight_dtype)
        if chunk.groups is not None:
            group_codes.append(group_coder.encode_column(chunk, chunk.groups))
        if chunk.order_keys is not None:
            order_keys.append(chunk.order_keys[chunk.keep_mask])
        return [numbers, codes, y, weight]

    if cached_chunks is None:
        arrays = _concatenate_on_disk(map(encode_chunk, parse_all()), row_count * _count_row_bytes(encoding, dtypes))
    elif len(cached_chunks) == 1:
        arrays = encode_chunk(cached_chunks[0])
    else:
        kept_count = sum(int(chunk.keep_mask.sum()) for chunk in cached_chunks)
        arrays = _concatenate_in_memory(map(encode_chunk, cached_chunks), kept_count)
    numbers, codes, y, weight = arrays
    if not len(y):
        hint = f": there are {encoder.dropped}. Fill the cells, or list such inputs under data.exclude"
        raise DataError(f"No row is left to use{hint if encoder.dropped.row_count else ''}.")
    if not encoding.n_features:
        raise DataError("No column is left to predict from: each column is empty or has only one category.")
    use_sparse = should_use_sparse(len(y), encoding)

    def read_rows(start: int, stop: int) -> Block:
        X = assemble_features(numbers[start:stop], codes[start:stop], encoding, use_sparse)
        return make_block(X, y[start:stop], weight[start:stop])

    notices = [*encoder.chunk_notices, *notices, *encoder.format_notices("Left out")]
    labels = class_coder.merge_spellings(notices) if selection.is_training else class_coder.values
    groups = Labels(np.concatenate(group_codes), group_coder.merge_spellings(notices)) if group_codes else None
    return LoadedTable(
        make_dataset(read_rows, len(y), stream),
        encoding,
        list(dict.fromkeys(notices)),
        labels if has_labels else None,
        groups,
        np.concatenate(order_keys) if order_keys else None,
    )


def _count_row_bytes(encoding: Encoding, dtypes: list[type]) -> int:
    x_size, y_size, weight_size = (np.dtype(dtype).itemsize for dtype in dtypes)
    numeric_count = count_numbers(encoding.formula) if encoding.formula else int((~encoding.one_hot_mask).sum())
    return x_size * numeric_count + 4 * len(encoding.levels) + y_size * len(encoding.targets) + weight_size


def _concatenate_in_memory(chunks: Iterator[list[np.ndarray]], row_count: int) -> list[np.ndarray]:
    """Concatenate each array over `chunks`, with only one chunk in memory at a time."""
    results: list[np.ndarray] = []
    start = 0
    for arrays in chunks:
        results = results or [allocate_matrix(row_count, array.shape[1], array.dtype.type) for array in arrays]
        for result, array in zip(results, arrays, strict=True):
            result[start : start + len(array)] = array
        start += len(arrays[0])
    return results


def _concatenate_on_disk(chunks: Iterator[list[np.ndarray]], nbytes: int) -> list[np.ndarray]:
    """Concatenate each array over `chunks` in an unnamed memory-mapped file. `nbytes` is their total, or 0."""
    directory = get_scratch_directory()
    required = f"{nbytes / 1e9:,.2f} GB" if nbytes else "disk space"
    hint = f"Streaming needs {required} in {directory}. Free the space, or set TMPDIR to a larger disk."
    try:
        if nbytes > (free_bytes := shutil.disk_usage(directory).free):
            raise DataError(f"Only {free_bytes / 1e9:,.2f} GB are free. {hint}")
        with ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=directory)) for _ in range(4)]
            row_count = 0
            for arrays in chunks:
                row_count += len(arrays[0])
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.ravel().data)  # on a full disk, writing through a map would raise SIGBUS
            return [
                _map_file(file, array.dtype).reshape(row_count, array.shape[1])
                for file, array in zip(files, arrays, strict=True)
            ]
    except OSError as error:
        raise DataError(f"The encoded rows cannot be written: {error.strerror}. {hint}") from error


def _map_file(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    file.flush()
    return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype) if file.tell() else np.empty(0, dtype)
