"""`converged=True` is never contradicted by an independent solution in high precision.

`CONVERGENCE_CASES=3000` draws more cases.
"""

import os
import random
import warnings

import numpy as np
import pytest
from helpers.high_precision import compute_suboptimality
from helpers.high_precision_glm import GLM_LOSSES, compute_glm_suboptimality
from helpers.reference_model import NON_SMOOTH_LOSSES
from scipy import sparse

import torch_gd
from torch_gd.model.losses import LOSSES

RESIDUAL_LOSSES = [name for name in LOSSES if name not in GLM_LOSSES]
CASE_COUNT = int(os.environ.get("CONVERGENCE_CASES", "250"))


def draw_ill_conditioned_case(seed):
    """Return X, y, the options of the objective, and those of the solver.

    The cases combine offsets, scales, outliers, near-collinearity, mixed dtypes, weights and penalties.
    """
    rng, choose = np.random.default_rng(seed), random.Random(seed).choice
    n_samples, n_features = choose([12, 40, 70]), choose([1, 2, 4])
    X = rng.standard_t(choose([2, 30, 30]), (n_samples, n_features))
    y = X @ rng.normal(size=n_features) + choose([1, 1, 1e-3, 0]) * rng.normal(size=n_samples)
    if n_features > 1 and choose([True, False]):
        X[:, 1] = X[:, 0] + choose([1e-2, 1e-5, 1e-7, 1e-10, 0]) * X[:, 1]
    if choose([True, False, False, False]):
        X[:, -1] = np.arange(n_samples) % choose([2, n_samples]) == 1
    if choose([True, False, False, False]):
        X[choose(range(n_samples)), : choose([1, n_features])] = choose([1e3, 999_999_999, 1e20])
    target_scale = choose([1, 1, 1e-6, 1e9])
    X = (X + choose([0, 0, 30, 1e6])) * np.array([choose([1, 1, 1e-8, 1e12]) for _ in range(n_features)])
    y = (y + choose([0, 0, 1e3, 1e7])) * target_scale
    if choose([True, False, False]):
        y[choose(range(n_samples))] = choose([50, 999_999_999, -1e18]) * target_scale
    X, y = X.astype(choose(["f8", "f8", "f4"])), y.astype(choose(["f8", "f8", "f4"]))
    if n_features > 1 and choose([True, False, False]):
        X[:, 0] = X[:, 0].astype("f4")

    options = {"loss": choose(RESIDUAL_LOSSES), "intercept": choose([True, True, True, False])}
    options |= {
        "huber": {"huber_delta": choose([1.0, target_scale])},
        "quantile": {"quantile": choose([0.5, 0.9])},
    }.get(options["loss"], {"epsilon": 0.1 * target_scale} if "epsilon" in options["loss"] else {})
    options |= choose([{}, {}, {"l2": choose([1e-6, 0.1])}, {"l1": choose([1e-4, 0.1])}, {"l1": 0.01, "l2": 0.01}])
    if choose([True, False, False]):
        options["sample_weight"] = rng.integers(0, 4, n_samples) * choose([1, 1e-6]) + 1e-6 * np.eye(n_samples)[0]
    method = choose(["batch", "batch", "sgd", "minibatch"])
    engine = choose(["manual"] * 7 + ["autograd"])
    epochs = {"manual": 3000, "autograd": 300 if method == "batch" else 20}[engine]
    return X, y, options, {"method": method, "engine": engine, "epochs": epochs}


def draw_glm_case(seed):
    """Return the features, penalty and solver of `draw_ill_conditioned_case`, with the target of a GLM."""
    X, signal, options, solver_options = draw_ill_conditioned_case(seed)
    rng, choose = np.random.default_rng([seed, 1]), random.Random(-seed).choice
    signal_range = float(np.ptp(np.quantile(signal, [0.2, 0.8]))) or 1.0
    z, loss = (
        choose([1, 1, 4]) * np.clip((signal - np.median(signal)) / signal_range, -3, 3).astype(float),
        choose(GLM_LOSSES),
    )
    y = {
        "logistic": z + rng.logistic(size=len(z)) > choose([0, 2]),
        "softmax": np.argmax(np.c_[z, -z, 0 * z] + rng.gumbel(size=(len(z), 3)), 1),
        "poisson": rng.poisson(np.exp(z) * choose([0.3, 5, 1e6])) * choose([1, 1, 1e-6]),
        "gamma": rng.gamma(choose([0.5, 1e4]), np.exp(z)) * choose([1, 1e-6, 1e9]),
    }[loss]
    if loss in ("logistic", "softmax"):
        y[:2] = [0, 1]
    options = {name: options[name] for name in options.keys() & {"intercept", "l1", "l2", "sample_weight"}}
    return X, y, options | {"loss": loss}, solver_options


