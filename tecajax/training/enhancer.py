"""Trains an enhancer, without labels, to invert augmentations for a frozen partner classifier."""

import dataclasses
import functools
import types
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError, check_choice
from tecajax.models.linen import from_flax
from tecajax.models.model import Model, ModelMetadata
from tecajax.models.normalization import STREAM_WINDOW
from tecajax.models.pixels import is_non_blank, to_pixels
from tecajax.models.preprocessing import MAX_SMALL_IMAGE_SIZE, preprocess_image
from tecajax.networks.enhancers.fast import FastEnhancer
from tecajax.networks.enhancers.general import GeneralEnhancer
from tecajax.networks.enhancers.spectrum import describe_spectrum
from tecajax.networks.enhancers.urie import URIE
from tecajax.networks.state_dict import IMAGENET_MEAN, IMAGENET_STD
from tecajax.storage.model_files import get_fixed_input_size
from tecajax.training.crops import map_images
from tecajax.training.filters import check_pair_count
from tecajax.training.general import build_general_objective
from tecajax.training.loop import Objective, Row, TrainingConfig, train_model
from tecajax.training.optimizers import make_optimizer
from tecajax.training.pairs import TrainingPairSampler
from tecajax.training.restoration import LossWeights, compute_restoration_loss
from tecajax.training.streams import build_stream_objective

FIRST_STAGE_DIRECTORY = "first-stage"  # The subdirectory for the first of two training stages.
_MAX_SPECTRUM_IMAGES = 1024  # The clean images that the stored spectrum averages.
_MUON_DEFAULTS = {"optimizer": "muon", "steps": 800, "lr": 4e-3}
_ADAM_DEFAULTS = {"optimizer": "adam", "steps": 5000, "lr": 1e-3}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "fast": {"augmentations": "prime,prime,prime,augmix", "zoom": 1.4, **_MUON_DEFAULTS},
    "general": {
        "augmentations": "corruptions," * 7 + "prime",
        "zoom": 1.2,
        **_MUON_DEFAULTS,
        "filter_pairs": 16_000,
    },
    "urie": {"augmentations": "noise2net,augmix,prime,prime", "zoom": 1.0, **_ADAM_DEFAULTS},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnhancerTrainingConfig:
    architecture: str = "fast"
    """The network. fast: spectrum matching and a small U-Net. general: a learned filter and that
    U-Net, trained on the test corruptions. urie: the TECA paper's network."""
    width: int = 32
    """The number of channels of the first layer, at least 2. The paper's URIE has 32."""
    crop: int | None = None
    """The size in pixels of the training crops of photos. Small images are not cropped. Default:
    96, or a ViT partner's input size."""
    augmentations: str | None = None
    """Comma-separated augmentations that the rows of a batch cycle through: augmix, noise2net,
    prime, augmix13 (augmix with colour, contrast, brightness and sharpness), a corruption's name,
    or corruptions for a random one. With augmix13 or a corruption, the enhancer is not blind.
    Default: prime,prime,prime,augmix; for general, corruptions seven times and prime; for urie,
    noise2net,augmix,prime,prime."""
    zoom: float | None = None
    """The maximum factor, from 1 to 4, by which photos are enlarged after the augmentation.
    Default: 1.4; for general, 1.2; for urie, 1."""
    filter_pairs: int | None = None
    """For general: the number of corrupted images that its filter is fitted to, at least 128. Each
    takes 45 kB of memory. Default: 16,000."""
    feature_weight: float = 1.0
    """The non-negative weight of the squared error of the partner's features against those of the
    clean crop, from its second stage on."""
    pixel_weight: float = 1.0
    """The non-negative weight of the mean absolute difference from the clean crop."""
    logit_weight: float = 0.0
    """The non-negative weight of the cross-entropy against the partner's prediction on the clean
    crop."""
    optimizer: str | None = None
    """The optimizer: muon or adam. Default: muon; for urie, adam."""
    steps: int | None = None
    """The number of optimizer steps, at least 1. Default: 800; for urie, 5000."""
    stream_steps: int | None = None
    """For urie: the number of steps of a second stage, which prepares it for BN Adapt. Default: no
    second stage."""
    batch_size: int = 16
    """The number of images per step, at least 1, or 4 with a second stage."""
    lr: float | None = None
    """The peak learning rate, a positive number. Default: 0.004; for urie, 0.001."""
    seed: int = 0
    """The non-negative seed of the initial weights, the image order and the augmentations."""

    def resolve_settings(self, partner: Model) -> dict[str, Any]:
        """Returns the validated fields, with defaults for the architecture and `partner`."""
        check_choice("architecture", self.architecture, _DEFAULTS)
        if not (self.feature_weight or self.pixel_weight or self.logit_weight):
            raise InputError("All three loss weights are 0: raise one.")
        if self.width < 2:
            raise InputError(f"--width={self.width} leaves a layer with no channel: use 2 or more.")
        fixed_size = get_fixed_input_size(partner.network.module)
        if fixed_size and self.crop not in (None, fixed_size):
            name = partner.metadata.name
            raise InputError(f"{name} takes only images of {fixed_size} pixels: drop --crop.")
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(EnhancerTrainingConfig)}
        settings = {"crop": fixed_size or 96, **_DEFAULTS[self.architecture]}
        settings |= {name: value for name, value in values.items() if value is not None}
        check_choice("optimizer", settings["optimizer"], ("muon", "adam"))
        if not 1 <= settings["zoom"] <= 4:
            raise InputError(f"--zoom={self.zoom} is not valid: give a number from 1 to 4.")
        if self.architecture == "general":
            check_pair_count(settings["filter_pairs"])
        elif self.filter_pairs is not None:
            raise InputError("Only --architecture=general has a filter: drop --filter-pairs.")
        if self.stream_steps is not None and self.architecture != "urie":
            raise InputError("Only --architecture=urie has a second stage: drop --stream-steps.")
        if self.stream_steps is not None and self.batch_size < 4:  # BatchNorm needs 2 per half.
            raise InputError("--stream-steps halves each batch: raise --batch-size to 4 or more.")
        return settings


