"""Compile each kernel for real GPU architectures, with the arguments of a launch. This needs no GPU."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.triton_cases import (
    BF16,
    DISTINCT_LOSSES,
    F16,
    F32,
    F64,
    make_plan,
    make_problem,
    make_state,
)

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from torch_gd.backends.triton.kernels import TritonKernels  # noqa: E402
from torch_gd.backends.triton.limits import TileLimits  # noqa: E402
from torch_gd.model.losses import Gamma, Logistic, Poisson  # noqa: E402

MAX_SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024}  # per program: H100, and A10 or RTX 3090
KERNELS = TritonKernels(TileLimits())
only_sm_90 = pytest.mark.parametrize("compiled_kernels", [90], ids=["sm_90"], indirect=True)


@pytest.fixture(params=MAX_SHARED_BYTES, ids="sm_{}".format)
def compiled_kernels(request, monkeypatch):
    """Compile and check each kernel instead of launching it. Return the list that collects the results."""
    architecture = request.param
    results = []
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    original_run = triton.JITFunction.run

    def compile_kernel(kernel, *args, **options):
        result = original_run(kernel, *args, **options | {"warmup": True})
        results.append(result)
        assert result.asm["cubin"]
        assert result.metadata.shared <= MAX_SHARED_BYTES[architecture]
        code = result.asm["ttir"]
        # A row's offset is a product of tensors, which would overflow in int32.
        assert not re.search(r"arith\.muli .*xi32>", code)
        # The interpreter's matrix products are exact, so only this check detects TF32.
        assert all("tf32x3" in line or "xf64>" in line for line in code.splitlines() if "tt.dot " in line)

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    return results


@pytest.mark.parametrize(
    ("d", "x_dtype", "dtype", "k", "extras"),
    [
        (100, F32, F32, 1, True),
        (100, BF16, F64, 4, True),
        (2000, F32, F32, 64, False),
        (2000, F64, F64, 4, True),
        (5000, F64, F64, 1, False),
    ],
)
def test_pass_kernels_compile(d, x_dtype, dtype, k, extras, compiled_kernels):
    problem = make_problem("cpu", 2, d, x_dtype, dtype, extras=extras)
    KERNELS.sum_gradient(problem, np.zeros((problem.n_params, k)))
    # 200 features select the same Gram kernel as thousands do, with a smaller output.
    gram_problem = make_problem("cpu", 2, min(d, 200), x_dtype, dtype, n_targets=min(k, 4))
    KERNELS.sum_gram(gram_problem) if d > 2000 else KERNELS.sum_gram_with_targets(gram_problem)
    expected_names = ["gradient_kernel", "gram_kernel"]
    if k == 1:
        KERNELS.sum_moments(problem)
        expected_names.append("moments_kernel")
    assert [kernel.name for kernel in compiled_kernels] == expected_names


@pytest.mark.parametrize(
    ("d", "batch_size", "x_dtype", "dtype", "extras", "expected_names"),
    [
        (100, 1, F32, F32, False, {"step_loop_kernel"}),
        (100, 100, F16, F32, True, {"step_loop_kernel"}),
        (7, 300, F64, F64, True, {"step_loop_kernel"}),
        (4000, 1, F64, F64, False, {"step_loop_kernel"}),
        (100, 8192, F32, F32, True, {"gradient_kernel", "update_kernel"}),
    ],
)
def test_step_kernels_compile_with_prefetching(d, batch_size, x_dtype, dtype, extras, expected_names, compiled_kernels):
    problem = make_problem("cpu", 2, d, x_dtype, dtype, extras=extras)
    plan = make_plan(problem, batch_size, extras=extras)
    KERNELS.run_plan(problem, plan, make_state(problem, extras=extras), np.array([1]))
    assert {kernel.name for kernel in compiled_kernels} == expected_names
    assert "cp.async" in compiled_kernels[0].asm["ptx"]


@only_sm_90
def test_each_loss_compiles_to_a_distinct_kernel(compiled_kernels):
    kernels = TritonKernels(TileLimits(tile_bytes=256))  # one value per thread compiles fastest
    for loss in DISTINCT_LOSSES:
        kernels.sum_gradient(make_problem("cpu", 2, 4, extras=False, loss=loss), np.zeros((4, 1)))
    assert len({kernel.hash for kernel in compiled_kernels}) == len(DISTINCT_LOSSES)


@only_sm_90
@pytest.mark.parametrize("loss", [Logistic(), Poisson(), Gamma()], ids=repr)
def test_glm_loss_compiles_for_tensor_cores_and_step_loop(loss, compiled_kernels):
    problem = make_problem("cpu", 2, 10, F32, F32, loss=loss)
    KERNELS.sum_gradient(problem, np.zeros((problem.n_params, 4)))
    KERNELS.run_plan(problem, make_plan(problem, 1), make_state(problem), np.array([1]))
    assert [kernel.name for kernel in compiled_kernels] == ["gradient_kernel", "step_loop_kernel"]
    assert all("math.exp" in kernel.asm["ttir"] for kernel in compiled_kernels)
    assert not any(re.search(r"arith\.divf .*xf64>", kernel.asm["ttir"]) for kernel in compiled_kernels)
