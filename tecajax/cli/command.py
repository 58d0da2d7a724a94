"""The base class of the commands."""

import abc
import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from tecajax.evaluation.flags import Flag, list_flags
from tecajax.evaluation.settings import FlagSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command(abc.ABC):
    """A dataclass whose fields are flags. Its docstring and those of its fields are the help."""

    inherited_specs: ClassVar[Mapping[str, FlagSpec]] = {}
    """The specs of inherited fields that have no annotation, by field name."""

    @abc.abstractmethod
    def run_command(self) -> None:
        """Calls the library with the values of the flags."""

    @classmethod
    def get_name(cls) -> str:
        """Returns the name on the command line, such as train-flow for the class `TrainFlow`."""
        return re.sub("(?<!^)(?=[A-Z])", "-", cls.__name__).lower()

    @classmethod
    def list_choices(cls) -> dict[str, Collection[str]]:
        """Returns the registered names that the help lists, by field name."""
        return {}

    @classmethod
    def list_flags(cls) -> list[Flag]:
        """Returns the command's flags, in the order of its fields."""
        return list_flags(cls, cls.inherited_specs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigurableCommand(Command):
    """A command that also reads its flags from an experiment file."""

    config: Path | None = None
    """A TOML file of these settings. Flags override its values."""
