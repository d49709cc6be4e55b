"""Logistic, softmax, Poisson and gamma regression: the formulas, the kernels and the solvers."""

import warnings

import numpy as np
import pytest
import torch
from helpers.high_precision_glm import GLM_LOSSES, compute_glm_suboptimality
from numpy.testing import assert_allclose
from scipy import sparse, special

import torch_gd
from torch_gd.model.losses import Gamma, Logistic, Poisson, Softmax


def make_glm_data(loss, row_count=120, column_count=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < 0.6)
    X[:, 0] += X[:, 1] + 1
    z = X @ rng.normal(size=(column_count, 3)) / np.sqrt(column_count)
    y = {
        "logistic": rng.random(row_count) < special.expit(z[:, 0]),
        "softmax": np.argmax(z + rng.gumbel(size=z.shape), 1),
        "poisson": rng.poisson(np.exp(z[:, 0])),
        "gamma": rng.gamma(4, np.exp(z[:, 0]) / 4),
    }[loss]
    return X, y


@pytest.mark.parametrize("loss", [Logistic(), Softmax(3), Poisson(), Gamma()], ids=repr)
def test_derivatives_match_autograd(loss):
    z = torch.tensor([[0.0, 1.5, -2.0], [3.0, -0.5, 0.0], [-1.0, 0.0, 0.2]], dtype=torch.float64, requires_grad=True)
    y = z.new_tensor([[1.0], [0.5 if isinstance(loss, Gamma) else 0.0], [1.0]])
    (derivatives,) = torch.autograd.grad(loss.sum_values(z, y).sum(), z)
    assert_allclose(loss.compute_weighted_derivatives(z, y).detach(), derivatives, rtol=1e-13)
    step = 1e-6 * z.new_tensor([1.0, 0.0, 0.0])
    difference = loss.compute_weighted_derivatives(z + step, y) - loss.compute_weighted_derivatives(z - step, y)
    assert_allclose(loss.compute_curvatures(z, y)[:, 0].detach(), difference[:, 0].detach() / 2e-6, rtol=1e-8)


def test_values_match_torch_and_scipy():
    z, labels = torch.tensor([[0.3, -1.0, 2.0], [1.0, 0.0, -4.0]], dtype=torch.float64), torch.tensor([1, 0])
    y = labels.double()
    assert_allclose(Softmax(3)(z, y), torch.nn.functional.cross_entropy(z, labels))
    assert_allclose(Logistic()(z[:, 0], y), torch.nn.functional.binary_cross_entropy_with_logits(z[:, 0], y))
    assert_allclose(Poisson()(z[:, 0], 3 * y), special.kl_div(3 * y.numpy(), z[:, 0].exp().numpy()).mean())
    assert_allclose(Gamma()(z[:, 0], y + 2), special.kl_div(1, (y + 2).numpy() / z[:, 0].exp().numpy()).mean())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_extreme_predictions_do_not_overflow(loss, dtype, method, engine):
    init = [0, 1e4] if loss == "logistic" else [[0, 0], [0, 1e4]]
    options = {"loss": loss, "init": init, "lr": 1e-3, "epochs": 1, "dtype": dtype}
    result = torch_gd.fit([-1, 1, 2, -3], [0, 1, 0, 1], method=method, engine=engine, **options)
    assert result.loss == pytest.approx(5e4 / 4, rel=1e-5)


@pytest.mark.parametrize("loss", GLM_LOSSES)
@pytest.mark.parametrize(
    "options",
    [{"l1": 0.01, "l2": 0.1}, {"l2": 0.1, "average": True}, {"momentum": 0.5, "precondition": "standardize"}],
    ids=["elastic net", "average", "momentum"],
)
def test_engines_and_back_ends_agree(loss, options, method, device, compiled_passes):
    X, y = make_glm_data(loss, row_count=37)
    options = options | {"loss": loss, "method": method, "lr": 0.01, "epochs": 3, "device": device}
    options |= {"sample_weight": np.arange(37) % 3} | ({"batch_size": 8} if method == "minibatch" else {})
    if method == "batch":
        options.pop("average", None)
    expected = torch_gd.fit(X, y, engine="autograd", **options).history
    for features, kernel in ((X, "auto"), (X, "plain"), (sparse.csr_array(X), "auto")):
        actual = torch_gd.fit(features, y, kernel=kernel, **options).history
        assert_allclose(actual.theta.cpu(), expected.theta.cpu(), atol=1e-11)
        assert_allclose(actual.loss.cpu(), expected.loss.cpu(), rtol=1e-11)


