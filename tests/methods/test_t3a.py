import flax.linen as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr, softmax

import tecajax
from tecajax import methods
from tests import toy

LINEAR = toy.wrap_module(
    nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(4)]), (1, 2, 1, 3)
)


def normalize_rows(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


@given(seed=st.integers(0, 999), supports=st.sampled_from([1, 3, -1]))
def test_prototypes_use_lowest_entropy_features(seed, supports):
    rng, kernel = np.random.default_rng(seed), np.asarray(LINEAR.get_head_params()["kernel"])
    state, history = tecajax.init(methods.t3a(supports=supports), LINEAR), kernel.T
    for images in rng.random((3, 5, 2, 1, 3), np.float32):
        mask, features = rng.random(5) < 0.8, images.reshape(5, -1)
        state, info = tecajax.adapt_step(state, images, mask)

        history = np.concatenate([history, features[mask]])
        ranked = history[entr(softmax(history @ kernel, 1)).sum(1).argsort()]
        labels, max_count = (ranked @ kernel).argmax(1), None if supports == -1 else supports
        prototypes = normalize_rows(
            np.stack([normalize_rows(ranked[labels == c][:max_count]).sum(0) for c in range(4)])
        )
        toy.assert_close(info.logits[mask], features[mask] @ prototypes.T, 1e-5)


def test_unsupported_head_or_zero_supports_raises():
    pooled = toy.wrap_module(nn.Sequential([nn.Conv(5, (1, 1)), lambda x: x.mean((1, 2))]))
    with pytest.raises(tecajax.InputError, match=r"no nn\.Dense head"):
        tecajax.init(methods.t3a(), pooled)
    per_pixel = toy.wrap_module(nn.Sequential([nn.Dense(5), lambda x: x.mean((1, 2))]))
    with pytest.raises(tecajax.InputError, match="one feature per image"):
        tecajax.adapt_step(tecajax.init(methods.t3a(), per_pixel), toy.STREAM[0])
    with pytest.raises(tecajax.InputError, match="supports=0"):
        methods.t3a(supports=0)
