"""The registry of network families, which model files, loading and training read."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import flax.linen as nn

from tecajax.errors import InputError
from tecajax.models.model import ModelKind
from tecajax.networks.state_dict import ConvertedNetwork, StateDict, TorchNaming


@dataclasses.dataclass(frozen=True)
class NetworkFamily:
    """A Linen module class, and the ways to obtain weights for it.

    Attributes:
      module_type: The module class. Model files store its name and its attributes, which must be
        JSON values or flat tuples. It may define the properties `fixed_input_size`, the only image
        size that it accepts, and `top_modules`, the submodules that SAR and DeYO freeze.
      kind: What the module computes. It selects the `load_` function that takes the short names.
      key_pattern: A regular expression. A PyTorch state dict belongs to the family if the start of
        one of its keys matches it.
      convert: Builds the network from such a state dict. `None` if there is no PyTorch counterpart.
      short_names: Maps a name such as "resnet50" to a weights file or a Hugging Face id.
      trainable_architectures: The modules that `train-classifier --architecture` offers, by name.
        Each must have the attributes `num_classes` and `stem_stride`.
      torch_naming: The tensor names for `export_state_dict`, if a model has no source checkpoint.
    """

    module_type: type[nn.Module]
    kind: ModelKind = "classifier"
    key_pattern: str = ""
    convert: Callable[[StateDict], ConvertedNetwork] | None = None
    short_names: Mapping[str, Path | str] = dataclasses.field(default_factory=dict)
    trainable_architectures: Mapping[str, nn.Module] = dataclasses.field(default_factory=dict)
    torch_naming: TorchNaming | None = None


_FAMILIES: dict[str, NetworkFamily] = {}


def register_family(family: NetworkFamily) -> None:
    """Makes a network family known to model files, checkpoint loading and `train-classifier`.

    Args:
      family: The family to add. Its class name, short names and architecture names must be unused.
        Its `key_pattern` takes precedence over those of the families registered before it.
    """
    name = family.module_type.__name__
    if duplicates := (
        _FAMILIES.keys() & {name}
        | get_short_names(family.kind).keys() & family.short_names.keys()
        | get_trainable_architectures().keys() & family.trainable_architectures.keys()
    ):
        raise InputError(f"The name {min(duplicates)!r} is already registered: choose another.")
    _FAMILIES[name] = family


def get_families() -> list[NetworkFamily]:
    """Returns the families in the order of their registration."""
    return list(_FAMILIES.values())


def find_family(module: nn.Module) -> NetworkFamily | None:
    """Returns the family whose module class `module` has, or `None`."""
    return next((family for family in get_families() if family.module_type is type(module)), None)


def get_short_names(kind: str) -> dict[str, Path | str]:
    """Returns the weights file or the Hugging Face id of each short name for `kind`."""
    tables = (family.short_names for family in get_families() if family.kind == kind)
    return {name: source for table in tables for name, source in table.items()}


def get_trainable_architectures() -> dict[str, nn.Module]:
    """Returns the modules that `train-classifier --architecture` offers, by name."""
    tables = (family.trainable_architectures for family in get_families())
    return {name: module for table in tables for name, module in table.items()}
