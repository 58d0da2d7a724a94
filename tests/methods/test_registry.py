"""The registry, the options that it infers, and the checks that every registered method passes."""

import inspect
from typing import Annotated, Any, Literal

import optax
import pytest
from flax import struct
from jax.typing import ArrayLike

import tecajax
from tecajax import methods
from tecajax.core.batch import Outcome
from tecajax.evaluation.run_config import RunConfig, build_run_configs
from tecajax.evaluation.settings import AdaptationSettings
from tecajax.losses import entropy, masked_mean
from tecajax.method import Method
from tecajax.methods.options import OptionType
from tecajax.methods.registry import METHODS, get_method_spec, register_method
from tecajax.trainable import normalization_layers


class TemperedTent(Method):
    temperature: Any
    min_count: Any
    is_squared: bool = struct.field(pytree_node=False)

    def loss(self, params, memory, batch):
        outputs = batch.forward(params)
        losses = entropy(outputs.logits / self.temperature) ** (2 if self.is_squared else 1)
        selected = batch.mask & (batch.mask.sum() >= self.min_count)
        return masked_mean(losses, selected), Outcome(outputs, selected)


@pytest.fixture(autouse=True)
def restore_registry():
    built_in_names = set(METHODS)
    yield
    for name in METHODS.keys() - built_in_names:
        del METHODS[name]


def parse_options(method, *assignments):
    return build_run_configs([AdaptationSettings(method=method, set=list(assignments))])[0][
        0
    ].options


def test_registered_method_runs_through_ctta(run_ctta, capsys, monkeypatch):
    created = []

    def tempered_tent(
        *, optimizer, temperature: ArrayLike = 1.0, min_count: int = 1, is_squared: bool = False
    ):
        fields = {"optimizer": optimizer, "trainable": normalization_layers, "statistics": "batch"}
        created.append(TemperedTent(temperature, min_count, is_squared, **fields))
        return created[-1]

    overrides = {"cifar": {"optimizer": "sgd"}}
    register_method("tempered", tempered_tent, title="Tempered Tent", preset_overrides=overrides)
    monkeypatch.setenv("COLUMNS", "200")
    (run,) = run_ctta(
        "--method=tempered --teca --lr=0.125 --corruptions=clean "
        "--set temperature=2.5 --set min_count=9 --set is_squared=true"
    )

    assert "| Tempered Tent+TECA error %" in capsys.readouterr().out
    assert run["teca"] and run["enhancer"]["name"] == "demo"
    expected = {"temperature": 2.5, "min_count": 9, "is_squared": True}
    assert (expected | {"optimizer": "sgd", "lr": 0.125}).items() <= run["options"].items()
    method = created[-1]
    assert repr({name: getattr(method, name) for name in expected}) == repr(expected)
    assert method.optimizer.update(1.0, method.optimizer.init(0.0))[0] == -0.125


def test_option_types_are_inferred_from_signature():
    def build_method(
        head,
        fisher=None,
        optimizer: optax.GradientTransformation | None = None,
        count: int | None = None,
        weight: ArrayLike | None = None,
        flag: bool | None = None,
        mode: Literal["low", "high"] | None = None,
        limit: Annotated[int, OptionType(int, {"none": 0})] = 0,
        quoted: "float" = 1,  # noqa: UP037
        unannotated=0.5,
        augment=abs,
    ):
        """Summary.

        Reference:
          Author, "Title",
          2020.
        """

    register_method("new", build_method)
    spec = get_method_spec("new")
    assert (spec.title, spec.citation) == ("new", 'Author, "Title", 2020.')
    assert spec.needs_fisher and spec.auxiliary_models == ("head",)
    expected = {"fisher_images": 8, "optimizer": "adam", "count": 3, "weight": 1.0, "flag": False}
    expected |= {"mode": "low", "limit": 0, "quoted": 2.0, "unannotated": 3.0}
    assert list(spec.options) == list(expected)
    assignments = "fisher_images=8 optimizer=adam count=3 weight=1 flag=False mode=low limit=none"
    options = parse_options("new", *assignments.split(), "quoted=2", "unannotated=3")
    assert repr(options) == repr(expected)  # It also compares the types.


def test_same_option_name_has_separate_type_per_method():
    register_method("new", lambda views=0.5: methods.source())
    configs = build_run_configs([AdaptationSettings(method="cotta,new", set=["views=2"])])[0]
    assert [type(config.options["views"]) for config in configs] == [int, float]


@pytest.mark.parametrize("text", ["all", "-1"])
def test_supports_keyword_keeps_all_features(text):
    assert parse_options("t3a", f"supports={text}") == {"supports": -1}


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("views=0", "whole number from 1 to 2147483647"),
        ("views=2.5", "whole number"),
        ("views=2147483648", "whole number"),
        ("ema_decay=-0.1", "a number from 0 to"),
        ("ema_decay=nan", "a number from 0 to"),
        ("symmetric=1", "Choose from: true, false"),
        ("optimizer=adan", "Did you mean 'adam'"),
        ("augment=flip", "Unknown option"),
        ("views", "has no value"),
        ("spus=false", "add --teca"),
    ],
)
def test_invalid_assignment_raises(assignment, expected):
    with pytest.raises(tecajax.InputError, match=expected):
        parse_options("cotta", assignment)


def test_invalid_registration_raises_and_registers_nothing():
    with pytest.raises(tecajax.InputError, match="'tent' is already registered"):
        register_method("tent", methods.source)
    with pytest.raises(tecajax.InputError, match="Unknown preset 'cifar10'"):
        register_method("new", methods.source, preset_overrides={"cifar10": {}})
    with pytest.raises(tecajax.InputError, match="Unknown method 'new'"):
        get_method_spec("new")
    assert get_method_spec("tent").factory is methods.tent


def test_package_exports_every_registered_factory():
    factory_names = {spec.factory.__name__ for spec in METHODS.values()}
    assert factory_names == set(methods.__all__) - {"PRESETS"}


@pytest.mark.parametrize("name", METHODS)
def test_docstring_has_every_argument_and_citation(name):
    spec = METHODS[name]
    for argument in inspect.signature(spec.factory).parameters:
        assert f"\n  {argument}: " in inspect.getdoc(spec.factory)
    is_published = name not in ("source", "input_adapt", "default", "tttflow_control")
    assert bool(spec.citation) == is_published


@pytest.mark.parametrize("name", METHODS)
def test_every_option_reaches_field_of_same_name(name):
    spec, config = METHODS[name], RunConfig(name, False, {}, {})
    supplied_names = ("optimizer", "fisher_images", "source_images")
    names = [key for key in spec.options if key not in supplied_names]
    for preset in methods.PRESETS.values():
        options = config.resolve_options(preset, None, preset.batch_size)
        for index, key in enumerate(names):
            distinct_values = {bool: index % 2 == 0, int: index + 2, float: 1 / (index + 2)}
            distinct_values[str] = next(reversed(spec.options[key].keywords), None)
            options[key] = distinct_values[spec.options[key].base]
        method = config.make_method(options, {})
        assert isinstance(method, Method)
        assert [getattr(method, key) for key in names] == [options[key] for key in names]


@pytest.mark.parametrize("name", METHODS)
def test_preset_overrides_name_existing_options(name):
    spec = METHODS[name]
    overridden_names = {key for options in spec.preset_overrides.values() for key in options}
    assert overridden_names <= {"lr", *spec.options}
