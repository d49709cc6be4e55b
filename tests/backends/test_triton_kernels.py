"""The Triton kernels versus the textbook loops and the reference back end, in the interpreter and on a GPU, if any."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data, run_reference_descent, to_float64_array
from helpers.triton_cases import (
    BF16,
    DISTINCT_LOSSES,
    F16,
    F32,
    F64,
    GammaDeviance,
    LogisticLoss,
    make_plan,
    make_problem,
    make_state,
)
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gd
from torch_gd.backends import selection
from torch_gd.backends.reference import ReferenceBackend
from torch_gd.backends.scan import ScanBackend
from torch_gd.backends.triton.backend import TritonBackend
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.half import HalfMatrix
from torch_gd.data.matrix import DenseMatrix
from torch_gd.model.losses import MSE, Gamma, Logistic, Loss, PointwiseLoss, Poisson, Softmax
from torch_gd.model.problem import Problem

triton = pytest.importorskip("triton")
from helpers.triton_interpreter import use_interpreter  # noqa: E402

from torch_gd.backends.triton.kernels import TritonKernels  # noqa: E402
from torch_gd.backends.triton.tiles import allocate_partial_sums  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("error::torch_gd.errors.Notice"),  # a fallback to torch would hide a failing kernel
    pytest.mark.filterwarnings("ignore:divide by zero encountered in log"),  # GammaDeviance in padding rows
]

TOLERANCE = {F32: 2e-5, F64: 1e-11}
# With these limits, a few rows and columns span several tiles, slices and chunks.
SMALL_LIMITS = TileLimits(
    tile_bytes=2048, max_row_bytes=512, slice_width=64, gram_chunk_rows=32, max_loop_tiles=3, update_tile_rows=2
)
KERNELS = TritonKernels(TileLimits())
SMALL_KERNELS = TritonKernels(SMALL_LIMITS)
REFERENCE = ReferenceBackend()


@pytest.fixture
def launches(device, monkeypatch):
    """Enable the kernels on `device`. Return the list that collects the name, data and tile of each launch."""
    records = []
    with use_interpreter() if device == "cpu" else nullcontext(), monkeypatch.context() as patch:
        original_run = triton.JITFunction.run

        def record_launch(kernel, *args, **options):
            records.append(SimpleNamespace(name=kernel.__name__, data=args[0], tile=args[-1]))
            return original_run(kernel, *args, **options)

        patch.setattr(triton.JITFunction, "run", record_launch)
        yield records


@pytest.fixture
def fresh_backend(monkeypatch):
    """Select from a Triton back end that has run no self-test."""
    monkeypatch.setattr(selection, "BACKENDS", [TritonBackend(), ScanBackend(), REFERENCE])


def assert_close(actual, expected, dtype=F64):
    assert_allclose(
        to_float64_array(actual),
        to_float64_array(expected),
        rtol=0,
        atol=TOLERANCE[dtype] * np.abs(to_float64_array(expected)).max(),
    )


def assert_steps_match_reference(backend, problem, plan, k=1, extras=False):
    actual_state = make_state(problem, k, extras)
    expected_state = make_state(problem, k, extras)
    record_at = np.unique([1, plan.n_steps - 1])
    trajectory = backend.run_plan(problem, plan, actual_state, record_at)
    assert_close(trajectory, REFERENCE.run_plan(problem, plan, expected_state, record_at), problem.dtype)
    for name in ("theta", "velocity", "recorded"):
        assert_close(getattr(actual_state, name), getattr(expected_state, name), problem.dtype)


def assert_fit_falls_back(expected_message, device, **options):
    X, y = make_regression_data(20)
    options |= {"method": "sgd", "lr": 0.01, "epochs": 1, "device": device}
    with pytest.warns(torch_gd.Notice, match=expected_message) as caught:
        theta = torch_gd.fit(X, y, kernel="triton", **options).theta
    assert [warning.category for warning in caught].count(torch_gd.Notice) == 1
    assert_close(theta, torch_gd.fit(X, y, kernel="plain", **options).theta)
    second_result = torch_gd.fit(X, y, kernel="triton", **options)  # a second notice would raise
    assert "triton" in second_result.backend.unsupported_reasons


@pytest.mark.parametrize(
    "options",
    [
        {"method": "batch", "loss": "huber", "sample_weight": np.arange(11) % 3},
        {"method": "sgd", "lr": {"schedule": "inverse_time", "t0": 1, "t1": 20}},
        {"method": "sgd", "loss": "huber", "momentum": 0.5, "average": 1, "sampling": "replacement"},
        {
            "method": "minibatch",
            "batch_size": 4,
            "loss": "half_sse",
            "l2": 0.5,
            "steps_per_batch": 2,
            "intercept": False,
        },
        {"method": "minibatch", "batch_size": 3, "precondition": "standardize", "momentum": 0.5, "nesterov": True},
    ],
    ids=lambda options: options["method"],
)
def test_fit_matches_textbook_loop(options, device, launches):
    X, y = make_regression_data(11)
    options = {"lr": 0.02, "epochs": 2, "device": device} | options
    history = torch_gd.fit(X, y, kernel="triton", record="step", **options).history
    expected_thetas, expected_losses = run_reference_descent(X, y, **options)
    assert_close(history.theta, expected_thetas)
    assert_close(history.loss, expected_losses)
    expected_name = "gradient_kernel" if options["method"] == "batch" else "step_loop_kernel"
    assert expected_name in {launch.name for launch in launches}


def test_default_fit_reaches_optimum(device, launches):
    X, y = (values.astype(np.float32) for values in make_regression_data(50))
    X += 100
    theta = torch_gd.fit(X, y, kernel="triton", device=device).theta
    assert_allclose(to_float64_array(theta), np.linalg.lstsq(np.c_[np.ones(50), X], y)[0], rtol=1e-6)
    assert {"gram_kernel", "gradient_kernel"} <= {launch.name for launch in launches}


@pytest.mark.parametrize(("dtype", "n_targets"), [(F32, 1), (F64, 1), (F32, 3)])
def test_default_fit_reads_features_twice(dtype, n_targets, device, launches, monkeypatch, set_limits):
    set_limits(max_copied_input_values=0)
    monkeypatch.setattr("torch_gd.solvers.newton.LARGE_PROBLEM_VALUES", 0)
    monkeypatch.setattr("torch_gd.preconditioning.whitening.MIN_FLOAT32_GRAM_FLOPS", 0)
    data = torch.tensor(np.random.default_rng(0).normal(size=(200, 5 + n_targets)), dtype=dtype, device=device)
    X = data[:, :5].contiguous()
    y = data[:, 5:] + X.sum(1, keepdim=True)
    result = torch_gd.fit(X, y, kernel="triton")
    assert result.converged
    reads = [launch.name for launch in launches if launch.data.X.data_ptr() == X.data_ptr()]
    assert reads == ["gram_kernel", "gradient_kernel"]
    assert_close(result.theta, torch_gd.fit(X, y, kernel="plain").theta, dtype)


def test_gram_kernel_declines_targets_that_need_another_tile(device, launches):
    assert TritonBackend().sum_gram_with_targets(make_problem(device, 9, 62, n_targets=2)) is None
    assert TritonBackend().sum_gram_with_targets(make_problem(device, 9, 62)).shape == (64, 64)


def test_float32_loss_sum_keeps_small_terms(device, launches):
    """The first row's loss is 2²⁴ times that of each other row, and one accumulator adds many of those to it."""
    y = torch.ones(64, 1, device=device)
    y[0] = 2**12
    problem = make_problem(device, 64, 1, F32, F32, extras=False, loss=MSE())
    problem = replace(problem, dataset=Dataset.from_block(problem.dataset.in_memory_block._replace(y=y)))
    assert TritonKernels(TileLimits(tile_bytes=8)).sum_losses(problem, np.zeros((1, 1, 1))).item() == 2**24 + 63


