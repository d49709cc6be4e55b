"""The three methods, from the gradient formula.

Over b rows, the mean squared error is Σr² / b with r = Xθ − y, and its gradient is 2Xᵀr / b. The methods
differ only in which rows those are.
"""

from typing import Any

import torch
from torch import Tensor

from torch_gd.textbook.data import convert_to_tensors


def batch(X: Any, y: Any, lr: float, epochs: int) -> Tensor:
    """Run batch gradient descent: each step uses all n rows.

    Args:
        X: the features: a tensor or an array of shape (n, d), or (n,) for one feature.
        y: the targets, of shape (n,).
        lr: the learning rate.
        epochs: the number of passes over the rows.

    Returns:
        θ at the start and after each epoch, of shape (epochs + 1, 1 + d).
    """
    X, y = convert_to_tensors(X, y)
    n, d = X.shape
    X = torch.cat([X.new_ones(n, 1), X], dim=1)  # the column of ones makes θ₀ the intercept
    theta = X.new_zeros(1 + d)
    trajectory = [theta]
    for _ in range(epochs):
        residuals = X @ theta - y
        gradient = 2 / n * X.T @ residuals
        theta = theta - lr * gradient
        trajectory.append(theta)
    return torch.stack(trajectory)


def sgd(X: Any, y: Any, lr: float, epochs: int, shuffle: bool = True) -> Tensor:
    """Like `batch`, but each step uses one row. With `shuffle`, each epoch has a new random order."""
    X, y = convert_to_tensors(X, y)
    n, d = X.shape
    X = torch.cat([X.new_ones(n, 1), X], dim=1)
    theta = X.new_zeros(1 + d)
    trajectory = [theta]
    for _ in range(epochs):
        order = torch.randperm(n) if shuffle else torch.arange(n)
        for i in order:
            residual = X[i] @ theta - y[i]
            gradient = 2 * residual * X[i]
            theta = theta - lr * gradient
        trajectory.append(theta)
    return torch.stack(trajectory)


def minibatch(X: Any, y: Any, lr: float, epochs: int, batch_size: int, shuffle: bool = True) -> Tensor:
    """Like `sgd`, but each step uses `batch_size` rows."""
    X, y = convert_to_tensors(X, y)
    n, d = X.shape
    X = torch.cat([X.new_ones(n, 1), X], dim=1)
    theta = X.new_zeros(1 + d)
    trajectory = [theta]
    for _ in range(epochs):
        order = torch.randperm(n) if shuffle else torch.arange(n)
        for indices in order.split(batch_size):  # the last batch may be short
            residuals = X[indices] @ theta - y[indices]
            gradient = 2 / len(indices) * X[indices].T @ residuals
            theta = theta - lr * gradient
        trajectory.append(theta)
    return torch.stack(trajectory)
