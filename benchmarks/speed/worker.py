"""Runs one variant of one case in its own process: `python -m benchmarks.speed.worker`.

Each variant imports only its own framework, so that peak memory and start-up time are comparable.
"""

import importlib
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.cases import CASES, Case

_MIN_STEPS, _MAX_STEPS, _MIN_SECONDS = 3, 30, 3.0
_BATCH_COUNT = 4


def time_steps(case: Case, directory: Path, variant: str) -> dict[str, Any]:
    """Times the steps of `case`, suspending the process before and after.

    `variant` is a PyTorch execution mode, or a dtype of tecajax.
    """
    name = "tecajax_steps" if variant in ("float32", "bfloat16") else "pytorch.steps"
    module = importlib.import_module(f"benchmarks.speed.{name}")
    step = module.make_step(case, directory, variant)
    outputs, first_prediction_time = [step(0, case.generate_images(0))], time.time()
    batches = [case.generate_images(index) for index in range(_BATCH_COUNT)]
    seconds: list[float] = []
    module.get_gpu_peak_bytes()  # Resets PyTorch's peak, to exclude cuDNN's autotuning.
    signal.raise_signal(signal.SIGSTOP)
    for index in range(1, _MAX_STEPS + 1):
        started = time.perf_counter()
        outputs.append(step(index, batches[index % _BATCH_COUNT]))
        seconds.append(time.perf_counter() - started)
        if len(seconds) >= _MIN_STEPS and sum(seconds) >= _MIN_SECONDS:
            break
    signal.raise_signal(signal.SIGSTOP)
    return {
        "seconds": statistics.median(seconds),
        "first_prediction_time": first_prediction_time,
        "gpu_bytes": module.get_gpu_peak_bytes(),
        "outputs": np.stack(outputs[: case.checked_step_count]),
    }


def main(name: str, job: str, directory: Path) -> None:
    case = next(case for case in CASES if case.name == name)
    results: dict[str, Any]
    if job == "prepare":
        from benchmarks.speed.pytorch.steps import prepare_case

        results = {"operations": prepare_case(case, directory)}
    elif job == "rate":
        from benchmarks.speed.tecajax_steps import measure_matmul_rate

        results = {"rate": measure_matmul_rate()}
    elif case.kind == "command":
        from benchmarks.speed.pytorch.script import evaluate_directory

        results = {"outputs": evaluate_directory(case, directory, job)}
    else:
        results = time_steps(case, directory, job)
    np.savez(directory / "results.npz", **results)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
