"""A classifier, optionally with URIE and logit switching."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.speed.cases import LEARNING_RATE, Case
from benchmarks.speed.pytorch import networks


class Pipeline(nn.Module):
    """Maps pixels to outputs. `is_enhanced` marks the last call's switched rows."""

    is_enhanced: Tensor

    def __init__(self, case: Case, directory: Path, mode: str) -> None:
        super().__init__()
        self.mode, self.uses_switching = mode, case.teca
        self.classifier = networks.load_network(directory, case.network, mode)
        self.enhancer = (
            networks.load_network(directory, "urie", mode) if case.uses_enhancer else None
        )
        self.head: nn.Module = nn.Identity()  # For a classifier that returns its features.

    def finalize_copy(self) -> Pipeline:
        """Returns a copy in the execution mode. Its layers cannot be replaced."""
        pipeline = copy.deepcopy(self)
        for model in filter(None, (pipeline.classifier, pipeline.enhancer)):
            networks.compile_if_requested(model, self.mode)
        return pipeline

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels - networks.MEAN) / networks.STD
        if self.enhancer is None:
            return self.classifier(x)
        if not self.uses_switching:
            return self.classifier(self.enhancer(x))
        original, enhanced = self.classifier(x), self.classifier(self.enhancer(x))
        original_confidence, enhanced_confidence = (
            self.head(y).softmax(1).amax(1) for y in (original, enhanced)
        )
        self.is_enhanced = enhanced_confidence > original_confidence
        return torch.where(self.is_enhanced[:, None], enhanced, original)

    def split_head(self) -> nn.Module:
        """Makes a ResNet or a ViT return its features."""
        name = "fc" if hasattr(self.classifier, "fc") else "head"
        self.head = self.classifier.get_submodule(name)
        self.classifier.set_submodule(name, nn.Identity())
        return self.head

    def unfreeze_normalization(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
                layer.requires_grad_()

    def build_optimizer(self, learning_rate: float = LEARNING_RATE) -> torch.optim.Optimizer:
        params = [param for param in self.parameters() if param.requires_grad]
        return torch.optim.SGD(params, learning_rate, momentum=0.9, nesterov=True)

    def apply_gradient_step(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        loss.backward()
        if self.enhancer is not None and self.is_enhanced.any():  # SPUS
            for param in self.enhancer.parameters():
                if param.grad is not None:
                    param.grad *= len(self.is_enhanced) / self.is_enhanced.sum()
        optimizer.step()
        optimizer.zero_grad()


def use_batch_statistics(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None


def compute_entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
