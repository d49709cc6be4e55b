"""The base class of all losses."""

from dataclasses import dataclass, fields
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from torch_gd.errors import DataError
from torch_gd.model.elementwise import Formula

if TYPE_CHECKING:
    from torch_gd.model.losses import SmoothedLoss


@dataclass(frozen=True)
class PointwiseLoss:
    """A convex function of the linear predictor z = θᵀ[1, x], given the target y.

    A subclass defines the static methods `value(z, y, *fields)` and `derivative(z, y, *fields)`, where `fields` are
    its dataclass fields in order. They are compiled for every back end if they use only arithmetic and the functions
    of `elementwise`. It overrides `inverse_link` if a prediction is not z itself.
    """

    value: ClassVar[Formula]
    derivative: ClassVar[Formula]  # with respect to z

    is_residual_based: ClassVar[bool] = False  # whether the two formulas take r = z − y in place of z and y
    is_classification: ClassVar[bool] = False  # whether y is a class index
    couples_columns: ClassVar[bool] = False  # whether one row's loss depends on all columns of θ together
    curvature: ClassVar[float] = inf  # a bound on the second derivative; infinite if there is none
    quadratic: ClassVar[bool] = False  # whether the second derivative is `curvature` everywhere
    multiple: ClassVar[float] = 1.0  # of the sum over the rows
    mean: ClassVar[bool] = True  # whether that sum is divided by the number of rows

    @cached_property
    def parameters(self) -> tuple[float, ...]:
        """The values of the dataclass fields, which are the last arguments of `value` and `derivative`."""
        return tuple(float(getattr(self, field.name)) for field in fields(self))

    @property
    def is_smooth(self) -> bool:
        """Whether the derivative is continuous."""
        return self.curvature < inf

    def inverse_link(self, z: Tensor) -> Tensor:
        """Return the prediction for the linear predictor `z`."""
        return z

    def count_outputs(self, n_targets: int) -> int:
        """Return the number of columns of θ, for y with `n_targets` columns."""
        return n_targets

    def rounded(self, curvature: float) -> "SmoothedLoss | None":
        """Return this loss smoothed to a second derivative of at most `curvature`; None unless its tails are linear."""
        return None

    def get_scale(self, row_count: Any) -> Any:
        """Return the factor of the sum of `value` over `row_count` rows."""
        return self.multiple / row_count if self.mean else self.multiple

    def sum_values(self, prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the weighted sum of `value` over the rows, for arguments of shape (b,) or (b, k) and weights (b,)."""
        values = self._apply_formula(self.value, prediction, target)
        return values.sum(0) if weight is None else weight @ values

    def compute_weighted_derivatives(self, prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return `derivative` times each row's weight, in the shape and the dtype of `prediction`."""
        derivatives = self._apply_formula(self.derivative, prediction, target).to(prediction.dtype)
        if weight is None:
            return derivatives
        return derivatives * (weight if prediction.dim() == 1 else weight[:, None])

    def __call__(self, prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the loss of these rows as a scalar, summed over the targets.

        Raises:
            DataError: if `prediction` and `target` differ in shape, other than (b,) against (b, 1).
        """
        prediction, target = _align_shapes(prediction, target)
        row_count = len(target) if weight is None else weight.sum()
        return self.sum_values(prediction, target, weight).sum() * self.get_scale(row_count)

    def _apply_formula(self, formula: Formula, prediction: Tensor, target: Tensor) -> Tensor:
        arguments = (prediction - target,) if self.is_residual_based else (prediction, target)
        return formula(*arguments, *self.parameters)


def _align_shapes(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return both in the shape (b,), or (b, k) for k targets, so that (b,) and (b, 1) never broadcast to (b, b)."""
    if prediction.numel() == target.numel() == len(prediction) == len(target):
        return prediction.reshape(-1), target.reshape(-1)
    if prediction.shape != target.shape or target.dim() != 2:
        raise DataError(
            f"prediction has shape {tuple(prediction.shape)} and target has shape {tuple(target.shape)}. "
            "Both must be (n,), or (n, k) for k targets."
        )
    return prediction, target
