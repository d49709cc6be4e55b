"""The warnings of a finished fit: why it has not converged, and which columns are collinear."""

from torch_gd.errors import warn
from torch_gd.inputs.conversion import Inputs, get_column_names
from torch_gd.model.hypotheses import get_term_names
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.results.result import Result
from torch_gd.system.formatting import format_names


def explain_nonconvergence(result: Result, evaluator: FitEvaluator, has_stopped: bool) -> str:
    """Return the cause and a hint. `has_stopped` says that the run ended before its last epoch."""
    optimum, options = evaluator.optimum, result.options
    if optimum and optimum.is_unattained:
        weight_hint = " Every class also needs a positive sample_weight." if evaluator.dataset.is_weighted else ""
        subject = "the classes" if options.is_classification else "some zero counts from the other rows"
        return (
            f"Descent has not converged: the features separate {subject}, in all rows or in some, so the loss keeps "
            "falling as θ grows and has no minimum. The predictions are usable, but the size of the coefficients "
            f"is arbitrary. {'Increase l2' if options.l2 else 'Add a penalty'}, as in l2=0.001 or l2=cv."
            + (weight_hint if options.is_classification else "")
        )
    if optimum and optimum.parameterization.analysis.collinearity.is_unresolved:
        cause = "a few large-magnitude outliers cause a loss of significance in the other rows"
        hint = "Remove or rescale those rows."
    elif optimum and optimum.prediction_excess.max() > evaluator.tolerance / 10:
        cause = "the model's terms cancel beyond float64's digits"
        hint = "Subtract the columns' offsets, or use fewer terms."
    elif has_stopped:
        cause, hint = "rounding error stopped it", "Use a larger tol, or a small l2."
        if options.is_classification and not (options.l1 or options.l2):
            hint = "The features may separate the classes in some rows. Add a penalty, as in l2=0.001 or l2=cv."
    else:
        cause, hint = f"it reached its cap of {options.epochs:,} epochs", "Raise epochs or tol, or add a small l2."
        if options.method != "batch" or not options.has_automatic_lr:
            hint = "Raise epochs, or use method=batch with lr left out."
    return f"Descent has not converged: {cause}, and {result.diagnostics.distance_description}. {hint}"


def report_collinearity(parameterization: Parameterization, inputs: Inputs) -> None:
    """Give a `Notice` if whitening has discarded any direction."""
    collinearity = parameterization.analysis.collinearity
    if not collinearity.columns or collinearity.is_unresolved:
        return
    names = get_term_names(parameterization.term_model, get_column_names(inputs.dataset.n_features, inputs.encoding))
    if len(collinearity.columns) == 1:
        cause = "varies only by rounding, and explains no more than chance. Its coefficient is 0."
    else:
        cause = "depend on each other, exactly or up to rounding. They share their effect."
    warn(f"{format_names([names[column] for column in collinearity.columns])} {cause}")
