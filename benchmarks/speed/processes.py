"""Runs one variant of some cases, each in a new process, and measures them one at a time."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.speed.cases import Case
from tecajax.cli.launch import ALLOCATOR_ENV


class Measurement(NamedTuple):
    """The result of one variant of one case: a PyTorch execution mode, or a dtype of tecajax.

    Attributes:
      seconds: The time per step, or for a whole command, from its start to its exit.
      first_seconds: The time from process start to the first prediction, if the case ran alone.
      peak_bytes: The peak resident memory on a CPU, or the peak device memory on a GPU.
      outputs: The values that must agree between variants.
    """

    seconds: float
    first_seconds: float | None
    peak_bytes: int
    outputs: np.ndarray


class Process:
    """A Python process that can suspend itself. It inherits no allocator settings."""

    def __init__(self, arguments: list[Any], environment: Mapping[str, str]) -> None:
        inherited = {key: value for key, value in os.environ.items() if key not in ALLOCATOR_ENV}
        self.started, self.seconds, self.peak_bytes = time.time(), 0.0, 0
        self._child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**inherited, **environment},
            stdout=subprocess.DEVNULL,
        )

    @property
    def has_failed(self) -> bool:
        return bool(self._child.returncode)

    def resume(self) -> None:
        if self._child.returncode is None:
            os.kill(self._child.pid, signal.SIGCONT)

    def wait(self) -> None:
        """Blocks until the process is suspended or exits."""
        if self._child.returncode is None:
            _, status, usage = os.wait4(self._child.pid, os.WUNTRACED)
            self.seconds, self.peak_bytes = time.time() - self.started, 1024 * usage.ru_maxrss
            if not os.WIFSTOPPED(status):
                self._child.returncode = os.waitstatus_to_exitcode(status)


def run_workers(
    directories: Mapping[Case, Path], job: str, environment: Mapping[str, str]
) -> dict[Case, dict[str, Any]]:
    """Returns the results of successful workers, which warm up together and are timed serially."""
    workers = {
        case: Process(["-m", "benchmarks.speed.worker", case.name, job, directory], environment)
        for case, directory in directories.items()
    }
    for worker in workers.values():
        worker.wait()
    for worker in workers.values():
        worker.resume()
        worker.wait()
    for worker in workers.values():
        worker.resume()
    results = {}
    for case, worker in workers.items():
        worker.wait()
        if not worker.has_failed:
            with np.load(directories[case] / "results.npz") as saved:
                results[case] = {"process": worker, **saved}
    return results


def measure_workers(
    directories: Mapping[Case, Path], variant: str, environment: Mapping[str, str]
) -> dict[Case, Measurement]:
    def to_measurement(process: Process, outputs: np.ndarray, **timings: Any) -> Measurement:
        if not timings:
            return Measurement(process.seconds, None, process.peak_bytes, outputs)
        first = (
            float(timings["first_prediction_time"]) - process.started
            if len(directories) == 1
            else None
        )
        peak = int(timings["gpu_bytes"]) or process.peak_bytes
        return Measurement(float(timings["seconds"]), first, peak, outputs)

    results = run_workers(directories, variant, environment)
    return {case: to_measurement(**result) for case, result in results.items()}
