"""Convert a checkpoint of format 1 or 2 to the current format."""

from typing import Any

import numpy as np

from torch_gd.config.options import Options
from torch_gd.errors import warn
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.training.preparation import PreparedProblem, use_training_context

LOSS_RTOL = 1e-4  # a float32 run measured its loss no more precisely

# The current name of each stored solver field that carries over. The other fields are initialized again.
COMMON_FIELDS = {"epoch": "epoch", "step": "step", "drawn": "rows_drawn"}
STOCHASTIC_FIELDS = {"averaged": "averaged_steps"}
ANNEALING_FIELDS = {
    "pace": "contraction_rate",
    "horizon": "stage_length",
    "stage_end": "stage_end",
    "stage_excess": "stage_excess",
    "slow_gain": "slow_decrease",
    "now": "excess",
    "flatness": "lr_factors",
    "done": "is_converged",
}
CERTIFIED_FIELDS = {"gap": "gap", "done": "is_finished", "whitened": "is_fallback"}

# Likewise for the state of one target.
CONTINUATION_FIELDS = {
    "phi": "phi",
    "here": "evaluation",
    "bend": "smoothing_curvature",
    "slack": "smoothing_gap",
    "best": "best_bound",
    "stalls": "stalled_steps",
    "gap": "gap",
    "done": "is_finished",
    "residual": "typical_residual",
    "yardstick": "reference_loss",
}
LBFGS_FIELDS = {"memory": "curvature_pairs", "moves": "step", "inverse": "inverse_hessian"}
PROXIMAL_NEWTON_FIELDS = {"members": "working_set", "gram": "gram", "model": "hessian"}
FISTA_FIELDS = {"accelerated": "is_fallback", "previous": "previous", "momentum": "momentum", "stiffness": "lipschitz"}


def migrate_checkpoint(checkpoint: dict[str, Any], prepared: PreparedProblem) -> dict[str, Any] | None:
    """Return a checkpoint of any format in the current one, or None if the run must restart from epoch 0."""
    options = prepared.spec.options
    if "method" in checkpoint:
        checkpoint = _convert_format_1_to_2(checkpoint, options)
    if "record" not in checkpoint:
        return checkpoint

    record = checkpoint["record"]
    last_point = Trajectory(*record["last"])
    if not has_same_preconditioner(last_point, prepared):
        warn("The checkpoint has the preconditioner of an earlier version, so its epochs are run again.")
        return None
    return {
        "engine": checkpoint["engine"],
        "solver": _convert_solver_state(checkpoint["solver"], last_point, options),
        "history": {"stride": record["stride"], "segments": record["traces"], "last_point": last_point},
        "initial_loss": checkpoint["guard"][0],
        "lowest_loss": checkpoint["guard"][1],
        "best_point": checkpoint["best"],
        "stop_reason": checkpoint["stopped"],
    }


def has_same_preconditioner(last_point: Trajectory, prepared: PreparedProblem) -> bool:
    """A checkpoint stores φ and not the preconditioner. If that has changed, φ no longer gives the stored loss."""
    if not (prepared.parameterization.is_whitened or prepared.spec.options.has_automatic_lr):
        return True
    if last_point.phi.shape[1] != prepared.engine.problem.n_params:
        return False
    with use_training_context(prepared.inputs):
        return np.allclose(prepared.engine.compute_losses(last_point.phi), last_point.loss, LOSS_RTOL, 0)


def _convert_solver_state(values: dict[str, Any], last_point: Trajectory, options: Options) -> dict[str, Any]:
    field_names = dict(COMMON_FIELDS)
    if options.method != "batch":
        field_names |= STOCHASTIC_FIELDS
    if options.has_automatic_lr:
        field_names |= CERTIFIED_FIELDS if options.method == "batch" else ANNEALING_FIELDS
    state = _rename_fields(values, field_names)
    if "searches" in values:
        state["target_states"] = [_convert_target_state(target_values) for target_values in values["searches"]]
        state["best"] = (last_point.phi[0], last_point.loss[0])
    return state


def _convert_target_state(values: dict[str, Any]) -> dict[str, Any]:
    if "memory" in values:
        return _rename_fields(values, CONTINUATION_FIELDS | LBFGS_FIELDS)
    solver_fields = FISTA_FIELDS if values["accelerated"] else PROXIMAL_NEWTON_FIELDS
    return _rename_fields(values, CONTINUATION_FIELDS | solver_fields)


def _rename_fields(values: dict[str, Any], field_names: dict[str, str]) -> dict[str, Any]:
    return {field_names[name]: value for name, value in values.items() if name in field_names}


def _convert_format_1_to_2(checkpoint: dict[str, Any], options: Options) -> dict[str, Any]:
    record = checkpoint["record"]
    segments = [_add_target_axis(segment) for segment in record["traces"]]
    counter_names = COMMON_FIELDS | STOCHASTIC_FIELDS
    # Format 1 has no certificate, so with lr="auto" the solver continues until it has its own.
    is_uncertified = options.has_automatic_lr and checkpoint["stopped"] == "optimum"
    return checkpoint | {
        "solver": {name: value for name, value in checkpoint["method"].items() if name in counter_names},
        "record": record | {"traces": segments, "last": _add_target_axis(record["last"])},
        "best": checkpoint["best"] and _add_target_axis(checkpoint["best"]),
        "stopped": None if is_uncertified else checkpoint["stopped"],
    }


def _add_target_axis(columns: list[np.ndarray]) -> Trajectory:
    """Add the target axis, which format 1 lacked."""
    step, epoch, phi, loss, lr, norm, validation_loss = columns
    return Trajectory(step, epoch, phi[..., None], loss[:, None], lr, norm[:, None], validation_loss[:, None])
