"""End-to-end tests with tensors on a GPU, or on the mock GPU if there is none."""

import pickle
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from helpers.oracle import make_regression_data, to_float64_array
from numpy.testing import assert_allclose
from scipy import sparse

import torch_gd
from torch_gd.backends.scan import ScanBackend
from torch_gd.backends.triton.backend import TritonBackend
from torch_gd.model.orders import draw_row_order

X, Y = make_regression_data(40)
TWO_TARGETS = np.c_[Y, X[:, 0] - Y**2]
WEIGHT = 1.0 + np.arange(40) % 3
SEQUENTIAL = {"lr": 0.01, "epochs": 2, "sampling": "sequential"}
SGD = SEQUENTIAL | {"method": "sgd"}
MINIBATCH = SEQUENTIAL | {"method": "minibatch", "batch_size": 7}
FIT_OPTIONS = [
    {},
    {"degree": 2, "l2": 0.1, "sample_weight": WEIGHT},
    {"loss": "huber", "l2": 0.1},
    {"method": "minibatch", "sampling": "sequential", "tol": 0.01, "sample_weight": WEIGHT},
    {"feature_map": torch.sin, "validation_data": (X[:5], Y[:5])},
    {"lr": 0.1, "epochs": 20, "momentum": 0.5, "validation_fraction": 0.2, "patience": 2, "init": "random"},
    {"lr": 0.1, "tol": 0.01, "precondition": "whiten"},
    SGD | {"lr": {"schedule": "cosine", "start": 0.01}, "average": 1, "record": "step"},
    SGD | {"sampling": [3, 1, 1, 9, 5], "l2": 0.1, "precondition": "standardize", "degree": 2},
    MINIBATCH | {"momentum": 0.5, "steps_per_batch": 2, "sample_weight": WEIGHT},
    MINIBATCH | {"loss": "huber", "intercept": False},
    {"y": TWO_TARGETS, "l2": 0.1},
    MINIBATCH | {"y": TWO_TARGETS, "l1": 0.1, "momentum": 0.5},
    {"l1": 0.1, "sample_weight": WEIGHT},
    {"l1": "cv"},
    {"l2": "cv", "y": TWO_TARGETS},
    {"loss": "quantile", "quantile": 0.8},
    MINIBATCH | {"y": TWO_TARGETS, "l1": [0.1, 0.0], "l2": [0.0, 0.5]},
]
GLM_TARGETS = {
    "logistic": np.arange(40) % 2,
    "softmax": np.arange(40) % 3,
    "poisson": np.arange(40) % 5,
    "gamma": WEIGHT,
}

HAS_GPU = torch.cuda.is_available()
DEFAULT_GPU = "cuda" if HAS_GPU else "mock"
GPU_ENGINE_PAIRS = [(DEFAULT_GPU, "manual"), (DEFAULT_GPU, "autograd")]
if not HAS_GPU:
    GPU_ENGINE_PAIRS.append(("mock_triton", "manual"))
# The interpreter is slow, so it runs only in tests that depend on the manual engine's back end.
with_and_without_triton = pytest.mark.parametrize(("gpu", "engine"), GPU_ENGINE_PAIRS, indirect=["gpu"])
with_triton = pytest.mark.parametrize("gpu", ["cuda" if HAS_GPU else "mock_triton"], indirect=True)
pytestmark = pytest.mark.filterwarnings("error:.*in place of the GPU kernels")


@pytest.fixture(autouse=True, params=[DEFAULT_GPU])
def gpu(request):
    use_triton = request.param == "mock_triton"
    if use_triton:
        pytest.importorskip("triton")
    with nullcontext() if HAS_GPU else mock_cuda(use_triton):
        yield


def to_gpu(values):
    return torch.tensor(values, device="cuda")


def test_gpu_tensors_enforce_placement_rules():
    with pytest.raises(RuntimeError, match="devices"):
        to_gpu(Y) + torch.tensor(Y)
    with pytest.raises(TypeError):
        to_gpu(Y)[:3].numpy()


@with_and_without_triton
@pytest.mark.parametrize("options", FIT_OPTIONS)
def test_fit_stays_on_gpu_and_matches_cpu(options, engine):
    options = {"y": Y, "engine": engine} | options
    actual = torch_gd.fit(to_gpu(X), **options)
    expected = torch_gd.fit(X, **options)
    assert actual.theta.is_cuda
    assert actual.history.loss.is_cuda
    assert actual.predict(X).is_cuda
    assert_allclose(to_float64_array(actual.predict(to_gpu(X))), to_float64_array(expected.predict(X)), atol=1e-8)
    assert [actual.r2, actual.excess] == pytest.approx([expected.r2, expected.excess], abs=1e-8)
    assert "R²" in actual.summary()
    assert pickle.loads(pickle.dumps(actual)).mse == actual.mse


