"""What a family's converter needs to turn a PyTorch state dict into a module and its variables."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from tecajax.errors import InputError

Tensors = dict[str, np.ndarray]
Renames = Sequence[tuple[str, str]]  # Arguments of `re.sub`, applied in order to a layer's path.

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_NORMALIZATION: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
IMAGENET_GEOMETRY = {"input_size": 224, "crop_fraction": 0.875}
CIFAR_GEOMETRY = {"input_size": 32, "crop_fraction": 1.0}


class TensorSource(NamedTuple):
    """The location of one tensor of a checkpoint among a model's tensors.

    The field names are keys in model files.

    Attributes:
      names: The model's tensors that hold it, concatenated along PyTorch's first axis.
      part: Its index among the equal parts of that axis, and the number of parts.
    """

    names: tuple[str, ...]
    part: tuple[int, int] = (0, 1)

    def extract_tensor(self, tensors: Tensors) -> np.ndarray:
        """Returns the checkpoint's tensor from the model's `tensors`, in PyTorch's layout."""
        arrays, (index, count) = [tensors[name] for name in self.names], self.part
        array = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        return np.split(array, count)[index] if count > 1 else array


class TorchNaming(NamedTuple):
    """The PyTorch format of a family's networks that were not loaded from a PyTorch checkpoint.

    Attributes:
      renames: Turns a key such as "layer1.block0.conv1.weight", of Linen's paths, into PyTorch's.
      describe_module: Returns the keys of a `config.json` for attributes that no tensor implies.
    """

    renames: Renames
    describe_module: Callable[[Any], dict[str, Any]] = lambda module: {}


class ConvertedNetwork(NamedTuple):
    """The result of a converter.

    Attributes:
      module: The network.
      tensors: Exactly the module's variables, keyed "collection/layer/.../leaf".
      settings: `mean` and `std`, and any fields of `ModelMetadata`. Other keys are ignored.
      normalization_hint: Appended to the error that is raised if `mean` or `std` is missing.
      sources: `StateDict.sources` of `tensors`. Without it, the weights cannot be exported under
        the checkpoint's names.
    """

    module: nn.Module
    tensors: Tensors
    settings: dict[str, Any]
    normalization_hint: str = ""
    sources: dict[str, TensorSource] | None = None


class StateDict(NamedTuple):
    """The tensors of a PyTorch checkpoint, without the prefixes of wrapper modules.

    Attributes:
      tensors: The arrays, by name.
      model_name: The name that the user gave, for error messages.
      path: The weights file.
      read_config: Takes a `ConfigSchema` and the number of logits, and returns the settings in the
        config files beside `path`. It is `read_published_config`, bound to `config.json`.
      sources: After `to_flax`, locates each tensor of the checkpoint among `tensors`.
    """

    tensors: Tensors
    model_name: str
    path: Path
    read_config: Callable[..., dict[str, Any]]
    sources: dict[str, TensorSource] | None = None

    def has_key(self, pattern: str) -> bool:
        """Returns whether the start of any tensor's name matches the regular expression."""
        return any(re.match(pattern, key) for key in self.tensors)

    def to_flax(self, renames: Renames = ()) -> StateDict:
        """Returns a copy with Flax's layouts, and with keys "collection/layer/.../leaf"."""
        tensors, sources = {}, {}
        source_keys: dict[tuple[str, str], str] = {}
        for key, tensor in self.tensors.items():
            layer, _, leaf = key.rpartition(".")
            for pattern, replacement in renames:
                layer = re.sub(pattern, replacement, layer)
            if (other_key := source_keys.setdefault((layer, leaf), key)) != key:
                raise InputError(
                    f"Tensors {other_key!r} and {key!r} name the same parameter: remove one."
                )
            prefix = layer and layer.replace(".", "/") + "/"
            if leaf.startswith("running_"):
                name = f"batch_stats/{prefix}{leaf.removeprefix('running_')}"
            elif leaf == "weight" and tensor.ndim > 1:  # (out, in, h, w) → (h, w, in, out)
                name = f"params/{prefix}kernel"
                tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
            elif leaf == "num_batches_tracked":
                continue
            else:
                name = f"params/{prefix}{'scale' if leaf == 'weight' else leaf}"
            tensors[name], sources[key] = tensor, TensorSource((name,))
        return self._replace(tensors=tensors, sources=sources)

    def get_shape(self, path: str, rank: int) -> tuple[int, ...]:
        """After `to_flax`, returns the shape of parameter `path`, which must have `rank` axes."""
        shape = np.shape(self.tensors.get(f"params/{path}", 0))
        if len(shape) != rank or 0 in shape:
            problem = f"has shape {shape}" if shape else "is missing"
            raise InputError(
                f"In {self.model_name}, params/{path} {problem}: choose other weights."
            )
        return shape

    def count_modules(self, prefix: str, first_index: int = 0) -> int:
        """After `to_flax`, counts the modules named `prefix` and an index, including any gaps."""
        matches = (re.match(rf"params/{prefix}(\d{{1,3}})/", key) for key in self.tensors)
        last_index = max((int(match[1]) for match in matches if match), default=first_index)
        return last_index + 1 - first_index
