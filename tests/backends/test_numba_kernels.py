"""Compare the Numba and scan back ends with the reference back end, at sizes that reach their boundary cases."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data, to_float64_array
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gd
from torch_gd.backends import passes, scan
from torch_gd.backends.numba.dense import NumbaDenseBackend
from torch_gd.backends.reference import ReferenceBackend
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.losses import MSE, Huber
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.plan import Planner
from torch_gd.model.problem import Iterate, Problem

PRECISIONS = [("float64", 1e-11), ("float32", 2e-5)]
STEP_OPTIONS = [
    {},
    {"l2": 0.5, "loss": "half_sse", "weighted": True, "precondition": "standardize"},
    {"momentum": 0.7, "nesterov": True, "average": 1, "l2": 0.1, "sampling": "replacement"},
    {"steps_per_batch": 3, "intercept": False, "weighted": True, "l2": 0.01},
    {"loss": "huber"},
    {"n_targets": 3, "l2": 0.1, "average": 1, "weighted": True},
    {"n_targets": 2, "l1": 0.3, "loss": "quantile", "quantile": 0.8, "momentum": 0.3},
    {"l1": 0.2, "l2": 0.1, "loss": "squared_epsilon_insensitive"},
]

parametrize_stored_dtype = pytest.mark.parametrize("stored_dtype", [torch.float32, torch.float64])
parametrize_shape = pytest.mark.parametrize(
    ("n_samples", "n_features"), [(1, 1), (7, 15), (258, 16), (9001, 40), (130, 400)]
)
parametrize_design = pytest.mark.parametrize(
    ("intercept", "weighted", "whitened"), [(True, False, False), (False, True, False), (True, True, True)]
)

pytestmark = pytest.mark.usefixtures("compiled_passes")


def assert_close(actual, expected, tolerance=1e-12):
    expected = to_float64_array(expected)
    assert_allclose(to_float64_array(actual), expected, atol=tolerance * np.abs(expected).max())


def assert_iterates_match_reference(kernel, n_samples, n_features, batch_size, options, tolerance):
    """Fit with `kernel` and with the reference. The keys `n_targets` and `weighted` of `options` define the data."""
    X, y = make_regression_data(n_samples, n_features)
    options = options | {"method": "minibatch", "batch_size": batch_size, "epochs": 2}
    y = y[:, None] * np.arange(1, 1 + options.pop("n_targets", 1))
    if options.pop("weighted", False):
        options["sample_weight"] = np.arange(n_samples) % 3
    lr = 0.02 / (n_features + (batch_size if options.get("loss") == "half_sse" else 0))
    options["lr"] = {"schedule": "inverse_time", "t0": lr * n_samples, "t1": n_samples}
    actual = to_float64_array(torch_gd.fit(X, y, kernel=kernel, **options).history.theta)
    expected = to_float64_array(torch_gd.fit(X, y, kernel="plain", **options).history.theta)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def make_reference_problem(n_samples, n_features, intercept, weighted, whitened, stored_dtype, n_targets):
    rng = np.random.default_rng(0)
    shapes = (n_samples, n_features), (n_samples, n_targets), n_samples
    X, y, weight = (torch.tensor(rng.normal(size=shape), dtype=stored_dtype) for shape in shapes)
    shift, scale = rng.normal(size=n_features), rng.random(n_features)
    whitening_matrix = rng.normal(size=(n_features, n_features // 2 + 1)) if whitened else None
    dataset = Dataset.from_block(Block(DenseMatrix(X), y, weight.abs() if weighted else None))
    preconditioner = Preconditioner(shift, scale, whitening_matrix)
    return Problem(dataset, Huber(2.0), intercept, torch.float64, 3.0, "plain", preconditioner)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("options", STEP_OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("n_samples", "n_features", "batch_size"),
    [(99, 15, 1), (99, 16, 7), (99, 33, 1), (2500, 20, 1024), (900, 600, 400), (999, 3000, 500)],
)
def test_numba_steps_match_reference(n_samples, n_features, batch_size, options, dtype, tolerance):
    assert_iterates_match_reference("auto", n_samples, n_features, batch_size, options | {"dtype": dtype}, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("options", STEP_OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("n_samples", "n_features", "batch_size"),
    [(700, 5, 1), (1000, 20, 7), (3001, 9, 32), (3001, 4, 100), (400, 300, 3)],
)
def test_scan_steps_match_reference(n_samples, n_features, batch_size, options, dtype, tolerance, device):
    options = options | {"dtype": dtype, "device": device}
    with mock.patch.object(scan, "_run_column_steps", wraps=scan._run_column_steps) as run_scan:
        assert_iterates_match_reference("scan", n_samples, n_features, batch_size, options, tolerance)
    is_linear = options.get("loss", "half_sse") == "half_sse"
    assert run_scan.called == (is_linear and not (n_features > 256 and "momentum" in options))


@pytest.mark.parametrize(("n_samples", "options"), [(20_000, {}), (500, {"l2": 200.0})], ids=["chunks", "strong_l2"])
def test_scan_matches_reference_across_chunks_and_with_strong_l2(n_samples, options, device):
    assert_iterates_match_reference("scan", n_samples, 3, 1, options | {"device": device}, 1e-11)


@parametrize_stored_dtype
@parametrize_shape
@parametrize_design
@pytest.mark.parametrize(("n_targets", "n_points"), [(1, 6), (2, 3), (5, 7), (9, 1), (1, 40)])
def test_numba_gradient_and_losses_match_reference(
    n_samples, n_features, intercept, weighted, whitened, stored_dtype, n_targets, n_points
):
    reference = make_reference_problem(n_samples, n_features, intercept, weighted, whitened, stored_dtype, n_targets)
    compiled = replace(reference, kernel="auto")
    thetas = np.random.default_rng(1).normal(size=(n_points, reference.n_params, n_targets))
    for theta in (thetas[0], np.zeros_like(thetas[0])):
        actual_loss, actual_gradient = passes.compute_gradient(compiled, theta)
        expected_loss, expected_gradient = passes.compute_gradient(reference, theta)
        assert_close(actual_loss, expected_loss)
        assert_close(actual_gradient, expected_gradient)
    assert_close(passes.compute_losses(compiled, thetas), passes.compute_losses(reference, thetas))


@parametrize_stored_dtype
@parametrize_shape
@parametrize_design
@pytest.mark.parametrize("max_kernel_width", [16, 384])
@pytest.mark.parametrize("n_targets", [1, 2, 5, 9])
def test_numba_gram_and_moments_match_reference(
    n_samples, n_features, intercept, weighted, whitened, stored_dtype, max_kernel_width, n_targets
):
    problem = make_reference_problem(n_samples, n_features, intercept, weighted, whitened, stored_dtype, n_targets)
    block = problem.dataset.in_memory_block
    backend = NumbaDenseBackend(max_gram_kernel_width=max_kernel_width)
    reference = ReferenceBackend()
    assert_close(backend.transform_features(problem, block.X), reference.transform_features(problem, block.X))
    assert_close(backend.sum_gram(problem), reference.sum_gram(problem))
    if whitened:  # the remaining passes require a preconditioner without whitening
        return
    assert_close(backend.sum_moments(problem), reference.sum_moments(problem))

    Z = np.c_[to_float64_array(problem.build_dense_design(block)[0]), to_float64_array(block.y)]
    weight = to_float64_array(block.weight) if weighted else np.ones(n_samples)
    assert_close(backend.sum_gram_with_targets(problem), Z.T @ (Z * weight[:, None]))
    moments = backend.sum_moments_with_target(problem)
    if n_targets == 1:
        Z = Z[:, intercept:]
        assert_close(moments, np.stack([weight @ Z, weight @ Z**2, weight * Z[:, -1] @ Z]))
    else:
        assert moments is None


@pytest.mark.parametrize(("dtype", "noise", "tolerance"), [("float64", 1e-6, 1e-8), ("float32", 1e-2, 1e-4)])
def test_losses_from_hessian_are_accurate_near_optimum(dtype, noise, tolerance, method, device):
    X, y = (values.astype(dtype) for values in make_regression_data(500, 5, noise=noise))
    lr, epochs = (0.2, 300) if method == "batch" else (0.02, 20)
    history = torch_gd.fit(X, y, method=method, lr=lr, epochs=epochs, record="step", device=device).history
    expected = np.mean((to_float64_array(history.theta) @ np.c_[np.ones(500), X].T - y) ** 2, axis=1)
    assert expected[-1] < 1e-3 * expected[0]
    assert_allclose(to_float64_array(history.loss), expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("backend_class", "momentum"), [(ReferenceBackend, 0.5), (scan.ScanBackend, 0.0), (scan.ScanBackend, 0.5)]
)
def test_run_plan_keeps_all_tensors_on_device(backend_class, momentum):
    """The meta device stores no values, so it raises on a host read as well as on a CPU tensor."""
    X = torch.zeros(300, 4, device="meta")
    dataset = Dataset.from_block(Block(DenseMatrix(X), X[:, :1], X[:, 1]))
    # With a penalty and no momentum, the scan reads the largest learning rate once per plan.
    penalty = ElasticNet(l2=np.ones((5, 1))) if momentum else None
    problem = Problem(dataset, MSE(), True, X.dtype, 300.0, "auto", Preconditioner(np.zeros(4), np.ones(4)), penalty)
    state = Iterate(X.new_zeros(5, 1), X.new_zeros(5, 1), momentum)
    planner = Planner(dataset, Options(method="minibatch", batch_size=7), 1000)
    for plan in planner.iterate_plans(range(2), 0, lambda rows_drawn, batch_size: 1 / (rows_drawn + 1)):
        assert backend_class().run_plan(problem, plan, state, np.array([plan.n_steps])).is_meta


@pytest.mark.parametrize("options", [{"engine": "autograd"}, {"kernel": "plain"}, {"kernel": "scan"}])
def test_steps_do_not_read_scalars_to_host(options, device):
    class HostReadCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    with HostReadCounter() as counter:
        torch_gd.fit(*make_regression_data(200), method="sgd", lr=0.01, l2=0.1, epochs=1, device=device, **options)
    assert counter.count < 10


@pytest.mark.parametrize(
    ("dtype", "target_scale"), [("float32", 1), ("float32", 1e-22), ("float32", 1e18), ("float64", 1e-150)]
)
@pytest.mark.parametrize("n_targets", [1, 3])
def test_batch_steps_from_target_moments_match_numpy_loop(dtype, target_scale, n_targets):
    X, y = make_regression_data(500, 5)
    X = X.astype(dtype)
    y = (y[:, None] * np.arange(1, 1 + n_targets) * target_scale).astype(dtype)
    history = torch_gd.fit(X, y, lr=0.1, epochs=50).history
    assert float(history.loss[0]) == pytest.approx((y.astype(float) ** 2).mean(0).sum(), rel=1e-5, abs=0)
    Z = np.c_[np.ones(500), X]
    theta = np.zeros((6, n_targets))
    for actual in to_float64_array(history.theta).reshape(51, 6, n_targets):
        assert_allclose(actual, theta, rtol=0, atol=1e-5 * np.abs(theta).max())
        theta = theta - 0.1 * 2 * Z.T @ (Z @ theta - y) / 500


@pytest.mark.parametrize("argument", ["X", "y"])
def test_batch_steps_from_gram_matrix_reject_nan(argument):
    data = dict(zip("Xy", make_regression_data(500, 5), strict=True))
    data[argument][7] = np.nan
    with pytest.raises(torch_gd.DataError, match="NaN"):
        torch_gd.fit(**data, lr=0.1, epochs=50)
