"""Reads the architecture and the preprocessing that a training script saves with its weights."""

import argparse
import importlib.util
from typing import Any


def read_training_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of a flat timm config that a checkpoint's `arch` and `args` determine.

    timm's `train.py` saves both, and PyTorch's ImageNet example saves `arch`.
    """
    architecture, namespace = stored.get("arch"), stored.get("args")
    if not isinstance(architecture, str):
        return {}
    arguments = vars(namespace) if isinstance(namespace, argparse.Namespace) else {}
    if str(arguments.get("model")).partition(".")[0] == architecture.partition(".")[0]:
        architecture = arguments["model"]  # With the tag, which selects timm's defaults.
    elif "model_kwargs" not in arguments:
        return {"architecture": architecture}
    config = {
        **{key: arguments.get(key) for key in ("mean", "std", "crop_pct", "interpolation")},
        "input_size": arguments.get("input_size") or arguments.get("img_size"),
        "model_args": _read_model_arguments(arguments),
    }
    config = {key: value for key, value in config.items() if value}
    return {"architecture": architecture, **_get_timm_defaults(architecture), **config}


def _read_model_arguments(arguments: dict[str, Any]) -> Any:
    model_arguments = arguments.get("model_kwargs") or {}
    if not isinstance(model_arguments, dict):
        return model_arguments  # The config's reader refuses it.
    flags = {"global_pool": arguments.get("gp"), "bn_eps": arguments.get("bn_eps")}
    return {key: value for key, value in flags.items() if value is not None} | model_arguments


def _get_timm_defaults(architecture: str) -> dict[str, Any]:
    """Returns the values that the script used for omitted flags, if timm is installed."""
    if importlib.util.find_spec("timm") is None:
        return {}
    import timm

    if architecture not in timm.list_pretrained():
        architecture = architecture.partition(".")[0]
    defaults = timm.get_pretrained_cfg(architecture)
    keys = ("mean", "std", "input_size") if defaults else ()
    return {key: list(getattr(defaults, key)) for key in keys}
