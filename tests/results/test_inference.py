"""Standard errors, p-values and intervals agree with least-squares theory."""

import json
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from helpers.oracle import make_regression_data
from helpers.sample_data import FRAME, WEIGHT, X, Y
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import torch_gd

X_NEW = make_regression_data(6, 2, seed=1)[0] * [1, 30]


@pytest.mark.parametrize("scale", [None, 1e-3, 5e5])
@pytest.mark.parametrize(
    "options",
    [{}, {"degree": 2}, {"intercept": False}, {"degree": 2, "precondition": "standardize", "lr": 0.1, "epochs": 50000}],
    ids=str,
)
def test_inference_matches_statsmodels_before_and_after_saving(options, scale, tmp_path):
    compute_terms = PolynomialFeatures(
        options.get("degree", 1), include_bias=options.get("intercept", True)
    ).fit_transform
    weight = None if scale is None else scale * WEIGHT
    reference = sm.WLS(Y, compute_terms(X), np.ones(40) if weight is None else weight / weight.mean()).fit()
    result = torch_gd.fit(X, Y, sample_weight=weight, **options)
    result.save(tmp_path / "model")
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        assert_allclose(model.std_errors, reference.bse, rtol=1e-8)
        assert_allclose(model.p_values, reference.pvalues, rtol=1e-6)
        assert_allclose(model.conf_int(0.9), reference.conf_int(0.1), rtol=1e-7)
        expected = reference.get_prediction(compute_terms(X_NEW), weights=1.0).conf_int(obs=True, alpha=0.2)
        assert_allclose(torch.stack(model.predict_interval(X_NEW, 0.8), 1), expected, rtol=1e-7)


def test_degrees_of_freedom_exclude_zero_weight_rows():
    row_mask = np.arange(40) % 4 > 0
    assert_allclose(
        torch_gd.fit(X, Y, sample_weight=row_mask).std_errors, torch_gd.fit(X[row_mask], Y[row_mask]).std_errors
    )


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_collinear_columns_have_prediction_intervals():
    result = torch_gd.fit(np.c_[X, X.sum(1)], Y)
    assert_allclose(result.predict_interval(np.c_[X_NEW, X_NEW.sum(1)]), torch_gd.fit(X, Y).predict_interval(X_NEW))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"l2": 1}, "penalty"), ({"loss": "huber"}, "squared loss"), ({"lr": 1e-9}, "not reached")],
)
def test_undefined_interval_raises_with_reason(options, expected_message, cli):
    with pytest.raises(torch_gd.ConfigError, match=expected_message):
        torch_gd.fit(X, Y, **options).predict_interval(X_NEW)
    FRAME.to_csv("t.csv", index=False)
    cli.run("fit", "t.csv", "--target", "price", f"train={json.dumps(options)}", "output.plots=false")
    assert expected_message in cli.run_and_get_error("predict", "run", "t.csv", "--interval", 0.9)
    assert not cli.out
