"""The formats of `predict --export`: their files, the checks before a run, and their writers."""

from pathlib import Path

from tecajax.errors import InputError, check_choice
from tecajax.models.model import Model
from tecajax.networks.publisher_config import ConfigSection
from tecajax.storage.model_files import save_model
from tecajax.storage.pytorch.checkpoint_files import EXPORTED_WEIGHTS_FILE
from tecajax.storage.pytorch.onnx_export import check_onnx_exportable, save_onnx
from tecajax.storage.pytorch.weights_export import (
    check_checkpoint_directory,
    check_without_enhancer,
    describe_config_files,
    export_state_dict,
    freeze_classifier,
    save_torch,
)

EXPORT_FILES = {
    "tecajax": "model.safetensors",
    "torch": EXPORTED_WEIGHTS_FILE,
    "onnx": "model.onnx",
}


def check_export(
    export_format: str, classifier: Model, has_enhancer: bool, directory: Path
) -> None:
    """Raises `InputError` if the adapted `classifier` could not be written to `directory`."""
    check_choice("export format", export_format, EXPORT_FILES)
    if export_format == "tecajax":
        return
    check_without_enhancer(has_enhancer)
    path = directory / EXPORT_FILES[export_format]
    if export_format == "onnx":
        check_onnx_exportable(freeze_classifier(classifier))
        return
    check_checkpoint_directory(directory)
    export_state_dict(classifier)  # Raises if the tensors' names are unknown.
    for filename, config in describe_config_files(classifier).items():
        config_path = directory / filename
        is_foreign = config_path.exists() and not path.exists()
        if is_foreign and ConfigSection.from_file(config_path).to_dict() != config:
            raise InputError(
                f"{config_path} exists and would be overwritten: choose another --output."
            )


def write_export(export_format: str, model: Model, directory: Path) -> list[str]:
    """Writes `model` in `export_format`, and returns any findings for the user."""
    path, native_path = directory / EXPORT_FILES[export_format], directory / EXPORT_FILES["tecajax"]
    match export_format:
        case "tecajax":
            save_model(path, model)
        case "onnx":
            save_onnx(path, model)
        case _:
            save_torch(directory, model)
            if native_path.exists():
                return [f"timm's local-dir: would read {native_path}: move it to load {path.name}."]
    return []
