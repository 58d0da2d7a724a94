"""Checks for the optional packages without importing them, which takes seconds."""

import importlib.util

from tecajax.errors import InputError

EXTRA_PACKAGES = {
    "torch": ("torch", "torchvision", "timm", "transformers"),
    "onnx": ("torch", "onnx", "onnxscript", "onnxruntime"),
}


class MissingPackageError(InputError):
    """An optional package is not installed."""


def require_packages(extra: str, purpose: str, *packages: str) -> None:
    """Raises `InputError` unless `packages`, by default all those of `extra`, are installed."""
    for package in packages or EXTRA_PACKAGES[extra]:
        if importlib.util.find_spec(package) is None:
            raise MissingPackageError(
                f"{purpose} needs the package {package}: install the `{extra}` extra, with "
                f'`pip install "tecajax[{extra}]"`.'
            )
