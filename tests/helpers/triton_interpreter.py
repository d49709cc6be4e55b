"""Run the Triton kernels on CPU tensors, in a process that also compiles them.

TRITON_INTERPRET=1 must be set before Triton is imported, and then rules out compilation for the whole process. This
module switches to the interpreter for a `with` block instead, through Triton's internals.
"""

import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import triton
import triton.language as tl
from triton.runtime import interpreter

from torch_gd.backends.triton.kernels import TritonKernels

_interpreter_lock = threading.Lock()  # the interpreter has global state
_get_interpreted_function = cache(interpreter.InterpretedFunction)


def _call_device_function(function, *args, **kwargs):
    return _get_interpreted_function(function.fn).rewrite()(*args, **kwargs)


def interpret_kernel(kernel, *args, grid, **options):
    """Run a launch in the interpreter. The signature is that of `JITFunction.run`."""
    # The overflow checks of integer arithmetic take effect only in debug mode, but are computed regardless.
    builder_options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with (
        _interpreter_lock,
        mock.patch.object(triton.JITFunction, "__call__", _call_device_function),
        mock.patch.object(interpreter.interpreter_builder, "options", builder_options),
    ):
        patch_scope = interpreter._patch_lang(tl.sum.fn)  # the standard library's functions use `tl.core`
        try:
            _get_interpreted_function(kernel.fn)[grid](*args)
        finally:
            patch_scope.restore()


@contextmanager
def use_interpreter(run_kernel=interpret_kernel):
    """Let the Triton back end accept CPU tensors, and pass every launch to `run_kernel`."""
    with (
        mock.patch.object(triton.JITFunction, "run", run_kernel),
        mock.patch.object(TritonKernels, "supports_device", return_value=True),
    ):
        yield
