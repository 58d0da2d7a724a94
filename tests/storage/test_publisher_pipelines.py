"""Comparison of loading and preprocessing with timm's and transformers' own."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import tecajax
from tecajax.cli.main import main
from tecajax.models.preprocessing import preprocess_image
from tests.files import save_image
from tests.networks.published import assert_same_logits
from tests.storage.pytorch_checkpoints import write_checkpoint

pytestmark = pytest.mark.torch

PHOTO_COUNT = 16
IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    for shape in [(75, 100), (101, 67), (20, 27), (51, 50), (90, 90), (11, 200)]
]


def assert_same_inputs(model, transform):
    for image in IMAGES:
        actual = model.normalize_pixels(
            preprocess_image(np.asarray(image), model.metadata) / np.float32(255)
        )
        expected = np.asarray(transform(image)).transpose(1, 2, 0)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("crop_pct", "interpolation"), [(0.95, "bicubic"), (0.875, "bilinear"), (1.15, "lanczos")]
)
def test_inputs_equal_timm_transform(crop_mode, crop_pct, interpolation, tmp_path):
    import timm

    config = {
        "input_size": [3, 32, 32],
        "crop_pct": crop_pct,
        "crop_mode": crop_mode,
        "interpolation": interpolation,
    }
    model = tecajax.load_classifier(write_checkpoint(tmp_path, config={"pretrained_cfg": config}))
    data_config = timm.data.resolve_data_config(pretrained_cfg=config)
    assert_same_inputs(model, timm.data.create_transform(**data_config))


@pytest.mark.parametrize(
    ("processor", "config"),
    [
        ("ViT", {"size": 32}),
        ("ViT", {"size": 32, "do_normalize": None, "do_rescale": None}),
        ("ViT", {"size": 32, "do_rescale": False, "do_normalize": False, "resample": 0}),
        ("ViT", {"size": {"shortest_edge": 39}, "do_center_crop": True, "crop_size": 32}),
        ("ViT", {"size": 32, "crop_size": 24, "crop_pct": 0.5, "rescale_factor": 0.01}),
        ("DeiT", {"size": 39, "crop_size": 32}),
        ("DeiT", {"size": 28, "crop_size": 32}),
        ("ConvNext", {"size": 32, "crop_pct": 0.9}),
        ("ConvNext", {"size": 32, "do_center_crop": True, "crop_size": 28}),
        ("ConvNext", {"size": 384}),
        *((name, {}) for name in ("Beit", "Bit", "CLIP", "EfficientNet", "Levit", "MobileNetV1")),
        *((name, {}) for name in ("MobileNetV2", "PoolFormer", "Pvt", "Segformer", "Siglip")),
        ("Beit", {"size": 39, "do_center_crop": True, "crop_size": 32, "do_reduce_labels": False}),
        ("CLIP", {"size": 36, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"size": 32, "include_top": False, "image_std": [0.2, 0.3, 0.4]}),
        ("Levit", {"size": {"height": 40, "width": 40}, "crop_size": 32}),
        ("PoolFormer", {"size": {"height": 32, "width": 32}, "crop_size": 32, "crop_pct": 0.8}),
    ],
)
def test_inputs_equal_transformers_processor(processor, config, tmp_path):
    import transformers

    config = config | {"image_processor_type": f"{processor}ImageProcessor"}
    model = tecajax.load_classifier(write_checkpoint(tmp_path, preprocessor_config=config))
    reference = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(tmp_path)
    assert_same_inputs(model, lambda image: reference(image).pixel_values[0])


@pytest.mark.parametrize("model_type", ["vit", "resnet"])
def test_transformers_shards_and_state_dict_match_logits(model_type, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    options = {
        "vit": {
            "hidden_size": 8,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "intermediate_size": 4,
            "image_size": 32,
            "initializer_range": 0.5,
        },
        "resnet": {"embedding_size": 4, "hidden_sizes": [16, 32], "depths": [1, 1]},
    }
    config = transformers.AutoConfig.for_model(model_type, **options[model_type])
    reference = transformers.AutoModelForImageClassification.from_config(config).eval()
    reference.save_pretrained(tmp_path, max_shard_size="2KB")
    processor = (
        transformers.ViTImageProcessor
        if model_type == "vit"
        else transformers.ConvNextImageProcessor
    )
    processor(size=32).save_pretrained(tmp_path)
    torch.save({"model_state_dict": reference.state_dict()}, tmp_path / "weights.pt")
    for path in (tmp_path, tmp_path / "weights.pt"):
        assert_same_logits(tecajax.load_classifier(path), lambda x: reference(x).logits, [(32, 32)])


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("resnet18", {"layers": (1, 1, 1, 1), "channels": (64, 128, 256, 512)}),
        ("vit_tiny_patch16_224", {"embed_dim": 12, "depth": 1, "img_size": 32}),
    ],
)
def test_timm_export_matches_logits_and_inputs(architecture, arguments, tmp_path):
    import timm

    reference = timm.create_model(architecture, num_classes=2, **arguments).eval()
    timm.models._hub.save_for_hf(
        reference, tmp_path, {"label_names": ["a", "b"]}, safe_serialization=True
    )
    model = tecajax.load_classifier(tmp_path)
    assert_same_logits(model, reference, [(32, 32)])
    data_config = timm.data.resolve_data_config(
        json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    )
    assert_same_inputs(model, timm.data.create_transform(**data_config))


def predict_with_publisher(repository_id, photos):
    """Returns the top class name and its confidence for each photo."""
    import timm
    import torch
    import transformers

    if not repository_id.startswith("timm/"):
        results = transformers.pipeline("image-classification", repository_id)(photos, top_k=1)
        return [(result["label"], result["score"]) for (result,) in results]
    model = timm.create_model(f"hf-hub:{repository_id}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        rows = model(torch.stack([transform(photo) for photo in photos])).softmax(-1)
    return [(int(row.argmax()), float(row.max())) for row in rows]


@pytest.mark.published
@pytest.mark.photos
@pytest.mark.parametrize(
    "repository_id",
    [
        "timm/resnet50.a1_in1k",
        "timm/deit_tiny_patch16_224.fb_in1k",
        "microsoft/resnet-50",
        "google/vit-base-patch16-224",
        "timm/convnext_tiny.fb_in1k",
        "timm/efficientnet_b0.ra_in1k",
        "timm/mobilenetv3_large_100.ra_in1k",
        "microsoft/swin-tiny-patch4-window7-224",
    ],
)
def test_predictions_match_publisher_pipeline(repository_id, data_directory):
    paths = sorted((data_directory / "imagenet-train").glob("*/*"))[::80]
    images = (Image.open(path).convert("RGB") for path in paths)
    photos = list(itertools.islice((x for x in images if x.width != x.height), PHOTO_COUNT))
    assert len(photos) == PHOTO_COUNT
    # A shorter edge of 256 pixels, which most of these photos have, would skip some models' resize.
    photos = [ImageOps.scale(photo, 1 + index / 10) for index, photo in enumerate(photos)]
    expected_classes, expected_confidences = zip(
        *predict_with_publisher(repository_id, photos), strict=True
    )

    for index, photo in enumerate(photos):
        save_image(Path(f"photos/{index}.png"), np.asarray(photo))
    flags = f"--model={repository_id} --method=source --batch-size={PHOTO_COUNT} --output=out"
    main(["predict", "photos", *flags.split()])
    with Path("out/predictions.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    confidences = np.array([float(row["confidence"]) for row in rows])
    max_difference = np.abs(confidences - expected_confidences).max()
    print(f"{repository_id}: maximum confidence difference {max_difference:.6f}")
    column = "label" if repository_id.startswith("timm/") else "name"
    assert [row[column] for row in rows] == list(map(str, expected_classes))
    assert max_difference < 0.01


@pytest.mark.published
def test_published_backbone_without_head_is_refused():
    with pytest.raises(tecajax.InputError, match="has no classification head"):
        tecajax.load_classifier("facebook/dinov2-small")
