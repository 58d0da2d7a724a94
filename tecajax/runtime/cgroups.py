"""Reads the memory limits of Linux control groups, in version 1 and version 2."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROCESS_DIRECTORY = Path("/proc/self")
_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")
# The `memory.stat` keys, in both versions, of the memory that the kernel cannot reclaim.
_USAGE_KEYS = (("total_rss", "total_shmem"), ("anon", "shmem"))


def read_available_memory() -> Iterator[int]:
    """Yields the bytes left under each limit of this process's cgroup and of its ancestors."""
    for directory in _find_cgroup_directories():
        statistics = dict(re.findall(r"(\w+) (\d+)", _read_text(directory / "memory.stat")))
        limits = [_read_text(directory / name).strip() for name in _LIMIT_FILES]
        # Version 1 also reports the limit of ancestors that a container cannot see.
        limits.append(statistics.get("hierarchical_memory_limit", ""))
        for limit in filter(str.isdigit, limits):
            yield max(int(limit) - _compute_usage(statistics), 0)


def _compute_usage(statistics: dict[str, str]) -> int:
    """Counts every process in the cgroup, or this process if `statistics` has no usage keys."""
    for anonymous_key, shared_key in _USAGE_KEYS:
        if anonymous_key in statistics:
            return int(statistics[anonymous_key]) + int(statistics.get(shared_key, 0))
    return psutil.Process().memory_info().rss


def _find_cgroup_directories() -> Iterator[Path]:
    """Yields the directory of this process's memory cgroup, then those of its visible ancestors."""
    cgroup_paths = {}
    membership = _read_text(PROCESS_DIRECTORY / "cgroup")
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", membership, re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for filesystem_type, root, mount_point in _read_memory_mounts():
        path = cgroup_paths.get(filesystem_type, PurePosixPath(root))
        # A container can mount its own cgroup at a root that does not match `path`.
        is_visible = path.is_relative_to(root) and ".." not in path.parts
        relative_path = path.relative_to(root) if is_visible else PurePosixPath()
        for ancestor in (relative_path, *relative_path.parents):
            yield Path(mount_point, ancestor)


def _read_memory_mounts() -> Iterator[tuple[str, str, str]]:
    """Yields the filesystem type, root and mount point of each hierarchy with memory limits."""
    for line in _read_text(PROCESS_DIRECTORY / "mountinfo").splitlines():
        mount_fields, _, filesystem_fields = (part.split(" ") for part in line.partition(" - "))
        filesystem_type, options = filesystem_fields[0], filesystem_fields[-1].split(",")
        if filesystem_type == "cgroup2" or (filesystem_type == "cgroup" and "memory" in options):
            yield filesystem_type, _unescape_path(mount_fields[3]), _unescape_path(mount_fields[4])


def _unescape_path(path: str) -> str:
    """Decodes mountinfo's octal escapes of whitespace and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_text(path: Path) -> str:
    """Returns "" for a missing or unreadable file, as on other operating systems."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
