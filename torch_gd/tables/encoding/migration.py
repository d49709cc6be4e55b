"""Convert a stored encoding of an earlier format. A key that a format lacks takes the default of its field."""

from typing import Any


def upgrade_stored_encoding(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` with the current keys. Format 1 had a single `target`."""
    return {"targets": [stored["target"]], **stored} if "target" in stored else stored
