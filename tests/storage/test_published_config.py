import math

import numpy as np
import pytest

import tecajax
from tecajax.models.preprocessing import preprocess_image
from tecajax.storage.model_files import save_model
from tests.storage.pytorch_checkpoints import build_resnet_state, build_vit_state, write_checkpoint

pytestmark = pytest.mark.usefixtures("block_pytorch")

PRETRAINED_CFG = {
    "input_size": [3, 32, 32],
    "mean": [0.5] * 3,
    "std": [0.25] * 3,
    "crop_pct": 0.9,
    "crop_mode": "squash",
    "interpolation": "lanczos",
}
NAMES = ["normal", "defect"]


def load_checkpoint(directory, state=None, **configs):
    return tecajax.load_classifier(write_checkpoint(directory, state, **configs))


def get_geometry(model):
    metadata = model.metadata
    resize_size = math.floor(metadata.input_size / metadata.crop_fraction)
    return (
        metadata.input_size,
        resize_size,
        metadata.crop_mode,
        metadata.interpolation,
        metadata.crop_rounding,
    )


@pytest.mark.parametrize(
    "config",
    [
        {"pretrained_cfg": PRETRAINED_CFG, "label_names": NAMES},
        {"pretrained_cfg": PRETRAINED_CFG | {"label_names": NAMES}},
        {"pretrained_cfg": PRETRAINED_CFG | {"label_names": ["stale"]}, "label_names": NAMES},
        {"pretrained_cfg": PRETRAINED_CFG, "label_names": NAMES, "model_type": "timm_wrapper"},
        PRETRAINED_CFG | {"labels": NAMES},
        PRETRAINED_CFG | {"labels": NAMES, "pretrained_cfg": None, "model_args": None},
        PRETRAINED_CFG | {"labels": NAMES, "model_args": {"act_layer": "relu", "drop_rate": 0.1}},
    ],
)
def test_timm_config_formats_are_equivalent(config, tmp_path):
    model = load_checkpoint(tmp_path, config={"architecture": "resnet18", **config})
    assert get_geometry(model) == (32, 35, "squash", "lanczos", "nearest")
    assert (model.mean.tolist(), model.std.tolist()) == ([0.5] * 3, [0.25] * 3)
    assert model.metadata.names == tuple(NAMES)


def test_missing_timm_keys_have_timm_defaults(tmp_path):
    config = {"architecture": "resnet18", "pretrained_cfg": {"input_size": None}}
    model = load_checkpoint(tmp_path, config=config)
    assert get_geometry(model) == (224, 256, "center", "bicubic", "nearest")


def test_preprocessing_survives_save_and_load(tmp_path):
    model = load_checkpoint(tmp_path, config=PRETRAINED_CFG)
    save_model(tmp_path / "saved.safetensors", model)
    loaded = tecajax.load_classifier(tmp_path / "saved.safetensors")
    assert get_geometry(loaded) == (32, 35, "squash", "lanczos", "nearest")


def test_vit_without_processor_config_has_vit_processor_defaults(tmp_path):
    model = load_checkpoint(tmp_path, build_vit_state())
    assert get_geometry(model) == (16, 16, "squash", "bilinear", "floor")
    assert model.mean.tolist() == model.std.tolist() == [0.5] * 3
    assert model.network.module.epsilon == 1e-12


def test_timm_width_override_keeps_architecture_head_count(tmp_path):
    config = {"architecture": "vit_large_patch16_224", "model_args": {"embed_dim": 64}}
    model = load_checkpoint(tmp_path, build_vit_state("timm"), config=config)
    assert model.network.module.heads == 16


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": 224}, (224, 256, "center", "bicubic")),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.9}, (384, 384, "squash", "bicubic")),
        ({"image_processor_type": "ViTImageProcessorFast"}, (224, 224, "squash", "bilinear")),
        ({"feature_extractor_type": "DeiTFeatureExtractor"}, (224, 256, "squash", "bicubic")),
        (
            {"image_processor_type": "DeiTImageProcessor", "do_center_crop": False, "resample": 0},
            (256, 256, "squash", "nearest"),
        ),
        *(
            (
                {"image_processor_type": "DeiTImageProcessor", "size": {"shortest_edge": size}},
                (224, size, "center", "bicubic"),
            )
            for size in range(225, 236)  # 224 / (224 / size) can round to less than size.
        ),
    ],
)
def test_image_processor_sets_geometry(processor, expected, tmp_path):
    model = load_checkpoint(tmp_path, preprocessor_config=processor)
    assert get_geometry(model) == (*expected, "floor")


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"do_normalize": False, "image_mean": [0.3] * 3}, 0.2),
        ({"do_normalize": False, "do_rescale": False}, 51),
        ({"do_rescale": False, "image_mean": [101] * 3, "image_std": 25}, -2),
        ({"rescale_factor": 2 / 255, "image_mean": 1, "image_std": 1}, -0.6),
        ({"image_mean": None, "size": 32}, -0.6),
        ({"do_normalize": None}, 0.2),
    ],
)
def test_image_processor_sets_normalization(processor, expected, tmp_path):
    model = load_checkpoint(tmp_path, preprocessor_config=processor)
    np.testing.assert_allclose(model.normalize_pixels(np.full(3, 51 / 255)), expected, rtol=1e-6)


