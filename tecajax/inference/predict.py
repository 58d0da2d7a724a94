"""Adapts on a directory of unlabelled images, and writes the outputs of `predict` or `enhance`."""

import dataclasses
from pathlib import Path

import numpy as np

from tecajax.core.export import export, is_unadapted
from tecajax.core.exported_pipeline import ExportedPipeline
from tecajax.data import unlabeled_directory
from tecajax.data.class_names import get_class_names
from tecajax.data.content_hash import hash_contents, hash_files
from tecajax.data.datasets.directory import open_directory
from tecajax.data.discovery import check_output_directory, require_directory
from tecajax.data.image_set import ImageSet, format_indices
from tecajax.data.text_files import read_image_list
from tecajax.errors import InputError, check_choice
from tecajax.evaluation.image_metrics import ImageMetrics
from tecajax.evaluation.legacy_outputs import discard_outdated_progress
from tecajax.evaluation.model_loading import choose_enhancer
from tecajax.evaluation.results import format_run_title
from tecajax.evaluation.run_config import RunConfig, build_run_configs
from tecajax.evaluation.runner import evaluate_stream
from tecajax.evaluation.settings import PredictSettings, remove_path_settings
from tecajax.evaluation.stream import Segment, build_sequential_stream
from tecajax.inference.classifier_overrides import load_overridden_classifier
from tecajax.inference.enhanced_images import EnhancedImageWriter
from tecajax.inference.health_page import Diagnostics, diagnose_run, write_health_page
from tecajax.inference.model_export import EXPORT_FILES, check_export, write_export
from tecajax.inference.predictions_file import write_predictions_file
from tecajax.methods.presets import PRESETS
from tecajax.models.config import describe_model_config
from tecajax.models.model import DTYPES, Model
from tecajax.models.preprocessing import get_size_family, preprocess_image
from tecajax.runtime.memory import check_batches_fit
from tecajax.storage.files import claim_output_directory, release_directory_on_error
from tecajax.storage.loading import load_enhancer
from tecajax.storage.progress_files import load_progress, save_progress

PREDICTIONS_FILE, HEALTH_PAGE_FILE, IMAGE_DIRECTORY = "predictions.csv", "health.html", "images"
_PROGRESS_FILE = "progress.safetensors"
_LABELS = {unlabeled_directory.USABLE: 0, unlabeled_directory.UNUSABLE: -1}


