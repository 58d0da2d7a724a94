"""The built-in classifiers' forward passes in PyTorch, for its ONNX exporter."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn

from tecajax.models.model import Model
from tecajax.networks.classifiers.preactivation_resnet import GROUP_COUNT, PreactivationResNet
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.networks.classifiers.vit import ViT
from tecajax.networks.classifiers.wide_resnet import WideResNet
from tecajax.storage.pytorch.tensor_conversion import to_torch
from tecajax.storage.pytorch.weights_export import to_torch_layout


class _Layers:
    """Applies a network's layers, by their Linen paths, to PyTorch tensors."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        import torch

        self.tensors, self.torch, self.functional = tensors, torch, torch.nn.functional

    def get_params(self, path: str, weight_name: str) -> tuple[Any, Any]:
        return self.tensors[f"params/{path}/{weight_name}"], self.tensors.get(f"params/{path}/bias")

    def has_shortcut(self, block: str) -> bool:
        return f"params/{block}/shortcut_conv/kernel" in self.tensors

    def apply_conv(self, path: str, x: Any, stride: int = 1) -> Any:
        kernel, bias = self.get_params(path, "kernel")
        padding, groups = kernel.shape[-1] // 2, x.shape[1] // kernel.shape[1]
        return self.functional.conv2d(x, kernel, bias, stride, padding, groups=groups)

    def apply_dense(self, path: str, x: Any) -> Any:
        return self.functional.linear(x, *self.get_params(path, "kernel"))

    def apply_batch_norm(self, path: str, x: Any) -> Any:
        mean, variance = (self.tensors[f"batch_stats/{path}/{name}"] for name in ("mean", "var"))
        return self.functional.batch_norm(x, mean, variance, *self.get_params(path, "scale"))

    def apply_group_norm(self, path: str, x: Any) -> Any:
        return self.functional.group_norm(x, GROUP_COUNT, *self.get_params(path, "scale"))

    def apply_layer_norm(self, path: str, x: Any, epsilon: float) -> Any:
        return self.functional.layer_norm(x, x.shape[-1:], *self.get_params(path, "scale"), epsilon)


def _list_blocks(depths: tuple[int, ...]) -> list[tuple[str, int]]:
    """Returns the path and the stride of each residual block."""
    return [
        (f"layer{stage + 1}/block{index}", 2 if stage and not index else 1)
        for stage, depth in enumerate(depths)
        for index in range(depth)
    ]


def _run_resnet(module: ResNet, layers: _Layers, x: Any) -> Any:
    x = layers.apply_conv("conv1", x, min(module.stem_stride, 2))
    x = layers.apply_batch_norm("bn1", x).relu()
    if module.stem_stride == 4:
        x = layers.functional.max_pool2d(x, 3, 2, 1)
    for block, stride in _list_blocks(module.depths):
        y = x
        for index, conv_stride in enumerate(
            (1, stride, 1) if module.bottleneck else (stride, 1), 1
        ):
            y = layers.apply_conv(f"{block}/conv{index}", y.relu() if index > 1 else y, conv_stride)
            y = layers.apply_batch_norm(f"{block}/bn{index}", y)
        if layers.has_shortcut(block):
            x = layers.apply_conv(f"{block}/shortcut_conv", x, stride)
            x = layers.apply_batch_norm(f"{block}/shortcut_bn", x)
        x = (x + y).relu()
    return layers.apply_dense("fc", x.mean((2, 3)))


def _run_wide_resnet(module: WideResNet, layers: _Layers, x: Any) -> Any:
    x = layers.apply_conv("conv1", x)
    for block, stride in _list_blocks((module.depth,) * 3):
        y = layers.apply_batch_norm(f"{block}/bn1", x).relu()
        if layers.has_shortcut(block):
            x = layers.apply_conv(f"{block}/shortcut_conv", y, stride)
        y = layers.apply_batch_norm(f"{block}/bn2", layers.apply_conv(f"{block}/conv1", y, stride))
        x = x + layers.apply_conv(f"{block}/conv2", y.relu())
    return layers.apply_dense("fc", layers.apply_batch_norm("bn1", x).relu().mean((2, 3)))


def _run_preactivation_resnet(module: PreactivationResNet, layers: _Layers, x: Any) -> Any:
    x, pad = layers.apply_conv("conv1", x, module.stem_stride), layers.functional.pad
    for block, stride in _list_blocks(module.depths):
        y = layers.apply_group_norm(f"{block}/norm1", x).relu()
        y = layers.apply_group_norm(
            f"{block}/norm2", layers.apply_conv(f"{block}/conv1", y, stride)
        )
        y = layers.apply_conv(f"{block}/conv2", y.relu())
        if stride > 1:
            x = layers.functional.avg_pool2d(pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)), 2)
        x = y + pad(x, (0, 0, 0, 0, 0, y.shape[1] - x.shape[1]))
    return layers.apply_dense("fc", layers.apply_group_norm("norm", x).relu().mean((2, 3)))


def _run_vit(module: ViT, layers: _Layers, x: Any) -> Any:
    functional, epsilon = layers.functional, module.epsilon
    x = functional.conv2d(x, *layers.get_params("patches", "kernel"), module.patch_size)
    token = layers.tensors["params/cls_token"].expand(x.shape[0], -1, -1)
    x = layers.torch.cat([token, x.flatten(2).transpose(1, 2)], 1)
    x = x + layers.tensors["params/pos_embed"]
    for block in (f"block{index}" for index in range(module.depth)):
        qkv = layers.apply_dense(
            f"{block}/qkv", layers.apply_layer_norm(f"{block}/norm1", x, epsilon)
        )
        qkv = qkv.unflatten(2, (3, module.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*qkv.unbind())
        x = x + layers.apply_dense(f"{block}/proj", attended.transpose(1, 2).flatten(2))
        hidden = layers.apply_layer_norm(f"{block}/norm2", x, epsilon)
        hidden = functional.gelu(layers.apply_dense(f"{block}/fc1", hidden))
        x = x + layers.apply_dense(f"{block}/fc2", hidden)
    return layers.apply_dense("head", layers.apply_layer_norm("norm", x[:, 0], epsilon))


FORWARD_PASSES: dict[type[nn.Module], Callable[[Any, _Layers, Any], Any]] = {
    PreactivationResNet: _run_preactivation_resnet,
    ResNet: _run_resnet,
    ViT: _run_vit,
    WideResNet: _run_wide_resnet,
}


def build_torch_module(model: Model) -> Any:
    """Returns a `torch.nn.Module` from normalised NCHW images to the built-in network's logits."""
    import torch

    network, tensors = model.network.module, to_torch_layout(model)

    class BuiltInClassifier(torch.nn.Module):
        def forward(self, images: Any) -> Any:
            layers = _Layers(dict(self.named_buffers()))
            return FORWARD_PASSES[type(network)](network, layers, images)

    module = BuiltInClassifier()
    for name, tensor in tensors.items():
        module.register_buffer(name, to_torch(tensor))
    return module
