"""Gradient descent for linear and generalized linear models on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch_gd.errors import (
    ConfigError,
    ConvergenceWarning,
    DataError,
    DivergenceError,
    Notice,
    RunError,
    TorchGDError,
)

if TYPE_CHECKING:
    from torch_gd import textbook as textbook
    from torch_gd.api import compare as compare
    from torch_gd.api import fit as fit
    from torch_gd.api import normal_equation as normal_equation
    from torch_gd.estimators import GDClassifier as GDClassifier
    from torch_gd.estimators import GDRegressor as GDRegressor
    from torch_gd.model import losses as losses
    from torch_gd.model import penalties as penalties
    from torch_gd.model.hypotheses import Line as Line
    from torch_gd.model.hypotheses import Linear as Linear
    from torch_gd.model.hypotheses import Polynomial as Polynomial
    from torch_gd.report import plots as plots
    from torch_gd.report.animation import animate as animate
    from torch_gd.report.steps import step_table as step_table
    from torch_gd.results.comparison import Comparison as Comparison
    from torch_gd.results.predictor import Predictor as Predictor
    from torch_gd.results.result import History as History
    from torch_gd.results.result import Result as Result
    from torch_gd.runs.saved import load as load
    from torch_gd.textbook.minimization import minimize as minimize
    from torch_gd.training.callbacks import EpochEvent as EpochEvent

# The module of each public name. It is imported on first use, so that `torch-gd --help` does not import torch.
_LAZY_MODULES = {
    "fit": "api",
    "compare": "api",
    "Result": "results.result",
    "Comparison": "results.comparison",
    "History": "results.result",
    "Predictor": "results.predictor",
    "EpochEvent": "training.callbacks",
    "normal_equation": "api",
    "minimize": "textbook.minimization",
    "step_table": "report.steps",
    "animate": "report.animation",
    "load": "runs.saved",
    "Line": "model.hypotheses",
    "Linear": "model.hypotheses",
    "Polynomial": "model.hypotheses",
    "GDRegressor": "estimators",
    "GDClassifier": "estimators",
    "losses": "model.losses",
    "penalties": "model.penalties",
    "textbook": "textbook",
    "plots": "report.plots",
}

__all__ = [
    "ConfigError",
    "ConvergenceWarning",
    "DataError",
    "DivergenceError",
    "Notice",
    "RunError",
    "TorchGDError",
]
__all__ += [name for name, module in _LAZY_MODULES.items() if module != "estimators"]  # which needs scikit-learn


def __getattr__(name: str) -> Any:
    if name == "__version__":
        distributions = import_module("importlib.metadata").distributions(name="torch-gd")
        return next((distribution.version for distribution in distributions), "unknown")  # if it is not installed
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'torch_gd' has no attribute {name!r}")
    module = import_module(f"torch_gd.{_LAZY_MODULES[name]}")
    is_module = module.__name__.endswith(f".{name}")
    globals()[name] = module if is_module else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES})
