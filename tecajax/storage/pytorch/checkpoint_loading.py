"""Loads a PyTorch checkpoint as a built-in network if possible, and otherwise through PyTorch."""

from tecajax.errors import InputError
from tecajax.models.model import Model
from tecajax.models.pytorch.state_dict import is_converted
from tecajax.storage.pytorch import conversion_cache
from tecajax.storage.pytorch.architecture_detection import UnknownFamilyError, from_state_dict
from tecajax.storage.pytorch.checkpoint_files import PROGRAM_SUFFIX, read_checkpoint
from tecajax.storage.pytorch.converted_classifiers import (
    convert_checkpoint,
    convert_exported_program,
)
from tecajax.storage.pytorch.extras import MissingPackageError
from tecajax.storage.pytorch.library_modules import UnknownArchitectureError
from tecajax.storage.pytorch.load_request import LoadRequest, PreprocessingError


def load_pytorch_checkpoint(request: LoadRequest, kind: str) -> Model:
    """Returns the checkpoint's model. Only a "classifier" `kind` may go through PyTorch."""
    if kind != "classifier":
        try:
            tensors = read_checkpoint(request.path).tensors
            return from_state_dict(request, tensors, request.read_config({}))
        except UnknownFamilyError as error:
            raise InputError(f"{error} Give the weights of a built-in {kind}.") from error
    inputs = (request.metadata.sha256, request.architecture, request.overrides)
    cache_path = conversion_cache.get_cache_path(*inputs, request.read_config_files())
    if model := conversion_cache.read_cached_model(cache_path, request.metadata):
        return model
    is_program = request.path.suffix == PROGRAM_SUFFIX
    model = convert_exported_program(request) if is_program else _load_state_dict(request)
    if is_converted(model):
        conversion_cache.write_cached_model(cache_path, model)
    return model


def _load_state_dict(request: LoadRequest) -> Model:
    tensors, _, training_config = read_checkpoint(request.path)
    config = request.read_config(training_config)
    if request.architecture:
        return convert_checkpoint(request, tensors, config)
    try:
        # A built-in network with no config resizes bilinearly, whatever script saved it.
        defaults = training_config and {"interpolation": "bilinear"} | training_config
        return from_state_dict(request, tensors, request.read_config(defaults))
    except InputError as error:
        refusal = error
    if "architecture" not in config and "model_type" not in config:
        if isinstance(refusal, PreprocessingError):
            raise refusal
        location = request.metadata.name
        raise InputError(
            f"{refusal} For another architecture, name it as timm:ARCHITECTURE:{location} or "
            f"torchvision:ARCHITECTURE:{location}."
        ) from refusal
    try:
        return convert_checkpoint(request, tensors, config)
    except UnknownArchitectureError:
        if isinstance(refusal, UnknownFamilyError) or "architecture" in request.read_config({}):
            raise
        # The training script's `arch` is the user's own label, not a variant of the family.
        return from_state_dict(request, tensors, request.read_config({}))
    except MissingPackageError as error:
        if isinstance(refusal, UnknownFamilyError):
            raise
        raise InputError(f"{refusal} {error}") from error
