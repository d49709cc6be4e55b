"""The optimum of any built-in loss and penalty in 80-digit arithmetic, by Newton's method with continuation.

It is independent of torch_gd: it uses no preconditioner, and smooths non-differentiable points with square roots.
"""

from decimal import Decimal, localcontext

import numpy as np

to_decimals = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])
MIN_STEP_SIZE = Decimal("1e-40")


def compute_smooth_relu(x, smoothing):
    """Return max(x, 0), smoothed over an interval of length `smoothing`, and its first two derivatives."""
    root = np.sqrt(x * x + smoothing * smoothing)
    return (x + root) / 2, (1 + x / root) / 2, smoothing * smoothing / (2 * root**3)


class Objective:
    """The weighted mean loss plus the elastic net penalty, on arrays of `Decimal`."""

    def __init__(self, X, y, *, loss="mse", l1=0, l2=0, sample_weight=None, intercept=True, **loss_parameters):
        self.loss = loss
        self.Z = to_decimals(np.c_[np.ones((len(X), int(intercept))), X])
        self.y = to_decimals(y)
        self.weight = to_decimals(np.ones(len(y)) if sample_weight is None else sample_weight)
        penalized_mask = to_decimals(np.arange(self.Z.shape[1]) >= intercept)
        self.l1 = penalized_mask * Decimal(l1)
        self.l2 = penalized_mask * Decimal(l2)
        self.delta = Decimal(loss_parameters.get("huber_delta", 1.0))
        self.quantile = Decimal(loss_parameters.get("quantile", 0.5))
        self.epsilon = Decimal(loss_parameters.get("epsilon", 0.1) if "epsilon" in loss else 0)
        self.loss_scale = {"half_sse": self.weight.sum() / 2, "half_mse": Decimal("0.5")}.get(loss, Decimal(1))

    def compute_row_losses(self, residual):
        magnitude = abs(residual)
        if self.loss == "huber":
            return np.where(magnitude <= self.delta, residual * residual / 2, self.delta * (magnitude - self.delta / 2))
        if self.loss == "quantile":
            return np.where(residual > 0, (1 - self.quantile) * residual, -self.quantile * residual)
        if "epsilon" in self.loss:
            return np.maximum(magnitude - self.epsilon, 0) ** (2 if "squared" in self.loss else 1)
        return residual * residual * self.loss_scale

    def compute_mean(self, row_values):
        return self.weight @ row_values / self.weight.sum()

    def compute_penalty(self, theta):
        return self.l1 @ abs(theta) + self.l2 @ theta**2 / 2

    def evaluate(self, theta):
        return self.compute_mean(self.compute_row_losses(self.Z @ theta - self.y)) + self.compute_penalty(theta)

    def compute_derivatives(self, residual, smoothing):
        """Return the first and second derivatives of the smoothed loss for each row."""
        if self.loss == "quantile":
            _, first_derivative, second_derivative = compute_smooth_relu(residual, smoothing)
            return first_derivative - self.quantile, second_derivative
        if self.loss == "huber" or "epsilon" in self.loss:
            threshold = self.delta if self.loss == "huber" else self.epsilon
            upper = compute_smooth_relu(residual - threshold, smoothing)
            lower = compute_smooth_relu(-residual - threshold, smoothing)
            if self.loss == "huber":
                return residual - upper[0] + lower[0], 1 - upper[1] - lower[1]
            if "squared" in self.loss:
                return 2 * (upper[0] - lower[0]), 2 * (upper[1] + lower[1])
            return upper[1] - lower[1], upper[2] + lower[2]
        return 2 * self.loss_scale * residual, 2 * self.loss_scale + 0 * residual

    def minimize(self, theta):
        """Return the minimizer, from any initial `theta`.

        The smoothing starts at the scale of the median residual, and decreases to 1e-12 of that.
        """
        best_theta = theta
        weight = self.weight / self.weight.sum()
        column_scale = np.sqrt(weight @ (self.Z - self.Z[0]) ** 2) + Decimal("1e-400")
        target_scale = np.median(abs(self.y - self.y[0]))
        smoothing = 10 * np.median(abs(self.Z @ theta - self.y)) + Decimal("1e-9") * target_scale
        smoothing = smoothing or Decimal("1e-30")

        def compute_gradient(theta):
            """Return the gradient, the curvature of each row's loss, and the curvature of the smoothed l1 penalty."""
            row_derivatives, row_curvatures = self.compute_derivatives(self.Z @ theta - self.y, smoothing)
            _, relu_derivative, relu_curvature = compute_smooth_relu(theta, smoothing / column_scale)
            gradient = self.Z.T @ (weight * row_derivatives) + self.l1 * (2 * relu_derivative - 1) + self.l2 * theta
            return gradient, row_curvatures, 2 * self.l1 * relu_curvature

        for _ in range(7):
            min_decrease = Decimal("1e-6") * self.compute_row_losses(np.array([smoothing + self.epsilon]))[0]
            for _ in range(25):
                gradient, row_curvatures, l1_curvatures = compute_gradient(theta)
                hessian = (self.Z.T * (weight * row_curvatures)) @ self.Z + np.diag(l1_curvatures + self.l2)
                direction = solve_linear_system(hessian, -gradient)
                predicted_decrease = -(gradient @ direction)
                if predicted_decrease <= min_decrease:
                    theta = theta + direction
                    break
                step_size = Decimal(1)
                while (
                    step_size > MIN_STEP_SIZE
                    and compute_gradient(theta + step_size * direction)[0] @ direction > predicted_decrease / 3
                ):
                    step_size /= 3
                if step_size <= MIN_STEP_SIZE:
                    break
                theta = theta + step_size * direction
            best_theta = min(best_theta, theta, key=self.evaluate)
            smoothing /= 100
        return best_theta


