"""`evaluate` and `predict` on arrays, frames, datasets and files."""

import csv
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.sample_data import FRAME, WEIGHT, X, Y, make_arrays
from numpy.testing import assert_allclose
from sklearn.metrics import mean_pinball_loss
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import torch_gd
from torch_gd.model.losses import Huber

BCE = torch.nn.functional.binary_cross_entropy_with_logits
CUSTOM_OPTIONS = {"engine": "autograd", "lr": 0.1, "epochs": 5}


def test_evaluate_accepts_arrays_frames_and_files(cli):
    result = torch_gd.fit(FRAME[:30], "price")
    new_rows = FRAME[30:]
    residuals = new_rows.price - result.predict(new_rows)
    assert isinstance(residuals, pd.Series)
    assert (residuals.index == new_rows.index).all()
    assert (result.predict(new_rows) - new_rows.price == -residuals).all()
    expected = {
        "rows": 10,
        "rmse": np.sqrt((residuals**2).mean()),
        "mae": residuals.abs().mean(),
        "r2": 1 - (residuals**2).mean() / new_rows.price.var(ddof=0),
        "loss": (residuals**2).mean(),
    }
    for arguments in ((new_rows,), (new_rows, "price"), (new_rows.drop(columns="price"), new_rows.price)):
        assert result.evaluate(*arguments) == pytest.approx(expected)
    assert torch_gd.fit(X, Y, sample_weight=WEIGHT).evaluate(X, Y, WEIGHT)["r2"] == pytest.approx(
        torch_gd.fit(X, Y, sample_weight=WEIGHT).r2
    )

    result.save("model")
    new_rows.to_csv("new.csv", index=False)
    assert json.loads(cli("evaluate", "model", "new.csv", "--json").out) == pytest.approx(expected)
    assert f"{expected['mae']:.8g}" in cli("evaluate", "model", "new.csv").out
    first_row = next(csv.DictReader(io.StringIO(cli("predict", "model", "new.csv", "--interval", 0.5).out)))
    assert [float(first_row["lower"]), float(first_row["upper"])] == pytest.approx(
        [bound[0].item() for bound in result.predict_interval(new_rows, 0.5)]
    )
    with pytest.raises(torch_gd.RunError, match="not empty"):
        result.save("model")


def test_frame_accepts_column_options_and_predict_accepts_dict():
    result = torch_gd.fit(FRAME.assign(w=WEIGHT), "price", sample_weight="w", exclude="age")
    assert result.names == ["intercept", "size", "zone=s", "zone=w"]
    assert result.predict({"size": 2, "zone": "s"}).tolist() == pytest.approx([result.theta.numpy() @ [1, 2, 1, 0]])
    with pytest.raises(torch_gd.ConfigError, match="no names"):
        torch_gd.fit(X, Y, exclude=1)


def test_imputation_uses_only_training_rows():
    frame = FRAME.assign(age=FRAME.age.where(FRAME.index % 5 > 0))

    def fit_with_modified_row(row):
        changed = frame.assign(age=frame.age * np.where(frame.index == row, 3, 1))
        with pytest.warns(torch_gd.Notice):
            return tuple(torch_gd.fit(changed, "price", l2=1, validation_fraction=0.25).theta.numpy().round(9))

    unchanged = fit_with_modified_row(None)
    assert 4 <= sum(fit_with_modified_row(row) == unchanged for row in range(40) if row % 5) <= 10


class PairDataset(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize("is_spooled", [False, True])
def test_fit_and_evaluate_accept_datasets_and_loaders(is_spooled, set_limits):
    set_limits(max_loader_bytes=100 if is_spooled else 10**6)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y))
    expected = torch_gd.fit(X, Y)
    for source in (dataset, Subset(dataset, range(40)), DataLoader(dataset, 7, shuffle=True), PairDataset()):
        result = torch_gd.fit(source)
        assert_allclose(result.theta, expected.theta)
        assert result.evaluate(source) == pytest.approx(expected.evaluate(X, Y))
    assert (result.diagnostics.evaluator.dataset.in_memory_block is None) == is_spooled
    for source, expected_message in (
        (DataLoader(dataset, 7, drop_last=True), "lose rows"),
        (TensorDataset(torch.tensor(X)), r"\(X, y\)"),
    ):
        with pytest.raises(torch_gd.DataError, match=expected_message):
            torch_gd.fit(source)


@pytest.mark.parametrize(
    ("options", "compute_loss"),
    [
        ({"loss": "quantile", "quantile": 0.95}, lambda r: np.maximum(-0.95 * r, 0.05 * r)),
        ({"loss": "huber", "huber_delta": 0.5}, lambda r: np.where(abs(r) < 0.5, r**2 / 2, abs(r) / 2 - 0.125)),
        ({"loss": Huber(100)}, lambda r: r**2 / 2),
        ({"loss": "mse", "l2": 1}, np.square),
        ({"loss": "half_sse"}, lambda r: r**2 / 2),
    ],
    ids=["quantile", "huber", "loss_object", "ridge", "half_sse"],
)
def test_evaluate_returns_mean_loss_without_penalty(options, compute_loss, tmp_path):
    X, y = make_arrays()
    Y, weight = np.c_[y, 3 * y], 1 + np.arange(100) % 3
    result = torch_gd.fit(X[:100], Y[:100], **options)
    result.save(tmp_path / "model")
    expected = np.average(compute_loss(result.predict(X[100:]).numpy() - Y[100:]), axis=0, weights=weight)
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        scores = model.evaluate(X[100:], Y[100:], weight)
        assert scores["loss"] == pytest.approx(expected.sum())
        assert [metrics["loss"] for metrics in scores["by_target"].values()] == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_evaluate_returns_custom_loss(dtype, tmp_path):
    X, y = make_arrays()
    X, y = X.astype(dtype), (y > 1).astype(dtype)
    for loss, is_picklable in ((BCE, True), (lambda prediction, target: (prediction - target).norm(), False)):
        result = torch_gd.fit(X, y, loss=loss, **CUSTOM_OPTIONS)
        assert result.evaluate(X, y)["loss"] == pytest.approx(result.loss, rel=1e-5)
        unpickled_loss = pickle.loads(pickle.dumps(result)).evaluate(X, y)["loss"]
        assert unpickled_loss == pytest.approx(result.loss if is_picklable else np.nan, rel=1e-5, nan_ok=True)
    result.save(tmp_path / "model")
    assert np.isnan(torch_gd.load(tmp_path / "model").evaluate(X, y)["loss"])


def test_evaluate_command_reports_quantile_loss(cli):
    X, y = make_arrays()
    pd.DataFrame({"x": X[:, 0], "y": y}).to_csv("data.csv", index=False)
    options = ["train.loss=quantile", "train.quantile=0.9", "output.plots=false", "output.tensorboard=false"]
    cli.run("fit", "data.csv", "--target", "y", *options)
    expected = mean_pinball_loss(y, torch_gd.load("run").predict(X[:, 0]), alpha=0.9)
    assert json.loads(cli("evaluate", "run", "data.csv", "--json").out)["loss"] == pytest.approx(expected)
    assert float(cli("evaluate", "run", "data.csv").out.split()[-1]) == pytest.approx(expected)
