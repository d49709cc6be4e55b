"""Print the accuracy tables of docs/no-tuning.md, from a directory of the public datasets that it lists.

pip install -e ".[sklearn]"
python scripts/accuracy.py DATA_DIRECTORY
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.timing import print_header, print_row
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import torch_gd
from torch_gd.config.data import Data
from torch_gd.tables.files import load_table

TABLES: dict[str, dict[str, Any]] = {
    "housing.csv": {"target": "median_house_value"},
    "insurance.csv": {"target": "charges"},
    "winequality-red.csv": {"target": "quality"},
    "Concrete_Data.csv": {"target": 9},
    "auto-mpg.data": {"target": 1, "exclude": [9], "separator": "whitespace"},
    "Advertising.csv": {"target": "Sales"},
    "ex1data2.txt": {"target": 3},
    "lifesat.csv": {"target": "Life satisfaction"},
}


def format_correct_digits(actual: Any, certified: Any) -> str:
    """Format the number of correct digits of the worst component. If `certified` is 0, the error is absolute."""
    error = np.abs(np.asarray(actual) - certified) / np.where(np.equal(certified, 0), 1, np.abs(certified))
    return f"{np.clip(-np.log10(max(error.max(), 1e-15)), 0, 15) + 0:.1f}"


def print_nist_accuracy(directory: Path) -> None:
    print_header("set", "manual", "autograd", "std. errors", "`LinearRegression`", "`SGDRegressor`, scaled")
    for name, entry in json.loads((directory / "certified.json").read_text()).items():
        table = np.loadtxt(directory / f"{name}.csv", delimiter=",", skiprows=1)
        X, y = table[:, 1:], table[:, 0]
        degree, intercept = entry["degree"], entry["intercept"]
        results = [
            torch_gd.fit(X, y, degree=degree, intercept=intercept, engine=engine) for engine in ("manual", "autograd")
        ]
        terms = PolynomialFeatures(degree, include_bias=False).fit_transform(X)
        ols = LinearRegression(fit_intercept=intercept).fit(terms, y)
        scaler = StandardScaler(with_mean=intercept).fit(terms)
        sgd = SGDRegressor(fit_intercept=intercept, random_state=0).fit(scaler.transform(terms), y)
        coefficients = sgd.coef_ / scaler.scale_
        baseline_thetas = (
            np.r_[ols.intercept_, ols.coef_],
            np.r_[sgd.intercept_ - coefficients @ scaler.mean_, coefficients],
        )
        print_row(
            name,
            *(format_correct_digits(result.theta, entry["coefficients"]) for result in results),
            format_correct_digits(results[0].std_errors, entry["std_errors"]),
            *(
                format_correct_digits(theta if intercept else theta[1:], entry["coefficients"])
                for theta in baseline_thetas
            ),
        )


def print_table_accuracy(directory: Path) -> None:
    print_header("table", "rows × inputs", "batch", "SGD", "mini-batch", "`SGDRegressor`", "the same, scaled")
    for name, settings in TABLES.items():
        dataset = load_table(Data(path=str(directory / name), missing="drop", **settings)).dataset
        block = dataset.read_rows(0, dataset.n_samples)
        X, y = block.X.to_dense().numpy(), block.y[:, 0].numpy()
        models = [
            make_pipeline(StandardScaler(), LinearRegression()),
            *(torch_gd.GDRegressor(method=method) for method in ("batch", "sgd", "minibatch")),
            SGDRegressor(random_state=0),
            make_pipeline(StandardScaler(), SGDRegressor(random_state=0)),
        ]
        optimal_mse, *mses = (np.mean((model.fit(X, y).predict(X) - y) ** 2) for model in models)
        cells = (f"{excess:.0e}" if (excess := mse / optimal_mse - 1) > 1e-14 else "< 1e-14" for mse in mses)
        print_row(name, f"{len(X):,} × {X.shape[1]}", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="contains the subdirectories nist and tables")
    data_directory = parser.parse_args().data_directory
    warnings.filterwarnings("ignore", module="sklearn")
    print_nist_accuracy(data_directory / "nist")
    print_table_accuracy(data_directory / "tables")
