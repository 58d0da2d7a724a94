"""PEA: alignment of each block's output with its mean and covariance on clean images."""

import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from tecajax.core.batch import Batch, Outcome
from tecajax.core.pipeline import Pipeline
from tecajax.errors import InputError
from tecajax.kernels.fusion import prevent_fusion
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.block_statistics import BlockStatistics, center_rows
from tecajax.methods.options import check_counts, check_fractions
from tecajax.methods.registry import register_method
from tecajax.models.model import Params

_EPSILON = 1e-5  # Added to each covariance's diagonal, and the lowest eigenvalue that is inverted.
_MIN_STRENGTH = 1e-3
_SPIKE_WEIGHT = 0.2  # Of the current batch, in the averages that spikes are measured against.
_CROP_FRACTION = 0.9


class Target(NamedTuple):
    """A block's clean statistics. `root` has the square root of each group's covariance."""

    mean: jax.Array
    variance: jax.Array
    root: jax.Array


class BlockState(NamedTuple):
    """A block's moving statistics, with `drift` the average distance of a batch's mean to them."""

    mean: jax.Array
    covariance: jax.Array
    drift: jax.Array
    is_initialized: jax.Array


class Alignment(NamedTuple):
    """The state of one classifier pass: that of each block, and the moving mean entropy."""

    blocks: dict[str, BlockState]
    entropy: jax.Array
    has_entropy: jax.Array


