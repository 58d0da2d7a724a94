"""ZeroSiam: entropy minimisation through a learned predictor, which prevents collapse."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct, traverse_util
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome
from tecajax.core.pipeline import Pipeline
from tecajax.errors import InputError
from tecajax.losses import entropy, masked_mean, symmetric_cross_entropy
from tecajax.method import Method
from tecajax.methods.features import get_head_features, get_linear_head
from tecajax.methods.options import check_counts
from tecajax.methods.registry import register_method
from tecajax.models.model import Model, Params
from tecajax.models.network import Network
from tecajax.trainable import Parameter, Selector, normalization_layers


class Rates(NamedTuple):
    """A network's learning rate, which is `per_image` · min(n, `max_batch_size`) for n images.

    The authors double the rate for single images, so n is at least 2.
    """

    per_image: float
    predictor_factor: float
    max_batch_size: int | None = None


PUBLISHED_RATES = {
    "ViT-B": Rates(5e-3 / 64, 1),
    "ViT-S": Rates(1e-3 / 64, 10),
    "ResNet-50-GN": Rates(2.5e-3 / 32, 10, 32),
    "ConvNeXt-T": Rates(2.5e-4 / 64, 10),
    "Swin-T": Rates(5e-4 / 64, 5),
}
_VIT_BASE_WIDTH = 768


def choose_rates(classifier: Model) -> Rates:
    """Returns the rates of the most similar published network, or else the lowest ones."""
    layers = classifier.network.layers
    counts = collections.Counter(type_name for _, type_name in layers)
    if counts["GroupNorm"] > counts["LayerNorm"] + counts["BatchNorm"]:
        return PUBLISHED_RATES["ResNet-50-GN"]
    if counts["LayerNorm"] <= 2 * counts["Conv"] + counts["BatchNorm"]:
        return PUBLISHED_RATES["ConvNeXt-T"]
    params, types = traverse_util.flatten_dict(classifier.params), dict(layers)
    widths = {x.size for path, x in params.items() if types.get("/".join(path[:-1])) == "LayerNorm"}
    if len(widths) > 1:
        return PUBLISHED_RATES["Swin-T"]
    return PUBLISHED_RATES["ViT-B" if max(widths, default=0) >= _VIT_BASE_WIDTH else "ViT-S"]


class ZeroSiam(Method):
    """The predictor is the pipeline's auxiliary model.

    With `uses_published_rate`, the optimiser has a rate of 1, and `after_update` applies the rest.
    """

    predictor_factor: Any
    batch_size: Any
    uses_published_rate: bool = struct.field(pytree_node=False)
    rate_per_image: Any = None
    max_batch_size: Any = None

    def attach_auxiliary_model(self, pipeline: Pipeline) -> tuple[Self, Pipeline]:
        def is_trainable(parameter: Parameter) -> bool:
            return parameter.model == "auxiliary" or bool(selector and selector(parameter))

        selector, rates = self.trainable, choose_rates(pipeline.classifier)
        method = self.with_defaults(predictor_factor=float(rates.predictor_factor))
        if self.uses_published_rate:
            method = method.replace(
                rate_per_image=rates.per_image, max_batch_size=rates.max_batch_size
            )
        width = len(get_linear_head(pipeline.classifier, "ZeroSiam")[0])
        network = Network(nn.Dense(width, use_bias=False), "contrastive head", num_classes=width)
        predictor = Model({"params": {"kernel": jnp.eye(width, dtype="f")}}, None, None, network)
        return method.replace(trainable=is_trainable), pipeline.replace(auxiliary=predictor)

    def resolve(self, params: Params, num_classes: int) -> Self:
        if list(params) == ["auxiliary"]:
            raise InputError(
                "ZeroSiam finds no parameter to adapt: by default it takes those of normalisation "
                "layers, so choose others with trainable=."
            )
        return self

    def loss(self, params: Params, memory: None, batch: Batch) -> tuple[jax.Array, Outcome]:
        outputs = batch.forward(params)
        classifier = batch.pipeline.classifier.with_params(params.get("classifier", {}))
        kernel, bias = get_linear_head(classifier, "ZeroSiam")
        predicted = get_head_features(outputs, "ZeroSiam") @ params["auxiliary"]["kernel"]
        target = jax.lax.stop_gradient(outputs.logits)
        # H(p′) + KL(p′‖q) + KL(q‖p′), in which H(p′) cancels.
        losses = 2 * symmetric_cross_entropy(predicted @ kernel + bias, target) - entropy(target)
        return masked_mean(losses, batch.mask), Outcome(outputs, batch.mask)

    def after_update(self, source: Params) -> Sequence[optax.GradientTransformation]:
        def scale_updates(updates: Any, state: Any, params: Any, **extra: Any) -> Any:
            predictor = optax.tree.scale(self.predictor_factor, updates["auxiliary"])
            scaled = updates | {"auxiliary": predictor}
            if self.uses_published_rate:
                count = extra["mask"].sum() if self.batch_size is None else self.batch_size
                rate = self.rate_per_image * jnp.clip(count, 2, self.max_batch_size)
                scaled = optax.tree.scale(rate, scaled)
            return optax.tree.cast_like(scaled, updates), state

        return (optax.GradientTransformationExtraArgs(optax.init_empty_state, scale_updates),)


def zerosiam(
    *,
    optimizer: optax.GradientTransformation | None = None,
    trainable: Selector = normalization_layers,
    predictor_factor: ArrayLike | None = None,
    batch_size: int | None = None,
) -> Method:
    """Minimises the entropy after a learned linear predictor, and aligns it with the plain output.

    With q = softmax(head(h)) held constant and p′ = softmax(head(Ph)), the loss is the mean of
    H(p′) + KL(p′‖q) + KL(q‖p′). P starts as the identity, and the prediction does not use it. The
    method is designed for LayerNorm and GroupNorm networks, on single images or sorted classes.
    BatchNorm uses the batch's statistics, so it still needs batches of many classes.

    Args:
      optimizer: Any optax optimiser. The default is SGD with momentum 0.9, at the published rate
        for the batch size and for the most similar of five networks.
      trainable: A predicate that selects the parameters to update besides P; see
        `tecajax.trainable`. The default selects the scales and biases of the normalisation layers.
      predictor_factor: P's learning rate as a multiple of the optimiser's, at least 0. The default
        is the published 1, 5 or 10 for the most similar network.
      batch_size: The batch size that the default optimiser's rate is for, at least 1. The default
        is the number of valid images in each batch.

    Example:
      >>> method = zerosiam(optimizer=optax.sgd(1e-3, 0.9), predictor_factor=10)

    Reference:
      Chen et al., "ZeroSiam: An Efficient Asymmetry for Test-Time Entropy Optimization Without
      Collapse", ICLR 2026.
    """
    check_counts(batch_size=1 if batch_size is None else batch_size)
    return ZeroSiam(
        predictor_factor,
        batch_size,
        uses_published_rate=optimizer is None,
        optimizer=optimizer or optax.sgd(1.0, momentum=0.9),
        trainable=trainable,
        statistics="batch",
    )


_PRESET_OVERRIDES = {"all": {"optimizer": "momentum", "lr": None}}  # None selects `choose_rates`.
register_method("zerosiam", zerosiam, title="ZeroSiam", preset_overrides=_PRESET_OVERRIDES)
