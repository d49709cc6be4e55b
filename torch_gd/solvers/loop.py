"""The training loop. Fits, comparisons, cross-validation and the search for the optimum all run through it."""

from collections.abc import Callable

from torch_gd.solvers.base import Solver, State, StepContext
from torch_gd.solvers.trajectory import Trajectory


def run_solver(
    solver: Solver[State],
    state: State,
    context: StepContext,
    on_step: Callable[[State, Trajectory], bool] | None = None,
) -> State:
    """Step `solver` until it terminates, reaches `context.last_epoch`, or `on_step` returns True.

    Args:
        solver: the algorithm.
        state: from `solver.init_state`, `solver.load_state`, or an earlier call.
        context: the last epoch, and the receivers of progress.
        on_step: receives the state and the iterates after each step.

    Returns:
        The final state.
    """
    while state.epoch < context.last_epoch and solver.check_termination(state) is None:
        state, trajectory = solver.step(state, context)
        if on_step is not None and on_step(state, trajectory):
            break
    return state
