"""The URIE enhancer."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class SelectiveEnhancement(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.BN = nn.BatchNorm2d(inputs)
        self.conv1, self.conv2 = (nn.Conv2d(inputs, width, 3, padding=1, bias=False) for _ in "12")
        squeeze = nn.Sequential(nn.Linear(16 * width, width, bias=False), nn.ReLU())
        scores = {f"att_conv{branch}": nn.Linear(width, 16 * width) for branch in "12"}
        self.selector = nn.ModuleDict({"fc": squeeze, **scores})

    def forward(self, x: Tensor) -> Tensor:
        a = self.conv1(functional.leaky_relu(self.BN(x), inplace=True))
        b = self.conv2(functional.leaky_relu(functional.instance_norm(x), inplace=True))
        hidden = self.selector["fc"](functional.adaptive_avg_pool2d(a + b, 4).flatten(1))
        gate = (self.selector["att_conv1"](hidden) - self.selector["att_conv2"](hidden)).sigmoid()
        return torch.lerp(b, a, functional.interpolate(gate.view(len(x), -1, 4, 4), x.shape[2:]))


class Urie(nn.Module):
    """Uses the published checkpoint's tensor names, which `load_enhancer` reads."""

    def __init__(self) -> None:
        super().__init__()

        def build_down_block(inputs: int) -> nn.ModuleDict:
            layers = nn.Sequential(nn.MaxPool2d(2), SelectiveEnhancement(inputs, 64))
            return nn.ModuleDict({"maxpool_conv": layers})

        self.down1, self.down2, self.down3 = (
            nn.Conv2d(3, 32, 9, padding=4),
            build_down_block(32),
            build_down_block(64),
        )
        self.up1 = nn.ModuleDict({"conv": SelectiveEnhancement(128, 32)})
        self.up2 = nn.ModuleDict({"conv": SelectiveEnhancement(64, 16)})
        self.up3 = nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        full = self.down1(x)
        half = self.down2["maxpool_conv"](full)
        y = self.down3["maxpool_conv"](half)
        for skip, block in ((half, self.up1), (full, self.up2)):
            y = functional.interpolate(y, scale_factor=2, mode="bilinear", align_corners=True)
            y = block["conv"](torch.cat([skip, y], 1))
        return x + self.up3(y)
