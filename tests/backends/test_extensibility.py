"""A new loss, penalty, matrix type or back end is one class, and needs no change to any other module."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pytest
import torch
from helpers.losses import Logistic
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import torch_gd
from torch_gd.backends import passes, selection
from torch_gd.backends.reference import ReferenceBackend
from torch_gd.config.options import LOSS_SPECS, LossName, LossSpec, Options
from torch_gd.data.matrix import Matrix
from torch_gd.model.elementwise import sqrt, where
from torch_gd.model.losses import LOSSES, Loss
from torch_gd.model.penalties import Penalty

X, Y = make_regression_data(60)
Z = np.c_[np.ones(60), X]
LABELS = (np.median(Y) < Y).astype(float)
EXPLICIT_LR = {"lr": 0.02, "epochs": 3}

pytestmark = pytest.mark.usefixtures("compiled_passes")


def run_numpy_descent(derivative, y, method):
    """Return θ after sequential steps with `EXPLICIT_LR`, for a `derivative` of (prediction, target)."""
    batch_size = {"batch": 60, "sgd": 1, "minibatch": 32}[method]
    theta = np.zeros((4, *y.shape[1:]))
    for _ in range(EXPLICIT_LR["epochs"]):
        for start in range(0, 60, batch_size):
            rows, targets = Z[start : start + batch_size], y[start : start + batch_size]
            theta = theta - EXPLICIT_LR["lr"] * rows.T @ derivative(rows @ theta, targets) / len(rows)
    return theta


def fit_sequentially(y, method, is_sparse=False, **options):
    """Fit with the same batches and learning rate as `run_numpy_descent`."""
    if method != "batch":
        options["sampling"] = "sequential"
    return torch_gd.fit(sparse.csr_array(X) if is_sparse else X, y, method=method, **EXPLICIT_LR, **options)


def differentiate_logistic(prediction, target):
    return special.expit(prediction) - target


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("options", [{}, {"kernel": "plain"}, {"engine": "autograd"}], ids=str)
def test_logistic_loss_matches_numpy_loop(options, is_sparse, method):
    result = fit_sequentially(LABELS, method, is_sparse, loss=Logistic(), device="cpu", **options)
    expected = run_numpy_descent(differentiate_logistic, LABELS, method)
    assert_allclose(result.theta, expected, rtol=1e-10)
    assert result.loss == pytest.approx(np.mean(np.logaddexp(0, Z @ expected) - LABELS * (Z @ expected)), rel=1e-10)
    assert_allclose(result.predict(X), special.expit(Z @ expected), rtol=1e-10)
    if "engine" not in options:
        assert result.backend.name == options.get("kernel", "numba-sparse" if is_sparse else "numba")


@pytest.mark.parametrize(
    ("n_targets", "method", "is_sparse", "options"),
    [
        (3, "batch", False, {}),
        (9, "batch", False, {}),
        (2, "sgd", True, {"momentum": 1e-30}),  # any momentum selects the eager sparse steps
    ],
    ids=["four_columns", "blas", "eager_sparse"],
)
def test_logistic_loss_matches_numpy_loop_for_multiple_targets(n_targets, method, is_sparse, options):
    labels = (Y[:, None] > np.quantile(Y, np.linspace(0.2, 0.7, n_targets))).astype(float)
    result = fit_sequentially(labels, method, is_sparse, loss=Logistic(), device="cpu", **options)
    assert_allclose(result.theta, run_numpy_descent(differentiate_logistic, labels, method), rtol=1e-10)
    assert result.backend.name == ("numba-sparse" if is_sparse else "numba")


def test_logistic_loss_rejects_automatic_lr(method, engine):
    with pytest.raises(torch_gd.ConfigError, match=r"lr=auto .* Give lr"):
        torch_gd.fit(X, LABELS, loss=Logistic(), lr="auto", method=method, engine=engine)


@pytest.fixture
def registered_logistic_loss():
    """Add an entry to `LOSS_SPECS`, and update the two objects that are derived from it at import time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LOSS_SPECS, "custom", LossSpec("Logistic"))
        patch.setitem(LOSSES, "custom", Logistic)
        patch.setattr(Options.model_fields["loss"], "annotation", Literal[LossName, "custom"])
        Options.model_rebuild(force=True)
        yield
    Options.model_rebuild(force=True)


