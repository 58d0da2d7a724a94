"""Models of a classifier's intermediate feature: flows, and the heads of TTT and TTT++."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from tecajax.core.pipeline import Outputs
from tecajax.errors import InputError, check_choice
from tecajax.kernels.linen_interception import LayerCall, intercept_layers
from tecajax.models.equivalence import has_tracer
from tecajax.models.model import FeatureSpec, ForwardResult, Model, ModelMetadata, Params
from tecajax.models.network import InterpretedModule, ModelKind, Network


def find_feature_spec(
    classifier: Model, layer: str | None, image_shape: tuple[int, ...]
) -> FeatureSpec:
    """Traces the output of the module at path `layer`, or for `None` the input of the head."""
    name, images = classifier.metadata.name, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    events = _list_call_events(classifier, images)
    paths = dict.fromkeys(path for _, path in events if path)
    if not paths:
        raise InputError(f"{name} has no inner modules: wrap it with from_flax.")
    if layer is not None:
        check_choice("layer", layer, paths)
    last_event = ("end", layer) if layer else ("start", classifier.network.head or "")
    preceding_events = events[: len(events) - events[::-1].index(last_event) - 1]
    extractor = tuple(dict.fromkeys(path for _, path in preceding_events))
    spec = FeatureSpec(layer, (), extractor, name, classifier.compute_fingerprint())
    features = jax.eval_shape(lambda x: _compute_feature(classifier, spec, x), images)
    return dataclasses.replace(spec, shape=features.shape[1:])


def _list_call_events(classifier: Model, images: jax.ShapeDtypeStruct) -> list[tuple[str, str]]:
    module = classifier.network.module
    if isinstance(module, InterpretedModule):
        return module.list_call_events()
    events: list[tuple[str, str]] = []

    def record_call(call: LayerCall) -> Any:
        events.append(("start", call.path))
        output = call.run_layer()
        events.append(("end", call.path))
        return output

    with intercept_layers(module, record_call):
        jax.eval_shape(lambda x: classifier.apply(x).output, images)
    return events


def _compute_feature(classifier: Model, feature_spec: FeatureSpec, pixels: jax.Array) -> jax.Array:
    return extract_feature(feature_spec, classifier.apply(pixels, taps=feature_spec.taps))


def extract_feature(feature_spec: FeatureSpec, outputs: ForwardResult | Outputs) -> jax.Array:
    """Returns the specified feature. A module's output is reshaped to NHWC, with tokens along H."""
    if feature_spec.layer is None:
        assert outputs.features is not None
        return outputs.features.astype(jnp.float32)
    x = outputs.taps[feature_spec.layer].astype(jnp.float32)
    return x if x.ndim == 4 else x.reshape(len(x), -1, 1, x.shape[-1] if x.ndim > 2 else 1)


def build_auxiliary_model(module: nn.Module, variables: Params, metadata: ModelMetadata) -> Model:
    """Wraps `module` as a flow or a head whose input is `metadata.feature_spec`."""
    assert metadata.feature_spec is not None
    kind: ModelKind = "flow"
    if hasattr(module, "num_classes"):
        kind = "rotation head" if metadata.feature_spec.layer else "contrastive head"
    network = Network(module, kind, num_classes=getattr(module, "num_classes", None))
    return Model(jax.tree.map(jnp.asarray, variables), None, None, network, metadata)


def get_feature_spec(auxiliary: Model) -> FeatureSpec:
    assert auxiliary.metadata.feature_spec is not None
    return auxiliary.metadata.feature_spec


def check_auxiliary(auxiliary: Any, kind: str, classifier: Model) -> None:
    """Raises `InputError` unless `auxiliary` is of `kind` and was trained on `classifier`."""
    if not isinstance(auxiliary, Model) or auxiliary.kind != kind:
        name = auxiliary.metadata.name if isinstance(auxiliary, Model) else repr(auxiliary)
        loader = "load_flow" if kind == "flow" else "load_head"
        raise InputError(f"{name} is not a {kind}: train one, and load it with {loader}.")
    spec = get_feature_spec(auxiliary)
    if not has_tracer(classifier) and classifier.compute_fingerprint() != spec.fingerprint:
        raise InputError(
            f"The {kind} {auxiliary.metadata.name} was trained on {spec.layer or 'the features'} "
            f"of {spec.classifier} (weights {spec.fingerprint}), not of {classifier.metadata.name} "
            f"(weights {classifier.compute_fingerprint()}): train one for this classifier."
        )


def compute_flow_loss(flow: Model, features: jax.Array) -> jax.Array:
    """Returns each image's negative log-likelihood, in nats per dimension."""
    return flow.apply(features).output.mean((1, 2, 3))


def compute_shift_score(classifier: Model, flow: Model, pixels: jax.Array) -> jax.Array:
    """Returns each image's flow loss, standardised by its mean and deviation on clean images."""
    losses = compute_flow_loss(flow, _compute_feature(classifier, get_feature_spec(flow), pixels))
    return (losses - flow.variables["clean"]["mean"]) / flow.variables["clean"]["deviation"]
