"""The results of the TTTFlow paper's supplement, for runs that follow its protocol."""

import functools

from tecajax.data.corruptions import STANDARD
from tecajax.evaluation.results import RunResult
from tecajax.evaluation.run_config import RunConfig
from tecajax.evaluation.settings import TttflowSettings
from tecajax.methods.presets import PRESETS
from tecajax.reporting.entries import Entry
from tecajax.reporting.published import (
    Paper,
    PublishedResult,
    describe_changed_option,
    list_setting_differences,
    read_published_file,
)

_BATCH_SIZE = 128
_SETTINGS = {"preprocess": TttflowSettings.preprocess, "samples": 10_000, "batch_size": _BATCH_SIZE}
_SEVERITY_5_STEPS = 20  # The tables of the other severities state no number of steps.


def _list_protocol_differences(run: RunResult) -> list[str]:
    if run.settings["dataset"] != "cifar10_c":
        return ["the images are not the published CIFAR-10-C"]
    has_all_corruptions = run.segment_names == list(STANDARD)
    differences = [] if has_all_corruptions else ["the corruptions are not its 15, in its order"]
    return differences + list_setting_differences(run, _SETTINGS)


def _look_up_result(entry: Entry) -> PublishedResult | str:
    run, results, recipe = entry.run, _read_errors(), entry.run.classifier.recipe or {}
    severity, couplings = run.settings["severity"], run.options.get("couplings", "")
    if run.enhancer or run.method not in {method for _, _, method, _ in results}:
        return "the supplement does not have this method"
    if run.method != "ttt" and recipe.get("architecture") != "resnet50":
        return "its classifier is not a ResNet-50 from train-classifier"

    config = RunConfig(run.method, False, {}, {})
    options = config.resolve_options(PRESETS["cifar"], None, _BATCH_SIZE)
    expected = {**vars(config.make_method(options, None).resolve({}, 10)), **options}
    expected["couplings"] = couplings  # The baselines record it too, if --flow is given.
    if run.method == "tttflow":
        expected["steps"] = _SEVERITY_5_STEPS if severity == 5 else run.options["steps"]
        flow_recipe = (run.flow and run.flow.recipe) or {}
        if (flow_recipe.get("layer"), flow_recipe.get("width")) != ("layer2", None):
            return "its flow is not of the default width on layer2"
    encoder = recipe.get("auxiliary") or "plain"
    key = (str(severity), encoder, run.method, str(couplings) if run.method == "tttflow" else "")
    reason = describe_changed_option(entry, expected)
    return reason or results.get(key, "the supplement has no such run")


def _list_caveats(run: RunResult) -> list[str]:
    lines = [
        "The supplement's accuracies are shown as errors. Its networks were trained separately, "
        "and it does not state its batch size or its baselines' options."
    ]
    if run.method == "ttt":
        lines.append("The supplement lists TTT under a ResNet-50 without a rotation head.")
    if run.method == "tttflow" and run.settings["severity"] != 5:
        lines.append("The supplement does not state TTTFlow's number of steps at this severity.")
    elif run.method == "tttflow" and run.options.get("couplings") == 3:
        lines.append("For three couplings, Table 1 gives an error of 26.89, and Table 2 25.03.")
    return lines


@functools.cache
def _read_errors() -> dict[tuple[str, ...], PublishedResult]:
    """Converts the file's accuracies. Its Source at severity 5 sums two columns of Table 2."""
    return {
        key: row._replace(mean=100 - row.mean, segment_values=[100 - v for v in row.segment_values])
        for key, row in read_published_file("tttflow-paper.csv").items()
    }


TTTFLOW_PAPER = Paper(
    "the TTTFlow supplement", _list_protocol_differences, _look_up_result, _list_caveats
)
