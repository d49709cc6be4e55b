"""Convert tensors, arrays, lists and sparse matrices to tensors and matrices. The arguments are never modified."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.errors import DataError
from torch_gd.tables.labels import LabelCoder, factorize_complete_labels
from torch_gd.tables.sparse import convert_scipy_matrix, wrap_array


def is_frame(values: Any) -> bool:
    """Return whether `values` has named columns: a pandas, polars or pyarrow frame, or a dict."""
    return (
        hasattr(values, "iloc")
        or hasattr(values, "__arrow_c_stream__")
        or (isinstance(values, Mapping) and not is_sparse(values))
    )


def is_sparse(values: Any) -> bool:
    """Return whether `values` is a SciPy sparse matrix or a sparse tensor."""
    return hasattr(values, "tocsr") or (isinstance(values, Tensor) and values.layout != torch.strided)


def as_matrix(X: Any, n_features: int | None = None) -> Matrix:
    """Return X as an (n, d) matrix, without a copy if possible. `n_features` is the d that a trained model needs."""
    if isinstance(X, Tensor) and is_sparse(X):
        X = convert_scipy_matrix(_convert_to_scipy(X)).to(_get_float_dtype(X.dtype), _get_supported_device(X.device))
    elif is_sparse(X):
        X = convert_scipy_matrix(X)
    elif not isinstance(X, Matrix):
        X = as_tensor(X, "X")
        if X.dim() == 1 or (X.dim() == 0 and n_features):
            is_one_row = n_features and n_features > 1 and X.numel() == n_features
            X = X.reshape(1, -1) if is_one_row else X.reshape(-1, 1)
        if X.dim() != 2:
            raise DataError(f"X has shape {tuple(X.shape)}; expected (n_samples, n_features) or (n_samples,).")
        X = DenseMatrix(X)
    if n_features and X.shape[1] != n_features:
        raise DataError(f"X has {X.shape[1]:,} columns, but the model takes {n_features:,}. Pass the same columns.")
    return X


def as_targets(y: Any) -> Tensor:
    """Return y with shape (n, k)."""
    targets = as_tensor(y, "y")
    if targets.dim() not in (1, 2) or targets.shape[1:] == (0,):
        raise DataError(f"y has shape {tuple(targets.shape)}; expected (n_samples,) or (n_samples, n_targets).")
    return targets.unsqueeze(1) if targets.dim() == 1 else targets


def encode_text_labels(y: Any, coder: LabelCoder | None) -> Any:
    """Return the codes of `coder` for class labels that are not in a numeric array, and any other `y` unchanged."""
    is_numeric = isinstance(y, Tensor) or (isinstance(y, np.ndarray) and y.dtype.kind in "fiub")
    if coder is None or y is None or is_numeric or is_sparse(y):
        return y
    return coder.encode_labels(factorize_complete_labels(y, "y"))


def as_weights(sample_weight: Any) -> Tensor:
    """Return the weights with shape (n,)."""
    weight = as_tensor(sample_weight, "sample_weight")
    if weight.shape[1:] not in ((), (1,)) or not weight.dim():
        raise DataError(f"sample_weight has shape {tuple(weight.shape)}; expected (n_samples,).")
    return weight[:, 0] if weight.dim() == 2 else weight


def as_tensor(values: Any, name: str) -> Tensor:
    """Return the argument `name` as a dense tensor on the CPU or a CUDA device, without a copy if possible."""
    if values is None:
        raise DataError(f"{name} is missing. Pass an array, a tensor or a list.")
    if is_sparse(values):
        raise DataError(f"{name} is sparse, but only X may be. Convert it with .toarray() or .to_dense().")
    if isinstance(values, Tensor) and not values.is_complex():
        values = values.detach().to(_get_supported_device(values.device))
        return _as_normal_tensor(values) if values.is_inference() else values
    try:
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
        array = np.asarray(values)
        if array.dtype.kind not in "fiubO":
            raise TypeError(f"it contains {'text' if array.dtype.kind in 'US' else array.dtype.name} values")
        if array.dtype.kind == "O" or array.itemsize > 8:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{name} is not an array of numbers: {error}. Pass rows of equal length that contain real numbers; "
            "for text columns and dates, pass a data frame to torch_gd.fit."
        ) from None
    return wrap_array(array)


def _as_normal_tensor(values: Tensor) -> Tensor:
    """Return a view of an inference tensor's memory, which autograd can save for backward."""
    with nullcontext() if values.is_cpu else torch.cuda.device(values.device):  # DLPack needs the current device
        return torch.from_dlpack(values)


def _get_supported_device(device: torch.device) -> torch.device:
    """Return the CPU for any device but CUDA, because other accelerators such as MPS lack float64."""
    return device if device.type == "cuda" else torch.device("cpu")


def _get_float_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize <= 4 else torch.float64


def _convert_to_scipy(X: Tensor) -> Any:
    """Wrap the tensor's arrays for SciPy to validate, because torch's conversions do not check the indices."""
    from scipy import sparse

    if X.dim() != 2 or X.dense_dim() or X.is_complex():
        raise DataError(f"X is a sparse tensor of shape {tuple(X.shape)}; expected real numbers, sparse in two axes.")
    X = X.detach().cpu()
    values = (X._values() if X.is_sparse else X.values()).to(_get_float_dtype(X.dtype)).numpy()
    try:
        if X.is_sparse:
            return sparse.coo_array((values, tuple(X._indices().numpy())), X.shape)
        if X.layout in (torch.sparse_csr, torch.sparse_bsr):
            array_type = sparse.csr_array if X.layout == torch.sparse_csr else sparse.bsr_array
            return array_type((values, X.col_indices().numpy(), X.crow_indices().numpy()), X.shape)
        return sparse.csc_array((values, X.row_indices().numpy(), X.ccol_indices().numpy()), X.shape)
    except ValueError as error:
        raise DataError(f"The sparse tensor X cannot be used: {error}. Convert it to COO, CSR or CSC.") from None
