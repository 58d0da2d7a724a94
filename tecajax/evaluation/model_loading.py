"""Selects and loads the models that a run needs besides its classifier."""

from tecajax.data.datasets.registry import DATASETS
from tecajax.errors import InputError
from tecajax.methods.registry import get_method_spec
from tecajax.models.model import Model
from tecajax.models.preprocessing import get_size_family
from tecajax.storage.loading import load_flow, load_head


def choose_enhancer(name: str | None, classifier: Model, dataset: str | None = None) -> str:
    """Returns `name`, or else the name of the bundled enhancer for the data."""
    is_demo_dataset = dataset in DATASETS and DATASETS[dataset].is_demo  # DomainBed's are absent.
    if name is None and (is_demo_dataset or classifier.metadata.name == "demo"):
        name = "demo"
    return name or f"fast-{get_size_family(classifier.metadata.image_size)}"


def load_auxiliary_models(method: str, flow: str | None, classifier: Model) -> dict[str, Model]:
    """Loads the flow named `flow`, and the "flow" or the "head" that `method` requires."""
    required, models = get_method_spec(method).auxiliary_models, {}
    if flow is None and "flow" in required and classifier.metadata.name != "demo":
        raise InputError(
            f"{method} needs a flow for {classifier.metadata.name}: make one with "
            "`tecajax train-flow`, and give it as --flow."
        )
    if flow or "flow" in required:
        models["flow"] = load_flow(flow or "demo")
    if "head" in required:
        models["head"] = load_head(classifier.metadata.name)
    return models
