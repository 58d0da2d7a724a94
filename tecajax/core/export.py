"""Freezes an adapted state into models whose outputs do not depend on the batch."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import ArrayLike

from tecajax.core.adaptation import State
from tecajax.core.exported_pipeline import ExportedPipeline
from tecajax.errors import InputError
from tecajax.method import ExportState, Method
from tecajax.models.model import Model


def export(state: State) -> Model:
    """Returns a frozen classifier, which includes TECA's enhancer and switch if the state has them.

    BatchNorm uses the average statistics of about the last 512 images. Operations that need a batch
    are omitted: CoTTA's augmented views, ROID's prior correction, and all of LAME. PEA and MEMO
    have no frozen equivalent, so they raise an `InputError`.

    Args:
      state: A single state, not a batch of states from `vmap` or `pmap`.

    Returns:
      A classifier, which `save_model` can write.

    Example:
      >>> import tecajax
      >>> images = jax.random.uniform(jax.random.key(0), (8, 32, 32, 3))
      >>> state = tecajax.init(tecajax.methods.bn_adapt(), tecajax.load_classifier("demo"))
      >>> export(tecajax.adapt_step(state, images)[0])(images[:1]).shape
      (1, 10)
    """
    check_exportable(state.method)
    adapted, pipeline = _get_export_state(state), state.frozen
    classifier = _freeze_model(pipeline.classifier, adapted, "classifier")
    if pipeline.enhancer is None or not adapted.uses_enhancer:
        if adapted.feature_mean is not None:
            return _fold_feature_mean(classifier, adapted.feature_mean)
        if adapted.prototypes is None:
            return classifier
        return classifier.with_head_kernel(adapted.prototypes.T)
    extras = {"enhanced": adapted.statistics.get("enhanced"), "prototypes": adapted.prototypes}
    if adapted.feature_mean is not None:
        head = classifier.get_head_params()
        bias = head.get("bias", 0) - adapted.feature_mean @ head["kernel"]
        extras |= {"prototypes": head["kernel"].T, "bias": bias}
    extras = {name: value for name, value in extras.items() if jax.tree.leaves(value)}
    enhancer = _freeze_model(pipeline.enhancer, adapted, "enhancer")
    enhancer = enhancer.with_stream(adapted.stream or state.stream)
    return ExportedPipeline(classifier, enhancer, extras, pipeline.logit_switching).to_model()


def check_exportable(method: Method) -> None:
    """Raises an `InputError` if `export` refuses the states of `method`."""
    if method.export_refusal:
        raise InputError(
            f"{method.export_refusal}, so no exported model reproduces its predictions: keep the "
            "state with save, or choose another method."
        )


def is_unadapted(state: State) -> bool:
    """Returns whether `export(state)` is the source classifier, unchanged and with no enhancer.

    Example:
      >>> import tecajax
      >>> is_unadapted(tecajax.init(tecajax.methods.tent(), tecajax.load_classifier("demo")))
      True
    """
    exported, source = export(state), state.frozen.classifier
    has_same_network = exported.network is source.network
    return has_same_network and exported.compute_fingerprint() == source.compute_fingerprint()


def enhance(state: State, images: ArrayLike) -> jax.Array:
    """Applies the state's adapted enhancer to `images`.

    Args:
      state: A single state that was initialised with an enhancer.
      images: A non-empty NHWC batch, as uint8 or as floats in [0, 1].

    Returns:
      Float pixels of the same shape, which are not clamped to [0, 1].
    """
    if state.frozen.enhancer is None:
        raise InputError("This state has no enhancer: pass enhancer= to init.")
    enhancer = _freeze_model(state.frozen.enhancer, _get_export_state(state), "enhancer")
    return enhancer.with_stream(state.stream)(images)


def _get_export_state(state: State) -> ExportState:
    if jnp.ndim(state.step):
        raise InputError("The state is batched: select one with jax.tree.map(lambda x: x[0], ...).")
    averages = state.averages.unravel_by_branch(state.frozen) if state.averages else {}
    method = state.method
    return method.get_export_state(state.params, state.optimizer_state, state.memory, averages)


def _fold_feature_mean(classifier: Model, mean: jax.Array) -> Model:
    """Returns a copy whose head's bias subtracts `mean` from the head's input."""
    network, params = classifier.network, traverse_util.flatten_dict(classifier.params)
    head_path = tuple(filter(None, (network.head or "").split("/")))
    if (bias := params.get((*head_path, "bias"))) is None:
        raise InputError(
            f"The head of {classifier.metadata.name} has no bias to hold the mean feature: add a "
            "bias of zero, or keep the state with save."
        )
    kernel = params[*head_path, network.head_kernel_name].reshape(len(mean), -1)
    shifted = {(*head_path, "bias"): (bias - mean @ kernel).astype(bias.dtype)}
    return classifier.with_params(traverse_util.unflatten_dict(shifted))


def _freeze_model(model: Model, adapted: ExportState, role: str) -> Model:
    model = model.with_params(adapted.params.get(role, {}))
    model = model.with_batch_stats(adapted.statistics.get(role, {}))
    return model.replace(metadata=dataclasses.replace(model.metadata, sha256=None))
