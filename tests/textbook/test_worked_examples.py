"""The hypotheses, losses and row orders, and the worked examples of docs/mathematics.md."""

from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data, to_float64_array
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

import torch_gd
from torch_gd.config.options import LOSS_SPECS, Options
from torch_gd.model import orders
from torch_gd.model.losses import LOSSES, PointwiseLoss, build_loss
from torch_gd.model.robust import compute_residual_loss

X3 = [1, 2, 3]
Y3 = [2, 4, 6]
CPU = torch.device("cpu")


def test_batch_descent_matches_worked_example(engine, device):
    history = torch_gd.fit(X3, Y3, engine=engine, device=device, loss="half_sse", lr=0.1, epochs=100).history
    expected = [[0, 0], [1.2, 2.8], [0.36, 0.96], [0.0187328965, 1.9917593667]]
    assert_allclose(to_float64_array(history.theta)[[0, 1, 2, 100]], expected, atol=1e-10)
    assert_allclose(to_float64_array(history.loss)[:2], [28, 12.4])


def test_sgd_matches_worked_example(engine, device):
    options = {"method": "sgd", "engine": engine, "device": device, "loss": "half_sse", "lr": 0.01}
    result = torch_gd.fit(X3, Y3, sampling=[0, 2], epochs=1, record="step", **options)
    assert_allclose(to_float64_array(result.history.theta), [[0, 0], [0.02, 0.02], [0.0792, 0.1976]], atol=1e-15)
    result = torch_gd.fit(X3, Y3, sampling="replacement", epochs=667, **options)
    assert_allclose(to_float64_array(result.theta), [0, 2], atol=0.1)


@pytest.mark.parametrize("gradient", [None, lambda x: 2 * x - 2])
def test_minimize_matches_closed_form_and_detects_divergence(gradient):
    trajectory = torch_gd.minimize(lambda x: (x - 1) ** 2, 5, lr=0.1, steps=20, gradient=gradient)
    assert_allclose(trajectory, 1 + 4 * 0.8 ** np.arange(21))
    with pytest.raises(torch_gd.DivergenceError):
        torch_gd.minimize(lambda x: (x - 1) ** 2, 5, lr=1.1, gradient=gradient)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", [name for name in LOSSES if LOSSES[name].is_residual_based])
def test_loss_gradient_matches_autograd(name, weighted):
    X, y = map(torch.tensor, make_regression_data())
    loss = build_loss(Options(loss=name, huber_delta=0.7, quantile=0.8, epsilon=0.6))
    theta = torch.ones(3, dtype=X.dtype, requires_grad=True)
    weight = torch.arange(23.0, dtype=X.dtype) if weighted else None
    loss(X @ theta, y, weight).backward()
    assert_allclose(loss.gradient(X, X @ theta.detach() - y, weight), theta.grad, rtol=1e-12)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_spec_lists_fields_of_loss_class(name):
    field_names = tuple(field.name for field in fields(LOSSES[name]) if field.name != "n_classes")  # from the data
    assert LOSS_SPECS[name].option_names == field_names
    assert LOSS_SPECS[name].is_classification == LOSSES[name].is_classification


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("mse", {"huber_delta", "quantile", "epsilon"}), ("epsilon_insensitive", {"huber_delta", "quantile"})],
)
def test_options_of_other_losses_are_unused(loss, expected):
    options = Options(loss=loss, huber_delta=0.7, quantile=0.8, epsilon=0.6)
    assert options.find_unused_options() == dict.fromkeys(expected, f"loss={loss}")


def test_residual_loss_raises_for_loss_of_prediction_and_target():
    class PoissonLoss(PointwiseLoss):
        value = staticmethod(lambda z, y: z.exp() - y * z)

    with pytest.raises(torch_gd.ConfigError, match="loss=PoissonLoss is not a function of the residual"):
        compute_residual_loss(PoissonLoss(), np.ones(3))


def test_losses_match_torch_and_never_broadcast():
    prediction = torch.tensor([0.0, 1, 5])
    target = torch.tensor([1.0, 1, 2])
    losses = torch_gd.losses
    functional = torch.nn.functional
    assert losses.mse(prediction, target[:, None]) == pytest.approx(functional.mse_loss(prediction, target))
    assert losses.huber(prediction[:, None], target, delta=2) == pytest.approx(
        functional.huber_loss(prediction, target, delta=2)
    )
    assert (losses.half_sse(prediction, target), losses.half_mse(prediction, target)) == pytest.approx((5, 5 / 3))
    with pytest.raises(torch_gd.DataError, match="shape"):
        losses.mse(prediction, target[:1])


