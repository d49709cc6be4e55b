"""Override, for the duration of a fit, the global settings that would change its result."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from torch_gd.system import blas
from torch_gd.system.devices import translate_memory_errors
from torch_gd.system.threads import disable_torch_threads

_backends: Any = torch.backends


class _ProcessSettings:
    """The process-wide overrides. The first of several concurrent fits applies them, and the last reverts them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.restore_callbacks: list[blas.RestoreCallback] = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.restore_callbacks = blas.limit_threads(per_thread=False)
                self._disable_reduced_precision()
            self.reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reference_count -= 1
            while self.restore_callbacks and not self.reference_count:
                self.restore_callbacks.pop()()

    def disable_cudnn_tf32(self) -> None:
        """Switch off TF32 in the convolutions and recurrent layers of a custom module, where it is the default."""
        cudnn = _backends.cudnn
        with self.lock:
            if "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision):
                self._save_precisions(cudnn.conv, cudnn.rnn)
                self.restore_callbacks.append(partial(setattr, cudnn, "allow_tf32", True))
                cudnn.allow_tf32 = False

    def _disable_reduced_precision(self) -> None:
        """Switch off TF32 and bfloat16, which would keep only 3 digits of each float32 product."""
        matmul_backends = (_backends.cuda.matmul, _backends.mkldnn.matmul)
        # An unset backend inherits its parent's value, so parents are reset first, and unset children remain unset.
        for backend in (_backends, _backends.cudnn, *matmul_backends):
            if backend.fp32_precision not in ("ieee", "none"):
                self._save_precisions(backend)
                backend.fp32_precision = "none"
        # Reading `allow_tf32` raises unless this older setting agrees with `fp32_precision`.
        if (legacy_precision := torch.get_float32_matmul_precision()) != "highest":
            self._save_precisions(*matmul_backends)
            self.restore_callbacks.append(partial(torch.set_float32_matmul_precision, legacy_precision))
            torch.set_float32_matmul_precision("highest")

    def _save_precisions(self, *backends: Any) -> None:
        for backend in backends:
            self.restore_callbacks.append(partial(setattr, backend, "fp32_precision", backend.fp32_precision))


_process_settings = _ProcessSettings()
_thread_state = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_process_settings, "lock", threading.Lock()))
    os.register_at_fork(after_in_child=lambda: setattr(_thread_state, "has_forked", True))


@contextmanager
def use_standard_settings() -> Iterator[None]:
    """Override the caller's default device, inference mode, autocast and reduced precision.

    Every public entry point runs under this, as a context manager or a decorator.

    Raises:
        GpuMemoryError: if the `with` block runs out of GPU memory.
    """
    is_nested = getattr(_thread_state, "is_active", False)
    with nullcontext() if is_nested else _override_settings():
        if torch.cuda.is_initialized():  # possibly only since the outer call, which moves the data to the GPU
            _process_settings.disable_cudnn_tf32()
        yield


@contextmanager
def _override_settings() -> Iterator[None]:
    with _process_settings, np.errstate(all="ignore"), translate_memory_errors(), ExitStack() as stack:
        for restore in blas.limit_threads(per_thread=True):
            stack.callback(restore)
        if hasattr(_thread_state, "has_forked"):  # torch would wait forever for the parent's OpenMP threads
            stack.enter_context(disable_torch_threads())
        if not torch.empty(0).is_cpu:
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        try:
            _thread_state.is_active = True
            yield
        finally:
            _thread_state.is_active = False
