"""Data parallelism: each rank's shard of the rows, and the collectives over all ranks."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_gd.errors import ConfigError, RunError, TorchGDError
from torch_gd.system.devices import translate_memory_errors

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(minutes=10)

# The GPU of this rank in each process group. NCCL requires that all collectives of a rank use the same one.
_rank_gpus: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Shard:
    """The position of this rank's rows in the dataset."""

    offset: int  # the global index of the first local row
    n_samples: int  # over all ranks
    is_distributed: bool = False

    @classmethod
    def from_local_count(cls, n_local_samples: int, distributed: bool) -> "Shard":
        """Return the shard of a rank with `n_local_samples` rows. This is a collective call."""
        row_counts = gather_from_ranks(n_local_samples, distributed)
        offset = sum(row_counts[: dist.get_rank()]) if distributed else 0
        return cls(offset, sum(row_counts), distributed)

    def all_reduce(self, value: Tensor) -> Tensor:
        """Return the sum of `value` over all ranks, on its device. `value` is not modified."""
        if not self.is_distributed:
            return value
        backends = _get_backends_by_device_type()
        device = value.device if value.device.type in backends else next(iter(backends))
        with _use_rank_gpu(), _translate_collective_errors():
            total = value.to(device, copy=True, memory_format=torch.contiguous_format)
            dist.all_reduce(total)
        return total.to(value.device)

    def all_gather(self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        return gather_from_ranks(value, self.is_distributed)


def set_rank_device(device: object) -> None:
    """Make later collectives use `device` in place of the current GPU, if it is a CUDA `torch.device`."""
    if isinstance(device, torch.device) and device.type == "cuda" and _has_process_group():
        _rank_gpus[dist.group.WORLD] = device


def gather_from_ranks(value: T, distributed: bool) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    if not distributed:
        return [value]
    if not _has_process_group():
        raise ConfigError("distributed=True needs a process group. Call torch.distributed.init_process_group first.")
    values: list[Any] = [None] * dist.get_world_size()
    with _use_rank_gpu(), _translate_collective_errors(), torch.no_grad():
        dist.all_gather_object(values, value)
    return values


def run_on_all_ranks(action: Callable[[], T], distributed: bool) -> T:
    """Run `action` on each rank. A `TorchGDError` on one rank is raised on all, so that none blocks."""
    if not distributed:
        return action()
    try:
        with translate_memory_errors():
            result = action()
    except TorchGDError as error:
        gather_from_ranks(error, distributed)
        raise
    for rank, remote_error in enumerate(gather_from_ranks(None, distributed)):
        if isinstance(remote_error, TorchGDError):
            raise type(remote_error)(f"On rank {rank}: {remote_error}")
    return result


def is_rank_zero(distributed: bool) -> bool:
    """Return whether this process is the one that prints and writes files."""
    return not distributed or dist.get_rank() == 0


def get_local_range(row_count: int, distributed: bool) -> tuple[int, int]:
    """Return this rank's (start, stop) among `row_count` rows that every rank can read."""
    if not distributed:
        return 0, row_count
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    return row_count * rank // world_size, row_count * (rank + 1) // world_size


@contextmanager
def join_process_group(device: str) -> Iterator[bool]:
    """Join the process group of torchrun, if it started this process. Yield whether the run is distributed."""
    if _has_process_group():
        yield True
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield False
    else:
        uses_gpus = device != "cpu" and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if uses_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        dist.init_process_group("nccl" if uses_gpus else "gloo", timeout=COLLECTIVE_TIMEOUT)
        try:
            yield True
        finally:
            dist.destroy_process_group()


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _use_rank_gpu() -> AbstractContextManager[Any]:
    """Make this rank's GPU current, since NCCL sends host values and objects through the current one."""
    gpu = _rank_gpus.get(dist.group.WORLD)
    return nullcontext() if gpu is None else torch.cuda.device(gpu)


def _get_backends_by_device_type() -> dict[str, str]:
    """Return, for example, {"cpu": "gloo"}. `dist.get_backend` returns "undefined" if no backend was named."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


@cache
def _register_gloo_shutdown() -> None:
    """Destroy a gloo group at exit. A gloo thread that frees a tensor during shutdown would abort the process."""

    def destroy_gloo_group() -> None:
        if dist.is_initialized() and "gloo" in _get_backends_by_device_type().values():
            dist.destroy_process_group()

    weakref.finalize(dist, destroy_gloo_group)  # unlike a new atexit handler, this runs after the user's handlers


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    _register_gloo_shutdown()
    try:
        yield
    except torch.OutOfMemoryError:  # a RuntimeError of this rank
        raise
    except RuntimeError as error:
        raise RunError(f"Another process of this run has exited or timed out. See its output. ({error})") from error
