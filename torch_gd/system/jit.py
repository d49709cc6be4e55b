"""The Numba decorators of all kernels."""

import hashlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import IndexDataCacheFile

# Serial and without the GIL, for a thread pool: parallel=True would load an OpenMP runtime in addition to torch's.
# fastmath=True would optimize away the NaNs that reveal invalid data and divergence.
# Reference counting of arrays would cost more than a step, so it is disabled, and kernels cannot allocate.
_NUMBA_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "_nrt": False,
}


class _KeyedCacheFile(IndexDataCacheFile):
    """A kernel's disk cache, whose data files are named by a hash of the signature.

    Numba numbers the files consecutively, without a lock. Two processes that compile different signatures at once
    can choose the same number, and the index then maps one signature to the machine code of the other.
    """

    def save(self, key: Any, data: Any) -> None:
        data_name = self._data_name(int.from_bytes(hashlib.sha256(self._dump(key)).digest()[:6], "big"))
        self._save_data(data_name, data)
        self._save_index({**self._load_index(), key: data_name})


def jit_cached(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache the result on disk. It is inlined into a compiled caller."""
    try:
        kernel: Any = numba.njit(cache=True, forceinline=True, **_NUMBA_OPTIONS)(function)
    except RuntimeError:  # no cache directory is writable
        return jit_helper(function)
    if kernel is not function:  # NUMBA_DISABLE_JIT returns `function` itself
        kernel._cache._cache_file.__class__ = _KeyedCacheFile
    return kernel


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that Numba inlines. Editing it invalidates the cache only of kernels in the same file."""
    return numba.njit(inline="always", **_NUMBA_OPTIONS)(function)


def jit_helper(function: Callable[..., Any]) -> Any:
    """Like `jit_inline`, for a helper that is called with `*args`, which only LLVM can inline."""
    return numba.njit(forceinline=True, **_NUMBA_OPTIONS)(function)