@pytest.mark.parametrize(
    ("draw_case", "seed"),
    [(draw_ill_conditioned_case, seed) for seed in range(CASE_COUNT)]
    + [(draw_glm_case, seed) for seed in range(CASE_COUNT // 2)],
)
def test_converged_fit_is_within_tolerance_of_high_precision_optimum(draw_case, seed):
    X, y, options, solver_options = draw_case(seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = torch_gd.fit(X, y, **options, **solver_options)
    categories = [warning.category for warning in caught]
    assert result.converged != (torch_gd.ConvergenceWarning in categories)
    if not result.converged:
        return

    is_batch = solver_options["method"] == "batch"
    batch_tolerance, stochastic_tolerance = (1e-6, 1e-3) if options["loss"] in NON_SMOOTH_LOSSES else (1e-9, 1e-4)
    tolerance = batch_tolerance if is_batch else stochastic_tolerance
    theta = result.theta.numpy()
    if theta.dtype == np.float32:
        tolerance += 1e-6
    if torch_gd.Notice in categories:  # a direction of rounding error was dropped; it can fit some noise by chance
        tolerance += np.expm1(20 / max(len(y) - len(theta), 1))
    compute_reference = compute_glm_suboptimality if options["loss"] in GLM_LOSSES else compute_suboptimality
    assert compute_reference(theta, X, y, **options) <= tolerance


def draw_rank_deficient_case(seed):
    """Return a design of nested one-hot columns, a target by which its rows are sorted, and options."""
    rng, choose = np.random.default_rng(seed), random.Random(seed).choice
    row_count, level_count = choose([60, 2000, 6000]), choose([6, 30, 90])
    level = choose([rng.integers(0, level_count, row_count), rng.zipf(1.5, row_count) % level_count])
    parent = rng.integers(0, level_count // 2, level_count)[level]
    region = parent // 3 + (rng.random(row_count) < choose([0, 0.2]))
    X = np.concatenate([codes[:, None] == np.unique(codes) for codes in (level, parent, region)], axis=1)
    X = np.c_[X, rng.normal(3, 1, (level_count, choose([0, 1])))[level]]
    y = rng.lognormal(0, 0.4, level_count)[level] + choose([1, 0.1, 1e-3]) * rng.normal(size=row_count)
    y = (np.round(y, choose([3, 15])) + choose([0, 100])) * choose([1, 1e-5, 4e7])
    order = np.argsort(choose([y, -y]), kind="stable")
    options = {
        "intercept": choose([True, True, False]),
        "l2": choose([0, 0, 0, 1e-10, 1e-3]),
        "sample_weight": choose([None, None, rng.integers(1, 5, row_count)]),
    }
    return X[order], y[order], options


@pytest.mark.parametrize("seed", range(CASE_COUNT // 6))
def test_fit_reaches_optimum_of_sorted_rank_deficient_sparse_design(seed, set_limits):
    if seed % 4:  # selects conjugate gradient, as for a design that is too wide to whiten
        set_limits(max_whitened_columns=0)
    X, y, options = draw_rank_deficient_case(seed)
    with warnings.catch_warnings(action="ignore", category=torch_gd.Notice):
        result = torch_gd.fit(sparse.csr_array(X), y, epochs=2000, **options)

    # The same objective as one least-squares problem, for an SVD.
    intercept, weight = int(options["intercept"]), options["sample_weight"]
    weight = np.ones(len(y)) if weight is None else weight
    row_scale = np.sqrt(weight / weight.sum())
    design = np.c_[np.ones((len(y), intercept)), X] * row_scale[:, None]
    design = np.r_[design, np.sqrt(options["l2"] / 2) * np.eye(design.shape[1])[intercept:]]
    target = np.r_[y * row_scale, np.zeros(X.shape[1])]
    optimal_loss = np.sum((design @ np.linalg.lstsq(design, target, rcond=1e-12)[0] - target) ** 2)
    assert result.converged
    assert np.sum((design @ result.theta.numpy() - target) ** 2) <= optimal_loss * (1 + 1e-9)
    assert result.theta.abs().max() < 100 * abs(y).max()


def test_most_ill_conditioned_cases_converge_within_500_epochs():
    cases = map(draw_ill_conditioned_case, range(200))
    with warnings.catch_warnings(action="ignore"):
        results = [torch_gd.fit(X, y, epochs=500, **options) for X, y, options, _ in cases]
    assert sum(result.converged for result in results) > 180


@pytest.mark.parametrize("loss", RESIDUAL_LOSSES)
def test_high_precision_reference_detects_suboptimal_theta(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2)) + 1e4
    y = X.sum(1) + rng.normal(size=30)
    options = {"loss": loss, "l1": 0.01}
    theta = torch_gd.fit(X, y, **options).theta.numpy()
    assert compute_suboptimality(theta, X, y, **options) < 1e-6
    assert compute_suboptimality(theta + np.array([-100, 0.01, 0]), X, y, **options) > 1e-6
