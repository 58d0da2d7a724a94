import collections

import chex
import jax
import numpy as np
import optax
from hypothesis import given
from hypothesis import strategies as st

import tecajax
from tecajax import methods
from tecajax.methods.bank import Bank
from tests import toy

offer_image = jax.jit(Bank.offer_image)


def simulate_bank(predictions, capacity):
    """Returns the indices of the stored predictions, by the paper's rule on a Python list."""
    stored, class_count = [], predictions.shape[1]
    labels = predictions.argmax(1)
    uncertainty = -(predictions * np.log(predictions + 1e-6)).sum(1) / np.log(class_count)
    for index, label in enumerate(labels):
        scores = 1 / (1 + np.exp((np.arange(len(predictions)) - index) / capacity)) + uncertainty
        counts = collections.Counter(labels[stored])
        candidates = [item for item in stored if labels[item] == label]
        if counts[label] < capacity / class_count:
            if len(stored) < capacity:
                stored.append(index)
                continue
            candidates = [item for item in stored if counts[labels[item]] == max(counts.values())]
        worst = max(candidates, key=scores.__getitem__)
        if scores[worst] > scores[index]:
            stored[stored.index(worst)] = index
    return stored


@given(seed=st.integers(0, 999), shape=st.sampled_from([(7, 3), (6, 3), (4, 9), (1, 2)]))
def test_bank_matches_list_implementation(seed, shape):
    (capacity, class_count), rng = shape, np.random.default_rng(seed)
    predictions = rng.dirichlet(rng.uniform(0.1, 1, class_count), 40).astype(np.float32)
    bank = Bank.create_empty(capacity)
    for index, probs in enumerate(predictions):
        bank = offer_image(bank, probs, index)
    stored, image, age = map(np.asarray, (bank.is_occupied, bank.image_index, bank.age))
    assert sorted(image[stored]) == sorted(simulate_bank(predictions, capacity))
    np.testing.assert_array_equal(age[stored], len(predictions) - image[stored])


def test_tie_evicts_highest_class_then_newest_image():
    ages = np.int32([904, 903, 902, 901])  # The sigmoid saturates, so their scores are equal.
    bank = Bank(np.ones(4, bool), np.int32([1, 1, 0, 0]), np.zeros(4), ages, np.arange(4))
    assert offer_image(bank, np.float32([0, 0, 1]), 9).image_index.tolist() == [0, 9, 2, 3]


def test_update_period_counts_valid_images_across_batches():
    state = tecajax.init(methods.rotta(capacity=5, update_every=6), toy.build_classifier())
    offered = 0
    for step, valid in enumerate([5, 16, 0, 3, 13]):
        mask = np.random.default_rng(step).permutation(16) < valid
        state, info = tecajax.adapt_step(state, toy.STREAM[step], mask)
        if step == 0:
            toy.assert_close(info.logits[mask], toy.build_classifier()(toy.STREAM[0])[mask], 1e-5)
        assert info.updated == ((offered + valid) // 6 > offered // 6)
        offered += valid
        assert state.optimizer_state.steps_taken == offered // 6
        assert not (info.selected & ~mask).any()


def test_bank_grows_for_larger_images_and_clears_on_shape_change():
    classifier = tecajax.from_flax(
        toy.Classifier(), toy.TENSORS["classifier"], input_size=8, train=False
    )
    method = methods.rotta(optimizer=optax.sgd(0.1), augment=toy.AUGMENTATIONS["flip"])
    fresh = tecajax.init(method, classifier)
    state, _ = tecajax.adapt_step(fresh, toy.STREAM[0][:, :8, :8])
    state, info = tecajax.adapt_step(state, toy.STREAM[1][:3])
    assert state.memory.bank.is_occupied.sum() == info.selected.sum() == 3
    stored = state.memory.pixels[:3].reshape(3, 16, 16, 3)
    toy.assert_close(stored, toy.STREAM[1][:3] / 255, 1e-6)
    chex.assert_trees_all_equal(tecajax.reset(state), fresh, strict=True)
