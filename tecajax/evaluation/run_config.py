"""The configuration of each run, and the construction of its method and its initial state."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tecajax.core.adaptation import State, adapt_step, init
from tecajax.core.fisher import MaskedBatch, estimate_fisher
from tecajax.data.image_set import ImageSet
from tecajax.errors import InputError
from tecajax.evaluation.assignments import (
    SWITCHES,
    check_assignment,
    format_value,
    parse_assignments,
)
from tecajax.evaluation.contract.structure import check_memory_structure
from tecajax.evaluation.model_loading import load_auxiliary_models
from tecajax.evaluation.settings import AdaptationSettings, BenchmarkSettings
from tecajax.evaluation.source_batches import read_source_batches
from tecajax.method import Method
from tecajax.methods.block_statistics import estimate_block_statistics
from tecajax.methods.options import OPTIMIZERS
from tecajax.methods.presets import IMAGENET, Preset
from tecajax.methods.registry import MethodSpec, get_method_spec
from tecajax.methods.user_methods import import_method
from tecajax.models.model import Model
from tecajax.runtime.sharding import replicate_tree

DEFAULT_FISHER_IMAGE_COUNT = 2000
DEFAULT_SOURCE_IMAGE_COUNT = 10_000  # For block statistics.


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The configuration of one run.

    Attributes:
      method: A key of `METHODS`.
      teca: Whether the method is combined with TECA.
      options: The values that `--set` assigned to the method's options, and any "lr" from a list.
      switches: Keyword arguments of `init`.
      auxiliary_models: The run's "flow" and "head", which `load_auxiliary_models` sets.
      grid_keys: The keys of `options` and `switches` whose values come from a list.
    """

    method: str
    teca: bool
    options: Mapping[str, Any]
    switches: Mapping[str, Any]
    auxiliary_models: Mapping[str, Model] = dataclasses.field(default_factory=dict)
    grid_keys: tuple[str, ...] = ()

    @property
    def spec(self) -> MethodSpec:
        return get_method_spec(self.method)

    @property
    def uses_enhancer(self) -> bool:
        return self.teca or self.spec.is_enhancer_only

    @property
    def fisher_image_count(self) -> int:
        """The number of source images that the run requests."""
        if self.spec.needs_fisher:
            return self.options.get("fisher_images", DEFAULT_FISHER_IMAGE_COUNT)
        if self.spec.needs_block_statistics:
            return self.options.get("source_images", DEFAULT_SOURCE_IMAGE_COUNT)
        return 0

    def load_auxiliary_models(self, flow: str | None, classifier: Model) -> RunConfig:
        """Returns a copy with `auxiliary_models` loaded."""
        auxiliary_models = load_auxiliary_models(self.method, flow, classifier)
        return dataclasses.replace(self, auxiliary_models=auxiliary_models)

    def get_identity(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that must be unchanged for the run to resume."""
        hashes = {name: model.metadata.sha256 for name, model in self.auxiliary_models.items()}
        return {**self.describe_options(options), **self.switches, **hashes}

    def describe_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `options` as stored: each list as text, and with the hash of a user's source."""
        stored = {
            k: format_value(v) if isinstance(v, list | tuple) else v for k, v in options.items()
        }
        return stored | ({"code_hash": self.spec.code_hash} if self.spec.code_hash else {})

    def describe_overrides(self) -> dict[str, Any] | None:
        """Returns the stored values of `grid_keys`, or None if there are none."""
        values = self.describe_options({**self.options, **self.switches})
        return {key: values[key] for key in self.grid_keys} or None

    def resolve_options(
        self, preset: Preset, learning_rate: float | None, batch_size: int
    ) -> dict[str, Any]:
        """Returns the preset's values for the method's options, overridden by the user's."""
        spec = self.spec
        if not spec.is_built_in:  # A preset's other values are for options of built-in methods.
            shared = {key: preset.options[key] for key in ("optimizer", "lr")}
            preset = dataclasses.replace(preset, options=shared | spec.defaults)
        values = preset.get_options(self.method) | {"batch_size": batch_size}
        options = {key: value for key, value in values.items() if key in spec.options}
        if spec.takes_learning_rate:
            options["lr"] = values["lr"] if learning_rate is None else learning_rate
        return options | dict(self.options)

    def make_method(self, options: Mapping[str, Any], estimate: Any) -> Method:
        """Calls the method's factory.

        Args:
          options: A result of `resolve_options`. If its "lr" is None, so is the optimiser.
          estimate: The Fisher estimate or the block statistics, if the factory takes either.
        """
        arguments: dict[str, Any] = dict(options)
        arguments |= {name: self.auxiliary_models.get(name) for name in self.spec.auxiliary_models}
        if "optimizer" in arguments:
            rate, make_optimizer = arguments["lr"], OPTIMIZERS[arguments["optimizer"]]
            if rate is None and "optimizer" in self.options:
                raise InputError(
                    f"{self.spec.title} has no default rate for another optimizer: give --lr."
                )
            arguments["optimizer"] = None if rate is None else make_optimizer(rate)
            if "lr" not in self.spec.parameters:
                del arguments["lr"]
        if self.spec.needs_fisher:
            arguments.pop("fisher_images", None)
            arguments["fisher"] = estimate
        elif self.spec.needs_block_statistics:
            arguments.pop("source_images", None)
            arguments["block_statistics"] = estimate
        return self._call_factory(arguments)

    def _call_factory(self, arguments: Mapping[str, Any]) -> Method:
        for name, parameter in self.spec.parameters.items():
            if name not in arguments and parameter.default is parameter.empty:
                is_option = name in self.spec.options
                remedy = f"add --set {name}=VALUE" if is_option else "give it a default"
                raise InputError(f"The factory of {self.method} requires {name}: {remedy}.")
        if not isinstance(method := self.spec.factory(**arguments), Method):
            description = "None" if method is None else f"an object of type {type(method).__name__}"
            raise InputError(
                f"The factory of {self.method} returned {description}: return an instance of a "
                "subclass of tecajax.Method."
            )
        return method

    def check_options(
        self,
        options: Mapping[str, Any],
        classifier: Model,
        enhancer: Model | None,
        batch_size: int = IMAGENET.batch_size,
    ) -> None:
        """Raises the errors that `build_initial_state` would raise, by abstract evaluation.

        It also traces one step of a user's method. An error there must precede any output, since
        the corrected source is another experiment, which could not reuse the directory.
        """

        def trace_method() -> None:
            state = self.build_placeholder_state(options, classifier, enhancer)
            if not self.spec.is_built_in:
                size = classifier.metadata.image_size
                shape = (options.get("batch_size", batch_size), size, size, 3)
                images, mask = jnp.zeros(shape, jnp.uint8), jnp.ones(shape[0], bool)
                check_memory_structure(state, images, mask)
                adapt_step(state, images, mask)

        jax.eval_shape(trace_method)

    def build_placeholder_state(
        self, options: Mapping[str, Any], classifier: Model, enhancer: Model | None
    ) -> State:
        """Returns the initial state for seed 0, with arbitrary values for any source estimate."""
        estimate: Any = {"classifier": classifier.params, "enhancer": enhancer and enhancer.params}
        if self.spec.needs_block_statistics:
            size = classifier.metadata.image_size
            estimate = estimate_block_statistics(classifier, [jnp.zeros((1, size, size, 3))])
        return self._init_state(self.make_method(options, estimate), classifier, enhancer, 0)

    def build_initial_state(
        self,
        options: Mapping[str, Any],
        classifier: Model,
        enhancer: Model | None,
        source: ImageSet | None,
        batch_size: int,
        settings: AdaptationSettings,
    ) -> State:
        """Returns the initial state, with an estimate on `source` if the method needs one."""
        classifier, estimate = classifier.with_dtype(settings.dtype), None
        enhancer = enhancer and enhancer.with_dtype(settings.dtype)
        if source and self.fisher_image_count:
            # `source` has enough images for the run of its group that requests the most.
            source = source.take_first(min(self.fisher_image_count, len(source)))
            batches = read_source_batches(source, batch_size, settings.workers)
            replicas = replicate_tree((classifier, enhancer))
            estimate = jax.device_get(self._compute_estimate(batches, *replicas))
        method = self.make_method(options, estimate)
        return self._init_state(method, classifier, enhancer, settings.seed)

    def _compute_estimate(
        self, batches: Iterable[MaskedBatch], classifier: Model, enhancer: Model | None
    ) -> Any:
        if not self.spec.needs_fisher:
            return estimate_block_statistics(classifier, batches)
        switches = {key: value for key, value in self.switches.items() if key != "spus"}
        return estimate_fisher(classifier, batches, enhancer=enhancer, **switches)

    def _init_state(
        self, method: Method, classifier: Model, enhancer: Model | None, seed: int
    ) -> State:
        enhancer = enhancer if self.uses_enhancer else None
        flow, key = self.auxiliary_models.get("flow"), jax.random.key(seed)
        return init(method, classifier, enhancer=enhancer, flow=flow, key=key, **self.switches)


def get_published_options(method: str) -> dict[str, Any]:
    """Returns every option of `method` as in the TECA paper, for ImageNet's 1,000 classes."""
    config = RunConfig(method, False, {}, {})
    options = config.resolve_options(IMAGENET, None, IMAGENET.batch_size)
    resolved = vars(config.make_method(options, {}).resolve({}, 1000))
    return {**resolved, **options, "fisher_images": DEFAULT_FISHER_IMAGE_COUNT}


def build_run_configs(groups: Sequence[AdaptationSettings]) -> list[list[RunConfig]]:
    """Returns the runs of each group, after importing the modules of `module:factory` methods.

    A `--set` applies to the methods that have its option. A method has one run for each combination
    of the listed values that apply to it.

    Raises:
      InputError: If a method or a value is invalid, or no run uses a `--set` or `--enhancer`.
    """
    names = [[name.strip() for name in group.method.split(",")] for group in groups]
    for name in itertools.chain(*names):
        import_method(name)
    pairs = list(zip(groups, names, strict=True))
    runs = [(group, get_method_spec(name)) for group, methods in pairs for name in methods]
    for assignment in itertools.chain(*(group.set for group in groups)):
        check_assignment(assignment, [(s, g.teca) for g, s in runs if assignment in g.set])
    _check_learning_rate_is_used(runs)
    configs = [
        [config for name in methods for config in _iterate_run_configs(name, group)]
        for group, methods in pairs
    ]
    uses_enhancer = any(config.uses_enhancer for config in itertools.chain(*configs))
    if any(group.enhancer for group in groups) and not uses_enhancer:
        raise InputError("No run would use --enhancer: add --teca, or --method=input_adapt.")
    return configs


def _check_learning_rate_is_used(runs: Sequence[tuple[AdaptationSettings, MethodSpec]]) -> None:
    """A built-in method without an optimiser ignores a single `--lr`, as in release 0.7.0."""
    if any(spec.takes_learning_rate for _, spec in runs):
        return
    for group, spec in runs:
        if _get_learning_rates(group) or (group.lr is not None and not spec.is_built_in):
            raise InputError(
                f"No run would use --lr, since the factory of {spec.title} has no parameter named "
                "optimizer or lr: add one, or drop --lr."
            )


def _get_learning_rates(settings: AdaptationSettings) -> Sequence[float]:
    return settings.learning_rates if isinstance(settings, BenchmarkSettings) else ()


def _iterate_run_configs(method: str, settings: AdaptationSettings) -> Iterator[RunConfig]:
    spec = get_method_spec(method)
    teca = settings.teca and not spec.is_enhancer_only
    option_values = parse_assignments(settings.set, spec.options)
    if spec.takes_learning_rate and (rates := _get_learning_rates(settings)):
        option_values = {"lr": list(rates)} | option_values
    switch_values = parse_assignments(settings.set, SWITCHES) if teca else {}
    if spec.is_enhancer_only:
        switch_values = {"logit_switching": [False]}
    grid = option_values | switch_values
    grid_keys = tuple(key for key, values in grid.items() if len(values) > 1)
    if grid_keys and not isinstance(settings, BenchmarkSettings):
        raise InputError(f"--set {grid_keys[0]} lists several values: this command takes one.")
    for values in itertools.product(*grid.values()):
        options = dict(zip(grid, values, strict=True))
        switches = {key: options.pop(key) for key in switch_values}
        yield RunConfig(method, teca, options, switches, grid_keys=grid_keys)
