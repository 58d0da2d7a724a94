"""Fits a new head on a classifier's frozen features, by L2-regularised logistic regression.

python -m benchmarks.fit_head resnet18 PACS/photo pacs-resnet18.safetensors
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
import scipy.optimize
from flax import traverse_util
from jax.flatten_util import ravel_pytree

from tecajax import InputError, Model, load_classifier, save_model
from tecajax.data.datasets.directory import open_directory
from tecajax.data.labels import require_classes
from tecajax.models.pixels import to_pixels
from tecajax.models.preprocessing import preprocess_image
from tecajax.training.crops import map_images
from tecajax.training.erm import replace_head

_BATCH_SIZE, _WORKER_COUNT = 64, 2
_VALIDATION_FRACTION = 0.2


def fit_head(pretrained: Model, directory: Path) -> tuple[Model, float]:
    """Returns the classifier with a new head, and its error in percent on held-out images.

    Args:
      pretrained: A built-in classifier, whose other weights are unchanged.
      directory: Five or more images, with one subdirectory per class. A fifth are held out.
    """
    images = open_directory(directory).shuffle_images(0)
    require_classes(images)
    if not (validation_count := int(_VALIDATION_FRACTION * len(images))):
        raise InputError(f"{directory} has {len(images)} images: give 5 or more.")
    model = replace_head(pretrained, images.classes, seed=0)
    resized = images.map(lambda image, _: preprocess_image(image, model.metadata))
    features = map_images(
        lambda batch: _compute_features(model, batch), resized, _BATCH_SIZE, _WORKER_COUNT
    )
    labels = np.array([images.classes.index(images.get_class_name(n)) for n in images.names])
    head = _fit_logistic_regression(
        features[validation_count:], labels[validation_count:], len(images.classes)
    )
    is_wrong = (features @ head["kernel"] + head["bias"]).argmax(1) != labels
    params = {f"{model.network.head}/{name}": array for name, array in head.items()}
    fitted = model.with_params(traverse_util.unflatten_dict(params, sep="/"))
    return fitted, 100 * float(is_wrong[:validation_count].mean())


@jax.jit
def _compute_features(model: Model, images: jax.Array) -> jax.Array | None:
    return model.apply(to_pixels(images)).features


def _fit_logistic_regression(
    features: np.ndarray, labels: np.ndarray, class_count: int
) -> dict[str, jax.Array]:
    """Minimises the summed cross-entropy plus half the kernel's squared norm, with L-BFGS."""
    shapes = {"kernel": (features.shape[1], class_count), "bias": (class_count,)}
    initial, unravel = ravel_pytree({k: np.zeros(shape, np.float32) for k, shape in shapes.items()})

    @jax.jit
    @jax.value_and_grad
    def compute_loss(vector: jax.Array) -> jax.Array:
        head = unravel(vector)
        logits = features @ head["kernel"] + head["bias"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.sum() + optax.l2_loss(head["kernel"]).sum()

    result = scipy.optimize.minimize(compute_loss, initial, jac=True, method="L-BFGS-B")
    return unravel(result.x.astype(np.float32))


def main() -> None:
    """Fits a head with the command line's arguments, and writes the model file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="The classifier: a short name, Hugging Face id or file.")
    parser.add_argument("directory", type=Path, help="The images, one subdirectory per class.")
    parser.add_argument("output", type=Path, help="The .safetensors file to write.")
    arguments = parser.parse_args()
    try:
        model, error = fit_head(load_classifier(arguments.model), arguments.directory)
        save_model(arguments.output, model)
    except InputError as problem:
        parser.exit(2, f"{problem}\n")
    print(f"The error on the held-out images is {error:.1f}%. Use --model={arguments.output}")


if __name__ == "__main__":
    main()
