"""Select the back end for a problem."""

from dataclasses import dataclass

from torch_gd.backends.numba.dense import NumbaDenseBackend
from torch_gd.backends.numba.sparse import NumbaSparseBackend
from torch_gd.backends.numpy_passes import NumpyBackend
from torch_gd.backends.reference import ReferenceBackend
from torch_gd.backends.scan import ScanBackend
from torch_gd.backends.triton.backend import TritonBackend
from torch_gd.model.problem import Problem

# Fastest first. The last supports every problem.
BACKENDS: list[ReferenceBackend] = [
    NumpyBackend(),
    NumbaDenseBackend(),
    NumbaSparseBackend(),
    TritonBackend(),
    ScanBackend(),
    ReferenceBackend(),
]


@dataclass(frozen=True)
class BackendSelection:
    """The selected back end, and for each faster one the reason why it was not selected."""

    backend: ReferenceBackend
    unsupported_reasons: dict[str, str]

    @property
    def name(self) -> str:
        """The name of the selected back end."""
        return self.backend.name

    def __str__(self) -> str:
        reasons = "".join(f"\n  not {name}: {reason}" for name, reason in self.unsupported_reasons.items())
        return f"{self.name}: {self.backend.description}{reasons}"


def select_backend(problem: Problem, steps: bool = False) -> BackendSelection:
    """Return the fastest back end for SGD or mini-batch steps if `steps` is true, and otherwise for passes."""
    unsupported_reasons = {}
    for backend in BACKENDS[:-1]:
        if problem.kernel not in ("auto", backend.name):
            unsupported_reasons[backend.name] = f"kernel={problem.kernel} was requested"
        elif reason := backend.get_unsupported_reason(problem, steps):
            unsupported_reasons[backend.name] = reason
        else:
            return BackendSelection(backend, unsupported_reasons)
    return BackendSelection(BACKENDS[-1], unsupported_reasons)
