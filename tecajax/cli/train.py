"""`tecajax train-classifier`, `tecajax train-enhancer` and `tecajax train-flow`."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from tecajax.cli.clean_input import CleanInputCommand
from tecajax.cli.hosts import HostFlags
from tecajax.data.datasets.registry import get_dataset_spec
from tecajax.data.labels import order_classes
from tecajax.errors import InputError
from tecajax.evaluation.settings import FlagSpec
from tecajax.networks.registry import get_trainable_architectures
from tecajax.runtime.hosts import mirror_output_directory
from tecajax.runtime.limits import MAX_IMAGE_SIZE, MAX_SEED
from tecajax.storage.loading import load_classifier
from tecajax.training.classifier import ClassifierTrainingConfig, train_classifier
from tecajax.training.enhancer import FIRST_STAGE_DIRECTORY, EnhancerTrainingConfig, train_enhancer
from tecajax.training.flow import FlowTrainingConfig, train_flow
from tecajax.training.loop import OUTPUT_PATTERNS

_NON_NEGATIVE = FlagSpec(allows_zero=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainingCommand(HostFlags, CleanInputCommand):
    # The training configs do not depend on the command line, so their fields have no `FlagSpec`.
    inherited_specs: ClassVar[Mapping[str, FlagSpec]] = {
        **dict.fromkeys(("lr", "weight_decay", "noise"), _NON_NEGATIVE),
        **dict.fromkeys(("feature_weight", "pixel_weight", "logit_weight"), _NON_NEGATIVE),
        **dict.fromkeys(("size", "crop"), FlagSpec(maximum=MAX_IMAGE_SIZE)),
        "seed": FlagSpec(allows_zero=True, maximum=MAX_SEED),
        "couplings": FlagSpec(maximum=1024),
        "width": FlagSpec(maximum=16_384),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainClassifier(ClassifierTrainingConfig, _TrainingCommand):
    """Trains a classifier on labelled images."""

    start_from: str | None = None
    """The --output of an earlier run with the same architecture, to initialise the weights."""
    class_names: Path | None = None
    """A text file with one class name per line, in the order of the outputs. Default: sorted."""

    @classmethod
    def list_choices(cls) -> dict[str, Collection[str]]:
        return super().list_choices() | {"architecture": get_trainable_architectures()}

    def run_command(self) -> None:
        self.join_hosts()
        images = order_classes(self.open_images("train"), self.class_names)
        config = ClassifierTrainingConfig.from_flags(self)
        initial_model = load_classifier(self.start_from) if self.start_from else None
        with mirror_output_directory(self.output, OUTPUT_PATTERNS) as directory:
            train_classifier(images, config, directory, self.workers, initial_model)
        print(f"Trained. Use it with --model={self.output}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainEnhancer(EnhancerTrainingConfig, _TrainingCommand):
    """Trains an enhancer on clean images, for a frozen classifier."""

    model: str | None = None
    """The frozen classifier: a short name, Hugging Face id, file or directory. Default:
    resnet18, or demo for Fashion-MNIST."""

    def run_command(self) -> None:
        self.join_hosts()
        images = self.open_images("train")
        model_name = self.model or get_dataset_spec(self.dataset).default_partner_model
        if model_name is None:
            raise InputError(f"--dataset={self.dataset} has no default classifier: give --model.")
        with mirror_output_directory(
            self.output, (*OUTPUT_PATTERNS, FIRST_STAGE_DIRECTORY)
        ) as directory:
            train_enhancer(images, load_classifier(model_name), self, directory, self.workers)
        print(f"Trained. Use it with --teca --enhancer={self.output}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainFlow(FlowTrainingConfig, _TrainingCommand):
    """Fits a flow to a classifier's intermediate feature, for TTTFlow and the shift score."""

    model: str
    """The classifier: a short name, Hugging Face id, file or directory."""

    def run_command(self) -> None:
        self.join_hosts()
        images, config = self.open_images("train"), FlowTrainingConfig.from_flags(self)
        with mirror_output_directory(self.output, OUTPUT_PATTERNS) as directory:
            train_flow(images, load_classifier(self.model), config, directory, self.workers)
        print(f"Trained. Use it with --model={self.model} --flow={self.output}")
