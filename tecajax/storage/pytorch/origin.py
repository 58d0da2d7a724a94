"""The record of the checkpoint that a model was loaded from, as `ModelMetadata.origin` holds it."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from tecajax.models.config import describe_resize
from tecajax.models.model import Model
from tecajax.networks.state_dict import Tensors, TensorSource
from tecajax.storage.formats import report_damage
from tecajax.storage.pytorch.published_config import CONFIG_FILES


class Origin(NamedTuple):
    """What is needed to write a model's weights in the format of its checkpoint.

    The field names are keys in model files.

    Attributes:
      tensors: For each key of the checkpoint, its "dtype" and "shape", and either the fields of its
        `TensorSource` or, if the model does not hold it, its compressed bytes as "data". `None` if
        the keys are those of the converted module's own `state_dict()`.
      files: The JSON content of the checkpoint's config files, by filename.
      preprocessing: The result of `describe_preprocessing` that `files` imply, or `None` if they do
        not specify all of it.
    """

    tensors: dict[str, dict[str, Any]] | None
    files: dict[str, dict[str, Any]]
    preprocessing: dict[str, Any] | None = None

    @classmethod
    def from_model(cls, model: Model) -> Self | None:
        """Returns the model's record, which a model file supplies and so must be validated."""
        if not model.metadata.origin:
            return None
        with report_damaged_origin(model):
            origin = cls(**json.loads(model.metadata.origin))
            for filename, content in origin.files.items():
                if filename not in CONFIG_FILES or not isinstance(content, dict):
                    raise ValueError(f"{filename!r} is not a config file")
        return origin

    def attach_to_model(self, model: Model) -> Model:
        origin = json.dumps(self._asdict(), separators=(",", ":"))
        return model.replace(metadata=dataclasses.replace(model.metadata, origin=origin))


def report_damaged_origin(model: Model) -> AbstractContextManager[None]:
    source = f"The checkpoint record of {model.metadata.name}"
    return report_damage(source, "load the original checkpoint again")


def describe_tensors(tensors: Tensors, sources: Mapping[str, TensorSource]) -> dict[str, Any]:
    """Returns `Origin.tensors` for a checkpoint. Tensors without a source are stored whole."""

    def describe_tensor(key: str, tensor: np.ndarray) -> dict[str, Any]:
        entry = {"dtype": tensor.dtype.name, "shape": tensor.shape}
        if key in sources:
            return entry | sources[key]._asdict()
        return entry | {"data": base64.b64encode(zlib.compress(tensor.tobytes())).decode()}

    return {key: describe_tensor(key, tensor) for key, tensor in tensors.items()}


def rebuild_tensor(entry: dict[str, Any], tensors: Tensors) -> np.ndarray:
    """Returns the tensor of one entry of `Origin.tensors`, from a model's `tensors`."""
    dtype = jnp.dtype(entry["dtype"])
    if "data" in entry:
        content = zlib.decompress(base64.b64decode(entry["data"]))
        return np.frombuffer(content, dtype).reshape(entry["shape"]).copy()
    source = TensorSource(*(entry[name] for name in TensorSource._fields))
    with np.errstate(over="ignore"):  # The caller checks that the values are finite.
        return np.array(source.extract_tensor(tensors), dtype, order="C")


def describe_preprocessing(model: Model) -> dict[str, Any]:
    """Returns the model's normalisation, input size and resize, as JSON values."""

    def to_list(values: Any, default: float) -> list[float]:
        array = np.asarray([default] if values is None else values, np.float32)
        return [float(str(value)) for value in array]  # The shortest decimal of each float32.

    return {
        "mean": to_list(model.mean, 0),
        "std": to_list(model.std, 1),
        "input_size": model.metadata.image_size,
        **describe_resize(model.metadata),
    }
