"""Evaluates T3A's candidate support counts on labelled images, with one forward pass."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from tecajax.core.pipeline import Outputs, Pipeline
from tecajax.data.image_set import ImageSet, read_batches
from tecajax.methods.t3a import KEEP_ALL, T3a
from tecajax.models.pixels import mask_invalid_images, pad_batch
from tecajax.runtime.collectives import Devices
from tecajax.runtime.progress import show_progress

SUPPORT_COUNTS = (1, 5, 20, 50, 100, KEEP_ALL)

_classify = jax.jit(T3a.classify)
_init_memory = jax.jit(T3a.init_memory)


def compute_accuracy_by_supports(
    pipeline: Pipeline,
    domains: Sequence[ImageSet],
    labels: Mapping[str, int],
    batch_size: int,
    workers: int,
) -> dict[int, float]:
    """Returns the mean accuracy over `domains` by support count. Each domain resets the memory."""
    methods = [T3a(supports=count) for count in SUPPORT_COUNTS]
    accuracies = np.zeros(len(methods))
    with show_progress(sum(map(len, domains))) as advance:
        for images in domains:
            memories = [_init_memory(method, pipeline) for method in methods]
            for batch, class_names in read_batches(images, batch_size, workers):
                padded, mask = pad_batch(batch, batch_size)
                outputs = _compute_outputs(pipeline, padded, mask)
                targets = [labels[name] for name in class_names]
                for index, method in enumerate(methods):
                    memories[index], logits = _classify(method, memories[index], outputs, mask)
                    correct = np.asarray(logits)[mask].argmax(1) == targets
                    accuracies[index] += correct.sum() / len(images) / len(domains)
                advance(len(batch), "Choosing T3A's supports")
    return dict(zip(SUPPORT_COUNTS, accuracies.round(10).tolist(), strict=True))


@jax.jit
def _compute_outputs(pipeline: Pipeline, images: jax.Array, mask: jax.Array) -> Outputs:
    return pipeline({}, *mask_invalid_images(images, mask), Devices())[0]
