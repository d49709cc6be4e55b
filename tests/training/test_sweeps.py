"""`compare` and a config's `vary`: each run equals the separate fit with its options, and has a unique label."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from scipy import sparse
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import torch_gd
from torch_gd import ConfigError, ConvergenceWarning, DivergenceError, Notice, compare, fit
from torch_gd.backends.numba.dense import NumbaDenseBackend
from torch_gd.config.loading import build_config, dump_config, load_config
from torch_gd.config.vary import expand_variants

X, Y = make_regression_data(60)
LEARNING_RATES = [0.002, 50.0, 0.03, 1e150, 0.1]
DATA_CONFIG = "data: {synthetic: {rows: 200, features: 2}}\n"


def assert_sweep_matches_separate_fits(data, learning_rates, tolerance=1e-9, **options):
    runs = compare(*data, vary={"lr": learning_rates}, **options)
    for run, lr in zip(runs, learning_rates, strict=True):
        try:
            expected = fit(*data, lr=lr, **options)
        except DivergenceError as error:
            assert run.diverged
            assert not run.converged
            assert run.label in runs.failures
            assert len(run.history) > 1
            assert run.history.loss[:-1].isfinite().all()
            common_count = min(len(run.history), int(error.history.loss.isfinite().cumprod(0).sum()))
            assert_allclose(run.history.loss[:common_count], error.history.loss[:common_count], rtol=1e3 * tolerance)
            continue
        assert not run.diverged
        assert (run.epochs, run.steps, run.options) == (expected.epochs, expected.steps, expected.options)
        for name, values in vars(expected.history).items():
            if values is not None:
                assert_allclose(getattr(run.history, name), values, rtol=tolerance, atol=tolerance, err_msg=name)
        assert_allclose(run.predict(X), expected.predict(X), atol=10 * tolerance)
        assert run.mse == pytest.approx(expected.mse, rel=10 * tolerance)
        assert run.converged == expected.converged
    return runs


@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning", "ignore::torch_gd.Notice")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epochs": 300},
        {"tol": 0.02, "epochs": 300},
        {"validation_fraction": 0.3, "patience": 2, "epochs": 60},
        {"record": "step", "steps_per_batch": 2},
        {"average": 3, "record": "step"},
        {"momentum": 0.5, "nesterov": True, "init": "random"},
        {"l1": 0.1, "l2": 0.2, "momentum": 0.3},
        {"loss": "quantile", "sampling": "replacement"},
        {"precondition": "whiten", "degree": 2, "l2": 0.1},
        {"sample_weight": np.linspace(0, 2, 60), "intercept": False, "precondition": "standardize"},
        {"kernel": "plain", "momentum": 0.5},
        {"kernel": "scan"},
        {"engine": "autograd", "epochs": 3},
        {"l2": "cv"},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_vectorized_lr_sweep_matches_separate_fits(options, layout, method, set_limits):
    # Small epoch groups, so that some runs continue after others have stopped.
    set_limits(max_epochs_per_group=2 if options.get("epochs", 0) < 100 else 64)
    features = sparse.csr_array(X * (abs(X) > 0.5)) if layout == "sparse" else X
    assert_sweep_matches_separate_fits(
        (features, Y), LEARNING_RATES, **{"method": method, "batch_size": 8, "epochs": 8} | options
    )


def test_lr_sweep_on_streamed_data_matches_separate_fits(method, small_io_blocks, set_limits):
    set_limits(max_loader_bytes=100)
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 16)
    runs = assert_sweep_matches_separate_fits((loader,), LEARNING_RATES, method=method, epochs=6)
    assert runs[0].diagnostics.evaluator.dataset.in_memory_block is None


def test_lr_sweep_supports_float32_multiple_targets_and_many_learning_rates(method, device):
    float32_data = X.astype(np.float32), Y.astype(np.float32)
    assert_sweep_matches_separate_fits(float32_data, [0.01, 50.0, 0.05], 1e-4, method=method, epochs=6, device=device)
    assert_sweep_matches_separate_fits((X, np.c_[Y, -Y]), LEARNING_RATES, method=method, epochs=6)
    assert_sweep_matches_separate_fits((X, Y), np.geomspace(1e-3, 0.05, 33).tolist(), method=method, epochs=2)


def test_lr_sweep_downsamples_history_like_separate_fits(set_limits):
    set_limits(max_history_rows=100, max_epochs_per_group=2)
    assert_sweep_matches_separate_fits((X, Y), [50.0, 0.01, 0.02], method="sgd", epochs=21, record="step")


def test_lr_sweep_shares_one_kernel_call_across_learning_rates(monkeypatch):
    original_run_plan, calls = NumbaDenseBackend.run_plan, []

    def record_call(backend, problem, plan, state, record_at):
        calls.append((plan.n_steps, state.theta.shape[1]))
        return original_run_plan(backend, problem, plan, state, record_at)

    monkeypatch.setattr(NumbaDenseBackend, "run_plan", record_call)
    compare(X, Y, vary={"lr": [0.01, 0.02, 0.03], "momentum": [0, 0.5]}, method="sgd", epochs=4)
    assert calls == [(4 * 60, 3)] * 2


def test_compare_varies_any_option():
    def square_features(X):
        return X**2

    variants = [
        {},
        {"degree": 2},
        {"loss": torch_gd.losses.Huber(2.0)},
        {"feature_map": square_features},
        {"dtype": "float32"},
        {"lr": lambda t: 0.1 / (1 + t / 600)},
        {"lr": {"schedule": "cosine", "start": 0.1}},
        {"module": torch.nn.Linear(3, 1), "engine": "autograd", "lr": 0.1},
    ]
    runs = compare(X, Y, vary=variants)
    for run, options in zip(runs, variants, strict=True):
        assert torch.equal(run.theta, fit(X, Y, **options).theta)
    assert runs.labels[:7] == [
        "defaults",
        "degree=2",
        "loss=Huber(huber_delta=2.0)",
        "feature_map=square_features",
        "dtype=float32",
        "lr=lambda",
        "lr=cosine(start=0.1)",
    ]
    assert runs.best is None
    assert len(runs.summary().splitlines()) == 10


def test_compare_encodes_categorical_levels_per_run():
    frame = pd.DataFrame({"x": X[:, 0], "kind": list("abc") * 20, "y": Y})
    for run, l2 in zip(compare(frame, "y", vary={"l2": [0, 0.1]}), [0, 0.1], strict=True):
        assert run.coefficients == fit(frame, "y", l2=l2).coefficients


@pytest.mark.parametrize(
    ("vary", "labels"),
    [
        ({"lr": [0.1, 5.0], "seed": [3], "nesterov": [False]}, ["lr=0.1", "lr=5.0"]),
        ({"lr": [1, 2], "l2": (0, 0.5)}, ["lr=1, l2=0", "lr=1, l2=0.5", "lr=2, l2=0", "lr=2, l2=0.5"]),
        ({"lr": np.array([1 / 3, 2 / 3])}, ["lr=0.3333", "lr=0.6667"]),
        ({"lr": [0.100000001, 0.100000002]}, ["lr=0.100000001", "lr=0.100000002"]),
        ({"lr": [0.1, 0.1]}, ["lr=0.1 (run 1)", "lr=0.1 (run 2)"]),
        ({"lr": [0.1]}, ["lr=0.1"]),
    ],
)
def test_labels_contain_only_differing_options(vary, labels):
    assert [run.label for run in expand_variants(vary)] == labels


def test_comparison_supports_indexing_display_and_pickling():
    runs = compare(X, Y, vary={"lr": [0.001, 0.1, 9]}, labels=["slow", "<b>tuned", "unstable"], epochs=20)
    assert runs.best is runs["<b>tuned"] is runs[1]
    assert runs[1:].labels == ["<b>tuned", "unstable"]
    assert "unstable: Descent diverged" in repr(runs)
    assert "Diverged" in runs[2].summary()
    assert "&lt;b&gt;tuned" in runs._repr_html_()
    assert "<b>" not in runs._repr_html_() + runs[1]._repr_html_()
    assert pickle.loads(pickle.dumps(runs)).summary() == pickle.loads(pickle.dumps(runs.summary()))
    with pytest.raises(KeyError, match="slow"):
        runs["fast"]


def test_best_run_is_selected_by_validation_loss():
    runs = compare(X[:25], Y[:25], vary={"degree": [3, 1]}, validation_data=(X[25:], Y[25:]))
    assert runs[0].loss < runs[1].loss
    assert runs.best is runs[1]


def test_warnings_apply_only_to_affected_runs(recwarn):
    compare(X, Y, vary={"method": ["batch", "minibatch"]}, batch_size=5, lr=0.01, epochs=1)
    assert not recwarn
    with pytest.warns(Notice, match="batch_size is not used"):
        compare(X, Y, vary={"batch_size": [4, 5]}, lr=0.01, epochs=1)
    with pytest.warns(ConvergenceWarning, match="^lr=1e-05: Descent has not converged"):
        compare(X, Y, vary={"lr": [1e-5, 0.2]}, tol=1e-6, epochs=200)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"vary": {"seed": range(10**9), "lr": [1, 2]}}, "2,000,000,000 runs"),
        ({"vary": [{}] * 1001}, "1,001 runs"),
        ({"vary": {}}, "vary cannot be"),
        ({"vary": "lr"}, "vary cannot be"),
        ({"vary": {"lr": 0.1}}, "vary.lr cannot be 0.1"),
        ({"vary": {"lr": []}}, "list of values"),
        ({"vary": {1: [2]}}, "names of options"),
        ({"vary": {"learning_rate": [0.1]}}, "Did you mean lr"),
        ({"vary": {"lr": [0.1, -1]}}, "lr cannot be -1"),
        ({"vary": {"sample_weight": [None]}}, "chooses the data"),
        ({"vary": {"lr": [1, 2]}, "labels": ["a", "a"]}, "1 different entries for 2 runs"),
        ({"vary": {"lr": [1, 2]}, "labels": "ab"}, "labels cannot be"),
        ({"vary": {"patience": [None, 3]}}, "validation"),
    ],
)
def test_invalid_comparison_raises_before_any_run(arguments, expected_message, tmp_path):
    with pytest.raises(ConfigError, match=expected_message):
        compare(X, Y, tensorboard=tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


def test_tensorboard_logs_labels_and_steps(tmp_path):
    labels = ["../a/b", "..:a:b", "CON", "率" * 200]
    vary = {"lr": [0.01, 0.02, 0.03, 1e6]}
    options = {"method": "sgd", "epochs": 2, "record": "step", "plots": False}
    runs = compare(X, Y, vary=vary, labels=labels, tensorboard=tmp_path / "logs", **options)
    directory_names = ["_a_b", "_a_b-2", "_CON", "率" * 40]
    assert {path.parent for path in tmp_path.rglob("events*")} == {tmp_path / "logs" / name for name in directory_names}
    for run, name in zip(runs, directory_names, strict=True):
        events = EventAccumulator(str(tmp_path / "logs" / name)).Reload()
        points = events.Scalars("loss/train")
        logged_range = slice(2 if run.diverged else None)
        assert [point.step for point in points] == run.history.step[logged_range].tolist()
        assert_allclose([point.value for point in points], run.history.loss[logged_range], rtol=1e-6)
        assert run.label[:50].encode() in b"".join(events.PluginTagToContent("hparams").values())
        if not run.diverged:
            assert [point.step for point in events.Scalars("loss/train_by_epoch")] == [0, 1, 2]


def test_compare_command_runs_varied_config(cli):
    Path("config.yaml").write_text(
        DATA_CONFIG + "train: {epochs: 30}\nvary: {lr: [9, 0.001, 0.1]}\noutput: {steps: true}"
    )
    saved_result = cli.run("compare", "config.yaml", "output.animation=true", "output.sweep=true")
    assert [(run["label"], run["diverged"]) for run in saved_result["runs"]] == [
        ("lr=9", True),
        ("lr=0.001", False),
        ("lr=0.1", False),
    ]
    assert saved_result["label"] == "lr=0.1"
    assert torch_gd.load("run").theta.tolist() == saved_result["runs"][2]["theta"]
    assert {path.name for path in Path("run/tensorboard").iterdir()} == {"lr=9", "lr=0.001", "lr=0.1"}
    assert len(list(Path("run/plots").iterdir())) == 5
    assert "lr=9: Descent diverged" in cli.out
    stored_runs = load_config(Path("run/config.yaml")).build_varied_runs()
    assert [run.label for run in stored_runs] == ["lr=9", "lr=0.001", "lr=0.1"]


def test_compare_command_writes_plots_but_no_model_if_all_runs_diverge(cli):
    Path("config.yaml").write_text(DATA_CONFIG + "train: {method: sgd}")
    saved_result = cli.run("compare", "config.yaml", "vary.lr=90,1e200", "output.labels=a,b")
    assert [run["label"] for run in saved_result["runs"] if run["diverged"]] == ["a", "b"]
    assert "no model" in cli.out
    assert Path("run/plots/loss.png").exists()
    assert not Path("run/model.json").exists()


def test_vary_overrides_compare_section_but_not_command_line(tmp_path):
    values = {
        "data": {"synthetic": {}},
        "train": {"lr": 0.1},
        "compare": {"sgd": {"lr": 0.2, "seed": 7}},
        "vary": {"method": ["batch", "sgd"], "seed": [1], "epochs": [5, 6]},
    }
    config = build_config(values, ["train.epochs=3"])
    actual = {run.label: (run.options.lr, run.options.seed, run.options.epochs) for run in config.build_varied_runs()}
    assert actual == {"method=batch": (0.1, 1, 3), "method=sgd": (0.2, 1, 3)}
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml").model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("vary: {lrr: [1]}", "Did you mean vary.lr"),
        ("vary: {lr: [1, -1]}", "vary.lr cannot be -1"),
        ("vary: {lr: 1}", "list of values"),
        ("vary: 3", "vary cannot be 3"),
        ("vary: {lr: [1, auto]}\noutput: {steps: true}", "lr=auto: output.steps"),
        ("output: {labels: [a]}", "there is none"),
        (f"vary: {{seed: {list(range(40))}, epochs: {list(range(1, 41))}}}", "1,600 runs"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_vary_config_reports_error(text, expected_message, cli):
    Path("config.yaml").write_text(DATA_CONFIG + text)
    assert expected_message in cli.run_and_get_error("compare", "config.yaml", "--out", "run")
    assert not Path("run").exists()


def test_train_command_warns_that_vary_is_unused(cli):
    Path("config.yaml").write_text(DATA_CONFIG + "vary: {lr: [0.1]}")
    cli.run("train", "config.yaml", "output.plots=false")
    assert "vary is not used by train" in cli.err


def test_resumed_run_logs_each_step_once(cli):
    Path("config.yaml").write_text(DATA_CONFIG + "train: {method: minibatch, batch_size: 50, lr: 0.1, record: step}")
    for epochs in (2, 5):
        cli.run("train", "config.yaml", f"train.epochs={epochs}", "output.plots=false", "--resume")
    events = EventAccumulator("run/tensorboard/minibatch-manual").Reload()
    assert [point.step for point in events.Scalars("loss/train")] == list(range(21))
    assert [point.step for point in events.Scalars("loss/train_by_epoch")] == list(range(6))


def test_compare_varies_method_by_default():
    assert [run.options.method for run in compare(X, Y, lr=0.01, epochs=2)] == ["batch", "sgd", "minibatch"]
    with pytest.raises(ConfigError, match=r"vary=\{'lr': \[0.01, 0.1\]\}"):
        compare(X, Y, lr=[0.01, 0.1])


def test_compare_command_sweeps_table_without_config(cli):
    np.save("table.npy", np.c_[Y, X])
    argv = ("vary.lr=0.01,0.1", "train.validation_fraction=0.25", "output.plots=false")
    runs = cli.run("compare", "table.npy", "--target", 1, *argv)["runs"]
    expected = fit(X, Y, lr=0.1, validation_fraction=0.25)
    assert_allclose(runs[1]["theta"], expected.theta)
    assert runs[1]["validation_scores"]["rmse"] == pytest.approx(expected.validation_loss**0.5)
    assert "On the 15 validation rows: RMSE" in expected.summary()
