"""With an explicit lr, both engines and every kernel produce the iterates of the oracle."""

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data, run_reference_descent, to_float64_array
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.system.limits import ResourceLimits, use_limits

LOSSES = ["half_sse", "half_mse", "mse", "huber"]
SAMPLINGS = ["shuffle", "replacement", "sequential", [3, 0, 3, 7, 1, 2, 2]]
METHODS = [{}]
METHODS += [{"method": "sgd", "sampling": sampling} for sampling in SAMPLINGS]
METHODS += [{"method": "minibatch", "batch_size": 5, "sampling": sampling} for sampling in SAMPLINGS]
LEARNING_RATES = [
    0.001,
    {"schedule": "inverse_time", "t0": 0.05, "t1": 40},
    {"schedule": "power", "start": 0.001, "power": 0.5, "t1": 10},
    {"schedule": "cosine", "start": 0.001, "end": 0.0001},
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 2e-5)])
@pytest.mark.parametrize(("n_features", "degree"), [(1, 1), (3, 1), (2, 3)])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("options", METHODS, ids=str)
def test_engines_match_oracle_at_every_step(options, loss, n_features, degree, dtype, tolerance, device):
    X, y = make_regression_data(d=n_features)
    options = options | {"loss": loss, "degree": degree, "lr": 0.001, "epochs": 3, "device": device}
    thetas, losses = run_reference_descent(X, y, **options)
    manual, autograd = (
        torch_gd.fit(X, y, engine=engine, dtype=dtype, record="step", **options).history
        for engine in ("manual", "autograd")
    )
    magnitude = np.abs(thetas).max()
    assert manual.theta.dtype == getattr(torch, dtype)
    assert manual.theta.device.type == device
    assert_allclose(
        to_float64_array(manual.theta), to_float64_array(autograd.theta), rtol=0, atol=tolerance * magnitude
    )
    for history in (manual, autograd):
        assert_allclose(to_float64_array(history.theta), thetas, rtol=0, atol=tolerance * magnitude)
        assert_allclose(to_float64_array(history.loss), losses, rtol=tolerance)


@st.composite
def draw_run(draw):
    n, d = draw(st.integers(8, 40)), draw(st.integers(1, 3))
    X, y = make_regression_data(n, d, draw(st.integers(0, 1000)))
    options = dict(draw(st.sampled_from(METHODS)))
    optional = {
        "loss": st.sampled_from(LOSSES),
        "degree": st.just(2),
        "intercept": st.just(False),
        "momentum": st.sampled_from([0.3, 0.8]),
        "l2": st.sampled_from([0.1, 3.0]),
        "sample_weight": st.just(np.random.default_rng(n).integers(0, 4, n) + np.eye(n)[0]),
        "precondition": st.just("standardize"),
        "seed": st.integers(0, 2**40),
    }
    if options:
        optional["average"] = st.sampled_from([True, 1, 2])
    if "batch_size" in options:
        optional |= {"batch_size": st.integers(1, 50), "steps_per_batch": st.integers(2, 3)}
    required = {"lr": st.sampled_from(LEARNING_RATES), "epochs": st.integers(1, 4 if options else 12)}
    options |= draw(st.fixed_dictionaries(required, optional=optional))
    if options.get("loss") == "huber":
        options["huber_delta"] = 0.6
    if "momentum" in options:
        options["nesterov"] = draw(st.booleans())
    if "degree" not in options and draw(st.booleans()):
        options["init"] = [0.5] * (d + options.get("intercept", True))
    return X, y, options


@settings(max_examples=250)
@given(draw_run())
def test_random_options_match_oracle(device, run):
    X, y, options = run
    thetas, losses = run_reference_descent(X, y, device=device, **options)
    for implementation in ({"engine": "autograd"}, {}, {"kernel": "plain"}, {"kernel": "scan"}):
        record = "epoch" if implementation.get("kernel") == "scan" else "step"
        history = torch_gd.fit(X, y, record=record, device=device, **options, **implementation).history
        steps = history.step.cpu().numpy()
        assert steps[-1] == len(thetas) - 1
        assert_allclose(to_float64_array(history.theta), thetas[steps], rtol=0, atol=1e-10 * np.abs(thetas).max())
        assert_allclose(to_float64_array(history.loss), losses[steps], rtol=1e-10)


@pytest.mark.parametrize("options", [{}, {"l2": 0.2, "degree": 2}, {"loss": "huber"}, {"lr": 0.01, "epochs": 5}])
def test_engines_agree_on_whitened_features(method, options, device):
    X, y = make_regression_data(40)
    options = options | {"method": method, "precondition": "whiten", "sample_weight": 1 + np.arange(40) % 3}
    manual, autograd = (
        to_float64_array(torch_gd.fit(X * [1, 100, 0.01], y, engine=engine, device=device, **options).history.theta)
        for engine in ("manual", "autograd")
    )
    common_length = min(len(manual), len(autograd))  # the last epoch depends on rounding error
    assert_allclose(manual[:common_length], autograd[:common_length], rtol=1e-8)
    assert_allclose(manual[-1], autograd[-1], rtol=1e-8)


def test_autograd_is_used_only_by_autograd_engine(method, monkeypatch):
    calls = set()

    def record_calls(owner, name):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            calls.add(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, wrapper)

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer replaces `SGD.step` with a wrapper
    for target in [
        (torch.Tensor, "backward"),
        (torch.optim.SGD, "step"),
        (torch.utils.data.DataLoader, "__iter__"),
    ]:
        record_calls(*target)
    for lr in (0.01, "auto"):
        calls.clear()
        torch_gd.fit(*make_regression_data(), method=method, lr=lr)
        assert not calls
        torch_gd.fit(*make_regression_data(), method=method, lr=lr, engine="autograd")
        assert calls == {"backward", "step", "__iter__"}


def test_history_is_bounded_and_keeps_first_and_last_points():
    options = {"method": "sgd", "lr": 0.01, "epochs": 301}
    for record in ("epoch", "step"):
        full = torch_gd.fit(*make_regression_data(), record=record, **options).history
        with use_limits(ResourceLimits(max_history_rows=64)):
            thinned = torch_gd.fit(*make_regression_data(), record=record, **options).history
        indices = getattr(thinned, record).long()
        assert 32 < len(thinned) <= 66
        assert indices[0] == 0
        assert indices[-1] == len(full) - 1
        assert torch.equal(thinned.theta, full.theta[indices])
        assert_allclose(thinned.loss, full.loss[indices], rtol=1e-11)


def test_random_init_is_small_and_depends_on_seed(engine):
    def get_initial_theta(seed):
        return torch_gd.fit(*make_regression_data(), engine=engine, lr=0.1, init="random", seed=seed).history.theta[0]

    theta = get_initial_theta(1)
    assert torch.equal(theta, get_initial_theta(1))
    assert not torch.equal(theta, get_initial_theta(2))
    assert 0 < theta.abs().max() < 0.1


@pytest.mark.parametrize("loss", ["half_mse", "half_sse"])
def test_autograd_gradient_includes_ridge_penalty_once_across_chunks(loss, small_io_blocks):
    X, y = make_regression_data(100)
    options = {"loss": loss, "l2": 3.0, "lr": 0.001, "epochs": 3}
    thetas, _ = run_reference_descent(X, y, **options)
    result = torch_gd.fit(X, y, engine="autograd", **options)
    assert len(result.diagnostics.evaluator.dataset.get_chunk_ranges()) > 1
    assert_allclose(to_float64_array(result.history.theta), thetas, rtol=1e-10)
