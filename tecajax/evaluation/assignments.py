"""Validates and parses the `key=value` assignments of `--set`, whose values may be lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from tecajax.errors import InputError, check_choice
from tecajax.methods.options import OptionType
from tecajax.methods.registry import MethodSpec

SWITCHES = {
    **dict.fromkeys(("logit_switching", "spus", "fbns"), OptionType(bool)),
    "update": OptionType.from_choices("both", "classifier", "enhancer"),
}


def check_assignment(assignment: str, runs: Sequence[tuple[MethodSpec, bool]]) -> None:
    """Raises an `InputError` unless one of `runs`, pairs of a method and `--teca`, uses it."""
    if "=" not in assignment:
        raise InputError(f"--set {assignment} has no value: write --set key=value.")
    key = assignment.partition("=")[0].strip()
    option_names = sorted({name for spec, _ in runs for name in spec.options})
    check_choice("option for these methods", key, [*option_names, *SWITCHES])
    has_teca = any(teca and not spec.is_enhancer_only for spec, teca in runs)
    if parse_assignments([assignment], SWITCHES) and not has_teca:
        raise InputError(f"--set {key} is a switch of TECA: add --teca.")


def parse_assignments(
    assignments: Sequence[str], types: Mapping[str, OptionType]
) -> dict[str, list[Any]]:
    """Returns the values of the last assignment to each key of `types`, in the order of `types`."""
    pairs = [map(str.strip, assignment.split("=", 1)) for assignment in assignments]
    values = {key: types[key].parse_values(key, text) for key, text in pairs if key in types}
    return {key: values[key] for key in types if key in values}


def format_assignment(key: str, value: Any) -> str:
    """Returns the argument of `--set` that assigns `value`, which may be a nested list, to `key`.

    Example:
      >>> format_assignment("margin", [0.1, 0.2]), format_assignment("sizes", [[1, 2], [3]])
      ('margin=0.1,0.2', 'sizes=[1,2],[3]')
    """
    if isinstance(value, list | tuple) and value:
        return f"{key}={','.join(map(format_value, value))}"
    return f"{key}={format_value(value)}"


def format_value(value: Any) -> str:
    """Returns one value in the syntax of `--set`, which has brackets around a list."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    return str(value)
