"""`evaluate_method`."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import tecajax
from tecajax.data.datasets.registry import DATASETS
from tecajax.evaluation.method_evaluation import evaluate_method
from tecajax.evaluation.results import read_runs
from tecajax.methods.registry import METHODS

SETTINGS = {"corruptions": "clean", "batch_size": 16}
LABELS = np.arange(12) % 3
ARRAYS = (np.tile(np.eye(3, dtype=np.uint8)[LABELS][:, None, None] * 255, (1, 8, 8, 1)), LABELS)


class Shift(tecajax.Method):
    offsets: jnp.ndarray

    def loss(self, params, memory, batch):
        outputs = batch.forward(params)
        outputs = outputs._replace(logits=outputs.logits + self.offsets)
        return jnp.zeros(()), tecajax.Outcome(outputs, batch.mask)


def shift(offsets=(0.0, 0.0, 0.0)):
    return Shift(offsets=jnp.array(offsets))


def classify_by_channel(weights, images):
    return images.mean((1, 2)) @ weights


def classify_by_negated_channel(weights, images):
    return -classify_by_channel(weights, images)


def build_classifier(function=classify_by_channel, scale=1.0, input_size=8):
    """With the defaults, it classifies every image of `ARRAYS` correctly."""
    return tecajax.from_function(function, scale * jnp.eye(3), input_size=input_size)


def test_results_equal_those_of_ctta(run_ctta):
    (expected,) = run_ctta(
        "--method=bn_adapt --teca --task=episodic --corruptions=fog,snow --seed=2"
    )
    (run,) = evaluate_method(
        tecajax.methods.bn_adapt,
        tecajax.load_classifier("demo"),
        "demo",
        enhancer=tecajax.load_enhancer("demo"),
        task="episodic",
        seed=2,
        corruptions=["fog", "snow"],
        samples=24,
        batch_size=16,
    )
    for key in ("method", "teca", "segments", "options", "classifier", "enhancer", "data"):
        assert run.to_json()[key] == expected[key]
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_factory_runs_a_grid_of_lists_on_arrays_and_leaves_the_registries_unchanged():
    names = [*METHODS, *DATASETS]
    options = {"offsets": [[0, 0, 0], [9, 0, 0]]}
    runs = evaluate_method(shift, build_classifier(), ARRAYS, options=options, **SETTINGS)
    assert [run.mean_error for run in runs] == pytest.approx([0, 200 / 3])
    assert (runs[1].title, runs[1].overrides) == ("shift", {"offsets": "[9.0,0.0,0.0]"})
    assert [*METHODS, *DATASETS] == names


def test_array_labels_are_output_indices_even_if_class_names_are_numbers():
    classifier = build_classifier()
    metadata = dataclasses.replace(classifier.metadata, classes=("2", "1", "0"))
    (run,) = evaluate_method("source", classifier.replace(metadata=metadata), ARRAYS, **SETTINGS)
    assert run.mean_error == 0


def test_directory_resumes_only_with_equal_objects():
    def evaluate_objects(method, classifier):
        settings = SETTINGS | {"name": "mine", "output_directory": "out"}
        return evaluate_method(method, classifier, ARRAYS, **settings)

    (run,) = evaluate_objects(shift(), build_classifier())
    assert read_runs(Path("out"))[0].title == "mine"
    assert evaluate_objects(shift(), build_classifier())[0].seconds == run.seconds
    for method, classifier in (
        (shift((1.0, 0.0, 0.0)), build_classifier()),
        (shift(), build_classifier(scale=2.0)),
        (shift(), build_classifier(classify_by_negated_channel)),
    ):
        with pytest.raises(tecajax.InputError, match="holds another experiment"):
            evaluate_objects(method, classifier)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classifier": "demo"}, "classifier is a str, not a Model"),
        ({"method": 3}, "has the type int: give a function"),
        ({"method": shift(), "lr": 0.1}, "already has its optimiser"),
        ({"method": "tent", "name": "mine"}, "drop name="),
        ({"name": "tent"}, "Another method is registered as 'tent'"),
        ({"name": "../mine"}, "not a valid method name"),
        ({"sampels": 3}, "Did you mean 'samples'"),
        ({"samples": "3"}, "samples='3' is not valid"),
        ({"batch_size": 0}, "out of range"),
        ({"seed": []}, r"seed=\[\] is not valid"),
        ({"options": {"ofsets": 1}}, "Did you mean 'offsets'"),
        ({"dataset": ARRAYS[0]}, r"or \(images, labels\)"),
        ({"dataset": (ARRAYS[0] / 255, LABELS)}, "give uint8"),
        ({"dataset": (ARRAYS[0], LABELS[1:])}, "give 12 integers"),
        ({"dataset": (ARRAYS[0], LABELS + 1)}, r"label in 0\.\.2"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    defaults = {"method": shift, "classifier": build_classifier(), "dataset": ARRAYS}
    with pytest.raises(tecajax.InputError, match=message):
        evaluate_method(**defaults | SETTINGS | arguments)


def test_classifier_without_an_input_size_is_rejected():
    with pytest.raises(tecajax.InputError, match="wrap it with input_size="):
        evaluate_method("source", build_classifier(input_size=None), ARRAYS)
