"""Files that ship with the package. NOTICE credits those that come from elsewhere."""

from pathlib import Path

ASSETS = Path(__file__).parent

# The current short name of superseded weights, by fingerprint. Users' saved states need them.
SUPERSEDED_WEIGHTS = {
    "9c48c806a94939fe": "general-imagenet-0.5",
    "a2402a21d53d8452": "urie-imagenet-0.6",
}


def get_shipped_weights(*names: str) -> dict[str, Path]:
    """Returns the path of the shipped model file of each of `names`."""
    return {name: ASSETS / f"{name}.safetensors" for name in names}
