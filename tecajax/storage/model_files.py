"""tecajax's model file: safetensors, with the architecture and the metadata in the header."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from tecajax.core.auxiliary import build_auxiliary_model
from tecajax.core.exported_pipeline import ExportedPipeline
from tecajax.errors import InputError, summarize_error
from tecajax.models.linen import from_flax
from tecajax.models.model import FeatureSpec, Model, ModelMetadata, Params
from tecajax.models.pytorch.graph import parse_graph
from tecajax.models.pytorch.interpreter import TorchGraph, build_graph_model
from tecajax.models.pytorch.operators.registry import find_operator
from tecajax.networks.registry import get_families
from tecajax.networks.state_dict import Tensors
from tecajax.storage import formats
from tecajax.storage.files import write_atomically
from tecajax.storage.formats import METADATA_KEY, from_stored_fields, to_stored_fields

_Description = dict[str, Any]  # The JSON object in the header, or its entry for a submodel.
_Shapes = dict[str, tuple[int, ...]]


def save_model(path: str | os.PathLike[str], model: Model) -> None:
    """Writes a model file for `load_classifier`, `load_enhancer` or `--model`.

    The file holds no code, so a network whose family is not registered loads only with `like=`.

    Args:
      path: The file to write, whose name must end in `.safetensors`. Missing parent directories are
        created, and an existing file is replaced atomically.
      model: Any model from a `load_` or `from_` function, or from `export`.

    Example:
      >>> import tempfile, tecajax
      >>> with tempfile.TemporaryDirectory() as directory:
      ...     save_model(f"{directory}/model.safetensors", tecajax.load_classifier("demo"))
      ...     tecajax.load_classifier(directory).network.num_classes
      10
    """
    file = Path(path).expanduser()
    if file.suffix != ".safetensors":
        raise InputError(f"{file} does not end in .safetensors: give the name of the file.")
    description, variables = _serialize_model(model)
    tensors = {name: np.array(x, order="C") for name, x in flatten_dict(variables, sep="/").items()}
    file.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(file, tensors, {"version": formats.MODEL_FILE_VERSION, **description})


def _serialize_model(model: Model) -> tuple[_Description, Params]:
    metadata, module = model.metadata, model.network.module
    # `name` and `sha256` describe the file, so loading sets them.
    stored_metadata = to_stored_fields(metadata, ("name", "sha256"))
    if metadata.feature_spec:
        key = formats.get_field_key(ModelMetadata, "feature_spec")
        stored_metadata[key] = to_stored_fields(metadata.feature_spec)
    if pipeline := ExportedPipeline.from_model(model):
        architecture, variables = formats.EXPORTED_ARCHITECTURE, dict(pipeline.extras)
        description: _Description = {"settings": {"logit_switching": pipeline.logit_switching}}
        for role, part in (("classifier", pipeline.classifier), ("enhancer", pipeline.enhancer)):
            description[role], variables[role] = _serialize_model(part)
    else:
        architecture, settings, variables = formats.FOREIGN_ARCHITECTURE, {}, model.variables
        if isinstance(module, TorchGraph):
            architecture = formats.get_class_key(TorchGraph)
            settings = json.loads(module.graph)
        elif type(module) in _get_module_types().values():
            architecture = formats.get_class_key(type(module))
            settings = dict(sorted(to_stored_fields(module, ("parent", "name")).items()))
        mean, std = (None if x is None else x.tolist() for x in (model.mean, model.std))
        description = {"settings": settings, "mean": mean, "std": std}
    if model.network.class_indices:
        description["class_indices"] = model.network.class_indices
    return {"architecture": architecture, **description, "card": stored_metadata}, variables


def _get_module_types() -> dict[str, type[nn.Module]]:
    """Returns the registered module classes, by stored architecture name."""
    module_types = (family.module_type for family in get_families())
    return {formats.get_class_key(module_type): module_type for module_type in module_types}


def write_tensors(path: Path, tensors: Tensors, description: _Description) -> None:
    """Writes a safetensors file atomically, with `description` as JSON in its header."""
    write_atomically(path, safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(description)}))


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Returns the tensors and the header's metadata of any safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a valid safetensors file ({summarize_error(error)}): get it again."
        ) from error
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"{path} has an unsupported dtype ({summarize_error(error)}): save it as float32."
        ) from error


def is_model_file(path: Path) -> bool:
    """Returns whether `save_model` wrote the file at `path`, by its header."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return METADATA_KEY in (file.metadata() or {})
    except OSError, safetensors.SafetensorError:
        return False


def from_model_file(
    tensors: Tensors, header_json: str, metadata: ModelMetadata, like: Model | None
) -> Model:
    """Builds the model from a model file's contents. `metadata` supplies its name and hash."""
    try:
        description = json.loads(header_json)
        formats.check_version(metadata.name, description["version"], formats.MODEL_FILE_VERSION)
        return _deserialize_model(description, tensors, metadata, like)
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{metadata.name} is damaged or is not a model: give a model file."
        ) from error


def _deserialize_model(
    description: _Description, tensors: Tensors, metadata: ModelMetadata, like: Model | None
) -> Model:
    model = _deserialize_network(description, tensors, metadata, like)
    if (indices := description.get("class_indices")) is None:
        return model
    # The stored names are already those of the subset, and `like` may already be restricted to it.
    if model.network.class_indices == tuple(indices):
        return model
    subset = model.replace(metadata=ModelMetadata(metadata.name)).with_classes(indices)
    return subset.replace(metadata=model.metadata)


