import collections
import shutil
import types

import numpy as np
import pytest

from tecajax.data.cache import ImageCache
from tecajax.data.image_set import from_arrays
from tecajax.runtime.prefetch import prefetch_items

IMAGES = np.random.default_rng(0).integers(256, size=(40, 4, 5, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("use_count", "capacity", "decode_count"), [(2, 40, 40), (2, 10, 70), (1, 40, 80)]
)
def test_sets_used_twice_are_cached_up_to_the_size_limit(
    use_count, capacity, decode_count, tmp_path, monkeypatch
):
    free = types.SimpleNamespace(free=2 * capacity * IMAGES[0].size)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: free)
    reads, cache = collections.deque(), ImageCache()
    uncached = from_arrays("rows", IMAGES, np.arange(40) % 3, 3)
    shared = cache.share_images(
        "key", uncached.map(lambda image, name: reads.append(name) or image), use_count
    )
    other = cache.share_images("other", uncached.map(lambda image, name: ~image), 2)
    with cache.open_cache_file(tmp_path):
        for _ in range(2):
            images, classes = zip(*prefetch_items(shared.read, shared.names, 4), strict=True)
            np.testing.assert_array_equal(images, IMAGES)
            assert list(classes) == list(map(uncached.get_class_name, uncached.names))
        np.testing.assert_array_equal(other.read("0").image, ~IMAGES[0])
    assert len(reads) == decode_count and not list(tmp_path.iterdir())
