"""The examples in the docs run, their outputs are correct, and their links resolve."""

import doctest
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import torch_gd.textbook.minimization

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_text(path):
    return path.read_text(encoding="utf-8")


@parametrize_pages
def test_examples_run(page, cli):
    shutil.copytree(ROOT / "configs", "configs")
    namespace = {}
    for language, source in re.findall(r"^```(\w+)\n(.*?)^```", read_text(page), re.M | re.S):
        if language == "python":
            exec(source, namespace)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(source, namespace, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, clear_globs=False).failed
            namespace = example.globs
        elif language == "yaml":
            Path("example.yaml").write_text(source, encoding="utf-8")
            cli.run("train", "example.yaml", "output.plots=false")
        else:
            for line in source.splitlines():
                executable, *arguments = shlex.split(line, comments=True)
                assert executable == "torch-gd"
                assert cli(*arguments).code == 0, cli.err


@parametrize_pages
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read_text(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_text(path), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_formula_table_names_existing_functions():
    table_rows = re.findall(r"\| (`.*`) \| \[.*\]\((.*\.py)\) \|", read_text(ROOT / "docs/mathematics.md"))
    assert len(table_rows) == 11
    for names, path in table_rows:
        defined_names = re.findall(r"(?:def|class) (\w+)", read_text(ROOT / "docs" / path))
        assert set(re.findall(r"\w+", names)) <= set(defined_names), path


def test_options_page_matches_schema():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert read_text(script["OPTIONS_PAGE"]) == script["render_page"](), "run python scripts/reference.py"


def test_minimize_doctest_passes():
    assert doctest.testmod(torch_gd.textbook.minimization) == (0, 1)
