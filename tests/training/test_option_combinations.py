"""Seeded random combinations of options and input formats. Each matches the reference or raises the expected error.

COMBINATIONS=1000 runs the first thousand seeds, and COMBINATIONS=500:1000 the second half of those.
"""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import random_cases
from helpers.oracle import run_reference_descent, to_float64_array
from helpers.reference_model import (
    IO_BLOCK_ROWS,
    NON_SMOOTH_LOSSES,
    SHUFFLE_WINDOW_BLOCKS,
    SQUARED_LOSSES,
    ReferenceModel,
)
from numpy.testing import assert_allclose, assert_array_equal

import torch_gd
from torch_gd.config.options import Options
from torch_gd.errors import ConfigError, ConvergenceWarning, DivergenceError
from torch_gd.runs import train
from torch_gd.runs.checkpoints import CheckpointWriter
from torch_gd.training import preparation

DEFAULT_SEED_COUNT = 50
SEEDS = range(*map(int, os.environ.get("COMBINATIONS", str(DEFAULT_SEED_COUNT)).split(":")))
TRAIN_ARGV = ("train", "config.yaml")


@pytest.mark.filterwarnings("ignore::torch_gd.errors.Notice")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_case_matches_reference(seed, cli, monkeypatch, set_limits, exit_stack):
    case = random_cases.draw_case(seed)
    if case.uses_small_limits:
        set_limits(max_dense_levels=0, max_dense_table_values=0, max_densified_values=0, cheap_whitening_flops=0)
    if case.is_streamed or case.uses_small_limits:
        set_limits(io_block_rows=IO_BLOCK_ROWS, shuffle_window_blocks=SHUFFLE_WINDOW_BLOCKS)
    if case.resume_mode == "interrupted":
        set_limits(max_epochs_per_group=2 if "lr" in case.options else 7)
    if not case.is_in_memory:
        Path("config.yaml").write_text(json.dumps(case.build_config()))
    if case.options.get("kernel") == "triton":
        exit_stack.enter_context(pytest.importorskip("helpers.triton_interpreter").use_interpreter())
    try:
        if case.expected_errors:
            message = get_error_message(case, cli)
            assert any(fragment in message for fragment in case.expected_errors), message
        else:
            train_and_check(case, seed, cli, monkeypatch)
    except Exception as error:
        error.add_note(f"Case: {case}")
        raise


def train_and_check(case, seed, cli, monkeypatch):
    original_cross_validate, penalty_paths = preparation.cross_validate, []

    def record_penalty_path(*args):  # a run that diverges has no result from which to read the path
        penalty_paths.append(original_cross_validate(*args))
        return penalty_paths[-1]

    monkeypatch.setattr(preparation, "cross_validate", record_penalty_path)
    reference, divergence = ReferenceModel(case), None
    try:
        result, has_warned = run_fit(case) if case.is_in_memory else run_command(case, seed, cli, monkeypatch)
    except DivergenceError as error:  # rare, for example if cross-validation selects a very large l2
        divergence = error

    assert bool(penalty_paths) == ("cv" in case.options.values())
    if penalty_paths:
        check_cross_validation(penalty_paths[-1], reference)
    if divergence is not None:
        check_divergence(divergence, reference)
        return
    theta = result.theta.numpy().reshape(reference.n_params, len(case.target_names))
    iterates = to_float64_array(result.history.theta).reshape(-1, *theta.shape)
    if "lr" in case.options:
        check_iterates(result, reference, iterates)
    check_reported_values(case, reference, result, theta, iterates)
    check_termination(case, reference, result, theta, iterates, has_warned)


def get_error_message(case, cli):
    if case.is_in_memory:
        with pytest.raises(ConfigError) as caught:
            run_fit(case)
        return str(caught.value)
    message = cli.run_and_get_error(*TRAIN_ARGV, "--out", "run")
    assert not Path("run").exists()
    return message