def test_nested_image_processor_config_is_read(tmp_path):
    model = load_checkpoint(tmp_path, processor_config={"image_processor": {"size": 48}})
    assert model.metadata.input_size == 48


def test_border_mode_pads_with_imagenet_mean(tmp_path):
    model = load_checkpoint(tmp_path, config={"crop_mode": "border"})
    assert preprocess_image(np.zeros((4, 40, 3), np.uint8), model.metadata)[0, 0].tolist() == [
        124,
        116,
        104,
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            ({"architecture": "resnet18", "model_args": {key: value}}, f"model_args.{key}")
            for key, value in {
                "act_layer": "silu",
                "output_stride": 8,
                "aa_layer": "blur",
                "norm_layer": "groupnorm",
                "global_pool": "max",
                "future_argument": 1,
            }.items()
        ),
        ({"architecture": "resnet18", "act_layer": "silu"}, "act_layer"),
        ({"architecture": "deit_tiny_patch16_224"}, "architecture"),
        ({"pretrained_cfg": {"future_key": 1}}, "pretrained_cfg.future_key"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset"),
        ({"input_size": [3, 32, 64]}, "input_size"),
        ({"input_size": [1, 32, 32]}, "input_size"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"interpolation": "random"}, "interpolation"),
        ({"crop_mode": "border", "mean": 0.5}, "crop_mode"),
        ({"model_type": "resnet", "downsample_in_first_stage": True}, "downsample_in_first_stage"),
        ({"model_type": "resnet", "auto_map": {}}, "auto_map"),
        ({"model_type": "regnet"}, "model_type"),
        ({"problem_type": "multi_label_classification"}, "multi_label_classification"),
        ({"problem_type": "regression"}, "problem_type"),
        ({"id2label": {"0": "a", "2": "b"}}, "id2label.*consecutive"),
        ({"label_names": ["a", "b", "c"]}, "label_names.*one name per output"),
        ([], "JSON object"),
    ],
)
def test_unsupported_config_is_refused_by_name(config, message, tmp_path):
    with pytest.raises(tecajax.InputError, match=message):
        load_checkpoint(tmp_path, config=config)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ({"do_resize": False}, "do_resize"),
        ({"do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"image_processor_type": "MobileViTImageProcessor"}, "image_processor_type"),
        ({"size": {"height": 16, "width": 32}}, "size="),
        ({"size": {"shortest_edge": 16}}, "do_center_crop"),
        ({"size": {"shortest_edge": 16, "longest_edge": 32}}, "size.longest_edge"),
        ({"do_center_crop": True}, "crop_size is missing"),
    ],
)
def test_unsupported_image_processor_is_refused_by_name(processor, message, tmp_path):
    with pytest.raises(tecajax.InputError, match=message):
        load_checkpoint(tmp_path, build_vit_state(), preprocessor_config=processor)


@pytest.mark.parametrize(
    ("logit_count", "config", "expected"),
    [
        (2, {"id2label": {"1": "a", "2": "b"}}, ("a", "b")),
        (2, {"id2label": {"10": "b", "9": "a"}}, ("a", "b")),
        (2, {"label2id": {"b": "1", "a": "0"}}, ("a", "b")),
        (2, {"id2label": {"1": "LABEL_1", "2": "LABEL_2"}}, None),
        (1, {"label_names": ["a", "b"]}, ("a", "b")),
        (1, {"id2label": {"1": "b"}, "problem_type": "multi_label_classification"}, ("b",)),
    ],
)
def test_class_names_are_read_in_output_order(logit_count, config, expected, tmp_path):
    model = load_checkpoint(tmp_path, build_resnet_state(logit_count), config=config)
    assert model.metadata.names == expected


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    10**400,
    math.nan,
    "",
    "a\nb",
    [],
    [None],
    [[1]],
    {"a": {}},
]


@pytest.mark.parametrize(
    ("library", "location", "keys"),
    [
        ("timm", "config", "architecture pretrained_cfg model_args label_names global_pool"),
        ("timm", "config.pretrained_cfg", " ".join(PRETRAINED_CFG)),
        ("timm", "config.model_args", "num_heads depth img_size patch_size embed_dim act_layer"),
        ("transformers", "config", "model_type id2label label2id problem_type architectures"),
        ("transformers", "config", "num_attention_heads num_hidden_layers layer_norm_eps"),
        ("transformers", "preprocessor_config", "size crop_size resample do_center_crop"),
        ("transformers", "preprocessor_config", "image_mean image_std rescale_factor do_rescale"),
        ("transformers", "preprocessor_config.size", "height shortest_edge"),
    ],
)
def test_any_config_value_gives_valid_model_or_input_error(library, location, keys, tmp_path):
    filename, _, section = location.partition(".")
    for key in keys.split():
        for value in INVALID_VALUES:
            config = {section: {key: value}} if section else {key: value}
            try:
                model = load_checkpoint(tmp_path, build_vit_state(library), **{filename: config})
            except tecajax.InputError as error:
                assert "\n" not in str(error) and key in str(error)
            else:
                image = preprocess_image(np.zeros((5, 9, 3), np.uint8), model.metadata)
                assert (
                    image.shape == (16, 16, 3) and np.isfinite(model.normalize_pixels(image)).all()
                )
