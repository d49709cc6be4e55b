"""The losses of generalized linear models: logistic, softmax, Poisson and gamma regression.

Each is a negative log-likelihood of the target y, given the linear predictor z = θᵀ[1, x], and is 0 for a perfect
prediction. Over the b rows of a step, the gradient of its mean is Xᵀ`derivative`(z, y) / b.

Exponents are clipped far outside any fit, so that a row of weight 0 cannot overflow and turn a sum into NaN.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_gd.model.elementwise import Formula, absolute, clip, exp, log, where
from torch_gd.model.pointwise import PointwiseLoss


@dataclass(frozen=True)
class GlmLoss(PointwiseLoss):
    """A loss whose third derivative is bounded by its second, on which the certificate of lr="auto" relies."""

    second_derivative: ClassVar[Formula]  # with the same arguments as `derivative`
    domain: ClassVar[str] = ""  # the condition on y, if `is_outside_domain` tests one

    @property
    def is_smooth(self) -> bool:
        return True

    def link(self, mean: Tensor) -> Tensor:
        """Return the linear predictor whose prediction is `mean`."""
        return mean.log()

    def inverse_link(self, z: Tensor) -> Tensor:
        return z.exp()

    def is_outside_domain(self, y: Tensor) -> Tensor:
        """Return the mask of the targets that violate `domain`."""
        return torch.zeros_like(y, dtype=torch.bool)

    def encode_targets(self, y: Tensor) -> Tensor:
        """Return the values that `inverse_link` estimates, for y of shape (b, n_targets)."""
        return y

    def compute_curvatures(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return `second_derivative` in the shape of `prediction`."""
        return self._apply_formula(self.second_derivative, prediction, target)


@dataclass(frozen=True)
class Logistic(GlmLoss):
    """log(1 + eᶻ) − yz, for y in {0, 1}, with the derivative σ(z) − y. Using exp(−|z|) prevents overflow."""

    curvature = 0.25
    is_classification = True

    @staticmethod
    def value(z: Any, y: Any) -> Any:
        return (absolute(z) + (1 - 2 * y) * z) / 2 + log(1 + exp(-absolute(z)))

    @staticmethod
    def derivative(z: Any, y: Any) -> Any:
        odds = exp(-absolute(z))  # of the less probable class
        return where(z > 0, (1 - y) - y * odds, (1 - y) * odds - y) / (1 + odds)

    @staticmethod
    def second_derivative(z: Any, y: Any) -> Any:
        odds = exp(-absolute(z))
        return odds / ((1 + odds) * (1 + odds))

    def link(self, mean: Tensor) -> Tensor:
        return mean.logit()

    def inverse_link(self, z: Tensor) -> Tensor:
        return z.sigmoid()


@dataclass(frozen=True)
class Softmax(GlmLoss):
    """logsumexp(z) − z[y], for a class index y and one z per class, with the derivative softmax(z) − onehot(y).

    It couples the `n_classes` columns of θ, and `sum_values` divides the loss equally among them.
    """

    n_classes: int
    curvature = 0.5
    is_classification = True
    couples_columns = True

    @staticmethod
    def value(z: Tensor, one_hot_y: Tensor) -> Tensor:
        return z.logsumexp(-1, keepdim=True) - (z * one_hot_y).sum(-1, keepdim=True)

    @staticmethod
    def derivative(z: Tensor, one_hot_y: Tensor) -> Tensor:
        return z.softmax(-1) - one_hot_y

    @staticmethod
    def second_derivative(z: Tensor, one_hot_y: Tensor) -> Tensor:
        """Return the diagonal of the Hessian diag(p) − ppᵀ."""
        probabilities = z.softmax(-1)
        return probabilities * (1 - probabilities)

    def link(self, mean: Tensor) -> Tensor:
        return mean.log() - mean.log().mean(-1, keepdim=True)

    def inverse_link(self, z: Tensor) -> Tensor:
        return z.softmax(-1)

    def count_outputs(self, n_targets: int) -> int:
        return self.n_classes

    def encode_targets(self, y: Tensor) -> Tensor:
        class_indices = y[:, None] if y.dim() == 1 else y[:, :1]
        return (class_indices == torch.arange(self.n_classes, device=y.device)).to(y.dtype)

    def __call__(self, prediction: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Return the mean loss, for predictions of shape (b, n_classes) and b class indices."""
        return self.sum_values(prediction, target, weight).sum() / (len(target) if weight is None else weight.sum())

    def _apply_formula(self, formula: Formula, prediction: Tensor, target: Tensor) -> Tensor:
        z = prediction.unflatten(1, (-1, self.n_classes))  # the columns may belong to several θs
        values = formula(z, self.encode_targets(target)[:, None])
        return (values if values.shape == z.shape else (values / self.n_classes).expand_as(z)).flatten(1)


@dataclass(frozen=True)
class Poisson(GlmLoss):
    """eᶻ − yz + y·log y − y, for y ≥ 0, with the derivative eᶻ − y. It is half the Poisson deviance."""

    domain = "y ≥ 0"

    @staticmethod
    def value(z: Any, y: Any) -> Any:
        return exp(clip(z, -600.0, 600.0)) - y + y * (log(where(y > 0, y, 1.0)) - z)

    @staticmethod
    def derivative(z: Any, y: Any) -> Any:
        return exp(clip(z, -600.0, 600.0)) - y

    @staticmethod
    def second_derivative(z: Any, y: Any) -> Any:
        return exp(clip(z, -600.0, 600.0))

    def is_outside_domain(self, y: Tensor) -> Tensor:
        return y < 0


@dataclass(frozen=True)
class Gamma(GlmLoss):
    """y·e⁻ᶻ + z − log y − 1, for y > 0, with the derivative 1 − y·e⁻ᶻ. It is half the gamma deviance."""

    domain = "y > 0"

    @staticmethod
    def value(z: Any, y: Any) -> Any:
        return y * exp(clip(-z, -600.0, 600.0)) - 1 + (z - log(y))

    @staticmethod
    def derivative(z: Any, y: Any) -> Any:
        return 1 - y * exp(clip(-z, -600.0, 600.0))

    @staticmethod
    def second_derivative(z: Any, y: Any) -> Any:
        return y * exp(clip(-z, -600.0, 600.0))

    def is_outside_domain(self, y: Tensor) -> Tensor:
        return y <= 0
