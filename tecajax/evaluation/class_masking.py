"""Restricts a classifier to the classes of a data set that has only some of them."""

from tecajax.data.labels import LabelMap
from tecajax.errors import InputError
from tecajax.evaluation.results import ClassSubset
from tecajax.models.model import Model


def apply_class_subset(
    classifier: Model, labels: LabelMap, *, masks_logits: bool
) -> tuple[Model, LabelMap, ClassSubset | None]:
    """Returns the classifier to evaluate, its labels, and a record if classes are absent.

    Args:
      classifier: The classifier with all its outputs.
      labels: Its output index for each class of the data set.
      masks_logits: Whether to drop the other outputs. A label is then its rank among those kept.
    """
    indices, model_class_count = sorted(set(labels.values())), classifier.network.num_classes or 0
    if len(indices) == model_class_count:
        return classifier, labels, None
    subset = ClassSubset(
        class_count=len(indices),
        model_class_count=model_class_count,
        kept_indices=indices if masks_logits else None,
    )
    if not masks_logits:
        return classifier, labels, subset
    if len(indices) < 2:
        raise InputError(
            "--mask-classes would leave one class, so no prediction could be wrong: add a second "
            "class directory, or drop the flag."
        )
    ranks = {name: indices.index(index) for name, index in labels.items()}
    return classifier.with_classes(indices), ranks, subset
