"""Parses a command's arguments, on top of the experiment file that `--config` names."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, get_origin

from tecajax.cli.command import Command
from tecajax.cli.experiment_file import read_experiment_file
from tecajax.cli.help_text import describe_flags
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.flags import Flag
from tecajax.evaluation.grid import GRID_FIELDS, build_seed_groups
from tecajax.evaluation.settings import BenchmarkSettings

_METAVARS = {int: "INT", float: "FLOAT", str: "TEXT", Path: "PATH", list[str]: "KEY=VALUE"}


class _Parser(argparse.ArgumentParser):
    """Raises a one-line `InputError` where argparse would print the usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}: see `{self.prog} --help`.")


def parse_command(command: type[Command], arguments: Sequence[str]) -> Any:
    """Returns an instance of `command`, or prints its help and exits.

    Args:
      command: The dataclass whose fields are the flags. If it has a field `runs`, that field
        receives one more instance for each [[runs]] table of the experiment file and each seed.
      arguments: The command-line arguments that follow the command's name.
    """
    flags, shows_help = command.list_flags(), bool({"-h", "--help"} & set(arguments))
    descriptions = describe_flags(command) if shows_help else {}
    parser = _Parser(
        f"tecajax {command.get_name()}", description=command.__doc__, allow_abbrev=False
    )
    grid_fields = GRID_FIELDS if issubclass(command, BenchmarkSettings) else ()
    actions = [
        _add_argument(parser, flag, descriptions.get(flag.name, ""), flag.name in grid_fields)
        for flag in flags
    ]
    if shows_help:
        positionals = "".join(f" {action.metavar}" for action in actions if action.required)
        parser.usage = f"{parser.prog}{positionals} [flags]"
        parser.parse_args(["--help"])
    spellings = [spelling for action in actions for spelling in action.option_strings]
    for argument in arguments:
        spelling, separator, value = argument.partition("=")
        if argument.startswith("--"):
            check_choice("flag", spelling, spellings)
        if separator and not value:  # An unset shell variable expands to nothing.
            parser.error(f"{argument} has no value")

    def build_instances(*file_arguments: str) -> list[Any]:
        values = vars(parser.parse_intermixed_args([*file_arguments, *arguments]))
        for flag in flags:
            if flag.name not in values and flag.default is dataclasses.MISSING:
                parser.error(f"{flag.spelling} is required")
            flag.check_range(values.get(flag.name))
        if issubclass(command, BenchmarkSettings):
            return build_seed_groups(command, values)
        return [command(**values)]

    path = vars(parser.parse_intermixed_args(arguments)).get("config")
    common, *runs = read_experiment_file(path, command) if path else [[]]
    groups = [group for run in runs or [[]] for group in build_instances(*common, *run)]
    if not runs and len(groups) == 1:
        return groups[0]
    # A flag can override the only setting that distinguished two tables.
    distinct = tuple(group for index, group in enumerate(groups) if group not in groups[:index])
    return dataclasses.replace(distinct[0], runs=distinct)


def _add_argument(parser: _Parser, flag: Flag, description: str, is_grid: bool) -> argparse.Action:
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": description.replace("%", "%%")}
    is_list = get_origin(flag.value_type) is list
    if flag.spec.is_positional:
        options |= {"type": _parse_path, "metavar": "DIRECTORY", "nargs": "+" if is_list else None}
        return parser.add_argument(flag.name, **options)
    if flag.value_type is bool:
        return parser.add_argument(flag.spelling, action=argparse.BooleanOptionalAction, **options)
    if is_list:
        options["action"] = "append"
    elif is_grid:
        options["type"] = functools.partial(_parse_numbers, flag.value_type)
    else:
        options["type"] = _parse_path if flag.value_type is Path else flag.value_type
    return parser.add_argument(flag.spelling, metavar=_METAVARS[flag.value_type], **options)


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()  # The shell does not expand the ~ of --flag=~/path.


def _parse_numbers(number_type: type, text: str) -> list[Any]:
    try:
        return [number_type(item) for item in text.split(",")]
    except ValueError:
        message = f"{text!r:.32} is not one {number_type.__name__}, or several separated by commas"
        raise argparse.ArgumentTypeError(message) from None
