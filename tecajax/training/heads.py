"""The self-supervised heads that TTT and TTT++ train together with their classifier.

In training, a head's variables are nested in the classifier's, under `_HEAD_KEY`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.core.auxiliary import (
    build_auxiliary_model,
    extract_feature,
    find_feature_spec,
    get_feature_spec,
)
from tecajax.data.augmentations import crop_and_flip_image
from tecajax.data.image_set import ImageSet
from tecajax.methods.contrastive import Moments, compute_contrastive_loss, make_view_pairs
from tecajax.methods.ttt import stack_rotations
from tecajax.models.model import Model, ModelMetadata, Params
from tecajax.models.normalization import Normalization
from tecajax.models.pixels import to_pixels
from tecajax.networks.auxiliary.projector import Projector
from tecajax.training.crops import map_images
from tecajax.training.supervised import compute_cross_entropy

_HEAD_KEY = "auxiliary"
_SHARED_STAGE_COUNT = 2
_CONTRASTIVE_WEIGHT = 0.1
_QUEUE_SIZE, _MAX_MOMENT_IMAGES = 1536, 50_000
_TRAINING = Normalization("training")


def init_head(kind: str, classifier: Model, seed: int) -> Model:
    """Returns an untrained head. A rotation head has the structure of the later stages.

    Args:
      kind: The auxiliary task, "rotation" or "contrastive".
      classifier: The ResNet whose feature the head reads.
      seed: The non-negative seed of the weights.
    """
    size, module = classifier.metadata.image_size, classifier.network.module
    shape = (size, size, 3)
    if kind == "rotation":
        spec = find_feature_spec(classifier, f"layer{_SHARED_STAGE_COUNT}", shape)
        module = module.clone(skipped_stages=_SHARED_STAGE_COUNT, num_classes=4)
    else:
        spec, module = find_feature_spec(classifier, None, shape), Projector()
    key = jax.random.fold_in(jax.random.key(seed), 1)
    variables = jax.jit(module.init)(key, jnp.zeros((1, *spec.shape)))
    return build_auxiliary_model(module, variables, ModelMetadata("head", feature_spec=spec))


def merge_head(classifier: Model, head: Model) -> Model:
    """Returns `classifier` with the variables of `head` nested under `_HEAD_KEY`."""
    variables = dict(classifier.variables)
    for collection, values in head.variables.items():
        variables[collection] = variables[collection] | {_HEAD_KEY: values}
    return classifier.replace(variables=variables)


def split_head(merged: Model, template: Model) -> tuple[Model, Model]:
    """Inverts `merge_head`. The returned head is `template` with the variables from `merged`."""
    variables = {name: dict(values) for name, values in merged.variables.items()}
    head = {name: variables[name].pop(_HEAD_KEY) for name in template.variables}
    return merged.replace(variables=variables), template.replace(variables=head)


def compute_rotation_loss(
    merged: Model, template: Model, images: jax.Array, labels: jax.Array
) -> tuple[jax.Array, Params]:
    """TTT's `Objective.compute_loss`: the class and the rotation cross-entropies."""
    pixels, spec = to_pixels(images), get_feature_spec(template)
    classifier, head = split_head(merged, template)
    upright = classifier.apply(pixels, _TRAINING)
    frozen_paths = tuple(p for p in classifier.network.batch_norms if p not in spec.extractor)
    classifier = classifier.with_batch_stats(upright.batch_stats)
    rotated = jax.lax.collapse(stack_rotations(pixels), 0, 2)
    normalization = Normalization("training", frozen_norm_paths=frozen_paths)
    shared = classifier.apply(rotated, normalization, spec.taps)
    predicted = head.apply(extract_feature(spec, shared), _TRAINING)

    rotation_labels = jnp.arange(4).repeat(len(pixels))
    loss = compute_cross_entropy(upright.output, labels)
    loss += compute_cross_entropy(predicted.output, rotation_labels)
    classifier = classifier.with_batch_stats(shared.batch_stats)
    return loss, merge_head(classifier, head.with_batch_stats(predicted.batch_stats)).batch_stats


