"""The losses. Each defines the loss of one prediction, and its hand-derived derivative.

For the regression losses that is ρ(r), of the residual r = f(X) − y. Over the b rows of a step the loss is
Σρ(r) / b, and by the chain rule its gradient is Xᵀρ′(r) / b. The autograd engine uses only `value`. The manual engine
and every kernel run `derivative` as it is written here. The losses of generalized linear models are in glm.py.

To add a built-in loss, define its class here, and name it in `LOSS_SPECS` in config/options.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_gd.config.options import LOSS_SPECS
from torch_gd.model.elementwise import absolute, clip, sign
from torch_gd.model.glm import Gamma as Gamma
from torch_gd.model.glm import Logistic as Logistic
from torch_gd.model.glm import Poisson as Poisson
from torch_gd.model.glm import Softmax as Softmax
from torch_gd.model.pointwise import PointwiseLoss as PointwiseLoss

LossFunction = Callable[[Tensor, Tensor], Tensor]  # from a batch's (prediction, target) to a scalar


@dataclass(frozen=True)
class Loss(PointwiseLoss):
    """A convex function ρ of the residual r = z − y, with the minimum ρ(0) = 0.

    A subclass defines the static methods `value(r, *fields)` and `derivative(r, *fields)`.
    """

    is_residual_based = True

    def gradient(self, X: Tensor, r: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the gradient with respect to θ, for X of shape (b, 1 + d) with its column of ones."""
        derivatives = self.compute_weighted_derivatives(r, r.new_zeros(()), weight)
        return X.T @ derivatives * self.get_scale(len(r) if weight is None else weight.sum())


@dataclass(frozen=True)
class MSE(Loss):
    """Σr² / b, with the gradient 2Xᵀr / b."""

    curvature = 2.0
    quadratic = True

    @staticmethod
    def value(r: Any) -> Any:
        return r * r

    @staticmethod
    def derivative(r: Any) -> Any:
        return 2 * r


@dataclass(frozen=True)
class HalfMSE(MSE):
    """Σr² / 2b, with the gradient Xᵀr / b."""

    multiple = 0.5


@dataclass(frozen=True)
class HalfSSE(HalfMSE):
    """½Σr², with the gradient Xᵀr."""

    mean = False


