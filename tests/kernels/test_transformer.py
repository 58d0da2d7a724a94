import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tecajax.kernels.transformer import compute_attention, gelu
from tests.kernels.reference import assert_same_function


@settings(max_examples=8)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 5), st.sampled_from([0, 1, 8]))
def test_attention_matches_softmax_reference(query_count, key_count, width, query_scale):
    """A query scale of 0 ties all the scores."""
    rng = np.random.default_rng(0)
    query, key, value = (
        rng.standard_normal((2, 3, n, width), np.float32)
        for n in (query_count, key_count, key_count)
    )
    assert_same_function(
        compute_attention,
        lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v,
        query_scale * query,
        key,
        value,
    )


@pytest.mark.parametrize("bias_shape", [(3, 4, 4), (2, 1, 1, 4)])
def test_attention_adds_a_broadcast_bias(bias_shape):
    rng = np.random.default_rng(0)
    bias = rng.standard_normal(bias_shape, np.float32)
    bias[..., 1] = -np.inf
    assert_same_function(
        compute_attention,
        lambda q, k, v, b: jax.nn.softmax(q @ k.mT + b) @ v,
        *rng.standard_normal((3, 2, 3, 4, 5), np.float32),
        bias,
    )


@settings(max_examples=8)
@given(st.lists(st.floats(-50, 50, width=32), min_size=5, max_size=5))
def test_gelu_matches_jax(values):
    assert_same_function(gelu, lambda x: jax.nn.gelu(x, approximate=False), np.float32(values))