@pytest.mark.usefixtures("registered_logistic_loss")
def test_registered_loss_is_selectable_by_name(method):
    result = fit_sequentially(LABELS, method, loss="custom", device="cpu")
    assert_allclose(result.theta, run_numpy_descent(differentiate_logistic, LABELS, method), rtol=1e-10)


def test_loss_option_lists_all_registered_losses():
    assert set(get_args(LossName)) == set(LOSSES)


@dataclass(frozen=True)
class PseudoHuber(Loss):
    delta: float
    curvature = 1.0

    @staticmethod
    def value(r, delta):
        return delta * (sqrt(delta * delta + r * r) - delta)

    @staticmethod
    def derivative(r, delta):
        return delta * r / sqrt(delta * delta + r * r)


@dataclass(frozen=True)
class Pinball(Loss):
    """A non-smooth loss that defines no smoothed form."""

    @staticmethod
    def value(r):
        return r * where(r > 0, 0.3, -0.7)

    @staticmethod
    def derivative(r):
        return where(r > 0, 0.3, -0.7)


@dataclass(frozen=True)
class LogCosh(Loss):
    """A loss that calls torch, and so cannot be compiled."""

    curvature = 1.0
    value = staticmethod(lambda r: torch.log(torch.cosh(r)))
    derivative = staticmethod(lambda r: torch.tanh(r))


@pytest.mark.parametrize(
    ("loss", "derivative"),
    [
        pytest.param(PseudoHuber(0.5), lambda r: 0.5 * r / np.hypot(0.5, r), id="smooth"),
        pytest.param(Pinball(), lambda r: (r > 0) - 0.7, id="non_smooth"),
        pytest.param(LogCosh(), np.tanh, id="torch"),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "plain"}, {"kernel": "scan"}, {"engine": "autograd"}, {"is_sparse": True}], ids=str
)
def test_custom_residual_loss_matches_numpy_loop(loss, derivative, options, method, device):
    result = fit_sequentially(Y, method, loss=loss, device=device, **options)
    expected = run_numpy_descent(lambda prediction, target: derivative(prediction - target), Y, method)
    assert_allclose(result.theta.cpu(), expected, rtol=1e-10)
    if device == "cpu" and not options:
        assert result.backend.name == ("plain" if isinstance(loss, LogCosh) else "numba")


def test_custom_smooth_loss_converges_with_automatic_lr(method, engine):
    optimum = optimize.minimize(
        lambda theta: np.mean(0.5 * (np.hypot(0.5, Z @ theta - Y) - 0.5)), np.zeros(4), tol=1e-14
    )
    result = torch_gd.fit(X, Y, loss=PseudoHuber(0.5), method=method, engine=engine)
    assert result.converged
    assert result.loss == pytest.approx(optimum.fun, rel=1e-9 if method == "batch" else 1e-4)


def test_custom_non_smooth_loss_needs_lr_and_reports_no_convergence(method):
    with pytest.raises(torch_gd.ConfigError, match="Give lr"):
        torch_gd.fit(X, Y, loss=Pinball(), method=method)
    result = torch_gd.fit(X, Y, loss=Pinball(), method=method, **EXPLICIT_LR)
    assert not result.converged
    assert "not known" in result.summary()


FIT_LOSSES_SCRIPT = """
import json, sys, torch_gd
print(json.dumps([torch_gd.fit([1, 2, 3], [2, 4, 9], method="sgd", lr=0.01, loss=name).loss for name in sys.argv[1:]]))
"""


def test_kernel_cache_distinguishes_losses():
    names = ["huber", "quantile", "mse"]
    actual = json.loads(subprocess.check_output([sys.executable, "-c", FIT_LOSSES_SCRIPT, *names]))
    expected = [
        torch_gd.fit([1, 2, 3], [2, 4, 9], method="sgd", lr=0.01, loss=name, kernel="plain").loss for name in names
    ]
    assert actual == pytest.approx(expected, rel=1e-9)


class NonNegative(Penalty):
    def value(self, theta):
        return 0 * theta.sum(0)

    def prox(self, theta, lr):
        return theta.clip(min=0)