@pytest.mark.parametrize(("gpu", "engine"), GPU_ENGINE_PAIRS[-2:], indirect=["gpu"])
@pytest.mark.parametrize("loss", GLM_TARGETS)
@pytest.mark.parametrize("options", [{"l2": 0.1}, MINIBATCH | {"l1": 0.01}], ids=["batch", "minibatch"])
def test_glm_fit_matches_cpu(options, loss, engine):
    y = GLM_TARGETS[loss]
    actual = torch_gd.fit(to_gpu(X), to_gpu(y), loss=loss, engine=engine, **options)
    expected = torch_gd.fit(X, y, loss=loss, engine=engine, **options)
    assert actual.theta.is_cuda
    assert_allclose(to_float64_array(actual.theta), to_float64_array(expected.theta), atol=1e-8)
    assert actual.evaluate(to_gpu(X), to_gpu(y)) == pytest.approx(expected.evaluate(X, y))


@with_and_without_triton
def test_shuffle_in_slices_matches_explicit_order(engine, set_limits):
    set_limits(max_uploaded_order_rows=8)
    options = MINIBATCH | {"engine": engine, "epochs": 1, "momentum": 0.5, "record": "step"}
    order = draw_row_order("shuffle", len(X), 0, range(1), torch.device("cuda"))[0].tolist()
    actual = torch_gd.fit(to_gpu(X), Y, **options | {"sampling": "shuffle"}).history.theta
    expected = torch_gd.fit(X, Y, **options | {"sampling": order}).history.theta
    assert_allclose(to_float64_array(actual), to_float64_array(expected), atol=1e-12)


@with_and_without_triton
def test_sgd_with_non_smooth_loss_matches_cpu(engine):
    options = SGD | {"loss": "quantile", "quantile": 0.8, "l1": 0.01, "engine": engine}
    actual = torch_gd.fit(to_gpu(X), Y, **options)
    assert_allclose(to_float64_array(actual.theta), to_float64_array(torch_gd.fit(X, Y, **options).theta), atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"l1": 0.05}, {"l2": "cv"}, MINIBATCH | {"l2": 0.1, "momentum": 0.5}])
def test_sparse_fit_matches_cpu(options, engine):
    X_sparse = sparse.csr_array(X * (np.abs(X) > 0.8))
    actual = torch_gd.fit(X_sparse, Y, engine=engine, device="cuda", **options)
    expected = torch_gd.fit(X_sparse, Y, engine=engine, device="cpu", **options)
    assert actual.theta.is_cuda
    if engine == "manual":
        assert actual.backend.name == "plain"
    assert_allclose(to_float64_array(actual.predict(X_sparse)), to_float64_array(expected.predict(X_sparse)), atol=1e-8)


@with_and_without_triton
@pytest.mark.parametrize("y", [Y, TWO_TARGETS], ids=["one_target", "two_targets"])
def test_inference_and_metrics_match_cpu(y, engine):
    actual = torch_gd.fit(to_gpu(X), y, engine=engine, sample_weight=WEIGHT)
    expected = torch_gd.fit(X, y, engine=engine, sample_weight=WEIGHT)

    def compute_statistics(result):
        return torch.stack(result.predict_interval(to_gpu(X))), result.conf_int(), result.p_values, result.std_errors

    for actual_values, expected_values in zip(compute_statistics(actual), compute_statistics(expected), strict=True):
        assert actual_values.is_cuda
        assert_allclose(to_float64_array(actual_values), to_float64_array(expected_values), atol=1e-8)
    for X_test in (X, to_gpu(X)):
        actual_metrics = actual.evaluate(X_test, y, WEIGHT)
        expected_metrics = expected.evaluate(X_test, y, WEIGHT)
        for name in ("rows", "rmse", "mae", "r2"):
            assert actual_metrics[name] == pytest.approx(expected_metrics[name])


