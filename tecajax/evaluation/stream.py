"""The test stream: segments of labelled images, and the order in which they are processed."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tecajax.data.image_set import ImageSet
from tecajax.runtime.prefetch import prefetch_items
from tecajax.runtime.sharding import read_sharded_batch


@dataclasses.dataclass(frozen=True)
class Segment:
    """Images that are scored together. `tags`, such as the seed, are copied to the results."""

    name: str
    severity: int
    images: ImageSet
    tags: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Block(NamedTuple):
    """A contiguous range of the stream. No batch spans two blocks.

    Attributes:
      episode: The episode's index. The state is reset wherever it changes.
      entries: For each image, the index of its segment and its index in that segment.
    """

    episode: int
    entries: np.ndarray

    @classmethod
    def from_indices(cls, episode: int, segment_index: int, indices: np.ndarray) -> Block:
        """Returns the block of the images at `indices` in the segment at `segment_index`."""
        return cls(episode, np.stack([np.full_like(indices, segment_index), indices], axis=1))


class LabelledBatch(NamedTuple):
    """A batch that is padded and sharded over the devices. `mask` is true for valid rows."""

    images: Any
    labels: Any
    mask: Any


@dataclasses.dataclass(frozen=True)
class Stream:
    """A sequence of blocks over segments.

    Attributes:
      segments: The segments that the blocks index.
      blocks: The blocks, in processing order.
      labels: The classifier's output index by class name. A negative index masks the image.
    """

    segments: Sequence[Segment]
    blocks: Sequence[Block]
    labels: Mapping[str, int]

    def __len__(self) -> int:
        return sum(len(block.entries) for block in self.blocks)

    def split_into_steps(self, batch_size: int) -> list[Block]:
        """Returns one block of at most `batch_size` images for each step."""
        return [
            Block(episode, entries[start : start + batch_size])
            for episode, entries in self.blocks
            for start in range(0, len(entries), batch_size)
        ]

    def read_batches(
        self, batch_size: int, workers: int, first_step: int = 0
    ) -> Iterator[LabelledBatch]:
        """Reads the batch of each step from index `first_step` on, with `workers` threads."""
        row_count = min(batch_size, max(len(block.entries) for block in self.blocks))

        def read_row(entry: list[int]) -> tuple[np.ndarray, int, bool]:
            images = self.segments[entry[0]].images
            image, class_name = images.read(images.names[entry[1]])
            return image, self.labels[class_name], self.labels[class_name] >= 0

        def read_batch(step: Block) -> LabelledBatch:
            images, labels, mask, _ = read_sharded_batch(read_row, step.entries.tolist(), row_count)
            return LabelledBatch(images, labels, mask)

        return prefetch_items(read_batch, self.split_into_steps(batch_size)[first_step:], workers)


def build_sequential_stream(
    episodes: Sequence[Sequence[Segment]], labels: Mapping[str, int]
) -> Stream:
    """Returns a stream with `labels` and one block for each segment of `episodes`, in order."""
    pairs = [(index, segment) for index, segments in enumerate(episodes) for segment in segments]
    blocks = [
        Block.from_indices(episode, index, np.arange(len(segment.images)))
        for index, (episode, segment) in enumerate(pairs)
    ]
    return Stream([segment for _, segment in pairs], blocks, labels)
