"""A custom module, loss function, optimizer and feature map."""

import copy

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from torch import nn

import torch_gd

X, Y = map(torch.tensor, make_regression_data(40))
AUTOGRAD_OPTIONS = {"engine": "autograd", "lr": 0.05}


@pytest.mark.parametrize(
    ("name", "optimizer_class", "optimizer_kwargs"),
    [("adam", torch.optim.Adam, {"betas": [0.8, 0.9]}), ("LBFGS", torch.optim.LBFGS, {"max_iter": 3})],
)
@pytest.mark.parametrize("batch_size", [8, 40])
def test_custom_module_loss_and_optimizer_match_torch_loop(name, optimizer_class, optimizer_kwargs, batch_size):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    initial_module, expected_module = copy.deepcopy(module), copy.deepcopy(module)
    loss = nn.SmoothL1Loss()
    options = AUTOGRAD_OPTIONS | {"optimizer": {"name": name} | optimizer_kwargs, "epochs": 3}
    if batch_size < len(X):
        options |= {"method": "minibatch", "batch_size": batch_size, "sampling": "sequential"}
    result = torch_gd.fit(X, Y, module=module, loss=loss, **options)

    optimizer = optimizer_class(expected_module.parameters(), 0.05, **optimizer_kwargs)
    for batch_X, batch_y in list(zip(X.split(batch_size), Y.split(batch_size), strict=True)) * 3:

        def compute_loss(batch_X=batch_X, batch_y=batch_y):
            optimizer.zero_grad()
            batch_loss = loss(expected_module(batch_X)[:, 0], batch_y)
            batch_loss.backward()
            return batch_loss

        optimizer.step(compute_loss)
    assert_allclose(result.predict(X), expected_module(X)[:, 0].detach(), atol=1e-10)
    assert result.loss == pytest.approx(loss(expected_module(X)[:, 0], Y).item())
    assert torch.equal(module(X), initial_module(X))
    assert "0.weight[0]" in result.summary()


def test_dropout_depends_on_seed_and_preserves_global_rng_state():
    module = nn.Sequential(nn.Dropout(), nn.Linear(3, 1))
    rng_state = torch.get_rng_state()
    result, same_seed, other_seed = (
        torch_gd.fit(X, Y, module=module, seed=seed, epochs=5, **AUTOGRAD_OPTIONS) for seed in (0, 0, 1)
    )
    assert torch.equal(result.theta, same_seed.theta)
    assert not torch.equal(result.theta, other_seed.theta)
    assert result.loss == pytest.approx((result.predict(X) - Y).square().mean().item())
    assert torch.equal(rng_state, torch.get_rng_state())


def test_feature_map_applies_to_training_and_prediction(method, engine):
    def compute_features(X):
        return torch.cat([X.sin(), X.cos()], 1)

    x = torch.linspace(0, 6, 50, dtype=torch.float64)
    result = torch_gd.fit(x, 1 + 2 * x.sin() - x.cos(), feature_map=compute_features, method=method, engine=engine)
    assert_allclose(result.theta, [1, 2, -1], rtol=1e-4)
    assert_allclose(result.predict([np.pi]), [2], rtol=1e-4)


@pytest.mark.parametrize(
    "feature_map",
    [lambda X: X - X.mean(0), lambda X: X / X.abs().max(), lambda X: X.cumsum(0), lambda X: X + torch.rand_like(X)],
    ids=["centering", "scaling", "cumulative sum", "random noise"],
)
def test_feature_map_that_is_not_row_wise_raises_config_error(feature_map):
    with pytest.raises(torch_gd.ConfigError, match="other rows"):
        torch_gd.fit(*make_regression_data(5000), feature_map=feature_map)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"module": nn.Linear(3, 1), "lr": 0.1}, "engine=autograd"),
        ({"loss": nn.L1Loss(), "engine": "autograd"}, "Give lr"),
        ({"loss": nn.L1Loss(reduction="none"), **AUTOGRAD_OPTIONS}, "one number"),
        ({"loss": nn.L1Loss(), "sample_weight": Y.abs(), **AUTOGRAD_OPTIONS}, "sample_weight"),
        ({"module": nn.Linear(3, 1), "degree": 2, **AUTOGRAD_OPTIONS}, "degree"),
        ({"module": nn.Linear(3, 1), "l2": 1, **AUTOGRAD_OPTIONS}, "weight_decay"),
        ({"module": nn.Linear(3, 2), **AUTOGRAD_OPTIONS}, "one value per row"),
        ({"optimizer": "Adam", "lr": 0.1}, "engine=autograd"),
        ({"optimizer": "Adamm", **AUTOGRAD_OPTIONS}, "Did you mean Adam"),
        ({"optimizer": "os.system", **AUTOGRAD_OPTIONS}, "does not have"),
        ({"optimizer": "Adam", "momentum": 0.5, **AUTOGRAD_OPTIONS}, "momentum"),
        ({"optimizer": "SparseAdam", **AUTOGRAD_OPTIONS}, "cannot run"),
        ({"feature_map": torch.sum}, "feature_map must"),
    ],
)
def test_unsupported_customization_raises_descriptive_error(options, expected_message):
    with pytest.raises(torch_gd.TorchGDError, match=expected_message):
        torch_gd.fit(X, Y, **options)
