"""Lists the image files below a directory, each one once, without tecajax's own outputs."""

import collections
import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tecajax.data.image_formats import is_image_file
from tecajax.errors import InputError
from tecajax.storage.files import EXPERIMENT_FILE, read_experiment

_SYSTEM_DIRECTORIES = (
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
_PLOT_PATTERNS = ("errors.png", "examples-*.png")


def require_directory(directory: Path, remedy: str = "check the path") -> Path:
    """Returns `directory`, or raises an `InputError` that ends with `remedy` if it is absent."""
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}: {remedy}.")
    return directory


def resolve_dataset_root(directory: Path, dataset_name: str) -> Path:
    """Returns the subdirectory `dataset_name` of `directory` if it exists, else `directory`."""
    subdirectory = require_directory(directory) / dataset_name
    return subdirectory if subdirectory.is_dir() else directory


def find_image_files(root: Path) -> list[str]:
    """Returns POSIX paths relative to `root`, in lexicographic order.

    A file or directory that symbolic links make reachable by several paths is listed under the one
    with the fewest links. A broken link with an image suffix is listed, and fails to decode.
    """
    real_root = os.path.realpath(require_directory(root))
    names: list[str] = []
    visited = {real_root}
    # Each item has a directory entry, its name below `root`, and its parent's resolved path.
    pending = collections.deque(
        (entry, entry.name, real_root) for entry in _scan_directory(root, ())
    )
    links: collections.deque[tuple[os.DirEntry[str], str, str]] = collections.deque()
    while pending or links:
        if pending:
            entry, name, real_parent = item = pending.pop()
            if entry.is_symlink() or entry.is_junction():
                links.appendleft(item)
                continue
            real_path = f"{real_parent}{os.sep}{entry.name}"
        else:
            entry, name, real_parent = links.popleft()
            real_path = os.path.realpath(entry)
            if any(Path(path).is_relative_to(real_path) for path in (real_parent, real_root)):
                continue
        if real_path in visited:
            continue
        visited.add(real_path)
        path = Path(entry)
        if path.is_dir() if entry.is_symlink() else entry.is_dir():
            children = _scan_directory(path, _get_output_patterns(path))
            pending.extend((child, f"{name}/{child.name}", real_path) for child in children)
        elif (path.is_file() or not path.exists()) and is_image_file(path):  # A pipe would block.
            names.append(name)
    return sorted(names)


def list_class_directories(root: Path) -> set[str]:
    """Returns the names of the subdirectories, without outputs and without aliases of others."""
    real_root = root.resolve()
    names: dict[Path, str] = {}
    for path in sorted(map(Path, _scan_directory(root, ())), key=Path.is_symlink):
        if path.is_dir() and not real_root.is_relative_to(path.resolve()):
            names.setdefault(path.resolve(), path.name)
    return {name for path, name in names.items() if not _has_only_outputs(path)}


def check_output_directory(output_directory: Path, root: Path, names: Iterable[str]) -> None:
    """Rejects an output directory that contains any of the input images `names` below `root`."""
    real_output, real_root = output_directory.resolve(), root.resolve()
    if real_root.is_relative_to(real_output):
        # Release 0.7.0 accepted this layout, and its experiments must still resume.
        has_input = _read_own_experiment(output_directory) is None
    else:
        parents = {name.rpartition("/")[0] for name in names} if real_output.is_dir() else ()
        has_input = any((root / p).resolve().is_relative_to(real_output) for p in parents)
    if has_input:
        raise InputError(
            f"--output {output_directory} holds input images of {root}: choose another directory."
        )


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Orders runs of digits by value.

    Example:
      >>> sorted(["frame10", "frame2"], key=get_natural_sort_key)
      ['frame2', 'frame10']
    """
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name), name


def _scan_directory(directory: Path, excluded_patterns: Sequence[str]) -> list[os.DirEntry[str]]:
    """Returns the entries that are neither hidden nor excluded, sorted by name."""
    with os.scandir(directory) as entries:
        return [
            entry
            for entry in sorted(entries, key=lambda entry: entry.name)
            if not entry.name.startswith(".")
            and entry.name not in _SYSTEM_DIRECTORIES
            and not any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in excluded_patterns)
        ]


def _get_output_patterns(directory: Path) -> Sequence[str]:
    """Returns the patterns of the images that a command has written to this directory."""
    experiment = _read_own_experiment(directory)
    if experiment is None:
        return ()
    if experiment.get("task") in ("corrupt", "report"):
        return ("*",)
    return ("images",) if experiment.get("command") == "enhance" else _PLOT_PATTERNS


def _has_only_outputs(directory: Path) -> bool:
    """Matches an output directory, and a parent of only such directories, such as results/."""
    if _read_own_experiment(directory) is not None:
        return True
    children = (path for path in directory.iterdir() if not path.name.startswith("."))
    are_outputs = (_read_own_experiment(path) is not None for path in children)
    return next(are_outputs, False) and all(are_outputs)


def _read_own_experiment(directory: Path) -> dict[str, object] | None:
    """Returns `None` also if the experiment file belongs to another program."""
    if not (directory / EXPERIMENT_FILE).is_file():
        return None
    try:
        experiment = read_experiment(directory)
    except InputError, KeyError:
        return None
    is_own = isinstance(experiment, dict) and experiment.keys() & {"task", "command"}
    return experiment if is_own else None