@with_and_without_triton
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {"validation_fraction": 0.2}), (torch.float16, {"l2": "cv"}), (torch.bfloat16, SGD)],
)
def test_half_precision_fit_matches_cpu(options, dtype, engine):
    X_half = torch.tensor(X).to(dtype)
    y = Y.astype(np.float32)
    actual = torch_gd.fit(X_half, y, engine=engine, device="cuda", **options)
    expected = torch_gd.fit(X_half, y, engine=engine, device="cpu", **options)
    assert_allclose(to_float64_array(actual.predict(X_half)), to_float64_array(expected.predict(X_half)), atol=1e-5)
    assert actual.evaluate(X_half, y) == pytest.approx(expected.evaluate(X_half, y), rel=1e-5)
    assert "R²" in actual.summary()


@with_triton
@pytest.mark.parametrize(
    ("options", "expects_scan"),
    [({}, True), ({"momentum": 0.5}, False), ({"loss": "huber"}, False), ({"kernel": "triton"}, False)],
)
def test_scan_runs_linear_steps_if_estimated_faster(options, expects_scan, monkeypatch):
    options = SGD | {"sampling": list(range(8)), "epochs": 1} | options
    with mock.patch.object(ScanBackend, "run_plan", autospec=True, side_effect=ScanBackend.run_plan) as run_scan:
        assert torch_gd.fit(to_gpu(X), Y, **options).backend.name == "triton"
        assert not run_scan.called
        monkeypatch.setattr(TritonBackend, "step_seconds", 1e-3)  # so that 8 steps outlast the scan's launches
        torch_gd.fit(to_gpu(X), Y, **options)
        assert run_scan.called == expects_scan


@pytest.mark.parametrize("shape", [(10, 30), (40, 3)])
def test_normal_equation_matches_cpu(shape):
    features, y = make_regression_data(*shape)
    actual = torch_gd.normal_equation(to_gpu(features), y)
    assert_allclose(to_float64_array(actual), torch_gd.normal_equation(features, y), atol=1e-9)


def test_divergence_and_nan_raise_as_on_cpu(method, engine):
    with pytest.raises(torch_gd.DivergenceError, match="Try lr="):
        torch_gd.fit(to_gpu(X), Y, method=method, engine=engine, lr=9, epochs=9)
    with pytest.raises(torch_gd.DataError, match="NaN in row 3"):
        torch_gd.fit(to_gpu(X), np.where(np.arange(40) == 3, np.nan, Y), method=method, engine=engine)


def test_custom_module_loss_and_optimizer_match_cpu():
    options = MINIBATCH | {"module": torch.nn.Linear(3, 1), "loss": torch.nn.L1Loss(), "optimizer": "Adam"}
    actual = torch_gd.fit(to_gpu(X), Y, engine="autograd", **options)
    expected = torch_gd.fit(X, Y, engine="autograd", **options)
    assert_allclose(to_float64_array(actual.predict(X)), to_float64_array(expected.predict(X)), atol=1e-7)


@pytest.mark.parametrize("options", [{}, MINIBATCH])
def test_estimator_matches_cpu(options):
    def fit_and_predict(device):
        estimator = torch_gd.GDRegressor(device=device, **options)
        return estimator.fit(X[:20], Y[:20]).partial_fit(X[20:], Y[20:]).predict(X)

    assert_allclose(fit_and_predict("cuda"), fit_and_predict("cpu"))


def test_plots_accept_gpu_results(cli, tmp_path):
    cli.run("demo", "train.device=cuda", "train.epochs=2", "output={sweep: true, steps: true}")
    features, y = make_regression_data(2500)
    torch_gd.animate([torch_gd.fit(to_gpu(features), y, loss="huber")], "run/plots/paths.gif", frames=2)
    assert len(list((tmp_path / "run/plots").iterdir())) == 5


@with_and_without_triton
@pytest.mark.parametrize("stream", [False, True])
def test_cli_run_resumes_and_predicts(stream, engine, cli, small_io_blocks):
    pd.DataFrame(np.c_[X, Y], columns=list("abcy")).to_parquet("t.parquet")
    argv = ("fit", "t.parquet", "--target", "y", f"data.stream={stream}", "output.plots=false")
    argv += (f"train={{device: cuda, engine: {engine}, method: minibatch, lr: 0.01, momentum: 0.5, average: 1}}",)
    cli.run(*argv, "train.epochs=2")
    theta = cli.run(*argv, "train.epochs=3", "--resume")["theta"]
    assert theta == cli.run(*argv, "train.epochs=3", out="uninterrupted")["theta"]
    last_prediction = cli("predict", "run", "t.parquet", "train.device=cuda").out.split(",")[-1]
    assert float(last_prediction) == pytest.approx(theta[0] + X[-1] @ theta[1:])