def test_partition_count_bounds_length_of_float32_sums():
    n_tiles = 10**6
    X = torch.zeros(1).expand(32 * n_tiles, 100)
    assert n_tiles / len(allocate_partial_sums(X, n_tiles, 1000, (16, 102))) <= 4096


@pytest.mark.parametrize(
    ("n", "d", "x_dtype", "dtype", "k", "n_targets", "extras"),
    [
        (1, 1, F64, F64, 1, 1, False),
        (150, 15, F32, F32, 2, 2, True),
        (70, 16, F32, F64, 3, 1, True),
        (70, 20, BF16, F32, 5, 5, True),
        (20, 64, F16, F64, 1, 1, True),
        (19, 150, F64, F64, 1, 1, False),
        (70, 128, F16, F32, 18, 1, True),
    ],
)
def test_passes_match_reference(n, d, x_dtype, dtype, k, n_targets, extras, device, launches):
    problem = make_problem(device, n, d, x_dtype, dtype, n_targets, extras)
    thetas = np.random.default_rng(1).normal(size=(2, problem.n_params, k)) / d
    assert_close(SMALL_KERNELS.sum_gradient(problem, thetas[0]), REFERENCE.sum_gradient(problem, thetas[0]), dtype)
    assert_close(SMALL_KERNELS.sum_losses(problem, thetas), REFERENCE.sum_losses(problem, thetas), dtype)
    assert_close(SMALL_KERNELS.sum_gram(problem), REFERENCE.sum_gram(problem), dtype)
    Z, y, weight = problem.build_dense_design(problem.dataset.in_memory_block)
    columns = torch.cat([Z, y], 1)
    expected_gram = columns.T @ (columns if weight is None else columns * weight[:, None])
    assert_close(SMALL_KERNELS.sum_gram_with_targets(problem), expected_gram, dtype)
    if extras:
        assert_close(SMALL_KERNELS.sum_moments(problem), REFERENCE.sum_moments(problem), dtype)


