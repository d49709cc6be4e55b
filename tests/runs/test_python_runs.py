"""`fit` and `compare` with `callbacks`, `output_directory` and `resume`."""

import inspect
import json

import numpy as np
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from sklearn.model_selection import KFold

import torch_gd
from torch_gd import ConfigError, RunError, compare, fit
from torch_gd.config.options import Options

X, Y = make_regression_data(60)
QUIET = {"plots": False, "tensorboard": False}
SGD = {"method": "sgd", "lr": 0.01, "epochs": 6}


def assert_same_run(actual, expected):
    assert torch.equal(actual.theta, expected.theta)
    for name, values in vars(expected.history).items():
        assert_array_equal(getattr(actual.history, name), values, err_msg=name)


def test_fit_defaults_equal_option_defaults():
    parameters = inspect.signature(fit).parameters
    defaults = {name: parameters[name].default for name in parameters.keys() & Options.model_fields.keys()}
    assert len(defaults) > 10
    assert defaults == {name: Options.model_fields[name].default for name in defaults}


def test_callback_receives_each_epoch_of_history(method):
    events = []
    options = SGD | {"method": method, "validation_fraction": 0.25, "precondition": "standardize"}
    history = fit(X, Y, callbacks=[events.append, lambda event: 7], **options).history
    assert [event.epoch for event in events] == [1, 2, 3, 4, 5, 6]
    for name in ("step", "theta", "loss", "validation_loss"):
        assert_allclose(np.array([getattr(event, name) for event in events]), getattr(history, name)[1:], rtol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "momentum": 0.5, "epochs": 40},
        {"lr": 0.1, "tol": 1e-3},
        {"loss": "huber", "huber_delta": 0.1},
        {"method": "sgd", "tol": 1e-3},
        {"method": "sgd", "lr": 0.01, "epochs": 9, "average": 1, "record": "step"},
        {"method": "minibatch", "lr": 0.05, "validation_fraction": 0.3, "patience": 3},
        {"method": "minibatch", "lr": 0.05, "epochs": 5, "engine": "autograd"},
    ],
    ids=lambda options: ",".join(options),
)
def test_run_stopped_by_callbacks_resumes_bit_for_bit(options, tmp_path):
    epochs = []

    def stop_at_epochs_2_and_3(event):
        epochs.append(event.epoch)
        return event.theta.new_tensor(event.epoch in (2, 3)).bool()

    expected = fit(X, Y, **options)
    arguments = options | QUIET | {"output_directory": tmp_path, "resume": True, "callbacks": [stop_at_epochs_2_and_3]}
    for epoch in (2, 3):
        stopped = fit(X, Y, **arguments)
        assert (stopped.epochs, stopped.converged) == (epoch, False)
        assert torch.equal(torch_gd.load(tmp_path).theta, stopped.theta)
    assert_same_run(fit(X, Y, **arguments), expected)
    assert epochs == list(range(1, expected.epochs + 1))


def test_callback_stops_run_before_divergence():
    assert fit(X, Y, lr=5.0, callbacks=[lambda event: event.loss > 0]).epochs == 1


def test_callback_changes_schedule_for_next_epoch():
    rates = [0.1]
    result = fit(X, Y, lr=lambda t: rates[-1], epochs=3, callbacks=[lambda event: rates.append(rates[-1] / 2)])
    assert result.history.lr[1:].tolist() == [0.1, 0.05, 0.025]


