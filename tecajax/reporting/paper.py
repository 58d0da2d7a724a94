"""The TECA paper's results, for runs that follow its protocol."""

import functools
from typing import Any, NamedTuple

from tecajax.data.corruptions import STANDARD
from tecajax.data.datasets.domainbed import LAYOUTS
from tecajax.data.stream_orders import DIVERSE_ORDERS, PTTA_ORDER
from tecajax.evaluation.assignments import SWITCHES, parse_assignments
from tecajax.evaluation.results import RunResult
from tecajax.evaluation.run_config import DEFAULT_FISHER_IMAGE_COUNT, get_published_options
from tecajax.evaluation.settings import DomainBedSettings, PttaSettings
from tecajax.networks.registry import get_short_names
from tecajax.reporting.entries import Assignments, Entry
from tecajax.reporting.published import (
    Paper,
    PublishedResult,
    describe_changed_option,
    list_setting_differences,
    read_published_file,
)

_ORDERS = {
    "standard": STANDARD,
    "gradual": STANDARD,
    "diverse": DIVERSE_ORDERS[0],
    "ptta": PTTA_ORDER,
}
_IMAGENET_C_SETTINGS = {"preprocess": "paper", "samples": 5000, "batch_size": 64, "severity": 5}
_DOMAINBED_KEYS = ("samples", "batch_size", "trials", "steps", "train_lr", "validate_every")


class _PublishedRun(NamedTuple):
    """`partner` is the family of the classifier that the enhancer was trained with, or empty."""

    task: str
    dataset: str
    model: str
    method: str
    teca: bool
    switches: Assignments
    partner: str


def list_protocol_differences(run: RunResult) -> list[str]:
    """Returns a message for each difference between the data or task of `run` and the paper's."""
    settings, differences = run.settings, []
    expected: dict[str, Any]
    if run.task == "domainbed":
        expected = {key: getattr(DomainBedSettings, key) for key in _DOMAINBED_KEYS}
        expected["domains"] = ",".join(LAYOUTS[settings["dataset"]].domains)
        if run.data["not_published"]:
            differences.append("the images are not the published ones")
    elif run.task not in _ORDERS:
        return [f"the paper has no {run.task} task"]
    elif settings["dataset"] != "imagenet_c" or run.data["corruptions"] != "published":
        return ["the images are not the published ImageNet-C"]
    else:
        expected = dict(_IMAGENET_C_SETTINGS)
        if run.task == "ptta":
            expected["concentration"] = PttaSettings.concentration
        if run.segment_names != list(_ORDERS[run.task]):
            differences.append("the corruptions are not its 15, in its order")
    return differences + list_setting_differences(run, expected)


def look_up_published_result(entry: Entry) -> PublishedResult | str:
    """Returns the paper's result for `entry`, a run of its protocol, or why there is none."""
    run, enhancer, results = entry.run, entry.run.enhancer, _index_published_results()
    if run.method not in {published_run.method for published_run in results}:
        return "the TECA paper does not have this method"
    expected = get_published_options(run.method)
    if run.task == "domainbed":
        expected.pop("supports", None)  # The paper selects it on the training domains.
    if reason := describe_changed_option(entry, expected):
        return reason
    if run.fisher and run.fisher.images != DEFAULT_FISHER_IMAGE_COUNT:
        return f"its Fisher estimate is not from {DEFAULT_FISHER_IMAGE_COUNT} images"
    recipe = (enhancer and enhancer.recipe) or {}
    # Table III's enhancer is not blind: four of its 13 operations overlap ImageNet-C.
    is_table3_recipe = run.task == "domainbed" and recipe.get("augmentations") == "augmix13"
    if enhancer and enhancer.blind is not True and not is_table3_recipe:
        return "its enhancer is not known to be blind"

    name, dataset = run.classifier.name, run.settings["dataset"]
    short_names = get_short_names("classifier")
    model = next((alias for alias, source in short_names.items() if source == name), name)
    partner = recipe.get("partner", "ResNet") if enhancer else ""
    switches = entry.pipeline.switches
    published_run = _PublishedRun(run.task, dataset, model, run.method, run.teca, switches, partner)
    return results.get(published_run, "the paper has no such run")


def read_published_rows() -> dict[tuple[str, ...], PublishedResult]:
    """Reads `teca-paper.csv`, keyed by the unparsed cells of the columns from task to partner."""
    return read_published_file("teca-paper.csv")


@functools.cache
def _index_published_results() -> dict[_PublishedRun, PublishedResult]:
    results = {}
    for (
        task,
        dataset,
        model,
        method,
        teca,
        variant,
        partner,
    ), row in read_published_rows().items():
        assignments = parse_assignments(variant.split(), SWITCHES)
        switches = tuple((key, value) for key, (value,) in assignments.items())
        results[_PublishedRun(task, dataset, model, method, teca == "1", switches, partner)] = row
    return results


def _list_caveats(run: RunResult) -> list[str]:
    lines = []
    if run.enhancer:
        lines.append("The paper's enhancer was never released, so these runs use another.")
    if run.settings.get("lose_labels") is False:
        lines.append("The paper's sampler dropped 16 of these 5,000 images per corruption.")
    return lines


TECA_PAPER = Paper(
    "the TECA paper", list_protocol_differences, look_up_published_result, _list_caveats
)