@pytest.mark.parametrize(("convert", "expected"), [(np.asarray, "numba"), (sparse.csr_array, "numba-sparse")])
def test_softmax_sgd_is_compiled(convert, expected):
    X, y = make_glm_data("softmax")
    assert torch_gd.fit(convert(X), y, loss="softmax", method="sgd", lr=0.01, epochs=1).backend.name == expected


@pytest.mark.parametrize("loss", GLM_LOSSES)
@pytest.mark.parametrize("penalty", [{}, {"l2": 0.01}, {"l1": 0.02}], ids=["none", "l2", "l1"])
def test_first_order_steps_reach_optimum_of_newton_steps(loss, penalty, set_limits):
    X, y = make_glm_data(loss, row_count=300, column_count=8)
    expected = torch_gd.fit(X, y, loss=loss, **penalty)
    assert "Newton" in expected.solver
    set_limits(max_working_set=0, max_whitened_columns=0)
    actual = torch_gd.fit(sparse.csr_array(X), y, loss=loss, **penalty)
    assert actual.solver == ("OWL-QN steps" if "l1" in penalty else "L-BFGS steps")
    assert actual.converged
    assert actual.loss == pytest.approx(expected.loss, rel=1e-9)
    assert torch.equal(actual.theta == 0, expected.theta == 0)


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_weights_equal_repeated_rows(loss, engine):
    X, y = make_glm_data(loss)
    counts = np.arange(len(y)) % 3
    expected = torch_gd.fit(X.repeat(counts, 0), y.repeat(counts), loss=loss, l2=0.01).theta
    assert_allclose(
        torch_gd.fit(X, y, sample_weight=counts, loss=loss, l2=0.01, engine=engine).theta, expected, atol=1e-8
    )


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_rare_level_outside_sample_is_certified(loss):
    X, y = make_glm_data(loss, row_count=9000)
    X[:, 3] = (np.arange(9000) >= 100) & (np.arange(9000) < 160)
    assert torch_gd.fit(X, y, loss=loss).converged


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_polynomial_equals_expanded_columns(loss):
    X, y = make_glm_data(loss, column_count=2)
    x = X[:, 0]
    expected = torch_gd.fit(np.c_[x, x**2], y, loss=loss).theta
    assert_allclose(torch_gd.fit(x, y, loss=loss, degree=2).theta, expected, atol=1e-8)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_each_target_equals_its_own_fit(loss, method):
    X, y = make_glm_data(loss)
    Y = np.c_[y, 1000 * make_glm_data(loss, seed=1)[1]]
    result = torch_gd.fit(X, Y, loss=loss, l2=[0.1, 0.001], method=method)
    expected = [torch_gd.fit(X, Y[:, j], loss=loss, l2=l2).theta for j, l2 in enumerate([0.1, 0.001])]
    assert result.converged
    assert_allclose(result.theta, torch.stack(expected, 1), atol=1e-8 if method == "batch" else 0.05)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_data_on_the_model_is_recovered(loss, scale):
    x = np.linspace(0, 3000, 20)
    result = torch_gd.fit(x, scale * np.exp(x / 500), loss=loss)
    assert result.converged
    assert_allclose(result.theta, [np.log(scale), 1 / 500], atol=1e-10)


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_float32_data_gives_float32_theta(loss):
    X, y = make_glm_data(loss)
    result = torch_gd.fit(X.astype(np.float32), y, loss=loss)
    assert result.converged
    assert result.theta.dtype == torch.float32


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_separable_classes_end_quickly_with_usable_model(loss, method):
    X, _ = make_glm_data(loss)
    y = X[:, 0] + np.sign(X[:, 0] - 1) / 5 > 1
    X[:, 0] += y / 2
    with pytest.warns(torch_gd.ConvergenceWarning, match="separate the classes.*l2"):
        result = torch_gd.fit(X, y, loss=loss, method=method)
    assert not result.converged
    assert result.epochs <= 200
    assert result.evaluate(X, y)["accuracy"] == 1


