"""Labels, baselines and published results are selected by typed keys."""

import dataclasses
from pathlib import Path

import pytest

import tecajax
from tecajax.evaluation.record import describe_options
from tecajax.evaluation.results import read_runs
from tecajax.evaluation.run_config import RunConfig
from tecajax.methods.presets import IMAGENET, PRESETS
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.reporting.entries import read_entry
from tecajax.reporting.paper import look_up_published_result
from tecajax.reporting.sections import Section
from tecajax.reporting.tttflow_paper import TTTFLOW_PAPER
from tests import toy

STORED_RESULTS = Path(__file__).parents[1] / "stored/results-1"
TENT_TECA = read_entry(STORED_RESULTS, read_runs(STORED_RESULTS)[1])


def replace_run(entry, **changes):
    return dataclasses.replace(entry, run=dataclasses.replace(entry.run, **changes))


def replace_options(entry, **changes):
    return replace_run(entry, options=entry.run.options | changes)


def test_label_has_only_the_values_that_distinguish_a_run():
    entries = [
        TENT_TECA,
        dataclasses.replace(TENT_TECA, directory=Path("copy")),
        replace_options(TENT_TECA, lr=0.5, spus=False),
    ]
    assert [str(Section(entries).get_label(entry)) for entry in entries[1:]] == [
        "Tent+TECA (lr=0.001, from copy)",
        "Tent+TECA (spus=false, lr=0.5)",
    ]


@pytest.mark.parametrize(
    ("switches", "uses_input_adapt"), [({"update": "enhancer"}, True), ({"spus": False}, False)]
)
def test_ablation_is_compared_with_its_baselines(switches, uses_input_adapt):
    ablation = replace_options(TENT_TECA, **switches)
    tent = replace_run(TENT_TECA, teca=False, enhancer=None)
    input_adapt = replace_run(TENT_TECA, method="input_adapt", teca=False, options={})
    section = Section([ablation, input_adapt, tent, TENT_TECA])
    assert section.find_without_enhancer(ablation) is tent
    assert section.find_default_teca(ablation) is TENT_TECA
    assert section.find_default_teca(TENT_TECA) is None
    assert section.find_input_adapt(ablation) is (input_adapt if uses_input_adapt else None)


def test_published_result_is_selected_by_switches():
    entry = replace_run(
        TENT_TECA,
        options={"logit_switching": True, "spus": True, "fbns": True, "update": "both"},
        settings=TENT_TECA.run.settings | {"dataset": "imagenet_c"},
        classifier=dataclasses.replace(TENT_TECA.run.classifier, name="resnet50"),
    )
    assert look_up_published_result(entry).table == "II"
    assert look_up_published_result(replace_options(entry, spus=False)).table != "II"
    assert (
        look_up_published_result(replace_options(entry, spus=False, fbns=False))
        == "the paper has no such run"
    )


@pytest.mark.parametrize("method", ["tent", "eata", "cotta", "rotta"])
def test_recorded_default_options_match_the_paper(method):
    classifier, config = toy.wrap_module(ResNet((1,), width=2)), RunConfig(method, False, {}, {})
    options = config.resolve_options(IMAGENET, None, 64)
    state = tecajax.init(config.make_method(options, {"classifier": classifier.params}), classifier)
    entry = replace_run(
        TENT_TECA,
        method=method,
        teca=False,
        options=describe_options(state) | options,
        settings={"task": "ptta" if method == "rotta" else "standard", "dataset": "imagenet_c"},
        classifier=dataclasses.replace(TENT_TECA.run.classifier, name="timm/resnet50.tv_in1k"),
        enhancer=None,
    )
    assert look_up_published_result(entry).table == ("IX" if method == "rotta" else "II")
    assert (
        look_up_published_result(replace_options(entry, lr=2 * options["lr"]))
        == "its lr is not the paper's"
    )


@pytest.mark.parametrize(
    ("method", "severity", "auxiliary", "changes", "expected"),
    [
        ("tent", 1, None, {}, ("6", 63.11)),
        ("ttt", 2, "rotation", {}, ("5", 84.25)),
        ("ttt_plus_plus", 3, "contrastive", {}, ("4", 61.06)),
        ("tttflow", 4, None, {"couplings": 3}, ("3", 79.43)),
        ("tttflow", 4, "contrastive", {"couplings": 3}, ("3", 86.19)),
        ("tttflow", 5, None, {"couplings": 3, "steps": 20}, ("2", 74.97)),
        ("tttflow", 5, None, {"couplings": 1, "steps": 20}, ("1", 12.91)),
        ("tttflow", 5, None, {"couplings": 3}, "its steps is not the paper's"),
        ("tent", 1, None, {"lr": 0.5}, "its lr is not the paper's"),
        ("tent", 5, None, {}, "the supplement has no such run"),
    ],
)
def test_tttflow_supplement_result_is_selected_by_severity_encoder_and_options(
    method, severity, auxiliary, changes, expected
):
    config, model = RunConfig(method, False, {}, {}), TENT_TECA.run.classifier
    options = config.resolve_options(PRESETS["cifar"], None, 128)
    fields = vars(config.make_method(options, None))
    scalars = {key: value for key, value in fields.items() if isinstance(value, int | float)}
    recipe = {"architecture": "resnet50", "auxiliary": auxiliary}
    entry = replace_run(
        TENT_TECA,
        method=method,
        teca=False,
        enhancer=None,
        options=scalars | options | changes,
        settings={"severity": severity},
        classifier=dataclasses.replace(model, recipe=recipe),
        flow=dataclasses.replace(model, recipe={"layer": "layer2", "width": None}),
    )
    result = TTTFLOW_PAPER.look_up_result(entry)
    actual = result if isinstance(result, str) else (result.table, round(100 - result.mean, 2))
    assert actual == expected
