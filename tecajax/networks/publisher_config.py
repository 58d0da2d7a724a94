"""Validated access to the config files that timm and transformers write beside a checkpoint."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from tecajax.errors import InputError, summarize_error
from tecajax.runtime.limits import MAX_IMAGE_SIZE


class ConfigRules(NamedTuple):
    """The keys that describe a family's network in one library's config. Other keys are refused.

    Attributes:
      supported_values: The values that the module implements, by key.
      ignored_keys: Whitespace-separated keys that do not affect inference, or that the tensors'
        shapes determine.
      read_settings: Reads the module's attributes from the section that holds these keys. For timm,
        its second argument is the architecture's name, and for transformers an empty string.
    """

    supported_values: Mapping[str, list[Any]] = {}
    ignored_keys: str = ""
    read_settings: Callable[[ConfigSection, str], dict[str, Any]] = lambda section, name: {}


class ConfigSchema(NamedTuple):
    """The published configs that a family accepts.

    Attributes:
      model_type: The family's `model_type` in transformers.
      title: The name of the family in error messages.
      timm_pattern: A regular expression for the supported architecture names of timm.
      timm: The rules for timm's `model_args`.
      transformers: The rules for transformers' `config.json`.
    """

    model_type: str
    title: str
    timm_pattern: str
    timm: ConfigRules = ConfigRules()
    transformers: ConfigRules = ConfigRules()


class ConfigSection:
    """A JSON object that records which keys were read, so that the others can be refused.

    A null value is equivalent to a missing key, except in `get_boolean`.
    """

    def __init__(self, values: Mapping[str, Any], path: Path, prefix: str = "") -> None:
        self.path = path
        self._values = {key: value for key, value in values.items() if value is not None}
        self._null_keys = values.keys() - self._values.keys()
        self._prefix = prefix
        self._sections: dict[str, ConfigSection] = {}
        self._known_keys: set[str] = set()

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Parses the file at `path`. A missing file gives an empty section."""
        try:
            values = json.loads(path.read_bytes()) if path.exists(follow_symlinks=False) else {}
        except (OSError, RecursionError, ValueError) as error:
            raise InputError(
                f"Cannot read {path} as JSON ({summarize_error(error)}): download it again."
            ) from error
        if not isinstance(values, dict):
            raise InputError(f"{path} does not contain a JSON object: download it again.")
        return cls(values, path)

    def __bool__(self) -> bool:
        return bool(self._values or self._null_keys)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def to_dict(self) -> dict[str, Any]:
        """Returns all values, including null ones, without marking their keys as read."""
        return self._values | dict.fromkeys(sorted(self._null_keys))

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value without validating it."""
        self._known_keys.add(key)
        return self._values.get(key, default)

    def get_section(self, key: str) -> ConfigSection:
        if not isinstance(values := self.get(key, {}), dict):
            self.reject_value(key, "a JSON object")
        section = ConfigSection(values, self.path, f"{self._prefix}{key}.")
        return self._sections.setdefault(key, section)

    def get_choice(self, key: str, choices: Iterable[Any], default: Any = None) -> Any:
        choices = list(choices)
        if key not in self:
            return default
        if self.get(key) not in choices:
            self.reject_value(key, " or ".join(map(json.dumps, choices)))
        return choices[choices.index(self.get(key))]

    def get_boolean(self, key: str, default: bool) -> bool:
        """Returns `False` for a null value, as transformers treats it."""
        return key not in self._null_keys and self.get_choice(key, (True, False), default)

    def get_integer(self, key: str, maximum: int, default: int | None = None) -> int | None:
        value = self.get(key, default)
        if key in self and not (type(value) is int and 1 <= value <= maximum):
            self.reject_value(key, f"an integer in [1, {maximum}]")
        return value

    def get_number(self, key: str, minimum: float, maximum: float, default: Any = None) -> Any:
        if key in self and not _is_in_range(self.get(key), minimum, maximum):
            self.reject_value(key, f"a number in [{minimum:g}, {maximum:g}]")
        return self.get(key, default)

    def get_channel_values(
        self, key: str, minimum: float, maximum: float, default: Any = None
    ) -> Any:
        """Returns a tuple of one number, or of one number per RGB channel."""
        if key not in self:
            return default
        value = self.get(key)
        values = tuple(value) if isinstance(value, list) else (value,)
        if len(values) not in (1, 3) or not all(_is_in_range(x, minimum, maximum) for x in values):
            self.reject_value(key, f"1 or 3 numbers in [{minimum:g}, {maximum:g}]")
        return values

    def get_square_size(
        self, key: str, default: Any = None, channel_counts: tuple[int, ...] = (3,)
    ) -> Any:
        """Returns N from N, [N, N], [channels, N, N] or {"height": N, "width": N}."""
        if key not in self:
            return default
        value = self.get(key)
        if isinstance(value, dict):
            value = {name: length for name, length in value.items() if length is not None}
        match value:
            case [height, width]:
                pass
            case [channel_count, height, width] if channel_count in channel_counts:
                pass
            case {"height": height, "width": width} if len(value) == 2:
                pass
            case _:
                height = width = value
        if not (type(height) is int and height == width and 1 <= height <= MAX_IMAGE_SIZE):
            self.reject_value(key, f"the size of a square RGB image, at most {MAX_IMAGE_SIZE}")
        return height

    def require_values(self, supported_values: Mapping[str, Iterable[Any]]) -> None:
        """Refuses each key whose value is not among its `supported_values`."""
        for key, choices in supported_values.items():
            self.get_choice(key, choices)

    def ignore_keys(self, keys: Iterable[str]) -> None:
        self._known_keys.update(keys)

    def reject_unknown_keys(self) -> None:
        """Refuses all keys that were neither read nor ignored."""
        if keys := [self._prefix + key for key in self._values if key not in self._known_keys]:
            raise InputError(
                f"{self.path} has unsupported keys that may change the model's output: "
                f"{', '.join(map(repr, keys))}. Remove them if they do not affect inference, or "
                "choose another checkpoint."
            )

    def reject_value(self, key: str, expected: str) -> NoReturn:
        actual = (
            f"={reprlib.repr(self.get(key))} is not supported" if key in self else " is missing"
        )
        raise InputError(
            f"In {self.path}, {self._prefix}{key}{actual}: expected {expected}. Correct the file "
            "if it is wrong, or choose another checkpoint."
        )


def _is_in_range(value: Any, minimum: float, maximum: float) -> bool:
    return type(value) in (int, float) and minimum <= value <= maximum
