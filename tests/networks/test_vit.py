import json
import re

import chex
import jax
import numpy as np
import pytest
from flax import traverse_util
from safetensors.numpy import save_file

import tecajax
from tecajax import methods
from tecajax.networks.classifiers.vit import ViT
from tecajax.storage.model_files import save_model
from tests import toy
from tests.networks.published import (
    assert_same_logits,
    convert_to_state_dict,
    count_parameters,
    draw_tensors,
)

TINY = ViT(width=128, heads=2, mlp_width=8, depth=2, patch_size=8, image_size=16, num_classes=5)
TIMM = [
    (r"^patches", "patch_embed.proj"),
    (r"^block(\d)\.(qkv|proj)", r"blocks.\1.attn.\2"),
    (r"^block(\d)\.fc", r"blocks.\1.mlp.fc"),
    (r"^block(\d)", r"blocks.\1"),
]
TRANSFORMERS = [
    (r"^patches", "vit.embeddings.patch_embeddings.projection"),
    (r"^cls_token", "vit.embeddings.cls_token"),
    (r"^pos_embed", "vit.embeddings.position_embeddings"),
    (r"^norm", "vit.layernorm"),
    (r"^head", "classifier"),
    (r"^block", "vit.encoder.layer."),
    (r"\.proj\.", ".attention.output.dense."),
    ("fc1", "intermediate.dense"),
    ("fc2", "output.dense"),
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
]


def to_transformers_state_dict(tensors):
    state = convert_to_state_dict(tensors, TRANSFORMERS)
    for key in [key for key in state if "qkv" in key]:
        for name, part in zip(("query", "key", "value"), np.split(state.pop(key), 3), strict=True):
            state[key.replace("qkv", f"attention.attention.{name}")] = part
    return state


def test_parameter_count_matches_timm():
    assert count_parameters(ViT(192, 3, 768)) == 5_717_416


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_published_state_dict_loads(library, tmp_path):
    tensors, module = draw_tensors(TINY), TINY
    state = convert_to_state_dict(tensors, TIMM)
    if library == "transformers":
        state, module = to_transformers_state_dict(tensors), TINY.clone(heads=4, epsilon=1e-12)
        config = {"model_type": "vit", "num_attention_heads": 4, "layer_norm_eps": 1e-12}
        (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(state, tmp_path / "model.safetensors")
    model = tecajax.load_classifier(tmp_path)
    assert model.network.module == module and model.metadata.input_size == 16
    chex.assert_trees_all_equal(traverse_util.flatten_dict(model.variables, sep="/"), tensors)
    save_model(tmp_path / "saved.safetensors", model)
    assert tecajax.load_classifier(tmp_path / "saved.safetensors").network == model.network


@pytest.mark.parametrize(
    ("missing", "config", "message"),
    [
        (r"1\.attention\.attention\.key\.bias", {}, "block1/qkv/bias is missing"),
        ("position", {}, "pos_embed is missing"),
        ("classifier", {}, "head/kernel is missing"),
        (r"layer\.1", {"num_hidden_layers": 2}, "block1/.* is missing"),
        ("nothing", {"num_hidden_layers": 1}, "block1/.* is extra"),
        ("nothing", {"hidden_act": "quick_gelu"}, "hidden_act='quick_gelu'"),
    ],
)
def test_mismatched_tensor_is_named_in_error(missing, config, message, tmp_path):
    state = to_transformers_state_dict(draw_tensors(TINY))
    remaining = {key: value for key, value in state.items() if not re.search(missing, key)}
    save_file(remaining, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", **config}))
    with pytest.raises(tecajax.InputError, match=message):
        tecajax.load_classifier(tmp_path)


def test_tent_adapts_layer_norm_and_bn_adapt_only_switches_logits():
    variables = jax.jit(TINY.init)(jax.random.key(0), np.zeros((1, 16, 16, 3), np.float32))
    model = tecajax.from_flax(TINY, variables, input_size=16)
    state = tecajax.init(methods.tent(), model)
    paths = traverse_util.flatten_dict(state.params)
    assert len(paths) == 10 and all(path[-2].startswith("norm") for path in paths)
    assert tecajax.adapt_step(state, toy.STREAM[0])[1].updated

    with pytest.raises(tecajax.InputError, match="no BatchNorm"):
        tecajax.init(methods.bn_adapt(), model)
    with pytest.raises(tecajax.InputError, match="resize them to 16x16"):
        model(toy.STREAM[0][:, :8])
    enhancer, images = toy.build_enhancer(), toy.STREAM[0] / np.float32(255)
    switched = tecajax.predict(tecajax.init(methods.bn_adapt(), model, enhancer=enhancer), images)
    apply_model = jax.jit(lambda pixels: model.apply(pixels).output)
    branches = (apply_model(pixels) for pixels in (images, enhancer(images)))
    toy.assert_close(switched, tecajax.switch_logits(*branches), 1e-5)


@pytest.mark.torch
@pytest.mark.published
@pytest.mark.parametrize("name", ["deit_tiny", "deit_small"])
def test_deit_matches_timm_logits(name):
    import timm

    reference = timm.create_model(f"{name}_patch16_224.fb_in1k", pretrained=True)
    assert_same_logits(tecajax.load_classifier(name), reference.eval(), [(224, 224)])


@pytest.mark.torch
@pytest.mark.published
def test_vit_base_matches_transformers_logits():
    import transformers

    name = "google/vit-base-patch16-224"
    model = tecajax.load_classifier(name)
    reference = transformers.ViTForImageClassification.from_pretrained(name).eval()
    assert_same_logits(model, lambda x: reference(x).logits, [(224, 224)])
    assert model.mean.tolist() == model.std.tolist() == [0.5] * 3


@pytest.mark.torch
def test_random_pth_weights_of_deit_base_match_timm_logits(tmp_path):
    import timm
    import torch

    reference = timm.create_model("deit_base_patch16_224").eval()
    torch.save({"model": reference.state_dict()}, tmp_path / "deit.pth")
    assert_same_logits(tecajax.load_classifier(tmp_path / "deit.pth"), reference, [(224, 224)])
