"""An experiment's identity: the values in `experiment.json` that must match for it to resume."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tecajax.core.adaptation import lower_step
from tecajax.evaluation.run_group import RunGroup
from tecajax.evaluation.settings import OPTIONAL_FIELDS, CorruptionSettings, remove_path_settings
from tecajax.models.config import describe_model_config
from tecajax.models.model import hash_arrays
from tecajax.storage.files import read_experiment


def build_identity(groups: Sequence[RunGroup]) -> dict[str, Any]:
    """Returns the identity of the experiment that consists of `groups`, at least one."""
    identity = _describe_group(groups[0]) | {"number of [[runs]]": len(groups)}
    for number, group in enumerate(groups[1:], 2):
        identity |= {f"{key} in [[runs]] {number}": v for key, v in _describe_group(group).items()}
    return identity


def build_program_identity(groups: Sequence[RunGroup]) -> dict[str, Any]:
    """Extends `build_identity` to methods and models that are Python objects.

    Names and files do not determine those, so it adds a hash of each run's lowered step and arrays.

    Args:
      groups: At least one group. They must differ only in their seed.
    """
    group, digest = groups[0], hashlib.sha256()
    classifier, batch_size = (
        group.benchmark.classifier,
        group.benchmark.resolved_settings["batch_size"],
    )
    size = classifier.metadata.image_size
    images = jax.ShapeDtypeStruct((batch_size, size, size, 3), np.uint8)
    for config in group.configs:
        options = group.resolve_options(config)
        state = config.build_placeholder_state(options, classifier, group.enhancer)
        digest.update(lower_step(state, images, np.ones(batch_size, bool)).as_text().encode())
        digest.update(hash_arrays(jax.tree.leaves(state)).encode())
    return build_identity(groups) | {"hash of the method and models": digest.hexdigest()[:16]}


def count_planned_runs(directory: Path) -> int:
    """Returns the number of runs in the identity stored in `directory`, or 0 without one."""
    identity = read_experiment(directory) or {}
    return sum(len(value) for key, value in identity.items() if key.startswith("options"))


def _describe_group(group: RunGroup) -> dict[str, Any]:
    benchmark, settings = group.benchmark, group.settings
    # Keys that a stored identity lacks are not compared, so these settings also go in the options.
    extras = {} if settings.dtype == "float32" else {"dtype": settings.dtype}
    if isinstance(settings, CorruptionSettings):
        extras |= {key: value for key in OPTIONAL_FIELDS if (value := getattr(settings, key))}
    # "options" has these hashes too. Their own keys come first, so that a mismatch names the code.
    code_hashes = {
        f"code of {c.method}": c.spec.code_hash for c in group.configs if c.spec.code_hash
    }
    return (
        remove_path_settings(benchmark.resolved_settings)
        | code_hashes
        | {
            "model": benchmark.classifier.metadata.sha256,
            "enhancer": group.enhancer and group.enhancer.metadata.sha256,
            "data": benchmark.data,
            "source": benchmark.source_fingerprint,
            "options": [c.get_identity(group.resolve_options(c)) | extras for c in group.configs],
            "class labels": benchmark.stream.labels,
            **benchmark.content_hashes,
            **describe_model_config(benchmark.classifier),
        }
    )
