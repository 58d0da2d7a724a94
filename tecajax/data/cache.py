"""Caches preprocessed images on disk, so that the runs of one experiment decode each once."""

import collections
import contextlib
import dataclasses
import math
import shutil
import tempfile
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from tecajax.data.image_set import Example, ImageSet


class ImageCache:
    """Caches the image sets whose key has a total use count of at least 2."""

    def __init__(self) -> None:
        self._use_counts: collections.Counter[Hashable] = collections.Counter()
        self._indices: dict[Hashable, dict[str, tuple[int, tuple[int, ...], str]]] = {}
        self._file: IO[bytes] | None = None
        self._size = self._max_size = 0
        self._lock = threading.Lock()

    def share_images(self, key: Hashable, images: ImageSet, use_count: int) -> ImageSet:
        """Returns `images` with a reader that uses the cache while its file is open.

        Args:
          key: Identifies the pixels. Sets with equal keys must have equal images.
          images: The set to cache.
          use_count: The number of passes that the caller will make over the set, at least 1.
        """
        self._use_counts[key] += use_count
        index = self._indices.setdefault(key, {})

        def read_example(name: str) -> Example:
            if self._file is None or self._use_counts[key] < 2:
                return images.read(name)
            if name in index:
                offset, shape, class_name = index[name]
                with self._lock:
                    self._file.seek(offset)
                    data = self._file.read(math.prod(shape))
                return Example(np.frombuffer(data, np.uint8).reshape(shape), class_name)
            image, class_name = images.read(name)
            with self._lock:
                if self._size + image.size <= self._max_size:
                    self._file.seek(self._size)
                    self._file.write(image.tobytes())
                    index[name] = (self._size, image.shape, class_name)
                    self._size += image.size
            return Example(image, class_name)

        return dataclasses.replace(images, read=read_example)

    @contextlib.contextmanager
    def open_cache_file(self, directory: Path) -> Iterator[None]:
        """Opens a temporary file in `directory`, limited to half of the free disk space."""
        self._max_size = shutil.disk_usage(directory).free // 2
        with tempfile.TemporaryFile(dir=directory) as self._file:
            try:
                yield
            finally:
                self._file = None
