import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tecajax.data.class_names import read_wordnet_ids
from tecajax.data.corruptions import STANDARD
from tecajax.data.datasets.imagenet import read_robustbench_list
from tecajax.data.stream_orders import DIVERSE_ORDERS, PTTA_ORDER, sample_dirichlet_order


def test_published_orders_are_distinct_permutations():
    assert len({tuple(order) for order in DIVERSE_ORDERS}) == 10
    assert all(sorted(order) == sorted(STANDARD) for order in DIVERSE_ORDERS)
    assert PTTA_ORDER[:3] == ["motion_blur", "snow", "fog"]  # As in the TECA paper's Table IX.


@given(labels=st.lists(st.integers(0, 200), min_size=1), concentration=st.floats(1e-3, 100))
def test_dirichlet_order_is_a_permutation_that_is_stable_within_each_class(labels, concentration):
    labels = np.array(labels)
    order = sample_dirichlet_order(
        np.random.default_rng(0), labels, np.unique(labels), concentration
    )
    assert sorted(order) == list(range(len(labels)))
    assert all((np.diff(order[labels[order] == label]) > 0).all() for label in labels)


def test_lower_concentration_gives_fewer_classes_per_batch():
    labels = np.arange(2000) % 10

    def count_classes_per_batch(concentration):
        order = sample_dirichlet_order(np.random.default_rng(0), labels, range(10), concentration)
        return np.mean([len(set(batch)) for batch in labels[order].reshape(-1, 100)])

    assert (
        count_classes_per_batch(0.01) < count_classes_per_batch(0.1) < count_classes_per_batch(100)
    )


def test_dropping_labels_above_the_distinct_count_leaves_4984_images():
    indices = {name: index for index, name in enumerate(read_wordnet_ids())}
    labels = np.array([indices[name.partition("/")[0]] for name in read_robustbench_list()])
    included = range(len(np.unique(labels)))
    assert len(sample_dirichlet_order(np.random.default_rng(0), labels, included, 0.1)) == 4984
