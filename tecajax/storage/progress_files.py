"""The file from which an interrupted run resumes: its state and its metrics so far."""

from pathlib import Path

import numpy as np

from tecajax.core.adaptation import State
from tecajax.storage.checkpoints import load_checkpoint, save_checkpoint
from tecajax.storage.formats import PROGRESS_VERSION, report_damage
from tecajax.storage.migrations import migrate_state
from tecajax.storage.states import get_state_arrays, replace_state_arrays

Arrays = dict[str, np.ndarray]


def save_progress(path: Path, steps_done: int, state: State, metrics: Arrays) -> None:
    """Writes `state` and `metrics` atomically to the safetensors file at `path`."""
    arrays = get_state_arrays(state) | metrics
    save_checkpoint(path, PROGRESS_VERSION, arrays, steps_done=steps_done)


def load_progress(path: Path) -> tuple[int, Arrays]:
    """Returns the number of completed steps, and the metrics together with the state's arrays."""
    with report_damage(path, "delete it to restart that run"):
        arrays, metadata = load_checkpoint(path, PROGRESS_VERSION)
        return metadata["steps_done"], arrays


def resume_state(initial_state: State, arrays: Arrays) -> State:
    """Returns `initial_state` with the stored `arrays`.

    A file of version 1 may lack the key, the averages and the arrays that `find_added_names` lists.
    They keep their values in `initial_state`.
    """
    return migrate_state(replace_state_arrays(initial_state, arrays), arrays)
