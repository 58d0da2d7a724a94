"""Detects, without labels, that adaptation has collapsed to one class."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from tecajax.core.adaptation import Info
from tecajax.models.model import Model

COLLAPSE_WINDOW = 50  # In images. A larger batch is its own window.
_MIN_EXCESS_FRACTION = 0.3


class CollapseWatch:
    """Distinguishes a collapse from a single-class stream, using the source classifier.

    It reports a collapse when one class is predicted for most of the last 50 images, and for 30
    percentage points more of them than the source classifier assigns to it. The source classifier
    runs only while one class is predicted for most images.

    Args:
      classifier: The source classifier, with its weights from before adaptation.
      fetch: The function that transfers device arrays to NumPy arrays.
    """

    def __init__(self, classifier: Model, fetch: Callable[[Any], Any] = jax.device_get) -> None:
        self._classifier, self._fetch = classifier, fetch
        self._recent: collections.deque[int] = collections.deque(maxlen=COLLAPSE_WINDOW)
        self._pairs: collections.deque[tuple[int, int]] = collections.deque(maxlen=COLLAPSE_WINDOW)

    def __call__(self, images: ArrayLike, info: Info) -> bool:
        """Records one batch. Call it after every step, in order.

        Args:
          images: The NHWC batch that was passed to `adapt_step`.
          info: The `Info` that the step returned.

        Returns:
          Whether the run is currently collapsed.
        """
        valid = np.asarray(info.valid)
        predictions = np.asarray(info.logits).argmax(-1)[valid].tolist()
        self._recent.extend(predictions)
        recent = max(predictions, self._recent, key=len)
        if len(recent) < COLLAPSE_WINDOW:
            return False
        top_class, count = collections.Counter(recent).most_common(1)[0]
        if count / len(recent) <= (1 + 1 / np.shape(info.logits)[-1]) / 2:
            self._pairs.clear()
            return False

        source_predictions = predictions
        if info.trust > 0:
            source_predictions = self._fetch(self._classifier(images)).argmax(-1)[valid].tolist()
        pairs = list(zip(predictions, source_predictions, strict=True))
        self._pairs.extend(pairs)
        window = np.array(max(pairs, self._pairs, key=len))
        if len(window) < COLLAPSE_WINDOW:
            return False
        adapted_fraction, source_fraction = (window == top_class).mean(0)
        return bool(adapted_fraction - source_fraction > _MIN_EXCESS_FRACTION)
