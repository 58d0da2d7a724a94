"""Enables JAX's persistent compilation cache for the commands; the library changes no setting."""

import os

import jax
import platformdirs

_MAX_CACHE_BYTES = 2**30  # JAX evicts the least recently used programs.
_MIN_COMPILE_SECONDS = 0.2  # Faster compilations are not cached.


def enable_compilation_cache() -> None:
    """Does nothing if the user has configured or disabled the cache."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    directory = platformdirs.user_cache_path("tecajax") / "compilations"
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if os.access(ancestor, os.W_OK):  # A container's home is often read-only.
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
