"""Class and group labels of any type, as integer codes into their distinct values. It does not import pyarrow."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_gd.errors import DataError
from torch_gd.tables.cells import BOOLEAN_VALUES

MISSING_CODE = -1
# A zero-padded code such as 007 is text.
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,30})(\.0*)?", re.ASCII)
_FLOAT = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d*)?([eE][-+]?\d{1,2})?", re.ASCII)


class Labels(NamedTuple):
    """One label per row."""

    codes: np.ndarray  # (n,): each row's index into `values`, or MISSING_CODE
    values: list[Any]  # each a bool, int, float or str


class LabelCoder:
    """Assigns codes that are consistent over several chunks, in order of first occurrence."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}
        self.row_counts = Counter[Any]()  # by label

    @property
    def values(self) -> list[Any]:
        """The label of each code."""
        return list(self._codes)

    def encode_labels(self, labels: Labels) -> np.ndarray:
        """Return the code of each row. No row may be missing. A value without a row gets no code."""
        codes = np.zeros(len(labels.values), np.int64)
        for index, count in enumerate(np.bincount(labels.codes).tolist()):
            if count:
                codes[index] = self._codes.setdefault(labels.values[index], len(self._codes))
                self.row_counts[labels.values[index]] += count
        return codes[labels.codes]


def factorize_labels(values: Any, name: str) -> Labels:
    """Return the labels in the argument `name`, of shape (n,) or (n, 1). None, NaN and NaT are missing."""
    if hasattr(values, "iloc") and values.shape[1:] == (1,):
        values = values.iloc[:, 0]
    try:
        if hasattr(values, "factorize"):
            codes, distinct = values.factorize()
        elif (array := _as_label_array(values, name)).dtype.kind == "O":
            indices: dict[Any, int] = {}
            codes = np.array([indices.setdefault(value, len(indices)) for value in array], np.int64)
            distinct = np.fromiter(indices, object)
        else:
            distinct, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise DataError(f"{name} must contain one number or string per row: {error}.") from None
    unique_indices: dict[Any, int] = {}
    new_codes = [
        MISSING_CODE if label is None else unique_indices.setdefault(label, len(unique_indices))
        for label in map(_as_builtin, distinct.tolist())
    ]
    return Labels(np.array([*new_codes, MISSING_CODE], np.int64)[codes], list(unique_indices))


def factorize_complete_labels(values: Any, name: str) -> Labels:
    """As `factorize_labels`, but raise a `DataError` for a missing label."""
    labels = factorize_labels(values, name)
    if (missing_mask := labels.codes == MISSING_CODE).any():
        raise DataError(f"{name} has no label at row index {missing_mask.argmax()}. Fill it, or remove the row.")
    return labels


def parse_labels(texts: Sequence[str]) -> list[Any]:
    """Return `texts` as Booleans, integers or floats if all of them are such, and otherwise unchanged."""
    if all(text.lower() in BOOLEAN_VALUES for text in texts):
        return [text.lower() == "true" for text in texts]
    if all(map(_INTEGER.fullmatch, texts)):
        return [int(text.partition(".")[0]) for text in texts]
    return list(map(float, texts)) if all(map(_FLOAT.fullmatch, texts)) else list(texts)


def sort_labels(labels: Sequence[Any]) -> list[Any]:
    """Return the distinct `labels` in ascending order, numbers before strings."""
    return sorted(dict.fromkeys(labels), key=lambda label: (isinstance(label, str), label))


def _as_label_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    if np.ma.isMaskedArray(values) or hasattr(values, "to_pylist"):
        values = values.to_pylist() if hasattr(values, "to_pylist") else values.tolist()
    # NumPy would convert the numbers and NaNs in a list of strings to strings.
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise DataError(f"{name} has shape {array.shape}; expected one label per row, of shape (n_samples,).")
    return array.reshape(-1)


def _as_builtin(label: Any) -> bool | int | float | str | None:
    """Return a value that JSON can store, or None for a missing label."""
    if hasattr(label, "item"):
        label = label.item()
    if label is None or type(label).__name__ in ("NAType", "NaTType") or label != label:
        return None
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return label if type(label) in (bool, int, float, str) else str(label)
