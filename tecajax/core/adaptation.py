"""The adaptation loop: `init`, `adapt_step`, `predict` and `reset`."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.typing import ArrayLike

from tecajax.core import transforms
from tecajax.core.auxiliary import check_auxiliary, compute_shift_score
from tecajax.core.batch import Batch, Outcome, TrainState
from tecajax.core.pipeline import Pipeline, Update, check_roles
from tecajax.core.running_statistics import RunningStatistics
from tecajax.errors import InputError
from tecajax.kernels.traced_optimizer import TracedOptimizer
from tecajax.losses import compute_class_fractions, entropy, masked_mean
from tecajax.method import Method
from tecajax.models.model import Model, Params
from tecajax.models.pixels import check_images, check_mask, mask_invalid_images
from tecajax.runtime.collectives import Devices
from tecajax.trainable import select_parameters


class State(struct.PyTreeNode):
    """The complete state of an adaptation run, as an immutable pytree.

    Attributes:
      params: The adapted parameters, under "classifier", "enhancer" and, for TTT's head,
        "auxiliary".
      optimizer_state: The state of the whole optax chain, which includes a teacher's parameters.
      memory: The method's own state.
      step: The number of batches so far that had a valid image.
      key: The raw data of the random key, into which each step folds its index.
      method: The method, whose numeric options are leaves.
      frozen: The source models. A step returns the same arrays, without a copy.
      spus: Whether the enhancer's gradient is rescaled by `tecajax.spus`.
      averages: The running average of the batch statistics, for `export`. It is `None` if the
        method does not use batch statistics.
      stream: The enhancer's statistics of the recent images, or `None` if it has none.
    """

    params: Params
    optimizer_state: Any
    memory: Any
    step: jax.Array
    key: jax.Array
    method: Method
    frozen: Pipeline
    spus: bool = struct.field(pytree_node=False)
    averages: RunningStatistics | None = None
    stream: Params | None = None


class Info(NamedTuple):
    """The predictions and metrics of one step. The first four fields have one row per image.

    Attributes:
      logits: The prediction, of shape (images, classes). It is zero for an invalid image.
      use_enhanced: Whether the prediction comes from the enhanced image.
      valid: False for an image that is masked, not finite, or outside [−0.25, 1.25].
      selected: Whether the loss included the image or, under RoTTA, whether its bank holds it.
      loss: The method's loss, without gradient terms such as the Fisher penalty.
      updated: Whether the optimiser took a step.
      entropy: The mean entropy of the predictions, in nats.
      confidence: The mean top probability of the predictions, in [0, 1].
      diversity: The entropy of the mean prediction, in nats. It approaches 0 when every image is
        assigned to one class.
      top_share: The fraction of the images assigned to the most predicted class, in [0, 1].
      trust: The adapted model's weight in the prediction, in [0, 1]. Of the built-in methods, only
        `methods.default` lowers it from 1.
      restarted: Whether the method reset to the source parameters after this batch.
      shift: Each image's negative log-likelihood under the flow, standardised by that of clean
        images, or `None` without a flow. A mean far above or below 0 indicates distribution shift.
    """

    logits: jax.Array
    use_enhanced: jax.Array
    valid: jax.Array
    selected: jax.Array
    loss: jax.Array
    updated: jax.Array
    entropy: jax.Array
    confidence: jax.Array
    diversity: jax.Array
    top_share: jax.Array
    trust: jax.Array
    restarted: jax.Array
    shift: jax.Array | None = None


def init(
    method: Method,
    classifier: Model,
    *,
    enhancer: Model | None = None,
    flow: Model | None = None,
    key: jax.Array | None = None,
    logit_switching: bool = True,
    spus: bool = True,
    fbns: bool | None = None,
    update: Update = "both",
) -> State:
    """Creates the state before the first batch. An enhancer adds TECA to the method.

    Args:
      method: The result of a factory in `tecajax.methods`, or an instance of a `Method` subclass.
      classifier: The source classifier, from `load_classifier`, `from_flax`, `from_nnx` or
        `from_function`.
      enhancer: The source enhancer, from `load_enhancer` or a `from_` function, or `None` to run
        the method without TECA.
      flow: A flow from `load_flow` that was trained on `classifier`, which enables `Info.shift`.
        TTTFlow uses its own flow by default.
      key: The JAX random key of methods that draw random numbers. `None` means seed 0.
      logit_switching: Whether each image keeps the more confident of its two predictions. If false,
        the enhanced image is always used, which requires an enhancer.
      spus: Whether the enhancer's gradient is scaled by n / n_enhanced, as `tecajax.spus` defines.
      fbns: Whether the enhancer uses frozen BatchNorm statistics. `None` means true, except under
        BN Adapt with a classifier that has BatchNorm.
      update: The model that adapts: "both", "classifier" or "enhancer". The other model's
        parameters and statistics are frozen.

    Returns:
      The state to pass to `adapt_step`.

    Example:
      >>> import tecajax
      >>> classifier, enhancer = tecajax.load_classifier("demo"), tecajax.load_enhancer("demo")
      >>> state = tecajax.init(tecajax.methods.tent(), classifier, enhancer=enhancer)
      >>> sorted(state.params)
      ['classifier', 'enhancer']
    """
    if not isinstance(method, Method):
        raise InputError(f"{method!r} is not a method: call a factory, as in methods.tent().")
    check_roles(classifier, enhancer)
    has_optimizer = method.optimizer is not None
    has_batch_norm = classifier.network.has_batch_norm
    fbns = (has_optimizer or not has_batch_norm) if fbns is None else fbns
    mode = method.statistics
    pipeline = Pipeline.from_models(classifier, enhancer, mode, logit_switching, fbns, update)
    if flow is not None:
        check_auxiliary(flow, "flow", classifier)
    method, pipeline = method.attach_auxiliary_model(pipeline.replace(flow=flow))
    models = pipeline.get_adaptable_models()
    params = select_parameters(models, method.trainable) if method.trainable else {}
    if has_optimizer and not params:
        raise InputError(
            "The method finds no parameter to adapt: by default it takes those of normalisation "
            "layers, so choose others with trainable=."
        )
    if not (has_optimizer or enhancer or mode == "stored" or has_batch_norm):
        raise InputError(
            f"{classifier.metadata.name} has no BatchNorm layer to adapt: use tent() or source(), "
            "or add TECA, which is then its switch alone."
        )

    method = method.resolve(params, pipeline.num_classes)
    options = jax.tree.map(jnp.asarray, method.replace(optimizer=None, trainable=None))
    if has_optimizer:
        optimizer = TracedOptimizer.from_optimizer(method.optimizer, params)
        options = options.replace(optimizer=optimizer)
    key_data = jax.random.key_data(jax.random.key(0) if key is None else key)
    return reset(State(params, None, None, jnp.int32(0), key_data, options, pipeline, spus))


def reset(state: State) -> State:
    """Discards everything that was learned.

    Args:
      state: Any state from `init`, `adapt_step` or `restore`.

    Returns:
      A state that equals the result of `init`, leaf for leaf.
    """
    params = state.frozen.get_source_params(state.params)
    chain, uses_batch_statistics = _build_chain(state), state.method.statistics == "batch"
    return state.replace(
        params=params,
        optimizer_state=None if chain is None else chain.init(params),
        memory=state.method.init_memory(state.frozen),
        step=jnp.zeros_like(state.step),
        averages=RunningStatistics.init(state.frozen) if uses_batch_statistics else None,
        stream=state.frozen.stream,
    )


def adapt_step(
    state: State,
    images: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    axis_name: Hashable | None = None,
) -> tuple[State, Info]:
    """Predicts one batch and adapts to it. It is pure, and compiled once per batch shape.

    Args:
      state: The result of `init` or of an earlier step. It is not modified or donated.
      images: A non-empty NHWC batch, as uint8 or as floats in [0, 1].
      mask: One boolean per image, false to exclude it from statistics, losses and metrics. `None`
        includes every image.
      axis_name: Under `pmap` or `shard_map`, the axis that the batch is split over, with the
        state replicated. Per-image results are then the device's own rows.

    Returns:
      The next state, and the batch's predictions and metrics.

    Example:
      >>> import tecajax
      >>> state = tecajax.init(tecajax.methods.tent(), tecajax.load_classifier("demo"))
      >>> batches = jax.random.uniform(jax.random.key(0), (3, 8, 32, 32, 3))
      >>> state, infos = jax.lax.scan(tecajax.adapt_step, state, batches)
      >>> infos.logits.shape
      (3, 8, 10)
    """
    array = check_images(images)
    state = _fit_memory(state, array)
    changes, info = _adapt_batch(state, array, check_mask(mask, len(array)), Devices(axis_name))
    return state.replace(**changes), info


def predict(
    state: State,
    images: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Computes the logits that `adapt_step` would return, and keeps no update.

    Args:
      state: The result of `init` or of an earlier step.
      images: A non-empty NHWC batch, as uint8 or as floats in [0, 1].
      mask: One boolean per image, false to exclude it. `None` includes every image.
      axis_name: Under `pmap` or `shard_map`, the axis that the batch is split over.

    Returns:
      Logits of shape (images, classes), which are zero for masked and invalid images.
    """
    array = check_images(images)
    state = _fit_memory(state, array)
    return _predict_logits(state, array, check_mask(mask, len(array)), Devices(axis_name))


