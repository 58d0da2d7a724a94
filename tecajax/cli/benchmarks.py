"""`tecajax ctta`, `tecajax ptta`, `tecajax domainbed` and `tecajax tttflow`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import jax

from tecajax.cli.command import ConfigurableCommand
from tecajax.cli.hosts import HostFlags
from tecajax.data.datasets.domainbed import LAYOUTS
from tecajax.data.datasets.registry import DATASETS
from tecajax.evaluation.corrupted_benchmark import CorruptedBenchmark
from tecajax.evaluation.domainbed_benchmark import DomainBedBenchmark
from tecajax.evaluation.experiment import OUTPUT_PATTERNS, run_experiment
from tecajax.evaluation.settings import (
    CttaSettings,
    DomainBedSettings,
    PttaSettings,
    TttflowSettings,
)
from tecajax.methods.registry import METHODS
from tecajax.reporting.console import print_breakdown, print_report, print_results
from tecajax.runtime.hosts import mirror_output_directory
from tecajax.storage.files import generate_output_path


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BenchmarkCommand(HostFlags, ConfigurableCommand):
    """Runs an experiment. `runs` holds one instance per [[runs]] table and seed, if several."""

    output: Path | None = None
    """The directory for results.json, the predictions and the plot. Default: a new directory in
    results/."""
    runs: tuple[Any, ...] = ()

    benchmark_class: ClassVar[Any] = CorruptedBenchmark
    prints_breakdown: ClassVar[bool] = False

    @classmethod
    def list_choices(cls) -> dict[str, Collection[str]]:
        return {"method": METHODS, "dataset": sorted(DATASETS)}

    def run_command(self) -> None:
        output = self.output or generate_output_path(self.get_name())
        groups: Any = self.runs or [self]
        self.join_hosts()
        with mirror_output_directory(output, OUTPUT_PATTERNS) as directory:
            runs = run_experiment(groups, self.benchmark_class, directory)
        if jax.process_index() > 0:
            return
        if self.prints_breakdown:
            print_breakdown(runs, output)
        if self.runs or any(run.overrides for run in runs):
            print_report([output], output / "report")
        else:
            print_results(runs, output)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ctta(_BenchmarkCommand, CttaSettings):
    """Evaluates methods on continual test-time adaptation tasks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ptta(_BenchmarkCommand, PttaSettings):
    """Evaluates methods on a corrupted stream with temporally correlated labels."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Domainbed(_BenchmarkCommand, DomainBedSettings):
    """Fine-tunes a classifier on three domains, and evaluates methods on the fourth."""

    benchmark_class = DomainBedBenchmark

    @classmethod
    def list_choices(cls) -> dict[str, Collection[str]]:
        return {"method": METHODS, "dataset": LAYOUTS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tttflow(_BenchmarkCommand, TttflowSettings):
    """Evaluates TTTFlow, its control and its baselines, with a reset before each corruption."""

    prints_breakdown = True
