import gc
import importlib.util
import json
import os
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from tecajax.cli.main import main
from tecajax.runtime import sharding
from tecajax.runtime.memory import clear_caches_near_mmap_limit

# The workers, and the commands that they start, share compiled programs in one temporary cache.
# It also outlasts `jax.clear_caches`. Setting JAX_COMPILATION_CACHE_DIR keeps it between runs.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="tecajax-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE_DIRECTORY.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Most of the tests' time is compilation, so the last stage, from fused operations to machine code,
# takes a quicker way. XLA_FLAGS="" gives the users' own, as CI does for some golden traces.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the workers, whose threads would spin.
# The tests of several devices need simulated ones. JAX_PLATFORMS=cuda,cpu runs the others on a GPU.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # Accelerators default to less.
gc.set_threshold(100_000)  # Tracing allocates so many objects that the default collects too often.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("timm"):
        pytest.skip("needs PyTorch and timm: install the `torch` extra")
    if item.get_closest_marker("published") and not os.environ.get("TECAJAX_DOWNLOAD"):
        pytest.skip("downloads published weights: set TECAJAX_DOWNLOAD=1")
    if item.get_closest_marker("photos") and not os.environ.get("TECAJAX_DATA"):
        pytest.skip("needs the reference photos, which cannot ship: set TECAJAX_DATA")


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    clear_caches_near_mmap_limit()


@pytest.fixture(scope="session", autouse=True)
def limit_to_one_device():
    """Makes the commands use one device, for speed, unless a test calls `use_all_devices`."""
    with pytest.MonkeyPatch.context() as patch:
        get_all_devices = sharding.get_devices
        patch.setattr(sharding, "get_devices", lambda: get_all_devices()[:1])
        yield get_all_devices


@pytest.fixture
def use_all_devices(limit_to_one_device, monkeypatch):
    """Call it, and the commands use the four simulated devices for the rest of the test."""
    return lambda: monkeypatch.setattr(sharding, "get_devices", limit_to_one_device)


@pytest.fixture(scope="session")
def data_directory():
    return Path(os.environ["TECAJAX_DATA"])


@pytest.fixture
def compilations():
    """A list that grows by one at each XLA compilation."""
    events = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_benchmark(tmp_path):
    """Runs a whole command line, and returns the runs in its results."""

    def run_command(command, output="out"):
        main([*command.split(), f"--output={output}"])
        return json.loads((tmp_path / output / "results.json").read_text())["runs"]

    return run_command


@pytest.fixture
def run_ctta(run_benchmark):
    """Runs `ctta` on 24 images at a batch of 16."""
    return lambda flags, output="out": run_benchmark(
        f"ctta --samples=24 --batch-size=16 {flags}", output
    )


@pytest.fixture
def get_error_line(capsys):
    """Runs a command that must fail, and returns its single line."""

    def run_command(command):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main(command.split())
        (line,) = capsys.readouterr().err.splitlines()
        assert caught.value.code != 0
        return line

    return run_command
