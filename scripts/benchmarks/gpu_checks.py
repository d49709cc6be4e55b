"""Correctness checks on a GPU: agreement with the CPU, the large configs, and the CUDA tests."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_gd
from benchmarks.gpu_table import DEVICE, Measurement, generate_data, report_measurements, scale_row_count
from benchmarks.timing import format_duration, format_shape
from torch_gd.model import counter_random, orders

ROOT = Path(__file__).resolve().parents[2]
N_FEATURES = 100
AGREEMENT_ROWS = 22_000_000  # the last half million rows have offsets above 2³¹
TOLERANCE = 1e-4  # relative to the largest coefficient; one step on a wrong row changes θ by more
MAX_RECOVERY_FACTOR = 20  # times 1 / √n, which is about the error of the least-squares θ

SEQUENTIAL_EPOCH = {"epochs": 1, "sampling": "sequential"}  # a shuffled order depends on the device
FIT_OPTIONS: dict[str, dict[str, Any]] = {
    "default fit": {},
    "batch descent": {"lr": 0.2, "epochs": 3},
    "SGD": SEQUENTIAL_EPOCH | {"method": "sgd", "lr": 1e-3},
    "SGD, Huber": SEQUENTIAL_EPOCH | {"method": "sgd", "lr": 1e-3, "loss": "huber"},
    "batches of 32, momentum, l1": SEQUENTIAL_EPOCH | {"method": "minibatch", "lr": 0.01, "momentum": 0.5, "l1": 0.01},
    "batches of 65,536": SEQUENTIAL_EPOCH | {"method": "minibatch", "batch_size": 65_536, "lr": 0.1},
}
GLM_ROWS = 2_000_000
GLM_OPTIONS: dict[str, dict[str, Any]] = {
    "default fit": {"l2": 1e-3, "tol": 1e-10},
    "batches of 1,024": SEQUENTIAL_EPOCH | {"method": "minibatch", "batch_size": 1024, "lr": 0.01},
}
RANDOM_VALUES = 10_000_000


def check_agreement() -> None:
    """Compare each GPU kernel with the CPU kernel, at a size where 32-bit offsets would overflow."""
    X, y = generate_data(scale_row_count(AGREEMENT_ROWS), N_FEATURES)
    cpu_data = (X.cpu(), y.cpu())
    measurements = {name: partial(_compare_fits, (X, y), cpu_data, options) for name, options in FIT_OPTIONS.items()}
    report_measurements(format_shape(*X.shape), measurements)


def check_glm_agreement() -> None:
    """Compare each generalized linear model with its fit on the CPU."""
    n_rows = scale_row_count(GLM_ROWS)

    def compare_loss(loss: str, options: dict[str, Any]) -> Measurement:
        X, y = generate_data(n_rows, N_FEATURES, target=loss)
        return _compare_fits((X, y), (X.cpu(), y.cpu()), options | {"loss": loss})

    measurements = {
        f"{loss}, {name}": partial(compare_loss, loss, options)
        for loss in ("logistic", "softmax", "poisson", "gamma")
        for name, options in GLM_OPTIONS.items()
    }
    report_measurements(format_shape(n_rows, N_FEATURES), measurements)


def check_random_numbers() -> None:
    """Compare the GPU's row orders and normal values with the same torch operations on the CPU."""
    count = scale_row_count(RANDOM_VALUES)

    def compare_draws(draw: Callable[[torch.device], Tensor]) -> Measurement:
        torch.testing.assert_close(draw(torch.device(DEVICE)).cpu(), draw(torch.device("cpu")))
        return Measurement("equal", "the CPU")

    draws = {
        "shuffled order": partial(orders.draw_order_slice, "shuffle", count, 0, 0, range(count)),
        "order with replacement": partial(orders.draw_order_slice, "replacement", count, 0, 0, range(count)),
        "normal values": partial(counter_random.draw_normal, 0, (count,), torch.float32),
    }
    report_measurements(f"{count:,}", {name: partial(compare_draws, draw) for name, draw in draws.items()})


def check_configs() -> None:
    """Run the three `large_*` configs from the command line, with TensorBoard."""
    n_rows = scale_row_count(50_000_000)

    def run_config(name: str) -> Measurement:
        with tempfile.TemporaryDirectory() as run_directory:
            command = [sys.executable, "-m", "torch_gd", "train", str(ROOT / "configs" / name), "--out", run_directory]
            overrides = [f"data.synthetic.rows={n_rows}", f"train.device={DEVICE}", "output.tensorboard=true"]
            subprocess.run([*command, *overrides], check=True, stdout=sys.stderr)
            result = json.loads(Path(run_directory, "result.json").read_text(encoding="utf-8"))
            if not any(Path(run_directory).rglob("events.out.tfevents.*")):
                raise FileNotFoundError(f"{name} wrote no TensorBoard events")
        error = result["recovery_error"]
        if not error <= MAX_RECOVERY_FACTOR / n_rows**0.5:
            raise ArithmeticError(f"θ differs from the true θ by {error:.0e}")
        return Measurement(f"{format_duration(result['seconds'])}; θ differs by {error:.0e}", "the true θ")

    names = [f"large_{method}.yaml" for method in ("batch", "sgd", "minibatch")]
    report_measurements(format_shape(n_rows, N_FEATURES), {f"`{name}`": partial(run_config, name) for name in names})


def run_cuda_tests() -> None:
    """Run the project's tests that use a GPU."""

    def run_pytest() -> Measurement:
        command = [sys.executable, "-m", "pytest", "-k", "cuda", "-n", "4"]
        subprocess.run(command, check=True, stdout=sys.stderr, cwd=ROOT)
        return Measurement("passed")

    report_measurements("", {"the CUDA tests": run_pytest})


def _compare_fits(data: tuple[Tensor, Tensor], cpu_data: tuple[Tensor, Tensor], options: dict[str, Any]) -> Measurement:
    actual = torch_gd.fit(*data, **options).theta.cpu()
    expected = torch_gd.fit(*cpu_data, **options).theta
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error <= TOLERANCE:
        raise ArithmeticError(f"θ differs from the CPU kernel's by {error:.0e}")
    return Measurement(f"θ differs by {error:.0e}", "the CPU kernel", target=f"at most {TOLERANCE:.0e}")
