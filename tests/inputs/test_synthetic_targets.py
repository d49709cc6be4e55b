"""Synthetic targets for generalized linear models."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from scipy import special, stats

from torch_gd import ConfigError
from torch_gd.config.data import Synthetic
from torch_gd.inputs import synthetic
from torch_gd.system.devices import CPU, to_host


def generate_rows(device="cpu", **settings):
    """Return the true linear predictor and the targets."""
    settings = Synthetic(**{"rows": 20_000, "features": 3} | settings)
    with nullcontext() if device == "cpu" else mock_cuda():
        X, y, _ = synthetic.generate_dataset(settings, torch.float32, torch.device(device)).read_rows(0, settings.rows)
        X, y = to_host(X.values), to_host(y)[:, 0]
    return np.c_[np.ones(len(X)), X] @ synthetic.generate_true_theta(settings), y


@pytest.mark.parametrize("device_name", ["cpu", "cuda:0"], ids=["host", "mock"])
@pytest.mark.parametrize("target", ["logistic", "softmax", "poisson", "gamma"])
def test_targets_follow_requested_distribution(target, device_name):
    z, y = generate_rows(device_name, target=target)
    if target == "softmax":
        cumulative = np.pad(special.softmax(z, 1).cumsum(1), ((0, 0), (1, 0)))
        low, high = (cumulative[np.arange(len(y)), y.astype(int) + offset] for offset in (0, 1))
    elif target == "gamma":
        low = high = stats.gamma(2, scale=np.exp(z) / 2).cdf(y)
    else:
        distribution = stats.poisson(np.exp(z)) if target == "poisson" else stats.bernoulli(special.expit(z))
        low, high = distribution.cdf(y - 1), distribution.cdf(y)
    quantiles = np.random.default_rng(0).uniform(low, high)
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(quantiles, z.reshape(len(z), -1)[:, 0])[0, 1]) < 0.03


def test_poisson_quantiles_are_exact_from_tiny_to_large_means():
    mean, normal = np.meshgrid(np.geomspace(1e-12, 1e6, 40), np.linspace(-5.5, 5.5, 40))
    actual = synthetic._invert_poisson_cdf(torch.tensor(mean), torch.tensor(normal))
    assert np.array_equal(actual, stats.poisson.ppf(special.ndtr(normal), mean))


def test_default_theta_keeps_counts_moderate_for_wide_range():
    z, y = generate_rows(target="poisson", features=50, range=[0, 1000], rows=100)
    assert np.abs(z).max() < 5
    assert y.max() > 0


def test_overflowing_mean_raises_config_error():
    with pytest.raises(ConfigError, match="target=gamma has a linear predictor of magnitude 100"):
        generate_rows(target="gamma", features=1, theta=[100, 0])


def test_softmax_theta_needs_value_per_class():
    settings = Synthetic(target="softmax", classes=2, theta=[1, 3, 0, 4])
    assert synthetic.generate_true_theta(settings).tolist() == [[-1, 1], [-2, 2]]
    assert synthetic.get_classes(settings) == (0, 1)
    with pytest.raises(ConfigError, match="need 6, intercept first, with classes=3 values per term"):
        synthetic.generate_dataset(Synthetic(target="softmax", theta=[1, 2]), torch.float32, CPU)