class Pea(Method):
    block_statistics: Any  # `init` converts it to `targets`.
    statistics_momentum: Any
    drift_ratio: Any
    reset_margin: Any
    group_size: int | None = struct.field(pytree_node=False)
    use_views: bool = struct.field(pytree_node=False)
    targets: Any = None
    has_tokens: bool = struct.field(pytree_node=False, default=False)

    export_refusal: ClassVar[str | None] = "PEA's alignment is not part of the network's weights"

    def attach_auxiliary_model(self, pipeline: Pipeline) -> tuple[Self, Pipeline]:
        statistics = self.block_statistics
        if not isinstance(statistics, BlockStatistics):
            raise InputError(
                f"block_statistics is a {type(statistics).__name__}: pass the result of "
                "estimate_block_statistics(classifier, clean_batches)."
            )
        has_tokens, width = statistics.has_tokens, max(map(len, statistics.means.values()))
        method = self.with_defaults(
            group_size=width if has_tokens else 32, drift_ratio=4.0 if has_tokens else 2.5
        )
        targets = _build_targets(statistics, method.group_size)
        method = method.replace(block_statistics=None, targets=targets, has_tokens=has_tokens)
        return method, pipeline

    def init_memory(self, pipeline: Pipeline) -> dict[str, Alignment]:
        zero, false = jnp.float32(0), jnp.array(False)
        blocks = {
            path: BlockState(jnp.zeros_like(target.mean), jnp.zeros_like(target.root), zero, false)
            for path, target in self.targets.items()
        }
        return dict.fromkeys(pipeline.list_classifier_passes(), Alignment(blocks, zero, false))

    def loss(
        self, params: Params, memory: dict[str, Alignment], batch: Batch
    ) -> tuple[jax.Array, Outcome]:
        outputs, memory = batch.map_classifier_passes(self._classify_aligned, memory)
        # `adapt_step` discards the memory of a step whose loss is not finite.
        loss = 0 * sum(leaf.sum() for leaf in jax.tree.leaves(memory))
        return jnp.asarray(loss), Outcome(outputs, jnp.zeros_like(batch.mask), memory)

    def _classify_aligned(self, batch: Batch, state: Alignment) -> tuple[jax.Array, Alignment]:
        """Returns this device's logits, and the next state."""
        pixels, mask = batch.local_pixels, batch.local_mask
        views = make_views(pixels) if self.use_views else pixels[None]
        all_pixels, all_mask = views.reshape(-1, *pixels.shape[1:]), jnp.tile(mask, len(views))
        strengths = self._compute_strengths(batch, all_pixels, all_mask)

        run_pass = functools.partial(self._run_aligned_pass, batch, strengths)
        if self.has_tokens:
            blocks, logits = jax.lax.scan(functools.partial(run_pass, mask), state.blocks, views)
        else:
            blocks, logits = run_pass(all_mask, state.blocks, all_pixels)
        logits = logits.reshape(len(views), len(mask), -1).mean(0)

        current = masked_mean(batch.devices.gather(entropy(logits)), batch.mask)
        is_spike = state.has_entropy & (current > state.entropy + self.reset_margin)
        blocks = {
            path: block._replace(is_initialized=block.is_initialized & ~is_spike)
            for path, block in blocks.items()
        }
        weight = jnp.where(state.has_entropy & ~is_spike, _SPIKE_WEIGHT, 1)
        average = state.entropy + weight * (current - state.entropy)
        return logits, Alignment(blocks, average, jnp.array(True))

    def _compute_strengths(
        self, batch: Batch, pixels: jax.Array, mask: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns each block's distance from its clean statistics, scaled to [0, 1] over blocks."""
        taps, distances = batch.pipeline.classifier.apply(pixels, taps=tuple(self.targets)).taps, []
        for path, target in self.targets.items():
            if taps[path].shape[-1] != len(target.mean):
                raise InputError(
                    f"block_statistics has {len(target.mean)} channels at {path}, not "
                    f"{taps[path].shape[-1]}: call estimate_block_statistics with this classifier."
                )
            x = taps[path][:, 0] if self.has_tokens else taps[path]
            count, mean, rows = center_rows(x, mask, batch.devices)
            variance = batch.devices.sum(jnp.square(rows).sum(0)) / jnp.maximum(count - 1, 1)
            differences = mean - target.mean, variance - target.variance
            distances.append(sum(map(jnp.linalg.norm, differences)))
        offsets = jnp.stack(distances) - jnp.stack(distances).min()
        strengths = offsets / jnp.where(offsets.max() > 0, offsets.max(), 1)
        return dict(zip(self.targets, strengths, strict=True))

    def _run_aligned_pass(
        self,
        batch: Batch,
        strengths: dict[str, jax.Array],
        mask: jax.Array,
        blocks: dict[str, BlockState],
        pixels: jax.Array,
    ) -> tuple[dict[str, BlockState], jax.Array]:
        updated, trace = {}, get_opaque_trace_state()

        def align_block(path: str, x: jax.Array) -> jax.Array:
            if get_opaque_trace_state() != trace:  # `updated` would leak a tracer.
                raise InputError(
                    f"PEA cannot keep the statistics of {path} inside nn.remat, nn.jit or nn.scan: "
                    "build the network without that transformation."
                )
            target, strength = self.targets[path], strengths[path]
            count, mean, rows = center_rows(x, mask, batch.devices)
            groups = _split_channels(rows, target.root.shape[-1])
            products = jnp.einsum("ngi,ngj->gij", groups, groups, precision="highest")
            covariance = batch.devices.sum(products) / jnp.maximum(count - 1, 1)
            state = self._update_block(blocks[path], mean, _add_epsilon(covariance))
            is_active = strength >= _MIN_STRENGTH
            updated[path] = optax.tree.where(is_active, state, blocks[path])
            aligned = _align_rows(groups, mean, state, target, is_active * strength)
            return prevent_fusion(aligned.reshape(x.shape).astype(x.dtype))

        edits = {path: functools.partial(align_block, path) for path in blocks}
        logits = batch.pipeline.classifier.apply(pixels, edits=edits).output
        return updated, logits.astype(jnp.float32)

    def _update_block(
        self, state: BlockState, mean: jax.Array, covariance: jax.Array
    ) -> BlockState:
        distance = abs(mean - state.mean).mean()
        drift = state.is_initialized * (state.drift + _SPIKE_WEIGHT * (distance - state.drift))
        is_replaced = ~state.is_initialized | (distance > self.drift_ratio * drift)
        weight = jnp.where(is_replaced, 1, 1 - self.statistics_momentum)
        moments: Any = optax.incremental_update((mean, covariance), state[:2], weight)
        return BlockState(moments[0], moments[1], drift, jnp.array(True))


def _align_rows(
    groups: jax.Array, mean: jax.Array, state: BlockState, target: Target, strength: jax.Array
) -> jax.Array:
    """Returns X + w·(Y − X) as one affine map of `groups`, which holds the rows X − `mean`."""
    size = groups.shape[-1]
    eigenvalues, vectors = jnp.linalg.eigh(state.covariance)
    scaled_vectors = vectors * jax.lax.rsqrt(jnp.maximum(eigenvalues, _EPSILON))[:, None]
    with jax.default_matmul_precision("highest"):
        matrix = strength * scaled_vectors @ vectors.mT @ target.root
        matrix += (1 - strength) * jnp.eye(size, dtype=matrix.dtype)
        shift = jnp.einsum("gi,gij->gj", _split_channels(mean - state.mean, size), matrix)
        mapped = jnp.einsum("ngi,gij->ngj", groups, matrix) + shift
    center = state.mean + strength * (target.mean - state.mean)
    return mapped.reshape(len(groups), -1)[:, : len(mean)] + center


def _split_channels(x: jax.Array, size: int) -> jax.Array:
    """Maps (..., channels) to (..., groups, `size`), and pads the last group with zeros."""
    padded = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], -1, size)


