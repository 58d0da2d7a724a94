"""Fits the learned filter by least squares, to the spectra of corrupted and clean images.

A filter's squared error follows from a pair's spectra alone. So each pair is generated once, and
the training epochs read no images.
"""

import dataclasses
import functools
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError
from tecajax.models.model import Params
from tecajax.models.pixels import to_pixels
from tecajax.networks.enhancers import learned_filter
from tecajax.networks.enhancers.learned_filter import COLUMN_KNOTS, ROW_KNOTS, FilterPredictor
from tecajax.runtime.prefetch import prefetch_items
from tecajax.runtime.progress import show_progress
from tecajax.training.loop import TrainingConfig
from tecajax.training.optimizers import muon
from tecajax.training.pairs import TrainingPairSampler

_BYTES_PER_PAIR = 45_000
_PAIRS_PER_IMAGE_READ = 4
_BATCH_SIZE, _EPOCHS, _LR, _WEIGHT_DECAY = 128, 12, 4e-3, 0.05
_JITTER = 0.17  # The maximum noise added to each summary entry in training.
# A blur's length and angle need the most examples.
_AUGMENTATIONS = ["corruptions"] * 19 + ["motion_blur"] * 5 + ["defocus_blur"] * 3 + ["prime"] * 2

# The geometric mean of pixel-error and gradient-error weights. Chroma has far less power.
_FREQUENCY_WEIGHTS = np.float32(
    np.array([1, 3])[:, None, None]
    * np.outer(np.gradient(ROW_KNOTS), np.gradient(COLUMN_KNOTS))
    / (np.hypot(ROW_KNOTS[:, None], COLUMN_KNOTS) + 0.02)
)


class Spectra(NamedTuple):
    """A row per pair. Powers are at the knots, weighted, and relative to the clean image's total.

    Attributes:
      summary: The predictor's input.
      power: The power spectrum of the corrupted image.
      cross_power: The complex cross-spectrum of the corrupted and the clean image.
      offset: The clean image's mean colour, minus the corrupted one's.
    """

    summary: Any
    power: Any
    cross_power: Any
    offset: Any


def check_pair_count(pair_count: int) -> None:
    """Raises `InputError` unless `pair_count` fills a batch and fits in half the free memory."""
    max_count = psutil.virtual_memory().available // (2 * _BYTES_PER_PAIR)
    if not _BATCH_SIZE <= pair_count <= max_count:
        raise InputError(
            f"--filter-pairs={pair_count} is not valid: give {_BATCH_SIZE} or more, and at most "
            f"the {max_count} that fit in half of the free memory."
        )


def fit_filter(
    images: ImageSet, sampler: TrainingPairSampler, pair_count: int, seed: int, worker_count: int
) -> Params:
    """Returns the trained variables of a `FilterPredictor`.

    Args:
      images: The clean images.
      sampler: Generates uncropped pairs. Its augmentations are replaced.
      pair_count: The number of pairs to generate, at least 128.
      seed: The non-negative seed of the pairs and the initial weights.
      worker_count: The number of threads that prepare images, at least 1.
    """
    sampler = dataclasses.replace(sampler, augmentations=_AUGMENTATIONS, aligned=True)
    table = _tabulate_spectra(images, sampler, pair_count, seed, worker_count)
    step_count = _EPOCHS * pair_count // _BATCH_SIZE
    config = TrainingConfig(steps=step_count, batch_size=_BATCH_SIZE, lr=_LR)
    heads = ("shape", "gain", "offset", "saturation")
    optimizer = muon(
        config, lambda path, leaf: leaf.ndim == 2 and path[0].key not in heads, _WEIGHT_DECAY
    )
    params = jax.jit(FilterPredictor().init)(jax.random.key(seed), table.summary[:1])["params"]
    typical, state = {"summary": table.summary.mean(0)}, optimizer.init(params)
    rng = np.random.default_rng((seed, 3))
    with show_progress(config.steps) as advance:
        for _ in range(config.steps):
            batch = jax.tree.map(itemgetter(rng.integers(pair_count, size=_BATCH_SIZE)), table)
            jitter = _JITTER * (2 * rng.random(batch.summary.shape, np.float32) - 1)
            batch = batch._replace(summary=batch.summary + jitter)
            params, state, loss = _update_predictor(optimizer, params, state, typical, batch)
            advance(1, f"fitting the filter, loss {float(loss):.4f}")
    return {"params": params, "typical": typical}


