"""The expected results of a `RandomCase`, derived from the docs. Only the random row order comes from torch_gd."""

from itertools import combinations_with_replacement, count

import numpy as np
import torch
from sklearn.linear_model import ElasticNet, Ridge

from helpers import high_precision
from helpers.oracle import compute_lr
from torch_gd.model import orders

SQUARED_LOSSES = ["mse", "half_mse", "half_sse"]
NON_SMOOTH_LOSSES = ["quantile", "epsilon_insensitive"]
# The limits that the tests set, so that a small streamed dataset spans several shuffle windows.
IO_BLOCK_ROWS = 16
SHUFFLE_WINDOW_BLOCKS = 2
DEFAULT_OPTIONS = {
    "degree": 1,
    "intercept": True,
    "batch_size": 32,
    "steps_per_batch": 1,
    "sampling": "shuffle",
    "seed": 0,
    "momentum": 0,
    "average": False,
    "l1": 0,
    "l2": 0,
    "folds": 5,
    "init": "zeros",
    "precondition": "none",
    "huber_delta": 1.0,
    "quantile": 0.5,
    "epsilon": 0.1,
    "dtype": "auto",
}
CPU = torch.device("cpu")


def draw_order(sampling, length, seed, epoch, *stream):
    """Return the indices that `sampling` draws from range(length) in one epoch."""
    if sampling == "sequential":
        return np.arange(length)
    return orders.draw_row_order(sampling, length, seed, range(epoch, epoch + 1), CPU, *stream)[0].numpy()


def compute_fold_indices(n_samples, fold_count):
    """Return the cross-validation fold of each row."""
    blocks = np.array_split(np.arange(n_samples), 4 * fold_count)
    return np.concatenate([np.full(len(block), index % fold_count) for index, block in enumerate(blocks)])


def get_weights(frame):
    return frame["w"].to_numpy(float) if "w" in frame else np.ones(len(frame))


