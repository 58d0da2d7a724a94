import jax
import numpy as np
import pytest

import tecajax

IMAGES = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)


@pytest.fixture(scope="module")
def classifier():
    return tecajax.load_classifier("demo")


def test_subset_selects_logits_names_and_head_columns(classifier):
    subset = classifier.with_classes([1, 7, 4, 9]).with_classes([2, 0, 1])
    expected = classifier(IMAGES)[:, np.array([4, 1, 7])]
    np.testing.assert_allclose(subset(IMAGES), expected, atol=1e-5)
    assert subset.metadata.classes == tuple(classifier.metadata.classes[i] for i in (4, 1, 7))
    features, head = jax.jit(subset.apply)(IMAGES).features, subset.get_head_params()
    np.testing.assert_allclose(features @ head["kernel"] + head["bias"], expected, atol=1e-5)
    replaced = subset.with_head_kernel(2 * head["kernel"])
    np.testing.assert_allclose(replaced(IMAGES), 2 * features @ head["kernel"], atol=1e-5)


def test_subset_survives_a_model_file(classifier):
    subset = classifier.with_classes([4, 1, 7])
    tecajax.save_model("subset.safetensors", subset)
    loaded = tecajax.load_classifier("subset.safetensors")
    assert loaded.metadata.classes == subset.metadata.classes
    np.testing.assert_array_equal(loaded(IMAGES), subset(IMAGES))


@pytest.mark.parametrize("indices", [[], [3], [1, 1], [0, 10], [-1, 2], [0.0, 1.0], [[0, 1]]])
def test_invalid_indices_are_refused(classifier, indices):
    with pytest.raises(tecajax.InputError, match=r"distinct integers in \[0, 10\)"):
        classifier.with_classes(indices)
