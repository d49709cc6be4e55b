"""GPU benchmarks against lower bounds and other implementations, with the targets for an H100."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import torch_gd
from benchmarks.gpu_table import (
    DEVICE,
    Measurement,
    generate_data,
    print_gpu_header,
    report_measurements,
    scale_row_count,
)
from benchmarks.timing import format_duration, format_shape, measure_time
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.engines.manual import ManualEngine
from torch_gd.model.losses import MSE
from torch_gd.model.plan import Planner
from torch_gd.model.problem import Problem

SHAPES = {"main": (50_000_000, 100), "tall": (200_000_000, 10), "wide": (2_000_000, 2000)}
TIMING_SECONDS = 0.3  # for the repetitions of one timing
# Sequential loops are timed on this many steps, and compared in rows per second.
LOOP_STEPS = 2_000_000
JAX_STEPS = 50_000
AUTOGRAD_STEPS = 2000
DATA_LOADER_STEPS = 50
AUTOGRAD_BATCH_SIZE = 1024
# One epoch is timed as the difference of two fits. From 8 epochs on, batch descent may use XᵀX instead of X.
SHORT_FIT_EPOCHS = 2
LONG_FIT_EPOCHS = 7
N_LEARNING_RATES = 64
SOFTMAX_SHAPE = (2_000_000, 384)
SOFTMAX_CLASSES = 20
RIDGE_SHAPE = (200_000, 512)
RIDGE_TARGETS = 1000
KERNEL = "auto" if DEVICE == "cpu" else "triton"


def benchmark_gpu() -> None:
    """Benchmark the main shape. scripts/gpu.py also runs the other shapes and the correctness checks."""
    print_gpu_header()
    benchmark_passes(*SHAPES["main"])
    benchmark_steps(*SHAPES["main"])


def benchmark_passes(n_rows: int, n_features: int) -> None:
    """Time batch descent and the default fit."""
    X, y = generate_data(scale_row_count(n_rows), n_features)

    def measure_epoch() -> Measurement:
        short_fit = _measure_seconds(partial(torch_gd.fit, X, y, lr=0.1, epochs=SHORT_FIT_EPOCHS))
        long_fit = _measure_seconds(partial(torch_gd.fit, X, y, lr=0.1, epochs=LONG_FIT_EPOCHS))
        seconds = (long_fit - short_fit) / (LONG_FIT_EPOCHS - SHORT_FIT_EPOCHS)
        return _compare_times(seconds, "reading X once", _measure_seconds(X.sum), "at most 1.4×; aim 1.1×")

    def measure_default_fit() -> Measurement:
        seconds = _measure_seconds(partial(torch_gd.fit, X, y))
        baseline = _measure_seconds(lambda: torch.linalg.solve(X.T @ X, y @ X))
        return _compare_speeds(seconds, "torch's XᵀX and solve", baseline, "1×; aim 2×")

    measurements: dict[str, Callable[[], Measurement]] = {
        "a batch epoch": measure_epoch,
        "default fit": measure_default_fit,
    }
    if X.is_cuda:
        measurements["memory, default fit"] = partial(_measure_memory, X, y)
    report_measurements(format_shape(*X.shape), measurements)


def benchmark_steps(n_rows: int, n_features: int) -> None:
    """Time SGD and mini-batches versus the CPU kernel, the step loop versus the scan, and many rates versus one."""
    X, y = generate_data(scale_row_count(n_rows), n_features)
    n_loop_steps = scale_row_count(LOOP_STEPS)

    def compare_with_cpu(batch_size: int, target: str = "", **options: Any) -> Measurement:
        n_cpu_rows = n_loop_steps * min(batch_size, 4)
        baseline = _measure_throughput(X[:n_cpu_rows].cpu(), y[:n_cpu_rows].cpu(), batch_size, **options)
        return _compare_throughputs(_measure_throughput(X, y, batch_size, **options), "CPU kernel", baseline, target)

    def compare_with_scan(batch_size: int) -> Measurement:
        throughput = _measure_throughput(X, y, batch_size, kernel=KERNEL)
        return _compare_throughputs(throughput, "`kernel=scan`", _measure_throughput(X, y, batch_size, kernel="scan"))

    def compare_with_one_rate() -> Measurement:
        seconds = _measure_lr_sweep(X[:n_loop_steps], y[:n_loop_steps], N_LEARNING_RATES)
        baseline = _measure_lr_sweep(X[:n_loop_steps], y[:n_loop_steps], 1)
        return _compare_times(seconds, "one rate", baseline, "at most 1.5×")

    measurements: dict[str, Callable[[], Measurement]] = {
        "SGD": partial(compare_with_cpu, 1, "3×"),
        "SGD, Huber": partial(compare_with_cpu, 1, loss="huber"),
        **{f"batches of {size:,}": partial(compare_with_cpu, size) for size in (32, 1024, 65_536)},
        f"SGD at {N_LEARNING_RATES} rates": compare_with_one_rate,
        **{f"batches of {size}, `kernel={KERNEL}`": partial(compare_with_scan, size) for size in (1, 32)},
    }
    if X.is_cuda:
        measurements["memory, SGD"] = partial(_measure_memory, X, y, method="sgd", lr=0.01 / n_features, epochs=1)
    report_measurements(format_shape(*X.shape), measurements)


def benchmark_jax(n_rows: int, n_features: int) -> None:
    """Time SGD and mini-batches versus a JAX scan. It always uses the squared loss, which is no slower than Huber."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would reserve most of the GPU's memory
    import jax

    from benchmarks.peers import make_jax_scan

    if DEVICE != "cpu" and jax.default_backend() != "gpu":
        raise RuntimeError('JAX finds no GPU. Install it with: pip install "jax[cuda12]"')
    X, y = generate_data(scale_row_count(n_rows), n_features)

    @cache
    def measure_jax_throughput(batch_size: int) -> float:
        X_head, y_head = (tensor[: JAX_STEPS * batch_size].cpu().numpy() for tensor in (X, y))
        return len(y_head) / _measure_seconds(make_jax_scan(X_head, y_head, batch_size, 0.01 / n_features, 1))

    def compare_with_jax(batch_size: int, target: str, **options: Any) -> Measurement:
        throughput = _measure_throughput(X, y, batch_size, **options)
        return _compare_throughputs(throughput, "a jitted JAX scan", measure_jax_throughput(batch_size), target)

    measurements = {
        "SGD": partial(compare_with_jax, 1, "100×; aim 2,000×"),
        "batches of 32": partial(compare_with_jax, 32, "20×; aim 100×"),
        "SGD, Huber": partial(compare_with_jax, 1, "10×", loss="huber"),
    }
    report_measurements(format_shape(*X.shape), measurements)