def predict_directory(
    settings: PredictSettings,
    output_directory: Path,
    *,
    writes_images: bool,
    export_format: str | None,
) -> Diagnostics:
    """Validates the inputs, adapts, writes the outputs and returns the run's diagnostics.

    A finished run keeps its final state, so repeating the call only rewrites the outputs.

    Args:
      settings: The command's flags.
      output_directory: A directory that is new or holds the same run.
      writes_images: Whether to write the enhanced images.
      export_format: The format of the adapted model, a key of `EXPORT_FILES`, or `None` for none.

    Raises:
      InputError: If an input is invalid, or no image has a prediction.
    """
    check_choice("dtype", settings.dtype, DTYPES)
    root, bit_depth = require_directory(settings.directory), settings.bit_depth
    listed_names = read_image_list(settings.image_list) if settings.image_list else None
    names = listed_names or unlabeled_directory.find_images(root)
    check_output_directory(output_directory, root, names)
    classifier = load_overridden_classifier(settings)
    class_names = get_class_names(classifier, settings.class_names)
    config, enhancer = _build_run_config(settings, classifier), None
    if export_format is not None:
        named_classifier = _replace_names(classifier, class_names)
        check_export(export_format, named_classifier, config.uses_enhancer, output_directory)
    if config.uses_enhancer:
        enhancer = load_enhancer(choose_enhancer(settings.enhancer, classifier))

    metadata = classifier.metadata
    preset = PRESETS["demo" if metadata.name == "demo" else get_size_family(metadata.image_size)]
    batch_size, workers = settings.batch_size or preset.batch_size, settings.workers
    options = config.resolve_options(preset, settings.lr, batch_size)
    config.check_options(options, classifier, enhancer, batch_size)
    check_batches_fit(min(batch_size, len(names)), metadata.image_size, workers)
    source = _open_source_images(settings, config, classifier)
    stream_order = listed_names or unlabeled_directory.interleave_directories(names)
    images = unlabeled_directory.open_unlabeled_images(root, stream_order, metadata, bit_depth)
    stream = build_sequential_stream([[Segment("", 0, images)]], _LABELS)
    writer = (
        EnhancedImageWriter(stream, output_directory / IMAGE_DIRECTORY) if writes_images else None
    )

    identity = remove_path_settings(settings.to_record()) | {
        "command": "enhance" if writes_images else "predict",
        "model": metadata.sha256,
        "enhancer": enhancer and enhancer.metadata.sha256,
        "list of files": hash_files(root, images.names),
        "source": source and source.compute_fingerprint(),
        "options": config.get_identity(options),
        "source image content": source and hash_contents(source),
        **describe_model_config(classifier),
    }
    identity = {key: x for key, x in identity.items() if key not in ("export", "export_format")}
    progress_file = output_directory / _PROGRESS_FILE
    step_count = len(stream.split_into_steps(batch_size))
    claim_output_directory(
        output_directory,
        identity,
        (
            PREDICTIONS_FILE,
            HEALTH_PAGE_FILE,
            *EXPORT_FILES.values(),
            _PROGRESS_FILE,
            *[IMAGE_DIRECTORY] * writes_images,
        ),
        lambda: discard_outdated_progress(progress_file, step_count, metadata, bit_depth),
    )
    if writer and progress_file.exists():
        metrics = ImageMetrics.from_arrays(load_progress(progress_file)[1], stream)
        if not writer.has_files(np.flatnonzero((metrics.label >= 0) & metrics.is_processed)):
            progress_file.unlink()  # An image depends on the state at its step, so restart the run.
    title = format_run_title(config.method, config.teca)
    with release_directory_on_error(output_directory):
        initial_state = config.build_initial_state(
            options, classifier, enhancer, source, batch_size, settings
        )
        if export_format:
            export(initial_state)  # Raises now if the method or the head allows no export.
        metrics, state = evaluate_stream(
            lambda _: initial_state, stream, batch_size, workers, progress_file, title, writer
        )
    save_progress(progress_file, step_count, state, metrics.to_arrays())

    output_names = class_names or format_indices(classifier.network.num_classes or 0)
    stream_indices = {name: index for index, name in enumerate(images.names)}
    write_predictions_file(
        output_directory / PREDICTIONS_FILE,
        metrics,
        enumerate(names) if listed_names else ((stream_indices[name], name) for name in names),
        output_names,
        lambda name: unlabeled_directory.get_failure_status(root / name, bit_depth),
    )
    diagnostics = diagnose_run(f"{title} with {metadata.name}", metrics, stream)
    write_health_page(output_directory / HEALTH_PAGE_FILE, diagnostics, metrics, output_names)
    if not metrics.has_prediction.any():
        raise InputError(
            f"None of the {len(images):,} images of {root} has a prediction: the status column of "
            f"{output_directory / PREDICTIONS_FILE} gives the causes."
        )
    if export_format:
        model = _replace_names(export(state), class_names)
        diagnostics.findings.extend(write_export(export_format, model, output_directory))
        if is_unadapted(state):
            diagnostics.findings.append(
                f"The exported model is {metadata.name} unadapted: the run did not change it."
            )
    return diagnostics


def _replace_names(model: Model, names: tuple[str, ...] | None) -> Model:
    return model.replace(metadata=dataclasses.replace(model.metadata, names=names))


def _build_run_config(settings: PredictSettings, classifier: Model) -> RunConfig:
    config, *other_configs = build_run_configs([settings])[0]
    if other_configs:
        raise InputError(f"--method={settings.method} names several methods: give one.")
    # An exported model has no adaptable parameters.
    if config.method == "default" and ExportedPipeline.from_model(classifier):
        config = dataclasses.replace(config, method="source", options={})
    return config.load_auxiliary_models(settings.flow, classifier)


def _open_source_images(
    settings: PredictSettings, config: RunConfig, classifier: Model
) -> ImageSet | None:
    if not config.fisher_image_count:
        return None
    if settings.source_dir is None:
        raise InputError(
            f"{config.spec.title} needs clean source images: give --source-dir, or drop --method."
        )
    images = open_directory(settings.source_dir, None, settings.bit_depth)
    images = images.shuffle_images(settings.seed)
    images = images.map(lambda image, _: preprocess_image(image, classifier.metadata))
    return images.take_first(min(config.fisher_image_count, len(images)))