def test_custom_penalty_reaches_constrained_optimum(method, engine):
    features = X * [1, 10, 0.1] + 3
    y = -5 + X @ [1, -1, 2] + np.sin(np.arange(60))
    bounds = [-np.inf, 0, 0, 0], np.inf
    optimum = optimize.lsq_linear(np.c_[np.ones(60), features], y, bounds, tol=1e-14, method="bvls")
    result = torch_gd.fit(features, y, penalty=NonNegative(), method=method, engine=engine)
    assert result.converged
    assert result.theta[2] == 0
    assert result.mse == pytest.approx(optimum.cost / 30, rel=1e-9 if method == "batch" else 1e-4)
    history = torch_gd.fit(X, y, penalty=NonNegative(), method=method, engine=engine, **EXPLICIT_LR).history
    assert (history.theta[:, 1:] >= 0).all()


class FactoredMatrix(Matrix):
    """X = left @ right."""

    def __init__(self, left, right):
        self.left, self.right = left, right
        self.dtype, self.device = left.dtype, left.device
        self.shape = len(left), right.shape[1]

    def take_rows(self, row_indices):
        return FactoredMatrix(self.left[row_indices], self.right)

    def to(self, dtype, device):
        return FactoredMatrix(self.left.to(device, dtype), self.right.to(device, dtype))

    def to_dense(self):
        return self.left @ self.right


@pytest.mark.parametrize("options", [{}, EXPLICIT_LR, {"l1": 0.1}], ids=str)
def test_custom_matrix_type_matches_dense_fit(options, method, engine):
    matrix = FactoredMatrix(torch.tensor(X), torch.tensor(make_regression_data(3, 2)[0]))
    actual = torch_gd.fit(matrix, Y, method=method, engine=engine, **options)
    expected = torch_gd.fit(matrix.to_dense(), Y, method=method, engine=engine, **options)
    assert_allclose(actual.predict(matrix), expected.predict(matrix.to_dense()), atol=1e-8)


def test_custom_backend_is_selected_or_reports_reason(monkeypatch):
    class CountingBackend(ReferenceBackend):
        name = "counting"
        description = "counts its plans"
        plan_count = 0

        def get_unsupported_reason(self, problem, steps):
            return None if steps and problem.loss.quadratic else "it supports only quadratic steps"

        def run_plan(self, *args):
            self.plan_count += 1
            return super().run_plan(*args)

    backend = CountingBackend()
    monkeypatch.setattr(selection, "BACKENDS", [backend, *selection.BACKENDS])
    assert str(torch_gd.fit(X, Y, method="sgd", **EXPLICIT_LR).backend) == "counting: counts its plans"
    assert backend.plan_count > 0
    description = str(torch_gd.fit(X, Y, method="sgd", loss="huber", **EXPLICIT_LR).backend)
    assert description.startswith("numba: ")
    assert "not counting: it supports only quadratic steps" in description


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "huber"},
        {"l1": 0.1},
        {"l2": "cv", "loss": "huber"},
        {"lr": 0.05, "tol": 0.01},
        {"precondition": "none"},
    ],
    ids=str,
)
def test_autograd_engine_uses_no_analytic_gradient(options, method, monkeypatch, tmp_path):
    def raise_error(*_):
        raise AssertionError("an analytic gradient was used")

    options = options | {"method": method}
    if "lr" in options and method != "batch":
        options["lr"] = 0.002
    expected = torch_gd.fit(X, Y, **options)
    monkeypatch.setattr(passes, "compute_gradient", raise_error)
    monkeypatch.setattr(Loss, "compute_weighted_derivatives", raise_error)
    result = torch_gd.fit(X, Y, engine="autograd", tensorboard=tmp_path, plots=False, **options)
    assert result.converged
    assert result.loss == pytest.approx(expected.loss, rel=1e-4)
    assert result.summary()


def test_default_fit_reports_newton_solver(cli):
    assert "Newton's" in torch_gd.fit(X, Y).summary()
    assert "Newton" not in torch_gd.fit(X, Y, lr=0.1).summary()
    Path("table.csv").write_text("x,y\n1,2\n2,5\n3,6\n")
    assert "Newton's" in cli.run("fit", "table.csv", "--target", "y", "output.plots=false")["solver"]
