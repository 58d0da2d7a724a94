import dataclasses

import chex
import jax
import numpy as np
import pytest

import tecajax
from tecajax.data.datasets.fashion_mnist import open_demo
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.training import classifier, loop
from tecajax.training.classifier import ClassifierTrainingConfig, train_classifier

IMAGES = open_demo("train").take_first(256)
CONFIG = ClassifierTrainingConfig(
    architecture="resnet8", stem_stride=2, steps=60, batch_size=16, lr=0.05
)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    return directory, train_classifier(IMAGES, CONFIG, directory, worker_count=1)


def test_trained_classifier_exceeds_chance_accuracy(trained_run):
    demo = open_demo("test")
    images, labels = zip(*map(demo.read, demo.names[:200]), strict=True)
    predicted = tecajax.load_classifier(trained_run[0])(images).argmax(1)
    assert np.mean(predicted == np.array(labels, int)) > 0.4


def test_resumed_run_gives_identical_weights(trained_run, tmp_path, monkeypatch):
    reads = []

    def fail_on_100th_read(image, name):
        reads.append(name)
        if len(reads) == 100:
            raise OSError("simulated read failure")
        return image

    with monkeypatch.context() as patch, pytest.raises(OSError, match="simulated"):
        patch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        train_classifier(IMAGES.map(fail_on_100th_read), CONFIG, tmp_path, worker_count=1)
    first_read_count = len(reads)
    resumed = train_classifier(IMAGES.map(fail_on_100th_read), CONFIG, tmp_path, worker_count=3)
    assert len(reads) - first_read_count < 57 * 16
    chex.assert_trees_all_equal(resumed, trained_run[1])


def test_output_directory_of_another_config_is_rejected(trained_run):
    with pytest.raises(tecajax.InputError, match=r"whose lr is 0\.05, not 0\.2"):
        train_classifier(IMAGES, dataclasses.replace(CONFIG, lr=0.2), trained_run[0])
    stored = tecajax.load_classifier(trained_run[0])
    assert jax.tree.all(jax.tree.map(np.array_equal, stored.variables, trained_run[1].variables))


def test_divergence_and_too_few_images_raise_input_errors(tmp_path, monkeypatch):
    architectures = {"resnet8": ResNet((1,), width=2)}
    monkeypatch.setattr(classifier, "get_trainable_architectures", lambda: architectures)
    with pytest.raises(tecajax.InputError, match="has 5 images and a batch needs 16"):
        train_classifier(IMAGES.take_first(5), CONFIG, tmp_path)
    with pytest.raises(tecajax.InputError, match=r"diverged at step \d+: try --lr"):
        train_classifier(IMAGES, dataclasses.replace(CONFIG, lr=1e20), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
