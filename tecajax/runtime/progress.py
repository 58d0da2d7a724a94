"""The progress bar of long-running jobs."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_LOG_INTERVAL_SECONDS = 30


@contextlib.contextmanager
def show_progress(total: int, completed: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `advance_progress(count, status)`. Without a terminal, it logs every 30 seconds."""
    console = Console(stderr=True, markup=False, highlight=False)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=300,
    )
    task = bar.add_task("starting", total=total, completed=completed)
    last_log_time = time.monotonic()

    def advance_progress(count: int, status: str) -> None:
        nonlocal last_log_time
        bar.update(task, advance=count, description=status)
        if bar.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            console.print(f"{bar.tasks[0].completed}/{total} {status}")
            last_log_time = time.monotonic()

    with contextlib.nullcontext() if bar.disable else bar:
        yield advance_progress
