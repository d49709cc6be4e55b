"""Kernel launches, and the properties of the device that runs them."""

from typing import Any

import torch
import triton
import triton.language as tl


def is_interpreter_enabled() -> bool:
    """Return whether TRITON_INTERPRET=1 was set when Triton was imported, so that kernels accept CPU tensors."""
    return not isinstance(tl.sum, triton.JITFunction)


def get_multiprocessor_count(device: torch.device) -> int:
    """Return the number of streaming multiprocessors; 1 on the CPU, where the interpreter runs programs serially."""
    if device.type == "cpu":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def launch_kernel(kernel: Any, grid: tuple[int, ...], data: Any, *arguments: Any, tile: Any) -> None:
    """Launch `kernel(data, *arguments, tile)` asynchronously on the device of `data.X`.

    Triton compiles the kernel at the first launch with these types and constants.
    """
    with torch.cuda.device_of(data.X):
        kernel[grid](data, *arguments, tile, num_warps=tile.n_warps)
