"""Arrays for code that is written once for every device: NumPy arrays on the CPU, and tensors on a GPU.

The CPU uses NumPy because the result of its single-threaded BLAS does not depend on the thread count, and because
torch's thread pool deadlocks after a fork.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a NumPy array or a tensor


def get_namespace(array: Array) -> Any:
    """Return the module whose functions take `array`: `numpy` or `torch`."""
    return torch if isinstance(array, Tensor) else np


def to_device_array(values: Array, device: torch.device) -> Array:
    """Return `values` on `device`. It copies only between devices."""
    return to_numpy(values) if device.type == "cpu" else torch.as_tensor(values, device=device)


def to_numpy(array: Array) -> np.ndarray:
    """Return `array` on the host, in the same dtype."""
    return array.cpu().numpy() if isinstance(array, Tensor) else array


def find_nonzero_indices(array: Array) -> Array:
    """Return the indices of the nonzero elements of a vector, on its device."""
    return array.nonzero()[:, 0] if isinstance(array, Tensor) else np.flatnonzero(array)
