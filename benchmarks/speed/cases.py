"""The benchmark cases, and the settings that both implementations share."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

Step = Callable[[int, np.ndarray], np.ndarray]  # (step index, uint8 images) -> logits or loss

LEARNING_RATE = 2.5e-4
SWEEP_LEARNING_RATES = np.geomspace(1e-5, 1e-3, 8, dtype=np.float32)
FISHER_VALUE = 1e-3
TRAINING_CROP = 96
COMMAND_IMAGE_COUNT = 640
FLOW_CHANNELS, FLOW_FILE = 128, "flow.safetensors"  # On ResNet-18's second stage.
CONVERTED_FILE = "converted.safetensors"
TIMM_NETWORKS = ("mobilenetv3", "efficientnet_b0", "convnext_tiny", "swin_tiny")  # Not built in.

# The margins select every image, so that both implementations always run their backward pass.
_ETA = {"entropy_margin": 7.0, "redundancy_margin": 2.0}
OPTIONS: dict[str, dict[str, Any]] = {
    "eta": _ETA,
    "eata": {**_ETA, "fisher_weight": 2000.0},
    "cotta": {"restore_prob": 0.001, "ema_decay": 0.999, "views": 32},
    "rotta": {"capacity": 64, "update_every": 64, "bn_momentum": 0.05, "ema_decay": 0.999},
    "t3a": {"supports": 100},
    "sar": {"entropy_margin": 7.0, "radius": 0.05, "reset_threshold": 0.0},
    "deyo": {"entropy_margin": 7.0, "drop_threshold": -1.0},
    "tttflow": {"steps": 10},
    "zerosiam": {"predictor_factor": 10.0},
    "memo": {"views": 64, "prior_strength": 16.0},
    "asr": {**_ETA, "base": "eta"},
}
# ETA weights its loss by exp(margin − entropy), which a margin of 7 makes large. At the full rate,
# MEMO's step on random kernels amplifies an input change of 1e-6 to 5% of the logits.
_RATE_DIVISORS = {"eta": 10, "eata": 10, "asr": 10, "memo": 100}


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the table.

    Attributes:
      kind: "step" adapts on a batch; "views" also triggers CoTTA's augmented views; "sweep" adapts
        at each of `SWEEP_LEARNING_RATES`; "training" trains URIE for this classifier; "command"
        evaluates a directory of JPEGs; "fast" uses `fast-imagenet` in tecajax and URIE in PyTorch;
        "converted" runs a built-in architecture through `from_torch`, as `TIMM_NETWORKS` always do.
    """

    network: str
    method: str
    batch_size: int
    teca: bool = False
    kind: str = "step"

    @property
    def name(self) -> str:
        kind = "" if self.kind == "step" else f"-{self.kind}"
        return f"{self.network}-{self.method}{'+teca' if self.teca else ''}{kind}-{self.batch_size}"

    @property
    def uses_enhancer(self) -> bool:
        return self.teca or self.method in ("input_adapt", "urie")

    @property
    def is_converted(self) -> bool:
        return self.kind == "converted" or self.network in TIMM_NETWORKS

    @property
    def image_size(self) -> int:
        is_small = self.network in ("cifar_resnet18", "wrn28")
        return TRAINING_CROP if self.kind == "training" else 32 if is_small else 224

    @property
    def learning_rate(self) -> float:
        return LEARNING_RATE / _RATE_DIVISORS.get(self.method, 1)

    @property
    def checked_step_count(self) -> int:
        """The number of steps whose outputs must agree. Random views start after these."""
        return 1 if self.kind == "views" or self.method in ("deyo", "roid", "memo") else 2

    def get_confidence_threshold(self, step: int) -> float:
        return float(self.kind == "views" and step >= self.checked_step_count)

    def generate_images(self, step: int) -> np.ndarray:
        return generate_random_images(step, self.batch_size, self.image_size, self.image_size)

    def generate_clean_images(self) -> np.ndarray:
        """Returns PEA's source images, which have half the contrast of the stream's."""
        return self.generate_images(1000) // 2 + 64


def generate_random_images(seed: int, image_count: int, height: int, width: int) -> np.ndarray:
    """Returns low-frequency patterns plus noise. Pure noise would give every image one class."""
    rng = np.random.default_rng(seed)
    coarse = map(Image.fromarray, rng.integers(224, size=(image_count, 4, 4, 3), dtype=np.uint8))
    smooth = np.array([image.resize((width, height)) for image in coarse]).clip(0, 224)
    return smooth + rng.integers(32, size=smooth.shape, dtype=np.uint8)


CASES = (
    Case("resnet50", "tent", 32, teca=True),
    Case("resnet50", "eata", 32, teca=True),
    Case("resnet50", "tent", 64),
    Case("resnet50", "eata", 64),
    Case("resnet50", "source", 1),
    Case("resnet50", "bn_adapt", 16),
    Case("resnet18", "source", 16, teca=True),
    Case("resnet18", "input_adapt", 1),
    Case("resnet18", "bn_adapt", 16, teca=True),
    Case("resnet18", "tent", 1),
    Case("resnet18", "eta", 64),
    Case("resnet18", "cotta", 16),
    Case("resnet18", "cotta", 16, teca=True),
    Case("resnet18", "rotta", 64),
    Case("resnet18", "t3a", 64),
    Case("resnet18", "t3a", 16, teca=True),
    Case("resnet18", "sar", 16),
    Case("resnet18", "deyo", 16),
    Case("resnet18", "roid", 16),
    Case("resnet18", "lame", 64),
    Case("resnet18", "neo", 16),
    Case("resnet18", "pea", 16),
    Case("resnet18", "zerosiam", 16),
    Case("resnet18", "memo", 1),
    Case("resnet18", "asr", 16),
    Case("deit_tiny", "zerosiam", 16),
    Case("deit_tiny", "tent", 64),
    Case("deit_tiny", "eta", 16, teca=True),
    Case("wrn28", "tent", 64),
    Case("cifar_resnet18", "cotta", 16, kind="views"),
    Case("cifar_resnet18", "rotta", 64, teca=True),
    Case("cifar_resnet18", "tttflow", 16),
    *itertools.starmap(Case, itertools.product(TIMM_NETWORKS, ("source", "tent"), (1, 32))),
    Case("resnet50", "tent", 32),
    Case("resnet50", "tent", 32, kind="converted"),
    Case("resnet50", "eata", 32, teca=True, kind="fast"),
    Case("resnet18", "tent", 16, kind="sweep"),
    Case("resnet18", "urie", 16, kind="training"),
    Case("resnet50", "tent", 64, kind="command"),
)
