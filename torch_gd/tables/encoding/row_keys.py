"""Read the columns of `groups` and `order_by`, and encode columns of labels."""

from dataclasses import dataclass

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.tables.encoding.parsing import ParsedChunk, parse_label_column
from torch_gd.tables.encoding.spec import DateInput
from torch_gd.tables.labels import LabelCoder, Labels, parse_labels
from torch_gd.tables.schema.dates import compute_date_part
from torch_gd.tables.schema.levels import find_spelling_variants
from torch_gd.tables.schema.numbers import parse_numeric_column
from torch_gd.tables.table import Table
from torch_gd.tables.text_column import TextColumn


@dataclass(frozen=True)
class KeyColumns:
    """The indices of the two columns in a table, each None if it is not requested."""

    groups_index: int | None = None
    order_index: int | None = None
    order_date: DateInput | None = None  # None if the order_by column has numbers

    def parse_keys(self, chunk: ParsedChunk) -> ParsedChunk:
        """Add the keys to `chunk`, and drop the rows in which one is missing."""
        table = chunk.table
        if self.groups_index is not None:
            chunk.groups, missing_mask = parse_label_column(table.columns[self.groups_index])
            chunk.drop_rows(table.names[self.groups_index], missing_mask)
        if self.order_index is not None:
            chunk.order_keys = self.parse_order_keys(table)
            chunk.drop_rows(table.names[self.order_index], np.isnan(chunk.order_keys))
        return chunk

    def parse_order_keys(self, table: Table) -> np.ndarray:
        """Return an int64 or float64 sort key for each row of `table`, NaN for a missing cell."""
        assert self.order_index is not None
        try:
            if self.order_date:
                return compute_date_part(table, self.order_index, self.order_date)
            keys = parse_numeric_column(table, self.order_index)
        except DataError as error:
            raise DataError(f"order_by={quote_text(table.names[self.order_index])}: {error}") from None
        return keys.astype(np.int64 if np.can_cast(keys.dtype, np.int64) else np.float64)


class LabelColumnCoder(LabelCoder):
    """Encodes a column of class or group labels, whose spellings are merged like those of a categorical input."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.is_exact = False

    def encode_column(self, chunk: ParsedChunk, column: TextColumn) -> np.ndarray:
        """Return the code of each kept row."""
        self.is_exact |= column.is_categorical
        return self.encode_labels(Labels(column.codes[chunk.keep_mask], column.cells))

    def merge_spellings(self, notices: list[str]) -> list[str]:
        """Return the label of each code, with variants replaced. If there are any, append to `notices`."""
        is_exact = self.is_exact or parse_labels(self.values) != self.values  # Booleans and numbers match by value
        variants = {} if is_exact else find_spelling_variants(self.row_counts)
        if variants:
            examples = format_names(sorted(variants), 3)
            notices.append(f"Ignored letter case and full stops in {quote_text(self.name)}, as in {examples}.")
        return [variants.get(label, label) for label in self.values]