@pytest.mark.parametrize("method", ["batch", "minibatch"])
def test_module_with_dropout_and_buffers_resumes_bit_for_bit(method, tmp_path):
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))
    options = {"module": module, "engine": "autograd", "method": method, "lr": 0.05} | QUIET
    fit(X, Y, epochs=2, output_directory=tmp_path, **options)
    expected = fit(X, Y, epochs=4, **options)
    assert_same_run(fit(X, Y, epochs=4, output_directory=tmp_path, resume=True, **options), expected)
    module.double().load_state_dict(load_file(tmp_path / "state_dict.safetensors"))
    assert torch.equal(module.eval()(torch.tensor(X)).detach()[:, 0], expected.predict(X))


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"y": -Y}, "not the data"),
        ({"sample_weight": np.ones(60)}, "not the data"),
        ({"groups": np.arange(60) % 10}, "groups is"),
        ({"groups": None}, "groups is None"),
        ({"order_by": np.arange(60)}, "order_by is"),
        ({"folds": KFold(3, shuffle=True, random_state=1)}, "folds is"),
        ({"folds": [(np.arange(30), np.arange(30, 60))]}, "folds is"),
        ({"feature_map": torch.sin}, "feature_map is 'sin'"),
        ({"resume": False}, "resume=True"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_resume_rejects_other_data_or_splits(changes, expected_message, tmp_path):
    def make_arguments():
        splits = {"groups": np.arange(60) // 6, "folds": KFold(3, shuffle=True, random_state=0)}
        return {"X": X.copy(), "y": Y, "l2": "cv", "output_directory": tmp_path, "resume": True} | splits | QUIET

    assert_same_run(fit(**make_arguments()), fit(**make_arguments() | {"cov_type": "HC1"}))
    with pytest.raises(RunError, match=expected_message):
        fit(**make_arguments() | changes)


def test_resume_assumes_default_for_option_that_run_json_lacks(tmp_path):
    options = SGD | QUIET | {"output_directory": tmp_path, "resume": True}
    expected = fit(X, Y, **options)
    identity = json.loads((tmp_path / "run.json").read_text())
    del identity["settings"]["l1"]
    (tmp_path / "run.json").write_text(json.dumps(identity))
    with pytest.raises(RunError, match=r"l1 is 0\.5"):
        fit(X, Y, l1=0.5, **options)
    assert_same_run(fit(X, Y, **options), expected)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"resume": True}, "output_directory"),
        ({"resume": "run"}, "True or False"),
        ({"output_directory": 3}, "path of a directory"),
        ({"tensorboard": True}, "needs output_directory"),
        ({"callbacks": print}, "list of functions"),
        ({"checkpoint_seconds": -1}, "checkpoint_seconds cannot be -1"),
        ({"lr": [0.1, 0.01]}, "torch_gd.compare with vary"),
    ],
)
def test_invalid_run_argument_raises(arguments, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        fit(X, Y, **arguments)


def test_error_in_callback_keeps_last_checkpoint(tmp_path, set_limits):
    set_limits(max_epochs_per_group=1)
    options = SGD | QUIET | {"output_directory": tmp_path}
    with pytest.raises(ZeroDivisionError) as caught:
        fit(X, Y, callbacks=[lambda event: 1 / (event.epoch - 4)], **options)
    assert "epoch 3" in caught.value.__notes__[0]
    assert_same_run(fit(X, Y, resume=True, **options), fit(X, Y, **SGD))


def test_gpu_out_of_memory_names_streaming_and_keeps_checkpoint(tmp_path, set_limits):
    set_limits(max_epochs_per_group=1)
    options = {"method": "minibatch", "lr": 0.01, "epochs": 4, "device": "cuda", "kernel": "plain"} | QUIET
    with mock_cuda() as gpu:
        total_bytes = gpu.total_bytes

        def exhaust_memory(event):
            gpu.total_bytes = 0 if event.epoch == 2 else total_bytes

        with pytest.raises(torch.OutOfMemoryError, match=r"data\.stream") as caught:
            fit(X, Y, output_directory=tmp_path, callbacks=[exhaust_memory], **options)
        gpu.total_bytes, events = total_bytes, []
        resumed = fit(X, Y, output_directory=tmp_path, resume=True, callbacks=[events.append], **options)
        assert resumed.theta.tolist() == fit(X, Y, **options).theta.tolist()
    assert isinstance(caught.value, RunError)
    assert "resume=True" in caught.value.__notes__[1]
    assert [event.epoch for event in events] == [3, 4]


def test_compare_stores_each_run_and_resumes_after_callback(tmp_path):
    options = {"vary": {"lr": [0.01, 0.02]}, "method": "sgd", "epochs": 5} | QUIET
    stop = [lambda event: event.label == "lr=0.02" and event.epoch == 2]
    stopped = compare(X, Y, output_directory=tmp_path, callbacks=stop, **options)
    assert [run.epochs for run in stopped] == [5, 2]
    for run in compare(X, Y, output_directory=tmp_path, resume=True, **options):
        assert_allclose(run.history.theta, fit(X, Y, method="sgd", epochs=5, lr=run.options.lr).history.theta, 1e-9)
        assert torch.equal(torch_gd.load(tmp_path / "runs" / run.label).theta, run.theta)


def test_run_directory_and_metrics_copy_no_rows_to_host(tmp_path):
    options = {"loss": "huber", "lr": 0.1, "epochs": 2, "kernel": "plain", "plots": False}
    transferred_bytes = []
    for row_count in (5000, 20_000):
        with mock_cuda() as gpu:
            data = [torch.tensor(values).to("cuda") for values in make_regression_data(row_count)]
            gpu.reset_counters()
            fit(*data, validation_data=data, output_directory=tmp_path / str(row_count), **options)
            transferred_bytes.append(gpu.bytes_to_host)
    assert transferred_bytes[1] < transferred_bytes[0] + 15_000


def test_compare_command_reads_runs_with_custom_objects(cli):
    options = {"engine": "autograd", "lr": 0.01, "epochs": 2} | QUIET
    fit(X, Y, loss=torch.nn.functional.l1_loss, output_directory="first", **options)
    fit(X, Y, feature_map=torch.sin, output_directory="second", **options)
    assert cli("compare", "first", "second").code == 0, cli.err
    assert [row.split("  ")[0] for row in cli.out.splitlines()[2:]] == ["loss=l1_loss", "loss=mse, feature_map=sin"]
