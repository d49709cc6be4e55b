"""A fit is independent of the caller's torch settings and of later changes to its inputs, and respects its limits."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data

import torch_gd
from torch_gd.model.plan import Planner
from torch_gd.system import quota, threads

PRECISION_SCRIPT = """
import torch, torch_gd
torch.backends.fp32_precision = "tf32"
torch_gd.fit([1, 2, 3], [2, 4, 7])
print(torch.backends.cuda.matmul.fp32_precision, end=" ")
torch.backends.fp32_precision = "ieee"
print(torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
"""


@pytest.mark.parametrize("options", [{}, {"lr": 0.1}, {"loss": "huber"}, {"l2": 0.1, "method": "sgd"}], ids=str)
@pytest.mark.parametrize("modified_input", ["X", "y", "sample_weight"])
@pytest.mark.parametrize("is_copied", [True, False])
def test_result_is_unaffected_by_later_input_modification(is_copied, modified_input, options, set_limits):
    if not is_copied:
        set_limits(max_copied_input_values=0)
    X, y = make_regression_data(2000)
    inputs = {"X": X, "y": y, "sample_weight": np.random.default_rng(0).uniform(1, 2, 2000)}
    expected = torch_gd.fit(**{name: values.copy() for name, values in inputs.items()}, **options)
    result = torch_gd.fit(**inputs, **options)
    inputs[modified_input][3:7] = 9
    assert (result.mse, result.r2) == (expected.mse, expected.r2)
    if is_copied:
        assert result.summary().splitlines()[:5] == expected.summary().splitlines()[:5]
    else:
        with pytest.raises(torch_gd.DataError, match="changed since the fit"):
            result.to_frame()


@pytest.mark.parametrize("options", [{}, {"lr": 0.01, "epochs": 3}, {"degree": 2, "l2": "cv"}], ids=str)
def test_fit_is_independent_of_inference_mode_and_default_device(options, method, engine):
    X, y = make_regression_data()
    expected = torch_gd.fit(X, y, method=method, engine=engine, **options)
    for context in (torch.inference_mode(), torch.device("meta")):
        with context:
            result = torch_gd.fit(torch.tensor(X, device="cpu"), y, method=method, engine=engine, **options)
            predictions = result.predict(X)
            rmse = result.evaluate(X, y)["rmse"]
            assert result.summary()
        assert torch.equal(predictions, expected.predict(X)), context
        assert rmse == expected.evaluate(X, y)["rmse"], context


def test_fit_restores_inherited_matmul_precision():
    output = subprocess.check_output([sys.executable, "-c", PRECISION_SCRIPT], text=True)
    assert output.split() == ["tf32", "ieee", "ieee"]


def test_steps_on_one_batch_are_split_by_max_plan_steps(monkeypatch, set_limits, engine):
    options = {"method": "minibatch", "batch_size": 10, "steps_per_batch": 50, "lr": 0.01, "epochs": 2}
    options |= {"record": "step", "engine": engine}
    expected = torch_gd.fit(*make_regression_data(), **options)
    original_iterate_plans, step_counts = Planner.iterate_plans, []

    def count_plan_steps(*args):
        for plan in original_iterate_plans(*args):
            step_counts.append(plan.n_steps)
            yield plan

    monkeypatch.setattr(Planner, "iterate_plans", count_plan_steps)
    set_limits(max_plan_steps=7)
    assert torch.equal(torch_gd.fit(*make_regression_data(), **options).history.theta, expected.history.theta)
    assert max(step_counts) == 7


def test_thread_count_is_limited_by_available_cores(monkeypatch):
    core_count = quota.get_core_count()
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count + 1)
    assert threads.get_thread_count() == core_count
