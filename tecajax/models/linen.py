"""Converts a Linen module to a `Model`, tracing it once to discover its layers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.tree_util import Partial

from tecajax.errors import InputError, check_choice, summarize_error
from tecajax.kernels.linen_interception import LayerCall, intercept_layers
from tecajax.models.equivalence import check_equivalence
from tecajax.models.model import Model, ModelMetadata
from tecajax.models.network import Network
from tecajax.models.normalization import NORM_LAYERS

_LAYER_TYPES = (*NORM_LAYERS, nn.Dense, nn.Conv)
_COMMON_SIZES = (32, 224, 28, 64, 16, 8, 96, 128, 256, 299, 384, 512)
_TRACE_BATCH_SIZE = 5  # Differs from usual channel counts, to detect a transposed output.
_EVALUATION_FLAGS = {nn.BatchNorm: "use_running_average", nn.Dropout: "deterministic"}
_BUILT_IN_PACKAGE = "tecajax.networks."


def from_flax(
    module: nn.Module,
    variables: Mapping[str, Any],
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    head: str | None = None,
    input_size: int | tuple[int, int] | None = None,
    tuned_convolutions: bool = True,
    **apply_kwargs: Any,
) -> Model:
    """Wraps an unchanged Linen module as a classifier or an enhancer.

    Normalisation layers are found by type, whatever their names. The adaptation method decides
    which statistics BatchNorm uses, and dropout is disabled. A module with one logit z is a binary
    classifier with logits [0, z]. Outside `jit` and `vmap`, the result is compared with the module
    in evaluation mode on random images, and a difference raises `InputError`.

    Args:
      module: Maps NHWC images to one row of logits each, or to images of the same shape.
      variables: All the module's variable collections, as `module.init` returns them.
      mean: The value subtracted from pixels in [0, 1] before the module runs: one number, or one
        per channel, each at most 1. `None` subtracts nothing.
      std: The positive divisor applied after `mean`: one number, or one per channel. An enhancer's
        output is mapped back to pixels. `None` divides by 1.
      head: The path of the classifier's head, such as "top/fc". `None` selects the last `nn.Dense`.
      input_size: The positive image size in pixels, or (height, width). It is required only if the
        module rejects all the common sizes from 8 to 512.
      tuned_convolutions: Whether 2-D `nn.Conv` layers use tecajax's algorithms on a CPU. These are
        faster, but have no forward-mode derivatives: pass false to use `jax.jvp` or `jax.jacfwd`.
      **apply_kwargs: Keyword arguments for `module.apply`, such as `train=False`.

    Returns:
      A classifier if the module returns logits, and an enhancer if it returns images.

    Example:
      >>> module = nn.Sequential([nn.Conv(4, (3, 3)), lambda x: x.mean((1, 2)), nn.Dense(10)])
      >>> images = jnp.zeros((2, 16, 16, 3))
      >>> classifier = from_flax(module, module.init(jax.random.key(0), images))
      >>> classifier(images).shape
      (2, 10)
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"from_flax takes a flax.linen.Module, not {type(module).__name__}.")
    if not isinstance(variables, Mapping) or (variables and "params" not in variables):
        raise InputError('Pass all the variables, as {"params": ..., "batch_stats": ...}.')
    apply_kwargs.pop("mutable", None)  # The variables never change.
    keywords = tuple(sorted(apply_kwargs.items()))
    network = Network(module, "classifier", keywords, tuned_convolutions=tuned_convolutions)
    model = build_model(network, variables, mean, std, head, input_size)
    # Built-in networks are exempt, so that loading one compiles nothing.
    if not type(module).__module__.startswith(_BUILT_IN_PACKAGE):
        reference = Partial(_apply_in_evaluation_mode, model.replace(mean=None, std=None))
        check_equivalence(model, reference, list_image_shapes(input_size))
    return model


def build_model(
    network: Network,
    variables: Mapping[str, Any],
    mean: float | Sequence[float] | None,
    std: float | Sequence[float] | None,
    head: str | None,
    input_size: int | tuple[int, int] | None,
) -> Model:
    """Traces `network.module` to fill in its kind, layers and head, with no equivalence check."""
    image_size = input_size if isinstance(input_size, int) else None
    model = Model(
        variables=jax.tree.map(jnp.asarray, flax.core.unfreeze(nn.unbox(dict(variables)))),
        mean=parse_channel_values("mean", mean),
        std=parse_channel_values("std", std),
        network=network,
        metadata=ModelMetadata(type(network.module).__name__, input_size=image_size),
    )
    layers, custom_dense_paths, logit_count = _discover_layers(model, input_size)
    if head is not None:
        check_choice("head", head, layers)
    elif logit_count is not None:
        head = next((path for path in reversed(layers) if layers[path] == "Dense"), None)
    network = dataclasses.replace(
        network,
        kind="enhancer" if logit_count is None else "classifier",
        layers=tuple(layers.items()),
        head=head,
        num_classes=2 if logit_count == 1 else logit_count,
        has_single_logit=logit_count == 1,
        has_custom_head=head in custom_dense_paths,
    )
    return model.replace(network=network)


