"""Selectors: predicates on a `Parameter`, for the `trainable=` option of a method."""

from collections.abc import Callable
from typing import NamedTuple

from flax import traverse_util

from tecajax.models.model import Model, Params
from tecajax.models.normalization import NORM_LAYERS


class Parameter(NamedTuple):
    """The description of one parameter array that a selector receives.

    Attributes:
      model: "classifier", "enhancer" or, for a method's own flow or head, "auxiliary".
      path: Its path in the model's parameters, such as "layer1/block0/bn1/scale".
      layer: The type of the layer that owns it: "BatchNorm", "LayerNorm", "GroupNorm", "Dense" or
        "Conv". It is `None` for any other type.
      top: Whether it is in the last stage of a ResNet or another staged network, or in the last
        blocks or the final normalisation layer of a ViT.
    """

    model: str
    path: str
    layer: str | None
    top: bool = False


Selector = Callable[[Parameter], bool]


def normalization_layers(parameter: Parameter) -> bool:
    """Selects the scale and the bias of every BatchNorm, LayerNorm and GroupNorm."""
    return any(parameter.layer == layer_type.__name__ for layer_type in NORM_LAYERS)


def lower_normalization_layers(parameter: Parameter) -> bool:
    """Selects the parameters of `normalization_layers` for which `Parameter.top` is false."""
    return normalization_layers(parameter) and not parameter.top


def is_sar_parameter(parameter: Parameter) -> bool:
    """Returns whether SAR and DeYO adapt `parameter` by default.

    Their reference code excludes a ResNet's fourth stage, so this is `lower_normalization_layers`,
    except that a ResNet with fewer stages adapts all of them.
    """
    is_early_stage = parameter.path.startswith(("layer1/", "layer2/", "layer3/"))
    return normalization_layers(parameter) and (is_early_stage or not parameter.top)


def everything(parameter: Parameter) -> bool:
    """Selects every parameter."""
    return True


def select_parameters(models: dict[str, Model], trainable: Selector) -> Params:
    """Returns the selected parameters by role, omitting each model that has none."""
    selected = {}
    for role, model in models.items():
        layers = dict(model.network.layers)
        top_modules = getattr(model.network.module, "top_modules", ())
        for path, value in traverse_util.flatten_dict(model.params).items():
            layer_path = "/".join(path[:-1])
            is_top = path[0] in top_modules or layer_path in top_modules
            if trainable(Parameter(role, "/".join(path), layers.get(layer_path), is_top)):
                selected[role, *path] = value
    return traverse_util.unflatten_dict(selected)
