"""The benchmark of `domainbed`: each held-out domain and trial has a classifier of its own."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tecajax.core.adaptation import State
from tecajax.data.content_hash import hash_contents
from tecajax.data.datasets.domainbed import describe_count_mismatch, open_domains, split_domain
from tecajax.data.datasets.registry import DatasetRequest
from tecajax.data.image_set import ImageSet, concatenate_sets
from tecajax.data.labels import order_classes
from tecajax.data.text_files import read_image_list
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.benchmark import Benchmark, ResourceCache, RunStart
from tecajax.evaluation.run_config import RunConfig
from tecajax.evaluation.settings import DomainBedSettings
from tecajax.evaluation.stream import Segment, build_sequential_stream
from tecajax.evaluation.supports import compute_accuracy_by_supports
from tecajax.methods.presets import IMAGENET
from tecajax.models import preprocessing
from tecajax.models.config import describe_resize
from tecajax.models.model import Model, ModelMetadata
from tecajax.storage.files import read_json, write_json
from tecajax.storage.formats import SUPPORTS_VERSION
from tecajax.storage.loading import load_classifier
from tecajax.training.erm import ErmTrainingConfig, make_validation_views, train_erm
from tecajax.training.loop import MODEL_FILE, remove_checkpoints


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One held-out domain under one seed, with the other domains' two splits."""

    domain: str
    seed: int
    test: ImageSet
    training: Sequence[ImageSet]
    validation: Sequence[ImageSet]


