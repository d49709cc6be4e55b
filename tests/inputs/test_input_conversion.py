"""The input types that `fit` accepts, and its errors for invalid inputs."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose

import torch_gd

X, Y = make_regression_data(1500, 70)


def make_read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


CONTAINERS = {
    "list": np.ndarray.tolist,
    "tensor with grad": lambda v: torch.tensor(v, requires_grad=True),
    "column-major": np.asfortranarray,
    "reversed": lambda v: v[::-1].copy()[::-1],
    "strided": lambda v: v.repeat(2, -1)[..., ::2],
    "big-endian": lambda v: v.astype(">f8"),
    "objects": lambda v: v.astype(object),
    "read-only": make_read_only,
    "frame": pd.DataFrame,
}


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_container_types_give_identical_theta_and_are_not_modified(convert):
    arguments, options = (
        (convert(X), convert(Y)),
        {"method": "sgd", "lr": 0.001, "epochs": 2, "precondition": "standardize"},
    )
    with warnings.catch_warnings(action="error"):
        result = torch_gd.fit(*arguments, **options)
    assert torch.equal(result.theta, torch_gd.fit(X, Y, **options).theta)
    assert_allclose(result.predict(arguments[0]), np.c_[np.ones(len(X)), X] @ result.theta.numpy(), atol=1e-12)
    assert np.array_equal(arguments[0].detach() if torch.is_tensor(arguments[0]) else arguments[0], X)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool, torch.float16, torch.bfloat16, torch.float32])
def test_only_short_floats_train_in_float32(dtype):
    result = torch_gd.fit(torch.tensor([0, 1, 1]).to(dtype), [[1], [3], [3]])
    assert result.theta.dtype == (torch.float32 if dtype.is_floating_point else torch.float64)
    assert_allclose(result.theta, [1, 2], rtol=1e-6)


def test_frame_follows_column_rules():
    frame = pd.DataFrame({"size": [1, 2, 3, 4, 5, None], "zone": list("nsnsns")})
    with pytest.warns(torch_gd.Notice, match="1 row"):
        result = torch_gd.fit(frame, [3, 8, 7, 12, 11, 0], missing="drop", validation_data=(frame[:2], [3, 8]))
    assert result.coefficients == pytest.approx({"intercept": 1, "size": 2, "zone=s": 3})
    assert_allclose(result.predict(frame[["zone", "size"]]), [3, 8, 7, 12, 11, np.nan])


@pytest.mark.parametrize(
    ("X", "y", "options", "expected_message"),
    [
        ([1, 2, 3], [1, 2], {}, "3 rows and y has 2"),
        ([], [], {}, "empty"),
        (np.zeros((3, 0)), [1, 2, 3], {}, "empty"),
        ([[1, 2], [3]], [1, 2], {}, "equal length"),
        (["a", "b"], [1, 2], {}, "text"),
        ([1j, 2], [1, 2], {}, "complex"),
        ([1, 2], None, {}, "y is missing"),
        ([1, 2], np.zeros((2, 2, 2)), {}, "y has shape"),
        (np.zeros((2, 2, 2)), [1, 2], {}, "shape"),
        ([1, 2, 3], scipy.sparse.eye(3), {}, "y is sparse"),
        (torch.ones(3, 3, 3).to_sparse(), [1, 2, 3], {}, "two axes"),
        (np.ma.masked_equal([1, 2, 9], 9), [1, 2, 3], {}, "NaN in row 2"),
        ([1, 2], [1, 2], {"sample_weight": [1, -1]}, "negative"),
        ([1, 2], [1, 2], {"sample_weight": [0, 0]}, "zero"),
        ([1, 2], [1e200, 2], {}, "too large"),
        ([1, 2], [1, 2], {"validation_data": ([1, np.nan], [1, 2])}, "validation_data.*NaN in row 1"),
        ([1, 2], [1, 2], {"validation_data": (np.ones((2, 3)), [1, 2])}, "3 columns"),
    ],
)
def test_invalid_data_raises(X, y, options, expected_message):
    with pytest.raises(torch_gd.DataError, match=expected_message):
        torch_gd.fit(X, y, **options)


@pytest.mark.parametrize("options", [{}, {"lr": 0.01}, {"lr": 0.01, "loss": "huber"}, {"degree": 2}])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_error_names_row(value, options, method, engine):
    X, y = make_regression_data()
    for values, index, expected_message in ((y, 9, "y holds .* row 9"), (X, (4, 1), "column 'x2', holds .* row 4")):
        values[index] = value
        with pytest.raises(torch_gd.DataError, match=expected_message):
            torch_gd.fit(X, y, method=method, engine=engine, **options)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"learning_rate": 0.1}, "Did you mean lr"),
        ({"output_dir": "run"}, "Did you mean output_directory"),
        ({"callback": print}, "Did you mean callbacks"),
        ({"lr": -1}, "lr cannot be -1"),
        ({"lr": True}, "lr cannot be True"),
        ({"epochs": 2.5}, "epochs cannot be 2.5"),
        ({"init": [0, 0]}, "init has 2 values, but θ has 4"),
        ({"method": "sgd", "sampling": [23]}, "row index 23"),
        ({"device": "cuda:99"}, "device=cpu"),
        ({"lr": 0.1, "nesterov": True}, "needs momentum"),
        ({"patience": 3}, "validation"),
        ({"distributed": True}, "process group"),
    ],
)
def test_invalid_option_raises(options, expected_message):
    with pytest.raises(torch_gd.ConfigError, match=expected_message):
        torch_gd.fit(*make_regression_data(), **options)


def test_too_many_terms_error_names_size():
    with pytest.raises(torch_gd.ConfigError, match=r"1\.73e\+7 terms, which need 207 GB"):
        torch_gd.fit(X, Y, degree=5)


def test_unused_option_warns_and_has_no_effect():
    options = {"method": "sgd", "lr": np.float32(0.001), "epochs": np.int64(2), "dtype": torch.float32}
    with pytest.warns(torch_gd.Notice, match="steps_per_batch is not used with method=sgd"):
        assert torch.equal(torch_gd.fit(X, Y, steps_per_batch=4, **options).theta, torch_gd.fit(X, Y, **options).theta)


def test_lazy_summary_raises_after_data_is_modified():
    X, y = make_regression_data(100_000)
    first, second = (torch_gd.fit(X, y, lr=0.2) for _ in range(2))
    stored = pickle.dumps(first)
    X *= 2
    assert len(stored) < X.nbytes / 4
    assert "Converged" in pickle.loads(stored).summary()
    with pytest.raises(torch_gd.DataError, match="changed since the fit"):
        second.summary()


@pytest.mark.parametrize("degree", [1, 2])
def test_empty_input_gives_empty_prediction(degree):
    assert torch_gd.fit(X[:, :3], Y, degree=degree).predict(X[:0, :3]).shape == (0,)


def test_frame_and_target_in_different_orders_raise():
    frame = pd.DataFrame({"a": [3, 1, 4, 2]})
    y, frame = 1 + 2 * frame["a"], frame.sort_values("a")
    with pytest.raises(torch_gd.DataError, match=r"y\.loc\[X\.index\]"):
        torch_gd.fit(frame, y)
    assert_allclose(torch_gd.fit(frame, y.loc[frame.index]).theta, [1, 2])


def test_target_column_in_frame_is_excluded():
    frame = pd.DataFrame({"size": [1.0, 2, 3, 5], "price": [3.0, 5, 7, 11]})
    with pytest.warns(torch_gd.Notice, match="'price' is the target"):
        assert torch_gd.fit(frame, frame["price"]).coefficients == pytest.approx({"intercept": 1, "size": 2})
    with pytest.warns(torch_gd.Notice, match="exclude='price'") as notices:
        torch_gd.fit(frame, frame["price"].shift(1, fill_value=6), l2=1)
    assert notices[0].filename == __file__


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"X": "houses.csv", "y": "price"}, "torch-gd fit"),
        ({"X": [1, 2], "target": "price"}, "second argument"),
        ({"X": [1, 2], "y": [1, 2], "resume": True}, "output_directory"),
    ],
)
def test_cli_style_arguments_raise_with_hint(arguments, hint):
    with pytest.raises(torch_gd.TorchGDError, match=hint):
        torch_gd.fit(**arguments)


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_imputation_uses_weighted_training_mean():
    x = np.tile([0, 10, np.nan], 20)
    frame = pd.DataFrame({"x": x, "w": np.where(x == 10, 1e-3, 1e-12), "y": np.arange(60.0)})
    result = torch_gd.fit(frame, "y", sample_weight="w", validation_fraction=0.2)
    assert result.encoding.means["x"] == pytest.approx(10)


def test_array_conversion_imports_neither_pandas_nor_pyarrow():
    code = (
        "import sys; from torch_gd.config.options import Options; from torch_gd.inputs.conversion import as_inputs;"
        "as_inputs([1, 2], [3, 4], None, Options());"
        "assert not {'pandas', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
