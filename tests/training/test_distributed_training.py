"""Distributed training equals a single-process fit. The ranks use a file rendezvous and the loopback interface."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch.distributed as dist
import torch.multiprocessing
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold

import torch_gd
from torch_gd.cli import main
from torch_gd.system.limits import ResourceLimits, use_limits

pytestmark = pytest.mark.xdist_group("processes")

X, Y = make_regression_data(101, 4)
WEIGHT = 1 + np.arange(101) % 3
SHARDS = [slice(0, 0), slice(0, 30), slice(30, None)]
MINIBATCH = {"method": "minibatch", "batch_size": 8}
RUN_OPTIONS = [
    options | {"engine": engine}
    for engine in ("manual", "autograd")
    for options in (
        {},
        {"degree": 2, "l2": 0.1},
        {"l1": "cv"},
        {"loss": "huber", "l1": 0.05},
        {"is_sparse": True, "l2": 0.1},
        MINIBATCH | {"is_sparse": True, "lr": 0.05, "epochs": 2, "l1": 0.01},
        {"lr": 0.05, "epochs": 20, "momentum": 0.5, "l2": 0.1},
        MINIBATCH | {"tol": 1e-3},
        MINIBATCH | {"lr": 0.005, "epochs": 3, "loss": "half_sse", "l2": 1, "sampling": "replacement"},
        MINIBATCH | {"lr": 0.05, "epochs": 3, "loss": "huber", "steps_per_batch": 2, "validation_fraction": 0.2},
    )
]
ROW_ARGUMENTS = {"groups": np.arange(101) * 7 % 13, "order_by": np.arange(101) * 5 % 37}
RUN_OPTIONS += [{"l2": "cv", "validation_fraction": 0.2, "row_argument": name} for name in ROW_ARGUMENTS]
RUN_OPTIONS += [{"l2": "cv", "folds": GroupKFold(3), "row_argument": "groups"}]
NOISY_RANKS = (Y / Y.std() + np.random.default_rng(0).normal(size=101)).argsort().argsort()
GLM_TARGETS = {
    "logistic": np.where(NOISY_RANKS > 60, "yes", "no"),
    "softmax": np.where(np.arange(101) < 30, NOISY_RANKS // 51, NOISY_RANKS // 34),  # rank 1 has no row of class 2
    "poisson": NOISY_RANKS // 20,
    "gamma": 1.0 + NOISY_RANKS,
}
GLM_RUN_OPTIONS = [
    {"loss": "logistic", "validation_fraction": 0.3},
    {"loss": "logistic", "l2": 0.1, "validation_fraction": 0.3, "row_argument": "groups"},
    {"loss": "softmax", "l2": "cv", "folds": 2},
    {"loss": "softmax", "l1": 0.01, "is_sparse": True},
    {"loss": "poisson", "l2": 0.1, "tol": 1e-2} | MINIBATCH,
    {"loss": "gamma", "engine": "autograd"},
]
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
STREAMED_ARGV = ["demo", "data.stream=true", "train.epochs=3", "train.record=epoch"]
STREAMED_LIMITS = {"io_block_rows": 8, "shuffle_window_blocks": 4}
EXIT_HANDLER_SCRIPT = """
import atexit, sys
atexit.register(lambda: print("last", dist.is_initialized()))
import torch.distributed as dist
import torch_gd
dist.init_process_group("gloo", init_method=sys.argv[1], rank=0, world_size=1)
atexit.register(lambda: print("user", dist.is_initialized()))
torch_gd.fit([1, 2, 3], [2, 4, 7], distributed=True)
"""


def run_fit(features, y, is_sparse=False, row_argument=None, rows=slice(None), **options):
    if row_argument:
        options[row_argument] = ROW_ARGUMENTS[row_argument][rows]
    return torch_gd.fit(scipy.sparse.csr_array(features * (features > 0)) if is_sparse else features, y, **options)


def run_glm_fit(rows=slice(None), **options):
    result = run_fit(X[rows], GLM_TARGETS[options["loss"]][rows], rows=rows, sample_weight=WEIGHT[rows], **options)
    return result.theta.numpy(), result.loss, result.validation_loss, result.converged


def get_error_message(features, y, **options):
    try:
        torch_gd.fit(features, y, distributed=True, **options)
    except torch_gd.TorchGDError as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def run_rank(rank, directory):
    """Run every scenario on one rank. Rank 2 exits before the last one; the others pickle their reports."""
    os.environ.update(LOOPBACK_ENVIRONMENT)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=Path(directory, "rendezvous").as_uri(), rank=rank, world_size=3)
    features, y, weight = (values[SHARDS[rank]] for values in (X, Y, WEIGHT))
    results = [
        run_fit(features, y, rows=SHARDS[rank], sample_weight=weight, distributed=True, **options)
        for options in RUN_OPTIONS
    ]
    report = {
        "results": [(result.theta.numpy(), result.mse, result.converged) for result in results],
        "glm_results": [run_glm_fit(SHARDS[rank], distributed=True, **options) for options in GLM_RUN_OPTIONS],
        "sgd": get_error_message(features, y, method="sgd"),
        "nan_target": get_error_message(features, y * np.nan if rank == 2 else y),
        "row_mismatch": get_error_message(features, y[1:] if rank == 1 else y),
        "column_mismatch": get_error_message(features[:, 1:] if rank == 1 else features, y),
        "divergence": get_error_message(features, y, lr=9),
    }
    with use_limits(ResourceLimits(**STREAMED_LIMITS)):
        report["exit_code"] = main([*STREAMED_ARGV, "--out", f"{directory}/run{rank}"])
    if rank == 2:
        os._exit(0)
    report["terminated_rank"] = get_error_message(features, y)
    Path(directory, f"{rank}.pickle").write_bytes(pickle.dumps(report))
    os._exit(0)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Run three ranks, and return the directory into which they wrote."""
    directory = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (directory,), nprocs=3)
    return directory


