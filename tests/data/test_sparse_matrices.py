"""Sparse input and high-cardinality columns give the dense results, at a cost proportional to the stored entries."""

import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.oracle import to_float64_array
from numpy.testing import assert_allclose
from scipy import sparse

import torch_gd
from torch_gd.backends.numba import sparse_loops
from torch_gd.inputs.arrays import as_matrix

RNG = np.random.default_rng(0)
X = RNG.normal(2, 1, (120, 25)) * (RNG.random((120, 25)) < 0.15)
X[7] = 0
X[:, 5] = 0
X[:, [0, 9]] = RNG.normal(size=(120, 2))
Y = 5 + X @ RNG.normal(size=25) + RNG.normal(size=120)
WEIGHT = RNG.uniform(0, 2, 120)
SCHEDULE = {"schedule": "inverse_time", "t0": 2, "t1": 400}


def to_table_storage(values, dense_columns):
    """Return the storage of an encoded table: `dense_columns` stored densely, and the others in CSR format."""
    sparse_part = sparse.csr_array(np.where(np.isin(np.arange(values.shape[1]), dense_columns), 0, values))
    return replace(
        as_matrix(sparse_part),
        dense_values=torch.from_numpy(values[:, dense_columns].copy()),
        dense_columns=torch.tensor(dense_columns),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"record": "step"},
        {"l2": 0.5, "sample_weight": WEIGHT, "lr": SCHEDULE, "average": 1},
        {"l1": 0.3, "l2": 0.2, "lr": SCHEDULE, "loss": "half_sse", "intercept": False},
        {"l1": 0.1, "average": True, "loss": "quantile"},
        {"l2": 60.0, "average": True, "steps_per_batch": 2},
        {"l2": 150.0},
        {"l1": 0.05, "l2": 0.05, "standardize_penalty": True},
        {"momentum": 0.5, "nesterov": True, "loss": "huber", "l2": 0.1},
        {"precondition": "standardize", "l1": 0.02, "lr": 0.001},
        {"precondition": "whiten", "lr": 0.001},
        {"degree": 2, "lr": 1e-4},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("implementation", [{}, {"kernel": "plain"}, {"engine": "autograd"}], ids=str)
@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_sparse_iterates_match_dense_iterates(implementation, options, method, device):
    options = {"method": method, "lr": 0.005, "epochs": 2, "batch_size": 7, "device": device} | options
    targets = np.c_[Y, -2 * Y]
    expected = torch_gd.fit(X, targets, **options).history
    for matrix in (sparse.csr_array(X), to_table_storage(X, [0, 9])):
        actual = torch_gd.fit(matrix, targets, **options, **implementation).history
        assert_allclose(to_float64_array(actual.theta), to_float64_array(expected.theta), atol=1e-10)
        assert_allclose(to_float64_array(actual.loss), to_float64_array(expected.loss), rtol=1e-10)


@pytest.mark.parametrize("options", [{}, {"l2": 0.1, "average": True}, {"l1": 0.1, "l2": 0.1}], ids=str)
def test_sparse_sgd_step_updates_only_stored_columns(options, monkeypatch):
    monkeypatch.setattr(sparse_loops, "run_eager_steps", None)
    result = torch_gd.fit(
        sparse.csr_array(X.astype("f4")), Y.astype("f4"), method="sgd", lr=SCHEDULE, epochs=3, **options
    )
    assert result.theta.dtype == torch.float32
    assert_allclose(result.theta, torch_gd.fit(X, Y, method="sgd", lr=SCHEDULE, epochs=3, **options).theta, atol=2e-5)


def to_coo_with_duplicates(values):
    entries = sparse.coo_array(values)
    order = RNG.permutation(2 * entries.nnz) % entries.nnz
    return sparse.coo_array((entries.data[order] / 2, (entries.row[order], entries.col[order])), values.shape)


def to_torch_coo(values):
    entries = to_coo_with_duplicates(values)
    return torch.sparse_coo_tensor(np.array(entries.coords), entries.data, values.shape, check_invariants=False)


CONVERTERS = [
    sparse.csr_matrix,
    sparse.csc_array,
    sparse.lil_array,
    sparse.dok_array,
    to_coo_with_duplicates,
    to_torch_coo,
]
CONVERTERS += [lambda values: torch.tensor(values).to_sparse_csr(), lambda values: torch.tensor(values).to_sparse_csc()]


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_formats_fit_and_predict_without_modifying_input(convert):
    matrix = convert(X)
    expected = torch_gd.fit(X, Y, l2=0.1).predict(X)
    before = repr(matrix)
    assert_allclose(torch_gd.fit(matrix, Y, l2=0.1).predict(matrix), expected)
    assert_allclose(torch_gd.GDRegressor(l2=0.1).fit(matrix, Y).predict(matrix), expected)
    assert repr(matrix) == before


