"""A compiled polynomial feature expansion for dense matrices on the CPU."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import RowRange, split_range
from torch_gd.model.hypotheses import Polynomial
from torch_gd.system.jit import jit_cached
from torch_gd.system.threads import parallel_map

MAX_TILE_ROWS = 64
MAX_TILE_VALUES = 2**15  # a tile stays in the cache
VALUES_PER_TASK = 2**20


def expand_polynomial(model: Polynomial, X: Tensor) -> Tensor:
    """Return the terms of X, of shape (n_samples, n_terms), in the model's dtype."""
    center = model.centre.numpy()
    inverse_scale = 1 / model.scale.numpy()  # exact, since each scale is a power of two
    factors = model.products.recurrence
    n_terms = len(factors)
    tile_rows = max(1, min(MAX_TILE_ROWS, MAX_TILE_VALUES // n_terms))
    terms = np.empty((len(X), n_terms), center.dtype)

    def expand_range(row_range: RowRange) -> None:
        rows = slice(*row_range)
        tile = np.empty((n_terms, tile_rows), center.dtype)
        _expand_rows(X.numpy()[rows], center, inverse_scale, factors, tile, terms[rows])

    list(parallel_map(expand_range, split_range(len(X), max(1, VALUES_PER_TASK // n_terms))))
    return torch.from_numpy(terms)


@jit_cached
def _expand_rows(
    X: ndarray, center: ndarray, inverse_scale: ndarray, factors: ndarray, tile: ndarray, out: ndarray
) -> None:
    """Write the terms of X to `out`. The scratch buffer `tile` is transposed, so that the products vectorize.

    A row of `factors` defines one term: the index of an earlier term to multiply by (or −1), a column and a power.
    """
    for start in range(0, len(X), tile.shape[1]):
        row_count = min(tile.shape[1], len(X) - start)
        input_rows = X[start : start + row_count]
        output_rows = out[start : start + row_count]
        for term in range(len(factors)):
            parent_term, column, power = factors[term, 0], np.uint64(factors[term, 1]), factors[term, 2]
            shift, scale = center[power, column], inverse_scale[power, column]
            values = tile[term]
            for i in range(row_count):
                values[i] = (input_rows[i, column] - shift) * scale
            if parent_term >= 0:
                for i in range(row_count):
                    values[i] *= tile[parent_term, i]
        for i in range(row_count):
            for term in range(len(factors)):
                output_rows[i, term] = tile[term, i]
