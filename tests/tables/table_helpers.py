"""Accessors that return the contents of a `LoadedTable` as NumPy arrays."""

import json

from torch_gd.data.matrix import Matrix
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.readers import delimited


def to_dense_array(X):
    return X.to_dense().numpy() if isinstance(X, Matrix) else X


def read_arrays(table, start=0, stop=None):
    """Return dense X, y of shape (n,) or (n, k), and the weights or None."""
    X, y, weight = table.dataset.read_rows(start, table.dataset.n_samples if stop is None else stop)
    return to_dense_array(X), y.squeeze(1).numpy(), None if weight is None else weight.numpy()


def is_streamed(table):
    return table.dataset.in_memory_block is None


def reload_encoding(table):
    return Encoding.from_json(json.loads(json.dumps(table.encoding.to_json(), allow_nan=False)))


def use_one_block_per_line(monkeypatch):
    """Detect the layout from the full text, as from a first block, and then parse each line as a separate block."""
    original_chain = delimited.chain

    class LineChain:
        from_iterable = original_chain.from_iterable

        def __new__(cls, *iterables):
            return (line for block in original_chain(*iterables) for line in block.splitlines(keepends=True))

    monkeypatch.setattr(delimited, "chain", LineChain)