def _add_epsilon(covariance: jax.Array) -> jax.Array:
    return covariance + _EPSILON * jnp.eye(covariance.shape[-1], dtype=covariance.dtype)


@functools.partial(jax.jit, static_argnames="group_size")
def _build_targets(statistics: BlockStatistics, group_size: int) -> dict[str, Target]:
    targets = {}
    for path, covariance in statistics.covariances.items():
        size = min(group_size, len(covariance))
        padded = jnp.pad(covariance, (0, -len(covariance) % size))
        groups = jnp.einsum("gigj->gij", padded.reshape(-1, size, len(padded) // size, size))
        eigenvalues, vectors = jnp.linalg.eigh(_add_epsilon(groups))
        scaled_vectors = vectors * jnp.sqrt(jnp.maximum(eigenvalues, 0))[:, None]
        root = jnp.matmul(scaled_vectors, vectors.mT, precision="highest")
        targets[path] = Target(statistics.means[path], statistics.variances[path], root)
    return targets


def make_views(pixels: jax.Array) -> jax.Array:
    """Stacks an NHWC batch, its central 90% per side resized back, and its mirror image."""
    crop = pixels
    for axis in (1, 2):
        size = round(_CROP_FRACTION * pixels.shape[axis])
        start = round((pixels.shape[axis] - size) / 2)
        crop = jax.lax.slice_in_dim(crop, start, start + size, axis=axis)
    return jnp.stack([pixels, jax.image.resize(crop, pixels.shape, "linear"), pixels[:, :, ::-1]])


def pea(
    block_statistics: BlockStatistics | None = None,
    *,
    use_views: bool = True,
    group_size: int | None = None,
    statistics_momentum: ArrayLike = 0.98,
    drift_ratio: ArrayLike | None = None,
    reset_margin: ArrayLike = 1.0,
) -> Method:
    """Maps each block's output towards its mean and covariance on clean images. Nothing is trained.

    A first pass gives each block a strength w in [0, 1], from the distance between the batch's
    statistics and the clean ones. A second pass replaces each block's output X by X + w·(Y − X),
    where Y = (X − μₜ) Σₜ^(−½) Σₛ^(½) + μₛ, with the stream's moving statistics t and the clean
    ones s. BatchNorm uses its stored statistics.

    Args:
      block_statistics: The result of `tecajax.estimate_block_statistics` for the same classifier.
        It is required.
      use_views: Whether to average the logits over the batch, a central crop and a mirror image,
        which triples the cost.
      group_size: The number of consecutive channels that are aligned together, at least 1. The
        default is all for a transformer, and otherwise 32.
      statistics_momentum: The decay rate of μₜ and Σₜ, in [0, 1].
      drift_ratio: A block's μₜ and Σₜ become the batch's if its mean moves this many times as far
        as on average, at least 0. The default is 4 for a transformer, and otherwise 2.5.
      reset_margin: Every block restarts if the mean entropy exceeds its moving average by this
        many nats, at least 0.

    Example:
      >>> method = pea(tecajax.estimate_block_statistics(classifier, batches))  # doctest: +SKIP

    Reference:
      Ma et al., "Architecture-Agnostic Test-Time Adaptation via Backprop-Free Embedding
      Alignment", ICLR 2026.
    """
    if block_statistics is None:
        raise InputError(
            "PEA needs clean source images: pass block_statistics=estimate_block_statistics("
            "classifier, clean_batches), or use neo(), which needs none."
        )
    check_counts(group_size=1 if group_size is None else group_size)
    check_fractions(statistics_momentum=statistics_momentum)
    return Pea(
        block_statistics, statistics_momentum, drift_ratio, reset_margin, group_size, use_views
    )


register_method("pea", pea, title="PEA", preset_overrides={"cifar": {"reset_margin": 0.5}})
