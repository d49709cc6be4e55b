"""Proofs that an unpenalized generalized linear model has no minimizer. They need no Hessian."""

from functools import reduce
from math import log

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from torch_gd.data.dataset import Block
from torch_gd.model.glm import Poisson
from torch_gd.model.null_model import get_glm_loss
from torch_gd.model.problem import Problem
from torch_gd.system.devices import to_host

MAX_CANDIDATE_COLUMNS = 32  # they are densified to test their signs
MIN_MARGIN = 1e-3  # between two predictions; far above their rounding errors
INTERPOLATION_TOLERANCE = 1e-6  # of the loss, relative to the mean count


def separates_all_rows(problem: Problem, phi: ndarray, loss: float) -> bool:
    """Return whether the infimum of the loss is 0 and unattained, and `phi`, with this `loss`, is close to it.

    For a classifier, every row's own class is then more probable than all others together.
    """
    row_count = problem.dataset.n_samples
    if problem.penalty or loss * row_count >= log(2):
        return False
    if not problem.loss.is_classification:
        # Whitened columns are independent, so as many as there are rows can fit any predictions, except a mean of 0.
        can_interpolate = problem.is_whitened and problem.n_params >= row_count
        is_close = loss <= INTERPOLATION_TOLERANCE * float(problem.dataset.sample.y.mean())
        return can_interpolate and is_close and not problem.dataset.sample.y.all()
    device_phi = problem.to_tensor(phi)

    def count_errors(block: Block) -> Tensor:
        Z, y, weight = problem.build_design(block)
        is_error = problem.loss.compute_weighted_derivatives(Z @ device_phi, y).abs().amax(1) >= 0.5
        return (is_error if weight is None else is_error & (weight > 0)).sum()[None].double()

    return not problem.dataset.reduce_chunks(count_errors, parallel=False, max_io_blocks=1)[0]


def separates_one_class(problem: Problem, phi: ndarray) -> bool:
    """Return whether a column of a softmax's `phi` ranks all rows of its class above all others.

    A rare class often allows that. With an intercept, the loss then decreases without end as that column grows.
    """
    if problem.penalty or not (problem.loss.couples_columns and problem.intercept):
        return False
    device_phi = problem.to_tensor(phi)

    def reduce_chunk(block: Block) -> ndarray:
        """Return, per class, the highest prediction for other rows, and the negated lowest for its own."""
        Z, y, weight = problem.build_design(block)
        prediction, is_own = Z @ device_phi, get_glm_loss(problem).encode_targets(y) > 0
        values = torch.stack([prediction.where(~is_own, -torch.inf), (-prediction).where(is_own, -torch.inf)])
        values = values if weight is None else values.where(weight[:, None] > 0, -torch.inf)
        return to_host(pad(values, (0, 0, 0, 1), value=-torch.inf).amax(1))  # a rank may have no rows

    local_maxima = reduce(np.maximum, problem.dataset.map_chunks(reduce_chunk, parallel=False, max_io_blocks=1))
    return bool((np.max(problem.dataset.shard.all_gather(local_maxima), 0).sum(0) < -MIN_MARGIN).any())


def has_separating_column(problem: Problem) -> bool:
    """Return whether a column has one sign, and is 0 in all rows of the rarest class, or of a positive count.

    Rare tokens and levels often are. The loss then decreases without end along that column's coefficient.
    """
    dataset, is_poisson = problem.dataset, isinstance(problem.loss, Poisson)
    if problem.penalty or not (is_poisson or problem.loss.is_classification):
        return False
    labels, label_counts = dataset.sample.y.unique(return_counts=True)
    rarest_label = float(labels[label_counts.argmin()])

    def compute_row_masks(block: Block) -> Tensor:
        """Return the indicators of the rows with a positive weight, and of those where the column must be 0."""
        y = block.y[:, 0]
        is_weighted = torch.ones_like(y, dtype=torch.bool) if block.weight is None else block.weight > 0
        return torch.stack([is_weighted, is_weighted & (y > 0 if is_poisson else y == rarest_label)]).double()

    def sum_squares(block: Block) -> Tensor:
        X, masks = problem.cast_block(block).X, compute_row_masks(block).to(problem.dtype)
        ones = masks.new_ones(X.shape[1])
        return torch.stack([X.sum_moments(0 * ones, ones, mask)[1] for mask in masks])

    squares, masked_squares = dataset.reduce_chunks(sum_squares, parallel=False, max_io_blocks=1)
    columns = np.flatnonzero((squares > 0) & (masked_squares == 0))[:MAX_CANDIDATE_COLUMNS]
    if not len(columns):
        return False

    def sum_signs(block: Block) -> Tensor:
        signs = block.X.select_columns(problem.to_tensor(columns)).sign().double()
        return compute_row_masks(block) @ torch.stack([signs, signs.abs()])

    (sign_sums, _), (counts, masked_counts) = dataset.reduce_chunks(sum_signs, parallel=False, max_io_blocks=1)
    return bool(((abs(sign_sums) == counts) & (masked_counts == 0)).any())
