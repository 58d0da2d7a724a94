"""Builds each flag's help from its field's docstring, its default and the registries."""

import ast
import dataclasses
import inspect
import itertools
from typing import Any

from tecajax.cli.command import Command


def describe_flags(command: type[Command]) -> dict[str, str]:
    """Returns the help of each flag of `command`, by field name."""
    docstrings, choices, descriptions = _read_field_docstrings(command), command.list_choices(), {}
    for flag in command.list_flags():
        text = docstrings.get(flag.name, "")
        if flag.name in choices:
            text += f" Choices: {', '.join(choices[flag.name])}."
        if flag.default is dataclasses.MISSING:
            text += " Required."
        elif flag.default not in (None, []):  # The docstring says what `None` resolves to.
            default = ("off", "on")[flag.default] if flag.value_type is bool else flag.default
            text += f" Default: {default}."
        descriptions[flag.name] = text
    return descriptions


def _read_field_docstrings(command: type[Command]) -> dict[str, str]:
    """Reads the source, since Python discards them. A field without one inherits its base's."""
    docstrings = {}
    for base in filter(dataclasses.is_dataclass, reversed(command.__mro__)):
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for pair in itertools.pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = text
    return docstrings
