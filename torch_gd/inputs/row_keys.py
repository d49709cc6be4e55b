"""Convert the arguments `groups` and `order_by` to one group code and one sort key per row."""

from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.distributed import gather_from_ranks
from torch_gd.tables.labels import Labels, factorize_complete_labels, parse_labels, sort_labels


def as_group_labels(groups: Any) -> Labels:
    """Return the labels in the array `groups`."""
    _check_is_array(groups, "groups")
    return factorize_complete_labels(groups, "groups")


def encode_groups(groups: Labels, distributed: bool) -> np.ndarray:
    """Return each row's index into the sorted labels of all ranks. This is a collective call."""
    labels = list(chain(*gather_from_ranks(groups.values, distributed)))
    # A table's labels are text. As numbers, they get the codes that they would get in an array.
    keys = parse_labels(labels) if all(isinstance(label, str) for label in labels) else labels
    key_indices = {key: index for index, key in enumerate(sort_labels(keys))}
    codes = {label: key_indices[key] for label, key in zip(labels, keys, strict=True)}
    return np.array([codes[label] for label in groups.values], np.int64)[groups.codes]


def as_order_keys(order_by: Any) -> np.ndarray:
    """Return an int64 or float64 sort key for each number or date in the array `order_by`."""
    _check_is_array(order_by, "order_by")
    if hasattr(order_by, "detach"):
        order_by = order_by.detach().cpu()
        order_by = order_by.double() if order_by.is_floating_point() else order_by
    values = np.asarray(order_by)
    if not values.ndim or values.shape[1:] not in ((), (1,)):
        raise DataError(f"order_by has shape {values.shape}; expected (n_samples,).")
    values = values.reshape(-1)
    if values.dtype.kind in "fiub" or not len(values):
        keys = values.astype(np.int64 if np.can_cast(values.dtype, np.int64) else np.float64)
    else:
        from torch_gd.tables.encoding.row_keys import KeyColumns
        from torch_gd.tables.readers.frames import read_frame
        from torch_gd.tables.schema.inference import infer_order_type

        table = read_frame({"order_by": values}, None)
        keys = KeyColumns(None, 0, infer_order_type([table], 0)).parse_order_keys(table)
    if (missing_mask := np.isnan(keys)).any():
        raise DataError(f"order_by has no value at row index {missing_mask.argmax()}. Fill it, or remove the row.")
    return keys


def _check_is_array(values: Any, name: str) -> None:
    if isinstance(values, str | Integral):
        raise DataError(f"{name}={values!r} names a column, but X has no names. Pass a data frame, or an array.")
