import jax
import numpy as np
import pytest

import tecajax

IMAGES = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)


def test_edit_replaces_the_output_of_a_block():
    classifier = tecajax.load_classifier("demo")
    paths = classifier.find_block_paths()
    assert paths == ("layer1/block0", "layer2/block0", "layer3/block0")
    edits = {paths[-1]: lambda x: 0 * x + 2}
    result = jax.jit(lambda x: classifier.apply(x, taps=paths[-1:], edits=edits))(IMAGES)
    np.testing.assert_array_equal(result.features, 2)
    np.testing.assert_array_equal(result.taps[paths[-1]], 2)
    with pytest.raises(tecajax.InputError, match="no inner module 'layer9'"):
        jax.eval_shape(lambda x: classifier.apply(x, edits={"layer9": abs}), IMAGES)
