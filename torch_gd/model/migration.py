"""Load a `state_dict` that an earlier stored format wrote."""

from typing import Any

from torch import Tensor


def migrate_polynomial_state(model: Any, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Convert `state_dict` in place, as the `load_state_dict` pre-hook of a `Polynomial`.

    Format 1 stored one center and one scale per column, of shape (d,). The buffers have the shape (degree, d).
    """
    for key in (f"{prefix}centre", f"{prefix}scale"):
        if key in state_dict and state_dict[key].dim() == 1:
            state_dict[key] = state_dict[key].repeat(model.degree, 1)
