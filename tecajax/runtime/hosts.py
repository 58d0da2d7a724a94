"""Synchronises the hosts of one job: their settings, and the files that they resume from."""

import contextlib
import importlib.metadata
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tecajax.errors import InputError


def check_hosts_agree(settings: Mapping[str, Any]) -> None:
    """Raises `InputError` on every host if any host's `settings` differ from those of host 0."""
    if jax.process_count() == 1:
        return
    versions = [package.version for package in importlib.metadata.distributions(name="tecajax")]
    text = json.dumps({**settings, "tecajax": versions[:1], "JAX": jax.__version__}, default=str)
    hosts = range(jax.process_count())
    first, *others = (json.loads(_broadcast_bytes(host, text.encode())) for host in hosts)
    for host, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise InputError(
                    f"The hosts differ: {key} is {str(first.get(key))[:64]} on host 0, and "
                    f"{str(other.get(key))[:64]} on host {host}. Give all the same flags and files."
                )


@contextlib.contextmanager
def mirror_output_directory(output: Path, patterns: Iterable[str]) -> Iterator[Path]:
    """Yields `output` on host 0, and a temporary copy of it on the other hosts.

    All hosts then resume from the same files, with or without a shared disk, and only host 0 writes
    the results.

    Args:
      output: The output directory, which need not exist.
      patterns: The glob patterns of the files and directories to copy, relative to `output`.
    """
    if jax.process_count() == 1:
        yield output
        return
    is_first_host = jax.process_index() == 0
    matches = [match for pattern in patterns for match in output.glob(pattern) if is_first_host]
    files = [path for match in matches for path in (match, *match.rglob("*")) if path.is_file()]
    names = json.dumps([path.relative_to(output).as_posix() for path in files]).encode()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in json.loads(_broadcast_bytes(0, names)):
            content = _broadcast_bytes(0, (output / name).read_bytes() if is_first_host else b"")
            if not is_first_host:
                Path(temporary_directory, name).parent.mkdir(parents=True, exist_ok=True)
                Path(temporary_directory, name).write_bytes(content)
        yield output if is_first_host else Path(temporary_directory)


def _broadcast_bytes(host: int, content: bytes) -> bytes:
    """Returns the `content` of the process with index `host`, on every host."""
    is_source = jax.process_index() == host
    size = int(multihost_utils.broadcast_one_to_all(np.uint32(len(content)), is_source))
    # Each distinct length causes a compilation, so pad to a power of two.
    padded = (content if is_source else b"").ljust(max(1 << size.bit_length(), 2**16))
    words = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint32), is_source)
    return words.tobytes()[:size]
