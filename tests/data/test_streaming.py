"""Synthetic data, streamed (out-of-core) datasets, and their sufficient statistics."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.oracle import compute_exact_suboptimality, make_regression_data, to_float64_array
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.config.data import Synthetic
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.inputs.conversion import Inputs
from torch_gd.inputs.synthetic import generate_dataset
from torch_gd.model.plan import Planner
from torch_gd.preconditioning.moments import compress_to_moments
from torch_gd.report import gallery
from torch_gd.training.fitting import fit_model
from torch_gd.training.preparation import RunSpec


def make_streamed_dataset(X, y, weight=None, read_lengths=None):
    """Return a streamed dataset that appends the length of each read to `read_lengths`."""
    block = Block(
        DenseMatrix(torch.as_tensor(X)), torch.as_tensor(y), None if weight is None else torch.as_tensor(weight)
    )

    def read_rows(start, stop):
        if read_lengths is not None:
            read_lengths.append(stop - start)
        return block.slice_rows(start, stop)

    return replace(Dataset.from_block(block), read_rows=read_rows, in_memory_block=None)


@pytest.mark.parametrize("value_range", [None, [2, 5]])
def test_synthetic_data_has_requested_distribution(value_range, device):
    settings = Synthetic(rows=300_000, features=2, theta=[1, 2, 3], noise=0.5, correlation=0.6, range=value_range)
    dataset = generate_dataset(settings, torch.float64, torch.device(device))
    block = dataset.load_into_memory().in_memory_block
    X, y = to_float64_array(block.X.to_dense()), to_float64_array(block.y[:, 0])
    assert np.corrcoef(X.T)[0, 1] == pytest.approx(0.6, abs=0.005)
    assert [X.mean(), X.var()] == pytest.approx([3.5, 0.75] if value_range else [0, 1], abs=0.01)
    assert np.std(y - 1 - X @ [2, 3]) == pytest.approx(0.5, abs=0.005)
    assert np.array_equal(to_float64_array(dataset.read_rows(262_000, 263_000).X.to_dense()), X[262_000:263_000])


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_streamed_epoch_visits_each_row_once_in_full_batches(batch_size, small_io_blocks):
    index = torch.arange(250.0)
    dataset = make_streamed_dataset(index[:, None], index[:, None])
    plans = list(
        Planner(dataset, Options(method="minibatch", batch_size=batch_size), 1000).iterate_plans(range(2), 0, 0.1)
    )
    batches = [plan.block.y[batch, 0].tolist() for plan in plans for batch, _ in plan.iterate_batches()]
    first, second = np.concatenate(batches).reshape(2, 250).tolist()
    assert sorted(first) == sorted(second) == index.tolist()
    assert first != second
    assert len(batches) == 2 * -(-250 // batch_size)
    assert max(len(plan.block.y) for plan in plans) <= max(64, batch_size)


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_streamed_file_matches_in_memory_result(kind, method, engine, cli, small_io_blocks, device):
    X, y = make_regression_data(250)
    table = np.c_[X[:, 0], y, X[:, 1:]][np.argsort(y)]
    np.save("t.npy", table)
    pd.DataFrame(table, columns=list("aybc")).to_parquet("t.parquet")
    argv = ("fit", f"t.{kind}", "--target", 2, "output.plots=false")
    argv += (f"train={{method: {method}, engine: {engine}, device: {device}}}",)
    assert compute_exact_suboptimality(cli.run(*argv, "data.stream=true", out="auto")["theta"], X, y) < 1e-4
    argv += ("train.lr=0.001", "train.epochs=2", "train.sampling=sequential", "model.degree=2")
    assert_allclose(cli.run(*argv, "data.stream=true")["theta"], cli.run(*argv, out="loaded")["theta"], rtol=1e-10)


def test_streamed_file_with_infinite_value_is_rejected(cli, tmp_path):
    np.save("t.npy", np.array([[1.0, 2], [np.inf, 3], [2, 5]]))
    assert "row 2: 'inf'" in cli.run_and_get_error("fit", "t.npy", "--target", 2, "data.stream=true", "--out", "run")
    assert not (tmp_path / "run").exists()


def test_data_exceeding_memory_is_streamed(method, set_limits, small_io_blocks, device):
    X, y = make_regression_data(250)
    expected = torch_gd.fit(X, y, degree=3).mse
    set_limits(memory_bytes=1000)
    result = torch_gd.fit(np.asfortranarray(X), y, degree=3, method=method, device=device)
    assert result.diagnostics.evaluator.dataset.in_memory_block is None
    assert result.mse == pytest.approx(expected, rel=1e-4)


def test_in_memory_request_exceeding_memory_reports_its_size(cli):
    assert "16,000.0 GB" in cli.run_and_get_error("demo", "data.synthetic.rows=1e12", "data.stream=false")


def test_io_blocks_are_reshuffled_each_epoch(small_io_blocks):
    index = torch.arange(1024.0)
    dataset = make_streamed_dataset(index[:, None], index[:, None])
    plans = list(Planner(dataset, Options(method="sgd"), 1000).iterate_plans(range(2), 0, 0.1))
    first, second = (sorted(plan.block.y[:, 0].tolist()) for plan in plans[:: len(plans) // 2])
    assert first != second
    assert np.ptp(first) > 2 * len(first)


def test_map_blocks_reads_streamed_source_in_bounded_chunks():
    X = torch.randn(60_000, 200)
    read_lengths = []
    dataset = make_streamed_dataset(X, X[:, :1], read_lengths=read_lengths)
    narrow = dataset.map_blocks(lambda block: block._replace(X=DenseMatrix(block.y)))
    assert torch.equal(narrow.read_rows(5, len(X)).X.to_dense(), X[5:, :1])
    assert max(read_lengths) < len(X) / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("extra_options", [{}, {"l2": 0.1, "intercept": False}, {"l1": 0.05}, {"tol": 1e-3}], ids=str)
@pytest.mark.parametrize(("method", "engine"), [("batch", "manual"), ("sgd", "manual"), ("minibatch", "autograd")])
def test_summary_and_plots_of_streamed_data_take_one_pass(method, engine, extra_options, dtype):
    X, y = (values.astype(dtype) for values in make_regression_data(40_000))
    Y = np.c_[y, 3 - y * X[:, 0]]
    read_lengths = []
    options = {
        "method": method,
        "engine": engine,
        "lr": 0.01,
        "epochs": 1,
        "sampling": "sequential",
        "batch_size": 4000,
    }
    options |= extra_options
    with warnings.catch_warnings(action="ignore"):
        result = fit_model(Inputs(make_streamed_dataset(X, Y, None, read_lengths)), RunSpec(Options(**options)))
        loaded = torch_gd.fit(X, Y, **options)
    read_lengths.clear()
    result.summary()
    result.diagnostics.compute_all()
    gallery.render_default_plots(result)
    assert sum(read_lengths) < 1.2 * len(X)
    assert result.excess == pytest.approx(loaded.excess, rel=1e-6, abs=1e-12)
    assert_allclose(result.diagnostics.training_scores["r2"], loaded.diagnostics.training_scores["r2"], rtol=1e-5)
    if loaded.std_errors is not None:
        assert_allclose(result.std_errors, loaded.std_errors, rtol=1e-6 if dtype == np.float32 else 1e-10)


@pytest.mark.parametrize("kind", ["unweighted", "constant", "weighted", "duplicate", "exact", "large_mean"])
def test_compress_to_moments_preserves_loss_or_returns_source(kind):
    X, y = make_regression_data(3000, noise=0 if kind == "exact" else 0.5)
    X = np.c_[
        X, {"constant": 0 * y + 7, "duplicate": X[:, 0], "large_mean": X[:, 0] ** 2 + 1e9}.get(kind, X[:, 0] ** 2)
    ]
    weight = np.arange(3000.0) % 3 if kind == "weighted" else None
    dataset = make_streamed_dataset(X, y[:, None], weight)
    theta = np.arange(5.0)
    compressed = compress_to_moments(dataset, 3000.0)
    assert (compressed is dataset) == (kind in ("duplicate", "exact", "large_mean"))
    assert compressed.n_samples == 3000
    Z, target, weights = compressed.read_rows(0, compressed.n_local_samples)
    loss = np.average(
        (to_float64_array(Z.to_dense()) @ theta[1:] - to_float64_array(target)[:, 0]) ** 2, weights=weights
    )
    assert loss == pytest.approx(np.average((X @ theta[1:] - y) ** 2, weights=weight), rel=1e-12)


def test_moment_dataset_samples_its_source_after_map_targets():
    X, y = make_regression_data(100)
    compressed = compress_to_moments(make_streamed_dataset(X, y[:, None]), 100.0).map_targets(lambda y: 2 * y)
    assert compressed.n_local_samples < compressed.n_samples == 100
    assert np.array_equal(to_float64_array(compressed.sample.y)[:, 0], 2 * y)
