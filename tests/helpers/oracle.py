"""Unoptimized reference implementations. They share only the random row order with torch_gd."""

import math
from fractions import Fraction

import numpy as np
import torch
from sklearn.preprocessing import PolynomialFeatures

from torch_gd.model.orders import draw_row_order


def to_float64_array(values):
    """Return `values` as a float64 NumPy array, from any device."""
    return torch.as_tensor(values, dtype=torch.float64).cpu().numpy()


def make_regression_data(n=23, d=3, seed=0, noise=1.0):
    """Return standard normal X of shape (n, d), and a linear target with intercept 1 and Gaussian noise."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, 1 + X @ rng.normal(size=d) + noise * rng.normal(size=n)


def compute_lr(lr, rows_drawn, total_rows):
    """Return the learning rate after `rows_drawn` of `total_rows`. `lr` is a number, a schedule or a function."""
    match lr:
        case {"schedule": "inverse_time", "t0": t0, "t1": t1}:
            return t0 / (rows_drawn + t1)
        case {"schedule": "power", "start": start, "power": power, "t1": t1}:
            return start * (t1 / (rows_drawn + t1)) ** power
        case {"schedule": "cosine", "start": start, "end": end}:
            return end + (start - end) * math.cos(math.pi * rows_drawn / total_rows / 2) ** 2
    return lr(rows_drawn) if callable(lr) else lr


def run_reference_descent(X, y, *, lr, epochs, method="batch", loss="mse", degree=1, intercept=True, **options):
    """Run gradient descent row by row. Return θ after every step, and the objective over all rows at each."""
    options = {"sampling": "shuffle", "batch_size": 32, "steps_per_batch": 1, "momentum": 0, "l2": 0} | options
    Z = PolynomialFeatures(degree, include_bias=intercept).fit_transform(np.reshape(X, (len(X), -1)))
    y = np.asarray(y, float)
    n_samples, n_params = Z.shape
    weight = np.asarray(options.get("sample_weight", np.ones(n_samples)), float)
    if loss != "half_sse":
        weight = weight / weight.mean()
    delta = options.get("huber_delta", 1) if loss == "huber" else np.inf
    l2 = np.full(n_params, float(options["l2"]))
    l2[: int(intercept)] = 0

    # Descent on standardized columns is descent on θ with the gradient multiplied by T Tᵀ.
    T = np.eye(n_params)
    if options.get("precondition") == "standardize":
        mean = np.average(Z, 0, weight) * intercept
        std = np.sqrt(np.average((Z - mean) ** 2, 0, weight))
        for j in range(int(intercept), n_params):
            T[0, j] -= mean[j] / std[j]
            T[j, j] = 1 / std[j]

    def get_loss_scale(row_count):
        return {"half_sse": 1, "mse": 2 / row_count}.get(loss, 1 / row_count)

    def compute_objective(theta):
        residual = np.abs(Z @ theta - y)
        clipped = np.minimum(residual, delta)
        return get_loss_scale(n_samples) * weight @ (clipped * (residual - clipped / 2)) + l2 @ theta**2 / 2

    def get_row_order(epoch):
        sampling = "sequential" if method == "batch" else options["sampling"]
        if sampling in ("shuffle", "replacement"):
            device = torch.device(options.get("device", "cpu"))
            seed = options.get("seed", 0)
            return draw_row_order(sampling, n_samples, seed, range(epoch, epoch + 1), device)[0].tolist()
        return list(range(n_samples)) if sampling == "sequential" else sampling

    batch_size = {"batch": n_samples, "sgd": 1}.get(method, options["batch_size"])
    average = options.get("average", False)
    theta = np.array(options.get("init", np.zeros(n_params)), float)
    velocity, rows_drawn = 0, 0
    iterates, averaged_iterates = [theta], []
    for epoch in range(epochs):
        row_order = get_row_order(epoch)
        for start in range(0, len(row_order), batch_size):
            batch = row_order[start : start + batch_size]
            penalty_scale = len(batch) / n_samples if loss == "half_sse" else 1
            for _ in range(options["steps_per_batch"]):
                gradient = sum(weight[i] * np.clip(Z[i] @ theta - y[i], -delta, delta) * Z[i] for i in batch)
                gradient = get_loss_scale(len(batch)) * gradient + l2 * theta * penalty_scale
                velocity = options["momentum"] * velocity + gradient
                direction = gradient + options["momentum"] * velocity if options.get("nesterov") else velocity
                theta = theta - compute_lr(lr, rows_drawn, epochs * len(row_order)) * T @ T.T @ direction
                if average is not False and epoch >= (0 if average is True else average):
                    averaged_iterates.append(theta)
                iterates.append(np.mean(averaged_iterates, 0) if averaged_iterates else theta)
            rows_drawn += len(batch)
    return np.array(iterates), np.array([compute_objective(theta) for theta in iterates])


def to_fractions(values):
    """Return `values` as an object array of exact fractions."""
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, float))


def solve_least_squares(Z, y):
    """Return the exact θ and MSE for arrays of fractions. Linearly dependent columns get the coefficient 0."""
    system = np.c_[Z.T @ Z, Z.T @ y]
    for j in range(len(system)):
        if system[j, j]:
            system[j] /= system[j, j]
            for i in set(range(len(system))) - {j}:
                system[i] -= system[i, j] * system[j]
    theta = system[:, -1]
    return theta, np.sum((Z @ theta - y) ** 2) / len(y)


def compute_exact_suboptimality(theta, X, y):
    """Return the exact (MSE of `theta` − optimal MSE) / optimal MSE. If the optimum is 0, divide by y's variance."""
    Z, y = to_fractions(np.c_[np.ones(len(X)), X]), to_fractions(y)
    optimal_mse = solve_least_squares(Z, y)[1]
    mse = np.sum((Z @ to_fractions(to_float64_array(theta)) - y) ** 2) / len(y)
    return float((mse - optimal_mse) / (optimal_mse or np.sum((y - y.sum() / len(y)) ** 2) / len(y) or 1))
