"""The entry point: sets glibc's allocator tunables before JAX is imported, then runs `main`."""

import os
import platform
import sys

# XLA allocates each step's temporaries as one block. glibc retains a block up to this size for
# reuse, and maps a larger one on huge pages, which cause 512 times fewer page faults. Retaining
# large blocks can double peak memory: one small allocation above a freed block prevents trimming.
MAX_RETAINED_BLOCK_SIZE = 2**26
_TUNABLES = {
    "hugetlb": 1,
    "arena_max": 1,
    "mmap_threshold": MAX_RETAINED_BLOCK_SIZE,
    "trim_threshold": 4 * MAX_RETAINED_BLOCK_SIZE,
}
ALLOCATOR_ENV = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{k}={v}" for k, v in _TUNABLES.items())}
_RESTART_ENV = {"TECAJAX_RESTARTED": "1"}  # glibc unsets GLIBC_TUNABLES in a privileged process.


def launch(*command: str) -> None:
    """Re-executes the process once, since glibc reads its tunables only at start-up.

    Args:
      command: The arguments to insert before those of the command line.
    """
    variables = ALLOCATOR_ENV | _RESTART_ENV
    if platform.libc_ver()[0] == "glibc" and not variables.keys() & os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
    from tecajax.cli.main import main

    main([*command, *sys.argv[1:]])
