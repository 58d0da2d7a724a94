"""Loads a classifier with the values of `--mean`, `--std` and `--input-size`."""

import numpy as np

from tecajax.errors import InputError
from tecajax.evaluation.settings import PredictSettings
from tecajax.models.model import Model
from tecajax.storage.loading import load_classifier


def load_overridden_classifier(settings: PredictSettings) -> Model:
    """Returns `--model` with those of `mean`, `std` and `input_size` that `settings` sets."""
    return load_classifier(
        settings.model or "resnet50",
        mean=_parse_numbers("mean", settings.mean),
        std=_parse_numbers("std", settings.std),
        input_size=settings.input_size,
    )


def _parse_numbers(flag: str, text: str | None) -> list[float] | None:
    if not text:
        return None
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        values = []
    if len(values) not in (1, 3) or not np.isfinite(values).all():
        raise InputError(
            f"--{flag}={text} is not valid: give one number or three, separated by commas."
        )
    return values
