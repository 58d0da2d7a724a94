"""The compilation cache, and the memory limits of the commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tecajax.evaluation import runner
from tecajax.runtime import memory

COUNT_HITS = """
import jax
from tecajax.cli.main import main

events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
main("ctta --method=tent --samples=8 --corruptions=fog".split())
print(sum(event.endswith("cache_hits") for event in events))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_second_command_hits_the_compilation_cache(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    options = {"env": environment | {"XDG_CACHE_HOME": str(tmp_path)}, "check": True, "text": True}
    command = [sys.executable, "-c", COUNT_HITS]
    first, second = (subprocess.run(command, capture_output=True, **options) for _ in range(2))
    assert int(first.stdout.split()[-1]) == 0 < int(second.stdout.split()[-1])
    assert first.stdout.splitlines()[:5] == second.stdout.splitlines()[:5]
    assert list(tmp_path.glob("tecajax/compilations/jit__adapt*"))


def test_oversized_batch_error_suggests_a_size_that_fits(
    get_error_line, run_benchmark, monkeypatch
):
    monkeypatch.setattr(memory, "get_free_memory", lambda: 10**7)
    command = "ctta --samples=200 --corruptions=clean"
    assert "The Fisher estimate needs" in get_error_line(f"{command} --method=eata")
    assert "Training needs" in get_error_line(
        "train-classifier --dataset=demo --architecture=resnet8 --output=m"
    )
    line = get_error_line(f"{command} --method=tent --output=out")
    size = re.search(r"Tent .* a batch of 200 images.* batch size of (\d+) or less", line)[1]
    assert run_benchmark(f"{command} --method=tent --batch-size={size}")


def test_memory_check_does_not_recompile_the_step(run_ctta, compilations, tiny_model_path):
    run_ctta(f"--method=bn_adapt --corruptions=clean --batch-size=13 --model={tiny_model_path}")
    assert [details["fun_name"] for details in compilations].count("jit(_adapt_batch)") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="about Linux's limit on memory maps")
def test_compiled_programs_are_released_near_the_mmap_limit(run_ctta, monkeypatch):
    def count_mappings_after(method):
        run_ctta(f"--method={method} --corruptions=clean", method)
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    count_after_tent = count_mappings_after("tent")
    monkeypatch.setattr(memory, "MAX_MMAP_COUNT", 0)
    assert count_mappings_after("source") < count_after_tent


def test_device_out_of_memory_error_is_one_line(get_error_line, monkeypatch):
    def raise_resource_exhausted(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nBuffers: ...")

    monkeypatch.setattr(runner, "adapt_step", raise_resource_exhausted)
    assert "lower --batch-size" in get_error_line("ctta --method=source --samples=4")
