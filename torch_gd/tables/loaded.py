"""The request to load training data, and its result. Array inputs use these without importing pyarrow."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_gd.data.dataset import Dataset
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.labels import Labels


@dataclass(frozen=True)
class ModelRequest:
    """What the model needs from a table."""

    has_labels: bool = False  # whether the target is a class label
    formula: str | None = None
    intercept: bool = True  # the option, which decides the levels that a formula drops
    is_distributed: bool = False  # whether a formula's bases are learned from the rows of all ranks


DEFAULT_REQUEST = ModelRequest()


class LoadedTable(NamedTuple):
    """The result of loading a table. The dataset is on the CPU, and X may have any memory layout."""

    dataset: Dataset
    encoding: Encoding
    notices: list[str]
    labels: list[Any] | None = None  # if set, y has indices into these class labels
    groups: Labels | None = None
    order_keys: np.ndarray | None = None  # (n,)
