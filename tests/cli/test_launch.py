import json
import os
import platform
import subprocess
import sys

import pytest

from tecajax.cli.launch import MAX_RETAINED_BLOCK_SIZE

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

# Replaces `main`, so it runs after `launch`. Pages are never touched, so no memory is used.
MEASURE_ALLOCATOR = """
import ctypes, json, sys, threading, types
from tecajax.cli.launch import MAX_RETAINED_BLOCK_SIZE, launch

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]

def measure_retained_bytes(block_size, is_interleaved):
    initial_break = libc.sbrk(0)
    for _ in range(4):
        block = libc.malloc(block_size)
        if is_interleaved:
            libc.malloc(2**18)
        libc.free(block)
        if is_interleaved:
            libc.malloc(2**22)
    return libc.sbrk(0) - initial_break

def measure_allocator():
    large = measure_retained_bytes(MAX_RETAINED_BLOCK_SIZE + 2**27, True)
    small = measure_retained_bytes(MAX_RETAINED_BLOCK_SIZE * 3 // 4, False)
    print(json.dumps({"large": large, "small": small}))

def main(arguments):
    thread = threading.Thread(target=measure_allocator)  # XLA allocates in worker threads.
    thread.start()
    thread.join()

sys.modules["tecajax.cli.main"] = types.SimpleNamespace(main=main)
launch()
"""
LOG_STARTS = """
import os, sys, types
from tecajax.cli.launch import launch

print(os.environ.get("GLIBC_TUNABLES"), "jax" in sys.modules, flush=True)
sys.modules["tecajax.cli.main"] = types.SimpleNamespace(main=lambda arguments: print("main"))
launch()
"""


def run_script(script, tunables=None):
    environment = dict(os.environ)
    for name in ("GLIBC_TUNABLES", "TECAJAX_RESTARTED"):
        environment.pop(name, None)
    environment |= {"GLIBC_TUNABLES": tunables} if tunables else {}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_launch_retains_small_blocks_and_releases_large_blocks():
    retained_bytes = json.loads(run_script(MEASURE_ALLOCATOR))
    # The interleaved allocations total 0.27 of the limit, and one large block is 3 times the limit.
    assert retained_bytes["large"] < 0.5 * MAX_RETAINED_BLOCK_SIZE
    # glibc's default unmaps every freed block over 32 MiB.
    assert retained_bytes["small"] > 0.5 * MAX_RETAINED_BLOCK_SIZE


def test_launch_restarts_once_with_huge_pages_before_importing_jax():
    first_start, second_start, last_line = run_script(LOG_STARTS).splitlines()
    tunables, is_jax_imported = second_start.split()
    assert first_start == "None False" and is_jax_imported == "False" and last_line == "main"
    # The effect of this tunable depends on the kernel's configuration, so it is not measured.
    assert "glibc.malloc.hugetlb=1" in tunables.split(":")


def test_launch_keeps_user_tunables():
    output = run_script(LOG_STARTS, "glibc.malloc.arena_max=2")
    assert output.splitlines() == ["glibc.malloc.arena_max=2 False", "main"]
