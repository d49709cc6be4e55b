"""The contract of every solver: its states are immutable, and a checkpoint resumes the run bit for bit."""

import copy
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_equal

from torch_gd.config.options import Options
from torch_gd.inputs.conversion import as_inputs
from torch_gd.model.penalties import Penalty
from torch_gd.solvers.annealing import AnnealedSgd
from torch_gd.solvers.conjugate_gradient import ConjugateGradient
from torch_gd.solvers.fallback import FallbackSolver
from torch_gd.solvers.fista import Fista
from torch_gd.solvers.gradient_descent import GradientDescent
from torch_gd.solvers.lbfgs import Lbfgs
from torch_gd.solvers.newton import Newton
from torch_gd.solvers.per_target import PerTargetSolver
from torch_gd.solvers.proximal_newton import ProximalNewton
from torch_gd.solvers.sgd import StochasticGradientDescent
from torch_gd.system.storage import read_arrays, write_arrays
from torch_gd.training.callbacks import Callback
from torch_gd.training.customization import Customization
from torch_gd.training.fitting import run_remaining_epochs, start_run
from torch_gd.training.preparation import RunSpec, prepare_problem

MAX_EPOCHS = 20


class L1Penalty(Penalty):
    """0.1·‖θ‖₁ as a custom penalty, which selects FISTA."""

    def value(self, theta):
        return 0.1 * abs(theta).sum(0)

    def prox(self, theta, step_size):
        return theta - theta.clip(-0.1 * step_size, 0.1 * step_size)


def make_data(n_samples=60, n_features=4, n_targets=2, dtype=np.float64, is_correlated=True):
    X, y = make_regression_data(n_samples, n_features)
    if is_correlated:
        X = np.cumsum(X, axis=1)
    return X.astype(dtype), np.c_[y, y * y][:, :n_targets].astype(dtype)


class SolverCase(NamedTuple):
    """A problem, and the solvers that take its steps: the primary one and the fallback, if the run falls back."""

    expected_solvers: list[type]
    options: dict
    limits: dict | None = None
    data: tuple = make_data()
    penalty: Penalty | None = None


CASES = {
    "gradient descent": SolverCase([GradientDescent], {"lr": 0.01, "momentum": 0.5, "epochs": 4}),
    "SGD": SolverCase(
        [StochasticGradientDescent], {"method": "sgd", "lr": 0.001, "momentum": 0.5, "average": 1, "epochs": 4}
    ),
    "annealed SGD": SolverCase([AnnealedSgd], {"method": "sgd"}),
    "Newton": SolverCase([Newton], {}),
    "conjugate gradient": SolverCase([ConjugateGradient], {}, {"max_whitened_columns": 0}),
    "conjugate gradient in float32": SolverCase(
        [ConjugateGradient], {}, {"max_whitened_columns": 0}, make_data(4000, 300, 2, np.float32, is_correlated=False)
    ),
    "conjugate gradient with eigenvalue probe": SolverCase(
        [ConjugateGradient], {}, {"max_whitened_columns": 0}, make_data(4000, 300, 1, np.float32, is_correlated=False)
    ),
    "L-BFGS": SolverCase([Lbfgs], {"loss": "huber"}),
    "L-BFGS with smoothing": SolverCase([Lbfgs], {"loss": "quantile"}),
    "proximal Newton": SolverCase([ProximalNewton], {"loss": "huber", "l1": 0.01}),
    "FISTA": SolverCase([Fista], {}, penalty=L1Penalty()),
    "conjugate gradient then Newton": SolverCase(
        [ConjugateGradient, Newton], {}, {"cheap_whitening_flops": 0}, make_data(100, 1000, 1)
    ),
    "proximal Newton then FISTA": SolverCase(
        [ProximalNewton, Fista], {"l1": 0.01, "epochs": 6}, {"max_working_set": 8}, make_data(20, 30)
    ),
}


@pytest.fixture(params=CASES.values(), ids=list(CASES))
def case(request, set_limits):
    set_limits(max_epochs_per_group=1, **request.param.limits or {})
    return request.param


def create_run(case, engine):
    options = Options(**{"engine": engine, "epochs": MAX_EPOCHS} | case.options)
    spec = RunSpec(options, Customization(penalty=case.penalty))
    return start_run(prepare_problem(as_inputs(*case.data, None, options), spec))


def get_active_solver(solver, state):
    """Return the solver that produced `state`, inside any composition. Of several targets, use the first."""
    if isinstance(solver, PerTargetSolver):
        return get_active_solver(solver.solvers[0], state.target_states[0])
    if isinstance(solver, FallbackSolver):
        return solver.fallback if state.is_fallback else solver.primary
    return solver


def take_snapshot(value):
    """Return a deep copy of `value` as dictionaries, lists and arrays, which `assert_equal` compares exactly."""
    if dataclasses.is_dataclass(value):
        return take_snapshot(vars(value))
    if isinstance(value, dict):
        return {key: take_snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [take_snapshot(item) for item in value]
    return copy.deepcopy(value.detach().numpy() if isinstance(value, torch.Tensor) else value)


class CheckpointCollector(Callback):
    """Writes a separate checkpoint file after every step but the last."""

    def __init__(self, directory):
        self.directory = directory
        self.paths = []

    def on_epochs_end(self, event):
        if not event.is_final:
            self.paths.append(self.directory / f"{len(self.paths)}.safetensors")
            write_arrays(self.paths[-1], event.build_checkpoint())


def test_step_does_not_modify_state(case, engine, monkeypatch):
    run = create_run(case, engine)
    original_step, states_and_snapshots = run.solver.step, []

    def record_state(state, context):
        states_and_snapshots.append((state, take_snapshot(state)))
        return original_step(state, context)

    monkeypatch.setattr(run.solver, "step", record_state)
    run_remaining_epochs(run)

    # The comparison follows the last step, so it also detects writes to arrays that a later state shares.
    assert len(states_and_snapshots) >= 2
    for state, snapshot in states_and_snapshots:
        assert_equal(take_snapshot(state), snapshot)
    stepped_states = [state for state, _ in states_and_snapshots[1:]] + [run.state]
    solver_classes = [type(get_active_solver(run.solver, state)) for state in stepped_states]
    assert list(dict.fromkeys(solver_classes)) == case.expected_solvers


def test_checkpoint_resumes_bit_for_bit(case, engine, tmp_path):
    uninterrupted_run, collector = create_run(case, engine), CheckpointCollector(tmp_path)
    uninterrupted_run.attach_callbacks(lambda run_info: [collector])
    run_remaining_epochs(uninterrupted_run)
    expected = take_snapshot(uninterrupted_run.build_checkpoint())  # includes the history and the final state

    assert collector.paths
    # The cost is quadratic in the number of epochs, so the slower engine resumes only from the middle.
    checkpoints = list(enumerate(collector.paths, 1))
    for epoch, path in checkpoints if engine == "manual" else [checkpoints[len(checkpoints) // 2]]:
        resumed_run = create_run(case, engine)
        resumed_run.load_checkpoint(read_arrays(path))
        assert resumed_run.state.epoch == epoch
        run_remaining_epochs(resumed_run)
        assert_equal(take_snapshot(resumed_run.build_checkpoint()), expected, err_msg=f"resumed at epoch {epoch}")
