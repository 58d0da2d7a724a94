"""The tasks: the order of shifts and of images, and where the state is reset."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tecajax.data.corruptions import STANDARD, check_severity, parse_corruptions
from tecajax.data.datasets.registry import Shift, get_dataset_spec
from tecajax.data.stream_orders import (
    DIVERSE_ORDERS,
    PTTA_ORDER,
    sample_dirichlet_order,
    sample_domain_orders,
)
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.settings import CorruptionSettings, PttaSettings
from tecajax.evaluation.stream import Block, Segment, Stream, build_sequential_stream

CLEAN = "clean"
_CTTA_TASKS = ("standard", "episodic", "diverse", "gradual", "mixed", "sorted", "one_class", "long")
_LONG_ROUND_COUNT = 100
_GRADUAL_SEVERITIES = (1, 2, 3, 4, 5, 4, 3, 2, 1)


def resolve_corruptions(settings: CorruptionSettings) -> str:
    """Returns `settings.corruptions`, or else the default for its data set and its domains."""
    default = CLEAN if settings.domains else get_dataset_spec(settings.dataset).default_corruptions
    return settings.corruptions or default


def plan_episodes(settings: CorruptionSettings) -> list[list[Shift]]:
    """Returns the shifts of each episode. An episode starts from the source model.

    A domain is a shift of severity 0, as "clean" is.

    Args:
      settings: Determines the task, the corruptions or the domains, and the severity.
    """
    task, severity = settings.to_record()["task"], settings.severity
    if not isinstance(settings, PttaSettings):
        check_choice("task", task, _CTTA_TASKS)
    check_severity(severity)
    names = _parse_domains(settings) if settings.domains else _parse_corruptions(settings)
    orders = [names]
    if task == "episodic":
        orders = [[name] for name in names]
    elif task == "long":
        orders = [names * _LONG_ROUND_COUNT]
    elif task == "ptta" and resolve_corruptions(settings).strip() == "standard":
        orders = [PTTA_ORDER]
    elif task == "diverse" and settings.domains:
        orders = sample_domain_orders(names)
    elif task == "diverse":
        if unknown := [name for name in names if name not in STANDARD]:
            raise InputError(f"The diverse task's orders have no {unknown[0]}: leave it out.")
        orders = [[name for name in order if name in names] for order in DIVERSE_ORDERS]
    elif task == "gradual" and (severity != 5 or CLEAN in names):
        raise InputError("The gradual task takes every severity: drop --severity and clean.")
    severities = _GRADUAL_SEVERITIES if task == "gradual" else (severity,)
    uncorrupted = names if settings.domains else [CLEAN]
    return [
        [(name, 0 if name in uncorrupted else level) for name in order for level in severities]
        for order in orders
    ]


def _parse_corruptions(settings: CorruptionSettings) -> list[str]:
    text, task = resolve_corruptions(settings), settings.to_record()["task"]
    is_clean_by_default = text == CLEAN and not settings.corruptions
    if is_clean_by_default and (settings.severity != 5 or task in ("diverse", "gradual")):
        flag = f"--task={task}" if settings.severity == 5 else "--severity"
        raise InputError(
            f"{flag} needs corruptions, and --dataset={settings.dataset} has none by default: "
            "give --corruptions, or drop it."
        )
    is_precorrupted = get_dataset_spec(settings.dataset).open_corrupted is not None
    return parse_corruptions(text, () if is_precorrupted else (CLEAN,))


def _parse_domains(settings: CorruptionSettings) -> list[str]:
    if settings.dataset != "folder":
        raise InputError(
            f"--domains needs --dataset=folder, not {settings.dataset}, and a --data-dir laid out "
            "as domain/class/image."
        )
    conflicts = {
        "--corruptions": resolve_corruptions(settings) != CLEAN,
        "--severity": settings.severity != 5,
        "--task=gradual": settings.to_record()["task"] == "gradual",
    }
    if flag := next(filter(conflicts.get, conflicts), None):
        raise InputError(f"--domains are streamed without corruptions or severities: drop {flag}.")
    return [name.strip() for name in (settings.domains or "").split(",")]


def arrange_stream(
    settings: CorruptionSettings, episodes: Sequence[Sequence[Segment]], labels: Mapping[str, int]
) -> Stream:
    """Returns the stream of all images, in the task's order.

    Args:
      settings: Determines the task and the seed.
      episodes: One segment for each shift that `plan_episodes` returned.
      labels: The classifier's output index for each class name.
    """
    task, rng = settings.to_record()["task"], np.random.default_rng((settings.seed, 1))
    if task == "diverse":
        episodes = [
            [dataclasses.replace(segment, tags={"order": index}) for segment in episode]
            for index, episode in enumerate(episodes)
        ]
    stream = build_sequential_stream(episodes, labels)
    if task in ("sorted", "one_class"):
        blocks = _sort_by_class(stream, is_episode_per_class=task == "one_class")
        return dataclasses.replace(stream, blocks=blocks)
    if task == "mixed":
        entries = rng.permutation(np.concatenate([block.entries for block in stream.blocks]))
    elif isinstance(settings, PttaSettings):
        parts = [_sample_correlated_entries(stream, b, settings, rng) for b in stream.blocks]
        entries = np.concatenate(parts)
    else:
        return stream
    return dataclasses.replace(stream, blocks=[Block(0, entries)])


def _get_labels(stream: Stream, block: Block) -> np.ndarray:
    """Returns the labels of a block that holds one whole segment, in order."""
    images = stream.segments[block.entries[0, 0]].images
    return np.array([stream.labels[images.get_class_name(name)] for name in images.names])


def _sort_by_class(stream: Stream, *, is_episode_per_class: bool) -> list[Block]:
    """Sorts each segment by class, or splits the stream into one episode per class."""
    pairs = [(block.entries, _get_labels(stream, block)) for block in stream.blocks]
    if not is_episode_per_class:
        return [Block(0, entries[np.argsort(labels, kind="stable")]) for entries, labels in pairs]
    classes = np.unique(np.concatenate([labels for _, labels in pairs]))
    return [
        Block(episode, entries[labels == label])
        for episode, label in enumerate(classes)
        for entries, labels in pairs
        if label in labels
    ]


def _sample_correlated_entries(
    stream: Stream, block: Block, settings: PttaSettings, rng: np.random.Generator
) -> np.ndarray:
    labels = _get_labels(stream, block)
    classes = np.unique(labels)
    included = classes[classes < len(classes)] if settings.lose_labels else classes
    if not len(included):
        raise InputError("--lose-labels would drop every image: give more --samples, or drop it.")
    return block.entries[sample_dirichlet_order(rng, labels, included, settings.concentration)]