@dataclass(frozen=True)
class Huber(Loss):
    """r² / 2 for |r| ≤ δ, and linear beyond, so that |ρ′| ≤ δ."""

    huber_delta: float = 1.0
    curvature = 1.0

    @staticmethod
    def value(r: Any, delta: float) -> Any:
        clipped = clip(r, -delta, delta)
        return clipped * (r - clipped / 2)

    @staticmethod
    def derivative(r: Any, delta: float) -> Any:
        return clip(r, -delta, delta)

    def rounded(self, curvature: float) -> "SmoothedLoss":
        return SmoothedLoss(-self.huber_delta, self.huber_delta, 0.0, min(curvature, self.curvature))


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss: q·|r| for r < 0, else (1 − q)·|r|. At the optimum, a fraction q of y is below f(X)."""

    quantile: float = 0.5

    @staticmethod
    def value(r: Any, q: float) -> Any:
        return (absolute(r) + (1 - 2 * q) * r) / 2

    @staticmethod
    def derivative(r: Any, q: float) -> Any:
        return (sign(r) + (1 - 2 * q)) / 2

    def rounded(self, curvature: float) -> "SmoothedLoss":
        return SmoothedLoss(-self.quantile, 1 - self.quantile, 0.0, curvature)


@dataclass(frozen=True)
class EpsilonInsensitive(Loss):
    """max(0, |r| − ε)"""

    epsilon: float = 0.1

    @staticmethod
    def value(r: Any, epsilon: float) -> Any:
        return absolute(r - clip(r, -epsilon, epsilon))

    @staticmethod
    def derivative(r: Any, epsilon: float) -> Any:
        return sign(r - clip(r, -epsilon, epsilon))

    def rounded(self, curvature: float) -> "SmoothedLoss":
        return SmoothedLoss(-1.0, 1.0, self.epsilon, curvature)


@dataclass(frozen=True)
class SquaredEpsilonInsensitive(Loss):
    """max(0, |r| − ε)²"""

    epsilon: float = 0.1
    curvature = 2.0

    @staticmethod
    def value(r: Any, epsilon: float) -> Any:
        excess = r - clip(r, -epsilon, epsilon)
        return excess * excess

    @staticmethod
    def derivative(r: Any, epsilon: float) -> Any:
        return 2 * (r - clip(r, -epsilon, epsilon))


@dataclass(frozen=True)
class SmoothedLoss(Loss):
    """A Moreau envelope: 0 for |r| ≤ ε, then ρ″ = `smoothing_curvature`, then linear with ρ′ = `low` or `high`.

    With lr="auto", a non-smooth loss is minimized by continuation: a sequence of these, with increasing curvature.
    """

    low: float
    high: float
    epsilon: float
    smoothing_curvature: float

    @staticmethod
    def value(r: Any, low: float, high: float, epsilon: float, curvature: float) -> Any:
        excess = r - clip(r, -epsilon, epsilon)
        derivative = clip(curvature * excess, low, high)
        return derivative * (excess - derivative / (2 * curvature))

    @staticmethod
    def derivative(r: Any, low: float, high: float, epsilon: float, curvature: float) -> Any:
        return clip(curvature * (r - clip(r, -epsilon, epsilon)), low, high)


# The class for each value of the option `loss`.
LOSSES: dict[str, type[PointwiseLoss]] = {name: globals()[spec.class_name] for name, spec in LOSS_SPECS.items()}


def build_loss(options: Any, classes: Sequence[Any] | None = None) -> PointwiseLoss:
    """Return the loss that `options.loss` names, with its options. `classes` has the labels of a classifier."""
    if LOSSES[options.loss] is Softmax:
        return Softmax(len(classes or ()))
    return LOSSES[options.loss](**{name: getattr(options, name) for name in LOSS_SPECS[options.loss].option_names})


# The losses as functions, for a custom training loop.


def mse(prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Compute the mean squared error.

    Args:
        prediction, target: tensors of shape (b,) or (b, 1), or (b, k) for k targets.
        weight: the weight of each row, of shape (b,). Their sum replaces b in the mean.

    Returns:
        Σr² / b as a scalar, where r = prediction − target.

    Raises:
        DataError: if `prediction` and `target` differ in shape, other than (b,) against (b, 1).
    """
    return MSE()(prediction, target, weight)


def mse_gradient(X: Tensor, r: Tensor, weight: Tensor | None = None) -> Tensor:
    """Compute the gradient of `mse` with respect to θ.

    Args:
        X: the design matrix with its column of ones, of shape (b, 1 + d).
        r: the residuals, of shape (b,) or (b, k).
        weight: as for `mse`.

    Returns:
        2Xᵀr / b, of shape (1 + d,) or (1 + d, k).
    """
    return MSE().gradient(X, r, weight)


def half_mse(prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return Σr² / 2b. The arguments are those of `mse`."""
    return HalfMSE()(prediction, target, weight)


def half_mse_gradient(X: Tensor, r: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return Xᵀr / b. The arguments are those of `mse_gradient`."""
    return HalfMSE().gradient(X, r, weight)


def half_sse(prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return ½Σr². The arguments are those of `mse`."""
    return HalfSSE()(prediction, target, weight)


def half_sse_gradient(X: Tensor, r: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return Xᵀr. The arguments are those of `mse_gradient`."""
    return HalfSSE().gradient(X, r, weight)


def huber(prediction: Tensor, target: Tensor, weight: Tensor | None = None, delta: float = 1.0) -> Tensor:
    """Return Σρ(r) / b, where ρ(r) is r² / 2 for |r| ≤ δ, and δ(|r| − δ/2) beyond. See `mse` for the arguments."""
    return Huber(delta)(prediction, target, weight)


def huber_gradient(X: Tensor, r: Tensor, weight: Tensor | None = None, delta: float = 1.0) -> Tensor:
    """Return Xᵀclip(r, −δ, δ) / b. The arguments are those of `mse_gradient`, and δ = `delta`."""
    return Huber(delta).gradient(X, r, weight)
