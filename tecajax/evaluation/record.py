"""The provenance that a result records: options, weights, software and hardware."""

import importlib.metadata
import json
import os
import platform
from typing import Any

import jax

from tecajax.core.adaptation import State
from tecajax.evaluation.results import Absent, FisherRecord, ModelRecord
from tecajax.models.model import Model
from tecajax.networks.auxiliary.realnvp import RealNVP
from tecajax.runtime import sharding

_JAX_PACKAGES = ("tecajax", "jax", "jaxlib", "flax", "optax")
_IMAGE_PACKAGES = ("numpy", "pillow", "opencv-python-headless")


def describe_options(state: State) -> dict[str, Any]:
    """Returns the resolved scalar options of the method in `state`, and TECA's switches."""
    options: dict[str, Any] = {}
    for key, value in vars(state.method).items():
        if isinstance(value, jax.Array) and value.ndim == 0:
            options[key] = float(f"{value:.7g}")
        elif isinstance(value, int):
            options[key] = value
    pipeline = state.frozen
    if pipeline.auxiliary and isinstance(flow := pipeline.auxiliary.network.module, RealNVP):
        options["couplings"] = flow.couplings
    if dtype := pipeline.classifier.network.dtype:
        options["dtype"] = dtype
    switches = {
        "logit_switching": pipeline.logit_switching,
        "spus": state.spus,
        "fbns": pipeline.enhancer_statistics == "stored",
        "update": pipeline.update,
    }
    return options | (switches if pipeline.enhancer else {})


def describe_model(model: Model) -> ModelRecord:
    """Returns the name, hash, parameter count and training configuration of `model`."""
    metadata = model.metadata
    return ModelRecord(
        name=metadata.name,
        sha256=metadata.sha256,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(model.params)),
        blind=metadata.blind if model.kind == "enhancer" else Absent.ABSENT,
        recipe=json.loads(metadata.recipe) if metadata.recipe else None,
    )


def describe_fisher(state: State, image_count: int) -> FisherRecord | None:
    """Describes the Fisher estimate in `state`, or returns None if the method has none."""
    leaves = jax.device_get(jax.tree.leaves(vars(state.method).get("fisher")))
    if not (image_count and leaves):
        return None
    return FisherRecord(images=image_count, largest=max(float(leaf.max()) for leaf in leaves))


def get_versions() -> dict[str, str]:
    """Returns the version of Python and of each installed package that affects results."""
    versions = {"python": platform.python_version()}
    for package in (*_JAX_PACKAGES, *_IMAGE_PACKAGES):
        versions |= {d.name: d.version for d in importlib.metadata.distributions(name=package)}
    return versions


def describe_devices() -> dict[str, Any]:
    """Describes the devices in use and this host's processor."""
    devices = sharding.get_devices()
    return {
        "kind": devices[0].device_kind,
        "count": len(devices),
        "hosts": jax.process_count(),
        "machine": platform.machine(),
        "cores": os.cpu_count(),
    }
