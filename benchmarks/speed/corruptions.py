"""Times the 15 standard corruptions against the imagecorruptions-imaug package."""

import time
from pathlib import Path

import numpy as np


def compare_corruptions(data_dir: Path, samples: int, severity: int) -> None:
    """Alternates both on the same 224×224 photos. tecajax's time includes the final JPEG encoding.

    Args:
      data_dir: The directory of the photos.
      samples: The number of timed photos, 1 or more, after one for warm-up.
      severity: The corruption severity, from 1 to 5.
    """
    # Imported here, since the other benchmark's workers inherit this process's peak memory.
    import imagecorruptions

    from tecajax.data.corruptions import STANDARD, Corruptor
    from tecajax.data.datasets.directory import open_directory
    from tecajax.models.preprocessing import resize_if_needed

    photos = open_directory(data_dir).shuffle_images(0).take_first(samples + 1)
    corruptor = Corruptor()
    seconds = np.zeros((len(photos), len(STANDARD), 2))
    for row, name in enumerate(photos.names):
        image = resize_if_needed(photos.read(name).image, 224).copy()
        for column, corruption in enumerate(STANDARD):
            started = time.perf_counter()
            imagecorruptions.corrupt(image, severity=severity, corruption_name=corruption)
            midpoint = time.perf_counter()
            corruptor(image, corruption, severity, name)
            seconds[row, column] = midpoint - started, time.perf_counter() - midpoint

    times = 1000 * seconds[1:].mean(0)
    print("| Corruption | imagecorruptions-imaug, ms | tecajax, ms | Ratio |\n|---|---|---|---|")
    for name, (baseline_ms, own_ms) in zip(
        (*STANDARD, "all 15"), (*times, times.sum(0)), strict=True
    ):
        print(f"| {name} | {baseline_ms:.1f} | {own_ms:.1f} | {baseline_ms / own_ms:.1f}x |")
