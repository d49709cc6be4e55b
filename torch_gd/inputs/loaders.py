"""Read a torch `Dataset` or `DataLoader` once, and spool it to disk if it is large."""

import mmap
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data import Dataset as TorchDataset

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import DataError
from torch_gd.inputs.arrays import as_tensor, encode_text_labels
from torch_gd.system.devices import NUMPY_DTYPES
from torch_gd.system.files import get_scratch_directory
from torch_gd.system.limits import get_limits
from torch_gd.tables.labels import LabelCoder

READ_BATCH_SIZE = 1024  # for a torch Dataset without a DataLoader


def is_loader(values: Any) -> bool:
    """Return whether `values` is a torch Dataset or DataLoader."""
    return isinstance(values, TorchDataset | DataLoader)


def read_loader(loader: Any, y: Any, weight: Any, coder: LabelCoder | None = None) -> Dataset:
    """Return the rows of one pass over `loader`, whose items are (X, y) or (X, y, weight).

    For a classifier, `coder` encodes the labels that are not numbers.
    """
    if y is not None or weight is not None:
        raise DataError("y and sample_weight must be None for a Dataset or DataLoader, which has both. Pass it alone.")
    if isinstance(loader, TensorDataset):
        return Dataset.from_block(_convert_batch(loader.tensors))
    if not isinstance(loader, DataLoader):
        loader = DataLoader(loader, READ_BATCH_SIZE, generator=torch.Generator())
    if loader.drop_last:
        raise DataError("The DataLoader has drop_last=True, which would lose rows. Set it to False.")
    max_bytes = get_limits().max_loader_bytes
    directory = get_scratch_directory()
    expected_schema: list[tuple[str, tuple[int, ...]]] = []
    with ExitStack() as stack:
        files = [stack.enter_context(SpooledTemporaryFile(max_bytes, dir=directory)) for _ in range(3)]
        for batch_index, arrays in _iterate_batches(loader, coder):
            schema = [(array.dtype.name, array.shape[1:]) for array in arrays]
            expected_schema = expected_schema or schema
            if schema != expected_schema:
                raise DataError(
                    f"The batches differ in their columns or dtypes: batch {batch_index} has the dtypes and row "
                    f"shapes {schema}; expected {expected_schema}, as in the first batch."
                )
            try:
                for file, array in zip(files, arrays, strict=False):
                    file.write(array.data)
            except OSError as error:
                raise DataError(
                    f"The rows cannot be written to {directory}: {error.strerror}. "
                    "Free some space, or set TMPDIR to a larger disk."
                ) from error
        if not expected_schema:
            raise DataError("The Dataset or DataLoader yields no rows; expected at least one.")
        is_streamed = files[0].tell() > max_bytes
        arrays = [
            np.frombuffer(_get_buffer(file, max_bytes), dtype).reshape(-1, *shape)
            for file, (dtype, shape) in zip(files, expected_schema, strict=False)
        ]
    dataset = Dataset.from_block(_convert_batch(arrays))
    return replace(dataset, in_memory_block=None) if is_streamed else dataset


def _iterate_batches(loader: Any, coder: LabelCoder | None) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield the index and the contiguous arrays of each non-empty batch."""
    for batch_index, batch in enumerate(loader):
        X, y, weight = _convert_batch(batch, coder)
        if len(X):
            keeps_dtype = coder is not None and not y.is_floating_point()  # the classes have the labels' type
            tensors = [_cast_to_float(X.to_dense()), y if keeps_dtype else _cast_to_float(y)]
            tensors += [] if weight is None else [_cast_to_float(weight)]
            yield batch_index, [np.ascontiguousarray(tensor.cpu().numpy()) for tensor in tensors]


def _cast_to_float(values: Tensor) -> Tensor:
    if values.dtype in NUMPY_DTYPES:
        return values
    return values.float() if values.is_floating_point() else values.double()


def _convert_batch(batch: Any, coder: LabelCoder | None = None) -> Block:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise DataError("Each item of the Dataset or DataLoader must be (X, y) or (X, y, weight).")
    batch = batch[0], encode_text_labels(batch[1], coder), *batch[2:]
    X, y, *weight = (as_tensor(values, name) for values, name in zip(batch, ("X", "y", "sample_weight"), strict=False))
    if not 0 < X.dim() <= 2 or not 0 < y.dim() <= 2 or any(tensor.shape[:1] != X.shape[:1] for tensor in (y, *weight)):
        raise DataError(
            f"A batch has X of shape {tuple(X.shape)} and y of shape {tuple(y.shape)}; "
            "expected (batch_size, n_features), and (batch_size,) or (batch_size, n_targets)."
        )
    X, y = (tensor[:, None] if tensor.dim() == 1 else tensor for tensor in (X, y))
    return Block(DenseMatrix(X), y, weight[0].reshape(len(X)) if weight else None)


def _get_buffer(file: Any, max_bytes: int) -> Any:
    """Return the file's bytes, memory-mapped above `max_bytes`. It has no name, so nothing else can modify it."""
    if file.tell() > max_bytes:
        file.flush()
        return mmap.mmap(file.fileno(), 0)
    file.seek(0)
    return file.read()
