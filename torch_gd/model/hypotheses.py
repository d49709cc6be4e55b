"""Hypotheses: `nn.Module`s that are linear in θ, with the intercept first."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_gd.model.migration import migrate_polynomial_state
from torch_gd.model.polynomials import PolynomialTerms

FeatureMap = Callable[[Tensor], Tensor]


class Linear(nn.Module):
    """f(x) = θ₀ + θ₁x₁ + … + θ_d x_d, initialized to θ = 0.

    Args:
        features: d, the number of input columns.
        intercept: whether the model has θ₀.
        targets: k, the number of targets.
        dtype, device: those of the parameters.
        theta: initial parameters of shape (1 + d,) or (1 + d, k), which are copied. They override `targets`, `dtype`
            and `device`.
    """

    bias: Tensor | None
    weight: Tensor

    def __init__(
        self,
        features: int,
        intercept: bool = True,
        *,
        targets: int = 1,
        dtype: Any = None,
        device: Any = None,
        theta: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.features = features
        if theta is None:
            target_shape = (targets,) if targets > 1 else ()
            theta = torch.zeros((intercept + features, *target_shape), dtype=dtype, device=device)
        bias, weight = map(torch.clone, theta.split_with_sizes([int(intercept), features]))
        # The bias is registered first, so that `parameters()` has the order of θ.
        self.register_parameter("bias", nn.Parameter(bias) if intercept else None)
        self.register_parameter("weight", nn.Parameter(weight))

    @property
    def theta(self) -> Tensor:
        """A copy of the parameters, of shape (1 + d,) or (1 + d, k)."""
        return torch.cat(list(self.parameters(recurse=False))).detach()

    def load_theta(self, theta: Tensor) -> None:
        """Copy `theta`, of shape (1 + d,) or (1 + d, k), into the parameters."""
        load_parameter_vector(list(self.parameters(recurse=False)), theta.flatten())

    def compute_terms(self, X: Tensor) -> Tensor:
        """Return the columns that θ multiplies, without the constant, of shape (n, n_terms)."""
        return X.unsqueeze(1) if len(X.shape) == 1 else X

    def forward(self, X: Tensor) -> Tensor:
        """Compute the predictions.

        Args:
            X: a tensor of shape (n, d), or any operator with `shape`, `dtype` and `@`.

        Returns:
            The predictions, of shape (n,), or (n, k) for several targets.
        """
        terms = self.compute_terms(X)
        weight = self.weight
        bias = self.bias
        if terms.dtype != weight.dtype:
            terms = terms.to(weight.dtype)
        if bias is None:
            return terms @ weight
        if weight.dim() == 1 and getattr(terms, "layout", None) is torch.strided and terms.numel():
            return torch.addmv(bias, terms, weight)  # one autograd node instead of two
        return terms @ weight + bias


class Line(Linear):
    """f(x) = θ₀ + θ₁x, for x of shape (n,) or (n, 1). The arguments are those of `Linear`."""

    def __init__(self, intercept: bool = True, *, dtype: Any = None, device: Any = None) -> None:
        super().__init__(1, intercept, dtype=dtype, device=device)


class Polynomial(Linear):
    """f(x) = θ₀ + θ₁x + θ₂x² + …, with every product of columns up to `degree`.

    The term xᵏ is evaluated in the Newton basis, as (x − c₁)/s₁ · … · (x − c_k)/s_k. The buffers `centre` and `scale`,
    of shape (degree, d), hold c and s, which default to 0 and 1. A fit with lr="auto" sets them, because monomials of
    values such as years suffer catastrophic cancellation.

    Args:
        degree: the largest total degree of a term.
        binary: the indices of 0/1 columns, whose powers are omitted.
        features, intercept, targets, dtype, device: as for `Linear`.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        features: int,
        degree: int,
        intercept: bool = True,
        *,
        binary: Collection[int] = (),
        targets: int = 1,
        dtype: Any = None,
        device: Any = None,
    ) -> None:
        products = PolynomialTerms(features, degree, binary)
        super().__init__(products.n_terms, intercept, targets=targets, dtype=dtype, device=device)
        self.features = features
        self.degree = degree
        self.products = products
        self.register_buffer("centre", torch.zeros((degree, features), dtype=dtype, device=device))
        self.register_buffer("scale", torch.ones((degree, features), dtype=dtype, device=device))
        self.register_load_state_dict_pre_hook(migrate_polynomial_state)

        # For each degree from 2: the index of each term's parent in the previous degree, and of its last factor.
        parents, columns, exponents = products.recurrence.T
        last_factors = exponents * features + columns
        offsets = np.searchsorted(list(map(len, products.factors)), range(1, degree + 2))
        self._indices_by_degree = [
            ((parents[start:stop] - previous_start).tolist(), last_factors[start:stop].tolist())
            for previous_start, start, stop in zip(offsets, offsets[1:], offsets[2:], strict=False)
        ]

    def compute_terms(self, X: Tensor) -> Tensor:
        factors = ((super().compute_terms(X)[:, None] - self.centre) / self.scale).flatten(1)
        terms_by_degree = [factors[:, : self.features]]
        for parent_indices, factor_indices in self._indices_by_degree:
            terms_by_degree.append(terms_by_degree[-1][:, parent_indices] * factors[:, factor_indices])
        return torch.cat(terms_by_degree, 1)


class FeatureMapModel(Linear):
    """f(x) = θ₀ + θᵀg(x), where g is `feature_map`: from (n, d) tensors of `input_dtype` to (n, n_terms) tensors."""

    def __init__(
        self,
        feature_map: FeatureMap,
        n_terms: int,
        intercept: bool = True,
        *,
        input_dtype: torch.dtype,
        targets: int = 1,
        dtype: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__(n_terms, intercept, targets=targets, dtype=dtype, device=device)
        self.feature_map = feature_map
        self.input_dtype = input_dtype

    def compute_terms(self, X: Tensor) -> Tensor:
        inputs = super().compute_terms(X).to(self.input_dtype)
        return super().compute_terms(self.feature_map(inputs))


def get_term_names(model: Linear | None, column_names: list[str]) -> list[str]:
    """Return the name of each term of `model`. None is treated as a `Linear`."""
    if isinstance(model, Polynomial):
        return model.products.get_names(column_names)
    if isinstance(model, FeatureMapModel):
        return [f"φ{index + 1}" for index in range(len(model.weight))]
    return column_names


def load_parameter_vector(parameters: list[Any], vector: Tensor) -> None:
    """Copy consecutive slices of the flat `vector` into `parameters`."""
    slices = vector.split_with_sizes([parameter.numel() for parameter in parameters])
    with torch.no_grad():
        for parameter, values in zip(parameters, slices, strict=True):
            parameter.copy_(values.view(parameter.shape))
