"""Multiple targets, sparse data, penalties and quantile regression, versus specialized libraries."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import Lasso, LassoCV, Ridge

import torch_gd
from benchmarks import peers
from benchmarks.comparison import compare_with_baselines, print_comparison_header
from benchmarks.timing import RNG, correlate_columns, format_shape, make_data


def benchmark_multiple_targets() -> None:
    print_comparison_header()
    cases: list[tuple[str, int, int, int, Any]] = [
        ("ridge", 200_000, 512, 64, 1e-3),
        ("least squares", 150_000, 384, 40, 0.0),
        ("least squares", 20_000, 512, 1000, 0.0),
        ("ridge with an `l2` per target", 20_000, 512, 1000, np.geomspace(1e-4, 1, 1000)),
    ]
    for model_name, n_samples, n_features, n_targets, l2 in cases:
        X = make_data(n_samples, n_features)[0]
        correlate_columns(X)
        Y = X @ RNG.standard_normal((n_features, n_targets), np.float32) / 20
        Y += RNG.standard_normal(Y.shape, np.float32)
        fit = partial(torch_gd.fit, X, Y, loss="half_mse", l2=l2)
        # With several strengths, the Cholesky solver factorizes once per target.
        model = Ridge(l2 * len(X), solver="cholesky" if np.ndim(l2) == 0 else "svd")
        baselines = {f"`Ridge`, {model.solver}": partial(_fit_multiple_targets, model, X, Y)}
        name = f"{model_name}, {n_targets:,} targets, {format_shape(*X.shape)}"
        compare_with_baselines(name, fit, baselines, _make_objective(X, Y, l2=l2), 1e-6)


def benchmark_sparse_rows() -> None:
    print_comparison_header()
    n_samples, n_features = 1_000_000, 200_000
    entries_per_row = 30
    entry_count = n_samples * entries_per_row
    indices = (n_features ** RNG.random(entry_count)).astype(np.int32) - 1  # Zipf's law, as for word counts
    indptr = np.arange(0, entry_count + 1, entries_per_row, dtype=np.int32)
    X = sparse.csr_matrix((RNG.random(entry_count, np.float32), indices, indptr), (n_samples, n_features))
    X.sum_duplicates()
    y = X @ RNG.standard_normal(n_features, np.float32) + RNG.standard_normal(n_samples, np.float32)
    name = f"{format_shape(n_samples, n_features)}, sparse"
    l2 = 1e-6
    fit = partial(torch_gd.fit, X, y, loss="half_mse", method="sgd", lr=0.003, epochs=5)
    baselines: dict[str, Any] = {"`SGDRegressor`": partial(peers.fit_sgd_regressor, X, y, 0.003, 5)}
    compare_with_baselines(f"SGD, 5 epochs, {name}", fit, baselines, _make_objective(X, y), 0.1)
    X, y = X.astype(np.float64), y.astype(np.float64)
    baselines = {
        "SciPy's CG, scaled": partial(_fit_jacobi_cg, X, y, l2),
        "`Ridge`, sparse_cg": partial(peers.fit_estimator, Ridge(l2 * n_samples, solver="sparse_cg", tol=1e-6), X, y),
    }
    fit = partial(torch_gd.fit, X, y, loss="half_mse", l2=l2)
    compare_with_baselines(f"ridge, float64, {name}", fit, baselines, _make_objective(X, y, l2=l2), 1e-6)


def benchmark_categorical_levels() -> None:
    from glum import GeneralizedLinearRegressor

    print_comparison_header()
    X, y = make_data(1_000_000, 10, np.float64)
    frame = pd.DataFrame(X).add_prefix("x")
    blocks = [sparse.csr_array(X)]
    for level_count in (5000, 500, 20):
        codes = RNG.integers(level_count, size=len(y))
        levels = [f"level {code:04}" for code in range(level_count)]
        frame[f"of {level_count}"] = pd.Categorical.from_codes(codes, levels)
        blocks.append(sparse.eye_array(level_count, format="csr")[codes])
        y += RNG.standard_normal(level_count)[codes]
    fit = partial(torch_gd.fit, frame, y, loss="half_mse", l2=1e-5)
    baseline = partial(peers.fit_estimator, GeneralizedLinearRegressor(alpha=1e-5, l1_ratio=0), frame, y)
    objective = _make_objective(sparse.hstack(blocks, "csr"), y, l2=1e-5)
    compare_with_baselines("ridge, 1M rows, 10 numbers and 5,520 levels", fit, {"glum": baseline}, objective, 1e-6)


def benchmark_lasso() -> None:
    import celer
    import skglm

    print_comparison_header()
    for X, y in _generate_lasso_data():
        l1 = abs(X.T @ (y - y.mean())).max() / len(y) / 20
        models = {
            "`Lasso`": Lasso(l1, tol=1e-6, precompute=len(X) > X.shape[1]),
            "skglm": skglm.Lasso(l1, tol=1e-6),
            "celer": celer.Lasso(l1, tol=1e-6),
        }
        baselines: dict[str, Any] = {name: partial(peers.fit_estimator, model, X, y) for name, model in models.items()}
        fit = partial(torch_gd.fit, X, y, loss="half_mse", l1=l1)
        name = f"lasso, float64, {format_shape(*X.shape)}"
        compare_with_baselines(name, fit, baselines, _make_objective(X, y, l1), 1e-6)


def benchmark_cross_validation() -> None:
    """Both search the same 50 strengths. Their folds differ, so the selected models agree only approximately."""
    print_comparison_header()
    for X, y in _generate_lasso_data():
        fit = partial(torch_gd.fit, X, y, loss="half_mse", l1="cv", standardize_penalty=False)
        result: Any = fit()
        baseline = partial(peers.fit_estimator, LassoCV(alphas=result.path.values.numpy(), cv=5), X, y)
        name = f"50 strengths × 5 folds, float64, {format_shape(*X.shape)}"
        compare_with_baselines(name, fit, {"`LassoCV`": baseline}, _make_objective(X, y, result.options.l1), 0.02)


def benchmark_quantile() -> None:
    import statsmodels.api as sm

    print_comparison_header()
    X, y = make_data(300_000, 30, np.float64)

    def compute_pinball_loss(theta: Any) -> float:
        residuals = y - X @ theta[1:] - theta[0]
        return float(np.maximum(0.9 * residuals, -0.1 * residuals).mean())

    def fit_quantreg() -> Any:
        with warnings.catch_warnings(action="ignore"):
            return sm.QuantReg(y, sm.add_constant(X)).fit(0.9).params

    fit = partial(torch_gd.fit, X, y, loss="quantile", quantile=0.9)
    name = f"the 0.9 quantile, float64, {format_shape(*X.shape)}"
    compare_with_baselines(name, fit, {"`QuantReg`": fit_quantreg}, compute_pinball_loss, 1e-6)


def _generate_lasso_data() -> Any:
    for n_samples, n_features in ((500_000, 200), (1000, 20_000)):
        X = RNG.standard_normal((n_samples, n_features))
        correlate_columns(X)
        support = RNG.choice(n_features, 30, replace=False)
        yield X, X[:, support] @ RNG.standard_normal(30) + RNG.standard_normal(n_samples)


def _fit_multiple_targets(model: Any, X: Any, Y: Any) -> Any:
    model.fit(X, Y)
    return np.vstack([model.intercept_, model.coef_.T])


def _make_objective(X: Any, y: Any, l1: float = 0, l2: Any = 0) -> Callable[[Any], float]:
    def compute_objective(theta: Any) -> float:
        coef = theta[1:]
        squared_error = ((X @ coef + theta[0] - y) ** 2).sum()
        return float(squared_error / (2 * len(y)) + l1 * abs(coef).sum() + (l2 / 2 * coef**2).sum())

    return compute_objective


def _fit_jacobi_cg(X: Any, y: Any, l2: float) -> Any:
    """Solve the implicitly centered normal equations by conjugate gradient with a Jacobi preconditioner."""
    n_samples, n_features = X.shape
    mean = X.T @ np.ones(n_samples) / n_samples
    diagonal = np.bincount(X.indices, X.data**2, n_features) / n_samples - mean**2 + l2

    def multiply_hessian(vector: Any) -> Any:
        return X.T @ (X @ vector - mean @ vector) / n_samples + l2 * vector

    hessian = LinearOperator((n_features, n_features), multiply_hessian, dtype=X.dtype)
    coef = cg(hessian, X.T @ (y - y.mean()) / n_samples, rtol=1e-7, M=sparse.diags_array(1 / diagonal))[0]
    return np.r_[y.mean() - mean @ coef, coef]
