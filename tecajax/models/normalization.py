"""Normalisation for every model: which statistics, over which rows, across which devices."""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from tecajax.errors import InputError
from tecajax.runtime.collectives import Devices

Statistics = Literal["stored", "batch", "training", "moving", "pooled", "prior"]
_Moments = tuple[jax.Array, ...]  # The mean and the variance, or nothing.

NORM_LAYERS = (nn.BatchNorm, nn.LayerNorm, nn.GroupNorm)

STREAM = "stream"  # The Flax collection of `StreamMean`.
STREAM_WINDOW = 64  # In images.


class StreamMean(nn.Module):
    """The moving mean of one vector per image, over the stream. Its initial value is zero.

    Each step updates it once, before the method runs, whichever statistics BatchNorm uses. A batch
    of `STREAM_WINDOW` images or more replaces it.
    """

    @nn.compact
    def __call__(self, rows: jax.Array, is_included: jax.Array) -> jax.Array:
        del is_included  # `Normalization.update_stream_mean` reads it.
        return self.variable(STREAM, "mean", jnp.zeros, rows.shape[1:], jnp.float32).value


class BatchNormLayer(NamedTuple):
    """A BatchNorm layer of any framework. Its arrays have one element per feature.

    Attributes:
      path: The path of the layer in its model.
      statistics: The stored "mean" and "var".
      scale: The scale, or `None`.
      bias: The bias, or `None`.
      epsilon: The value added to the variance.
      feature_axes: The axes of the input that have separate statistics.
    """

    path: str
    statistics: dict[str, jax.Array]
    scale: jax.Array | None
    bias: jax.Array | None
    epsilon: float
    feature_axes: tuple[int, ...] = (-1,)


