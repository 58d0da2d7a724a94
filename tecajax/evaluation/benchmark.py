"""The interface that a benchmark implements."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tecajax.core.adaptation import State
from tecajax.data.cache import ImageCache
from tecajax.evaluation.results import ClassSubset
from tecajax.evaluation.run_config import RunConfig
from tecajax.evaluation.stream import Segment, Stream
from tecajax.methods.presets import Preset
from tecajax.models.model import Model
from tecajax.storage.loading import load_classifier, load_enhancer


class ResourceCache:
    """Caches the models and images that the groups of one experiment share.

    A `classifier` or an `enhancer` that the constructor receives is returned for every name.
    """

    def __init__(self, classifier: Model | None = None, enhancer: Model | None = None) -> None:
        self.load_classifier = functools.cache(lambda name: classifier or load_classifier(name))
        self.load_enhancer = functools.cache(lambda name: enhancer or load_enhancer(name))
        self.images = ImageCache()


@dataclasses.dataclass(frozen=True)
class RunStart:
    """The initial conditions of one run.

    Attributes:
      init_state: A function from an episode's index to its initial state.
      fisher_image_count: The number of source images in the Fisher estimate, or 0 without one.
      tags: For each segment, the options that were selected for that segment; or empty.
    """

    init_state: Callable[[int], State]
    fisher_image_count: int = 0
    tags: Sequence[Mapping[str, Any]] = ()


class Benchmark(abc.ABC):
    """The data and the classifier of one group of runs.

    The constructor validates its inputs and writes no file.

    Attributes:
      classifier: The source classifier.
      stream: The test stream.
      preset: The default options for these images.
      resolved_settings: The settings, with defaults resolved.
      data: The provenance and the fingerprint of the images.
      source_fingerprint: The fingerprint of the source images, if a run needs them.
      content_hashes: The hashes of the input files, by their key in the experiment's identity.
      preprocessing: The input size and the resize method, as results record them.
      class_subset: The data set's share of the classifier's classes, unless it has all.
    """

    classifier: Model
    stream: Stream
    preset: Preset
    resolved_settings: dict[str, Any]
    data: dict[str, Any]
    source_fingerprint: str | None = None
    content_hashes: dict[str, str | None]
    preprocessing: dict[str, Any]
    class_subset: ClassSubset | None = None

    @abc.abstractmethod
    def start_run(
        self,
        config: RunConfig,
        options: Mapping[str, Any],
        enhancer: Model | None,
        output_directory: Path,
    ) -> RunStart:
        """Does the work that precedes a run's stream, such as training or a Fisher estimate.

        Args:
          config: The run's configuration.
          options: The result of `config.resolve_options`.
          enhancer: The run's enhancer, or None if it uses none.
          output_directory: The experiment's output directory, which exists.
        """

    @abc.abstractmethod
    def get_example_segments(self, output_directory: Path) -> list[tuple[Segment, Model]]:
        """Returns the segments to take example images from, each with its classifier."""


BenchmarkFactory = Callable[[Any, Sequence[RunConfig], ResourceCache], Benchmark]
"""Constructs a benchmark from one group's settings, its runs and the experiment's cache."""