def solve_linear_system(matrix, vector):
    """Solve by Gauss-Jordan elimination. A column that depends linearly on the earlier ones gets 0."""
    system, diagonal = np.c_[matrix, vector], matrix.diagonal().copy()
    for j in range(len(system)):
        if system[j, j] <= Decimal("1e-65") * diagonal[j]:
            system[j] *= 0
            continue
        system[j] /= system[j, j]
        for i in set(range(len(system))) - {j}:
            system[i] -= system[i, j] * system[j]
    return system[:, -1]


def compute_suboptimality(theta, X, y, **options):
    """Return (objective at `theta` − optimal objective) / reference loss.

    The reference loss is the optimal objective with the losses of outliers capped. For noise-free data it is the
    loss of a residual of 1/5000 of y's scale. The loss that rounding each prediction once adds is subtracted.
    """
    with localcontext(prec=80):
        objective = Objective(X, y, **options)
        machine_epsilon = Decimal(float(np.finfo(theta.dtype).eps))
        theta = to_decimals(theta)
        optimal_theta = objective.minimize(theta)

        row_losses = objective.compute_row_losses(objective.Z @ optimal_theta - objective.y)
        if objective.loss in ("huber", "quantile", "epsilon_insensitive") and (row_losses > 0).any():
            min_cap = objective.delta**2 if objective.loss == "huber" else 0
            row_losses = np.minimum(row_losses, max(100 * np.median(row_losses[row_losses > 0]), min_cap))
        deviation = objective.y - np.median(objective.y)
        rms_deviation = np.sqrt(objective.compute_mean(deviation**2))
        target_scale = min(rms_deviation, 10 * np.median(abs(deviation)) or rms_deviation)
        min_residual = objective.epsilon + target_scale / 5000
        reference_loss = max(
            objective.compute_mean(row_losses) + objective.compute_penalty(optimal_theta),
            objective.compute_row_losses(np.array([min_residual, -min_residual])).max(),
        )

        prediction_error = 4 * machine_epsilon * (abs(objective.Z) @ abs(optimal_theta))
        rounding_loss = objective.compute_mean(objective.compute_row_losses(prediction_error + objective.epsilon))
        optimality_gap = objective.evaluate(theta) - objective.evaluate(optimal_theta) - rounding_loss
        return float(optimality_gap / (reference_loss or 1))
