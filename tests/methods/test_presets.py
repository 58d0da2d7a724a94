import inspect

from tecajax import methods
from tecajax.methods.registry import METHODS


def test_cifar100_preset_changes_only_ttt_plus_plus():
    cifar10, cifar100 = methods.PRESETS["cifar"], methods.PRESETS["cifar100"]
    changed = [name for name in METHODS if cifar10.get_options(name) != cifar100.get_options(name)]
    assert changed == ["ttt_plus_plus"] and cifar10.batch_size == cifar100.batch_size
    options = cifar100.get_options("ttt_plus_plus")
    accepted_names = {"lr", *inspect.signature(methods.ttt_plus_plus).parameters}
    assert {name: options[name] for name in accepted_names & options.keys()} == {
        "optimizer": "momentum",
        "lr": 1e-4,
        "feature_weight": 5,
        "projection_weight": 20,
        "queue": 2048,
    }