def benchmark_autograd(n_rows: int, n_features: int) -> None:
    """Time the autograd engine versus a `DataLoader` loop on the same tensors."""
    X, y = generate_data(scale_row_count(min(n_rows, AUTOGRAD_STEPS * AUTOGRAD_BATCH_SIZE)), n_features)

    def compare_with_data_loader() -> Measurement:
        n_loader_rows = min(len(X), DATA_LOADER_STEPS * AUTOGRAD_BATCH_SIZE)
        loader = DataLoader(TensorDataset(X[:n_loader_rows], y[:n_loader_rows]), AUTOGRAD_BATCH_SIZE, shuffle=True)
        model = torch.nn.Linear(n_features, 1, device=X.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01 / n_features)

        def run_epoch() -> None:
            for X_batch, y_batch in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(X_batch)[:, 0], y_batch).backward()
                optimizer.step()

        throughput = _measure_throughput(X, y, AUTOGRAD_BATCH_SIZE, engine="autograd")
        baseline = n_loader_rows / _measure_seconds(run_epoch)
        return _compare_throughputs(throughput, "a `DataLoader` loop", baseline, "10×; aim 50×")

    workload = f"autograd, batches of {AUTOGRAD_BATCH_SIZE:,}"
    report_measurements(format_shape(*X.shape), {workload: compare_with_data_loader})


def benchmark_softmax(n_rows: int, n_features: int) -> None:
    """Time a softmax fit versus `torch.optim.LBFGS` on the same objective."""
    X, y = generate_data(scale_row_count(n_rows), n_features, target="softmax", classes=SOFTMAX_CLASSES)
    labels, l2 = y.long(), 1e-4

    def compute_objective(theta: Tensor) -> Tensor:
        loss = torch.nn.functional.cross_entropy(torch.addmm(theta[0], X, theta[1:]), labels)
        return loss + l2 / 2 * theta[1:].square().sum()

    def fit_lbfgs() -> Tensor:
        theta = X.new_zeros(1 + n_features, SOFTMAX_CLASSES, requires_grad=True)
        optimizer = torch.optim.LBFGS([theta], max_iter=200, line_search_fn="strong_wolfe")

        def evaluate_objective() -> Tensor:
            optimizer.zero_grad()
            objective = compute_objective(theta)
            objective.backward()
            return objective

        optimizer.step(evaluate_objective)
        return theta.detach()

    def compare_with_lbfgs() -> Measurement:
        seconds, result = measure_time(partial(torch_gd.fit, X, labels, loss="softmax", l2=l2), TIMING_SECONDS)
        baseline, theta = measure_time(fit_lbfgs, TIMING_SECONDS)
        if (difference := float(compute_objective(result.theta.float()) - compute_objective(theta))) > 1e-4:
            raise ArithmeticError(f"the objective exceeds that of L-BFGS by {difference:.0e}")
        return _compare_speeds(seconds, "`torch.optim.LBFGS`", baseline)

    measurements: dict[str, Callable[[], Measurement]] = {f"softmax, {SOFTMAX_CLASSES} classes": compare_with_lbfgs}
    if X.is_cuda:
        measurements["memory, softmax"] = partial(_measure_memory, X, labels, loss="softmax", l2=l2)
    report_measurements(format_shape(*X.shape), measurements)


