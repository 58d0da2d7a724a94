import math

import chex
import pytest

import tecajax
from tecajax import methods
from tecajax.methods.eata import compute_redundancy_margin
from tests import toy


@pytest.mark.parametrize("name", ["eta", "eata_adam", "teca_eata"])
def test_batch_without_selected_images_skips_update(name):
    images, masks = toy.pad_stream()
    state, _ = toy.run_stream(toy.init_case(name), images[:3], masks)
    after, info = tecajax.adapt_step(state, images[3], masks[3])
    assert not info.selected.any() and not info.updated
    chex.assert_trees_all_equal(after.replace(step=state.step, averages=state.averages), state)


def test_default_margins_depend_on_class_count():
    method = tecajax.init(methods.eta(), toy.build_classifier()).method
    assert method.entropy_margin == pytest.approx(0.4 * math.log(10))
    assert method.redundancy_margin == pytest.approx(0.4)
    assert compute_redundancy_margin(100) == pytest.approx(0.1)
    assert compute_redundancy_margin(1000) == pytest.approx(0.05)


@pytest.mark.parametrize("class_count", [2, 3, 7, 31, 365, 21843])
def test_default_margin_exceeds_cosine_of_one_hot_and_uniform(class_count):
    assert 1 / math.sqrt(class_count) < compute_redundancy_margin(class_count) < 1


def test_missing_or_incomplete_fisher_estimate_raises():
    with pytest.raises(tecajax.InputError, match="needs source images"):
        methods.eata()
    with pytest.raises(tecajax.InputError, match="no source images"):
        tecajax.estimate_fisher(toy.build_classifier(), [])
    with pytest.raises(tecajax.InputError, match="does not cover enhancer/"):
        tecajax.init(
            methods.eata(toy.estimate_fisher(False)),
            toy.build_classifier(),
            enhancer=toy.build_enhancer(),
        )
