"""The loss values behind a contour plot, versus a direct NumPy evaluation."""

import numpy as np
import pytest
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.report.loss_slice import LossSlice, Plane

X, Y = make_regression_data(50)
LOSS_FUNCTIONS = {
    "mse": lambda r: r**2,
    "half_sse": lambda r: r**2,  # plotted as the MSE
    "huber": lambda r: np.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5),
    "quantile": lambda r: abs(r) / 2,
    "epsilon_insensitive": lambda r: (abs(r) - 0.1).clip(0),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.01, "loss": "half_sse"},
        {"loss": "huber"},
        {"loss": "huber", "l2": 0.3},
        {"l2": 0.3},
        {"l1": 0.2, "l2": 0.3},
        {"loss": "quantile", "l1": 0.1},
        {"loss": "epsilon_insensitive"},
    ],
    ids=str,
)
@pytest.mark.parametrize("components", [(2, 0), (1, 3)])
def test_loss_slice_matches_direct_evaluation(options, components):
    result = torch_gd.fit(X, Y, **options)
    evaluator = result.diagnostics.evaluator
    origin = result.theta.numpy() + 0.3
    for optimum in (None, evaluator.optimum):
        loss_slice = LossSlice(Plane(evaluator, components), origin, np.array([4.0, 3]), optimum)
        x, y, loss = loss_slice.evaluate_grid(np.array([-3.0, -1]), np.array([2.0, 4]))
        theta = np.tile(origin, (loss.size, 1))
        theta[:, components] = np.stack(np.meshgrid(x, y), -1).reshape(-1, 2)
        expected = LOSS_FUNCTIONS[options.get("loss", "mse")](theta @ np.c_[np.ones(50), X].T - Y).mean(1)
        penalty = options.get("l2", 0) * theta[:, 1:] ** 2 / 2 + options.get("l1", 0) * abs(theta[:, 1:])
        assert_allclose(loss.ravel(), expected + penalty.sum(1))
