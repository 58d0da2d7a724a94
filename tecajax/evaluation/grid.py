"""Expands lists of seeds and of learning rates into settings.

Each seed has its own stream, so it is a group of runs. Learning rates, like the lists of `--set`,
become runs within a group in `build_run_configs`.
"""

from collections.abc import Mapping
from typing import Any

from tecajax.errors import InputError
from tecajax.evaluation.settings import BenchmarkSettings, DomainBedSettings
from tecajax.methods.options import check_distinct

GRID_FIELDS = ("seed", "lr")
"""The fields of `BenchmarkSettings` whose flags take a list."""


def build_seed_groups[Settings: BenchmarkSettings](
    settings_class: type[Settings], values: Mapping[str, Any]
) -> list[Settings]:
    """Returns one instance of `settings_class` per seed.

    Args:
      settings_class: The settings of a benchmark.
      values: The values by field name. Each of `GRID_FIELDS` is absent or a non-empty list.
    """
    fields = {name: value for name, value in values.items() if name not in GRID_FIELDS}
    seeds, rates = values.get("seed", [settings_class.seed]), values.get("lr", [None])
    check_distinct("--seed", seeds)
    check_distinct("--lr", rates)
    if len(seeds) > 1 and issubclass(settings_class, DomainBedSettings):
        raise InputError(
            "DomainBed's trials already have consecutive seeds: give one --seed, and --trials."
        )
    fields |= {"learning_rates": tuple(rates)} if len(rates) > 1 else {"lr": rates[0]}
    return [settings_class(seed=seed, **fields) for seed in seeds]
