"""`to_frame` and `to_linear`."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from helpers.sample_data import FRAME, WEIGHT, X, Y
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import torch_gd

COLUMNS = ["coefficient", "standardized", "std_error", "p_value", "lower", "upper"]


@pytest.mark.parametrize("degree", [1, 2])
def test_to_frame_matches_statsmodels_before_and_after_saving(degree, tmp_path):
    terms = PolynomialFeatures(degree).fit_transform(X)
    reference = sm.WLS(Y, terms, WEIGHT).fit()
    std = np.sqrt(np.cov(np.c_[terms[:, 1:], Y].T, aweights=WEIGHT).diagonal())
    standardized = np.r_[np.nan, reference.params[1:] * std[:-1] / std[-1]]
    expected = np.c_[reference.params, standardized, reference.bse, reference.pvalues, reference.conf_int(0.1)]
    result = torch_gd.fit(X, Y, sample_weight=WEIGHT, degree=degree)
    result.save(tmp_path / "model")
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        table = model.to_frame(0.9)
        assert (list(table.index), list(table.columns)) == (result.names, COLUMNS)
        assert_allclose(table, expected, rtol=1e-6)


def test_to_frame_indexes_several_targets_by_target_and_term():
    frame = FRAME.assign(rent=FRAME.price**2)
    table = torch_gd.fit(frame, ["price", "rent"]).to_frame()
    assert table.index.names == ["target", "term"]
    pd.testing.assert_frame_equal(table.loc["rent"], torch_gd.fit(frame, "rent", exclude="price").to_frame())


@pytest.mark.parametrize(
    ("options", "defined_count"),
    [
        ({"l2": 0.1}, 2),
        ({"loss": "huber", "lr": 1e-4}, 2),
        ({"lr": 1e-9}, 3),
        ({"lr": 1e-9, "engine": "autograd", "loss": torch.nn.L1Loss()}, 1),
    ],
    ids=["ridge", "huber", "unconverged", "custom_loss"],
)
def test_to_frame_has_nan_in_undefined_columns(options, defined_count):
    result = torch_gd.fit(X, Y, **options)
    table = result.to_frame()
    assert list(table.dropna(axis=1, how="all").columns) == COLUMNS[:defined_count]
    if defined_count > 1:
        assert_allclose(table.standardized[1:], result.theta[1:].numpy() * X.std(0) / Y.std())


def test_to_frame_accepts_model_of_older_format():
    model = torch_gd.load(Path(__file__).parents[1] / "format_2/no_rate")
    assert model.to_frame().coefficient.to_dict() == model.coefficients


@pytest.mark.parametrize(
    ("y", "options"),
    [(Y, {}), (np.c_[Y, -Y], {"intercept": False}), (np.arange(40) % 3, {"loss": "softmax", "lr": 1e-4})],
    ids=["one_target", "two_targets", "softmax"],
)
def test_to_linear_returns_independent_copy_of_model(y, options):
    result = torch_gd.fit(X, y, **options)
    rng_state = torch.get_rng_state()
    layer = result.to_linear()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert type(layer) is torch.nn.Linear
    expected = result.model(torch.tensor(X)).detach().reshape(40, -1)
    assert_allclose(layer(torch.tensor(X)).detach(), expected)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    assert torch.equal(result.model.theta, result.theta)


def test_to_linear_rejects_polynomial():
    with pytest.raises(torch_gd.ConfigError, match="degree=1"):
        torch_gd.fit(X, Y, degree=2).to_linear()
