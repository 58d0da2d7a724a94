"""Convolutions, dense layers, normalisation and attention, through the tuned kernels."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.kernels.conv_algorithms import NHWC
from tecajax.kernels.convolution import conv_general_dilated
from tecajax.kernels.layers import layer_norm, linear
from tecajax.kernels.transformer import compute_attention
from tecajax.models.normalization import BatchNormLayer, Normalization
from tecajax.models.pytorch.operators.pooling import to_pair
from tecajax.models.pytorch.operators.registry import LayerContext, register_operator, use_arrays
from tecajax.models.pytorch.operators.shapes import insert_axis, squeeze_axes
from tecajax.models.pytorch.tensor import CHANNELS_LAST, Tensor

# The order in which a model stores a weight of this rank: (inputs, outputs), and HWIO.
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}
_MASKED_SCORE = -1e30


def _to_vector(x: Tensor | None) -> Any:
    return None if x is None else x.to_array().ravel()


@register_operator("conv1d conv2d", layer_type="Conv")
def _convolve_maps(
    context: LayerContext,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    if weight.ndim == 3:
        edges = padding if isinstance(padding, str) else (0, *padding)
        options = bias, (1, *stride), edges, (1, *dilation), groups
        output = _convolve_maps(context, insert_axis(x, -2), insert_axis(weight, -2), *options)
        return squeeze_axes(output, -2)
    pairs = padding.upper() if isinstance(padding, str) else [(n, n) for n in to_pair(padding)]
    maps = x.to_array(CHANNELS_LAST).astype(context.dtype)
    kernel = weight.to_array(KERNEL_AXES[4]).astype(context.dtype)
    maps = conv_general_dilated(
        maps, kernel, to_pair(stride), pairs, None, to_pair(dilation), NHWC, groups
    )
    return Tensor(maps if bias is None else maps + bias.array.astype(maps.dtype), CHANNELS_LAST)


@register_operator("convolution", layer_type="Conv")
def _convolve_generally(context: LayerContext, *args: Any) -> Tensor:
    *arguments, transposed, _, groups = args
    if transposed or arguments[1].ndim > 4:
        raise NotImplementedError("transposed and 3-D convolutions are not supported")
    return _convolve_maps(context, *arguments, groups=groups)


@register_operator("linear", layer_type="Dense")
def _apply_dense(
    context: LayerContext, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    kernel, shift = weight.to_array(KERNEL_AXES[2]), _to_vector(bias)
    return x.map_in_order(x.move_last(-1), lambda a: linear(a.astype(context.dtype), kernel, shift))


@register_operator("batch_norm", layer_type="BatchNorm")
def _normalize_batch(
    context: LayerContext,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Tensor:
    stored = {"mean": _to_vector(running_mean), "var": _to_vector(running_var)}
    normalization = Normalization() if context.path is None else context.normalization
    if training:  # Weight standardisation calls it on a kernel.
        normalization = Normalization("batch")
        stored = dict.fromkeys(stored, jnp.zeros(x.shape[1]))
    layer = BatchNormLayer(context.path or "", stored, _to_vector(weight), _to_vector(bias), eps)
    axes = (0, *(axis for axis in x.move_last(1) if axis))
    output, statistics = normalization.normalize_batch(layer, x.to_array(axes))
    context.statistics.update({} if training else statistics)
    return Tensor(output.astype(x.array.dtype), axes)


@register_operator("_native_batch_norm_legit_no_training", layer_type="BatchNorm")
def _normalize_with_stored_statistics(context: LayerContext, *args: Any) -> Tensor:
    *tensors, momentum, eps = args
    return _normalize_batch(context, *tensors, training=False, momentum=momentum, eps=eps)


def _merge_last_axes(x: Tensor, count: int) -> Tensor:
    return x.reshape((*x.shape[:-count], math.prod(x.shape[-count:])))


@register_operator("layer_norm native_layer_norm", layer_type="LayerNorm", weight_index=2)
def _normalize_last_axes(
    context: LayerContext,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = False,
) -> Tensor:
    rows, options = (
        _merge_last_axes(x, len(normalized_shape)),
        (_to_vector(weight), _to_vector(bias)),
    )
    rows = rows.map_in_order(rows.move_last(-1), lambda array: layer_norm(array, *options, eps))
    return rows.reshape(x.shape)


@register_operator("rms_norm", layer_type="LayerNorm", weight_index=2)
def _normalize_by_rms(
    context: LayerContext,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    def normalize_rows(array: jax.Array) -> jax.Array:
        mean_square = jnp.square(array.astype(jnp.float32)).mean(-1, keepdims=True)
        gain = jax.lax.rsqrt(mean_square + (jnp.finfo(jnp.float32).eps if eps is None else eps))
        return (array * gain * (1 if weight is None else _to_vector(weight))).astype(array.dtype)

    rows = _merge_last_axes(x, len(normalized_shape))
    return rows.map_in_order(rows.move_last(-1), normalize_rows).reshape(x.shape)


@register_operator("group_norm", layer_type="GroupNorm", weight_index=2)
def _normalize_groups(
    context: LayerContext,
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Tensor:
    def average_groups(array: jax.Array) -> jax.Array:
        """Reduces the pixels first, so that the large reduction has its channels last."""
        means = array.mean(range(1, array.ndim - 1), keepdims=True)
        groups = means.reshape(len(array), num_groups, -1)
        return jnp.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(means.shape)

    def normalize_maps(array: jax.Array) -> jax.Array:
        centered = array.astype(jnp.float32) - average_groups(array.astype(jnp.float32))
        gain = jax.lax.rsqrt(average_groups(jnp.square(centered)) + eps)
        output = centered * (gain if weight is None else gain * weight.array)
        return (output if bias is None else output + bias.array).astype(array.dtype)

    return x.map_in_order((0, *(axis for axis in x.move_last(1) if axis)), normalize_maps)


@register_operator("native_group_norm", layer_type="GroupNorm")
def _normalize_native_groups(context: LayerContext, x: Tensor, *args: Any) -> Tensor:
    weight, bias, *_, group_count, eps = args
    return _normalize_groups(context, x, group_count, weight, bias, eps)


@register_operator("instance_norm", layer_type="GroupNorm")
def _normalize_instances(context: LayerContext, x: Tensor, *args: Any) -> Tensor:
    weight, bias, mean, variance, use_input_stats, momentum, eps, _ = args
    if use_input_stats:
        return _normalize_groups(context, x, x.shape[1], weight, bias, eps)
    frozen = context._replace(path=None)
    return _normalize_batch(frozen, x, weight, bias, mean, variance, False, momentum, eps)


@register_operator("scaled_dot_product_attention")
@use_arrays
def _apply_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> jax.Array:
    if is_causal:
        attn_mask = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool)
    if attn_mask is not None and attn_mask.dtype == bool:
        attn_mask = jnp.where(attn_mask, 0, _MASKED_SCORE)
    if enable_gqa:
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    leading_shape = jnp.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    query, key, value = (
        jnp.broadcast_to(x, leading_shape + x.shape[-2:]).astype(value.dtype)
        for x in (query, key, value)
    )
    return compute_attention(query, key, value, attn_mask)
