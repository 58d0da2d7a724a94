"""Runs an experiment: groups of runs that share one output directory and can resume from it."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tecajax.evaluation import record
from tecajax.evaluation.benchmark import BenchmarkFactory, ResourceCache
from tecajax.evaluation.examples import save_examples
from tecajax.evaluation.identity import build_identity
from tecajax.evaluation.legacy_outputs import check_stored_labels
from tecajax.evaluation.predictions import write_predictions
from tecajax.evaluation.results import (
    RESULTS_FILE,
    RunResult,
    format_run_title,
    read_runs,
    write_runs,
)
from tecajax.evaluation.run_config import RunConfig
from tecajax.evaluation.run_group import RunGroup, open_run_groups
from tecajax.evaluation.runner import evaluate_stream
from tecajax.evaluation.settings import BenchmarkSettings
from tecajax.evaluation.summary import summarize_run
from tecajax.runtime.hosts import check_hosts_agree
from tecajax.runtime.memory import clear_caches_near_mmap_limit
from tecajax.storage.files import (
    EXPERIMENT_FILE,
    claim_output_directory,
    release_directory_on_error,
)

BREAKDOWN_FILE, ERROR_PLOT_FILE = "breakdown.csv", "errors.png"
OUTPUT_PATTERNS = (
    *(EXPERIMENT_FILE, RESULTS_FILE, BREAKDOWN_FILE, ERROR_PLOT_FILE),
    *("predictions-*.csv", "examples-*.png", "progress-*.safetensors"),
    *("classifiers", "report"),
)
"""Glob patterns for everything that a benchmark command writes to its output directory."""


def run_experiment(
    all_settings: Sequence[BenchmarkSettings],
    open_benchmark: BenchmarkFactory,
    output_directory: Path,
    cache: ResourceCache | None = None,
    describe_experiment: Callable[[Sequence[RunGroup]], dict[str, Any]] = build_identity,
) -> list[RunResult]:
    """Validates every run, executes those that are not finished, and returns all results.

    Args:
      all_settings: The settings of each group of runs, of which there must be at least one.
      open_benchmark: The constructor of each group's benchmark.
      output_directory: A directory that is new or holds the same experiment.
      cache: The source of the models. None loads each one by its name.
      describe_experiment: The function that builds the experiment's identity.
    """
    cache = cache or ResourceCache()
    groups = open_run_groups(all_settings, open_benchmark, cache, output_directory)
    identity = describe_experiment(groups)
    check_hosts_agree(identity)
    jobs = [(group, config) for group in groups for config in group.configs]
    streams = [group.benchmark.stream for group, _ in jobs]
    check_legacy_runs = functools.partial(check_stored_labels, output_directory, streams)
    claim_output_directory(output_directory, identity, OUTPUT_PATTERNS, check_legacy_runs)

    results_file = output_directory / RESULTS_FILE
    runs = read_runs(output_directory) if results_file.exists() else []
    finished = {index for index, run in enumerate(runs) if _has_output_files(run, output_directory)}
    if finished:
        print(f"Keeping {len(finished)} finished run(s) from {results_file}.", file=sys.stderr)
    cache_file = cache.images.open_cache_file(output_directory)
    with release_directory_on_error(output_directory), cache_file:
        for index, (group, config) in enumerate(jobs):
            if index in finished:
                continue
            clear_caches_near_mmap_limit()
            progress_file = output_directory / f"progress-{index}.safetensors"
            run = _execute_run(group, config, output_directory, index, len(jobs), progress_file)
            if group.enhancer and run.enhancer and not _has_examples(runs[:index], run):
                pairs = group.benchmark.get_example_segments(output_directory)
                path = output_directory / f"examples-{index}.png"
                examples = save_examples(path, pairs, group.enhancer, streams[index].labels)
                run = dataclasses.replace(run, examples=examples)
            runs[index : index + 1] = [run]
            write_runs(output_directory, runs)
            progress_file.unlink(missing_ok=True)
    return runs


def _execute_run(
    group: RunGroup,
    config: RunConfig,
    output_directory: Path,
    index: int,
    run_count: int,
    progress_file: Path,
) -> RunResult:
    benchmark, options = group.benchmark, group.resolve_options(config)
    stream, enhancer = benchmark.stream, group.enhancer if config.uses_enhancer else None
    start = benchmark.start_run(config, options, enhancer, output_directory)
    init_state = functools.lru_cache(maxsize=1)(start.init_state)
    initial_state = init_state(0)

    title = f"{format_run_title(config.method, config.teca)} (run {index + 1} of {run_count})"
    batch_size = (
        len(stream)
        if config.spec.takes_whole_test_set
        else benchmark.resolved_settings["batch_size"]
    )
    workers = group.settings.workers
    metrics, _ = evaluate_stream(init_state, stream, batch_size, workers, progress_file, title)
    method_name = config.method.replace(":", "-")  # Windows forbids a colon in a file name.
    file_name = f"predictions-{index}-{method_name}{'-teca' if config.teca else ''}.csv"
    write_predictions(output_directory / file_name, metrics, stream)

    source_image_count = min(start.fisher_image_count, config.fisher_image_count)
    if config.spec.needs_block_statistics:
        options["source_images"] = source_image_count
    per_segment_keys = {key for tags in start.tags for key in tags}
    options = record.describe_options(initial_state) | config.describe_options(options)
    learning_rate = config.options.get("lr", group.settings.lr)
    return summarize_run(
        metrics,
        stream,
        start.tags,
        method=config.method,
        method_title=None if config.spec.is_built_in else config.spec.title,
        teca=config.teca,
        predictions=file_name,
        settings=benchmark.resolved_settings | {"method": config.method, "lr": learning_rate},
        options={key: value for key, value in options.items() if key not in per_segment_keys},
        overrides=config.describe_overrides(),
        classifier=record.describe_model(initial_state.frozen.classifier),
        enhancer=enhancer and record.describe_model(enhancer),
        **{role: record.describe_model(model) for role, model in config.auxiliary_models.items()},
        data=benchmark.data,
        preprocessing=benchmark.preprocessing,
        class_subset=benchmark.class_subset,
        fisher=record.describe_fisher(initial_state, source_image_count),
        versions=record.get_versions(),
        devices=record.describe_devices(),
    )


def _has_output_files(run: RunResult, output_directory: Path) -> bool:
    names = [run.predictions, *([run.examples.file] if run.examples else [])]
    return all((output_directory / name).is_file() for name in names)


def _has_examples(earlier_runs: Sequence[RunResult], run: RunResult) -> bool:
    """Returns whether one of `earlier_runs` saved examples for the enhancer and data of `run`."""
    return (run.enhancer, run.data) in [(r.enhancer, r.data) for r in earlier_runs if r.examples]
