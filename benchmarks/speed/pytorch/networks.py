"""The baseline's networks, and the random weights that both implementations load."""

import json
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.cases import TIMM_NETWORKS, Case, generate_random_images
from benchmarks.speed.pytorch.device import DEVICE
from benchmarks.speed.pytorch.urie import Urie

MEAN = torch.tensor([0.485, 0.456, 0.406], device=DEVICE).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225], device=DEVICE).view(3, 1, 1)


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.convShortcut = (
            nn.Conv2d(inputs, width, 1, stride, bias=False) if inputs != width else None
        )

    def forward(self, x: Tensor) -> Tensor:
        y = functional.relu(self.bn1(x), inplace=True)
        skip = x if self.convShortcut is None else self.convShortcut(y)
        return skip + self.conv2(functional.relu(self.bn2(self.conv1(y)), inplace=True))


def _build_wrn28() -> nn.Module:
    """Builds WideResNet-28-10 with RobustBench's tensor names."""
    layers: dict[str, nn.Module] = {"conv1": nn.Conv2d(3, 16, 3, 1, 1, bias=False)}
    for number, shape in enumerate([(16, 160, 1), (160, 320, 2), (320, 640, 2)], 1):
        later_blocks = [_WideBlock(shape[1], shape[1], 1) for _ in range(3)]
        blocks = nn.Sequential(_WideBlock(*shape), *later_blocks)
        layers[f"block{number}"] = nn.Sequential(OrderedDict(layer=blocks))
    layers |= {"bn1": nn.BatchNorm2d(640), "relu": nn.ReLU(inplace=True)}
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(640, 10)}
    return nn.Sequential(OrderedDict(layers))


def _build_cifar_resnet18() -> nn.Module:
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": torchvision.models.resnet18,
    "resnet50": torchvision.models.resnet50,
    "deit_tiny": lambda: timm.create_model("deit_tiny_patch16_224"),
    "mobilenetv3": lambda: timm.create_model("mobilenetv3_large_100"),
    "efficientnet_b0": lambda: timm.create_model("efficientnet_b0"),
    # At the default layer scale of 1e-6, the blocks would not affect the compared logits.
    "convnext_tiny": lambda: timm.create_model("convnext_tiny", ls_init_value=0.2),
    "swin_tiny": lambda: timm.create_model("swin_tiny_patch4_window7_224"),
    "wrn28": _build_wrn28,
    "cifar_resnet18": _build_cifar_resnet18,
    "urie": Urie,
}


def load_network(directory: Path, name: str, mode: str) -> nn.Module:
    """Loads a frozen network for inference. `mode` is "eager", "channels_last" or "compiled"."""
    model = _NETWORKS[name]()
    model.load_state_dict(load_file(directory / f"{name}.safetensors"))
    return model.eval().requires_grad_(False).to(DEVICE).to(memory_format=get_memory_format(mode))


def compile_if_requested(model: nn.Module, mode: str) -> nn.Module:
    if mode == "compiled":
        model.compile(dynamic=False)
    return model


def get_memory_format(mode: str) -> torch.memory_format:
    return torch.contiguous_format if mode == "eager" else torch.channels_last


def to_pixels(images: np.ndarray, mode: str) -> Tensor:
    pixels = torch.from_numpy(images).to(DEVICE).permute(0, 3, 1, 2)
    return pixels.contiguous(memory_format=get_memory_format(mode)) / 255


def get_head(model: nn.Module) -> nn.Linear:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]


@torch.no_grad()
def write_random_weights(case: Case, directory: Path) -> None:
    """Fits the statistics and the head to the images, so that predictions vary realistically."""
    torch.manual_seed(0)
    pixels = to_pixels(generate_random_images(1000, 32, case.image_size, case.image_size), "eager")
    if case.network in TIMM_NETWORKS:
        # `from_torch` checks its result on noise, where statistics of smooth images alone make an
        # untrained EfficientNet chaotic.
        pixels[-2:] = torch.rand_like(pixels[-2:])
    for name in (case.network, "urie") if case.uses_enhancer else (case.network,):
        model, inputs = _NETWORKS[name]().to(DEVICE), (pixels - MEAN) / STD
        for path, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                if path.endswith("bn3"):  # At 1, an untrained ResNet-50 is chaotic.
                    layer.weight.fill_(0.2)
        outputs = model.train()(inputs)
        if name != "urie":
            head, gain = get_head(model), 2 / outputs.std(0)
            head.weight *= gain[:, None]
            head.bias.copy_((head.bias - outputs.mean(0)) * gain)
        save_file(model.state_dict(), directory / f"{name}.safetensors")
    settings = {"mean": MEAN.flatten().tolist(), "std": STD.flatten().tolist()}
    if case.image_size == 32:
        config = {"pretrained_cfg": settings | {"input_size": [3, 32, 32]}}
        (directory / "config.json").write_text(json.dumps(config))
