"""Checks a job against the host's memory limits, before the operating system would kill it."""

import ctypes
import gc
import platform
from pathlib import Path
from typing import Any

import jax
import psutil

from tecajax.errors import InputError
from tecajax.runtime.cgroups import read_available_memory
from tecajax.runtime.sharding import get_local_devices

_USABLE_FRACTION = 0.85
_BATCH_COPIES_PER_WORKER = 5  # Three while it stacks a batch, and two in the prefetch buffer.
_PROCESS_MAPS_PATH = Path("/proc/self/maps")
MAX_MMAP_COUNT = 25_000  # Linux allows 65,530, and a run with ResNet-50 adds up to 5,000.


def check_program_fits(program: jax.stages.Lowered, row_count: int, description: str) -> None:
    """Compiles `program`, and raises `InputError` if it needs more memory than is free.

    The first call reuses the compilation. An accelerator raises its own error, so only a CPU is
    checked.

    Args:
      program: The lowered step.
      row_count: The step's batch size, at least 1, from which a smaller one is suggested.
      description: The subject of the error message, such as "Training".
    """
    if jax.default_backend() != "cpu":
        return
    usage: Any = program.compile().memory_analysis()
    if platform.libc_ver()[0] == "glibc":  # It retains the compiler's freed memory.
        ctypes.CDLL(None).malloc_trim(0)
    device_count = len(get_local_devices())  # `usage` describes one device.
    temporary_bytes = device_count * usage.temp_size_in_bytes
    output_bytes = device_count * usage.output_size_in_bytes
    if (required_bytes := temporary_bytes + output_bytes) > (free_bytes := get_free_memory()):
        limit = int(row_count * (_USABLE_FRACTION * free_bytes - output_bytes) / temporary_bytes)
        remedy = f"use a batch size of {limit} or less" if limit > 0 else "use a smaller model"
        raise InputError(
            f"{description} needs {required_bytes / 1e9:.1f} GB for a batch of {row_count} images, "
            f"and {free_bytes / 1e9:.1f} GB are free: {remedy}."
        )


def check_batches_fit(row_count: int, image_size: int, worker_count: int) -> None:
    """Raises `InputError` if the uint8 RGB batches that the workers buffer exceed free memory."""
    required_bytes = _BATCH_COPIES_PER_WORKER * worker_count * row_count * 3 * image_size**2
    if required_bytes > (free_bytes := get_free_memory()):
        raise InputError(
            f"Reading batches of {row_count} images of {image_size}x{image_size} pixels needs "
            f"{required_bytes / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free: lower "
            "--input-size, --batch-size or --workers."
        )


def clear_caches_near_mmap_limit() -> None:
    """Clears JAX's caches above `MAX_MMAP_COUNT` memory maps. Each CPU kernel adds several."""
    if (
        _PROCESS_MAPS_PATH.is_file()
        and _PROCESS_MAPS_PATH.read_bytes().count(b"\n") > MAX_MMAP_COUNT
    ):
        jax.clear_caches()
        gc.collect()


def get_free_memory() -> int:
    """Returns the available bytes of RAM and swap, within the limits of the process's cgroups."""
    free_bytes = psutil.virtual_memory().available + psutil.swap_memory().free
    return min([free_bytes, *read_available_memory()])
