"""Baseline implementations, each with its fastest settings. All return θ, with the intercept first."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from sklearn import config_context
from sklearn.linear_model import SGDRegressor
from torch.utils.data import DataLoader, TensorDataset

RNG = np.random.default_rng()


def fit_estimator(model: Any, X: Any, y: Any) -> Any:
    with config_context(assume_finite=True):
        model.fit(X, y)
    return np.r_[model.intercept_, model.coef_]


def fit_sgd_regressor(X: Any, y: Any, lr: float, epochs: int) -> Any:
    return fit_estimator(SGDRegressor(penalty=None, learning_rate="constant", eta0=lr, max_iter=epochs, tol=None), X, y)


def _compute_gram(X: Any, y: Any) -> tuple[Any, Any]:
    """Return XᵀX and Xᵀy for X with an implicit first column of ones."""
    ones = np.ones(len(X), X.dtype)
    column_sums = ones @ X
    return np.block([[len(X), column_sums], [column_sums[:, None], X.T @ X]]), np.r_[y.sum(), y @ X]


def solve_normal_equations(X: Any, y: Any) -> Any:
    return np.linalg.solve(*_compute_gram(X, y))


def fit_numpy_gram(X: Any, y: Any, lr: float, epochs: int) -> Any:
    gram, right_hand_side = _compute_gram(X, y)
    theta = np.zeros(len(right_hand_side))
    for _ in range(epochs):
        theta -= lr / len(X) * (gram @ theta - right_hand_side)
    return theta


@cache
def _compile_jax_epoch(batch_size: int) -> Any:
    import jax

    @jax.jit
    def run_epoch(theta: Any, X: Any, y: Any, batches: Any, lr: float) -> Any:
        def take_step(theta: Any, row_indices: Any) -> Any:
            x = X.at[row_indices].get(mode="promise_in_bounds")
            residuals = x @ theta[1] + theta[0] - y.at[row_indices].get(mode="promise_in_bounds")
            gradient_sum = residuals @ x if batch_size > 1 else residuals * x
            return (theta[0] - lr * residuals.mean(), theta[1] - lr / batch_size * gradient_sum), None

        return jax.lax.scan(take_step, theta, batches)[0]

    return run_epoch


def make_jax_scan(X: Any, y: Any, batch_size: int, lr: float, epochs: int) -> Callable[[], Any]:
    """Return the call to time, which excludes the conversion of X and y. NumPy shuffles faster than JAX on a CPU."""
    import jax.numpy as jnp

    X, y = jnp.asarray(X), jnp.asarray(y)

    def fit_model() -> Any:
        theta = jnp.zeros(()), jnp.zeros(X.shape[1])
        order = np.arange(len(X))
        for _ in range(epochs):
            RNG.shuffle(order)
            batches = order[: len(X) // batch_size * batch_size].astype(np.int32)
            if batch_size > 1:
                batches = batches.reshape(-1, batch_size)
            theta = _compile_jax_epoch(batch_size)(theta, X, y, batches, lr)
        return np.r_[theta[0], theta[1]]

    return fit_model


def fit_numpy_batch(X: Any, y: Any, lr: float, epochs: int) -> Any:
    intercept, coefficients = X.dtype.type(0), np.zeros(X.shape[1], X.dtype)
    for _ in range(epochs):
        residuals = X @ coefficients + intercept - y
        intercept = intercept - lr * residuals.mean()
        coefficients = coefficients - lr / len(X) * (residuals @ X)
    return np.r_[intercept, coefficients]


def fit_numpy_noisy_line(x: Any, y: Any) -> list[Any]:
    """Return the θ of batch descent, SGD and mini-batch descent, with the settings of configs/noisy_line.yaml."""
    n_samples = len(x)
    X = np.c_[np.ones(n_samples), x]
    batch_theta, sgd_theta, minibatch_theta = np.array([[0.0, 0], [2, 0], [0, 2]])
    for _ in range(500):
        batch_theta = batch_theta - 0.1 / n_samples * ((X @ batch_theta - y) @ X)
    for step, i in enumerate(RNG.integers(n_samples, size=100 * n_samples).tolist()):
        sgd_theta = sgd_theta - 10 / (step + 20) * (X[i] @ sgd_theta - y[i]) * X[i]
    for epoch in range(100):
        order = RNG.permutation(n_samples)
        shuffled_X, shuffled_y = X[order], y[order]
        for i in range(0, n_samples, 4):
            batch_X = shuffled_X[i : i + 4]
            gradient_sum = (batch_X @ minibatch_theta - shuffled_y[i : i + 4]) @ batch_X
            minibatch_theta = minibatch_theta - 10 / (epoch * n_samples + i + 20) / 4 * gradient_sum
    return [batch_theta, sgd_theta, minibatch_theta]


def fit_torch_loop(X: Any, y: Any, batch_size: int, lr: float, epochs: int) -> Any:
    model = torch.nn.Linear(X.shape[1], 1)
    optimizer = torch.optim.SGD(model.parameters(), lr / 2)
    loader = DataLoader(TensorDataset(torch.from_numpy(X), torch.from_numpy(y)[:, None]), batch_size, shuffle=True)
    for _ in range(epochs):
        for batch_X, batch_y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch_X), batch_y).backward()
            optimizer.step()
    return torch.cat([model.bias, model.weight[0]]).detach().numpy()
