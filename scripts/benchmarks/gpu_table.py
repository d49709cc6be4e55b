"""The synthetic data and the Markdown table that the GPU checks and benchmarks share."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import print_header, print_row
from torch_gd.config.data import Synthetic
from torch_gd.inputs.synthetic import generate_dataset

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cuda")
ROW_SCALE = float(os.environ.get("BENCHMARK_ROWS", "5e7")) / 5e7


class Measurement(NamedTuple):
    """The last four cells of a table row."""

    measured: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""


def print_gpu_header() -> None:
    """Print the device, the library versions and the table header."""
    try:
        triton_version = f"Triton {version('triton')}"
    except PackageNotFoundError:
        triton_version = "no Triton"
    device_name = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name(DEVICE)
    print(f"{device_name}, torch {torch.__version__}, {triton_version}, float32 data")
    print_header("workload", "shape", "measured", "baseline", "ratio", "target on an H100")
    sys.stdout.flush()


def print_failure(workload: str, reason: str) -> None:
    """Print the table row of a workload that has no measurement."""
    print_row(workload, "", *Measurement(f"**{reason}**"))


def report_measurements(data_shape: str, measurements: Mapping[str, Callable[[], Measurement]]) -> None:
    """Run each measurement and print its table row. If any of them fails, exit with an error after the last."""
    failed_workloads = []
    for workload, measure in measurements.items():
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*in place of the GPU kernels")  # never time the fallback
                print_row(workload, data_shape, *measure())
        except Exception as error:
            traceback.print_exc()
            reason = " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())
            print_failure(workload, reason[:200])
            failed_workloads.append(workload)
    if failed_workloads:
        sys.exit(f"Failed: {', '.join(failed_workloads)}")


def scale_row_count(n_rows: int) -> int:
    """Scale `n_rows` in proportion to BENCHMARK_ROWS."""
    return round(n_rows * ROW_SCALE)


def generate_data(n_rows: int, n_features: int, **settings: Any) -> tuple[Tensor, Tensor]:
    """Generate X of shape (n_rows, n_features) and y of shape (n_rows,) on the device, with `Synthetic` settings."""
    synthetic = Synthetic(rows=n_rows, features=n_features, **settings)
    block = generate_dataset(synthetic, torch.float32, torch.device(DEVICE)).load_into_memory().read_rows(0, n_rows)
    return block.X.to_dense(), block.y[:, 0]
