"""The two files of a saved model, in the current format. `runs/model_migration.py` converts older ones."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_gd.errors import ConfigError
from torch_gd.model.glm import Softmax
from torch_gd.model.hypotheses import Linear, Polynomial
from torch_gd.model.losses import LOSSES, LossFunction, PointwiseLoss
from torch_gd.model.polynomials import PolynomialTerms
from torch_gd.results.diagnostics import StoredDiagnostics
from torch_gd.results.inference import OptionalUncertainty, Uncertainty, UndefinedUncertainty
from torch_gd.results.prediction import count_outputs, has_identity_link, is_classification
from torch_gd.results.term_statistics import StandardDeviations
from torch_gd.system.storage import write_arrays, write_json
from torch_gd.tables.encoding import Encoding

DESCRIPTION_FILE = "model.json"
ARRAYS_FILE = "model.safetensors"

# The field of `Uncertainty` for each key of "uncertainty" in the arrays file.
UNCERTAINTY_FIELDS = {
    "optimum": "optimal_theta",
    "std_errors": "std_errors",
    "root": "covariance_factor",
    "noise": "noise_scale",
    "freedom": "degrees_of_freedom",
    "count": "sample_count",
    "at_optimum": "is_at_optimum",
}


class StoredModel(NamedTuple):
    """The content of the two files."""

    theta: Tensor
    model: Linear
    encoding: Encoding
    has_column_names: bool  # otherwise the names in `encoding` are generated, and columns are matched by index
    loss: PointwiseLoss | LossFunction | None  # only a loss in `LOSSES` is stored
    classes: tuple[Any, ...] | None
    diagnostics: StoredDiagnostics


def write_model(directory: Path, stored: StoredModel) -> None:
    """Write both files, replacing any that exist.

    Raises:
        ConfigError: if the loss has an `inverse_link` and is not in `LOSSES`, or JSON cannot store a class label.
    """
    model = stored.model
    description: dict[str, Any] = {
        "degree": 1,
        "intercept": model.bias is not None,
        "theta": model.theta.tolist(),
        "loss": _serialize_loss(stored.loss),
        "identity_link": has_identity_link(stored.loss),
    }
    if stored.classes is not None:
        description["classes"] = _serialize_classes(stored.classes)
    if isinstance(model, Polynomial):
        description |= {
            "degree": model.degree,
            "binary": sorted(model.products.binary),
            "terms": model.products.factors,
            "centre": model.centre.tolist(),
            "scale": model.scale.tolist(),
        }
    description |= {"named": stored.has_column_names, "encoding": stored.encoding.to_json()}
    arrays = {"theta": stored.theta, "model": dict(model.state_dict())} | _serialize_diagnostics(stored.diagnostics)
    write_arrays(directory / ARRAYS_FILE, arrays)
    write_json(directory / DESCRIPTION_FILE, description)


def deserialize_model(description: dict[str, Any], arrays: dict[str, Any], device: torch.device) -> StoredModel:
    """Build the model on `device` from the content of the two files."""
    encoding = Encoding.from_json(description["encoding"])
    theta, degree, intercept = arrays["theta"], description["degree"], description["intercept"]
    binary_columns = description["binary"] if degree > 1 else []
    n_params = PolynomialTerms(encoding.n_features, degree, binary_columns).n_terms + intercept
    if n_params != len(theta):
        raise ValueError(f"it describes {n_params} parameters, but {ARRAYS_FILE} has {len(theta)}")
    loss = _deserialize_loss(description["loss"], description["identity_link"])
    n_outputs = count_outputs(loss, len(encoding.targets))
    classes = tuple(description["classes"]) if "classes" in description else None
    if classes is not None and (not is_classification(loss) or len(classes) != max(n_outputs, 2)):
        raise ValueError(f"it has {len(classes)} classes, which do not match loss={loss!r}")
    kwargs: dict[str, Any] = {"targets": n_outputs, "dtype": theta.dtype, "device": device}
    if degree == 1:
        model = Linear(encoding.n_features, intercept, **kwargs)
    else:
        model = Polynomial(encoding.n_features, degree, intercept, binary=binary_columns, **kwargs)
    model.load_state_dict(arrays["model"])
    return StoredModel(
        theta=theta.to(device),
        model=model,
        encoding=encoding,
        has_column_names=description["named"],
        loss=loss,
        classes=classes,
        diagnostics=_deserialize_diagnostics(arrays),
    )


def _serialize_classes(classes: tuple[Any, ...]) -> list[Any]:
    for label in classes:
        if not isinstance(label, str | int | float) or label in (np.inf, -np.inf):
            raise ConfigError(
                f"save cannot store the class label {label!r} of type {type(label).__name__} in JSON. "
                "Convert the labels to text, or pickle the result."
            )
    return list(classes)


def _serialize_loss(loss: PointwiseLoss | LossFunction | None) -> dict[str, Any] | None:
    """Return the `name` and the parameters of a loss in `LOSSES`, or None for a custom one, which is code."""
    for name, loss_class in LOSSES.items():
        if isinstance(loss, PointwiseLoss) and type(loss) is loss_class:
            return {"name": name} | dict(zip(asdict(loss), loss.parameters, strict=True))
    if not has_identity_link(loss):
        raise ConfigError(
            f"save cannot store the inverse_link of loss={loss!r}, which is code, and predictions need it. "
            "Pickle the result, or use model.state_dict()."
        )
    return None


def _deserialize_loss(specification: dict[str, Any] | None, is_identity_link: bool) -> PointwiseLoss | None:
    """Return the training loss, or None if it is unknown and predictions do not need it."""
    name: Any = specification["name"] if specification else None
    if specification and LOSSES.get(name) is Softmax:
        return Softmax(int(specification["n_classes"]))
    if specification and name in LOSSES:
        return LOSSES[name](**{field.name: specification[field.name] for field in fields(LOSSES[name])})
    if not is_identity_link:
        raise ValueError(f"predictions need the inverse_link of loss={name!r}, which is not defined")
    return None


def _serialize_diagnostics(diagnostics: StoredDiagnostics) -> dict[str, Any]:
    arrays, uncertainty = dict(vars(diagnostics)), diagnostics.uncertainty
    if isinstance(uncertainty, UndefinedUncertainty):
        return arrays | {"uncertainty": uncertainty.reason}
    values = {key: getattr(uncertainty, name) for key, name in UNCERTAINTY_FIELDS.items()}
    return arrays | {"uncertainty": values, "use_t": uncertainty.use_t}


def _deserialize_diagnostics(arrays: dict[str, Any]) -> StoredDiagnostics:
    """Invert `_serialize_diagnostics`. Every key but "uncertainty" is optional."""
    std = arrays.get("standard_deviations")
    return StoredDiagnostics(
        uncertainty=_deserialize_uncertainty(arrays),
        standard_deviations=None if std is None else StandardDeviations(*std),
        moment_factor=arrays.get("moment_factor"),
        held_out_residuals=arrays.get("held_out_residuals"),
    )


def _deserialize_uncertainty(arrays: dict[str, Any]) -> OptionalUncertainty:
    if isinstance(arrays["uncertainty"], str):
        return UndefinedUncertainty(arrays["uncertainty"])
    values = {UNCERTAINTY_FIELDS[key]: value for key, value in arrays["uncertainty"].items()}
    if values["std_errors"] is None:  # earlier versions stored none for collinear columns
        values["std_errors"] = np.full_like(values["optimal_theta"], np.nan)
    return Uncertainty(**values, use_t=arrays.get("use_t", True))
