"""The options of methods: their types, their parsing from `--set`, and their validation."""

import dataclasses
import inspect
import math
import numbers
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import optax

from tecajax.errors import InputError, check_choice
from tecajax.runtime.limits import MAX_COUNT, MAX_FLOAT

OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "nesterov": lambda learning_rate: optax.sgd(learning_rate, momentum=0.9, nesterov=True),
    "momentum": lambda learning_rate: optax.sgd(learning_rate, momentum=0.9),
    "adam": optax.adam,
    "sgd": optax.sgd,
}
_VALUE_SEPARATOR = re.compile(r",(?![^\[]*\])")  # A comma outside brackets.


@dataclasses.dataclass(frozen=True)
class OptionType:
    """The values that `--set` accepts for an option.

    A factory overrides the inferred type with `Annotated[int, OptionType(...)]`.

    Attributes:
      base: `bool`; `int`, from 1 to `MAX_COUNT`; `float`, from 0 to `MAX_FLOAT`; or `str`.
      keywords: Further accepted texts, with their values. A `str` option that has any accepts only
        these.
      is_signed: Whether a number may also be zero or negative.
      is_list: Whether one value is a tuple of any number of such items.
    """

    base: type
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    is_signed: bool = False
    is_list: bool = False

    @classmethod
    def from_choices(cls, *choices: str) -> OptionType:
        return cls(str, {choice: choice for choice in choices})

    def parse_values(self, name: str, text: str) -> list[Any]:
        """Converts the `text` of `--set name=text` to the values of a grid, one per run.

        Commas separate the values, except inside brackets. Without brackets, the commas of a list
        option separate the items of its single value.

        Example:
          >>> sizes = OptionType(int, is_list=True)
          >>> sizes.parse_values("sizes", "1,2"), sizes.parse_values("sizes", "[1,2],[3]")
          ([(1, 2)], [(1, 2), (3,)])
        """
        is_single = text in self.keywords or (self.is_list and "[" not in text)
        parts = [text] if is_single else _VALUE_SEPARATOR.split(text)
        values = [self.parse_value(name, part.strip()) for part in parts]
        check_distinct(f"--set {name}", values)
        return values

    def parse_value(self, name: str, text: str) -> Any:
        """Converts one value of the option `name`, or raises an `InputError`."""
        is_bracketed = text.startswith("[") and text.endswith("]") and text not in self.keywords
        if is_bracketed and (self.is_list or self.base is str):
            text = text[1:-1]
        if not self.is_list:
            return self._parse_item(name, text)
        items = text.split(",") if text or not is_bracketed else []
        return tuple(self._parse_item(name, item.strip()) for item in items)

    def _parse_item(self, name: str, text: str) -> Any:
        if self.base is str and not self.keywords:
            if not text:
                raise InputError(f"--set {name} has an empty value: give a text.")
            return text
        if self.base is str or text in self.keywords:
            check_choice(name, text, self.keywords)
            return self.keywords[text]
        if self.base is bool:
            check_choice(f"value of {name}", text.lower(), ("true", "false"))
            return text.lower() == "true"
        try:
            number = self.base(text)
        except ValueError:
            number = math.nan
        maximum = MAX_COUNT if self.base is int else MAX_FLOAT
        minimum = -maximum if self.is_signed else 1 if self.base is int else 0
        if not minimum <= number <= maximum:
            expected = f"a {'whole ' if self.base is int else ''}number from {minimum} to {maximum}"
            raise InputError(f"--set {name}={text:.24} is not valid: give {expected}.")
        return number


def infer_option_types(
    parameters: Mapping[str, inspect.Parameter], *, is_built_in: bool
) -> dict[str, OptionType]:
    """Returns the options of a factory with these `parameters`, in their order.

    A parameter without a resolvable annotation has the type of its default. One of a type that text
    cannot express, such as a function, is not an option.

    Args:
      parameters: The factory's named parameters.
      is_built_in: Whether numbers have the ranges that suit the built-in methods' counts and
        weights. Otherwise they are signed.
    """
    options = {}
    for name, parameter in parameters.items():
        annotation = parameter.annotation
        if annotation is parameter.empty or isinstance(annotation, str | typing.ForwardRef):
            annotation = _infer_annotation(parameter.default)
        if name == "fisher":
            options["fisher_images"] = OptionType(int)
        elif name == "block_statistics":
            options["source_images"] = OptionType(int)
        elif name == "optimizer":
            options[name] = OptionType.from_choices(*OPTIMIZERS)
        elif option_type := _infer_option_type(annotation, is_signed=not is_built_in):
            options[name] = option_type
    return options


def _infer_annotation(default: Any) -> Any:
    if isinstance(default, list | tuple) and default:
        return types.GenericAlias(tuple, tuple(map(type, default)))
    return type(default)


def _infer_option_type(annotation: Any, is_signed: bool) -> OptionType | None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        overrides = (item for item in arguments if isinstance(item, OptionType))
        return next(overrides, _infer_option_type(arguments[0], is_signed))
    if origin is Literal:
        return OptionType(str, {str(choice): choice for choice in arguments})
    if origin in (typing.Union, tuple, list, Sequence):
        # The widest member decides: `ArrayLike` includes `bool` and `int`.
        members = [float] if float in arguments else [int] if int in arguments else arguments
        member = next(filter(None, (_infer_option_type(m, is_signed) for m in members)), None)
        if member is None or origin is typing.Union:
            return member
        return None if member.is_list else dataclasses.replace(member, is_list=True)
    is_scalar = annotation in (bool, int, float, str)
    return OptionType(annotation, is_signed=is_signed) if is_scalar else None


def check_distinct(flag: str, values: Sequence[Any]) -> None:
    """Raises an `InputError` if the list of `values` that `flag` gives repeats one."""
    for index, value in enumerate(values):
        if value in values[:index]:
            raise InputError(f"{flag} lists {value} twice: give each value once.")


def check_counts(**options: Any) -> None:
    """Raises an `InputError` unless each value is an integer of at least 1."""
    for name, value in options.items():
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise InputError(f"{name}={value} is not valid: give a whole number, 1 or more.")


def check_fractions(**options: Any) -> None:
    """Raises an `InputError` for a number outside [0, 1]. Arrays may be tracers, so they pass."""
    for name, value in options.items():
        if isinstance(value, numbers.Real) and not 0 <= float(value) <= 1:
            raise InputError(f"{name}={value} is not valid: give a number from 0 to 1.")