def compute_contrastive_joint_loss(
    merged: Model, template: Model, images: jax.Array, labels: jax.Array, seeds: jax.Array
) -> tuple[jax.Array, Params]:
    """TTT++'s `Objective.compute_loss`: the class cross-entropy and the contrastive loss."""
    classifier, head = split_head(merged, template)
    views = make_view_pairs(jax.random.key(seeds[0]), to_pixels(images))
    result = classifier.apply(views, _TRAINING)
    projections = head.apply(extract_feature(get_feature_spec(head), result)).output
    contrastive_loss = compute_contrastive_loss(projections, jnp.ones(len(projections), bool))
    supervised_loss = 2 * compute_cross_entropy(result.output, labels.repeat(2))
    loss = (1 - _CONTRASTIVE_WEIGHT) * supervised_loss + _CONTRASTIVE_WEIGHT * contrastive_loss
    return loss, result.batch_stats


def finalize_head(
    head: Model, classifier: Model, images: ImageSet, batch_size: int, worker_count: int
) -> Model:
    """Returns the head bound to its classifier, with source moments if it is contrastive.

    Args:
      head: The trained head.
      classifier: The classifier that was trained with it.
      images: The training images, at least 4.
      batch_size: The number of images per forward pass, at least 1.
      worker_count: The number of threads that prepare images, at least 1.
    """
    spec = dataclasses.replace(get_feature_spec(head), fingerprint=classifier.compute_fingerprint())
    recipe = classifier.metadata.recipe
    metadata = dataclasses.replace(head.metadata, feature_spec=spec, recipe=recipe)
    head = head.replace(metadata=metadata)
    if spec.layer is not None:
        return head
    subset, size = images.sample_images(_MAX_MOMENT_IMAGES, 0), classifier.metadata.image_size
    seeds = {name: seed for seed, name in enumerate(subset.names)}

    def crop_image(image: np.ndarray, name: str) -> np.ndarray:
        return crop_and_flip_image(np.random.default_rng(seeds[name]), image, size, (0.2, 1))

    embed_images = functools.partial(_embed_images, classifier, head)
    embeddings = map_images(embed_images, subset.map(crop_image), batch_size, worker_count)
    spaces = zip(("features", "projections"), np.split(embeddings, spec.shape, axis=1), strict=True)
    clean = {
        name: compute_queue_moments(rows, min(_QUEUE_SIZE, len(rows) // 2)) for name, rows in spaces
    }
    return head.replace(variables=head.variables | {"clean": clean})


@functools.partial(jax.jit, static_argnums=1)
def compute_queue_moments(rows: Any, queue_size: int) -> Params:
    """Returns the moments of all queues but the first, and their mean distances from the first.

    Args:
      rows: An array of shape (row count, width), which is split into consecutive queues.
      queue_size: The number of rows per queue, in [2, row count / 2].
    """
    queues = rows[: len(rows) - len(rows) % queue_size].reshape(-1, queue_size, rows.shape[1])

    def compute_moments(rows: jax.Array) -> Moments:
        return Moments.from_rows(rows, jnp.ones(len(rows), bool))

    first = compute_moments(queues[0])
    distances = jax.lax.map(
        lambda rows: compute_moments(rows).compute_distances(first), queues[1:]
    ).mean(0)
    rest = compute_moments(jax.lax.collapse(queues[1:], 0, 2))
    return {**rest._asdict(), "distances": jnp.maximum(distances, 1e-20)}


@jax.jit
def _embed_images(classifier: Model, head: Model, images: jax.Array) -> jax.Array:
    features = extract_feature(get_feature_spec(head), classifier.apply(to_pixels(images)))
    return jnp.concatenate([features, head.apply(features).output], axis=1)
