"""Convert a classifier's labels to class indices."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.errors import DataError
from torch_gd.system.distributed import gather_from_ranks, run_on_all_ranks
from torch_gd.system.formatting import format_names
from torch_gd.tables.labels import sort_labels
from torch_gd.tables.schema.levels import UNKNOWN, LevelLookup

MAX_CLASSES = 10_000

Classes = tuple[Any, ...]


def encode_classes(
    dataset: Dataset,
    labels: Sequence[Any] | None,
    loss_name: str,
    trained_classes: Classes | None = None,
    distributed: bool = False,
    prefers_integers: bool = False,
) -> tuple[Dataset, Classes]:
    """Return `dataset` with class indices as y, and the sorted classes of all ranks. This is a collective call.

    Args:
        dataset: this rank's rows.
        labels: the labels into which y has indices, or None if the numbers in y are the labels.
        loss_name: the option `loss`. It is ignored with `trained_classes`.
        trained_classes: the classes of a trained model, or None to learn them.
        distributed: whether other ranks have further rows.
        prefers_integers: whether floats in y become integer labels if none has a fraction.

    Raises:
        DataError: for several targets, a missing or unseen label, or a class count that the loss does not support.
    """
    subject = f"loss={loss_name!r}" if trained_classes is None else "A classifier"

    def find_values() -> np.ndarray:
        if dataset.n_targets != 1:
            raise DataError(f"{subject} takes one column of class labels, but y has {dataset.n_targets:,} columns.")
        return _find_distinct_targets(dataset, subject) if labels is None else np.arange(len(labels))

    values = run_on_all_ranks(find_values, distributed)
    local_labels = values.tolist() if labels is None else list(labels)
    if prefers_integers and labels is None and not (values % 1).any():
        local_labels = list(map(int, local_labels))
    classes = trained_classes
    if classes is None:
        classes = tuple(sort_labels(list(chain(*gather_from_ranks(local_labels, distributed)))))
        check_class_count(classes, loss_name)
    indices = run_on_all_ranks(lambda: _find_class_indices(local_labels, classes), distributed).astype(np.float32)

    def encode_block(block: Block) -> Block:
        y = _as_searchable(block.y)
        if y.is_cpu:  # with NumPy, because torch's thread pool deadlocks after a fork
            return block._replace(y=torch.from_numpy(indices[values.searchsorted(y.numpy())]))
        positions = torch.searchsorted(y.new_tensor(values), y.contiguous(), out_int32=True)
        return block._replace(y=torch.from_numpy(indices).to(y.device)[positions])

    return dataset.map_blocks(encode_block, eager=True), classes


def check_class_count(classes: Classes, loss_name: str) -> None:
    """Raise a `DataError` unless the loss `loss_name` supports as many classes."""
    names = format_names(list(map(str, classes)), 5)
    if len(classes) > MAX_CLASSES:
        raise _make_limit_error(f"loss={loss_name!r}", f"{len(classes):,}")
    if len(classes) == 1:
        raise DataError(f"loss={loss_name!r} needs at least two classes, but y has only one class, {names}.")
    if len(classes) > 2 and loss_name == "logistic":
        raise DataError(
            f"loss='logistic' needs two classes, but y has {len(classes):,}: {names}. For more, use loss='softmax'."
        )


def _make_limit_error(subject: str, count_text: str) -> DataError:
    return DataError(
        f"{subject} supports at most {MAX_CLASSES:,} classes, but y has {count_text} distinct values. "
        "For a continuous target, use a regression loss such as 'mse'."
    )


def _as_searchable(y: Tensor) -> Tensor:
    """Return `y` in a dtype that NumPy and, on a GPU, `torch.searchsorted` support."""
    if y.dtype == torch.bfloat16:
        return y.float()
    return y.view(torch.uint8) if y.dtype == torch.bool and not y.is_cpu else y


def _find_distinct_targets(dataset: Dataset, subject: str) -> np.ndarray:
    """Return the sorted distinct values of the local y. Only those are copied from a GPU."""

    def find_distinct(block: Block) -> np.ndarray:
        y = _as_searchable(block.y)
        distinct = np.unique(y.numpy()) if y.is_cpu else y.unique()[: MAX_CLASSES + 1].cpu().numpy()
        return distinct.astype(bool) if block.y.dtype == torch.bool else distinct

    block = dataset.in_memory_block
    values = None
    for distinct in dataset.map_chunks(find_distinct) if block is None else [find_distinct(block)]:
        values = distinct if values is None else np.union1d(values, distinct)
        if not (finite_mask := np.isfinite(values)).all():
            raise DataError(f"{subject} needs a class label in each row, but y contains {values[~finite_mask][0]}.")
        if len(values) > MAX_CLASSES:
            raise _make_limit_error(subject, "more than that many")
    assert values is not None
    return values


def _find_class_indices(labels: list[Any], classes: Classes) -> np.ndarray:
    """Return the index in `classes` of each label. Other labels match like a level, as "1" does 1."""
    class_indices = {label: index for index, label in enumerate(classes)}
    lookup = LevelLookup(list(map(str, classes)), is_exact=False, ignore_zero_padding=True)
    text_indices = lookup.find_indices(list(map(str, labels))).tolist()
    indices = list(map(class_indices.get, labels, text_indices))
    if unseen := [str(label) for label, index in zip(labels, indices, strict=True) if index == UNKNOWN]:
        raise DataError(
            f"y has the label {format_names(unseen)}, which is not a class of the training data. "
            f"The classes are {format_names(list(map(str, classes)), 20)}."
        )
    return np.array(indices, np.int64)
