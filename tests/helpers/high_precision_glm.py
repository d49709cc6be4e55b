"""The optimum of a generalized linear model in 80-digit arithmetic, by Newton's method, independent of torch_gd."""

from decimal import Decimal, localcontext

import numpy as np

from helpers.high_precision import compute_smooth_relu, solve_linear_system, to_decimals

GLM_LOSSES = ["logistic", "softmax", "poisson", "gamma"]
MAX_EXPONENT = Decimal(10_000)
compute_exp = np.vectorize(lambda z: min(max(z, -MAX_EXPONENT), MAX_EXPONENT).exp(), otypes=[object])
compute_log = np.vectorize(lambda value: value.ln(), otypes=[object])


class GlmObjective:
    """The weighted mean loss plus the elastic net penalty, for θ of shape (n_params, k)."""

    def __init__(self, X, y, *, loss, l1=0, l2=0, sample_weight=None, intercept=True):
        weight = np.ones(len(y)) if sample_weight is None else sample_weight
        if loss in ("logistic", "softmax"):
            one_hot = y[:, None] == np.unique(y)
            y = one_hot if loss == "softmax" else one_hot[:, 1]
        self.loss = loss
        self.Z = to_decimals(np.c_[np.ones((len(X), int(intercept))), X][weight > 0])
        self.y = to_decimals(y[weight > 0].reshape(len(self.Z), -1))
        self.weight = to_decimals(weight[weight > 0]) / to_decimals(weight).sum()
        penalized_mask = to_decimals(np.arange(self.Z.shape[1]) >= intercept)[:, None] + 0 * self.y[:1]
        self.l1, self.l2 = penalized_mask * Decimal(l1), penalized_mask * Decimal(l2)
        self.column_scale = np.sqrt(self.weight @ (self.Z - self.Z[0]) ** 2)[:, None] + Decimal("1e-40")

    def compute_rows(self, z):
        """Return each row's loss, its gradient in z, and its Hessian in z."""
        y = self.y
        if self.loss == "poisson":
            mean = compute_exp(z)
            return (mean - y + y * (compute_log(y + (y == 0)) - z))[:, 0], mean - y, mean[:, :, None]
        if self.loss == "gamma":
            ratio = y * compute_exp(-z)
            return (ratio - 1 + z - compute_log(y))[:, 0], 1 - ratio, ratio[:, :, None]
        k = z.shape[1]
        if self.loss == "logistic":  # softmax with a second prediction of 0
            z, y = np.c_[z, 0 * z], np.c_[y, 1 - y]
        z = z - z.max(1, keepdims=True)
        exponentials = compute_exp(z)
        p = (exponentials / exponentials.sum(1, keepdims=True))[:, :k]
        hessians = p[:, :, None] * (np.eye(k, dtype=int) - p[:, None, :])
        return compute_log(exponentials.sum(1)) - (z * y).sum(1), p - y[:, :k], hessians

    def evaluate(self, theta, smoothing=0):
        magnitude = np.sqrt(theta**2 + (smoothing / self.column_scale) ** 2)
        penalty = (self.l1 * magnitude + self.l2 * theta**2 / 2).sum()
        return self.weight @ self.compute_rows(self.Z @ theta)[0] + penalty

    def minimize(self, theta):
        """Return the minimizer. The smoothing of l1 decreases from 1e-3 to 1e-15 of a column's effect."""
        best_theta = theta
        for exponent in (3, 6, 9, 12, 15) if self.l1.any() else (0,):
            smoothing = Decimal(10) ** -exponent
            for _ in range(60):
                _, derivatives, hessians = self.compute_rows(self.Z @ theta)
                _, relu_derivative, relu_curvature = compute_smooth_relu(theta, smoothing / self.column_scale)
                gradient = self.Z.T @ (self.weight[:, None] * derivatives) + self.l2 * theta
                gradient = (gradient + self.l1 * (2 * relu_derivative - 1)).ravel()
                hessian = np.diag((self.l2 + 2 * self.l1 * relu_curvature).ravel())
                for row, weight, row_hessian in zip(self.Z, self.weight, hessians, strict=True):
                    hessian = hessian + np.kron(np.outer(row, weight * row), row_hessian)
                direction = solve_linear_system(hessian, -gradient)
                decrease, value, step_size = -(gradient @ direction), self.evaluate(theta, smoothing), Decimal(1)
                if decrease <= Decimal("1e-45") * value or (exponent and decrease <= smoothing * value):
                    break
                direction = direction.reshape(theta.shape)
                while step_size > 1e-30 and self.evaluate(theta + step_size * direction, smoothing) > value:
                    step_size /= 3
                theta = theta + step_size * direction
            best_theta = min(best_theta, theta, key=self.evaluate)
        return best_theta


def compute_glm_suboptimality(theta, X, y, **options):
    """Return (objective at `theta` − optimal objective) / optimal objective.

    For data that lies on the model, the denominator is the loss of an error of 1/5000 in z. The loss that rounding
    each prediction once adds is subtracted.
    """
    with localcontext(prec=80):
        objective = GlmObjective(X, y, **options)
        machine_epsilon = Decimal(float(np.finfo(theta.dtype).eps))
        theta = to_decimals(theta.reshape(len(theta), -1))
        optimal_theta = objective.minimize(theta)
        curvatures = objective.compute_rows(objective.Z @ optimal_theta)[2].trace(axis1=1, axis2=2)
        errors = 4 * machine_epsilon * (abs(objective.Z) @ abs(optimal_theta)).max(1)
        optimal_loss = objective.evaluate(optimal_theta)
        optimality_gap = objective.evaluate(theta) - optimal_loss - objective.weight @ (curvatures * errors**2)
        is_exact_fit = optimal_loss < Decimal("1e-12") * (objective.weight @ curvatures)
        return float(optimality_gap / (objective.weight @ curvatures / 5000**2 if is_exact_fit else optimal_loss))