def benchmark_ridge_cv(n_rows: int, n_features: int) -> None:
    """Time ridge cross-validation with many targets versus the same call on the CPU, and compare their models."""
    X, _ = generate_data(scale_row_count(n_rows), n_features)
    coef = torch.randn(n_features, RIDGE_TARGETS, device=X.device) / n_features**0.5
    y = X @ coef + torch.randn(len(X), RIDGE_TARGETS, device=X.device)

    def compare_with_cpu() -> Measurement:
        seconds, actual = measure_time(partial(torch_gd.fit, X, y, l2="cv"), TIMING_SECONDS)
        baseline, expected = measure_time(partial(torch_gd.fit, X.cpu(), y.cpu(), l2="cv"), TIMING_SECONDS)
        # Rounding may select an adjacent strength for a few targets, so the mean difference is compared.
        error = float((actual.theta.cpu() - expected.theta).abs().mean() / expected.theta.abs().mean())
        if not error <= 1e-3:
            raise ArithmeticError(f"θ differs from the CPU's by {error:.0e}")
        return _compare_speeds(seconds, "the CPU", baseline)

    report_measurements(format_shape(*X.shape), {f"`l2=cv`, {RIDGE_TARGETS:,} targets": compare_with_cpu})


def _measure_seconds(function: Callable[[], Any]) -> float:
    return measure_time(function, TIMING_SECONDS)[0]


def _measure_throughput(X: Tensor, y: Tensor, batch_size: int, **options: Any) -> float:
    """Return the rows per second of a complete fit with one shuffled epoch."""
    if options.get("loss") == "huber" or options.get("kernel") == "triton":
        X = X[: LOOP_STEPS * batch_size]
        y = y[: LOOP_STEPS * batch_size]
    options |= {"method": "minibatch", "batch_size": batch_size, "lr": 0.01 / X.shape[1], "epochs": 1}
    return len(y) / _measure_seconds(partial(torch_gd.fit, X, y, **options))


def _measure_lr_sweep(X: Tensor, y: Tensor, k: int) -> float:
    """Return the seconds of one SGD epoch for k columns of θ with different learning rates."""
    dataset = Dataset.from_block(Block(DenseMatrix(X), y[:, None]))
    options = Options(method="sgd", lr=1.0)
    problem = Problem(dataset, MSE(), True, X.dtype, len(X), KERNEL)
    plan = next(Planner(dataset, options, len(X)).iterate_plans(range(1), 0, 0.01 / problem.n_params))
    plan = replace(plan, lr_multipliers=torch.linspace(1, 0.1, k, dtype=torch.float64, device=X.device))

    def run_epoch() -> None:
        ManualEngine(problem, X.new_zeros(problem.n_params, k), options).run_plan(plan, np.array([plan.n_steps]))

    return _measure_seconds(run_epoch)


def _measure_memory(X: Tensor, y: Tensor, **options: Any) -> Measurement:
    torch.cuda.reset_peak_memory_stats(X.device)
    initial_bytes = torch.cuda.memory_allocated(X.device)
    torch_gd.fit(X, y, **options)
    fit_bytes = torch.cuda.max_memory_allocated(X.device) - initial_bytes
    ratio = f"{fit_bytes / X.nbytes:.1%}"
    return Measurement(f"{fit_bytes / 1e9:.3g} GB", f"X: {X.nbytes / 1e9:.3g} GB", ratio, "under 10%")


def _compare_times(seconds: float, baseline_name: str, baseline: float, target: str) -> Measurement:
    ratio = f"{seconds / baseline:.2f}× as long"
    return Measurement(format_duration(seconds), f"{baseline_name}: {format_duration(baseline)}", ratio, target)


def _compare_speeds(seconds: float, baseline_name: str, baseline: float, target: str = "") -> Measurement:
    ratio = f"{baseline / seconds:.2f}× as fast"
    return Measurement(format_duration(seconds), f"{baseline_name}: {format_duration(baseline)}", ratio, target)


def _compare_throughputs(throughput: float, baseline_name: str, baseline: float, target: str = "") -> Measurement:
    ratio = f"{throughput / baseline:.3g}× as fast"
    return Measurement(f"{throughput / 1e6:.3g}M rows/s", f"{baseline_name}: {baseline / 1e6:.3g}M", ratio, target)
