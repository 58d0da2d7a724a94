"""Atomic writes, versioned JSON files, and output directories that one experiment owns."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tecajax.errors import InputError
from tecajax.storage.formats import EXPERIMENT_VERSION, check_version, report_damage

EXPERIMENT_FILE = "experiment.json"


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves either the old file or the complete new one, even if the process is killed."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=1, default=str) + "\n").encode())


def read_json(path: Path, max_version: int) -> dict[str, Any]:
    """Reads a JSON object whose "version" must not exceed `max_version`."""
    content = path.read_bytes()
    with report_damage(path, "choose another directory"):
        stored = json.loads(content)
        check_version(path, stored["version"], max_version)
    return stored


def read_experiment(directory: Path) -> dict[str, Any] | None:
    """Returns the description of the experiment that wrote `directory`, or `None`."""
    path = directory / EXPERIMENT_FILE
    return read_json(path, EXPERIMENT_VERSION)["experiment"] if path.is_file() else None


def generate_output_path(command: str) -> Path:
    """Returns a timestamped path for `command` in results/ that does not exist yet."""
    stem = time.strftime(f"results/{command}-%Y%m%d-%H%M%S")
    paths = (Path(stem + (f"-{index}" if index else "")) for index in itertools.count())
    return next(path for path in paths if not path.exists())


def claim_output_directory(
    directory: Path,
    experiment: Mapping[str, Any],
    output_patterns: Iterable[str],
    migrate: Callable[[], None] = lambda: None,
) -> None:
    """Reserves a directory for one experiment. Only that experiment may reuse it.

    Args:
      directory: The output directory, which is created if it does not exist.
      experiment: Every setting that determines the results, as JSON values.
      output_patterns: Glob patterns of the files to write, which must not exist when it is claimed.
      migrate: Called if an earlier release stored this experiment with fewer keys. The missing keys
        are then stored, so that later changes to them are detected.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--output {directory} is a file: give a directory.")
    expected, stored = json.loads(json.dumps(experiment, default=str)), read_experiment(directory)
    if stored is None:
        conflicts = (path for pattern in output_patterns for path in directory.glob(pattern))
        if conflict := next(conflicts, None):
            raise InputError(
                f"{conflict} exists and would be overwritten: choose another --output."
            )
        directory.mkdir(parents=True, exist_ok=True)
    elif changed_keys := [key for key, value in stored.items() if expected.get(key) != value]:
        key = changed_keys[0]
        raise InputError(
            f"{directory} holds another experiment, whose {key} is {str(stored[key])[:64]}, not "
            f"{str(expected.get(key))[:64]}: choose another --output."
        )
    elif expected.keys() <= stored.keys():
        return
    else:
        migrate()
    write_json(directory / EXPERIMENT_FILE, {"version": EXPERIMENT_VERSION, "experiment": expected})


@contextlib.contextmanager
def release_directory_on_error(directory: Path) -> Iterator[None]:
    """Unclaims `directory` if an `InputError` is raised before any output is written."""
    try:
        yield
    except InputError:
        if set(directory.iterdir()) == {directory / EXPERIMENT_FILE}:
            (directory / EXPERIMENT_FILE).unlink()
        raise
