from pathlib import Path

import numpy as np
import pytest

from tecajax.cli.main import main
from tecajax.data import augmentations
from tecajax.training import enhancer
from tecajax.training.pairs import TrainingPairSampler
from tests import toy

PHOTOMETRIC = {"autocontrast", "equalize", "posterize", "solarize"}
GEOMETRIC = {"rotate", "shear_x", "shear_y", "translate_x", "translate_y"}
EXTENDED = {"color", "contrast", "brightness", "sharpness"}


@pytest.fixture
def applied_operations(monkeypatch):
    """The set of the names of the AugMix operations that have been applied."""
    names, apply_operation = set(), augmentations._apply_augmix_operation

    def record_operation(image, name, *arguments):
        names.add(name)
        return apply_operation(image, name, *arguments)

    monkeypatch.setattr(augmentations, "_apply_augmix_operation", record_operation)
    return names


@pytest.mark.parametrize(
    ("name", "aligned", "expected"),
    [
        ("augmix", True, PHOTOMETRIC),
        ("augmix", False, PHOTOMETRIC | GEOMETRIC),
        ("augmix13", True, PHOTOMETRIC | EXTENDED),
        ("augmix13", False, PHOTOMETRIC | GEOMETRIC | EXTENDED),
    ],
)
def test_augmix_variant_applies_its_operations(name, aligned, expected, applied_operations):
    sampler, rng = TrainingPairSampler([name], 224, 16, 1, aligned), np.random.default_rng(0)
    for row in range(30):
        sampler(rng, rng.integers(256, size=(40, 40, 3), dtype=np.uint8), row)
    assert applied_operations == expected
    assert sampler.is_blind == (name == "augmix")


def test_domainbed_enhancer_config_samples_13_operations(applied_operations, monkeypatch):
    models = []

    def sample_rows(model, objective, optimizer, images, *_):
        models.append(model)
        for row in range(30):
            objective.prepare_row(np.random.default_rng(row), images.names[row], row, 0)

    # The training loop has its own tests, and is slow to compile.
    monkeypatch.setattr(enhancer, "train_model", sample_rows)
    monkeypatch.setattr(enhancer, "_init_enhancer", lambda *_: toy.build_enhancer())
    config = Path(__file__).parents[2] / "configs/urie-domainbed.toml"
    main(["train-enhancer", f"--config={config}", "--dataset=demo", "--model=demo", "--output=out"])
    assert applied_operations == PHOTOMETRIC | GEOMETRIC | EXTENDED
    assert [model.metadata.blind for model in models] == [False]