@pytest.mark.parametrize("loss", ["logistic", "softmax", "poisson"])
@pytest.mark.parametrize("row_count", [200, 6000])
def test_level_with_one_outcome_is_reported_as_separation(loss, row_count):
    X, y = make_glm_data(loss, row_count)
    level = (y == 0) & (np.arange(row_count) % 7 == 0)
    with pytest.warns(torch_gd.ConvergenceWarning, match="separate.*l2"):
        result = torch_gd.fit(np.c_[X, level], y, loss=loss)
    assert result.epochs < 100
    assert result.loss == pytest.approx(torch_gd.fit(X[~level], y[~level], loss=loss).loss * (~level).mean(), rel=1e-8)
    assert torch_gd.fit(np.c_[X, level], y, loss=loss, l2=1e-3).converged


@pytest.mark.parametrize(
    ("loss", "value", "expected_message"),
    [("poisson", -1.5, "loss=poisson needs y ≥ 0, but y is -1.5 in row 2"), ("gamma", 0, "loss=gamma needs y > 0")],
)
def test_target_outside_domain_raises(loss, value, expected_message):
    with pytest.raises(torch_gd.DataError, match=expected_message):
        torch_gd.fit([1, 2, 3], [1, 2, value], loss=loss)
    with pytest.raises(torch_gd.DataError, match=f"In validation_data, {expected_message}"):
        torch_gd.fit([1, 2, 3], [1, 2, 3], loss=loss, validation_data=([1, 2, 3], [1, 2, value]))


@pytest.mark.parametrize("loss", GLM_LOSSES)
@pytest.mark.parametrize("penalty", [{"l2": 0.01}, {"l1": 0.01}], ids=["l2", "l1"])
def test_resumed_run_is_bit_identical(loss, penalty, tmp_path):
    X, y = make_glm_data(loss)
    for method in ("batch", "minibatch"):
        options = {"loss": loss, "method": method, "plots": False, "output_directory": tmp_path / method} | penalty
        torch_gd.fit(X, y, callbacks=[lambda event: event.epoch == 2], **options)
        resumed = torch_gd.fit(X, y, resume=True, **options)
        assert torch.equal(resumed.theta, torch_gd.fit(X, y, loss=loss, method=method, **penalty).theta)


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_streamed_rows_give_same_optimum(loss, small_io_blocks, set_limits):
    X, y = make_glm_data(loss, row_count=400)
    expected = torch_gd.fit(X, y, loss=loss).theta
    set_limits(max_loader_bytes=0)
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    assert_allclose(torch_gd.fit(torch.utils.data.DataLoader(dataset, 50), loss=loss).theta, expected, atol=1e-8)


def test_softmax_trains_custom_module():
    X, y = make_glm_data("softmax")
    module = torch.nn.Linear(4, 3)
    torch.nn.init.zeros_(module.weight)
    torch.nn.init.zeros_(module.bias)
    options = {"loss": "softmax", "lr": 0.1, "epochs": 5}
    actual = torch_gd.fit(X, y, module=module, engine="autograd", **options)
    assert_allclose(actual.predict_proba(X), torch_gd.fit(X, y, **options).predict_proba(X), atol=1e-12)


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_high_precision_reference_detects_suboptimal_theta(loss):
    X, y = make_glm_data(loss, row_count=30, column_count=2)
    with warnings.catch_warnings(action="error"):
        theta = torch_gd.fit(X, y, loss=loss, l1=0.01).theta.numpy()
    assert compute_glm_suboptimality(theta, X, y, loss=loss, l1=0.01) < 1e-9
    theta.flat[-1] += 0.01
    assert compute_glm_suboptimality(theta, X, y, loss=loss, l1=0.01) > 1e-7


