"""Batch gradient descent on a run's data, at learning rates on both sides of the stability limit."""

from typing import NamedTuple

import numpy as np

from torch_gd.config.options import Options
from torch_gd.engines.manual import ManualEngine
from torch_gd.model.glm import GlmLoss
from torch_gd.model.null_model import estimate_null_curvature, estimate_null_phi
from torch_gd.model.robust import compute_median_deviation
from torch_gd.preconditioning.preparation import parameterize_problem
from torch_gd.report.context import get_attained_optimum
from torch_gd.report.loss_slice import build_sample_dataset
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.solvers.stability import compute_max_eigenvalue
from torch_gd.system.devices import to_host

EPOCHS = 60
LR_FRACTIONS = {0.005: "too slow", 0.05: "slow", 0.8: "fast", 1.05: "divergent"}  # of the stability limit
INHERITED_OPTIONS = ("degree", "intercept", "binary_powers", "l1", "l2", "standardize_penalty", "kernel")


class LRSweep(NamedTuple):
    """The loss curves of the first target."""

    labels: list[str]  # one per learning rate
    losses: np.ndarray  # (EPOCHS + 1, len(labels))
    optimal_loss: float | None
    title_suffix: str  # names the preconditioner and the sample, if there is one


def run_lr_sweep(evaluator: FitEvaluator) -> LRSweep:
    """Minimize the objective of `evaluator` at each learning rate. Streamed data is replaced by its sample."""
    # A tuning-free run may have ill-conditioned raw features, on which no constant learning rate converges quickly.
    run_options, dataset = evaluator.options, evaluator.dataset
    precondition = "standardize" if run_options.has_automatic_lr else run_options.precondition.replace("auto", "none")
    inherited = {name: getattr(run_options, name) for name in INHERITED_OPTIONS}
    options = Options(**inherited, lr=1.0, epochs=EPOCHS, precondition=precondition)  # type: ignore[arg-type]
    if dataset.is_streamed_on_any_rank():
        dataset = build_sample_dataset(dataset)
    parameterization, full_problem = parameterize_problem(dataset, options, evaluator.objective)
    problem = full_problem.select_target(0)
    initial_phi = np.zeros((problem.n_params, len(LR_FRACTIONS) * problem.n_outputs))  # one θ per learning rate

    curvature, descriptions = problem.curvature, list(LR_FRACTIONS.values())
    if not problem.loss.quadratic:  # a bounded gradient cannot diverge, so the default descriptions do not apply
        reference_name = "safe" if curvature < np.inf else "typical"
        descriptions = [f"{fraction:g} × the {reference_name} learning rate" for fraction in LR_FRACTIONS]
    if isinstance(problem.loss, GlmLoss) and curvature == np.inf:  # use the curvature of the intercept-only model
        initial_phi += estimate_null_phi(problem)
        curvature = estimate_null_curvature(problem)
    elif curvature == np.inf:  # a non-smooth loss has no stability limit; use its secant over a typical residual
        curvature = problem.loss_scale / (compute_median_deviation(to_host(problem.dataset.sample.y))[0] or 1.0)
    engine = ManualEngine(problem, problem.to_tensor(initial_phi), options)
    learning_rates = np.array(list(LR_FRACTIONS)) * 2 / compute_max_eigenvalue(engine, curvature)

    title_suffix = "" if precondition == "none" else f", with precondition={precondition}"
    if dataset.n_samples < evaluator.dataset.n_samples:
        title_suffix += f", on {dataset.n_samples:,} rows"
    if dataset is not evaluator.dataset:
        sample_engine = engine.create_for_problem(full_problem, full_problem.n_outputs)
        evaluator = FitEvaluator(dataset, parameterization, evaluator.objective, sample_engine)
    optimum = get_attained_optimum(evaluator.optimum)
    optimal_losses = optimum.loss * optimum.parameterization.target_unit**2 if optimum else None
    losses = engine.run_batch_steps(np.tile(learning_rates.repeat(problem.n_outputs), (EPOCHS, 1))).loss
    return LRSweep(
        labels=[f"η = {lr:.3g}: {description}" for lr, description in zip(learning_rates, descriptions, strict=True)],
        losses=losses.reshape(len(losses), len(learning_rates), -1).sum(2),
        optimal_loss=None if optimal_losses is None else float(optimal_losses[: problem.n_outputs].sum()),
        title_suffix=title_suffix,
    )