class ReferenceModel:
    """A case as dense matrices: the design Z with its intercept column, y with one column per target, and weights."""

    def __init__(self, case):
        self.case = case
        self.options = options = DEFAULT_OPTIONS | case.options
        self.loss = options["loss"]
        self.first_coef = int(options["intercept"])
        self.is_float32 = options["dtype"] == "float32" or (
            options["dtype"] == "auto" and case.frame.x0.dtype == np.float32
        )

        required_columns = case.target_names
        if case.table_options.get("missing") == "drop":
            required_columns += case.feature_names
        full_frame = training_frame = case.frame.dropna(subset=required_columns)
        validation_frame = case.validation_frame
        if validation_frame is not None:
            validation_frame = validation_frame.dropna(subset=required_columns)
        if fraction := options.get("validation_fraction"):
            permutation = draw_order("shuffle", len(full_frame), options["seed"], 0, orders.SPLIT_STREAM)
            validation_mask = permutation < round(len(full_frame) * fraction)
            training_frame, validation_frame = full_frame[~validation_mask], full_frame[validation_mask]

        columns = self._encode_columns(training_frame, training_frame, full_frame)
        self.names = list(columns)
        binary_mask = np.isin(np.column_stack(list(columns.values())), (0, 1)).all(0)
        terms = [
            list(term)
            for degree in range(1 - self.first_coef, options["degree"] + 1)
            for term in combinations_with_replacement(range(len(columns)), degree)
            if options.get("binary_powers") or not any(binary_mask[j] and term.count(j) > 1 for j in term)
        ]

        def build_matrices(frame):
            X = np.column_stack(list(self._encode_columns(frame, training_frame, full_frame).values()))
            X = X.astype(np.float32 if self.is_float32 else float).astype(float)
            Z = np.column_stack([X[:, term].prod(1) for term in terms])
            return Z, frame[case.target_names].to_numpy(float), get_weights(frame)

        self.Z, self.y, self.weight = build_matrices(training_frame)
        self.validation_data = None if validation_frame is None else build_matrices(validation_frame)
        self.n_params = len(terms)
        numeric_mask = np.array([not all(self.names[j].startswith("zone") for j in term) for term in terms])
        is_dense_cv = "cv" in (options["l1"], options["l2"]) and not case.is_sparse
        self.standardized_mask = numeric_mask & options.get("standardize_penalty", is_dense_cv)
        self.l1, self.l2 = (0 if options[name] == "cv" else options[name] for name in ("l1", "l2"))

    @property
    def batch_size(self):
        return {"batch": len(self.y), "sgd": 1}.get(self.options["method"], self.options["batch_size"])

    @property
    def normalized_weight(self):
        """The weights with mean 1, unless the loss is a sum."""
        return self.weight if self.loss == "half_sse" else self.weight / self.weight.mean()

    def _encode_columns(self, frame, training_frame, full_frame):
        """Return the columns of `frame` by name: imputed from `training_frame`, with the levels of `full_frame`."""
        keeps_all_levels = self.options["l1"] or self.options["l2"] or not self.first_coef
        level_option = self.case.table_options.get("levels", "all" if keeps_all_levels else "drop_first")
        columns = {}
        for name in self.case.feature_names:
            has_missing_values = full_frame[name].isna().any()
            if name == "zone":
                levels = sorted(set(full_frame.zone.dropna())) + (["(missing)"] if has_missing_values else [])
                for level in levels if level_option == "all" else levels[1:]:
                    columns[f"zone={level}"] = frame.zone.fillna("(missing)") == level
                continue
            observed = training_frame[training_frame[name].notna()]
            mean = np.average(observed[name].astype(float), 0, get_weights(observed))
            columns[name] = frame[name].astype(float).fillna(mean)
            if has_missing_values:
                columns[f"{name} (missing)"] = frame[name].isna()
        return {name: values.to_numpy(float) for name, values in columns.items()}

    def _compute_mean_and_std(self, weight, is_centered):
        """Return each column's mean and standard deviation, which is exactly 0 for a constant column."""
        mean = np.average(self.Z, 0, weight) * is_centered
        std = np.sqrt(np.average((self.Z - mean) ** 2, 0, weight))
        return mean, std * (std > 1e-12)

    def compute_penalty_factors(self, weight):
        """Return the factor by which each component of θ is multiplied inside the penalty."""
        std = self._compute_mean_and_std(weight, is_centered=True)[1]
        return np.where(self.standardized_mask & (std > 0), std, 1) * (np.arange(self.n_params) >= self.first_coef)

    def evaluate_loss(self, residual):
        """Return ρ(residual) and ρ′(residual)."""
        delta, quantile, epsilon = (self.options[name] for name in ("huber_delta", "quantile", "epsilon"))
        thresholded = residual - residual.clip(-epsilon, epsilon)
        match self.loss:
            case "huber":
                clipped = residual.clip(-delta, delta)
                return clipped * (residual - clipped / 2), clipped
            case "quantile":
                return residual * ((residual > 0) - quantile), (residual > 0) - quantile
            case "epsilon_insensitive":
                return abs(thresholded), np.sign(thresholded)
            case "squared_epsilon_insensitive":
                return thresholded**2, 2 * thresholded
            case "mse":
                return residual**2, 2 * residual
        return residual**2 / 2, residual

    def compute_data_loss(self, theta, Z, y, weight):
        """Return the loss without the penalty, summed over the targets."""
        return (weight @ self.evaluate_loss(Z @ theta - y)[0]).sum() / (1 if self.loss == "half_sse" else weight.sum())

    def compute_objectives(self, thetas):
        """Return the training loss plus the penalty for each θ, summed over the targets."""
        scaled_thetas = thetas * self.compute_penalty_factors(self.weight)[:, None]
        penalties = (self.l1 * abs(scaled_thetas) + self.l2 * scaled_thetas**2 / 2).sum((1, 2))
        return penalties + [self.compute_data_loss(theta, self.Z, self.y, self.weight) for theta in thetas]

    def build_preconditioner(self):
        """Return the matrix T for steps on φ, where θ = Tφ."""
        T = np.eye(self.n_params)
        if self.options["precondition"] == "none":
            return T
        mean, std = self._compute_mean_and_std(self.weight, is_centered=self.first_coef)
        for j in range(self.first_coef, self.n_params):
            T[j, j] = 1 / std[j] if std[j] else 0
            T[0, j] -= mean[j] * T[j, j]
        if self.options["precondition"] == "standardize":
            return T
        curvature = {"mse": 2, "half_sse": self.weight.sum()}.get(self.loss, 1)
        augmented_design = np.r_[
            self.Z * np.sqrt(self.weight / self.weight.sum())[:, None],
            np.diag(self.compute_penalty_factors(self.weight)) * np.sqrt(np.max(self.l2) / curvature),
        ]
        _, singular_values, right_vectors = np.linalg.svd(augmented_design @ T, full_matrices=False)
        significant_mask = singular_values > 1e-6
        return T @ right_vectors[significant_mask].T / singular_values[significant_mask]

    def compute_stable_lr(self):
        """Return 0.3 / curvature, for the largest curvature of any row, or their mean for batch descent."""
        T = self.build_preconditioner()
        squared_norms = self.normalized_weight * ((self.Z @ T) ** 2).sum(1)
        curvature = 2 * (squared_norms.mean() if self.options["method"] == "batch" else squared_norms.max())
        if self.loss == "half_sse":
            curvature *= min(self.batch_size, len(self.y))
        l2 = 10 if self.options["l2"] == "cv" else self.l2
        return 0.3 / (curvature + l2 * np.linalg.norm(self.compute_penalty_factors(self.weight)[:, None] * T, 2) ** 2)

    def draw_epoch_rows(self, epoch):
        """Return the row indices of one epoch, in order."""
        n_samples, sampling, seed = len(self.y), self.options["sampling"], self.options["seed"]
        if self.options["method"] == "batch" or sampling == "sequential":
            return np.arange(n_samples)
        if isinstance(sampling, list):
            return np.array(sampling)
        if not self.case.is_streamed:
            return draw_order(sampling, n_samples, seed, epoch)

        blocks = np.split(np.arange(n_samples), range(IO_BLOCK_ROWS, n_samples, IO_BLOCK_ROWS))
        row_indices = np.concatenate(
            [blocks[i] for i in draw_order("shuffle", len(blocks), seed, epoch, orders.IO_BLOCK_STREAM)]
        )
        batch_size = min(self.batch_size, n_samples)
        window_size = batch_size * max(1, SHUFFLE_WINDOW_BLOCKS * IO_BLOCK_ROWS // batch_size)
        windows = enumerate(
            np.split(row_indices, range(window_size, n_samples, window_size)), orders.FIRST_WINDOW_STREAM
        )
        return np.concatenate([rows[draw_order(sampling, len(rows), seed, epoch, stream)] for stream, rows in windows])

    def run_descent(self, initial_theta):
        """Return θ after every step. Stop early if a residual is within rounding error of a non-smooth point."""
        options, T = self.options, self.build_preconditioner()
        Z = self.Z @ T
        weight = self.normalized_weight[:, None]
        penalty_factors = self.compute_penalty_factors(self.weight)[:, None]
        # If T is singular, φ reproduces only the predictions of `initial_theta`.
        projection = np.eye(self.n_params) if T.shape[1] == self.n_params else self.Z[self.weight > 0]
        phi = np.linalg.lstsq(projection @ T, projection @ initial_theta)[0]
        compute_direction = self._create_optimizer()
        average = False if options["method"] == "batch" else options["average"]
        steps_per_batch = options["steps_per_batch"] if options["method"] == "minibatch" else 1
        non_smooth_point = {"quantile": 0, "epsilon_insensitive": options["epsilon"]}.get(self.loss, np.inf)

        iterates, averaged_phis = [initial_theta], []
        rows_drawn = 0
        for epoch in range(options["epochs"]):
            epoch_rows = self.draw_epoch_rows(epoch)
            for batch in np.split(epoch_rows, range(self.batch_size, len(epoch_rows), self.batch_size)):
                lr = compute_lr(options["lr"], rows_drawn, options["epochs"] * len(epoch_rows))
                loss_scale = 1 if self.loss == "half_sse" else 1 / len(batch)
                penalty_scale = len(batch) / len(self.y) if self.loss == "half_sse" else 1
                for _ in range(steps_per_batch):
                    residual = Z[batch] @ phi - self.y[batch]
                    if abs(abs(residual) - non_smooth_point).min() < (1e-5 if self.is_float32 else 1e-12):
                        return np.array(iterates)
                    gradient = loss_scale * Z[batch].T @ (weight[batch] * self.evaluate_loss(residual)[1])
                    gradient += penalty_scale * T.T @ (self.l2 * penalty_factors**2 * (T @ phi))
                    phi = phi - lr * compute_direction(gradient)
                    if np.any(self.l1):
                        threshold = lr * penalty_scale * self.l1 * penalty_factors * T.diagonal()[:, None]
                        phi = phi - phi.clip(-threshold, threshold)
                    if average is not False and epoch >= (0 if average is True else average):
                        averaged_phis.append(phi)
                    iterates.append(T @ (np.mean(averaged_phis, 0) if averaged_phis else phi))
                rows_drawn += len(batch)
        return np.array(iterates)

    def _create_optimizer(self):
        """Return a stateful function from each successive gradient to the direction of its step."""
        optimizer, momentum = self.options.get("optimizer"), self.options["momentum"]
        name = optimizer["name"] if isinstance(optimizer, dict) else "SGD"
        step_counter = count(1)
        first_moment = second_moment = 0

        def compute_direction(gradient):
            nonlocal first_moment, second_moment
            if name == "Adam":
                step = next(step_counter)
                first_moment = 0.9 * first_moment + 0.1 * gradient
                second_moment = 0.999 * second_moment + 0.001 * gradient**2
                return first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.999**step)) + optimizer["eps"])
            if name == "Adagrad":
                second_moment = second_moment + gradient**2
                return gradient / (np.sqrt(second_moment) + optimizer["eps"])
            first_moment = momentum * first_moment + gradient
            return gradient + momentum * first_moment if self.options.get("nesterov") else first_moment

        return compute_direction

    def compute_suboptimality(self, theta):
        """Return the largest `high_precision.compute_suboptimality` of any target."""
        column_scale = self.compute_penalty_factors(self.weight)
        column_scale[: self.first_coef] = 1
        options = {name: self.options[name] for name in ("loss", "intercept", "huber_delta", "quantile", "epsilon")}
        options |= {"sample_weight": self.weight}
        X = (self.Z / column_scale)[:, self.first_coef :]
        return max(
            high_precision.compute_suboptimality(
                (column * column_scale).astype(theta.dtype), X, y, l1=l1, l2=l2, **options
            )
            for column, y, (l1, l2) in zip(theta.T, self.y.T, self._get_target_strengths(), strict=True)
        )

    def _get_target_strengths(self):
        """Return (l1, l2) of each target."""
        return np.column_stack([np.broadcast_to(values, self.y.shape[1]) for values in (self.l1, self.l2)]).tolist()

    def compute_cross_validation_loss(self):
        """Return the validation loss over all folds at the current `l1` and `l2`. The loss must be a squared one."""
        fold_count = self.options["folds"]
        fold_indices = compute_fold_indices(len(self.y), fold_count)
        loss_scale = self.weight.sum() if self.loss == "half_sse" else 1
        loss_sum = 0
        for fold in range(fold_count):
            training_weight = self.weight * (fold_indices != fold)
            for y, strengths in zip(self.y.T, self._get_target_strengths(), strict=True):
                theta = self._fit_with_sklearn(y, training_weight / training_weight.sum(), strengths, loss_scale)
                loss_sum += (self.weight - training_weight) @ self.evaluate_loss(self.Z @ theta - y)[0]
        return loss_sum * loss_scale / self.weight.sum()

    def _fit_with_sklearn(self, y, weight, strengths, loss_scale):
        """Return the optimal θ. The strengths are converted to scikit-learn's loss, which is `half_mse`."""
        column_scale = self.compute_penalty_factors(weight)[self.first_coef :]
        l1, l2 = np.array(strengths) / loss_scale / (2 if self.loss == "mse" else 1)
        model = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-12, max_iter=10**6) if l1 else Ridge(l2)
        model.set_params(fit_intercept=bool(self.first_coef))
        model.fit(self.Z[:, self.first_coef :] / column_scale, y, sample_weight=weight)
        coef = model.coef_ / column_scale
        return np.r_[model.intercept_, coef] if self.first_coef else coef
