"""A training run's checkpoints. They hold host arrays, so they restore on any number of devices."""

from typing import Any

from tecajax.storage.checkpoints import load_checkpoint, save_checkpoint
from tecajax.storage.formats import TRAINING_CHECKPOINT_VERSION, report_damage


def save_training_checkpoint(checkpoints: Any, step: int, state: dict[str, Any]) -> None:
    """Writes the pytree `state` to a directory from `open_checkpoints`."""
    save_checkpoint(checkpoints, TRAINING_CHECKPOINT_VERSION, state, step)


def restore_training_checkpoint(checkpoints: Any, state: dict[str, Any]) -> tuple[int, Any]:
    """Returns the latest step and its state, or 0 and `state` if there is no checkpoint."""
    if checkpoints.latest is None:
        return 0, state
    with report_damage(checkpoints.directory, "choose another --output"):
        stored_state, _ = load_checkpoint(checkpoints, TRAINING_CHECKPOINT_VERSION, state)
    return checkpoints.latest.step, stored_state
