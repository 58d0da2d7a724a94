"""tecajax's step for each case, and this machine's matrix-product rate."""

import functools
import timeit
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import unflatten_dict

import tecajax
from benchmarks.speed.cases import (
    CONVERTED_FILE,
    FISHER_VALUE,
    FLOW_CHANNELS,
    FLOW_FILE,
    LEARNING_RATE,
    OPTIONS,
    SWEEP_LEARNING_RATES,
    Case,
    Step,
)
from tecajax.core.adaptation import lower_step
from tecajax.core.auxiliary import build_auxiliary_model, find_feature_spec
from tecajax.methods.block_statistics import estimate_block_statistics
from tecajax.models.model import ModelMetadata
from tecajax.networks.auxiliary.realnvp import RealNVP
from tecajax.runtime.memory import check_program_fits
from tecajax.storage.model_files import read_tensors


def make_step(case: Case, directory: Path, dtype: str) -> Step:
    file_name = CONVERTED_FILE if case.is_converted else f"{case.network}.safetensors"
    classifier = tecajax.load_classifier(directory / file_name).with_dtype(dtype)
    enhancer = None
    if case.uses_enhancer:
        name = "fast-imagenet" if case.kind == "fast" else directory / "urie.safetensors"
        enhancer = tecajax.load_enhancer(name).with_dtype(dtype)
    if case.kind == "training":
        return _make_training_step(classifier, enhancer)

    def init_state(learning_rate: Any) -> tecajax.State:
        if case.method == "tttflow":
            return _init_tttflow_state(directory, learning_rate, classifier)
        method = _build_method(case, learning_rate, classifier, enhancer)
        uses_switching = case.method != "input_adapt"
        return tecajax.init(method, classifier, enhancer=enhancer, logit_switching=uses_switching)

    adapt: Any = tecajax.adapt_step
    if case.kind == "sweep":
        axes = jax.tree.map(lambda _: 0, init_state(0.0)).replace(frozen=None)
        state = jax.vmap(init_state, out_axes=axes)(SWEEP_LEARNING_RATES)
        adapt = jax.vmap(adapt, (axes, None), (axes, 0))
    else:
        state = init_state(case.learning_rate)

    def run_step(index: int, images: np.ndarray) -> np.ndarray:
        nonlocal state
        if index == 0 and case.kind != "sweep":  # As the commands do.
            check_program_fits(
                lower_step(state, images, np.ones(len(images), bool)), len(images), case.name
            )
        if case.kind == "views":
            threshold = jnp.asarray(case.get_confidence_threshold(index))
            state = state.replace(method=state.method.replace(confidence_threshold=threshold))
        state, info = jax.block_until_ready(adapt(state, images))
        if index == 0 and case.method == "memo":  # The checked step has one fixed view.
            method = state.method.replace(views=1, augment=lambda _, pixels: pixels[:, :, ::-1])
            _, info = adapt(state.replace(method=method), images)
        return np.asarray(info.logits)

    return run_step


def get_gpu_peak_bytes() -> int:
    """Returns the peak device memory in bytes, or 0 on a CPU."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def measure_matmul_rate() -> float:
    """Returns the best measured number of float32 operations per second."""
    size = 3072 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    seconds = timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=10)
    return 2 * size**3 / min(seconds)


def _build_method(case: Case, learning_rate: Any, classifier: tecajax.Model, enhancer: Any) -> Any:
    options = dict(OPTIONS.get(case.method, {}))
    if case.method not in ("source", "input_adapt", "bn_adapt", "t3a", "lame", "neo", "pea"):
        options["optimizer"] = optax.sgd(learning_rate, momentum=0.9, nesterov=True)
    if case.method == "cotta":
        options["confidence_threshold"] = case.get_confidence_threshold(0)
    if case.method == "pea":
        batches = [case.generate_clean_images()]
        options["block_statistics"] = estimate_block_statistics(classifier, batches)
    if case.method == "eata":
        params = {"classifier": classifier.params, "enhancer": enhancer and enhancer.params}
        options["fisher"] = jax.tree.map(
            lambda p: np.broadcast_to(np.float32(FISHER_VALUE), p.shape), params
        )
    return getattr(tecajax.methods, case.method.replace("input_adapt", "source"))(**options)


def _init_tttflow_state(
    directory: Path, learning_rate: Any, classifier: tecajax.Model
) -> tecajax.State:
    tensors = read_tensors(directory / FLOW_FILE)[0] | {"clean/mean": 0.0, "clean/deviation": 1.0}
    metadata = ModelMetadata(
        "flow", feature_spec=find_feature_spec(classifier, "layer2", (32, 32, 3))
    )
    flow = build_auxiliary_model(RealNVP(FLOW_CHANNELS), unflatten_dict(tensors, sep="/"), metadata)
    method = tecajax.methods.tttflow(
        flow, optimizer=optax.sgd(learning_rate, 0.9), **OPTIONS["tttflow"]
    )
    return tecajax.init(method, classifier)


def _make_training_step(classifier: tecajax.Model, enhancer: Any) -> Step:
    from tecajax.training.loop import apply_training_step
    from tecajax.training.restoration import LossWeights, compute_restoration_loss

    compute_loss = functools.partial(compute_restoration_loss, LossWeights(1.0, 1.0, 0.0))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LEARNING_RATE))
    state = optimizer.init(enhancer.params)

    def run_step(_: int, images: np.ndarray) -> np.ndarray:
        nonlocal enhancer, state
        batch = [images, np.square(images / np.float32(255))]
        enhancer, state, loss = apply_training_step(
            compute_loss, optimizer, len(images), enhancer, state, classifier, batch
        )
        return np.asarray(loss)

    return run_step
