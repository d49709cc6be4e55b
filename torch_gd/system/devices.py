"""Device selection, memory budgets, and copies between dtypes and devices."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from torch_gd.errors import ConfigError, RunError
from torch_gd.system import quota
from torch_gd.system.limits import get_limits

CPU = torch.device("cpu")
# The fraction of the memory that one copy of a dataset may use.
GPU_MEMORY_FRACTION = 0.4  # of the free memory, which leaves enough for a validation split
HOST_MEMORY_FRACTION = 0.25  # of the total memory; the host also has the user's copy, and other programs
# The tile of a copy from column-major to row-major order, which stays in the cache.
TILE_ROWS = 1024
TILE_COLUMNS = 64
NUMPY_DTYPES: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.float64: np.float64}


class GpuMemoryError(RunError, torch.OutOfMemoryError):
    """An allocation on a GPU failed."""


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise a `GpuMemoryError`, which names the remedies, in place of torch's error."""
    try:
        yield
    except GpuMemoryError:
        raise
    except torch.OutOfMemoryError as error:
        request = re.search(r"allocate ([\d.]+ \w+)", str(error))
        detail = f": an allocation of {request[1]} failed" if request else ""
        raise GpuMemoryError(
            f"The GPU is out of memory{detail}. Free GPU memory, or stream the rows: set data.stream=true, or in "
            "Python pass X on the host with device='cuda'."
        ) from error


def select_device(name: str, default: torch.device = CPU) -> torch.device:
    """Return the device that the option `device` names, with its index, or `default` for "auto".

    Raises:
        ConfigError: if that GPU does not exist.
    """
    device = default if name == "auto" else torch.device(name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device is {name!r}, but torch {torch.__version__} finds {torch.cuda.device_count()} CUDA "
            "devices here. Set device=cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def get_total_memory(device: torch.device) -> int:
    """Return the total bytes of memory on `device`."""
    if memory_bytes := get_limits().memory_bytes:
        return memory_bytes
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else _query_host_memory()


@cache
def _query_host_memory() -> int:
    return quota.get_total_memory()


def fits_in_memory(nbytes: int, device: torch.device) -> bool:
    """Return whether a new array of `nbytes` is within the memory budget of `device`.

    The host's budget is constant, so that runs are reproducible. A GPU cannot swap, so its budget follows what is free.
    """
    if device.type != "cuda":
        return nbytes <= get_total_memory(device) * HOST_MEMORY_FRACTION
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # torch reuses these
    free_bytes = min(torch.cuda.mem_get_info(device)[0] + cached_bytes, get_total_memory(device))
    return nbytes <= free_bytes * GPU_MEMORY_FRACTION


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialized tensor. On the CPU NumPy allocates it, since its huge pages speed up random access."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, NUMPY_DTYPES[dtype]))
    return torch.empty(shape, dtype=dtype, device=device)


def copy_into(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy `source` into `target`. On the CPU this uses NumPy, since torch's threads would hang in a forked process."""
    if not (source.is_cpu and target.is_cpu) or source.dtype == torch.bfloat16:  # NumPy has no bfloat16
        target.copy_(source)
        return
    source_array = source.numpy()
    target_array = target.numpy()
    if source.ndim == 1 or source.shape[1] == 1 or source_array.strides[0] >= source_array.strides[1]:
        np.copyto(target_array, source_array, casting="same_kind")
        return
    for row in range(0, source.shape[0], TILE_ROWS):
        for column in range(0, source.shape[1], TILE_COLUMNS):
            tile = np.s_[row : row + TILE_ROWS, column : column + TILE_COLUMNS]
            target_array[tile] = source_array[tile]


def to_host(values: torch.Tensor | list[torch.Tensor]) -> np.ndarray:
    """Return a float64 array, in one transfer. NumPy stacks CPU tensors, since torch would start its threads."""
    if isinstance(values, list):
        if values[0].is_cpu:
            return np.array([value.numpy() for value in values], np.float64)
        values = torch.stack(values)
    return (values if values.is_cpu else values.cpu()).numpy().astype(np.float64, copy=False)


def take_to_host(values: torch.Tensor, flat_indices: np.ndarray) -> np.ndarray:
    """Return `to_host(values).ravel()[flat_indices]`, but copy only those elements from a GPU."""
    if values.is_cpu:
        return to_host(values).ravel()[flat_indices]
    return to_host(values.flatten()[from_host(flat_indices, values.device)])


def from_host(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `values` as a tensor on `device`. On the CPU it shares their memory."""
    tensor = torch.from_numpy(values)
    return tensor if device == CPU else tensor.to(device)


def cast_tensor(values: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a contiguous tensor of `dtype` on `device`, copying only if necessary."""
    if values.dtype == dtype and values.device == device and values.is_contiguous():
        return values
    return copy_tensor(values, dtype, device)


def copy_tensor(values: torch.Tensor, dtype: torch.dtype, device: torch.device = CPU) -> torch.Tensor:
    """Return a contiguous copy of `dtype` on `device`."""
    if values.dtype == dtype and values.device == device == CPU and values.is_contiguous():
        return torch.from_numpy(values.numpy().copy())
    target = allocate_tensor(tuple(values.shape), dtype, device)
    copy_into(values, target)
    return target
