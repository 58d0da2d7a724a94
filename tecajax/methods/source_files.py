"""Finds and hashes the source files of a method that is defined outside this package."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_PACKAGE_NAME = "tecajax"


def find_source_files(definition: Any) -> frozenset[Path]:
    """Returns the file of `definition`, and those of the user's modules that it imports.

    Imports are followed transitively, also inside functions, and none is executed. Those of tecajax
    and of installed packages are not followed, except within the package of `definition`.

    Args:
      definition: A module, a class or a callable. Without a file, as in a notebook, the result is
        empty.
    """
    while isinstance(definition, functools.partial):
        definition = definition.func
    # The globals of a wrapper are its own, unlike the `__module__` that `functools.wraps` copies.
    module = inspect.getmodule(definition)
    namespace = getattr(definition, "__globals__", vars(module) if module else {})
    own_package = namespace.get("__name__", "").partition(".")[0]
    path = Path(namespace.get("__file__") or "").resolve()
    if own_package == _PACKAGE_NAME or not path.is_file() or _is_standard_library(own_package):
        return frozenset()
    files, pending = set(), [(path, namespace.get("__package__") or "")]
    while pending:
        path, package = pending.pop()
        if path not in files:
            files.add(path)
            for name in _iterate_imported_names(path, package):
                pending += _iterate_module_files(name, own_package)
    return frozenset(files)


def hash_source_files(paths: Iterable[Path]) -> str | None:
    """Returns 12 hexadecimal digits that depend only on the files' contents, or None if empty."""
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12] if digests else None


def _iterate_imported_names(path: Path, package: str) -> Iterator[str]:
    """Yields the absolute dotted name of everything that `path`, a file of `package`, imports."""
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except SyntaxError, ValueError:  # An extension module, or a file that is never imported.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # A relative import outside a package.
                parent = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def _iterate_module_files(name: str, own_package: str) -> Iterator[tuple[Path, str]]:
    """Yields each of the user's files that importing `name` executes, with its package's name."""
    top_level, *parts = name.split(".")
    if top_level == _PACKAGE_NAME or _is_standard_library(top_level):
        return
    try:
        spec = importlib.util.find_spec(top_level)  # A dotted name would import its parents.
    except ValueError:  # A module without a spec, such as `__main__`.
        return
    if spec is None:
        return
    locations = [*(spec.submodule_search_locations or [spec.origin or ""])]
    for unresolved in map(Path, locations):
        if top_level != own_package and _is_installed(unresolved):
            continue
        location = unresolved.resolve()
        candidates = [(location, "")]
        for depth in range(len(parts) + 1):
            stem, names = location.joinpath(*parts[:depth]), [top_level, *parts[:depth]]
            candidates.append((stem / "__init__.py", ".".join(names)))
            if depth:
                candidates.append((stem.with_suffix(".py"), ".".join(names[:-1])))
        yield from ((path, package) for path, package in candidates if path.is_file())


def _is_standard_library(top_level: str) -> bool:
    return top_level in sys.stdlib_module_names


def _is_installed(path: Path) -> bool:
    """Some installers fill site-packages with symbolic links, so `path` counts unresolved too."""
    paths = path.resolve(), path.parent.resolve() / path.name
    roots = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return any(x.is_relative_to(Path(root).resolve()) for root in roots for x in paths)
