"""Prediction intervals from held-out residuals."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.sample_data import make_arrays, make_shop_frame
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.results import conformal, diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")

X, Y = make_arrays(3000, 3)


def compute_coverage(model, features, y, level):
    lower, upper = (bound.numpy() for bound in model.predict_interval(features, level))
    return ((lower <= y) & (y <= upper)).mean(0)


@pytest.mark.parametrize("options", [{"l2": 0.1}, {"loss": "huber", "degree": 2}, {"lr": 1e-4}], ids=str)
def test_half_width_is_order_statistic_of_validation_residuals(options, tmp_path):
    targets = np.c_[Y, 100 * Y**2]
    result = torch_gd.fit(X[:50], targets[:50], validation_data=(X[50:99], targets[50:99]), **options)
    half_width = np.sort(abs(targets[50:99] - result.predict(X[50:99]).numpy()), 0)[44]  # the 45th: 0.9 · (49 + 1)
    prediction = result.predict(X[:5]).numpy()
    result.save(tmp_path / "model")
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        assert_allclose(
            torch.stack(model.predict_interval(X[:5], 0.9)), [prediction - half_width, prediction + half_width]
        )


@pytest.mark.parametrize(
    "options", [{"l2": "cv"}, {"l1": "cv"}, {"loss": "quantile", "quantile": 0.9, "validation_fraction": 0.5}], ids=str
)
def test_interval_has_requested_coverage(options):
    result = torch_gd.fit(X[:1000], Y[:1000], **options)
    assert compute_coverage(result, X[1000:], Y[1000:], 0.8) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
@pytest.mark.parametrize("options", [{"validation_fraction": 0.5}, {"l2": "cv"}], ids=str)
def test_interval_of_log_link_covers_small_and_large_means(loss, options):
    rng, mean = np.random.default_rng(1), np.exp(3 + X[:, 0])
    y = rng.poisson(mean) if loss == "poisson" else rng.gamma(2, mean / 2)
    result = torch_gd.fit(X[:1000], y[:1000], loss=loss, **options)
    for row_mask in (X[:, 0] < 0, X[:, 0] > 0):
        assert compute_coverage(result, X[row_mask], y[row_mask], 0.9) == pytest.approx(0.9, abs=0.04)
    assert result.predict_interval([[-5, 0, 0]], 0.99)[0].tolist() == [0]


def test_residual_sample_is_bounded_and_omits_zero_weights(monkeypatch, small_io_blocks):
    monkeypatch.setattr(conformal, "MAX_RESIDUAL_ROWS", 300)
    weight = np.arange(3000) < 1500
    result = torch_gd.fit(X[:200], Y[:200], l2=0.01, validation_data=(X, np.where(weight, Y, 1e6), weight))
    residuals = result.diagnostics.held_out_residuals
    assert 150 <= len(residuals) < 200
    assert abs(residuals).max() < 5


@pytest.mark.parametrize("max_gram_columns", [1000, 0])
def test_interval_covers_imputed_values_and_unseen_levels(max_gram_columns, monkeypatch, tmp_path):
    monkeypatch.setattr(diagnostics, "MAX_GRAM_COLUMNS", max_gram_columns)
    frame = make_shop_frame(1200, 20).drop(columns="y2")
    torch_gd.fit(frame[:600], "y", l2=1e-4, validation_fraction=0.3).save(tmp_path / "model")
    model, new_rows = torch_gd.load(tmp_path / "model"), frame[600:]
    for unknown in ({"shop": "new"}, {"x": np.nan}):
        assert compute_coverage(model, new_rows.assign(**unknown), new_rows.y.to_numpy(), 0.9) == pytest.approx(
            0.9, abs=0.06
        )


def test_interval_needs_no_training_data(set_limits):
    set_limits(max_copied_input_values=0)
    features = X.copy()
    result = torch_gd.fit(features, Y, l2=0.01, validation_data=(X, Y))
    features[:] = 0
    assert compute_coverage(result, X, Y, 0.9) == pytest.approx(0.9, abs=1e-3)


def test_too_few_held_out_rows_raise_with_required_count():
    result = torch_gd.fit(X[:90], Y[:90], l2=0.1, validation_fraction=0.2)
    with pytest.raises(torch_gd.ConfigError, match="at least 19 held-out rows, and the model has 18"):
        result.predict_interval(X)
    with pytest.raises(torch_gd.ConfigError, match="level cannot be 95"):
        result.predict_interval(X, 95)


@pytest.mark.parametrize("options", [{"l2": 0.1}, {"loss": "huber"}, {"loss": "poisson", "lr": 0.01}], ids=str)
def test_missing_held_out_rows_raise_with_fix(options):
    with pytest.raises(torch_gd.ConfigError, match=r"validation_fraction=0\.2, validation_data or l2=cv"):
        torch_gd.fit(X[:50], abs(Y[:50]), **options).predict_interval(X)


def test_predict_command_gives_conformal_interval(cli):
    frame = make_shop_frame().drop(columns="y2")
    frame.to_csv("data.csv", index=False)
    options = ["train.l2=0.01", "train.validation_fraction=0.3", "output.plots=false", "output.tensorboard=false"]
    cli.run("fit", "data.csv", "--target", "y", *options)
    output = pd.read_csv(io.StringIO(cli("predict", "run", "data.csv", "--interval", 0.9).out))
    assert_allclose(output[["lower", "upper"]].T, np.array(torch_gd.load("run").predict_interval(frame, 0.9)))
