"""Adds a user's method to the registry, from a `module:factory` reference or a Python object."""

import contextlib
import dataclasses
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from tecajax.errors import InputError, summarize_error
from tecajax.method import Method
from tecajax.methods.registry import METHODS, MethodSpec, build_method_spec, check_method_name
from tecajax.methods.source_files import find_source_files

MethodSource = str | Method | Callable[..., Method]
"""A registered name or a `module:factory` reference, a method, or a factory."""

_REFERENCE = re.compile(r"(\w+(?:\.\w+)*)(?<!\.py):(\w+)")


def import_method(name: str) -> None:
    """Registers the factory that `name` refers to, if it is a new `module:factory` reference.

    This executes the module, so `name` must come from the user's settings, never from results. If
    the factory is already registered under another name, it keeps its title and preset overrides.
    """
    if name in METHODS or not (":" in name or name.endswith(".py")):
        return
    if not (match := _REFERENCE.fullmatch(name)):
        raise InputError(
            f"The method {name!r} is not of the form module:factory: write my_module:my_factory, "
            "without a directory or .py."
        )
    module, attribute = _import_module(match[1]), match[2]
    if not callable(factory := getattr(module, attribute, None)):
        cause = f"gives it the type {type(factory).__name__}" if factory is not None else "lacks it"
        raise InputError(
            f"Cannot load the factory {attribute!r} of the method {name}: "
            f"{getattr(module, '__file__', None) or module.__name__} {cause}. Name a function that "
            "returns a tecajax.Method."
        )
    registered_name = _find_registered_name(factory)
    spec = METHODS[registered_name] if registered_name else build_method_spec(name, factory)
    METHODS[name] = spec.with_source_files(find_source_files(module))


@contextlib.contextmanager
def register_temporarily(method: MethodSource, name: str | None = None) -> Iterator[str]:
    """Yields the name under which `method` is registered inside the context.

    Args:
      method: The method or its factory. A string is yielded unchanged.
      name: The name to use. None selects that of the factory, or that of the method's class.
    """
    if isinstance(method, str):
        if name is not None:
            raise InputError(f"name={name!r} cannot rename the method {method!r}: drop name=.")
        yield method
        return
    registered_name = _find_registered_name(method)
    if registered_name and name in (None, registered_name):
        yield registered_name
        return
    name = name or _get_default_name(method)
    check_method_name(name)
    if name in METHODS:
        raise InputError(f"Another method is registered as {name!r}: give a different name=.")
    if registered_name:
        METHODS[name] = dataclasses.replace(METHODS[registered_name], title=name)
    else:
        METHODS[name] = _build_spec(name, method)
    try:
        yield name
    finally:
        del METHODS[name]


def is_from_user_code(error: BaseException) -> bool:
    """Returns whether `error` passed through a user's method, so that its traceback is needed.

    An `InputError` that the user's code raises itself is a complete message, and does not count.
    """
    files = {path for spec in METHODS.values() for path in spec.source_files}
    frames = traceback.extract_tb(error.__traceback__)
    is_user_frame = [Path(frame.filename).resolve() in files for frame in frames]
    return any(is_user_frame) and not (isinstance(error, InputError) and is_user_frame[-1])


def _import_module(name: str) -> ModuleType:
    # A console script does not search the working directory. It goes last, so that its files cannot
    # shadow the libraries that are imported later.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # A script may parse the command line when imported.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            remedy = f"run the command in the directory of {name.replace('.', '/')}.py"
            cause = f"{summarize_error(error)}): {remedy}, or set PYTHONPATH"
        else:
            frames = traceback.extract_tb(error.__traceback__)
            statements = [frame for frame in frames if frame.name == "<module>"][:1]
            location = "".join(f", at {f.filename}, line {f.lineno}" for f in statements)
            remedy = f"`python -c 'import {name}'` shows the traceback"
            cause = f"{type(error).__name__}: {summarize_error(error)}{location}): {remedy}"
        raise InputError(f"Cannot import the method's module {name} ({cause}.") from error


def _find_registered_name(factory: object) -> str | None:
    return next((name for name, spec in METHODS.items() if spec.factory is factory), None)


def _get_default_name(method: object) -> str:
    function = getattr(method, "func", method)  # That of a `functools.partial`.
    return getattr(function, "__name__", type(method).__name__).strip("<>")


def _build_spec(name: str, method: Method | Callable[..., Method]) -> MethodSpec:
    if not isinstance(method, Method):
        return build_method_spec(name, method)
    spec = build_method_spec(name, lambda: method)
    spec = dataclasses.replace(spec, is_built_in=False)
    return spec.with_source_files(find_source_files(type(method)))
