"""Limit NumPy's BLAS to one thread. Our pool supplies the threads, so the summation order is always the same."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

RestoreCallback = Callable[[], None]


@cache
def _find_libraries(per_thread: bool) -> list[Any]:
    """Return the BLAS libraries whose thread limit is thread-local, or else those whose limit is process-wide."""
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in libraries if _has_thread_local_limit(library) == per_thread]


def _has_thread_local_limit(library: Any) -> bool:
    # FlexiBLAS has no threading_layer. It forwards to a backend library, which has its own controller.
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def limit_threads(per_thread: bool) -> list[RestoreCallback]:
    """Set the thread-local limits to 1, or else the process-wide ones. Return the callbacks that restore them."""
    callbacks: list[RestoreCallback] = []
    for library in _find_libraries(per_thread):
        callbacks.append(partial(_set_thread_count, library, library.get_num_threads()))
        _set_thread_count(library, 1)
    return callbacks


def _set_thread_count(library: Any, thread_count: int) -> None:
    # threadpoolctl ignores every thread but the one that last set OpenBLAS's limit, until that is cleared.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()
