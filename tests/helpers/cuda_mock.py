"""A mock GPU: CPU tensors that report a CUDA device and enforce CUDA's device placement rules.

It exercises the code paths of a GPU, with the Triton kernels in the interpreter. It does not test CUDA's own kernels,
rounding or speed.
"""

import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from torch_gd.backends import selection

MOCK_ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
CROSS_DEVICE_FUNCTIONS = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}
HOST_READ_FUNCTIONS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__reduce_ex__"}


def _find_tensors(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in _find_tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "is_on_gpu")


def _is_cuda_device(device):
    return torch.device(device).type == "cuda"


def _find_package_line():
    """Return the file and line of the innermost caller in torch_gd, outside the transfer helpers of system/."""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch_gd.") and not module.startswith("torch_gd.system."):
            return f"{module.replace('.', '/')}.py:{line}"
    return "outside torch_gd"


class MockGpu(TorchFunctionMode):
    """Runs every torch function on the CPU, and tracks which tensors would be on the GPU.

    Attributes:
        transfers: the bytes that each source line has copied to the host.
        total_bytes: the memory size. An allocation beyond it raises `torch.OutOfMemoryError`.
        allocated_bytes: of all live tensors. Buffers inside a torch function are not visible.
        peak_bytes: the maximum of `allocated_bytes`.
    """

    def __init__(self, total_bytes):
        super().__init__()
        self.total_bytes = total_bytes
        self.allocated_bytes = 0
        self.reset_counters()

    @property
    def bytes_to_host(self):
        """The bytes copied from the GPU to the host, by `cpu`, `to`, `copy_`, `item`, `tolist` and the like."""
        return self.transfers.total()

    def reset_counters(self):
        self.transfers = Counter()
        self.peak_bytes = self.allocated_bytes

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        tensors = _find_tensors((args, kwargs))
        has_gpu_input = any(map(_is_on_gpu, tensors))
        if name == "__get__" and has_gpu_input and function.__self__.__name__ in MOCK_ATTRIBUTES:
            return MOCK_ATTRIBUTES[function.__self__.__name__]
        if name in ("numpy", "__array__") and has_gpu_input:
            raise TypeError("can't convert a CUDA tensor to NumPy")
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(args[0], args[1:] if name == "to" else [name], kwargs)
        if kwargs.get("device") is not None and name != "_parse_to" and kwargs["device"] != "meta":
            to_gpu = _is_cuda_device(kwargs["device"])
            result = function(*args, **kwargs | {"device": "cpu"})
            is_conversion = name in ("tensor", "as_tensor", "asarray")
            if is_conversion and has_gpu_input and not to_gpu:
                self._count_transfer(result)
            return self._tag_tensors(result.clone() if is_conversion and to_gpu != has_gpu_input else result, to_gpu)

        is_gpu_indexing = name in ("__getitem__", "__setitem__") and _is_on_gpu(args[0])  # accepts CPU indices
        must_share_device = has_gpu_input and not is_gpu_indexing and name not in CROSS_DEVICE_FUNCTIONS
        if must_share_device and any(tensor.dim() and not _is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
        if has_gpu_input and (name in HOST_READ_FUNCTIONS or (name == "copy_" and not _is_on_gpu(args[0]))):
            self._count_transfer(args[0])
        return self._tag_tensors(function(*args, **kwargs), _is_on_gpu(args[0]) if name == "copy_" else has_gpu_input)

    def _move_tensor(self, tensor, args, kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **{key: kwargs[key] for key in kwargs.keys() - {"copy"}})
        if args and isinstance(args[0], torch.Tensor):
            to_gpu = _is_on_gpu(args[0])
        else:
            to_gpu = _is_on_gpu(tensor) if device is None else _is_cuda_device(device)
        result = tensor.to(dtype or tensor.dtype, copy=kwargs.get("copy", False) or to_gpu != _is_on_gpu(tensor))
        if _is_on_gpu(tensor) and not to_gpu:
            self._count_transfer(result)
        return self._tag_tensors(result, to_gpu)

    def _tag_tensors(self, result, is_on_gpu):
        """Tag the storage of each tensor in `result`, so that views and parameters share its device."""
        for tensor in _find_tensors(result) if is_on_gpu else []:
            if not _is_on_gpu(tensor):
                self._allocate(tensor.untyped_storage())
        return result

    def _allocate(self, storage):
        nbytes = storage.nbytes()
        if self.allocated_bytes + nbytes > self.total_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes. GPU 0 is a mock.")
        self.allocated_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        storage.is_on_gpu = True
        weakref.finalize(storage, self._free, nbytes)

    def _free(self, nbytes):
        self.allocated_bytes -= nbytes

    def _count_transfer(self, tensor):
        self.transfers[_find_package_line()] += tensor.nbytes


def _interpret_kernels():
    from helpers.triton_interpreter import interpret_kernel, use_interpreter

    def run_kernel(kernel, *args, **options):
        if not all(map(_is_on_gpu, _find_tensors(args))):
            raise RuntimeError(f"{kernel.__name__} got a CPU tensor")
        with torch._C.DisableTorchFunction():
            interpret_kernel(kernel, *args, **options)

    return use_interpreter(run_kernel)


def _remove_triton_backend():
    backends = [backend for backend in selection.BACKENDS if backend.name != "triton"]
    return mock.patch.object(selection, "BACKENDS", backends)


@contextmanager
def mock_cuda(use_triton=False, total_bytes=2**33):
    """Yield a `MockGpu`. Without `use_triton`, only torch operations run, as if Triton were not installed."""
    gpu = MockGpu(total_bytes)
    with (
        _interpret_kernels() if use_triton else _remove_triton_backend(),
        mock.patch.multiple(
            "torch.cuda",
            device_count=lambda: 1,
            current_device=lambda: 0,
            get_device_properties=lambda device: SimpleNamespace(total_memory=total_bytes, multi_processor_count=1),
            mem_get_info=lambda device: (gpu.total_bytes - gpu.allocated_bytes, gpu.total_bytes),
            memory_allocated=lambda device: gpu.allocated_bytes,
            memory_reserved=lambda device: gpu.allocated_bytes,
            default_generators=[torch.Generator()],
            **dict.fromkeys(["_lazy_init", "get_rng_state", "set_rng_state"], mock.DEFAULT),
        ),
        gpu,
    ):
        yield gpu
