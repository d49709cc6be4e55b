"""Create the engine that the option `engine` names."""

from numpy import ndarray

from torch_gd.config.options import EngineName, Options
from torch_gd.engines.autograd import AutogradEngine, build_linear_model
from torch_gd.engines.base import Engine
from torch_gd.engines.custom import CustomEngine
from torch_gd.engines.manual import ManualEngine
from torch_gd.model.losses import LossFunction
from torch_gd.model.problem import Problem


def create_linear_engine(
    name: EngineName,
    problem: Problem,
    phi: ndarray,
    options: Options | None = None,
    loss_function: LossFunction | None = None,
) -> Engine:
    """Return an engine for a model that is linear in φ.

    Args:
        name: "manual" or "autograd".
        problem: the objective and the data.
        phi: the starting point, of shape (n_params, n_targets).
        options: the momentum and the optimizer; None for plain gradient steps.
        loss_function: replaces the problem's loss on the autograd engine.
    """
    initial_phi = problem.to_tensor(phi)
    if name == "manual":
        return ManualEngine(problem, initial_phi, options)

    model = build_linear_model(problem, initial_phi)
    if loss_function is None:
        return AutogradEngine(problem, model, options, phi.shape[1])
    assert options is not None
    return CustomEngine(problem, model, options, loss_function, phi.shape[1])
