"""The training loop. An interrupted and resumed run gives the same weights."""

import dataclasses
import functools
import json
import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import optax

from tecajax.data.content_hash import hash_contents
from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError
from tecajax.models.config import describe_model_config
from tecajax.models.model import Model, Params
from tecajax.runtime.hosts import check_hosts_agree
from tecajax.runtime.memory import check_program_fits
from tecajax.runtime.prefetch import prefetch_items
from tecajax.runtime.progress import show_progress
from tecajax.runtime.sharding import read_sharded_batch, replicate_tree
from tecajax.storage.checkpoints import open_checkpoints
from tecajax.storage.files import EXPERIMENT_FILE, claim_output_directory
from tecajax.storage.loading import HEAD_FILE
from tecajax.storage.model_files import save_model
from tecajax.storage.training_checkpoints import (
    restore_training_checkpoint,
    save_training_checkpoint,
)

SECONDS_BETWEEN_CHECKPOINTS = 60.0
MODEL_FILE = "model.safetensors"
_CHECKPOINT_DIRECTORY = "checkpoints"
OUTPUT_PATTERNS = (EXPERIMENT_FILE, MODEL_FILE, HEAD_FILE, _CHECKPOINT_DIRECTORY)
Row = Sequence[np.ndarray | np.number | int]  # One example's entry for each array of a batch.


class Validation(NamedTuple):
    """Scores the first step, every `interval` steps after it, and the last. The best is kept."""

    compute_score: Callable[[Model], float]
    interval: int


@dataclasses.dataclass(frozen=True)
class Objective:
    """The data pipeline and the loss of a training run.

    Attributes:
      prepare_row: Maps `(rng, image name, row index, step)` to arrays, on a worker thread.
      compute_loss: Maps `(model, constants, *stacked arrays)` to `(loss, new batch_stats)`.
      constants: Frozen arrays that the loss needs, such as a partner's weights.
      sample_name: Maps `(rng, row index)` to an image name. `None` iterates over shuffled epochs.
      validation: Selects the weights to keep. `None` keeps those of the last step.
      initialize_model: Returns the model that the first step starts from. A resumed run skips it.
      finalize_model: Transforms the trained model before it is written.
    """

    prepare_row: Callable[[np.random.Generator, str, int, int], Row]
    compute_loss: Callable[..., tuple[jax.Array, Params]]
    constants: Any = None
    sample_name: Callable[[np.random.Generator, int], str] | None = None
    validation: Validation | None = None
    initialize_model: Callable[[Model], Model] = lambda model: model
    finalize_model: Callable[[Model], Model] = lambda model: model


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings that every training run has."""

    steps: int
    """The number of optimizer steps, at least 1."""
    batch_size: int
    """The number of images per step, at least 1."""
    lr: float
    """The peak learning rate, a positive number."""
    seed: int = 0
    """The non-negative seed of the initial weights, the image order and the augmentations."""

    lr_flag: ClassVar[str] = "--lr"

    @classmethod
    def from_flags(cls, flags: Any) -> Self:
        """Copies the fields of this class from `flags`, which may have more attributes."""
        return cls(**{field.name: getattr(flags, field.name) for field in dataclasses.fields(cls)})

    def build_schedule(self) -> optax.Schedule:
        """Returns a linear warm-up over the first 5% of the steps, then a cosine decay to 0."""
        return optax.warmup_cosine_decay_schedule(0, self.lr, self.steps // 20, self.steps)


def train_model(
    model: Model,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    images: ImageSet,
    config: TrainingConfig,
    record: Mapping[str, Any],
    output_directory: Path,
    worker_count: int,
) -> Model:
    """Trains a model, writes it to `model.safetensors`, and returns it.

    Args:
      model: The model with its initial weights.
      objective: The data pipeline and the loss.
      optimizer: The update rule, including its learning rate schedule.
      images: The training images, at least one batch unless `objective.sample_name` is set.
      config: The step count, batch size and seed.
      record: The JSON values that determine the result, besides `images` and `config`.
      output_directory: A directory that is new, or holds the same run, which then resumes.
      worker_count: The number of threads that prepare images, at least 1.
    """
    if objective.sample_name is None:
        check_image_count(images, config.batch_size)
    record = {**record, **dataclasses.asdict(config), "images": images.compute_fingerprint()}
    identity = record | _describe_inputs(model, objective, images, config)
    check_hosts_agree(identity)
    claim_output_directory(output_directory, identity, OUTPUT_PATTERNS)

    validation = objective.validation
    state = {"variables": model.variables, "optimizer": optimizer.init(model.params)}
    if validation:
        state["best"] = {"variables": model.variables, "score": -math.inf, "step": 0}
    with open_checkpoints(output_directory / _CHECKPOINT_DIRECTORY) as checkpoints:
        start_step, state = restore_training_checkpoint(checkpoints, state)
        if start_step == 0:
            state["variables"] = objective.initialize_model(model).variables
        model, state["optimizer"], constants = replicate_tree(
            (model.replace(variables=state["variables"]), state["optimizer"], objective.constants)
        )
        read_batch = _make_batch_reader(objective, images, config)
        batches = prefetch_items(read_batch, range(start_step, config.steps), worker_count)
        last_save_time, loss_ema = time.monotonic(), None
        with show_progress(config.steps, start_step) as advance:
            for step, batch in enumerate(batches, start_step + 1):
                arrays = (model, state["optimizer"], constants, batch)
                arguments = (objective.compute_loss, optimizer, config.batch_size, *arrays)
                if step == start_step + 1:
                    program = apply_training_step.lower(*arguments)
                    check_program_fits(program, config.batch_size, "Training")
                model, state["optimizer"], loss = replicate_tree(apply_training_step(*arguments))
                state["variables"], loss = model.variables, float(loss)
                is_last_step = step == config.steps
                if not math.isfinite(loss):
                    remedy = f"try {config.lr_flag}={config.lr / 10:g} with a new --output"
                    raise InputError(f"Training diverged at step {step}: {remedy}.")
                loss_ema = loss if loss_ema is None else 0.98 * loss_ema + 0.02 * loss
                advance(1, f"loss {loss_ema:.4f}")
                if validation and (is_last_step or (step - 1) % validation.interval == 0):
                    score = validation.compute_score(model)
                    if score > state["best"]["score"]:
                        state["best"] = {"variables": model.variables, "score": score, "step": step}
                if is_last_step or time.monotonic() - last_save_time > SECONDS_BETWEEN_CHECKPOINTS:
                    save_training_checkpoint(checkpoints, step, state)
                    last_save_time = time.monotonic()

    if validation:
        state = state["best"]
        record |= {"best_step": int(state["step"]), "best_score": float(state["score"])}
    metadata = dataclasses.replace(model.metadata, recipe=json.dumps(record))
    trained = model.replace(variables=state["variables"], metadata=metadata)
    trained = objective.finalize_model(jax.device_put(jax.device_get(trained)))
    save_model(output_directory / MODEL_FILE, trained)
    return trained


def _describe_inputs(
    model: Model, objective: Objective, images: ImageSet, config: TrainingConfig
) -> dict[str, Any]:
    """Returns the part of a run's identity that the model file does not record."""
    sample_count = config.steps * config.batch_size
    if objective.sample_name is None and sample_count < len(images):  # Skips unread files.
        images = images.sample_images(sample_count, (config.seed, 0, 0))
    description = {
        "image content": hash_contents(images),
        "bit_depth": images.bit_depth,
        "classes": model.metadata.classes,
        **describe_model_config(model),
    }
    for leaf in jax.tree.leaves(objective.constants, is_leaf=lambda x: isinstance(x, Model)):
        if isinstance(leaf, Model):  # An auxiliary head is stored under the same keys.
            description |= describe_model_config(leaf, "frozen classifier")
    return description


