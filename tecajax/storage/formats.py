"""The version of each file format, the stored keys, and the defaults for older files.

Stored keys are not Python names. A class or a field is stored under its Python name unless a table
below lists it. To rename one, add an entry that maps the new name to the key in existing files.
Entries name a class by its module and its qualified name, so they affect no other class.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tecajax.errors import InputError, summarize_error

MODEL_FILE_VERSION = 1
STATE_VERSION = 2
TRAINING_CHECKPOINT_VERSION = 1
PROGRESS_VERSION = 2
RESULTS_VERSION = 1
EXPERIMENT_VERSION = 1
SUPPORTS_VERSION = 1

METADATA_KEY = "tecajax"  # The entry of a safetensors header that holds this library's JSON.
EXPORTED_ARCHITECTURE, FOREIGN_ARCHITECTURE = "Switched", "Foreign"

# "module.Class" of a method or an architecture -> its stored name.
CLASS_KEYS: dict[str, str] = {}
# "module.Class.field" -> its stored key. It covers `State` and every node inside it, a method's
# static options, an architecture's attributes, `ModelMetadata` and `FeatureSpec`.
FIELD_KEYS = {
    "tecajax.methods.bank.Bank.image_index": "image",
    "tecajax.methods.bank.Bank.is_occupied": "held",
    "tecajax.methods.default.Memory.reference_statistics": "referee_statistics",
    "tecajax.methods.reference_model.Evidence.reference": "referee",
    "tecajax.methods.rotta.Memory.pending_count": "offered",
    "tecajax.models.model.ModelMetadata.feature_spec": "site",
}

# By stored key: the metadata of model files that were written before these fields existed.
MODEL_METADATA_DEFAULTS = {
    "interpolation": "bilinear",
    "crop_mode": "center",
    "crop_rounding": "nearest",
    "resize_rounding": "nearest",
}
CHECKPOINT_DEFAULTS = {"version": 1}  # In states of version 1, only the marker file has a version.
# States and progress files of version 1 lack the default method's history, and under the listed
# methods the last stage of a ResNet with fewer than four stages.
HISTORY_PREFIX = "['memory'].history"
METHODS_WITHOUT_HISTORY = ("Default",)
METHODS_WITHOUT_LAST_STAGE = ("Sar", "Deyo")


class NewerVersionError(InputError):
    """A file has a format version that this release cannot read."""


def check_version(source: object, version: int, max_version: int) -> None:
    """Raises `NewerVersionError` for `source` if `version` exceeds `max_version`."""
    if version > max_version:
        raise NewerVersionError(f"{source} was written by a newer tecajax: upgrade to open it.")


@contextlib.contextmanager
def report_damage(source: object, remedy: str) -> Iterator[None]:
    """Turns any error from reading `source`, except a newer version, into an `InputError`."""
    try:
        yield
    except NewerVersionError:
        raise
    except Exception as error:  # Orbax reports damage with errors of many types.
        raise InputError(f"{source} is damaged ({summarize_error(error)}): {remedy}.") from error


def get_class_key(cls: type) -> str:
    """Returns the name under which files store the method or architecture `cls`."""
    return CLASS_KEYS.get(f"{cls.__module__}.{cls.__qualname__}", cls.__name__)


def get_field_key(cls: type, field_name: str) -> str:
    """Returns the key under which files store a field that `cls` defines or inherits."""
    names = (f"{base.__module__}.{base.__qualname__}.{field_name}" for base in cls.__mro__)
    return next((FIELD_KEYS[name] for name in names if name in FIELD_KEYS), field_name)


def to_stored_fields(instance: Any, excluded_names: Collection[str] = ()) -> dict[str, Any]:
    """Returns the fields of the dataclass `instance` by stored key."""
    names = [field.name for field in dataclasses.fields(instance)]
    names = [name for name in names if name not in excluded_names]
    return {get_field_key(type(instance), name): getattr(instance, name) for name in names}


def from_stored_fields(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `stored` by the field names of the dataclass `cls`, with JSON arrays as tuples."""
    names = {get_field_key(cls, field.name): field.name for field in dataclasses.fields(cls)}
    return {names[key]: tuple(x) if isinstance(x, list) else x for key, x in stored.items()}
