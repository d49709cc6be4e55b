"""Stored runs of formats 2 and 3, one finished and one interrupted per solver.

Each `expected.json` has the values of the version that wrote the runs.
Only the public API and the command line are used.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import torch_gd

FORMAT_DIRECTORIES = [Path(__file__).parents[1] / f"format_{version}" / "solvers" for version in (2, 3)]
EXPECTED = {
    directory / name: expected
    for directory in FORMAT_DIRECTORIES
    for name, expected in json.loads((directory / "expected.json").read_text(encoding="utf-8")).items()
}
# At a fixed learning rate, the number of epochs is part of the config and not a result of a stopping rule.
FIXED_LR_CASES = ["sgd_momentum_average", "batch_fixed_rate", "autograd_adam", "early_stopping"]

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")


@pytest.fixture(params=EXPECTED, ids=lambda directory: f"{directory.parents[1].name}-{directory.name}")
def case_directory(request):
    return request.param


def make_float32_arrays():
    """Return X and Y, large enough for a float32 Gram matrix. `RandomState` is stable across NumPy versions."""
    rng = np.random.RandomState(0)
    X = rng.randint(-8, 9, (105_000, 31), dtype=np.int64)
    Y = X @ rng.randint(-3, 4, (31, 2), dtype=np.int64) + rng.randint(-1, 2, (len(X), 2), dtype=np.int64)
    return X.astype(np.float32), Y.astype(np.float32)


def copy_case(case_directory):
    """Copy the runs, config and data of a case into the working directory, and return four rows of X."""
    shutil.copytree(case_directory, ".", dirs_exist_ok=True)
    if case_directory.name != "newton_float32":
        return pd.read_csv(shutil.copy(case_directory.parent / "table.csv", ".")).head(4)
    X, Y = make_float32_arrays()
    np.save("X.npy", X)
    np.save("Y.npy", Y)
    return X[:4]


def get_tolerance(case_directory, float64_tolerance):
    return 1e-5 if case_directory.name == "newton_float32" else float64_tolerance


def test_finished_run_loads_and_predicts(case_directory, cli):
    X = copy_case(case_directory)
    expected = EXPECTED[case_directory]
    model = torch_gd.load("finished")
    assert model.theta.tolist() == expected["theta"]
    assert_allclose(model.predict(X), expected["predictions"], rtol=get_tolerance(case_directory, 1e-12))
    if case_directory.name != "newton_float32":
        assert cli("predict", "finished", "table.csv", "--only").code == 0, cli.err
        assert_allclose(np.array(cli.out.split()[1:5], float), expected["predictions"], rtol=1e-12)


@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_run_resumes_to_stored_theta(case_directory, state, cli):
    X = copy_case(case_directory)
    expected = EXPECTED[case_directory]
    stored_loss = json.loads(Path("finished/result.json").read_text(encoding="utf-8"))["loss"]
    result = cli.run("train", "config.yaml", "--resume", out=state)
    if case_directory == FORMAT_DIRECTORIES[0] / "lbfgs_quantile" and state == "interrupted":
        # The stored θ is that run's last iterate, and the solver now returns its best one.
        assert result["converged"]
        assert result["loss"] < stored_loss
        return
    assert_allclose(result["theta"], expected["theta"], rtol=get_tolerance(case_directory, 1e-8), atol=1e-10)
    assert_allclose(torch_gd.load(state).predict(X), expected["predictions"], rtol=get_tolerance(case_directory, 1e-8))
    # This case has a preconditioner that is no longer used, so it restarts from epoch 0.
    has_restarted = case_directory.name == "newton_float32"
    assert ("run again" in cli.err) == has_restarted
    if has_restarted:
        assert result["converged"]
        return
    losses = load_file(f"{state}/history.safetensors")["loss"]
    checkpoint_losses = expected["interrupted_losses"]
    assert_allclose(losses[: len(checkpoint_losses)], checkpoint_losses, rtol=1e-12)
    if state == "finished" or case_directory.name in FIXED_LR_CASES:
        assert len(losses) == expected["history_length"]
    else:
        assert result["converged"]


def test_load_of_interrupted_run_suggests_resume(case_directory):
    with pytest.raises(torch_gd.RunError, match="--resume"):
        torch_gd.load(case_directory / "interrupted")