def run_fit(case):
    """Return the result of `fit`, and whether it issued a `ConvergenceWarning`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        result = torch_gd.fit(**case.build_fit_arguments(), **case.options)
    return result, any(warning.category is ConvergenceWarning for warning in caught)


def run_command(case, seed, cli, monkeypatch):
    """Like `run_fit`, on the command line. Assert that an interrupted run resumes bit for bit."""
    outcomes, reported_epochs = [], []
    interrupt_epoch = None
    original_train_config, original_on_epochs_end = train.train_config, CheckpointWriter.on_epochs_end

    def interrupt_at_epoch(writer, event):
        reported_epochs.append(event.trajectory.epoch[-1])
        is_interrupted = reported_epochs[-1] == interrupt_epoch
        if is_interrupted and seed % 2:  # odd seeds interrupt before the checkpoint is updated, even seeds after
            raise KeyboardInterrupt
        original_on_epochs_end(writer, event)
        if is_interrupted:
            raise KeyboardInterrupt

    def record_outcome(*args):
        try:
            outcomes.append(original_train_config(*args))
        except DivergenceError as error:
            outcomes.append(error)
            raise

    def run_to_completion(*argv):
        cli(*TRAIN_ARGV, *argv, "--out", "run")
        if outcomes and isinstance(outcomes[-1], DivergenceError):
            assert cli.code == 1
            assert str(outcomes[-1]) in cli.err
            raise outcomes[-1]
        assert cli.code == 0, cli.err
        return json.loads(Path("run/result.json").read_text()), outcomes[-1]

    monkeypatch.setattr(train, "train_config", record_outcome)
    monkeypatch.setattr(CheckpointWriter, "on_epochs_end", interrupt_at_epoch)
    if case.resume_mode == "extended":
        run_to_completion("train.epochs=2")
        saved_result, result = run_to_completion("--resume")
    else:
        saved_result, result = run_to_completion()
    has_warned = "has not converged" in cli.err
    assert saved_result["theta"] == result.theta.tolist()

    if case.resume_mode == "interrupted":
        interrupt_epoch = reported_epochs[len(reported_epochs) // 2]
        assert cli(*TRAIN_ARGV, "--out", "interrupted").code == 130, cli.err
        interrupt_epoch = None
        resumed_result = cli.run(*TRAIN_ARGV, "--resume", out="interrupted")
        assert resumed_result | {"seconds": 0} == saved_result | {"seconds": 0}
        for name, expected in vars(result.history).items():
            assert_array_equal(getattr(outcomes[-1].history, name), expected, err_msg=name)
    return result, has_warned


def check_reported_values(case, reference, result, theta, iterates):
    """Assert that the reported losses and predictions are those of the reported θ."""
    assert_array_equal(result.options.l1, reference.l1)
    assert_array_equal(result.options.l2, reference.l2)
    assert result.rows == len(reference.y)
    if case.input_format in random_cases.TABLE_FORMATS:
        assert result.encoding.names == reference.names

    tolerances = {"rtol": 1e-4 if reference.is_float32 else 1e-9}
    if reference.n_params >= np.count_nonzero(reference.weight):  # the loss may consist only of rounding error
        tolerances["atol"] = tolerances["rtol"] / 1000 * reference.compute_objectives(0 * iterates[:1])[0]
    assert_allclose(result.loss, reference.compute_objectives(to_float64_array(theta)[None])[0], **tolerances)
    indices = np.unique(np.linspace(0, len(iterates) - 1, 20).astype(int))
    assert_allclose(
        to_float64_array(result.history.loss)[indices], reference.compute_objectives(iterates[indices]), **tolerances
    )
    if reference.validation_data:
        actual = [result.validation_loss, *to_float64_array(result.history.validation_loss)[indices]]
        points = [theta, *iterates[indices]]
        expected = [reference.compute_data_loss(point, *reference.validation_data) for point in points]
        assert_allclose(actual, expected, **tolerances)
    if case.is_in_memory and len(reference.y) == len(case.frame):
        actual, expected = to_float64_array(result.predict(case.build_fit_arguments()["X"])), reference.Z @ theta
        assert_allclose(actual.reshape(expected.shape), expected, atol=tolerances["rtol"] * abs(expected).max())


def check_termination(case, reference, result, theta, iterates, has_warned):
    """Assert that the run stops at the right epoch, and that its convergence report is true."""
    options, history = case.options, result.history
    if "patience" in options:  # θ has the best validation loss, so it need not be the optimum
        epoch_ends = np.flatnonzero(to_float64_array(history.epoch) % 1 == 0)
        final_index = epoch_ends[to_float64_array(history.validation_loss)[epoch_ends].argmin()]
        epochs_since_best = result.epochs - history.epoch[final_index]
        assert epochs_since_best <= options["patience"]
        if "lr" in options and "tol" not in options:
            assert epochs_since_best == options["patience"] or result.epochs == options["epochs"]
    else:
        final_index = -1
        assert has_warned == (not result.converged and ("lr" not in options or "tol" in options))
        assert result.converged or result.epochs == options.get("epochs"), result.diagnostics.distance_description
        if "lr" in options and "tol" not in options:
            assert result.epochs == options["epochs"]
    assert_allclose(theta, iterates[final_index], rtol=1e-6, atol=0)

    tolerance = options.get("tol", get_default_tolerance(options, reference.is_float32))
    if result.converged:
        assert reference.compute_suboptimality(theta) <= tolerance
    elif "lr" not in options:  # `result.excess` must be an upper bound
        assert reference.compute_suboptimality(theta) <= (1 + result.excess) * (1 + tolerance) - 1


def get_default_tolerance(options, is_float32):
    """Return the suboptimality that `converged` guarantees, from docs/no-tuning.md."""
    is_batch = options["method"] == "batch"
    if options["loss"] in NON_SMOOTH_LOSSES:
        return 1e-6 if is_batch else 1e-3
    if not is_batch:
        return 1e-4
    return 1e-6 if is_float32 and "lr" in options else 1e-9


def check_cross_validation(path, reference):
    """Set the selected strength on `reference`, and compare the validation loss at that strength."""
    assert np.min(path.best) > 0
    setattr(reference, path.penalty, np.array(path.best))
    if reference.loss in SQUARED_LOSSES:  # the paths of other losses are solved only approximately
        assert_allclose(
            np.nanmin(path.validation_loss.numpy(), 0).sum(), reference.compute_cross_validation_loss(), rtol=1e-4
        )


def check_divergence(error, reference):
    """Assert that the loss of the reference increases too."""
    assert "lr" in reference.options, error
    with np.errstate(all="ignore"):
        iterates = reference.run_descent(to_float64_array(error.history.theta[0]).reshape(reference.n_params, -1))
        losses = reference.compute_objectives(iterates[: error.history.step[-1] + 1])
    assert not losses[-1] <= losses.min(), error


def check_iterates(result, reference, iterates):
    """Assert that every θ in the history matches the reference, until rounding error can change the trajectory."""
    init, precondition = reference.options["init"], reference.options["precondition"]
    design = reference.Z[reference.weight > 0]
    tolerance = 1e-5 if reference.is_float32 else 1e-11
    if init == "random":
        assert iterates[0].any()
    else:
        initial_theta = np.zeros_like(iterates[0])
        if init != "zeros":
            initial_theta += np.reshape(init, (reference.n_params, -1))
        projection = np.eye(reference.n_params) if precondition == "none" else design
        expected = projection @ initial_theta
        assert_allclose(projection @ iterates[0], expected, rtol=0, atol=tolerance * abs(expected).max())

    # With whitening, the coefficients of collinear columns are unspecified, so the predictions are compared.
    projection = design if precondition == "whiten" else np.eye(reference.n_params)
    expected_iterates, steps = reference.run_descent(iterates[0]), result.history.step.numpy()
    assert len(expected_iterates) > steps[-1] or reference.loss in NON_SMOOTH_LOSSES
    expected = projection @ expected_iterates[steps[steps < len(expected_iterates)]]
    assert_allclose(projection @ iterates[: len(expected)], expected, rtol=0, atol=tolerance * abs(expected).max())


def test_default_seeds_cover_every_option_format_and_loss():
    cases = [random_cases.draw_case(seed) for seed in range(DEFAULT_SEED_COUNT)]
    valid_cases = [case for case in cases if not case.expected_errors]
    all_formats = {*random_cases.IN_MEMORY_FORMATS, *random_cases.FILE_FORMATS, *random_cases.STREAMED_FORMATS}
    assert 0 < len(cases) - len(valid_cases) < len(cases) / 5
    option_names = {name for case in valid_cases for name in case.options}
    assert option_names == set(Options.model_fields) - {"formula"}  # it replaces the columns, and has its own tests
    assert {case.input_format for case in valid_cases} == all_formats
    assert {case.options["loss"] for case in valid_cases} == set(random_cases.LOSSES)
    assert {(case.resume_mode, "lr" in case.options) for case in valid_cases} == {
        (resume_mode, has_explicit_lr)
        for resume_mode in (None, "interrupted", "extended")
        for has_explicit_lr in (True, False)
    }


@pytest.mark.parametrize("loss", [*SQUARED_LOSSES, "huber"])
def test_reference_model_matches_oracle(loss, method):
    options = {"method": method, "loss": loss, "lr": 0.001, "epochs": 3, "batch_size": 7, "momentum": 0.5, "l2": 0.2}
    options |= {"precondition": "standardize"}
    frame, _ = random_cases.draw_frames(0, "numpy", training_count=30, validation_count=0, degree=1)
    frame = frame.filter(regex="x|y0").assign(w=1.0 + np.arange(30) % 3)
    reference = ReferenceModel(random_cases.RandomCase("numpy", options, {}, frame))
    iterates = reference.run_descent(np.zeros((reference.n_params, 1)))
    X = frame.filter(like="x").to_numpy()
    expected_iterates, expected_losses = run_reference_descent(X, frame.y0, sample_weight=frame.w, **options)
    assert_allclose(iterates[..., 0], expected_iterates, rtol=0, atol=1e-13)
    assert_allclose(reference.compute_objectives(iterates), expected_losses, rtol=1e-12)
