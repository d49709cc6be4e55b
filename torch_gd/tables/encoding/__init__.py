"""The mapping from table columns to the columns of X: how it is learned, stored and applied."""

from torch_gd.tables.encoding.spec import Encoding

__all__ = ["Encoding"]