@dataclasses.dataclass(frozen=True)
class Normalization:
    """The behaviour of the BatchNorm layers during one forward pass.

    Attributes:
      statistics: The source of the mean and the variance. "stored" uses the model's, and "batch"
        the batch's. "training" normalises as "batch" does, and also updates the stored statistics
        as PyTorch does. "moving" updates the stored statistics with the batch's, and normalises
        with the result. "pooled" is "moving" with the squared distance between the two means added
        to the variance, which batches of a few images require. "prior" blends the stored statistics
        with the batch's mean and unbiased variance, which get no gradient, and stores nothing.
      mask: Which of this device's images count towards batch statistics, or `None` for all.
      devices: The devices that share the batch.
      batch_weight: The weight of the batch in an update of the stored statistics, in [0, 1].
      frozen_norm_paths: The paths of the layers that use their stored statistics in every mode.
      updates_stream: Whether the pass updates each `StreamMean`.
    """

    statistics: Statistics = "stored"
    mask: jax.Array | None = None
    devices: Devices = dataclasses.field(default_factory=Devices)
    batch_weight: float | jax.Array = 0.1
    frozen_norm_paths: tuple[str, ...] = ()
    updates_stream: bool = False

    def update_stream_mean(
        self, layer: StreamMean, rows: jax.Array, is_included: jax.Array
    ) -> jax.Array:
        """Replaces `StreamMean.__call__`: adds the included, finite `rows` to the mean."""
        is_included &= jnp.isfinite(rows).all(1) & (True if self.mask is None else self.mask)
        count = self.devices.sum(is_included.sum())
        stored: jax.Array = layer.get_variable(STREAM, "mean")
        delta = self.devices.sum(jnp.where(is_included[:, None], rows - stored, 0).sum(0))
        updated = stored + delta / jnp.maximum(count, STREAM_WINDOW)
        layer.put_variable(STREAM, "mean", updated)
        return updated

    def apply_batch_norm(
        self,
        layer: nn.BatchNorm,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Replaces `nn.BatchNorm.__call__`, using the variables and fields of `layer`."""
        del use_running_average  # `self.statistics` overrides it.

        def get_variable(collection: str, name: str) -> jax.Array:
            return nn.unbox(layer.get_variable(collection, name))

        description = BatchNormLayer(
            "/".join(layer.path),
            {name: get_variable("batch_stats", name) for name in ("mean", "var")},
            get_variable("params", "scale") if layer.use_scale else None,
            get_variable("params", "bias") if layer.use_bias else None,
            layer.epsilon,
            (layer.axis,) if isinstance(layer.axis, int) else tuple(layer.axis),
        )
        output, statistics = self.normalize_batch(description, x, mask)
        if layer.is_mutable_collection("batch_stats"):
            for name, value in statistics.items():
                layer.put_variable("batch_stats", name, value)
        return output.astype(layer.dtype or jnp.promote_types(x.dtype, layer.param_dtype))

    def normalize_batch(
        self, layer: BatchNormLayer, x: jax.Array, where: jax.Array | None = None
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the layer's output, in at least float32, and the statistics to store, if any."""
        feature_axes = {axis % x.ndim for axis in layer.feature_axes}
        shape = [size if axis in feature_axes else 1 for axis, size in enumerate(x.shape)]
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean, variance = (layer.statistics[name].reshape(shape) for name in ("mean", "var"))
        updated = {}
        if self.statistics != "stored" and layer.path not in self.frozen_norm_paths:
            reduction_axes = tuple(axis for axis in range(x.ndim) if axis not in feature_axes)
            moments = self.compute_moments(x, reduction_axes, where)
            (mean, variance), to_store = self._combine_moments((mean, variance), *moments)
            for name, value in zip(("mean", "var"), to_store, strict=False):
                stored = layer.statistics[name]
                value = jax.lax.stop_gradient(value).reshape(stored.shape)
                updated[name] = value.astype(stored.dtype)

        gain = jax.lax.rsqrt(variance + layer.epsilon)
        if layer.scale is not None:
            gain = gain * layer.scale.reshape(shape)
        shift = 0 if layer.bias is None else layer.bias.reshape(shape)
        return x * gain + (shift - mean * gain), updated

    def _combine_moments(
        self, stored: _Moments, mean: jax.Array, variance: jax.Array, count: jax.Array
    ) -> tuple[_Moments, _Moments]:
        """Returns the mean and the variance to normalise with, and those to store."""

        def blend_with_stored(*moments: jax.Array) -> _Moments:
            pairs = zip(stored, moments, strict=True)
            return tuple(old + self.batch_weight * (new - old) for old, new in pairs)

        if self.statistics == "batch":
            return (mean, variance), (mean, variance)
        if self.statistics in ("training", "prior"):
            blended = blend_with_stored(mean, variance * count / jnp.maximum(count - 1, 1))
            if self.statistics == "prior":
                return jax.lax.stop_gradient(blended), ()
            return (mean, variance), blended
        if self.statistics == "pooled":
            variance += (1 - self.batch_weight) * jnp.square(mean - stored[0])
        blended = blend_with_stored(mean, variance)
        return blended, blended

    def compute_moments(
        self, x: jax.Array, axes: tuple[int, ...], where: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the mean, biased variance and count along `axes`, over all unmasked images."""
        if self.mask is None:
            weights = jnp.ones(len(x), x.dtype)
        elif len(x) % len(self.mask) == 0:  # Models may fold patches or tokens into the rows.
            weights = jnp.repeat(self.mask, len(x) // len(self.mask)).astype(x.dtype)
        else:
            raise InputError(
                f"A BatchNorm layer got shape {x.shape} from {len(self.mask)} images: "
                "keep the batch on the first axis."
            )
        weights = jnp.expand_dims(weights, range(1, x.ndim))
        inner_axes = tuple(axis for axis in axes if axis != 0)

        def sum_over_batch(rows: jax.Array) -> jax.Array:
            # Masking the per-row sums, not the elements, avoids a pass over `x`.
            return self.devices.sum((rows * weights).sum(0, keepdims=True))

        if where is None:
            count = self.devices.sum(weights.sum()) * math.prod(x.shape[a] for a in inner_axes)
        else:
            count = sum_over_batch(jnp.broadcast_to(where, x.shape).sum(inner_axes, keepdims=True))
        count = jnp.maximum(count, 1)
        mean = sum_over_batch(jnp.sum(x, inner_axes, keepdims=True, where=where)) / count
        center = jax.lax.stop_gradient(mean)
        x = x if where is None else jnp.where(where, x, center)
        return mean, sum_over_batch(_sum_squared_deviations(x, center, inner_axes)) / count, count


def instance_norm(x: jax.Array, epsilon: float = 1e-5) -> jax.Array:
    """Standardises each channel of each NHWC image."""
    mean = x.mean((1, 2), keepdims=True)
    variance = _sum_squared_deviations(x, mean, (1, 2)) / (x.shape[1] * x.shape[2])
    gain = jax.lax.rsqrt(variance + epsilon)
    return x * gain - mean * gain


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sum_squared_deviations(x: jax.Array, mean: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Returns Σ (x − mean)². Its derivative saves only `x`, not x − mean, for the backward pass."""
    return jnp.square(x - mean).sum(axes, keepdims=True)


@_sum_squared_deviations.defjvp
def _differentiate_squared_deviations(
    axes: tuple[int, ...], primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # Deviations from a mean sum to zero, so the mean's tangent contributes nothing.
    (x, mean), (x_tangent, _) = primals, tangents
    tangent = (x * x_tangent).sum(axes, keepdims=True) - mean * x_tangent.sum(axes, keepdims=True)
    return _sum_squared_deviations(x, mean, axes), 2 * tangent
