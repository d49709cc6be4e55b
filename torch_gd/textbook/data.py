"""Converts the arguments of the six loops to tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.errors import DataError


def convert_to_tensors(X: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Return X in the shape (n, d) and y in the shape (n,), with one floating-point dtype and on one device.

    A y of shape (n, 1) would broadcast against predictions of shape (n,), and give (n, n) residuals.

    Raises:
        DataError: if X is not of shape (n,) or (n, d), or y does not have n values.
    """
    X, y = (values if isinstance(values, Tensor) else torch.from_numpy(np.array(values)) for values in (X, y))
    if X.dim() not in (1, 2) or y.shape not in ((len(X),), (len(X), 1)) or not len(X):
        raise DataError(f"X has shape {tuple(X.shape)} and y {tuple(y.shape)}; expected (n, d) or (n,), and (n,).")
    X = X if X.is_floating_point() else X.double()
    return X.reshape(len(X), -1), y.reshape(len(X)).to(X)