def test_passes_match_reference_on_streamed_whitened_data(device, launches, small_io_blocks):
    problem = make_problem(device, 40, 6, F32, n_targets=2, whiten=True)
    problem = replace(problem, dataset=replace(problem.dataset, in_memory_block=None))
    thetas = np.random.default_rng(1).normal(size=(3, problem.n_params, 2))
    backend = TritonBackend()
    assert_close(backend.sum_gradient(problem, thetas[0]), REFERENCE.sum_gradient(problem, thetas[0]))
    assert_close(backend.sum_losses(problem, thetas), REFERENCE.sum_losses(problem, thetas))
    assert_close(backend.sum_gram(problem), REFERENCE.sum_gram(problem))


def test_empty_shard_sums_to_zero(device, launches):
    problem = make_problem(device, 0, 3)
    assert not KERNELS.sum_gradient(problem, np.ones((4, 1))).any()
    assert not KERNELS.sum_gram(problem).any()
    assert not KERNELS.sum_moments(problem).any()


@pytest.mark.parametrize("loss", DISTINCT_LOSSES, ids=lambda loss: type(loss).__name__)
def test_each_loss_matches_reference_and_propagates_nan(loss, device, launches):
    problem = make_problem(device, 30, 3, F32, loss=loss)
    theta = np.full((4, 1), 0.3)
    assert_close(KERNELS.sum_gradient(problem, theta), REFERENCE.sum_gradient(problem, theta))
    assert_steps_match_reference(KERNELS, problem, make_plan(problem, 3))
    assert np.isnan(KERNELS.sum_losses(problem, np.nan * theta[None])).all()


