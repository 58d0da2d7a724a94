"""The benchmark of `ctta` and `ptta`: a classifier, a shifted stream and clean source images."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tecajax.data.class_names import read_wordnet_ids
from tecajax.data.content_hash import hash_contents
from tecajax.data.corruptions import Corruptor
from tecajax.data.datasets.clean import open_clean_dataset
from tecajax.data.datasets.registry import Shift, get_dataset_spec
from tecajax.data.image_set import ImageSet
from tecajax.data.labels import map_labels
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.benchmark import Benchmark, ResourceCache, RunStart
from tecajax.evaluation.class_masking import apply_class_subset
from tecajax.evaluation.run_config import RunConfig
from tecajax.evaluation.settings import CorruptionSettings
from tecajax.evaluation.stream import Segment
from tecajax.evaluation.stream_images import open_stream_images
from tecajax.evaluation.tasks import CLEAN, arrange_stream, plan_episodes, resolve_corruptions
from tecajax.methods.presets import PRESETS
from tecajax.models import preprocessing
from tecajax.models.config import describe_resize
from tecajax.models.model import Model, ModelMetadata


class CorruptedBenchmark(Benchmark):
    def __init__(
        self, settings: CorruptionSettings, configs: Sequence[RunConfig], resources: ResourceCache
    ) -> None:
        dataset, protocol, self._settings = settings.dataset, settings.preprocess, settings
        spec = get_dataset_spec(dataset)
        check_choice("preprocessing", protocol, ("native", "paper"))
        episodes = plan_episodes(settings)
        fisher_count = max(config.fisher_image_count for config in configs)
        if fisher_count and settings.source_dir is None and not spec.has_training_split:
            config = next(config for config in configs if config.fisher_image_count)
            alternative = ", or use --method=eta, which needs none" * (config.method == "eata")
            raise InputError(
                f"{config.spec.title} needs clean source images: give --source-dir{alternative}."
            )

        shifts = [shift for episode in episodes for shift in episode]
        unique_shifts = list(dict.fromkeys(shifts))
        sets, description = open_stream_images(settings, unique_shifts)
        model_name = settings.model or spec.default_model or _infer_model_name(dataset, sets[0])
        classifier = resources.load_classifier(model_name)
        self.classifier, labels, self.class_subset = apply_class_subset(
            classifier,
            map_labels(sets[0], classifier, settings.class_names),
            masks_logits=settings.mask_classes or spec.masks_classes,
        )
        metadata = classifier.metadata
        size = spec.corruption_size or metadata.image_size
        size_family = preprocessing.get_size_family(size)
        self.preset = PRESETS[spec.preset_name or size_family]
        self.content_hashes = {"image content": "; ".join(map(hash_contents, sets))}
        has_stored_shifts = spec.open_corrupted is not None or bool(settings.domains)
        is_generated = not has_stored_shifts and any(name != CLEAN for name, _ in unique_shifts)
        self.preprocessing = _describe_preprocessing(sets[0], metadata, protocol)
        self.preprocessing["corruption_size"] = size if is_generated else None
        if not has_stored_shifts:
            corruptor = Corruptor(size_family, settings.seed, settings.frost_dir)
            sets = [_corrupt_images(sets[0], corruptor, size, s, protocol) for s in unique_shifts]
            description |= corruptor.describe()
            self.content_hashes["frost textures"] = corruptor.hash_frost_textures()

        preprocessor = _make_preprocessor(metadata, protocol)
        pixel_key = (
            (dataset, settings.data_dir, settings.frost_dir, settings.seed, settings.bit_depth),
            (protocol, has_stored_shifts, metadata.image_size, *describe_resize(metadata).values()),
        )
        segments = {}
        for shift, images in zip(unique_shifts, sets, strict=True):
            key, use_count = (pixel_key, shift), shifts.count(shift) * len(configs)
            cached = resources.images.share_images(key, images.map(preprocessor), use_count)
            segments[shift] = Segment(*shift, cached)
        episode_segments = [[segments[shift] for shift in episode] for episode in episodes]
        self.stream = arrange_stream(settings, episode_segments, labels)

        first_images = self.stream.segments[0].images
        batch_size = settings.batch_size or self.preset.batch_size
        self.resolved_settings = settings.to_record() | {
            "batch_size": batch_size,
            "corruptions": resolve_corruptions(settings),
            "samples": settings.samples if settings.domains else len(first_images),
        }
        distinct_sets = (
            [s.images for s in segments.values()] if settings.domains else [first_images]
        )
        fingerprints = "; ".join(images.compute_fingerprint() for images in distinct_sets)
        self.data: dict[str, Any] = {**description, "images": fingerprints}
        if self.classifier is not classifier:  # An identity without this key must not match.
            self.data["masked_to_classes"] = self.classifier.network.num_classes
        self._source = None
        if fisher_count:
            source = _open_source_images(settings).sample_images(fisher_count, settings.seed)
            self._source = source.map(_make_preprocessor(metadata, "native"))
            self.source_fingerprint = self._source.compute_fingerprint()
            self.content_hashes["source image content"] = hash_contents(self._source)

    def start_run(
        self,
        config: RunConfig,
        options: Mapping[str, Any],
        enhancer: Model | None,
        output_directory: Path,
    ) -> RunStart:
        source, batch_size = self._source, self.resolved_settings["batch_size"]
        state = config.build_initial_state(
            options, self.classifier, enhancer, source, batch_size, self._settings
        )
        fisher_count = len(source) if source and config.fisher_image_count else 0
        return RunStart(lambda episode: state, fisher_count)

    def get_example_segments(self, output_directory: Path) -> list[tuple[Segment, Model]]:
        segments = self.stream.segments
        most_severe = {part.name: part for part in sorted(segments, key=lambda s: s.severity)}
        names = dict.fromkeys(segment.name for segment in segments)
        return [(most_severe[name], self.classifier) for name in names]


def _open_source_images(settings: CorruptionSettings) -> ImageSet:
    """Returns the clean images of `--source-dir`, or else the data set's training split."""
    dataset, directory = settings.dataset, settings.data_dir
    if settings.source_dir is not None:
        dataset, directory = get_dataset_spec(dataset).source_dataset, settings.source_dir
    return open_clean_dataset(dataset, directory, "train", None, settings.bit_depth)


