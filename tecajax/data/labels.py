"""Maps the classes of a data set to the outputs of a classifier, and rejects ambiguous mappings."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tecajax.data.class_names import (
    IMAGENET_CLASS_COUNT,
    get_class_names,
    read_imagenet_names,
    read_wordnet_ids,
)
from tecajax.data.discovery import get_natural_sort_key
from tecajax.data.image_set import ImageSet, format_indices
from tecajax.data.text_files import read_class_names
from tecajax.errors import InputError
from tecajax.models.model import Model

LabelMap = dict[str, int]  # From each of `ImageSet.classes` to an output index.
_NameLists = Sequence[Sequence[str]]  # Alternative names of the outputs, each in output order.

_NAMES_REMEDY = "give --class-names, a file with one name per output"


def map_labels(images: ImageSet, classifier: Model, names_file: Path | None = None) -> LabelMap:
    """Returns the output index of each of `images.classes`.

    Args:
      images: A set whose images all have a class.
      classifier: The model whose outputs are matched.
      names_file: A file with one name per output, which overrides the model's names, or `None`.
    """
    require_classes(images)
    class_count = classifier.network.num_classes or 0
    name_lists = _collect_name_lists(classifier, names_file)
    has_text_names = not all(map(_are_numbers, name_lists))
    if images.label_names and has_text_names:
        return _match_names(images, images.label_names, name_lists)
    if images.has_label_indices and len(images.classes) != class_count:
        raise _build_count_error(images, class_count)
    if images.has_label_indices and not name_lists:
        return {name: int(name) for name in images.classes}
    if _are_numbers(images.classes) and name_lists:
        return _map_numbers(images, name_lists, class_count)
    # Names that only repeat the output indices say nothing about directories with text names.
    if any(tuple(names) != format_indices(class_count) for names in name_lists):
        class_names = _name_negative_class(images, classifier, names_file)
        return _match_names(images, class_names, name_lists)
    return _map_by_order(images, class_count)


def order_classes(images: ImageSet, names_file: Path | None) -> ImageSet:
    """Returns `images` with its classes in the output order of a classifier to be trained.

    Args:
      images: A set whose images all have a class.
      names_file: A file that lists each class name once, or `None` to keep the order.
    """
    if names_file is None:
        return images
    require_classes(images)
    names = read_class_names(names_file)
    class_names = images.label_names or images.classes
    if _are_numbers(class_names):
        labels = _map_numbers(images, [names], len(names))
    else:
        labels = _match_names(images, class_names, [names])
    if sorted(labels.values()) != list(range(len(names))):
        raise InputError(
            f"{names_file} has {len(names)} names, and {images.origin} has {len(labels)} classes: "
            "write each class's name once, one per line."
        )
    classes = tuple(sorted(labels, key=labels.__getitem__))
    return dataclasses.replace(images, classes=classes, label_names=names)


def require_classes(images: ImageSet) -> None:
    """Raises `InputError` if any of `images` is outside a class directory."""
    if "" in images.classes:
        raise InputError(
            f"{images.origin} has images outside any class directory: put each in a directory "
            "named for its class."
        )


def _collect_name_lists(classifier: Model, names_file: Path | None) -> _NameLists:
    names = get_class_names(classifier, names_file)
    if names is None:
        return []
    name_lists = [names]
    if names_file is None and classifier.metadata.classes:
        name_lists.append(classifier.metadata.classes)
    if _are_imagenet_names(names):
        name_lists += [read_wordnet_ids(), read_imagenet_names()]
    return name_lists


def _are_imagenet_names(names: Sequence[str]) -> bool:
    """Publishers spell some names differently, so a majority at the same indices suffices."""
    if len(names) != IMAGENET_CLASS_COUNT:
        return False
    triples = zip(names, read_imagenet_names(), read_wordnet_ids(), strict=True)
    match_count = sum(
        wordnet_id in name or _normalize_name(english_name) in _normalize_name(name)
        for name, english_name, wordnet_id in triples
    )
    return match_count > IMAGENET_CLASS_COUNT / 2


def _match_names(images: ImageSet, class_names: Sequence[str], name_lists: _NameLists) -> LabelMap:
    """Prefers an exact match, then a normalised one, then one of comma-separated synonyms."""
    exact, normalized, synonyms = (collections.defaultdict(set) for _ in range(3))
    for names in name_lists:
        for index, name in enumerate(names):
            exact[name].add(index)
            normalized[_normalize_name(name)].add(index)
            for synonym in name.split(","):
                synonyms[_normalize_name(synonym)].add(index)
    labels = {}
    for class_key, name in zip(images.classes, class_names, strict=True):
        key = _normalize_name(name)
        indices = sorted(exact[name] or normalized[key] or synonyms[key])
        if len(indices) != 1:
            examples = ", ".join(map(repr, name_lists[0][:5])) + ", ..." * (len(name_lists[0]) > 5)
            problem = f"matches the outputs {indices}" if indices else f"is not among {examples}"
            raise InputError(
                f"The class {name!r} of {images.origin} {problem}: rename its directory to one "
                f"class name of the model, or {_NAMES_REMEDY}."
            )
        labels[class_key] = indices[0]
    return labels


def _map_numbers(images: ImageSet, name_lists: _NameLists, class_count: int) -> LabelMap:
    """Numbers are names if the model has them all, and otherwise indices, unless names conflict."""
    try:
        return _match_names(images, images.classes, name_lists)
    except InputError:
        numeric_names = {
            (int(name), index)
            for names in name_lists
            for index, name in enumerate(names)
            if name.isdecimal()
        }
        if any(number != index for number, index in numeric_names):
            raise
    if max(map(int, images.classes)) >= class_count:
        raise _build_count_error(images, class_count)
    return {name: int(name) for name in images.classes}


def _map_by_order(images: ImageSet, class_count: int) -> LabelMap:
    """Assumes the lexicographic order of PyTorch's `ImageFolder`, for a model without names."""
    classes = images.classes
    are_indices = _are_numbers(classes) and max(map(int, classes)) < class_count
    if not are_indices and len(classes) != class_count:
        raise _build_count_error(images, class_count)
    all_classes = list(classes)
    if are_indices:  # The absent classes had directories in training too, padded alike.
        width = min(map(len, classes)) if any(re.match(r"0.", name) for name in classes) else 1
        absent = set(range(class_count)) - set(map(int, classes))
        all_classes += [str(index).zfill(width) for index in absent]
    natural_order = sorted(all_classes, key=get_natural_sort_key)
    for by_text, by_value in zip(sorted(all_classes), natural_order, strict=True):
        if by_text != by_value:
            raise InputError(
                f"The model has no class names, and {by_text!r} may come before or after "
                f"{by_value!r} among the classes of {images.origin}: {_NAMES_REMEDY}."
            )
    return {name: int(name) if are_indices else natural_order.index(name) for name in classes}


