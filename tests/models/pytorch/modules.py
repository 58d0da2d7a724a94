"""Small PyTorch networks. `python -m tests.models.pytorch.modules` writes the stored sample."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import tecajax


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.depthwise, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), norm
        self.pointwise = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return x + self.pointwise(nn.functional.silu(self.norm(self.depthwise(x)), inplace=True))


class Hybrid(nn.Module):
    """Has BatchNorm, GroupNorm, LayerNorm, attention, a class token and an unused layer."""

    def __init__(self, channel_count=3, logit_count=10):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(channel_count, 8, 4, 4), nn.BatchNorm2d(8), nn.Dropout()
        )
        self.blocks = nn.Sequential(Block(nn.BatchNorm2d(8)), Block(nn.GroupNorm(2, 8)))
        self.token, self.qkv = nn.Parameter(torch.randn(1, 1, 8)), nn.Linear(8, 24)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, logit_count)
        self.auxiliary_head = nn.Linear(8, 2)

    def forward(self, x):
        tokens = self.blocks(self.stem(x)).flatten(2).mT
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), tokens], 1)
        qkv = self.qkv(tokens).reshape(x.shape[0], -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        return self.head(self.norm((tokens + attended).mean(1)))


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def append_head(*layers):
    """Returns `layers`, which keep the shape of 8×8 RGB images, followed by a dense head."""
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 4))


@torch.no_grad()
def compute_logits(module, pixels):
    return module.eval()(torch.tensor(pixels).permute(0, 3, 1, 2)).numpy()


if __name__ == "__main__":
    torch.manual_seed(0)
    module, directory = Hybrid(), Path(__file__).parent
    pixels = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
    module(torch.randn(8, 3, 32, 32))  # Moves the statistics away from their initial values.
    model = tecajax.from_torch(module, input_size=32, mean=0.5, std=0.25)
    tecajax.save_model(directory / "hybrid.safetensors", model)
    np.savetxt(
        directory / "hybrid-logits.txt", compute_logits(module, (pixels - 0.5) / 0.25), "%.6f"
    )