class DomainBedBenchmark(Benchmark):
    def __init__(
        self, settings: DomainBedSettings, configs: Sequence[RunConfig], resources: ResourceCache
    ) -> None:
        self._settings, self.preset = settings, IMAGENET
        domains, mismatch = _open_checked_domains(settings)
        held_out = [name.strip() for name in (settings.domains or ",".join(domains)).split(",")]
        for name in held_out:
            check_choice("domain", name, domains)
        self._trials = [
            _build_trial(domains, name, settings.seed + index)
            for name in domains
            if name in held_out
            for index in range(settings.trials)
        ]
        self.classifier = resources.load_classifier(settings.model or "resnet50")
        self._size = self.classifier.metadata.image_size

        episodes = []
        for trial in self._trials:
            key = (trial.test.origin, self._size, settings.bit_depth)
            images = self._resize_images(trial.test)
            images = resources.images.share_images(key, images, len(configs))
            episodes.append([Segment(trial.domain, 0, images, {"seed": trial.seed})])
        all_images = concatenate_sets(list(domains.values()))
        labels = {name: index for index, name in enumerate(all_images.classes)}
        self.stream = build_sequential_stream(episodes, labels)
        domain_names = ",".join(name for name in domains if name in held_out)
        self.resolved_settings = settings.to_record() | {"domains": domain_names}
        self.data = {"images": all_images.compute_fingerprint(), "not_published": mismatch}
        self.content_hashes = {"image content": hash_contents(all_images)}
        self.preprocessing = {
            "input_size": self._size,
            "first_image_size": all_images.read(all_images.names[0]).image.shape[:2],
            "resize": describe_resize(ModelMetadata(crop_mode="squash")),
            "corruption_size": None,
        }

    def start_run(
        self,
        config: RunConfig,
        options: Mapping[str, Any],
        enhancer: Model | None,
        output_directory: Path,
    ) -> RunStart:
        batch_size = self.resolved_settings["batch_size"]

        def init_state(trial: _Trial, overrides: Mapping[str, Any]) -> State:
            source = concatenate_sets(trial.training)
            source = self._resize_images(
                source.sample_images(config.fisher_image_count, trial.seed)
            )
            settings = dataclasses.replace(self._settings, seed=trial.seed)
            classifier, merged = (
                self._ensure_classifier(trial, output_directory),
                {**options, **overrides},
            )
            return config.build_initial_state(
                merged, classifier, enhancer, source, batch_size, settings
            )

        tags: list[dict[str, Any]] = []
        for trial in self._trials:
            self._ensure_classifier(trial, output_directory)
            tags.append({})
            if config.method == "t3a" and "supports" not in options:
                pipeline_hash = _hash_json([config.switches, enhancer and enhancer.metadata.sha256])
                path = (
                    self._get_trial_directory(trial, output_directory)
                    / f"supports-{pipeline_hash}.json"
                )
                tags[-1]["supports"] = self._choose_supports(trial, path, init_state)
        fisher_image_count = min(config.fisher_image_count, sum(map(len, self._trials[0].training)))
        return RunStart(lambda i: init_state(self._trials[i], tags[i]), fisher_image_count, tags)

    def get_example_segments(self, output_directory: Path) -> list[tuple[Segment, Model]]:
        pairs = list(zip(self.stream.segments, self._trials, strict=True))[:: self._settings.trials]
        return [
            (segment, self._ensure_classifier(trial, output_directory)) for segment, trial in pairs
        ]

    def _choose_supports(
        self, trial: _Trial, path: Path, init_state: Callable[[_Trial, Mapping[str, Any]], State]
    ) -> int:
        """Returns T3A's `supports` with the best accuracy on the training domains' validation."""
        if not path.exists():
            views = [make_validation_views(v, self._size, trial.seed) for v in trial.validation]
            frozen, batch_size = init_state(trial, {}).frozen, self.resolved_settings["batch_size"]
            accuracies = compute_accuracy_by_supports(
                frozen, views, self.stream.labels, batch_size, self._settings.workers
            )
            write_json(path, {"version": SUPPORTS_VERSION, "accuracies": accuracies})
        stored = read_json(path, SUPPORTS_VERSION)["accuracies"]
        return int(max(stored, key=stored.get))

    def _ensure_classifier(self, trial: _Trial, output_directory: Path) -> Model:
        """Loads the trial's classifier, after training it if its file does not exist."""
        directory = self._get_trial_directory(trial, output_directory)
        if not (directory / MODEL_FILE).exists():
            inputs = (trial.training, trial.validation, self._build_erm_config(trial))
            train_erm(self.classifier, *inputs, directory, self._settings.workers)
            remove_checkpoints(directory)
        # Equal metadata in all trials lets them share compiled programs.
        return load_classifier(directory).replace(metadata=self.classifier.metadata)

    def _build_erm_config(self, trial: _Trial) -> ErmTrainingConfig:
        return ErmTrainingConfig(
            steps=self._settings.steps,
            batch_size=self.resolved_settings["batch_size"] * len(trial.training),
            lr=self._settings.train_lr,
            seed=trial.seed,
            validate_every=self._settings.validate_every,
        )

    def _get_trial_directory(self, trial: _Trial, output_directory: Path) -> Path:
        """The name hashes every input of the training, so that groups of runs can share it."""
        config = self._build_erm_config(trial)
        inputs: list[Any] = [vars(config), self.classifier.metadata.sha256, self.data]
        if self._settings.class_names:
            inputs.append(list(self.stream.labels))
        name = f"{self._settings.dataset}-{trial.domain}-{trial.seed}-{_hash_json(inputs)}"
        return output_directory / "classifiers" / name

    def _resize_images(self, images: ImageSet) -> ImageSet:
        return images.map(lambda image, _: preprocessing.resize_to_square(image, self._size))


def _open_checked_domains(settings: DomainBedSettings) -> tuple[dict[str, ImageSet], str | None]:
    """Returns the domains and their count mismatch, which only an explicit subset may have."""
    root = DatasetRequest(settings.dataset, settings.data_dir).require_data_dir()
    names = read_image_list(settings.image_list) if settings.image_list else None
    domains = open_domains(settings.dataset, root, names, settings.bit_depth)
    domains = {name: order_classes(part, settings.class_names) for name, part in domains.items()}
    mismatch = describe_count_mismatch(settings.dataset, list(domains.values()))
    if mismatch and not (names or settings.samples):
        raise InputError(
            f"{root} is not the published {settings.dataset}: {mismatch}. Complete it, or choose "
            "a subset with --samples or --image-list."
        )
    if settings.samples:
        domains = {
            name: images.shuffle_images(settings.seed).take_first(settings.samples)
            for name, images in domains.items()
        }
    return domains, mismatch


def _build_trial(domains: Mapping[str, ImageSet], held_out: str, seed: int) -> _Trial:
    splits = {name: split_domain(domains[name], index, seed) for index, name in enumerate(domains)}
    test, _ = splits.pop(held_out)
    return _Trial(held_out, seed, test, *zip(*splits.values(), strict=True))


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
