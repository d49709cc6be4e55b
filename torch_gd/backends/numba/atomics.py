"""Atomic operations on an int64 array, which synchronize the threads of a kernel.

Numba's cache does not detect edits to this file: delete `__pycache__` after one.
"""

import os
from typing import Any

from numba import types

from torch_gd.backends.numba.simd import get_element_pointer, intrinsic
from torch_gd.system.jit import jit_inline

MAX_SPINS = 2000  # loads of a counter, 1 to 2 µs in total, before a waiting thread yields its core
_yield_thread: Any = types.ExternalFunction("SwitchToThread" if os.name == "nt" else "sched_yield", types.intc())


@intrinsic
def _load_acquire(_: Any, counters: Any, index: Any) -> Any:
    """Return `counters[index]`. All writes that preceded the matching `store_release` become visible."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(get_element_pointer(context, builder, counters, *args), "acquire", 8)

    return types.int64(counters, types.int64), generate_code


@intrinsic
def store_release(_: Any, counters: Any, index: Any, value: Any) -> Any:
    """Set `counters[index]` to `value`, ordered after all earlier writes of this thread."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[2], get_element_pointer(context, builder, counters, *args[:2]), "release", 8)

    return types.void(counters, types.int64, types.int64), generate_code


@intrinsic
def compare_and_increment(_: Any, counters: Any, index: Any, expected: Any) -> Any:
    """Increment `counters[index]` if it equals `expected`, and return whether this thread did so."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = get_element_pointer(context, builder, counters, *args[:2])
        incremented = builder.add(args[2], args[2].type(1))
        return builder.extract_value(builder.cmpxchg(pointer, args[2], incremented, "monotonic"), 1)

    return types.boolean(counters, types.int64, types.int64), generate_code


@jit_inline
def wait_until_reached(counters: Any, index: int, value: int) -> None:
    """Spin until `counters[index] >= value`. Yield after `MAX_SPINS`, since the writer may need this core."""
    spin_count = 0
    while _load_acquire(counters, index) < value:
        spin_count += 1
        if spin_count > MAX_SPINS:
            _yield_thread()
