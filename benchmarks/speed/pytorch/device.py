"""Selects the baseline's device and precision from JAX's environment variables."""

import os

import torch

DEVICE = "cuda" if "cuda" in os.environ.get("JAX_PLATFORMS", "") else "cpu"

if DEVICE == "cuda":
    _TF32 = os.environ.get("JAX_DEFAULT_MATMUL_PRECISION") != "highest"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = _TF32
    torch.backends.cudnn.benchmark = True