def list_image_shapes(input_size: int | tuple[int, int] | None) -> list[tuple[int, ...]]:
    """Lists the (height, width, channels) to try on a module, most common first."""
    sizes = [input_size] if input_size else _COMMON_SIZES
    shapes = [(size, size) if isinstance(size, int) else size for size in sizes]
    return [(*shape, channel_count) for shape in shapes for channel_count in (3, 1)]


def _apply_in_evaluation_mode(model: Model, images: jax.Array) -> jax.Array:
    """Runs Flax's own layers, with BatchNorm on its running averages and dropout off."""

    def set_evaluation_mode(call: LayerCall) -> Any:
        for layer_type, flag in _EVALUATION_FLAGS.items():
            if call.is_defined_by(layer_type):
                # Flax rejects a flag that is both an attribute and an argument.
                original_value = getattr(call.layer, flag)
                call.set_field(flag, None)
                try:
                    return call.proceed(*call.args[:1], **call.kwargs | {flag: True})
                finally:
                    call.set_field(flag, original_value)
        return call.run_layer()

    return _apply_module(model, images, set_evaluation_mode)


def _apply_module(model: Model, images: jax.Array, handler: Callable[[LayerCall], Any]) -> Any:
    module, keywords = model.network.module, dict(model.network.apply_kwargs)
    with intercept_layers(module, handler):
        return module.apply(model.variables, images, **keywords)


def parse_channel_values(name: str, values: float | Sequence[float] | None) -> jax.Array | None:
    """Returns the "mean" or "std" argument `name` as a float32 vector, after a range check."""
    if values is None:
        return None
    with jax.ensure_compile_time_eval():
        array = jnp.asarray(values, jnp.float32).ravel()
        if name == "mean" and (array > 1).any():
            raise InputError(f"mean={values} is not for pixels in [0, 1]: divide it by 255.")
        if name == "std" and (array <= 0).any():
            raise InputError(f"std={values} must be positive.")
    return array


def _discover_layers(
    model: Model, input_size: int | tuple[int, int] | None
) -> tuple[dict[str, str], set[str], int | None]:
    """Returns the trace of the first valid image shape, with the output's logit count."""
    errors, invalid_outputs = [], []
    for image_shape in list_image_shapes(input_size):
        shape = (_TRACE_BATCH_SIZE, *image_shape)
        try:
            layers, custom_dense_paths, output = _trace_layers(model, shape)
        except InputError:
            raise
        except Exception as error:  # User code can reject a shape with any exception type.
            errors.append(error)
            continue
        output_shape: Sequence[int] = getattr(output, "shape", ())
        if output_shape == shape:
            return layers, custom_dense_paths, None
        if len(output_shape) == 2 and output_shape[0] == _TRACE_BATCH_SIZE:
            return layers, custom_dense_paths, output_shape[1]
        description = getattr(output, "shape", type(output).__name__)
        invalid_outputs.append(f"{description} for images {shape}")
    if invalid_outputs:
        raise InputError(
            f"{model.metadata.name} returns {invalid_outputs[0]}: a classifier must return one row "
            "of logits per image, and an enhancer images of the same shape."
        )
    raise InputError(
        f"{model.metadata.name} could not be applied ({summarize_error(errors[0])}): check "
        "its variables and its call's keyword arguments, or give input_size=."
    ) from errors[0]


def _trace_layers(model: Model, shape: tuple[int, ...]) -> tuple[dict[str, str], set[str], Any]:
    """Returns the layer type at each path, the customised `Dense` layers, and the output."""
    layers: dict[str, str] = {}
    custom_dense_paths: set[str] = set()
    enclosing_weight_norms: list[nn.Module] = []
    batch_stats = traverse_util.flatten_dict(model.batch_stats)

    def record_layer(call: LayerCall) -> Any:
        layer, x = call.layer, call.inputs
        layer_type = next(filter(call.is_defined_by, _LAYER_TYPES), None)
        if layer_type is not None:
            layers[call.path] = layer_type.__name__
        if layer_type is nn.BatchNorm and (*layer.path, "mean") not in batch_stats:
            raise InputError(f"The variables lack batch_stats for {call.path}: pass all of them.")
        if call.is_defined_by(nn.BatchNorm, nn.Dropout):
            return x
        if call.is_defined_by(nn.WeightNorm, nn.SpectralNorm):
            enclosing_weight_norms.append(layer)
            output = call.run_layer()
            enclosing_weight_norms.pop()
            return output
        if layer_type is nn.Dense:  # Accepts any width, since a flattened image's size is unknown.
            has_default_product = layer.dot_general in (None, jax.lax.dot_general)
            if enclosing_weight_norms or layer.dot_general_cls or not has_default_product:
                custom_dense_paths.add(call.path)
            width = layer.get_variable("params", "kernel").shape[0]
            return call.proceed(jnp.zeros((*x.shape[:-1], width), x.dtype))
        return call.run_layer()

    apply = functools.partial(_apply_module, handler=record_layer)
    output = jax.eval_shape(apply, model, jax.ShapeDtypeStruct(shape, jnp.float32))
    return layers, custom_dense_paths, output