def train_enhancer(
    images: ImageSet,
    partner: Model,
    config: EnhancerTrainingConfig,
    output_directory: Path,
    worker_count: int = 2,
) -> None:
    """Trains an enhancer, and writes it to `output_directory`.

    Args:
      images: The clean images, at least one batch, and for fast at least 64 that are not blank.
      partner: The frozen classifier of the restoration loss, which must be a built-in network.
      config: The architecture, the augmentations and the optimizer settings.
      output_directory: A directory that is new, or holds the same run, which then resumes.
      worker_count: The number of threads that prepare images, at least 1.
    """
    settings, size = config.resolve_settings(partner), partner.metadata.image_size
    stage_config = TrainingConfig.from_flags(types.SimpleNamespace(**settings))
    names = [name.strip() for name in settings["augmentations"].split(",")]
    aligned = bool(config.feature_weight or config.pixel_weight)
    sampler = TrainingPairSampler(names, size, settings["crop"], settings["zoom"], aligned)
    model = _init_enhancer(config, images, partner.metadata, worker_count)
    weights = LossWeights(config.feature_weight, config.pixel_weight, config.logit_weight)
    is_general = config.architecture == "general"
    metadata = ModelMetadata("enhancer", input_size=size, blind=sampler.is_blind and not is_general)

    def prepare_row(rng: np.random.Generator, name: str, row: int, step: int) -> Row:
        pair = sampler(rng, images.read(name).image, row)
        # The fraction of the shift that is estimated is below 1 in new or mixed streams.
        return (*pair, np.float32(rng.uniform(-0.25, 2)).clip(0, 1)) if model.stream else pair

    compute_loss = functools.partial(compute_restoration_loss, weights)
    objective = Objective(prepare_row, compute_loss, partner)
    if is_general:
        objective = build_general_objective(
            images, sampler, partner, weights, settings["filter_pairs"], config.seed, worker_count
        )
    model = model.replace(metadata=metadata)
    optimizer = make_optimizer(settings["optimizer"], stage_config)
    record = {"task": "enhancer", "partner_sha256": partner.metadata.sha256}
    record |= {"partner": type(partner.network.module).__name__, **settings}
    if config.stream_steps is not None:
        first_stage = (objective, optimizer, images, stage_config, record)

        def train_first_stage(model: Model) -> Model:
            return train_model(
                model, *first_stage, output_directory / FIRST_STAGE_DIRECTORY, worker_count
            )

        record = record | {"task": "enhancer of two stages", "first_stage_steps": settings["steps"]}
        stage_config = dataclasses.replace(stage_config, steps=config.stream_steps)
        objective = build_stream_objective(images, sampler, partner, weights, stage_config)
        objective = dataclasses.replace(objective, initialize_model=train_first_stage)
        optimizer = make_optimizer("muon", stage_config)
    last_stage = (objective, optimizer, images, stage_config, record)
    train_model(model, *last_stage, output_directory, worker_count)


def _init_enhancer(
    config: EnhancerTrainingConfig, images: ImageSet, partner: ModelMetadata, worker_count: int
) -> Model:
    key, dummy_batch = jax.random.key(config.seed), jnp.zeros((1, 32, 32, 3))
    if config.architecture == "urie":
        urie = URIE(config.width)
        variables = jax.jit(urie.init)(key, dummy_batch)
        return from_flax(urie, variables, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    shape = (config.width, *((2, 4) if partner.image_size <= MAX_SMALL_IMAGE_SIZE else ()))
    if config.architecture == "general":
        general = GeneralEnhancer(*shape)
        return from_flax(general, jax.jit(general.init)(key, dummy_batch))
    clean = {"spectrum": {"description": _average_spectra(images, partner, worker_count)}}
    fast = FastEnhancer(*shape)
    return from_flax(fast, jax.jit(fast.init)(key, dummy_batch) | {"clean": clean})


def _average_spectra(images: ImageSet, partner: ModelMetadata, worker_count: int) -> np.ndarray:
    """Averages the spectrum descriptions of uncropped images at the classifier's input size."""
    subset = images.sample_images(_MAX_SPECTRUM_IMAGES, 0)
    resized = subset.map(lambda image, _: preprocess_image(image, partner))
    rows = map_images(_describe_spectra, resized, 16, worker_count)
    rows = rows[np.isfinite(rows[:, 0])]
    if len(rows) < STREAM_WINDOW:
        raise InputError(
            f"{images.origin} has {len(rows)} images that are not blank, and an enhancer needs "
            f"{STREAM_WINDOW}: add images."
        )
    return np.mean(rows, axis=0)


@jax.jit
def _describe_spectra(images: jax.Array) -> jax.Array:
    """Returns one spectrum description per image, which is NaN for a blank image."""
    return jnp.where(
        is_non_blank(to_pixels(images))[:, None], describe_spectrum(to_pixels(images)), jnp.nan
    )
