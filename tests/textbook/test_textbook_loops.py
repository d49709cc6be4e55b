"""The six literal loops are the reference: both engines and every back end take their steps."""

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data, to_float64_array
from numpy.testing import assert_allclose
from scipy import sparse

import torch_gd
from torch_gd.model import orders

X, Y = map(torch.tensor, make_regression_data(37))
# The options and the features that select each back end.
BACKEND_CASES = {
    "numba": ({}, X),
    "numba-sparse": ({}, sparse.csr_array(X.numpy())),
    "plain": ({"kernel": "plain"}, X),
    "scan": ({"kernel": "scan"}, X),
    "autograd": ({"engine": "autograd"}, X),
}

pytestmark = pytest.mark.usefixtures("compiled_passes")


def get_batch_options(method):
    return {"batch_size": 8} if method == "minibatch" else {}


@pytest.mark.parametrize("backend", BACKEND_CASES)
def test_fit_matches_textbook_loop(backend, method, engine):
    loop = getattr(getattr(torch_gd.textbook, engine), method)
    backend_options, features = BACKEND_CASES[backend]
    options = {"lr": 0.02, "epochs": 20} | get_batch_options(method)
    loop_order = {} if method == "batch" else {"shuffle": False}
    fit_order = {} if method == "batch" else {"sampling": "sequential"}
    result = torch_gd.fit(features, Y, method=method, **options, **fit_order, **backend_options)
    assert_allclose(result.history.theta, loop(X, Y, **options, **loop_order), atol=1e-12)
    actual_backend = result.backend.name if result.backend else "autograd"
    assert actual_backend == ("plain" if (backend, method) == ("scan", "batch") else backend)


@pytest.mark.parametrize("method", ["sgd", "minibatch"])
def test_shuffled_fit_matches_textbook_loop_with_same_row_orders(method, monkeypatch):
    row_orders = iter(orders.draw_row_order("shuffle", len(X), 0, range(4), X.device).long())
    monkeypatch.setattr(torch, "randperm", lambda n: next(row_orders))
    expected = getattr(torch_gd.textbook.manual, method)(X, Y, lr=0.02, epochs=4, **get_batch_options(method))
    result = torch_gd.fit(X, Y, method=method, lr=0.02, epochs=4, **get_batch_options(method))
    assert_allclose(result.history.theta, expected)


@pytest.mark.parametrize("method", ["sgd", "minibatch"])
def test_textbook_loop_shuffles_by_default_and_accepts_column_target(method, engine):
    loop = getattr(getattr(torch_gd.textbook, engine), method)
    first, second = (loop(X, Y[:, None], lr=0.01, epochs=60, **get_batch_options(method)) for _ in range(2))
    assert first.shape == (61, 4)
    assert not torch.equal(first, second)
    assert_allclose(to_float64_array(first[-1]), torch_gd.normal_equation(X, Y), atol=0.2)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_textbook_loop_accepts_one_dimensional_x(convert, method, engine):
    loop = getattr(getattr(torch_gd.textbook, engine), method)
    options = {"lr": 0.05, "epochs": 2} | get_batch_options(method) | ({} if method == "batch" else {"shuffle": False})
    expected = loop(torch.tensor([[1.0], [2], [3]]).double(), torch.tensor([2.0, 4, 6]).double(), **options)
    assert torch.equal(loop(convert([1, 2, 3]), convert([2, 4, 6]), **options), expected)


def test_textbook_loop_rejects_mismatched_shapes():
    with pytest.raises(torch_gd.DataError, match=r"\(37, 3\) and y \(5,\)"):
        torch_gd.textbook.manual.batch(X, Y[:5], lr=0.1, epochs=1)
