"""Read these first: batch, stochastic and mini-batch descent as six literal loops.

Each minimizes the mean squared error from θ = 0. `torch_gd.fit` takes the same steps, faster.
"""

from torch_gd.textbook import autograd, manual

__all__ = ["autograd", "manual"]
