"""Converts an experiment file to the equivalent command-line arguments."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tecajax.cli.command import Command
from tecajax.data.text_files import read_text
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.assignments import format_assignment
from tecajax.evaluation.flags import Flag

_SYNTAX_HINT = 'write lines such as method = "tent".'


def read_experiment_file(path: Path, command: type[Command]) -> list[list[str]]:
    """Returns the arguments of the file's top level, then those of each [[runs]] table."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not TOML ({error}): {_SYNTAX_HINT}") from error
    if not table:
        raise InputError(f"{path} holds no settings: {_SYNTAX_HINT}")
    flags = {flag.name: flag for flag in command.list_flags() if not flag.spec.is_positional}
    del flags["config"]
    accepts_runs = hasattr(command, "runs")
    runs = table.pop("runs", []) if accepts_runs else []
    if not isinstance(runs, list) or not all(isinstance(run, dict) for run in runs):
        raise InputError(f"{path}: runs must be tables, each under a line [[runs]].")
    arguments = [_to_arguments(table, flags, [*flags, *["runs"] * accepts_runs], str(path))]
    run_keys = [name for name in flags if name != "output"]
    for number, run in enumerate(runs, 1):
        arguments.append(_to_arguments(run, flags, run_keys, f"{path}, [[runs]] {number}"))
    return arguments


def _to_arguments(
    table: Mapping[str, Any], flags: Mapping[str, Flag], valid_keys: Collection[str], location: str
) -> list[str]:
    arguments = []
    for key, value in table.items():
        name = key.replace("-", "_")
        check_choice(f"key in {location}:", name, valid_keys)
        if value in ("", []):
            raise InputError(f"{location}: {key} is empty: give a value, or remove the line.")
        flag = flags[name]
        is_bool, is_table = flag.value_type is bool, name == "set"
        if isinstance(value, bool) != is_bool or isinstance(value, dict) != is_table:
            expected = "true or false" if is_bool else "a [set] table" if is_table else "a value"
            raise InputError(f"{location}: {key} cannot be {value!r}: give {expected}.")
        if is_bool:
            arguments.append(flag.spelling if value else f"--no{flag.spelling[1:]}")
        elif is_table:
            arguments += [f"--set={format_assignment(*item)}" for item in value.items()]
        else:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            arguments.append(f"{flag.spelling}={text}")
    return arguments
