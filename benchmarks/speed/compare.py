"""Measures each variant of each case, and checks that their outputs agree."""

import fnmatch
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.speed.cases import CASES, COMMAND_IMAGE_COUNT, Case
from benchmarks.speed.command import measure_command, write_photos
from benchmarks.speed.processes import Measurement, measure_workers, run_workers
from benchmarks.speed.table import HEADER, Row, format_row, format_summary
from tecajax.cli.launch import ALLOCATOR_ENV

# The maximum error relative to the largest output, and the fraction of images that must be within
# it. At reduced precision, a near tie in TECA's switch can select the other branch for an image.
_TOLERANCES = {"float32": (1e-3, 1.0), "tf32": (0.03, 0.75), "bfloat16": (0.25, 0.75)}
_CPU_ENV = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_GPU_ENV = {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def compare_cases(
    patterns: Sequence[str],
    *,
    same_allocator: bool,
    dtype: str,
    gpu: bool,
    tf32: bool,
    group_size: int,
    quick: bool,
    cache_directory: Path | None,
) -> None:
    """Times tecajax and PyTorch on the same random weights and images, and prints the table.

    Args:
      patterns: Shell-style patterns of case names. An empty sequence selects every case.
      same_allocator: Whether PyTorch also runs with the commands' allocator settings.
      dtype: The compute type of tecajax, "float32" or "bfloat16".
      gpu: Whether both implementations run on the first NVIDIA GPU.
      tf32: Whether both implementations multiply float32 in TF32 on a GPU.
      group_size: The number of cases that start and compile concurrently, 1 or more.
      quick: Whether to run only eager PyTorch, and tecajax with the commands' allocator settings.
      cache_directory: The directory that keeps weights and compilations between runs, or `None`.
    """
    for pattern in patterns:
        if not fnmatch.filter([case.name for case in CASES], pattern):
            raise SystemExit(f"No case is named {pattern}: --list shows the names.")
    selected = [c for c in CASES if any(fnmatch.fnmatch(c.name, p) for p in patterns or ["*"])]

    tf32 = tf32 and gpu
    os.environ.update(_GPU_ENV if gpu else _CPU_ENV)
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "default" if tf32 or not gpu else "highest"
    rate = _measure_matmul_rate(selected[0])
    print(f"A large matrix product runs at {rate / 1e9:,.0f} GFLOP/s.\n\n{HEADER}", flush=True)
    rows = []
    for group in _group_cases(selected, max(group_size, 1)):
        with tempfile.TemporaryDirectory() as temporary:
            root = cache_directory or Path(temporary)
            for row in _compare_group(group, root, dtype, tf32, same_allocator, quick):
                rows.append(row)
                print(format_row(row, rate), flush=True)
    if failed := [case.name for case in selected if case not in {row.case for row in rows}]:
        raise SystemExit(f"These cases failed, or their outputs disagreed: {', '.join(failed)}.")
    print(format_summary(rows))


def _measure_matmul_rate(case: Case) -> float:
    with tempfile.TemporaryDirectory() as temporary:
        results = run_workers({case: Path(temporary)}, "rate", ALLOCATOR_ENV)
    if not results:
        raise SystemExit("JAX could not use this device: see its message above.")
    return float(results[case]["rate"])


def _group_cases(cases: Sequence[Case], group_size: int) -> list[Sequence[Case]]:
    """A whole command is timed from its start, so it runs alone."""
    steps = [case for case in cases if case.kind != "command"]
    groups: list[Sequence[Case]] = [
        steps[i : i + group_size] for i in range(0, len(steps), group_size)
    ]
    return groups + [[case] for case in cases if case.kind == "command"]


def _compare_group(
    cases: Sequence[Case], root: Path, dtype: str, tf32: bool, same_allocator: bool, quick: bool
) -> Iterator[Row]:
    """Drops a case as soon as one of its variants fails or disagrees with eager PyTorch."""
    directories = {case: root / case.name for case in cases}
    prepared, is_cache_empty = _prepare_cases(directories), not (root / "compilations").exists()
    measure_tecajax: Callable[..., dict[Case, Measurement]] = measure_workers
    batch_count = 1.0
    if cases[0].kind == "command":
        measure_tecajax, batch_count = measure_command, COMMAND_IMAGE_COUNT / cases[0].batch_size
    pytorch_env = ALLOCATOR_ENV if same_allocator else {}
    cache_env = {  # The commands' cache settings, in the run's directory.
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(root / "compilations"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
    }
    eager = measure_workers({case: directories[case] for case in prepared}, "eager", pytorch_env)
    directories = {case: directories[case] for case in eager}

    def check_outputs(
        variant: str, results: dict[Case, Measurement], dtype: str
    ) -> dict[Case, Measurement]:
        tolerance, quantile = _TOLERANCES["tf32" if tf32 and dtype == "float32" else dtype]
        for case in list(directories):
            error, seconds = np.inf, np.nan
            if case in results:
                error = _compute_relative_error(
                    results[case].outputs, eager[case].outputs, quantile
                )
                seconds = results[case].seconds
            print(
                f"{case.name}, {variant}: {seconds:.4g} s, {error:.0e} from eager", file=sys.stderr
            )
            has_other_enhancer = case.kind == "fast" and variant in ("library", "command")
            if not error < (np.inf if has_other_enhancer else tolerance):
                del directories[case]
        return results

    def measure_tuned(variant: str, mode: str) -> dict[Case, Measurement]:
        if quick:
            return {}
        return check_outputs(variant, measure_workers(directories, mode, pytorch_env), "float32")

    library = {}
    if not quick:
        library = check_outputs("library", measure_tecajax(directories, dtype, cache_env), dtype)
    channels_last = measure_tuned("channels-last", "channels_last")
    command = check_outputs(
        "command", measure_tecajax(directories, dtype, cache_env | ALLOCATOR_ENV), dtype
    )
    compiled = measure_tuned("torch.compile", "compiled")
    if not is_cache_empty:
        library = {case: result._replace(first_seconds=None) for case, result in library.items()}
    if quick:  # No earlier variant has filled the cache.
        command = {case: result._replace(first_seconds=None) for case, result in command.items()}
    for case in directories:
        candidates = [results[case] for results in (channels_last, compiled) if results]
        tuned = min(candidates, key=lambda result: result.seconds, default=None)
        operations = prepared[case] * batch_count
        yield Row(case, operations, eager[case], tuned, library.get(case), command[case])


def _prepare_cases(directories: Mapping[Case, Path]) -> dict[Case, float]:
    """Writes the inputs that are missing. Returns each prepared case's operation count."""
    paths = {case: directory / "operations.txt" for case, directory in directories.items()}
    missing = {case: directories[case] for case, path in paths.items() if not path.exists()}
    for directory in missing.values():
        directory.mkdir(parents=True, exist_ok=True)
    for case, result in run_workers(missing, "prepare", ALLOCATOR_ENV).items():
        if case.kind == "command":
            write_photos(directories[case])
        paths[case].write_text(str(result["operations"]))
    return {case: float(path.read_text()) for case, path in paths.items() if path.exists()}


def _compute_relative_error(outputs: np.ndarray, expected: np.ndarray, quantile: float) -> float:
    """Returns a quantile of the per-row errors, relative to the largest expected value."""
    return float(np.quantile(np.abs(outputs - expected).max(-1), quantile) / np.abs(expected).max())
