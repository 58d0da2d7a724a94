"""Reads the source images of a Fisher estimate or of block statistics."""

from collections.abc import Iterator, Sequence

from tecajax.core.fisher import MaskedBatch
from tecajax.data.image_set import ImageSet
from tecajax.runtime.prefetch import prefetch_items
from tecajax.runtime.progress import show_progress
from tecajax.runtime.sharding import read_sharded_batch


def read_source_batches(source: ImageSet, batch_size: int, workers: int) -> Iterator[MaskedBatch]:
    """Yields the images of `source` in padded, sharded batches, and shows the progress."""
    size = min(batch_size, len(source))
    chunks = [source.names[start : start + size] for start in range(0, len(source), size)]

    def read_batch(names: Sequence[str]) -> MaskedBatch:
        return MaskedBatch(*read_sharded_batch(lambda name: [source.read(name).image], names, size))

    with show_progress(len(source)) as advance:
        for names, batch in zip(chunks, prefetch_items(read_batch, chunks, workers), strict=True):
            yield batch
            advance(len(names), "Source images")
