"""Reads the class names in a timm or transformers config."""

import re
from typing import Any

from tecajax.networks.publisher_config import ConfigSection

LABEL_KEYS = ("label_names", "labels", "id2label", "label2id")  # In order of precedence.


def read_class_names(config: ConfigSection, logit_count: int) -> tuple[str, ...] | None:
    """Returns the names in output order, or `None` if `config` has only placeholders or none.

    A head with one logit may have one name or two.
    """
    config.ignore_keys((*LABEL_KEYS, "label_descriptions"))
    # With one logit, a multi-label head is a binary classifier.
    binary_types = ["multi_label_classification"] if logit_count == 1 else []
    config.get_choice("problem_type", ["single_label_classification", *binary_types])

    key = next((key for key in LABEL_KEYS if config.get(key) not in (None, [], {})), None)
    if key is None:
        return None
    labels = config.get(key)
    if isinstance(labels, dict):
        pairs = [pair[::-1] if key == "label2id" else pair for pair in labels.items()]
        labels = _sort_by_index(pairs)
    if not isinstance(labels, list) or not all(type(label) in (str, int) for label in labels):
        config.reject_value(key, "a list of class names, or names with consecutive integer ids")
    names = tuple(map(str, labels))
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        return None
    if len(names) != logit_count and (len(names), logit_count) != (2, 1):
        config.reject_value(key, f"one name per output ({logit_count}), got {len(names)}")
    return names


def _sort_by_index(pairs: list[tuple[Any, Any]]) -> list[Any] | None:
    """Returns the names of (id, name) pairs, or `None` unless the ids are consecutive integers."""
    if not all(re.fullmatch(r"-?\d{1,9}", str(index)) for index, _ in pairs):
        return None
    names = {int(index): name for index, name in pairs}
    indices = range(min(names), min(names) + len(pairs))
    return [names[index] for index in indices] if names.keys() == set(indices) else None
