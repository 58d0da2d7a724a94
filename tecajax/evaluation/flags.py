"""The flags that the fields of a settings class declare, and the validation of their numbers."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from tecajax.errors import InputError
from tecajax.evaluation.settings import FlagSpec
from tecajax.runtime.limits import MAX_COUNT, MAX_FLOAT

_DERIVED_FIELDS = ("runs", "learning_rates")


class Flag(NamedTuple):
    """One field of a settings class, as the command line reads it.

    Attributes:
      name: The field's name.
      value_type: The field's type, without its annotation and without `| None`.
      default: The field's default, or `dataclasses.MISSING` if a value is required.
      spec: The valid range, and whether the value is positional.
    """

    name: str
    value_type: Any
    default: Any
    spec: FlagSpec

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    def check_range(self, value: Any) -> None:
        """Raises `InputError` if `value` is, or is a list with, a number outside `spec`'s range."""
        for number in value if isinstance(value, Sequence) else [value]:
            if type(number) not in (int, float):
                continue
            maximum = self.spec.maximum or (MAX_COUNT if type(number) is int else MAX_FLOAT)
            if not 0 <= number <= maximum or (number == 0 and not self.spec.allows_zero):
                minimum = "0 or more" if self.spec.allows_zero else "more than 0"
                raise InputError(
                    f"{self.spelling}={number!s:.24} is out of range: give {minimum}, and at most "
                    f"{maximum}."
                )


def list_flags(settings_class: Any, inherited_specs: Mapping[str, FlagSpec]) -> list[Flag]:
    """Returns a flag for each field of the dataclass that is not derived from other flags.

    Args:
      settings_class: The dataclass.
      inherited_specs: The specs of fields that have no annotation, by field name.
    """
    flags = []
    for field in dataclasses.fields(settings_class):
        value_type, spec = field.type, inherited_specs.get(field.name, FlagSpec())
        if get_origin(value_type) is Annotated:
            value_type, spec = get_args(value_type)
        if isinstance(value_type, UnionType):
            value_type, _ = get_args(value_type)
        default = field.default_factory() if callable(field.default_factory) else field.default
        flags.append(Flag(field.name, value_type, default, spec))
    return [flag for flag in flags if flag.name not in _DERIVED_FIELDS]
