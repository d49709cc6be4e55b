"""The arguments that every reader takes."""

from collections.abc import Collection
from dataclasses import dataclass

from torch_gd.config.data import Data
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.rules import TableRules


@dataclass(frozen=True)
class ReadContext:
    """How to read a file, and for what purpose."""

    data: Data
    expected_names: Collection[str]  # names that the header probably contains
    encoding: Encoding | None  # of the trained model that the table is for
    rules: TableRules
    is_prediction: bool = False  # the rows are copied to the output, so totals are kept and text is read in blocks
