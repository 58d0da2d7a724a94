"""Adapts over a stream, and scores each prediction before the update that it contributes to."""

import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from tecajax.core.adaptation import State, adapt_step, lower_step
from tecajax.core.collapse import CollapseWatch
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.stream import Block, LabelledBatch, Stream
from tecajax.method import Method
from tecajax.runtime.memory import check_program_fits
from tecajax.runtime.progress import show_progress
from tecajax.runtime.sharding import gather_to_host, replicate_tree
from tecajax.storage.progress_files import load_progress, resume_state, save_progress

SECONDS_BETWEEN_CHECKPOINTS = 120.0


def evaluate_stream(
    init_state: Callable[[int], State],
    stream: Stream,
    batch_size: int,
    workers: int,
    progress_file: Path,
    title: str,
    after_step: Callable[[State, LabelledBatch, Block], None] | None = None,
) -> tuple[ImageMetrics, State]:
    """Returns the per-image metrics and the final state.

    Args:
      init_state: A function from an episode's index to its initial state.
      stream: The images, of which there must be at least one.
      batch_size: The maximum number of images per step, at least 1.
      workers: The number of threads that read batches, at least 1.
      progress_file: The run resumes from this file if it exists, and writes it periodically.
      title: The run's name in the progress bar and in error messages.
      after_step: A function that is called with each step's new state, batch and block.
    """
    steps = stream.split_into_steps(batch_size)
    first_step, stored = load_progress(progress_file) if progress_file.exists() else (0, {})
    metrics = ImageMetrics.from_arrays(stored, stream)
    offsets = np.cumsum([0, *(len(step.entries) for step in steps)])
    episode = steps[max(first_step - 1, 0)].episode
    state = init_state(episode)
    state = replicate_tree(resume_state(state, stored) if first_step else state)
    watch = CollapseWatch(state.frozen.classifier, gather_to_host)

    checkpoint_time = previous_end_time = time.perf_counter()
    with show_progress(len(stream), int(offsets[first_step])) as advance:
        batches = stream.read_batches(batch_size, workers, first_step)
        for index, batch in enumerate(batches, first_step):
            if steps[index].episode != episode:
                episode = steps[index].episode
                state = replicate_tree(init_state(episode))
                watch = CollapseWatch(state.frozen.classifier, gather_to_host)
            if index == first_step:
                lowered = lower_step(state, batch.images, batch.mask)
                check_program_fits(lowered, len(batch.mask), title)
            start_time = time.perf_counter()
            state, info = jax.block_until_ready(adapt_step(state, batch.images, batch.mask))
            end_time, rows = time.perf_counter(), slice(offsets[index], offsets[index + 1])

            info, labels = gather_to_host((info, batch.labels))
            labels = labels[: len(steps[index].entries)]
            metrics.record_step(rows, info, labels)
            is_collapsed = not _is_source(state) and watch(batch.images, info)
            metrics.collapsed[rows] = is_collapsed
            metrics.seconds[rows] = (end_time - previous_end_time) / len(labels)
            if index > first_step:  # The first step includes compilation.
                metrics.step_seconds[rows] = (end_time - start_time) / len(labels)
            previous_end_time = end_time
            state = replicate_tree(state)
            if after_step:
                after_step(state, batch, steps[index])
            if end_time - checkpoint_time > SECONDS_BETWEEN_CHECKPOINTS:
                save_progress(progress_file, index + 1, state, metrics.to_arrays())
                checkpoint_time = end_time

            error = 100 * np.mean(metrics.prediction[rows] != labels)
            segment = stream.segments[metrics.segment[rows.stop - 1]]
            status = f"{title}: {segment.name}, batch error {error:.0f}%" if segment.name else title
            advance(len(labels), status + (", collapsed" if is_collapsed else ""))
    return metrics, state


def _is_source(state: State) -> bool:
    return type(state.method) is Method and state.method.statistics == "stored"