@pytest.mark.parametrize(("features", "degree"), [(1, 5), (3, 3), (4, 2)])
def test_polynomial_terms_match_sklearn(features, degree):
    X = make_regression_data(d=features)[0]
    expansion = PolynomialFeatures(degree, include_bias=False)
    model = torch_gd.Polynomial(features, degree, dtype=torch.float64)
    assert_allclose(model.compute_terms(torch.tensor(X)), expansion.fit_transform(X))
    names = model.products.get_names([f"x{j}" for j in range(features)])
    assert [name.replace(" × ", " ") for name in names] == list(expansion.get_feature_names_out())


def test_polynomial_loads_format_1_state_dict():
    model = torch_gd.Polynomial(2, 3)
    center = torch.tensor([5.0, -1])
    scale = torch.tensor([2.0, 4])
    model.load_state_dict(model.state_dict() | {"centre": center, "scale": scale})
    X = torch.tensor([[1.0, 2], [3, 7]])
    assert_allclose(
        model.compute_terms(X), PolynomialFeatures(3, include_bias=False).fit_transform((X - center) / scale)
    )


def test_line_and_loss_work_in_custom_training_loop():
    model = torch_gd.Line()
    x = torch.tensor([1.0, 2, 3])
    y = torch.tensor([2.0, 4, 6])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch_gd.losses.half_sse(model(x), y).backward()
    optimizer.step()
    assert_allclose(model.theta, [1.2, 2.8], rtol=1e-6)


@pytest.mark.parametrize("degree", [1, 3])
def test_fitted_model_supports_state_dict_export_and_cast(degree):
    X, y = map(torch.tensor, make_regression_data(40, 2))
    result = torch_gd.fit(X, y, degree=degree)
    expected = PolynomialFeatures(degree).fit_transform(X) @ to_float64_array(result.theta)
    restored_model = torch_gd.Polynomial(2, 3, dtype=X.dtype) if degree > 1 else torch_gd.Linear(2, dtype=X.dtype)
    restored_model.load_state_dict(result.model.state_dict())
    for model in (result.model, restored_model, torch.export.export(result.model, (X,)).module()):
        assert_allclose(model(X).detach(), expected, atol=1e-12)
    assert_allclose(restored_model.to(torch.float32)(X.float()).detach(), expected, atol=1e-4)


def test_normal_equation_matches_sklearn_and_handles_collinear_columns(device):
    X, y = make_regression_data(50, 4)
    baseline = LinearRegression().fit(X, y)
    theta = torch_gd.normal_equation(torch.tensor(X, device=device), y)
    assert_allclose(to_float64_array(theta), np.r_[baseline.intercept_, baseline.coef_], rtol=1e-12)
    collinear_theta = torch_gd.normal_equation(torch.tensor(np.c_[X, X[:, 0], np.ones(50)], device=device), y)
    assert_allclose(
        to_float64_array(collinear_theta),
        to_float64_array(theta)[[0, 1, 2, 3, 4, 1, 0]] * [1, 0.5, 1, 1, 1, 0.5, 0],
        rtol=1e-10,
    )


@pytest.mark.parametrize(("sampling", "distinct_order_count"), [("shuffle", 6), ("replacement", 27)])
def test_row_orders_are_uniformly_distributed(sampling, distinct_order_count, device):
    epochs = 200 * distinct_order_count
    counts = Counter(map(tuple, orders.draw_row_order(sampling, 3, 0, range(epochs), torch.device(device)).tolist()))
    assert len(counts) == distinct_order_count
    assert all(150 < count < 250 for count in counts.values())


def test_row_order_depends_on_all_seed_bits_and_epoch():
    def draw_last_order(seed, epochs):
        return orders.draw_row_order("shuffle", 50, seed, epochs, CPU)[-1].tolist()

    assert draw_last_order(1, range(8)) == draw_last_order(1, range(7, 8)) != draw_last_order(1, range(7))
    assert draw_last_order(1, range(1)) != draw_last_order(1 + 2**32, range(1))
    assert sorted(draw_last_order(1, range(1))) == list(range(50))