def _name_negative_class(
    images: ImageSet, classifier: Model, names_file: Path | None
) -> Sequence[str]:
    """If a model names only its positive class, the other one of two classes is the negative."""
    names = classifier.metadata.names or ()
    if names_file is not None or len(names) != 1 or len(images.classes) != 2:
        return images.classes
    is_positive = [_normalize_name(name) == _normalize_name(names[0]) for name in images.classes]
    if sum(is_positive) != 1:
        return images.classes
    return [names[0] if positive else f"not {names[0]}" for positive in is_positive]


def _normalize_name(name: str) -> str:
    """Ignores case, Unicode form, separators and a number's leading zeros.

    Example:
      >>> _normalize_name("T-shirt/Top") == _normalize_name("t_shirt top")
      True
    """
    if name.isdecimal():
        return str(int(name))
    words = re.split(r"[\s_/-]+", unicodedata.normalize("NFKC", name).casefold().strip())
    key = "".join(words)
    return "-".join(words) if key.isdecimal() else key  # "1-2" is not "12", nor "-1" "1".


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _build_count_error(images: ImageSet, class_count: int) -> InputError:
    return InputError(
        f"The {len(images.classes)} classes of {images.origin}, from {images.classes[0]!r} to "
        f"{images.classes[-1]!r}, do not fit a model with {class_count} outputs: choose another "
        f"--model, or {_NAMES_REMEDY}."
    )
