"""Minimal checkpoints in the layouts of timm and transformers."""

import functools
import json

from safetensors.numpy import save_file

from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.vit import ViT
from tests.networks.published import TORCHVISION, convert_to_state_dict, draw_tensors
from tests.networks.test_vit import TIMM, to_transformers_state_dict

VIT = ViT(width=64, heads=1, mlp_width=4, depth=1, patch_size=8, image_size=16, num_classes=2)


@functools.cache
def build_resnet_state(logit_count=2):
    return convert_to_state_dict(
        draw_tensors(ResNet((1,), num_classes=logit_count, width=4)), TORCHVISION
    )


@functools.cache
def build_vit_state(library="transformers"):
    tensors = draw_tensors(VIT)
    return (
        convert_to_state_dict(tensors, TIMM)
        if library == "timm"
        else to_transformers_state_dict(tensors)
    )


def write_checkpoint(directory, state=None, **configs):
    """Writes `state`, by default a ResNet's, and each of `configs` as NAME.json."""
    directory.mkdir(parents=True, exist_ok=True)
    save_file(state or build_resnet_state(), directory / "model.safetensors")
    for name, config in configs.items():
        (directory / f"{name}.json").write_text(json.dumps(config))
    return directory


def write_shards(directory, state, filename="model.safetensors", save=save_file):
    """Writes `state` as two shards, and returns the path of their index."""
    weight_map = {key: f"{index % 2}-{filename}" for index, key in enumerate(state)}
    for shard in set(weight_map.values()):
        save({key: state[key] for key in state if weight_map[key] == shard}, directory / shard)
    path = directory / f"{filename}.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return path
