"""A group of runs that share their settings and their benchmark."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tecajax.data.discovery import check_output_directory
from tecajax.errors import check_choice
from tecajax.evaluation.benchmark import Benchmark, BenchmarkFactory, ResourceCache
from tecajax.evaluation.model_loading import choose_enhancer
from tecajax.evaluation.run_config import RunConfig, build_run_configs
from tecajax.evaluation.settings import BenchmarkSettings
from tecajax.models.model import DTYPES, Model


@dataclasses.dataclass(frozen=True)
class RunGroup:
    """The runs of one `[[runs]]` table and seed. `enhancer` is None if no run uses one."""

    settings: BenchmarkSettings
    configs: Sequence[RunConfig]
    benchmark: Benchmark
    enhancer: Model | None

    def resolve_options(self, config: RunConfig) -> dict[str, Any]:
        """Returns the method's options for `config`, which is one of `configs`."""
        batch_size = self.benchmark.resolved_settings["batch_size"]
        return config.resolve_options(self.benchmark.preset, self.settings.lr, batch_size)


def open_run_groups(
    all_settings: Sequence[BenchmarkSettings],
    open_benchmark: BenchmarkFactory,
    cache: ResourceCache,
    output_directory: Path,
) -> list[RunGroup]:
    """Loads the models and the data of every group and validates its runs, without writing.

    Args:
      all_settings: The settings of each group.
      open_benchmark: The constructor of each group's benchmark.
      cache: The cache that the groups share.
      output_directory: The output directory, which must not contain input images.
    """
    groups = []
    for settings, configs in zip(all_settings, build_run_configs(all_settings), strict=True):
        check_choice("dtype", settings.dtype, DTYPES)
        benchmark, enhancer = open_benchmark(settings, configs, cache), None
        classifier = benchmark.classifier
        if any(config.uses_enhancer for config in configs):
            enhancer_name = choose_enhancer(settings.enhancer, classifier, settings.dataset)
            enhancer = cache.load_enhancer(enhancer_name)
        image_sets = {(s.images.root, s.name): s.images for s in benchmark.stream.segments}
        for images in image_sets.values():
            if images.root is not None:
                check_output_directory(output_directory, images.root, images.names)
        configs = [config.load_auxiliary_models(settings.flow, classifier) for config in configs]
        groups.append(group := RunGroup(settings, configs, benchmark, enhancer))
        batch_size = benchmark.resolved_settings["batch_size"]
        for config in configs:
            config.check_options(group.resolve_options(config), classifier, enhancer, batch_size)
    return groups
