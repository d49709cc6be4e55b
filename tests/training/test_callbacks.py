"""The events that a callback receives from a run."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose, assert_array_equal

from torch_gd import DivergenceError
from torch_gd.config.options import Options
from torch_gd.inputs.conversion import as_inputs
from torch_gd.training.callbacks import Callback
from torch_gd.training.fitting import finish_run, start_run
from torch_gd.training.preparation import RunSpec, prepare_problem

X, Y = make_regression_data(40)


class EventRecorder(Callback):
    """Stores the events of `run`, and the values of their functions, which are valid only during the callback."""

    def __init__(self, run):
        self.events, self.thetas, self.gradients, self.checkpoints, self.progress = [], [], [], [], []
        run.attach_callbacks(self.store_run_info)

    def store_run_info(self, run_info):
        self.run_info = run_info
        return [self]

    def on_progress(self, completed_epochs):
        self.progress.append(completed_epochs)

    def on_epochs_end(self, event):
        self.events.append(event)
        self.thetas.extend(event.to_theta(event.trajectory.phi))
        self.gradients.append(event.compute_gradient(event.trajectory.phi[-1]))
        self.checkpoints.append(event.build_checkpoint and event.build_checkpoint())


@pytest.fixture(autouse=True)
def limit_epochs_per_group(set_limits):
    set_limits(max_epochs_per_group=2)


def create_run(**options):
    options = Options(**{"lr": 0.01, "epochs": 5} | options)
    return start_run(prepare_problem(as_inputs(X, Y, None, options), RunSpec(options, label="example")))


def test_events_contain_each_history_point_once(method):
    run = create_run(method=method, precondition="standardize", validation_fraction=0.25, record="step")
    recorder = EventRecorder(run)
    history = finish_run(run).history
    assert [event.is_final for event in recorder.events] == [False, False, True]
    assert_array_equal(np.concatenate([event.trajectory.step for event in recorder.events]), history.step)
    assert_array_equal(np.concatenate([event.loss for event in recorder.events]), history.loss)
    assert_array_equal(np.concatenate([event.validation_loss for event in recorder.events]), history.validation_loss)
    assert_allclose(np.array(recorder.thetas)[..., 0], history.theta, rtol=0, atol=1e-14)
    assert recorder.progress == sorted(recorder.progress)
    assert recorder.progress[-1] == 5


def test_event_is_immutable_and_provides_gradient():
    run = create_run()
    recorder = EventRecorder(run)
    theta = finish_run(run).theta.numpy()
    design = np.c_[np.ones(len(X)), X]
    assert_allclose(recorder.gradients[-1][:, 0], 2 * design.T @ (design @ theta - Y) / len(X))
    assert np.isnan(recorder.events[-1].validation_loss).all()
    with pytest.raises(FrozenInstanceError):
        recorder.events[-1].is_final = False


def test_resumed_run_reports_its_start_and_only_new_points():
    first_run, resumed_run = (create_run(method="minibatch", batch_size=10) for _ in range(2))
    first_recorder = EventRecorder(first_run)
    expected_theta = finish_run(first_run).theta
    resumed_run.load_checkpoint(first_recorder.checkpoints[0])
    recorder = EventRecorder(resumed_run)
    assert_array_equal(finish_run(resumed_run).theta, expected_theta)
    assert (first_recorder.run_info.start_epoch, first_recorder.run_info.start_step) == (0, 0)
    assert (recorder.run_info.start_epoch, recorder.run_info.start_step) == (2, 8)
    assert (recorder.run_info.label, recorder.run_info.rows_per_epoch) == ("example", 40)
    assert [event.trajectory.epoch.tolist() for event in recorder.events] == [[3, 4], [5]]


def test_last_event_of_early_stopped_run_is_final():
    run = create_run(lr=0.1, epochs=1000, tol=0.01)
    recorder = EventRecorder(run)
    result = finish_run(run)
    assert recorder.events[-1].trajectory.epoch[-1] == result.epochs < 1000
    assert [event for event in recorder.events if event.is_final] == recorder.events[-1:]


def test_divergence_event_is_truncated_and_has_no_checkpoint():
    run = create_run(lr=1e3)
    recorder = EventRecorder(run)
    with pytest.raises(DivergenceError):
        finish_run(run)
    (event,) = recorder.events
    assert event.is_final
    assert event.build_checkpoint is None
    assert event.trajectory.epoch.tolist() == [0, 1]  # the loss of epoch 1 is the first above 100 × the initial loss
