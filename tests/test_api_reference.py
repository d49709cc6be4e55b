"""docs/api.md is up to date, and covers the public names."""

import inspect
import runpy
from pathlib import Path

import torch_gd

SCRIPT_PATH = Path(__file__).parent.parent / "scripts/reference.py"


def test_api_page_matches_docstrings_and_has_every_public_name():
    script = runpy.run_path(str(SCRIPT_PATH))
    page = script["API_PAGE"].read_text(encoding="utf-8")
    assert page == script["render_api_page"](), "run python scripts/reference.py"
    names = [name for name in dir(torch_gd) if not inspect.ismodule(getattr(torch_gd, name))]
    assert [name for name in names if f"### `{name}`" not in page] == []
