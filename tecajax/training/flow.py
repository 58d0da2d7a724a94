"""Fits a flow to an inner feature of a frozen classifier, on clean images without labels."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.core.auxiliary import (
    build_auxiliary_model,
    compute_flow_loss,
    extract_feature,
    find_feature_spec,
    get_feature_spec,
)
from tecajax.data.image_set import ImageSet
from tecajax.models.model import FeatureSpec, Model, ModelMetadata, Params
from tecajax.models.normalization import Normalization
from tecajax.models.pixels import to_pixels
from tecajax.models.preprocessing import preprocess_image
from tecajax.networks.auxiliary.realnvp import RealNVP
from tecajax.training.crops import map_images, sample_training_crop
from tecajax.training.loop import Objective, Row, TrainingConfig, check_image_count, train_model
from tecajax.training.optimizers import sgd

_MAX_CALIBRATION_IMAGES = 2048  # The clean images that standardise the shift score.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowTrainingConfig(TrainingConfig):
    layer: str = "layer2"
    """The module whose output the flow models. TTTFlow adapts all layers up to it."""
    couplings: int = 3
    """The number of coupling layers, at least 1."""
    width: int | None = None
    """The number of hidden channels of a coupling layer. Default: the feature's channel count."""
    steps: int = 2000
    """The number of optimizer steps, at least 1."""
    batch_size: int = 128
    """The number of images per step, at least 1."""
    lr: float = 0.1
    """The peak learning rate of SGD with momentum, a positive number."""
    weight_decay: float = 5e-4
    """The non-negative weight decay coefficient."""
    noise: float = 0.1
    """The standard deviation of the noise added to the feature in training, as a non-negative
    fraction of its root mean square. At 0, as in the paper, a ReLU's exact zeros let the likelihood
    grow without bound."""


def train_flow(
    images: ImageSet,
    classifier: Model,
    config: FlowTrainingConfig,
    output_directory: Path,
    worker_count: int = 2,
) -> Model:
    """Trains a flow on random crops and flips, writes it, and returns it.

    Args:
      images: The clean images, at least one batch.
      classifier: The frozen model whose feature the flow models.
      config: The layer, the flow's size and the optimizer settings.
      output_directory: A directory that is new, or holds the same run, which then resumes.
      worker_count: The number of threads that prepare images, at least 1.
    """
    check_image_count(images, config.batch_size)
    size = classifier.metadata.image_size
    spec = find_feature_spec(classifier, config.layer, (size, size, 3))
    uncropped = images.map(lambda image, _: preprocess_image(image, classifier.metadata))
    module = RealNVP(config.width or spec.shape[-1], config.couplings)
    first_images = uncropped.sample_images(config.batch_size, config.seed)
    first_batch = np.stack([uncropped.read(name).image for name in first_images.names])
    features = _extract_features(spec, classifier, first_batch)
    variables = jax.jit(module.init)(jax.random.key(config.seed), features)
    flow = build_auxiliary_model(module, variables, ModelMetadata("flow", feature_spec=spec))

    def prepare_row(rng: np.random.Generator, name: str, row: int, step: int) -> Row:
        return sample_training_crop(rng, images.read(name).image, size), int(rng.integers(2**31))

    def add_clean_scores(flow: Model) -> Model:
        compute_scores = functools.partial(_compute_scores, flow, classifier)
        subset = uncropped.sample_images(_MAX_CALIBRATION_IMAGES, config.seed)
        scores = map_images(compute_scores, subset, config.batch_size, worker_count)
        clean = {"mean": scores.mean(), "deviation": np.maximum(scores.std(), 1e-6)}
        return flow.replace(variables=flow.variables | {"clean": jax.tree.map(jnp.asarray, clean)})

    optimizer = sgd(config, config.weight_decay, nesterov=False)
    loss = functools.partial(_compute_likelihood_loss, config.noise)
    objective = Objective(prepare_row, loss, classifier, finalize_model=add_clean_scores)
    record = {"task": "flow", "classifier": spec.fingerprint}
    return train_model(
        flow, objective, optimizer, images, config, record, output_directory, worker_count
    )


@functools.partial(jax.jit, static_argnums=0)
def _extract_features(spec: FeatureSpec, classifier: Model, images: jax.Array) -> jax.Array:
    return extract_feature(spec, classifier.apply(to_pixels(images), taps=spec.taps))


@jax.jit
def _compute_scores(flow: Model, classifier: Model, images: jax.Array) -> jax.Array:
    return compute_flow_loss(flow, _extract_features(get_feature_spec(flow), classifier, images))


def _compute_likelihood_loss(
    noise: float, flow: Model, classifier: Model, images: jax.Array, seeds: jax.Array
) -> tuple[jax.Array, Params]:
    features = _extract_features(get_feature_spec(flow), classifier, images)
    samples = jax.random.normal(jax.random.key(seeds[0]), features.shape)
    features += noise * jnp.sqrt(jnp.square(features).mean()) * samples
    result = flow.apply(features, Normalization("training"))
    return result.output.mean(), result.batch_stats