@pytest.mark.parametrize(("d", "k", "n_targets"), [(70, 2, 2), (5, 6, 3)], ids=["sliced_rows", "tensor_cores"])
def test_logistic_loss_ignores_padding_rows(d, k, n_targets, device, launches):
    problem = make_problem(device, 7, d, n_targets=n_targets, loss=LogisticLoss())
    theta = np.random.default_rng(1).normal(size=(problem.n_params, k)) / d
    points = np.stack(np.split(theta, k // n_targets, axis=1))
    assert_close(SMALL_KERNELS.sum_losses(problem, points), REFERENCE.sum_losses(problem, points))

    problem = make_problem(device, 7, d, n_targets=k, loss=LogisticLoss())
    assert_close(SMALL_KERNELS.sum_gradient(problem, theta), REFERENCE.sum_gradient(problem, theta))
    large_batch_kernels = TritonKernels(replace(SMALL_LIMITS, max_loop_tiles=0))
    plan = make_plan(problem, 3, row_indices=np.arange(5)[None])
    assert_steps_match_reference(large_batch_kernels, problem, plan, k)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(("loss", "targets"), [(Logistic(), [0, 1]), (Poisson(), [0, 7]), (Gamma(), [1e-3, 50])])
def test_glm_kernels_match_reference_at_extreme_predictions(loss, targets, dtype, device, launches):
    magnitude = 1000 if loss.is_classification else 30
    X = torch.tensor([-magnitude, -1, 0, 1, magnitude], dtype=dtype, device=device).repeat(2)[:, None]
    y = torch.tensor(targets, dtype=dtype, device=device).repeat(5)[:, None]
    problem = Problem(Dataset.from_block(Block(DenseMatrix(X), y)), loss, False, dtype, 10.0, "triton")
    actual = TritonBackend().sum_gradient(problem, np.ones((1, 1)))
    assert np.isfinite(actual).all()
    assert_allclose(actual, REFERENCE.sum_gradient(problem, np.ones((1, 1))), rtol=TOLERANCE[dtype])
    assert [launch.name for launch in launches] == 2 * ["gradient_kernel"]


@pytest.mark.parametrize("steps", [False, True])
def test_softmax_is_declined_with_reason(steps):
    selected = selection.select_backend(make_problem("cpu", 9, 3, loss=Softmax(3)), steps)
    assert selected.name == "plain"
    assert "couples the columns" in selected.unsupported_reasons["triton"]


@pytest.mark.parametrize("extras", [False, True], ids=["blocks", "segments"])
def test_scan_applies_per_target_l2(extras, device):
    problem = make_problem(device, 30, 3, n_targets=2, loss=MSE())
    problem = replace(problem, penalty=replace(problem.penalty, l1=None))
    plan = make_plan(problem, 1, row_indices=np.arange(30)[None])
    assert_steps_match_reference(ScanBackend(), problem, plan, 2, extras)


@pytest.mark.parametrize(
    "loss", [Logistic(), Poisson(), Gamma(), GammaDeviance()], ids=lambda loss: type(loss).__name__
)
def test_non_residual_loss_passes_self_test(loss, device, launches):
    problem = make_problem(device, 9, 20, loss=loss)
    theta = np.full((problem.n_params, 1), 0.1)
    backend = TritonBackend()
    assert_close(backend.sum_gradient(problem, theta), REFERENCE.sum_gradient(problem, theta))
    assert_steps_match_reference(backend, problem, make_plan(problem, 3))
    assert [launch.name for launch in launches] == 2 * ["gradient_kernel"] + 2 * ["step_loop_kernel"]
    assert backend.get_unsupported_reason(problem, steps=True) is None


@dataclass(frozen=True)
class ScaledTargetLoss(PointwiseLoss):
    """Quadratic in the prediction, but not a function of the residual."""

    curvature = 2.0
    quadratic = True

    @staticmethod
    def value(z, y):
        return (z - 3 * y) * (z - 3 * y)

    @staticmethod
    def derivative(z, y):
        return 2 * (z - 3 * y)


@pytest.mark.parametrize("loss", [LogisticLoss(), ScaledTargetLoss()], ids=lambda loss: type(loss).__name__)
def test_scan_declines_non_residual_loss(loss):
    problem = replace(make_problem("cpu", 9, 3, extras=False, loss=loss), kernel="scan")
    selected = selection.select_backend(problem, steps=True)
    assert selected.name == "plain"
    assert "quadratic function of the residual" in selected.unsupported_reasons["scan"]


@pytest.mark.parametrize(
    ("d", "batch_size", "x_dtype", "dtype", "k", "n_targets", "extras", "is_one_launch"),
    [
        (1, 1, F64, F64, 1, 1, False, True),
        (16, 1, F32, F32, 3, 1, True, True),
        (15, 40, F32, F64, 2, 2, True, True),
        (20, 7, BF16, F32, 1, 1, True, True),
        (15, 50, F64, F64, 1, 1, False, False),
        (40, 35, F16, F32, 4, 4, True, False),
        (70, 3, F64, F64, 1, 1, True, False),
    ],
)
def test_steps_match_reference(d, batch_size, x_dtype, dtype, k, n_targets, extras, is_one_launch, device, launches):
    problem = make_problem(device, 60, d, x_dtype, dtype, n_targets, extras)
    plan = make_plan(problem, batch_size, k, extras)
    assert_steps_match_reference(SMALL_KERNELS, problem, plan, k, extras)
    expected_names = ["step_loop_kernel"] if is_one_launch else ["gradient_kernel", "update_kernel"] * plan.n_steps
    assert [launch.name for launch in launches] == expected_names


@pytest.mark.parametrize("max_loop_tiles", [0, 1])
def test_steps_do_not_synchronize_with_host(max_loop_tiles, device, launches):
    class ForbidScalarReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function is not torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    kernels = TritonKernels(TileLimits(max_loop_tiles=max_loop_tiles))
    problem = make_problem(device, 9, 15)
    plan = make_plan(problem, 2, extras=True, row_indices=np.arange(3)[None])
    with ForbidScalarReads():
        trajectory = kernels.run_plan(problem, plan, make_state(problem, extras=True), np.array([plan.n_steps]))
    assert len(trajectory) == 1


@pytest.mark.parametrize("max_loop_tiles", [0, 1])
def test_steps_read_offsets_beyond_int32(max_loop_tiles, device, launches, tmp_path):
    """On the CPU, X is a sparse file in which only the last rows take disk space."""
    n, d = 2**25 + 8, 64
    problem = make_problem(device, 8, d, F16, F32, extras=False)
    X = torch.from_numpy(np.memmap(tmp_path / "X", np.float16, "w+", shape=(n, d))).to(device)
    y = torch.from_numpy(np.zeros((n, 1), np.float32)).to(device)
    X[-8:] = problem.dataset.in_memory_block.X.values
    y[-8:] = problem.dataset.in_memory_block.y
    problem = replace(problem, dataset=Dataset.from_block(Block(HalfMatrix(X), y)), weight_sum=float(n))
    plan = make_plan(problem, 4, row_indices=np.arange(n - 8, n)[None])
    assert_steps_match_reference(TritonKernels(TileLimits(max_loop_tiles=max_loop_tiles)), problem, plan)
    (tmp_path / "X").unlink()


@pytest.mark.parametrize(
    ("x_dtype", "options"),
    [(F16, {"l1": 0.1}), (BF16, {"method": "minibatch", "lr": 0.05, "epochs": 2}), (BF16, {"degree": 2})],
)
def test_half_precision_features_are_not_copied_unless_expanded(x_dtype, options, device, launches):
    X, y = (torch.tensor(values).to(device, x_dtype) for values in make_regression_data(40))
    theta = torch_gd.fit(X, y, kernel="triton", **options).theta
    assert_close(theta, torch_gd.fit(X.float(), y, kernel="plain", **options).theta, F32)
    is_read_in_place = X.data_ptr() in {launch.data.X.data_ptr() for launch in launches}
    assert is_read_in_place == ("degree" not in options)


@pytest.mark.parametrize("shape", [(1, 2002), (64, 2002), (2001, 2001)])
def test_partial_sums_take_at_most_two_percent_of_data_size(shape, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=132))
    X = torch.empty(2_000_000, 2000, device="meta")
    assert allocate_partial_sums(X, 10**6, 1, shape).nbytes <= 0.02 * X.nbytes


def test_self_test_runs_once_per_kernel(device, launches):
    problem = make_problem(device, 9, 3)
    backend = TritonBackend()
    for expected_launch_count in (2, 3):
        backend.sum_gradient(problem, np.ones((4, 1)))
        assert len(launches) == expected_launch_count


def test_backend_launches_tiles_within_its_limits(device, launches):
    TritonBackend(TileLimits(tile_bytes=2**13)).sum_moments(make_problem(device, 9, 63))
    assert {(launch.tile.n_rows, launch.tile.width) for launch in launches} == {(16, 64)}


@pytest.mark.parametrize(("n_points", "n_targets"), [(1, 2), (3, 1), (2, 3), (40, 1)])
def test_self_test_uses_same_tile_as_real_launch(n_points, n_targets, device, launches):
    TritonBackend().sum_losses(make_problem(device, 9, 31, n_targets=n_targets), np.ones((n_points, 32, n_targets)))
    self_test_launch, real_launch = launches
    assert self_test_launch.tile == real_launch.tile


@pytest.mark.parametrize("method_name", ["run_plan", "sum_losses"])
@pytest.mark.parametrize("factor", [1 + 1e-7, np.nan])
def test_inaccurate_kernel_falls_back(method_name, factor, device, launches, fresh_backend, monkeypatch):
    original = getattr(TritonKernels, method_name)
    monkeypatch.setattr(TritonKernels, method_name, lambda *args: original(*args) * factor)
    assert_fit_falls_back(f"kernel for {method_name} failed: .*the self-test has an error of", device)


def test_out_of_memory_in_self_test_keeps_kernels_enabled(device, launches, fresh_backend):
    X, y = make_regression_data(20)
    with (
        mock.patch.object(TritonKernels, "sum_gradient", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch_gd.RunError, match=r"data\.stream"),
    ):
        torch_gd.fit(X, y, kernel="triton", device=device)
    assert torch_gd.fit(X, y, kernel="triton", device=device).backend.name == "triton"


def test_uncompilable_loss_does_not_disable_other_losses(device, launches, fresh_backend):
    @dataclass(frozen=True)
    class Quartic(Loss):
        @staticmethod
        def value(r):
            return r**4 / 100  # Triton has no power operator

        @staticmethod
        def derivative(r):
            return r**3 / 25

    assert_fit_falls_back("With Quartic on .* failed", device, loss=Quartic())
    assert selection.select_backend(make_problem(device, 5, 2, loss=MSE())).name == "triton"


def test_missing_triton_falls_back(device, fresh_backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_gd.backends.triton.kernels", None)
    assert_fit_falls_back("Triton cannot be imported", device)


def test_cpu_without_interpreter_falls_back_with_reason():
    selected = torch_gd.fit(*make_regression_data(20), kernel="triton", device="cpu").backend
    assert selected.name == "plain"
    assert "device=cpu needs TRITON_INTERPRET=1" in str(selected)


def test_triton_is_imported_on_demand_and_honors_triton_interpret():
    code = """
import sys, torch, torch_gd
X, y = [1.0, 2.0, 4.0], [2.0, 3.0, 4.0]
options = {"loss": "huber", "lr": 0.1, "epochs": 1}
expected = torch_gd.fit(X, y, kernel="scan", **options)
assert "triton" not in sys.modules
actual = torch_gd.fit(X, y, kernel="triton", **options)
assert actual.backend.name == "triton", actual.backend
assert torch.allclose(actual.theta, expected.theta)
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", code]
    subprocess.run(command, check=True, env=os.environ | {"TRITON_INTERPRET": "1"})
