"""Detects the built-in network family of a PyTorch state dict, and builds the `Model`."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from tecajax.errors import InputError
from tecajax.models.model import Model
from tecajax.networks.publisher_config import ConfigSection
from tecajax.networks.registry import get_families
from tecajax.networks.state_dict import StateDict, Tensors
from tecajax.storage.model_files import assemble_model
from tecajax.storage.pytorch.load_request import LoadRequest
from tecajax.storage.pytorch.origin import describe_tensors
from tecajax.storage.pytorch.published_config import read_published_config
from tecajax.storage.pytorch.strict_loading import AVERAGE_COUNT_KEY, WRAPPER_NAMES

_WRAPPER_PATTERN = re.compile(rf"^(({'|'.join(WRAPPER_NAMES)})\.)+|(?<=\.)(module|_orig_mod)\.")
_SEQUENTIAL_HEAD_PATTERN = re.compile(r"(fc|head|classifier)(\.\d+)+(?=\.\w+$)")


class UnknownFamilyError(InputError):
    """No built-in family has a state dict's tensor names."""


def from_state_dict(request: LoadRequest, checkpoint: Tensors, config: ConfigSection) -> Model:
    """Builds the built-in network that has the tensors of `checkpoint` and matches `config`."""
    name = request.metadata.name
    keys = _remove_wrappers(checkpoint, name)
    tensors = {short_key: checkpoint[key] for short_key, key in keys.items()}
    read_config = functools.partial(read_published_config, config)
    state_dict = StateDict(tensors, name, request.path, read_config)
    families = [family for family in reversed(get_families()) if family.convert]
    family = next((family for family in families if state_dict.has_key(family.key_pattern)), None)
    if not (family and family.convert):
        names = sorted(family.module_type.__name__ for family in families)
        raise UnknownFamilyError(f"{name} does not hold a {' or a '.join(names)}.")
    _check_head(keys.values(), name)
    stored = _pop_normalization(tensors, name) if family.kind == "classifier" else {}
    network = family.convert(state_dict)
    settings = request.complete_settings(network.settings | stored, network.normalization_hint)
    metadata = request.build_metadata(settings)
    model = assemble_model(
        network.module, network.tensors, settings["mean"], settings["std"], metadata
    )
    if network.sources is None:
        return model
    sources = {keys[key]: source for key, source in network.sources.items()}
    return request.attach_origin(model, describe_tensors(checkpoint, sources), {})


def _check_head(keys: Iterable[str], model_name: str) -> None:
    matches = (_SEQUENTIAL_HEAD_PATTERN.match(_WRAPPER_PATTERN.sub("", key)) for key in keys)
    if len(layers := {match[0] for match in matches if match}) > 1:
        raise InputError(
            f"The head of {model_name} has several layers ({', '.join(sorted(layers))}), and a "
            "state dict omits the activations between them: use tecajax.from_torch or a .pt2 file."
        )


def _remove_wrappers(keys: Iterable[str], model_name: str) -> dict[str, str]:
    """Maps each key, without wrapper modules or a `Sequential` around the head, to the key."""
    short_keys = {key: _WRAPPER_PATTERN.sub("", key) for key in keys}
    layers = {m[0] for key in short_keys.values() if (m := _SEQUENTIAL_HEAD_PATTERN.match(key))}
    checkpoint_keys = {}
    for key, short_key in short_keys.items():
        if len(layers) == 1 and (match := _SEQUENTIAL_HEAD_PATTERN.match(short_key)):
            short_key = match[1] + short_key[match.end() :]
        if short_key in checkpoint_keys:
            raise InputError(
                f"{model_name} has several tensors for {short_key!r}: save one model's "
                "state_dict()."
            )
        checkpoint_keys[short_key] = key
    checkpoint_keys.pop(AVERAGE_COUNT_KEY, None)
    return checkpoint_keys


def _pop_normalization(state: Tensors, model_name: str) -> dict[str, Any]:
    """Removes and returns the mean and std that some RobustBench models store as tensors."""
    normalization = {}
    for key, setting in (("mu", "mean"), ("sigma", "std")):
        if key in state:
            normalization[setting] = tensor = state.pop(key)
            if tensor.size not in (1, 3):
                raise InputError(
                    f"In {model_name}, {key} has shape {tensor.shape}: expected 1 or 3 values. "
                    "Choose another checkpoint."
                )
    return normalization