def lower_step(state: State, images: Any, mask: Any) -> jax.stages.Lowered:
    """Returns the lowered program that `adapt_step` runs for these arrays."""
    return _adapt_batch.lower(_fit_memory(state, images), images, mask, Devices())


def _fit_memory(state: State, images: jax.Array) -> State:
    return state.replace(memory=state.method.fit_memory(state.memory, images.shape[1:]))


@functools.partial(jax.jit, static_argnames="devices")
def _adapt_batch(
    state: State, images: jax.Array, mask: jax.Array, devices: Devices
) -> tuple[dict[str, Any], Info]:
    """Returns only the fields that change, so that the others are not copied."""
    batch, train_state, outcome = _run_method(state, images, mask, devices, should_update=True)
    has_images, updated = batch.mask.any(), jnp.array(False)
    is_valid = has_images & jnp.isfinite(train_state.loss)
    memory = optax.tree.where(is_valid, outcome.memory, state.memory)
    changes = {"memory": memory, "step": state.step + has_images, "stream": batch.pipeline.stream}
    if batch.chain is not None:
        updated = train_state.optimizer_state.steps_taken > state.optimizer_state.steps_taken
        changes |= {"params": train_state.params, "optimizer_state": train_state.optimizer_state}
    if state.averages is not None and outcome.outputs.statistics:
        changes["averages"] = state.averages.update(outcome.outputs.statistics, batch.mask.sum())
    return changes, _build_info(batch, train_state, outcome, updated)


