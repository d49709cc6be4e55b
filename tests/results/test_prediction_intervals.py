"""Prediction intervals cover rows with imputed values and unseen levels."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.sample_data import make_arrays, make_shop_frame
from numpy.testing import assert_allclose
from scipy import sparse, stats

import torch_gd
from torch_gd.tables.frames import encode_frame_features

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")
TESTS_DIRECTORY = Path(__file__).parents[1]


def compute_expected_half_width(result, frame, row, columns, weight=None):
    """Return the classical 95% half-width plus the mean squared effect of the training values of `columns`."""
    lower, upper = result.predict_interval(encode_frame_features(row, result.encoding)[0])
    substituted = row.loc[row.index.repeat(len(frame))].assign(**{name: frame[name].to_numpy() for name in columns})
    variance = np.average((result.predict(substituted) - result.predict(row)).numpy() ** 2, axis=0, weights=weight)
    return np.hypot(
        (upper - lower).numpy()[0] / 2, stats.t.ppf(0.975, result.uncertainty.degrees_of_freedom) * variance**0.5
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"degree": 2},
        {"degree": 3, "exclude": "day"},
        {"intercept": False},
        {"levels": "all"},
        {"dates": ["trend", "month"]},
        {"sample_weight": 1 + np.arange(300) % 3},
        {"lr": 0.4, "epochs": 300, "precondition": "standardize"},
    ],
    ids=["linear", "degree_2", "degree_3", "no_intercept", "all_levels", "date_parts", "weighted", "explicit_lr"],
)
def test_interval_includes_training_variance_of_unknown_inputs(options, tmp_path):
    frame = make_shop_frame()
    result = torch_gd.fit(frame, ["y", "y2"], **options)
    result.save(tmp_path / "model")
    cases = [{}, {"shop": "new"}, {"shop": None}, {"x": np.nan}, {"day": None}, {"x": np.nan, "z": np.nan, "shop": "?"}]
    rows = [frame.iloc[[index]].assign(**case) for index, case in enumerate(cases)]
    expected = [
        compute_expected_half_width(result, frame, row, case, options.get("sample_weight"))
        for row, case in zip(rows, cases, strict=True)
    ]
    new_frame = pd.concat(rows)
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        lower, upper = model.predict_interval(new_frame)
        assert_allclose((upper - lower) / 2, expected, rtol=1e-6)
        assert_allclose((upper + lower) / 2, result.predict(new_frame), rtol=1e-9)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("missing_fraction", [0, 0.1, 0.4])
def test_interval_covers_imputed_rows(missing_fraction, degree):
    frame = make_shop_frame(2000)[["x", "z", "y2"]].astype(np.float32)
    frame["z"] = np.random.default_rng(1).normal(size=2000).astype(np.float32)
    frame["y2"] = 10 * frame.x + frame.z + np.random.default_rng(2).normal(size=2000)
    training = frame[:1000].assign(x=frame.x[:1000].mask(np.arange(1000) < 1000 * missing_fraction))
    lower, upper = torch_gd.fit(training, "y2", degree=degree).predict_interval(frame[1000:].assign(x=np.nan))
    assert 0.92 < frame.y2[1000:].between(lower.numpy(), upper.numpy()).mean() < 0.98


def test_interval_covers_rows_with_missing_level():
    frame = make_shop_frame(1200, 20).drop(columns="y2")
    result = torch_gd.fit(frame[:600].assign(shop=frame.shop[:600].mask(np.arange(600) < 40)), "y")
    lower, upper = result.predict_interval(frame[600:].assign(shop=None))
    assert frame.y[600:].between(lower.numpy(), upper.numpy()).mean() > 0.89


def test_interval_treats_observed_mean_as_observed():
    frame = pd.DataFrame({"x": [1.0, 2, 3] * 20, "y": [10, 20, 30] * 20 + np.random.default_rng(0).normal(size=60)})
    result = torch_gd.fit(frame, "y")
    assert_allclose(result.predict_interval({"x": 2.0}), result.predict_interval([[2.0]]))


def test_interval_includes_only_missing_elements_of_vector():
    X, y = make_arrays()
    result = torch_gd.fit(pd.DataFrame({"v": list(X)}), y)
    expected = torch_gd.fit(pd.DataFrame(X, columns=["a", "b"]), y).predict_interval({"a": 1.0, "b": np.nan})
    assert_allclose(result.predict_interval({"v": [1.0, np.nan]}), expected)


def test_interval_warns_if_effect_variance_is_unavailable():
    frame = pd.read_csv(TESTS_DIRECTORY / "format_1/tables/table.csv")
    mapped = torch_gd.fit(frame[["size", "price"]], "price", feature_map=torch.sin)
    for model in (mapped, torch_gd.load(TESTS_DIRECTORY / "format_2/no_rate")):
        with pytest.warns(torch_gd.Notice, match="too narrow"):
            model.predict_interval(frame[:4])


def test_predict_command_gives_intervals_for_sparse_file(cli):
    X, y = make_arrays()
    result = torch_gd.fit(pd.DataFrame(X, columns=["a", "b"]), y)
    result.save("model")
    sparse.save_npz("rows.npz", sparse.csr_array(X))
    output = pd.read_csv(io.StringIO(cli("predict", "model", "rows.npz", "--interval", 0.95).out))
    assert_allclose(output[["lower", "upper"]].T, np.array(result.predict_interval(X)))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_predict_command_covers_unseen_levels(is_sparse, cli, set_limits):
    if is_sparse:
        set_limits(max_dense_levels=0, max_dense_table_values=0)
    frame = make_shop_frame(600, 60).drop(columns="y2")
    is_training = np.arange(600) % 60 < 30
    frame[is_training].to_csv("train.csv", index=False)
    frame.assign(x=frame.x.mask(frame.index % 7 == 0)).to_csv("test.csv", index=False)
    cli.run("fit", "train.csv", "--target", "y", "output.plots=false", "output.tensorboard=false")
    output = pd.read_csv(io.StringIO(cli("predict", "run", "test.csv", "--interval", 0.95).out))
    assert output.y.between(output.lower, output.upper)[~is_training].mean() > 0.85
    model, test_frame = torch_gd.load("run"), pd.read_csv("test.csv")
    expected = [model.predict(test_frame), *model.predict_interval(test_frame)]
    assert_allclose(output[["prediction", "lower", "upper"]].T, np.array(expected))
