"""Resource limits: the sizes at which the package chunks, streams, or changes to a cheaper algorithm."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceLimits:
    """The defaults suit real data. Tests pass smaller limits, so that small inputs take the paths of large ones."""

    # Datasets
    memory_bytes: int | None = None  # total memory of each device; None to query the device
    io_block_rows: int | None = None  # rows per read of streamed data; None to derive it from the row size
    shuffle_window_blocks: int = 64  # I/O blocks that are shuffled together, about 100 MB
    max_copied_input_values: int = 2**18  # smaller inputs are copied, which is cheaper than detecting modification
    max_loader_bytes: int = 2**28  # a larger DataLoader is spooled to disk

    # Tables
    table_chunk_cells: int = 2**22  # 32 MB of float64
    text_block_bytes: int = 2**23  # large enough for several parser threads
    npy_buffer_bytes: int = 2**20  # stays in a core's cache between the read and the copy
    max_levels: int = 1_000_000  # per categorical column
    max_dense_levels: int = 256  # one-hot columns up to which a table is always stored densely
    max_dense_table_values: int = 4_000_000  # matrix size up to which a table is always stored densely

    # Preconditioning
    max_whitened_columns: int = 4096  # of the shorter side of X
    cheap_whitening_flops: float = 2e9  # whitening that needs fewer multiplications is always done
    max_full_decomposition_columns: int = 300  # with more, only the collinear columns are decomposed
    max_densified_values: int = 2**22  # smaller sparse matrices are densified for SGD with lr="auto"

    # Solvers
    max_uncompiled_values: int = 2**15  # of X and y; passes over smaller data use NumPy instead of compiled kernels
    max_epochs_per_group: int = 4096  # between two evaluations of the loss
    max_plan_steps: int = 2**18  # per kernel call
    max_uploaded_order_rows: int = 2**16  # a GPU computes a longer row order itself, in slices of at least this size
    max_history_rows: int = 2**17
    max_working_set: int = 3000  # columns of the proximal Newton solver's Gram matrix
    max_cv_gram_columns: int = 2048  # for cross-validation on Gram matrices


_current_limits = ContextVar("limits", default=ResourceLimits())  # noqa: B039 (the default is immutable)


def get_limits() -> ResourceLimits:
    """Return the limits of the current context."""
    return _current_limits.get()


@contextmanager
def use_limits(limits: ResourceLimits) -> Iterator[None]:
    """Apply `limits` to all work inside the `with` block, including tasks that it submits to the thread pool."""
    token = _current_limits.set(limits)
    try:
        yield
    finally:
        _current_limits.reset(token)