def _tabulate_spectra(
    images: ImageSet, sampler: TrainingPairSampler, count: int, seed: int, worker_count: int
) -> Spectra:
    names, group_size = images.shuffle_images(seed).names, _PAIRS_PER_IMAGE_READ

    def make_pairs(start: int) -> list[np.ndarray]:
        rng = np.random.default_rng((seed, 2, start))
        image = images.read(names[start // group_size % len(names)]).image
        pairs = [sampler(rng, image, row) for row in range(start, start + group_size)]
        return [np.stack(arrays) for arrays in zip(*pairs, strict=True)]

    starts, table = range(0, count, group_size), None
    batches = prefetch_items(make_pairs, starts, worker_count)
    with show_progress(count) as advance:
        for start, batch in zip(starts, batches, strict=True):
            rows = jax.device_get(compute_spectra(*batch))
            table = table or Spectra(*(np.empty((count, *x.shape[1:]), x.dtype) for x in rows))
            for column, values in zip(table, rows, strict=True):
                column[start : start + group_size] = values[: count - start]
            advance(min(group_size, count - start), "generating pairs for the filter")
    assert table is not None
    return table


@jax.jit
def compute_spectra(clean: jax.Array, augmented: jax.Array) -> Spectra:
    """Returns the spectra of each pair of a `clean` image and its `augmented` float pixels."""
    clean = to_pixels(clean)
    target, source = map(learned_filter.compute_whitened_spectrum, (clean, augmented))

    def weight_at_knots(products: jax.Array) -> jax.Array:
        return learned_filter.average_at_knots(products, clean.shape[2]) * _FREQUENCY_WEIGHTS

    total = weight_at_knots((target.conj() * target).real).sum((1, 2, 3), keepdims=True) + 1e-7
    cross = source.conj() * target
    return Spectra(
        learned_filter.summarize_spectrum(augmented),
        weight_at_knots((source.conj() * source).real) / total,
        jax.lax.complex(weight_at_knots(cross.real), weight_at_knots(cross.imag)) / total,
        learned_filter.compute_mean_color(clean) - learned_filter.compute_mean_color(augmented),
    )


def compute_squared_error(response: jax.Array, spectra: Spectra) -> jax.Array:
    """Returns each image's error after the filter `response`, relative to the clean power."""
    real, imaginary, cross = response.real, response.imag, spectra.cross_power
    filtered_power = (real**2 + imaginary**2) * spectra.power
    return 1 + (filtered_power - 2 * (real * cross.real + imaginary * cross.imag)).sum((1, 2, 3))


@functools.partial(jax.jit, static_argnums=0)
def _update_predictor(
    optimizer: optax.GradientTransformation,
    params: Params,
    state: Any,
    typical: Params,
    batch: Spectra,
) -> tuple[Any, Any, jax.Array]:
    def compute_loss(params: Params) -> jax.Array:
        variables = {"params": params, "typical": typical}
        prediction: Any = FilterPredictor().apply(variables, batch.summary)
        # The square root limits the influence of rare outliers with a large gain.
        error = jnp.sqrt(jnp.maximum(compute_squared_error(prediction.response, batch), 0) + 0.01)
        return error.mean() + jnp.abs(prediction.offset - batch.offset).mean()

    loss, gradients = jax.value_and_grad(compute_loss)(params)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss
