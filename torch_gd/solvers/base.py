"""The solver interface: `init_state`, `step` and `check_termination` over an immutable state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

from numpy import ndarray

from torch_gd.engines.base import Engine
from torch_gd.solvers.trajectory import MAX_STORED_VALUES, Trajectory, TrajectoryBuffer
from torch_gd.system.limits import get_limits

# Target duration of a group of epochs. It is short if the run may stop at any epoch, so that little work is wasted.
GROUP_SECONDS = 1.0
EARLY_STOPPING_GROUP_SECONDS = 0.003
MAX_EARLY_STOPPING_GROUP = 256  # epochs
PASS_OVERHEAD_SECONDS = 2e-4  # the cost of a pass over the data that does not depend on its size


@dataclass(frozen=True, kw_only=True, eq=False)
class SolverState:
    """Everything that a solver changes during a run, apart from φ and the momentum, which its engine holds.

    A state is never modified, and neither are its arrays, so any state is a valid checkpoint.
    """

    epoch: int = 0
    step: int = 0
    rows_drawn: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name, for `Solver.load_state`."""
        return dict(vars(self))


class Termination(Enum):
    """Why a solver takes no further steps."""

    FINISHED = auto()  # it reached its tolerance, or rounding error prevents further progress
    ABANDONED = auto()  # the problem does not suit the algorithm; see `FallbackSolver`


class StepContext(NamedTuple):
    """What the training loop passes to each `Solver.step`."""

    last_epoch: int  # the step must not go beyond it
    history: TrajectoryBuffer | None = None  # if it is `by_step`, its stride selects the steps to report
    on_progress: Callable[[float], None] | None = None  # receives the fractional number of completed epochs


State = TypeVar("State", bound=SolverState)


class Solver(ABC, Generic[State]):
    """An optimization algorithm. Its attributes are constant; all that changes is in the state and the engine.

    One `step` may run a group of epochs, so that their losses share one pass over the data. The groups depend only
    on the problem's shape, so a resumed run repeats an uninterrupted one bit for bit.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.problem = engine.problem
        self.rows_per_epoch = self.problem.dataset.n_samples

    @abstractmethod
    def init_state(self) -> State:
        """Return the state before the first epoch. It does not read the data."""

    @abstractmethod
    def step(self, state: State, context: StepContext) -> tuple[State, Trajectory]:
        """Run one or more epochs from the engine's φ.

        Returns:
            The new state, and the iterates, of which the first is the starting point.
        """

    def check_termination(self, state: State) -> Termination | None:
        """Return why the solver stops at `state`, or None if it continues until the last epoch."""
        return None

    @abstractmethod
    def describe_steps(self, state: State) -> str:
        """Return the description of the algorithm for `Result.solver`."""

    def load_state(self, values: dict[str, Any]) -> State:
        """Return the state that `SolverState.to_dict` saved. Missing fields keep their initial values."""
        return replace(self.init_state(), **values)

    def get_optimality_gap(self, state: State) -> ndarray | None:
        """Return a bound on loss − optimal loss for each target (NaN until known), or None if it proves none."""
        return None

    def compute_lr_limit(self) -> float:
        """Return a learning rate below which the steps are stable, or 0 if none is known."""
        return 0.0

    def estimate_pass_seconds(self) -> float:
        """Return a rough duration of one pass over the data, from its shape alone."""
        value_count = self.rows_per_epoch * self.problem.dataset.values_per_row
        return PASS_OVERHEAD_SECONDS + value_count * self.engine.value_seconds

    def select_epochs(
        self, epoch: int, last_epoch: int, epoch_seconds: float, may_stop_early: bool, max_epochs: int | None = None
    ) -> range:
        """Return the group of epochs that starts at `epoch`, given the estimated duration of one epoch."""
        if may_stop_early:
            count = min(int(EARLY_STOPPING_GROUP_SECONDS / epoch_seconds), MAX_EARLY_STOPPING_GROUP)
        else:
            count = int(GROUP_SECONDS / epoch_seconds)
        storable_count = MAX_STORED_VALUES // max(self.engine.theta.numel(), 1)
        count = min(count, storable_count, self.engine.max_epochs_per_group, get_limits().max_epochs_per_group)
        count = max(1, min(count, max_epochs or count))
        return range(epoch, min(last_epoch, (epoch // count + 1) * count))