def _infer_model_name(dataset: str, images: ImageSet) -> str:
    if set(images.classes) <= set(read_wordnet_ids()):
        return "resnet50"
    raise InputError(
        f"No shipped model knows the classes of --dataset={dataset}: give --model, such as one "
        "from `tecajax train-classifier`."
    )


def _corrupt_images(
    images: ImageSet, corruptor: Corruptor, size: int, shift: Shift, protocol: str
) -> ImageSet:
    """Resizes to `size` as ImageNet-C did, and corrupts. Native clean images are unchanged."""
    corruption, severity = shift
    resized = images.map(lambda image, _: preprocessing.resize_if_needed(image, size))
    if corruption == CLEAN:
        return images if protocol == "native" else resized
    return resized.map(lambda image, name: corruptor(image, corruption, severity, name))


def _make_preprocessor(
    metadata: ModelMetadata, protocol: str
) -> Callable[[np.ndarray, str], np.ndarray]:
    if protocol == "paper":
        fraction = preprocessing.IMAGENET_CROP_FRACTION
        return lambda image, _: preprocessing.resize_and_crop(image, metadata.image_size, fraction)
    return lambda image, _: preprocessing.preprocess_image(image, metadata)


def _describe_preprocessing(
    images: ImageSet, metadata: ModelMetadata, protocol: str
) -> dict[str, Any]:
    if protocol == "paper":
        fraction = preprocessing.IMAGENET_CROP_FRACTION
        metadata = ModelMetadata(input_size=metadata.image_size, crop_fraction=fraction)
    return {
        "input_size": metadata.image_size,
        "first_image_size": images.read(images.names[0]).image.shape[:2],
        "resize": describe_resize(metadata),
    }
