"""Imports run one way, from the commands down to the kernels."""

import ast
import importlib.util
from pathlib import Path

import pytest

import tecajax

# Each part may import only those before it. The modules that are not listed belong to "core".
PARTS = (
    *("errors", "assets", "runtime", "kernels", "models", "core"),
    *("networks", "storage", "data", "methods"),
    *("training", "evaluation", "inference", "reporting", "cli"),
)
LEVELS = {part: level for level, part in enumerate(PARTS)}
PACKAGE = Path(tecajax.__file__).parent


def find_imported_parts(source, package):
    """Returns the keys of `LEVELS` that `source`, a module of `package`, imports from."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    paths = [name.split(".") for name in names]
    return {get_part(path[1:]) for path in paths if path[0] == "tecajax"}


def get_part(relative_path):
    name = relative_path[0].removesuffix(".py") if relative_path else "core"
    return name if name in LEVELS else "core"


def test_every_package_has_a_level():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(PARTS)


@pytest.mark.parametrize("part", LEVELS)
def test_part_imports_only_itself_and_lower_levels(part):
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    paths = [path for path in paths if get_part(path.parts) == part and path != Path("__main__.py")]
    assert paths
    for path in paths:
        source = (PACKAGE / path).read_text(encoding="utf-8")
        imported_parts = find_imported_parts(source, ".".join(("tecajax", *path.parent.parts)))
        violations = {name for name in imported_parts - {part} if LEVELS[name] >= LEVELS[part]}
        assert not violations, f"{path} imports {violations}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from tecajax.models.model import Model", {"models"}),
        ("import tecajax", {"core"}),
        ("import jax, tecajax.cli.main as main", {"cli"}),
        ("from tecajax import (\n    InputError,\n    methods,\n)", {"core", "methods"}),
        ("def load():\n    from ..errors import InputError", {"errors"}),
        ("from . import windows", {"kernels"}),
        ("'from tecajax.cli import main'", set()),
    ],
)
def test_every_import_form_is_detected(source, expected):
    assert find_imported_parts(source, "tecajax.kernels") == expected
