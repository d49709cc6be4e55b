"""The layout of the package: root modules, the direction of imports, and docstrings."""

import ast
from pathlib import Path

import torch_gd

PACKAGE_DIRECTORY = Path(torch_gd.__file__).parent
# Lowest first. A module may import from its own layer and from earlier ones.
LAYERS = """
    errors system config data model textbook tables backends engines preconditioning solvers inputs results
    training report runs api estimators cli
""".split()  # noqa: SIM905


def iterate_undocumented_names(node, has_base_class=False):
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef) and not child.name.startswith("_"):
            # A method that overrides another inherits its contract.
            if not (ast.get_docstring(child) or has_base_class):
                yield child.name
            if isinstance(child, ast.ClassDef):
                yield from iterate_undocumented_names(
                    child, any(ast.unparse(base) != "NamedTuple" for base in child.bases)
                )


def test_package_root_has_at_most_six_modules():
    module_names = sorted(path.name for path in PACKAGE_DIRECTORY.glob("*.py"))
    assert len(module_names) <= 6, module_names


def test_imports_point_to_lower_layers():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        layer = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        if layer in ("__init__", "__main__"):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch_gd."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), (path, node.module)


def test_public_names_have_docstrings():
    undocumented_names = [
        f"{path.name}: {name}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for name in iterate_undocumented_names(ast.parse(path.read_bytes()))
    ]
    assert undocumented_names == []
