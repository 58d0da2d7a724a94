"""Produces items in order on worker threads, ahead of their use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import grain


def prefetch_items[Job, Item](
    produce_item: Callable[[Job], Item], jobs: Sequence[Job], workers: int
) -> Iterator[Item]:
    """Yields `produce_item(job)` for each job, buffering at most `2 * workers` items."""
    if not jobs:
        return
    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
    dataset = grain.MapDataset.source(jobs).map(produce_item).to_iter_dataset(options)
    with closing(iter(dataset)) as items:
        yield from items