@pytest.fixture(scope="module")
def rank_reports(output_directory):
    return [pickle.loads((output_directory / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.mark.parametrize("run_index", range(len(RUN_OPTIONS)))
def test_unequal_shards_match_single_process_fit(run_index, rank_reports):
    expected = run_fit(X, Y, sample_weight=WEIGHT, **RUN_OPTIONS[run_index])
    for report in rank_reports:
        theta, mse, converged = report["results"][run_index]
        assert_allclose(theta, expected.theta, rtol=1e-9)
        assert mse == pytest.approx(expected.mse)
        assert converged == expected.converged


@pytest.mark.parametrize("run_index", range(len(GLM_RUN_OPTIONS)))
def test_distributed_glm_matches_single_process_fit(run_index, rank_reports):
    expected_theta, *expected_losses, _ = run_glm_fit(**GLM_RUN_OPTIONS[run_index])
    for report in rank_reports:
        theta, *losses, converged = report["glm_results"][run_index]
        assert_allclose(theta, expected_theta, atol=1e-8)
        assert losses == pytest.approx(expected_losses)
        assert converged


@pytest.mark.parametrize(
    ("scenario", "expected_message"),
    [
        ("sgd", "method=minibatch"),
        ("nan_target", "On rank 2: y holds NaN"),
        ("row_mismatch", "30 rows and y has 29"),
        ("column_mismatch", "ranks differ"),
        ("divergence", "DivergenceError"),
        ("terminated_rank", "RunError: Another process"),
    ],
)
def test_failure_on_one_rank_raises_on_all_ranks(scenario, expected_message, rank_reports):
    for report in rank_reports:
        assert expected_message in report[scenario]


def test_process_group_is_destroyed_after_user_exit_handlers(tmp_path):
    command = [sys.executable, "-c", EXIT_HANDLER_SCRIPT, (tmp_path / "rendezvous").as_uri()]
    process = subprocess.run(command, env=os.environ | LOOPBACK_ENVIRONMENT, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines() == ["user True", "last False"]


def test_streamed_command_writes_only_on_rank_zero(output_directory, rank_reports, cli, set_limits):
    assert [report["exit_code"] for report in rank_reports] == [0, 0]
    assert [path.name for path in output_directory.glob("run*")] == ["run0"]
    set_limits(**STREAMED_LIMITS)
    expected_thetas = [run["theta"] for run in cli.run(*STREAMED_ARGV)["runs"] if run["method"] != "sgd"]
    distributed_runs = json.loads((output_directory / "run0/result.json").read_text())["runs"]
    assert_allclose([run["theta"] for run in distributed_runs], expected_thetas)