@pytest.mark.filterwarnings("ignore:Sparse")
def test_invalid_sparse_entries_raise_data_error():
    corrupted = sparse.csr_array(X)
    corrupted.indices[5] = 10**6
    missing = sparse.csr_array(X)
    missing.data[missing.indptr[4]] = np.nan
    corrupted_tensor = torch.sparse_csr_tensor(
        corrupted.indptr, corrupted.indices, corrupted.data, X.shape, check_invariants=False
    )
    for fit in (torch_gd.fit, torch_gd.GDRegressor().fit):
        for matrix, expected_message in (
            (corrupted, "out of range"),
            (corrupted_tensor, "out of range"),
            (missing, "NaN in row 4"),
        ):
            with pytest.raises(torch_gd.DataError, match=expected_message):
                fit(matrix, Y)


@pytest.fixture
def disable_whitening(monkeypatch, set_limits):
    set_limits(max_densified_values=0, max_working_set=4)
    monkeypatch.setattr("torch_gd.preconditioning.selection.estimate_whitening_cost", lambda *_: np.inf)


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.01, "sample_weight": WEIGHT}, {"loss": "huber", "l2": 0.01}, {"l1": 0.02}],
    ids=" ".join,
)
def test_auto_lr_converges_with_ill_conditioned_dense_columns(options, method, engine, request):
    matrix = X.copy()
    if "l1" not in options:  # l1 excludes whitening
        matrix[:, 0] = 1e6 + 1e3 * X[:, 0]
        matrix[:, 9] = 1e-3 * (X[:, 0] + 1e-3 * X[:, 9])
    if engine == "autograd" and method != "batch":
        options = options | {"tol": 0.02}
    optimal_loss = torch_gd.fit(matrix, Y, **options | {"tol": None}).loss
    request.getfixturevalue("disable_whitening")
    result = torch_gd.fit(sparse.csr_array(matrix), Y, method=method, engine=engine, **options)
    assert result.converged
    assert not result.diagnostics.evaluator.parameterization.is_whitened
    assert result.loss == pytest.approx(optimal_loss, rel=options.get("tol", 1e-9 if method == "batch" else 1e-4))
    assert result.mse == pytest.approx(
        np.average((to_float64_array(result.predict(matrix)) - Y) ** 2, weights=options.get("sample_weight"))
    )


def make_shop_table(row_count, level_count):
    rng = np.random.default_rng(0)
    shop = rng.integers(0, level_count, row_count)
    size = rng.normal(size=row_count)
    frame = pd.DataFrame({"shop": pd.Categorical(shop), "size": size, "zone": rng.choice(["n", "s"], row_count)})
    return frame, 3 * size + rng.normal(size=level_count)[shop] + rng.normal(size=row_count)


def test_high_cardinality_column_needs_no_dense_one_hot_matrix():
    frame, y = make_shop_table(100_000, 8000)
    frame = frame.drop(columns="zone")
    torch_gd.fit(frame[:20_000], y[:20_000])  # compile first
    tracemalloc.start()
    result = torch_gd.fit(frame, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    x_within, y_within = (
        values - values.groupby(frame["shop"], observed=True).transform("mean")
        for values in (frame["size"], pd.Series(y))
    )
    residuals = y_within - x_within * (x_within @ y_within) / (x_within @ x_within)
    assert result.converged
    assert result.mse == pytest.approx(np.mean(residuals**2), rel=1e-9)
    assert peak < 30e6


def test_summary_lists_numeric_columns_then_one_line_per_categorical_column():
    frame, y = make_shop_table(2000, 100)
    lines = torch_gd.fit(frame, y).summary().splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["intercept", "size"]
    assert len(lines) < 15
    assert lines[5].startswith("shop: 100 levels; largest effects: ")
    assert lines[6].startswith("zone: 2 levels")


@pytest.mark.parametrize("file_type", ["npz", "libsvm", "levels"])
def test_sparse_file_run_resumes_and_predicts(file_type, cli, engine):
    argv = ("train={method: minibatch, lr: 0.01, l2: 0.1, average: 1}", f"train.engine={engine}", "output.plots=false")
    if file_type == "npz":
        sparse.save_npz("t.npz", sparse.csr_array(np.c_[Y, X]))
        argv = ("fit", "t.npz", "--target", 1, *argv)
    elif file_type == "libsvm":
        lines = (
            " ".join([repr(y), *(f"{j + 1}:{x!r}" for j, x in enumerate(row) if x)])
            for y, row in zip(Y.tolist(), X.tolist(), strict=True)
        )
        Path("t.txt").write_text("\n".join(lines))
        argv = ("fit", "t.txt", "--target", 1, *argv)
    else:
        frame, y = make_shop_table(9000, 600)
        frame.assign(y=y).to_parquet("t.parquet")
        argv = ("fit", "t.parquet", "--target", "y", *argv)
    cli.run(*argv, "train.epochs=2")
    resumed = cli.run(*argv, "train.epochs=3", "--resume")
    assert resumed["theta"] == cli.run(*argv, "train.epochs=3", out="uninterrupted")["theta"]
    assert resumed["backend"] == ("numba-sparse" if engine == "manual" else None)
    with warnings.catch_warnings(action="ignore"):
        assert f"{resumed['mse'] ** 0.5:.6g}"[:-1] in cli("evaluate", "run", argv[1]).out
    assert len(cli("predict", "run", argv[1]).out.splitlines()) == 1 + resumed["rows"]
