import collections
import dataclasses
import json

import chex
import pytest

from tecajax.data.datasets.fashion_mnist import open_demo
from tecajax.networks.classifiers.vit import ViT
from tecajax.training import erm, loop
from tests import toy

CONFIG = erm.ErmTrainingConfig(steps=6, batch_size=6, lr=0.01, validate_every=2)
IMAGES = open_demo("train").take_first(30)


def run_training(output_directory, monkeypatch, scores, images=IMAGES, config=CONFIG):
    """Validation returns `scores` in order, and raises `KeyboardInterrupt` after the last."""

    def pop_score(model):
        if not scores:
            raise KeyboardInterrupt
        return scores.pop(0)

    monkeypatch.setattr(erm, "Validation", lambda _, interval: loop.Validation(pop_score, interval))
    domains = [dataclasses.replace(images, names=images.names[a:b]) for a, b in ((0, 2), (2, 30))]
    pretrained = toy.wrap_module(ViT(8, 2, 8, 1, 8, 16), input_size=16)
    return erm.train_erm(pretrained, domains, domains, config, output_directory, worker_count=1)


def test_earliest_best_checkpoint_is_kept_across_an_interruption(tmp_path, monkeypatch):
    third = run_training(
        tmp_path / "a", monkeypatch, [0, 1], config=dataclasses.replace(CONFIG, steps=3)
    )
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "b", monkeypatch, [0.2, 0.7])  # After steps 1 and 3.
    best = run_training(tmp_path / "b", monkeypatch, [0.7, 0.4])  # After steps 5 and 6.
    assert json.loads(best.metadata.recipe)["best_step"] == 3 and best.network.num_classes == 10
    chex.assert_trees_all_equal(best.variables, third.variables)


def test_batches_sample_small_and_large_domains_equally(tmp_path, monkeypatch):
    reads = collections.Counter()
    monkeypatch.setattr(type(IMAGES), "compute_fingerprint", lambda images: "")
    counted = IMAGES.map(lambda image, name: reads.update([int(name) < 2]) or image)
    run_training(tmp_path, monkeypatch, [0] * 4, counted)
    assert reads == {True: 18, False: 18}
