"""The registry of methods, which the commands, their help, the tables and the tests read."""

import dataclasses
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tecajax.errors import InputError, check_choice, summarize_error
from tecajax.method import Method
from tecajax.methods.options import OptionType, infer_option_types
from tecajax.methods.source_files import find_source_files, hash_source_files

# The keys of `PRESETS`, and "all" for every preset.
_PRESET_SCOPES = ("all", "imagenet", "cifar", "cifar100", "demo")
_RESERVED_OPTIONS = {"logit_switching", "spus", "fbns", "update", "code_hash", "dtype"}


@dataclasses.dataclass(frozen=True)
class MethodSpec:
    """A registered method. `register_method` describes the attributes that it takes.

    Attributes:
      options: The type of each option that `--set` accepts, by name.
      parameters: The factory's named parameters.
      is_built_in: Whether this package defines the factory.
      source_files: The user's files that define the method.
      code_hash: The hash of `source_files` at registration, or None if there are none.
    """

    factory: Callable[..., Method]
    title: str
    citation: str
    parameters: Mapping[str, inspect.Parameter]
    options: Mapping[str, OptionType]
    is_built_in: bool
    preset_overrides: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    is_enhancer_only: bool = False
    takes_whole_test_set: bool = False
    source_files: frozenset[Path] = frozenset()
    code_hash: str | None = None

    def with_source_files(self, paths: frozenset[Path]) -> MethodSpec:
        """Returns a copy whose `source_files` and `code_hash` also cover `paths`."""
        paths |= self.source_files
        return dataclasses.replace(self, source_files=paths, code_hash=hash_source_files(paths))

    @property
    def auxiliary_models(self) -> tuple[str, ...]:
        """Those of "flow" and "head" that the factory takes."""
        return tuple(role for role in ("flow", "head") if role in self.parameters)

    @property
    def defaults(self) -> dict[str, Any]:
        """The factory's default for each option, where that is a number, a text or a list."""
        names = [name for name in self.options if name in self.parameters and name != "optimizer"]
        defaults = {name: self.parameters[name].default for name in names}
        return {
            k: v for k, v in defaults.items() if isinstance(v, int | float | str | tuple | list)
        }

    @property
    def takes_learning_rate(self) -> bool:
        """Whether `--lr` applies to the method."""
        return "optimizer" in self.options or "lr" in self.options

    @property
    def needs_fisher(self) -> bool:
        """Whether the factory takes a Fisher estimate, which needs source images."""
        return "fisher" in self.parameters

    @property
    def needs_block_statistics(self) -> bool:
        """Whether the factory takes the statistics of each block on source images."""
        return "block_statistics" in self.parameters


METHODS: dict[str, MethodSpec] = {}
"""The methods by name, in order of registration."""


def register_method(
    name: str,
    factory: Callable[..., Method],
    *,
    title: str | None = None,
    citation: str | None = None,
    preset_overrides: Mapping[str, Mapping[str, Any]] | None = None,
    is_enhancer_only: bool = False,
    takes_whole_test_set: bool = False,
) -> None:
    """Makes a method known by name to `evaluate_method`, and to every command in this process.

    Each parameter of `factory` becomes an option of `--set` if its annotation, or else its default,
    is a `bool`, `int`, `float`, `str`, `ArrayLike`, `Literal`, or a tuple or list of one of these.
    The commands supply five parameters by name: `optimizer` from `--lr` and `--set optimizer`,
    `fisher` or `block_statistics` from the source images, `flow` from `--flow`, and `head` from the
    classifier's file. `--lr` also sets an option named `lr`, and `--batch-size` one named
    `batch_size`.

    Args:
      name: The value of `--method`, of letters, digits and the characters `_.+-`. It must be new,
        unless `factory` is a new definition of the function that has it, as in a notebook.
      factory: A function from keyword arguments to a `Method`.
      title: The name in tables and plots. The default is `name`.
      citation: The paper. The default is the "Reference:" section that ends the factory's
        docstring, or an empty string without one.
      preset_overrides: The option values that differ from the factory's defaults and the preset's
        "optimizer" and "lr", by the preset's name or by "all". Those of "cifar" also apply to
        "cifar100" and "demo".
      is_enhancer_only: Whether the method always classifies the enhanced images, without TECA.
      takes_whole_test_set: Whether each test set must be passed as one batch.

    Raises:
      InputError: If `name` is invalid or taken, `factory` is not callable, or `preset_overrides`
        names an unknown preset.

    Example:
      After `register_method("mine", my_factory)`, `evaluate_method("mine,tent", classifier,
      "demo")` compares the method with Tent.
    """
    check_method_name(name)
    spec = build_method_spec(name, factory)
    if name in METHODS and not _is_redefinition(spec, METHODS[name]):
        raise InputError(f"The method {name!r} is already registered: choose another name.")
    for scope in preset_overrides or {}:
        check_choice("preset", scope, _PRESET_SCOPES)
    METHODS[name] = dataclasses.replace(
        spec,
        title=title or name,
        citation=citation or spec.citation,
        preset_overrides=preset_overrides or {},
        is_enhancer_only=is_enhancer_only,
        takes_whole_test_set=takes_whole_test_set,
    )


def check_method_name(name: str) -> None:
    """Raises an `InputError` unless `name` can be an item of `--method` and part of a file name."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.+-]+", name):
        raise InputError(f"{name!r} is not a valid method name: use letters, digits and _.+- only.")


def build_method_spec(name: str, factory: Callable[..., Method]) -> MethodSpec:
    """Returns the spec that `factory` has by default, with the title `name`."""
    if not callable(factory):
        raise InputError(
            f"The factory of {name} has the type {type(factory).__name__}: give a function that "
            "returns a tecajax.Method."
        )
    parameters = _read_parameters(name, factory)
    is_built_in = getattr(factory, "__globals__", {}).get("__package__") == __package__
    options = infer_option_types(parameters, is_built_in=is_built_in)
    if not is_built_in and (reserved := _RESERVED_OPTIONS & options.keys() & parameters.keys()):
        raise InputError(
            f"The factory of {name} has the parameter {min(reserved)}, which --set already uses "
            "for another purpose: rename it."
        )
    reference = (factory.__doc__ or "").partition("Reference:")[2]
    return MethodSpec(
        factory=factory,
        title=name,
        citation=" ".join(reference.split()),
        parameters=parameters,
        options=options,
        is_built_in=is_built_in,
    ).with_source_files(find_source_files(factory))


def get_method_spec(name: str) -> MethodSpec:
    """Returns `METHODS[name]`, or raises an `InputError` that suggests the nearest name."""
    check_choice("method", name, METHODS)
    return METHODS[name]


def _read_parameters(name: str, factory: Callable[..., Method]) -> dict[str, inspect.Parameter]:
    """Returns the parameters of `factory` other than `*args` and `**kwargs`."""
    try:
        signature = inspect.signature(factory, eval_str=True)
    except NameError:  # An annotation uses a name that is imported only for type checking.
        signature = inspect.signature(factory, annotation_format=Format.FORWARDREF)
    except ValueError as error:
        raise InputError(
            f"The factory of {name} has no signature ({summarize_error(error)}): give a Python "
            "function."
        ) from error
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {key: p for key, p in signature.parameters.items() if p.kind not in variadic_kinds}


def _is_redefinition(new: MethodSpec, old: MethodSpec) -> bool:
    attributes = ("__module__", "__qualname__")
    names = [[getattr(spec.factory, key, None) for key in attributes] for spec in (new, old)]
    return not old.is_built_in and names[0] == names[1] and None not in names[0]
