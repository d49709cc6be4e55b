"""Read a Parquet file in chunks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torch_gd.errors import DataError
from torch_gd.tables.readers.arrow import convert_arrow_table
from torch_gd.tables.readers.opening import translate_read_errors
from torch_gd.tables.table import Table, check_column_count

SAMPLE_ROWS = 256  # rows from which the length of a vector column is taken


class ParquetFile:
    """A file of `row_count` rows with `values_per_row` values each, which need about `nbytes` in memory."""

    def __init__(self, path: Path, int96_timestamp_unit: str) -> None:
        self.path = path
        self._int96_timestamp_unit = int96_timestamp_unit
        with self._open_file() as file:
            self.row_count = file.metadata.num_rows
            self._schema = file.schema_arrow
        self.values_per_row = len(self._schema)
        check_column_count(self.values_per_row)
        # The column metadata has the value counts, but pyarrow aborts the process if that metadata is corrupted.
        if any(pa.types.is_nested(getattr(dtype, "storage_type", dtype)) for dtype in self._schema.types):
            for column in next(self.read_chunks(SAMPLE_ROWS)).columns:
                if isinstance(column, np.ndarray) and column.ndim == 2:
                    self.values_per_row += column.shape[1] - 1
        self.nbytes = self.row_count * (8 * self.values_per_row - 4 * self._schema.types.count(pa.float32()))

    def read_chunks(self, chunk_rows: int) -> Iterator[Table]:
        """Yield at least one table, of at most `chunk_rows` rows each."""
        row_offset = 0
        with self._open_file() as file:
            for batch in file.iter_batches(chunk_rows) if self.row_count else [file.read()]:
                batch.validate(full=True)
                yield convert_arrow_table(batch.replace_schema_metadata(self._schema.metadata), row_offset)
                row_offset += batch.num_rows
        if row_offset != self.row_count:
            raise DataError(f"The Parquet file has {row_offset:,} rows; expected {self.row_count:,}. Save it again.")

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        error_types = (pa.ArrowException, OSError, ValueError, OverflowError)
        with translate_read_errors("The Parquet file", *error_types), pa.OSFile(str(self.path)) as stream:
            yield pq.ParquetFile(
                stream, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit=self._int96_timestamp_unit
            )
