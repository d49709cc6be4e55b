"""The shared thread pool, of `get_thread_count()` threads. No result depends on that number."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from typing import Generic, TypeVar

import numpy as np
import torch

from torch_gd.system import blas, quota

Item = TypeVar("Item")
Output = TypeVar("Output")

_thread_state = threading.local()
_get_core_count = cache(quota.get_core_count)


def get_thread_count() -> int:
    """Return `torch.get_num_threads()`, capped at the CPU quota of the container."""
    return min(getattr(_thread_state, "torch_thread_count", None) or torch.get_num_threads(), _get_core_count())


@contextmanager
def disable_torch_threads() -> Iterator[None]:
    """Run torch's own operations on one thread, without changing the size of the pool."""
    _thread_state.torch_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(vars(_thread_state).pop("torch_thread_count"))


def _initialize_worker() -> None:
    _thread_state.is_worker = True
    blas.limit_threads(per_thread=True)
    np.seterr(all="ignore")  # as in the calling thread: overflow is detected from the loss


@cache
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return the pool for `thread_count` threads, of which the calling thread is one."""
    return ThreadPoolExecutor(thread_count - 1, "torch_gd", _initialize_worker)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a child inherits no threads


def run_in_background(function: Callable[[Item], None], item: Item) -> None:
    """Submit `function(item)` to the pool without waiting for it."""
    _get_pool(get_thread_count()).submit(function, item)


def parallel_map(
    function: Callable[[Item], Output], items: Sequence[Item], prefetch_count: int | None = None
) -> Iterator[Output]:
    """Like `map`, with at most `prefetch_count` results computed in advance; by default, two per thread."""
    thread_count = get_thread_count() if len(items) > 1 else 1
    if thread_count == 1 or hasattr(_thread_state, "is_worker"):
        yield from map(function, items)
        return
    pending: deque[_Task[Output]] = deque()
    try:
        for item in items:
            pending.append(_Task(_get_pool(thread_count), partial(copy_context().run, function, item)))
            if len(pending) > (prefetch_count or 2 * thread_count):
                yield _pop_result(pending)
        while pending:
            yield _pop_result(pending)
    finally:
        for task in pending:
            task.future.cancel()


class _Task(Generic[Output]):
    """A call that is submitted to the pool, and that the submitting thread may steal."""

    def __init__(self, pool: ThreadPoolExecutor, call: Callable[[], Output]) -> None:
        self.call = call
        self.future = pool.submit(call)

    def run_if_queued(self) -> None:
        """Run the call in this thread, unless a worker has started it. An exception is stored in the future."""
        if self.future.cancel():
            self.future = Future()
            try:
                self.future.set_result(self.call())
            except Exception as error:
                self.future.set_exception(error)


def _pop_result(pending: deque[_Task[Output]]) -> Output:
    """Return the first task's result. Run queued tasks meanwhile: a blocked thread would preempt a worker on waking."""
    for task in pending:
        if not pending[0].future.done():
            task.run_if_queued()
    return pending.popleft().future.result()
