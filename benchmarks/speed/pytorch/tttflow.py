"""TTTFlow on a torchvision ResNet, with its flow."""

import copy
import math
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from benchmarks.speed.cases import FLOW_CHANNELS, FLOW_FILE, OPTIONS, Case, Step
from benchmarks.speed.pytorch import networks
from benchmarks.speed.pytorch.device import DEVICE
from benchmarks.speed.pytorch.networks import MEAN, STD, to_pixels

_PYTORCH_FLOW_FILE = "flow-pytorch.safetensors"
_FLAX_NAMES = {
    "parametrizations.weight.original0": "length",
    "parametrizations.weight.original1": "kernel",
    "_bn.weight": "_bn.scale",
    "running_": "",
    ".": "/",
}


class _Coupling(nn.Module):
    def __init__(self, channels: int, parity: int) -> None:
        super().__init__()
        self.parity = parity
        self.stem = weight_norm(nn.Conv2d(channels, channels, 3, padding=1))
        sizes = {f"block{b}_{n}": size for b in range(2) for n, size in enumerate((1, 3, 1))}
        for name, size in (sizes | {"head": 1}).items():
            outputs = 2 * channels if name == "head" else channels
            self.add_module(f"{name}_bn", nn.BatchNorm2d(channels))
            self.add_module(
                name, weight_norm(nn.Conv2d(channels, outputs, size, padding=size // 2))
            )
        self.gain, self.offset = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.0))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        def apply_layer(name: str, h: Tensor) -> Tensor:
            return getattr(self, name)(
                functional.relu(getattr(self, f"{name}_bn")(h), inplace=True)
            )

        rows, columns = (torch.arange(length, device=x.device) for length in x.shape[2:])
        mask = ((rows[:, None] + columns) % 2 == self.parity).float()
        h = self.stem(x * mask)
        for block in range(2):
            h = h + apply_layer(
                f"block{block}_2", apply_layer(f"block{block}_1", apply_layer(f"block{block}_0", h))
            )
        scale, shift = apply_layer("head", h).chunk(2, 1)
        log_scale = (self.gain * scale.tanh() + self.offset) * (1 - mask)
        return x * log_scale.exp() + shift * (1 - mask), log_scale


class _ActNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.log_scale, self.shift = (nn.Parameter(0.1 * torch.randn(channels, 1, 1)) for _ in "ab")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x * self.log_scale.exp() + self.shift, self.log_scale


class _Flow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for index in range(3):
            if index:
                self.add_module(f"actnorm{index}", _ActNorm(FLOW_CHANNELS))
            self.add_module(f"coupling{index}", _Coupling(FLOW_CHANNELS, index % 2))

    def forward(self, x: Tensor) -> Tensor:
        log_determinant = x.new_zeros(())
        for layer in self.children():
            x, log_scale = layer(x)
            log_determinant = log_determinant + log_scale.mean()
        return 0.5 * (x.square().mean() + math.log(2 * math.pi)) - log_determinant


def write_random_flow(directory: Path) -> None:
    """Writes the same random flow in PyTorch's layout and in Flax's."""
    tensors = _Flow().state_dict()
    save_file(tensors, directory / _PYTORCH_FLOW_FILE)
    arrays = {}
    for name, tensor in tensors.items():
        collection = "batch_stats" if "running_" in name else "params"
        for old, new in _FLAX_NAMES.items():
            name = name.replace(old, new)
        array = tensor.permute(2, 3, 1, 0) if name.endswith("kernel") else tensor.squeeze()
        if not name.endswith("num_batches_tracked"):
            arrays[f"{collection}/{name}"] = np.array(array.numpy(), order="C")
    save_arrays(arrays, directory / FLOW_FILE)


def make_step(case: Case, directory: Path, mode: str) -> Step:
    model, flow = networks.load_network(directory, case.network, mode), _Flow()
    flow.load_state_dict(load_file(directory / _PYTORCH_FLOW_FILE))
    flow.eval().requires_grad_(False).to(DEVICE).to(memory_format=networks.get_memory_format(mode))
    stages = ("conv1", "bn1", "relu", "layer1", "layer2")
    extractor = nn.Sequential(OrderedDict({name: model.get_submodule(name) for name in stages}))
    source = copy.deepcopy(extractor.requires_grad_().state_dict())
    loss = networks.compile_if_requested(nn.Sequential(extractor, flow), mode)

    def run_step(_: int, images: np.ndarray) -> np.ndarray:
        inputs = (to_pixels(images, mode) - MEAN) / STD
        extractor.train().load_state_dict(source)
        optimizer = torch.optim.SGD(extractor.parameters(), case.learning_rate, 0.9, 0, 5e-4)
        for _ in range(OPTIONS["tttflow"]["steps"]):
            optimizer.zero_grad()
            loss(inputs).backward()
            optimizer.step()
        with torch.no_grad():
            return model.eval()(inputs).numpy(force=True)

    return run_step