def _deserialize_network(
    description: _Description, tensors: Tensors, metadata: ModelMetadata, like: Model | None
) -> Model:
    fields = from_stored_fields(
        ModelMetadata, formats.MODEL_METADATA_DEFAULTS | description["card"]
    )
    if stored_spec := fields.get("feature_spec"):
        fields["feature_spec"] = FeatureSpec(**from_stored_fields(FeatureSpec, stored_spec))
    metadata, architecture = dataclasses.replace(metadata, **fields), description["architecture"]
    if architecture == formats.FOREIGN_ARCHITECTURE:
        return _deserialize_foreign_model(description, tensors, metadata, like)
    if architecture == formats.EXPORTED_ARCHITECTURE:
        return _deserialize_pipeline(description, tensors, metadata, like)
    if architecture == formats.get_class_key(TorchGraph):
        return _deserialize_graph_model(description, tensors, metadata)
    if (module_type := _get_module_types().get(architecture)) is None:
        raise InputError(
            f"{metadata.name} has the unknown architecture {architecture!r}: import the module "
            "that registers it, or upgrade to a newer tecajax."
        )
    module = module_type(**from_stored_fields(module_type, description["settings"]))
    if not metadata.feature_spec:
        return assemble_model(module, tensors, description["mean"], description["std"], metadata)
    weights = {name: x for name, x in tensors.items() if not name.startswith("clean/")}
    shapes = get_variable_shapes(module, metadata.feature_spec.shape)
    _check_shapes(shapes, weights, architecture, metadata.name)
    return build_auxiliary_model(module, unflatten_dict(tensors, sep="/"), metadata)


def _deserialize_graph_model(
    description: _Description, tensors: Tensors, metadata: ModelMetadata
) -> Model:
    graph = parse_graph(json.dumps(description["settings"]))
    if unknown := [node.target for node in graph.nodes if not find_operator(node)]:
        raise InputError(
            f"{metadata.name} has the unknown operator {unknown[0]!r}: upgrade to a newer tecajax."
        )
    arrays = {variable.path: tensors[variable.path] for variable in graph.variables}
    return build_graph_model(graph, arrays, description["mean"], description["std"], metadata)


def _deserialize_pipeline(
    description: _Description, tensors: Tensors, metadata: ModelMetadata, like: Model | None
) -> Model:
    def pop_submodel(role: str, like: Model | None) -> Model:
        weights = flatten_dict(extras.pop(role, {}), sep="/")
        return _deserialize_model(description[role], weights, metadata, like)

    extras = unflatten_dict(tensors, sep="/")
    template = like and ExportedPipeline.from_model(like)
    classifier = pop_submodel("classifier", template.classifier if template else like)
    enhancer = pop_submodel("enhancer", template.enhancer if template else None)
    pipeline = ExportedPipeline(classifier, enhancer, extras, **description["settings"])
    return pipeline.to_model().replace(metadata=metadata)


def _deserialize_foreign_model(
    description: _Description, tensors: Tensors, metadata: ModelMetadata, like: Model | None
) -> Model:
    """Returns the unregistered network of `like`, with the file's weights."""
    if like is None:
        raise InputError(
            f"{metadata.name} holds the weights of a network that is not built in: load it in "
            "Python, with like= a model of that network."
        )
    leaves = flatten_dict(like.variables)
    shapes = {"/".join(path): leaf.shape for path, leaf in leaves.items()}
    _check_shapes(shapes, tensors, like.metadata.name, metadata.name)
    variables = {path: jnp.asarray(tensors["/".join(path)]) for path in leaves}
    mean, std = (description[key] and jnp.array(description[key]) for key in ("mean", "std"))
    return Model(unflatten_dict(variables), mean, std, like.network, metadata)


def get_fixed_input_size(module: nn.Module) -> int | None:
    """Returns the only image size that `module` accepts, or `None` if it accepts several."""
    return getattr(module, "fixed_input_size", None)


def get_variable_shapes(module: nn.Module, input_shape: tuple[int, ...] = ()) -> _Shapes:
    """Returns the shapes by "collection/layer/.../leaf". By default the input is an RGB image."""
    image_size = get_fixed_input_size(module) or 32
    inputs = jax.ShapeDtypeStruct((1, *(input_shape or (image_size, image_size, 3))), jnp.float32)
    variables = jax.eval_shape(lambda x: module.init(jax.random.key(0), x), inputs)
    return {name: x.shape for name, x in flatten_dict(variables, sep="/").items()}


def assemble_model(
    module: nn.Module, tensors: Tensors, mean: Any, std: Any, metadata: ModelMetadata
) -> Model:
    """Builds a model from `tensors`, which must be exactly the variables of `module`."""
    _check_shapes(get_variable_shapes(module), tensors, type(module).__name__, metadata.name)
    variables = unflatten_dict({k: np.asarray(x, np.float32) for k, x in tensors.items()}, sep="/")
    input_size = get_fixed_input_size(module)
    model = from_flax(module, variables, mean=mean, std=std, input_size=input_size)
    return model.replace(metadata=metadata)


def _check_shapes(expected: _Shapes, tensors: Tensors, architecture: str, model_name: str) -> None:
    mismatches = [
        *(f"{name} is missing" for name in expected if name not in tensors),
        *(f"{name} is extra" for name in tensors if name not in expected),
        *(
            f"{name} has shape {tensors[name].shape}, not {shape}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ),
    ]
    if mismatches:
        raise InputError(
            f"{model_name} is not a plain {architecture}: {mismatches[0]} "
            f"({len(mismatches)} tensors in all). Choose other weights."
        )