def check_image_count(images: ImageSet, batch_size: int) -> None:
    """Raises `InputError` if `images` has fewer than `batch_size` images."""
    if len(images) < batch_size:
        raise InputError(
            f"{images.origin} has {len(images)} images and a batch needs {batch_size}: "
            "add images, or lower --batch-size."
        )


def remove_checkpoints(output_directory: Path) -> None:
    """Deletes the checkpoints of the finished run in `output_directory`."""
    shutil.rmtree(output_directory / _CHECKPOINT_DIRECTORY)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def apply_training_step(
    compute_loss: Callable[..., tuple[jax.Array, Params]],
    optimizer: optax.GradientTransformation,
    row_count: int,
    model: Model,
    optimizer_state: Any,
    constants: Any,
    batch: Sequence[jax.Array],
) -> tuple[Model, Any, jax.Array]:
    """Takes one step on the first `row_count` rows. Further rows are padding for sharding."""
    batch = [array[:row_count] for array in batch]
    (loss, batch_stats), gradients = jax.value_and_grad(
        lambda params: compute_loss(model.with_params(params), constants, *batch), has_aux=True
    )(model.params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, model.params)
    params: Any = optax.apply_updates(model.params, updates)
    model = model.with_params(params).with_batch_stats(batch_stats)
    # Adding 0 × norm makes the loss non-finite if any new weight is.
    return model, optimizer_state, loss + 0 * optax.tree.norm(model.variables)


def _make_batch_reader(
    objective: Objective, images: ImageSet, config: TrainingConfig
) -> Callable[[int], list[Any]]:
    """A row depends only on the seed, the step and its index, so any host can reproduce it."""

    @functools.lru_cache(maxsize=2)
    def get_epoch_names(epoch: int) -> Sequence[str]:
        return images.shuffle_images((config.seed, 0, epoch)).names

    def read_batch(step: int) -> list[Any]:
        def read_row(row: int) -> Row:
            rng = np.random.default_rng((config.seed, 1, step, row))
            epoch, position = divmod(step * config.batch_size + row, len(images))
            sample_name = objective.sample_name
            name = sample_name(rng, row) if sample_name else get_epoch_names(epoch)[position]
            return objective.prepare_row(rng, name, row, step)

        return read_sharded_batch(read_row, range(config.batch_size), config.batch_size)[:-1]

    return read_batch