def test_zero_counts_in_wide_data_are_reported_as_separation():
    X, y = make_glm_data("poisson", row_count=20, column_count=50)
    with pytest.warns(torch_gd.ConvergenceWarning, match="separate some zero counts.*l2"):
        result = torch_gd.fit(X, y, loss="poisson")
    assert result.epochs < 30
    assert_allclose(result.predict(X), y, atol=1e-3)


@pytest.mark.parametrize("loss", GLM_LOSSES)
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_regularization_path_matches_separate_fits(loss, penalty):
    X, y = make_glm_data(loss)
    X = X * [1, 100, 0.01, 1]
    path = torch_gd.fit(X, y, loss=loss, folds=2, **{penalty: "cv"}).path
    for index in (0, 12, len(path.values) - 1):
        options = {"loss": loss, "standardize_penalty": True, penalty: float(path.values[index])}
        start = torch_gd.fit(X, y, init=path.theta[index], lr=1e-30, epochs=1, **options)
        assert start.loss == pytest.approx(torch_gd.fit(X, y, **options).loss, rel=1e-4)


def make_probe_data():
    """Return float32 rows that are enough for float32 passes and L-BFGS, and their labels."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12_000, 100), np.float32)
    return X, np.argmax(X @ rng.normal(size=(100, 10)) / 5 + rng.gumbel(size=(len(X), 10)), 1)


@pytest.mark.parametrize("l2", [0, 1e-4])
def test_float32_softmax_reaches_float64_optimum_in_few_steps(l2):
    X, y = make_probe_data()
    result = torch_gd.fit(X, y, loss="softmax", l2=l2)
    assert result.converged
    assert result.epochs <= 20
    assert result.loss == pytest.approx(torch_gd.fit(X.astype(np.float64), y, loss="softmax", l2=l2).loss, rel=1e-9)


def test_run_resumed_during_float32_passes_is_bit_identical(tmp_path):
    X, y = make_probe_data()
    options = {"loss": "softmax", "l2": 1e-4, "plots": False}
    torch_gd.fit(X, y, output_directory=tmp_path, callbacks=[lambda event: event.epoch == 3], **options)
    resumed = torch_gd.fit(X, y, output_directory=tmp_path, resume=True, **options)
    assert torch.equal(resumed.theta, torch_gd.fit(X, y, **options).theta)


@pytest.mark.parametrize("loss", GLM_LOSSES)
def test_wide_sparse_rows_reach_optimum_of_dense_rows(loss, set_limits):
    X, y = make_glm_data(loss, row_count=40, column_count=90)
    expected = torch_gd.fit(X, y, loss=loss, l2=0.05)
    set_limits(cheap_whitening_flops=0)
    actual = torch_gd.fit(sparse.csr_array(X), y, loss=loss, l2=0.05)
    assert actual.converged
    assert actual.loss == pytest.approx(expected.loss, rel=1e-9)


@pytest.mark.parametrize("loss", ["softmax", "gamma"])
def test_effect_in_last_bits_of_float32_columns_is_kept(loss):
    """A least-squares test on the class indices, or on the heavy-tailed y, would not detect it."""
    rng = np.random.default_rng(0)
    start, duration = 2**24 + 2 * rng.integers(0, 1000, 300), rng.integers(0, 2, 300)
    X = np.c_[start, start + 2 * duration].astype(np.float32)
    y = np.where(rng.random(300) < 0.1 + 0.8 * duration, 1, rng.choice([0, 2], 300))
    if loss == "gamma":
        y = np.exp(2 * duration + (start - 2**24) / 100) * rng.gamma(5, size=300)
    expected = torch_gd.fit(np.c_[start, duration], y, loss=loss).loss
    assert torch_gd.fit(X, y, loss=loss).loss == pytest.approx(expected, rel=1e-6)