@functools.partial(jax.jit, static_argnames="devices")
def _predict_logits(
    state: State, images: jax.Array, mask: jax.Array, devices: Devices
) -> jax.Array:
    results = _run_method(state, images, mask, devices, should_update=state.method.learns_first)
    return _build_info(*results, updated=False).logits


def _run_method(
    state: State, images: jax.Array, mask: jax.Array, devices: Devices, should_update: bool
) -> tuple[Batch, TrainState, Outcome]:
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    pixels, mask = mask_invalid_images(images, mask)
    pipeline = _update_stream_statistics(state, pixels, mask, devices)
    chain = _build_chain(state) if should_update else None
    batch = Batch(pipeline, pixels, mask, devices, key, chain)
    train_state = TrainState(state.params, state.optimizer_state, jnp.float32(0), jnp.array(False))
    train_state, outcome = state.method.step(train_state, state.memory, batch)
    method_name, image_count = type(state.method).__name__, len(batch.mask)
    for name, value, shape in (
        ("loss", train_state.loss, ()),
        ("Outcome.outputs.logits", outcome.outputs.logits, (image_count, pipeline.num_classes)),
        ("Outcome.selected", outcome.selected, (image_count,)),
    ):
        chex.assert_shape(value, shape, custom_message=f"{name} of {method_name}")
    return batch, train_state, outcome


def _update_stream_statistics(state: State, pixels: Any, mask: Any, devices: Devices) -> Pipeline:
    """Returns the pipeline for one step, whose enhancer's stream statistics include the batch."""
    if state.stream is None or (source := state.frozen.enhancer) is None:
        return state.frozen
    enhancer = source.with_params(state.params.get("enhancer", {})).with_stream(state.stream)
    stream = enhancer.update_stream_statistics(pixels, mask, devices).stream
    return state.frozen.replace(enhancer=source.with_stream(stream))


def _build_chain(state: State) -> optax.GradientTransformationExtraArgs | None:
    if state.method.optimizer is None:
        return None
    method, source = state.method, state.frozen.get_source_params(state.params)
    spus = transforms.spus() if state.spus else optax.identity()
    step = optax.GradientTransformationExtraArgs(method.optimizer.init, method.optimizer.update)
    chain = optax.chain(*method.gradient_terms(source), spus, step, *method.after_update(source))
    return transforms.make_skippable(chain)


def _build_info(batch: Batch, train_state: TrainState, outcome: Outcome, updated: Any) -> Info:
    mask = batch.mask
    logits = jnp.where(mask[:, None], outcome.outputs.logits, 0)
    probabilities = jax.nn.softmax(logits)
    get_local_rows = batch.devices.get_local_rows
    shift, pipeline = None, batch.pipeline
    if pipeline.flow is not None:
        scores = compute_shift_score(pipeline.classifier, pipeline.flow, batch.local_pixels)
        shift = jnp.where(batch.local_mask, scores, 0)
    return Info(
        logits=get_local_rows(logits),
        use_enhanced=get_local_rows(outcome.outputs.use_enhanced),
        valid=get_local_rows(mask),
        selected=get_local_rows(outcome.selected),
        loss=train_state.loss,
        updated=updated,
        entropy=masked_mean(entropy(logits), mask),
        confidence=masked_mean(probabilities.max(-1), mask),
        diversity=jax.scipy.special.entr(masked_mean(probabilities, mask)).sum(),
        top_share=compute_class_fractions(logits, mask).max(),
        trust=jnp.asarray(outcome.trust, jnp.float32),
        restarted=train_state.restarted,
        shift=shift,
    )
