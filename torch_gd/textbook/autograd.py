"""The three methods in idiomatic PyTorch: a module predicts, `backward` computes the gradient, an optimizer steps.

The loops differ only in the batch size of the `DataLoader`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from torch_gd.model.hypotheses import Linear
from torch_gd.model.losses import mse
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
    model = Linear(X.shape[1]).to(X)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    loader = DataLoader(TensorDataset(X, y), batch_size=len(X))
    trajectory = [model.theta]
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()  # `backward` accumulates into the previous gradient
            loss = mse(model(inputs), targets)
            loss.backward()
            optimizer.step()  # θ ← θ − lr·gradient
        trajectory.append(model.theta)
    return torch.stack(trajectory)


def sgd(X: Any, y: Any, lr: float, epochs: int, shuffle: bool = True) -> Tensor:
    """Like `batch`, but each step uses one row. With `shuffle`, each epoch has a new random order."""
    X, y = convert_to_tensors(X, y)
    model = Linear(X.shape[1]).to(X)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    loader = DataLoader(TensorDataset(X, y), batch_size=1, shuffle=shuffle)
    trajectory = [model.theta]
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = mse(model(inputs), targets)
            loss.backward()
            optimizer.step()
        trajectory.append(model.theta)
    return torch.stack(trajectory)


def minibatch(X: Any, y: Any, lr: float, epochs: int, batch_size: int, shuffle: bool = True) -> Tensor:
    """Like `sgd`, but each step uses `batch_size` rows."""
    X, y = convert_to_tensors(X, y)
    model = Linear(X.shape[1]).to(X)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    loader = DataLoader(TensorDataset(X, y), batch_size=batch_size, shuffle=shuffle)
    trajectory = [model.theta]
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = mse(model(inputs), targets)
            loss.backward()
            optimizer.step()
        trajectory.append(model.theta)
    return torch.stack(trajectory)
