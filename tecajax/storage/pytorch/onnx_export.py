"""Writes a classifier as an ONNX file with PyTorch's exporter, and verifies it in ONNX Runtime."""

import json
import logging
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.core.adaptation import State
from tecajax.errors import InputError, summarize_error
from tecajax.models.model import Model
from tecajax.models.pytorch.state_dict import get_graph, is_converted
from tecajax.storage.pytorch.built_in_modules import FORWARD_PASSES, build_torch_module
from tecajax.storage.pytorch.extras import require_packages
from tecajax.storage.pytorch.origin import describe_preprocessing
from tecajax.storage.pytorch.weights_export import freeze_classifier

_TOLERANCE = 1e-3  # Relative to the largest logit, or absolute if that is below 1.
_CHECK_BATCH_SIZE = 3  # Differs from the traced size, to detect a fixed batch size.


def save_onnx(path: str | os.PathLike[str], state: State | Model) -> None:
    """Writes `export(state)` as an ONNX model, if ONNX Runtime reproduces its logits.

    Like the PyTorch network, the file maps "images", a normalised float32 NCHW batch of any size,
    to "logits". Its metadata holds the preprocessing and the class names. The `onnx` extra is
    required.

    Args:
      path: The file to write, whose name must end in `.onnx`. Missing parent directories are
        created, and an existing file is replaced.
      state: A single state without an enhancer, or a classifier such as `export` returns. Its
        network must be built in or come from PyTorch.

    Example:
      `save_onnx("adapted.onnx", state)` writes a file that `onnxruntime.InferenceSession` opens.
    """
    file, model = Path(path).expanduser(), freeze_classifier(state).with_dtype("float32")
    if file.suffix != ".onnx":
        raise InputError(f"{file} does not end in .onnx: give the name of the file.")
    check_onnx_exportable(model)
    size = model.metadata.image_size
    channel_count, *edges = get_graph(model).image_shape if is_converted(model) else (3, size, size)
    shape = (_CHECK_BATCH_SIZE, *edges, channel_count)
    pixels = jnp.asarray(np.random.default_rng(0).random(shape, np.float32))
    inputs = np.array(model.normalize_pixels(pixels)).transpose(0, 3, 1, 2).copy()
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(model(pixels))[:, int(model.network.has_single_logit) :]
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".onnx-", dir=file.parent) as directory:
        temporary_path = Path(directory, file.name)
        try:
            _write_program(temporary_path, model, inputs[:2])
            logits = _run_program(temporary_path, inputs)
        except Exception as error:  # The exporter and the runtime raise errors of many types.
            raise InputError(
                f"{model.metadata.name} cannot be exported to ONNX ({summarize_error(error)}): "
                "export its PyTorch weights instead."
            ) from error
        tolerance = _TOLERANCE * max(np.abs(expected).max(), 1)
        if logits.shape != expected.shape or not np.abs(logits - expected).max() <= tolerance:
            raise InputError(
                f"ONNX Runtime does not reproduce the logits of {model.metadata.name} within "
                f"{tolerance:.2g}, so {file} was not written: export its PyTorch weights instead."
            )
        for written_path in Path(
            directory
        ).iterdir():  # Above 2 GB, the weights have their own file.
            written_path.replace(file.with_name(written_path.name))


def check_onnx_exportable(model: Model) -> None:
    """Raises `InputError` if the network has no PyTorch form, or a package is missing."""
    if not is_converted(model) and type(model.network.module) not in FORWARD_PASSES:
        raise InputError(
            f"{model.metadata.name} is neither built in nor from PyTorch, so it cannot be exported "
            "to ONNX: export it in tecajax's own format."
        )
    require_packages("onnx", "Exporting to ONNX")


def _write_program(path: Path, model: Model, inputs: np.ndarray) -> None:
    import torch

    from tecajax.models.pytorch.torch_module import to_torch_module

    module: Any = to_torch_module(model) if is_converted(model) else build_torch_module(model)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # It warns about every optional package that is not installed.
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                module.eval(),
                (torch.from_numpy(inputs),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    names = model.metadata.names or model.metadata.classes
    properties = describe_preprocessing(model) | ({"names": names} if names else {})
    program.model.metadata_props.update({key: json.dumps(x) for key, x in properties.items()})
    program.save(path)


def _run_program(path: Path, inputs: np.ndarray) -> np.ndarray:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["logits"], {"images": inputs})[0]
