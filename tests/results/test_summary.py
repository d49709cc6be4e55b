"""`summary` shows only the statistics that are valid for the fit."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.sample_data import make_arrays, make_shop_frame
from scipy import sparse

import torch_gd

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")
BCE = torch.nn.functional.binary_cross_entropy_with_logits
CUSTOM_OPTIONS = {"engine": "autograd", "lr": 0.1, "epochs": 5}


@pytest.mark.parametrize("options", [{"epochs": 14}, {"tol": 0.009}], ids=["not_converged", "large_tol"])
def test_summary_omits_confidence_intervals_away_from_optimum(options):
    X, y = make_arrays(20_000)
    result = torch_gd.fit(X, y, lr=0.11, **options)
    assert result.excess < 0.01
    assert not result.conf_int()[1, 0] < result.theta[1]
    assert "95%" not in result.summary() + result._repr_html_()


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 0), (np.float32, 0), (np.float64, 123456.789)])
def test_summary_prints_coefficients_inside_confidence_intervals(dtype, offset):
    X, y = make_arrays()
    for line in torch_gd.fit(X.astype(dtype), (y + offset).astype(dtype)).summary().splitlines()[2:5]:
        coefficient, _, _, lower, upper = map(float, line.split()[1:])
        assert lower < coefficient < upper


def test_summary_omits_r2_for_custom_loss_function():
    X, y = make_arrays()
    result = torch_gd.fit(X, y > 1, loss=BCE, validation_fraction=0.2, **CUSTOM_OPTIONS)
    assert "Validation loss" in result.summary()
    assert "R²" not in result.summary()
    assert "R²" in torch_gd.fit(X, y, module=torch.nn.Linear(2, 1), validation_fraction=0.2, **CUSTOM_OPTIONS).summary()


@pytest.mark.parametrize("options", [{}, {"loss": "huber", "huber_delta": 3}, {"lr": 0.1, "epochs": 400}], ids=str)
def test_summary_estimates_out_of_sample_r2(options):
    X, y = make_arrays(3000, 150)
    result = torch_gd.fit(X[:300], y[:300], **options)
    actual_r2 = result.evaluate(X[300:], y[300:])["r2"]
    for summary in (result.summary(), pickle.loads(pickle.dumps(result)).summary()):
        estimate = float(re.search(r"out-of-sample R² (\S+),.*l2=cv", summary)[1])
        assert abs(estimate - actual_r2) < 0.1 < result.r2 - estimate


def test_summary_suggests_l2_only_for_many_unpenalized_parameters():
    X, y = make_arrays(60, 80)
    assert "l2=cv" in torch_gd.fit(X, y).summary()
    assert "l2=cv" in torch_gd.fit(X[:, :40], np.c_[y, -y]).summary()
    assert "l2=cv" in torch_gd.fit(X[:, :10], y, sample_weight=np.arange(60) < 15).summary()
    assert "l2=cv" in torch_gd.fit(make_shop_frame(100, 40).drop(columns="y2"), "y").summary()
    assert "l2=cv" not in torch_gd.fit(X, y, l2=1).summary()
    assert "l2=cv" not in torch_gd.fit(X[:, :2], y).summary()
    assert "l2=cv" not in torch_gd.fit(np.tile(X[:, :2], 20), y).summary()
    assert "l2=cv" not in torch_gd.fit(sparse.csr_array(np.pad(X[:, :2], [(0, 0), (0, 2000)])), y).summary()


def test_summary_abridges_only_unnamed_features():
    X, y = make_arrays(300, 50)
    summary = torch_gd.fit(X, y).summary()
    assert len(summary.splitlines()) < 15
    assert "and 47 more" in summary
    assert "p-value" not in summary
    assert "f49" in torch_gd.fit(pd.DataFrame(X).add_prefix("f"), y).summary()


def test_summary_abridges_columns_of_npy_file(cli):
    X, y = make_arrays(300, 50)
    np.save("X.npy", X)
    np.save("y.npy", y)
    cli.run("fit", "X.npy", "--target", "y.npy", "output.plots=false")
    assert "and 47 more" in cli.out


def test_summary_says_when_std_errors_describe_unreached_optimum():
    X, y = make_arrays()
    assert "those at the optimum" in torch_gd.fit(X, y, lr=0.01, epochs=2).summary()
    assert "those at the optimum" not in torch_gd.fit(X, y).summary()


@pytest.mark.parametrize(("l2", "has_mse_column"), [(0, False), (1, True)])
def test_comparison_has_mse_column_only_if_it_differs_from_loss(l2, has_mse_column):
    runs = torch_gd.compare(*make_arrays(), vary={"lr": [0.01, 0.1]}, l2=l2, epochs=2)
    assert ("MSE" in str(runs)) == has_mse_column


def test_summary_lists_scores_and_strength_of_each_target():
    X, y = make_arrays()
    targets = np.c_[y, X[:, 0] ** 2]
    result = torch_gd.fit(X, targets, l2=[0.1, 2], validation_data=(X[:50], targets[:50]))
    training_scores, validation_scores = result.evaluate(X, targets)["by_target"], result.validation_scores["by_target"]
    for line, strength in zip(result.summary().splitlines()[2:4], [0.1, 2], strict=True):
        name, *cells = line.split()
        training, validation = training_scores[name], validation_scores[name]
        expected = [training["rmse"] ** 2, training["r2"], validation["rmse"], validation["r2"], strength]
        assert list(map(float, cells)) == pytest.approx(expected, rel=1e-4)


def test_summary_of_many_targets_has_bounded_length():
    X, y = make_arrays()
    targets = np.outer(y, np.arange(500.0))  # the first is constant, so its R² is NaN
    targets[:, 77] = X[:, 0] ** 2
    summary = torch_gd.fit(X, targets).summary()
    assert len(summary.splitlines()) < 20
    assert "Lowest R²: 'y78'" in summary


@pytest.mark.filterwarnings("ignore")
def test_summary_names_formula_cov_type_and_collinear_terms():
    X, y = make_arrays()
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": 2 * X[:, 1], "y": y})
    summary = torch_gd.fit(frame, formula="y ~ a + b + c", cov_type="HC3").summary()
    assert [len(line.split()) for line in summary.splitlines()[2:6]] == [6, 6, 2, 2]
    for expected in ("Formula: y ~ a + b + c", "(HC3)", "without a standard error: 'b', 'c'"):
        assert expected in summary


def test_summary_keeps_formula_order_and_explains_leverage():
    X, y = make_arrays()
    frame = pd.DataFrame({"a": X[:, 0], "kind": ["z", *["x", "y"] * len(y)][: len(y)], "y": y})
    result = torch_gd.fit(frame, formula="y ~ kind + a", cov_type="HC3")
    assert [line.split()[0] for line in result.summary().splitlines()[2:6]] == result.names
    assert "leverage 1, so without a standard error: 'kind[T.z]'" in result.summary()


@pytest.mark.parametrize(("loss", "labels"), [("logistic", ["no", "yes"]), ("softmax", ["ash", "elm", "oak"])])
def test_summary_of_classifier_shows_accuracy(loss, labels):
    X, _ = make_arrays()
    y = np.resize(labels, len(X))
    result = torch_gd.fit(X, y, loss=loss, validation_data=(X[:50], y[:50]))
    summary = result.summary()
    assert f"accuracy {result.evaluate(X, y)['accuracy']:.6g}" in summary
    assert f"validation rows: accuracy {result.validation_scores['accuracy']:.6g}" in summary
    assert "Converged" in summary
    assert "R²" not in summary
    assert summary.split()[:4] == ["term", *(labels if loss == "softmax" else ["coefficient", "std.", "error"])]


def test_summary_lists_levels_of_formula_term_by_label():
    frame = pd.DataFrame({"district_of_the_property": np.arange(200) % 20})
    frame["y"] = 9.0 * (frame.district_of_the_property == 17) + np.arange(200) // 20
    summary = torch_gd.fit(frame, formula="y ~ C(district_of_the_property)").summary()
    assert "20 levels; largest effects: 17 +9," in summary
