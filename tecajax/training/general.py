"""The general enhancer's two stages: its filter is fitted, and then its U-Net learns on crops."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.data.image_set import ImageSet
from tecajax.models.model import Model, Params
from tecajax.models.pixels import to_pixels
from tecajax.models.preprocessing import MAX_SMALL_IMAGE_SIZE
from tecajax.training.filters import fit_filter
from tecajax.training.loop import Objective, Row
from tecajax.training.pairs import TrainingPairSampler
from tecajax.training.restoration import LossWeights, compute_restoration_distance


def build_general_objective(
    images: ImageSet,
    sampler: TrainingPairSampler,
    partner: Model,
    weights: LossWeights,
    pair_count: int,
    seed: int,
    worker_count: int,
) -> Objective:
    """Returns an objective that fits the filter first, and then trains the U-Net.

    Args:
      images: The clean images.
      sampler: Generates the training pairs.
      partner: The frozen classifier of the restoration loss.
      weights: The weights of the loss terms.
      pair_count: The number of pairs that the filter is fitted to, at least 128.
      seed: The non-negative seed of the filter's fit.
      worker_count: The number of threads that prepare images, at least 1.
    """
    size = sampler.size
    crop_size = size if size <= MAX_SMALL_IMAGE_SIZE else min(sampler.crop, size)
    uncropped_sampler = dataclasses.replace(sampler, crop=size)

    def init_filter(model: Model) -> Model:
        fitted = fit_filter(images, uncropped_sampler, pair_count, seed, worker_count)
        variables = {kind: model.variables[kind] | {"filter": fitted[kind]} for kind in fitted}
        return model.replace(variables=variables)

    def prepare_row(rng: np.random.Generator, name: str, row: int, step: int) -> Row:
        corner = rng.integers(size - crop_size + 1, size=2, dtype=np.int32)
        return *uncropped_sampler(rng, images.read(name).image, row), corner

    compute_loss = functools.partial(_compute_loss, weights, crop_size)
    objective = Objective(prepare_row, compute_loss, partner)
    return dataclasses.replace(objective, initialize_model=init_filter, finalize_model=_to_float16)


def _compute_loss(
    weights: LossWeights,
    crop_size: int,
    enhancer: Model,
    partner: Model,
    clean: jax.Array,
    augmented: jax.Array,
    corners: jax.Array,
) -> tuple[jax.Array, Params]:
    def crop_batch(images: jax.Array) -> jax.Array:
        def crop_image(image: jax.Array, corner: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(image, (*corner, 0), (crop_size, crop_size, 3))

        return jax.vmap(crop_image)(images, corners)

    frozen = enhancer.with_params({"filter": jax.lax.stop_gradient(enhancer.params["filter"])})
    enhanced: Any = enhancer.network.module.apply(frozen.variables, augmented, crop_batch)
    target = to_pixels(crop_batch(clean))
    return compute_restoration_distance(weights, partner, target, enhanced), {}


def _to_float16(model: Model) -> Model:
    """Halves the file size. Loading converts the variables back to float32."""
    return model.replace(variables=jax.tree.map(lambda x: x.astype(jnp.float16), model.variables))
