import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tecajax.models.normalization import Normalization, instance_norm
from tests import toy


@functools.partial(jax.jit, static_argnums=0)
def compute_value_and_gradient(function, x, *arguments):
    value, backward = jax.vjp(lambda x: function(x, *arguments), x)
    return value, backward(jnp.cos(jnp.arange(value.size)).reshape(value.shape))


def compute_masked_moments(x, mask, where):
    moments = Normalization("batch", mask).compute_moments(x, (0, 1, 2), where)
    return jnp.stack(moments[:2]).squeeze()


def compute_reference_moments(x, where):
    return jnp.stack([function(x, (0, 1, 2), where=where) for function in (jnp.mean, jnp.var)])


@settings(max_examples=10)
@given(st.lists(st.booleans(), min_size=5, max_size=5).filter(any), st.booleans())
def test_masked_moments_match_reference_values_and_gradients(mask, with_layer_mask):
    rng, mask = np.random.default_rng(0), np.array(mask)
    x = rng.normal(2, 1, (5, 3, 4, 2)).astype(np.float32)
    where = rng.random((5, 3, 4, 1)) < 0.7 if with_layer_mask else None
    is_included = mask[:, None, None, None] & (True if where is None else where)
    actual = compute_value_and_gradient(compute_masked_moments, x, mask, where)
    expected = compute_value_and_gradient(compute_reference_moments, x, is_included)
    toy.assert_close(actual, expected, atol=1e-5)


def test_variance_is_accurate_with_a_large_mean():
    x = np.random.default_rng(0).normal(100, 0.01, (8, 16, 16, 1)).astype(np.float32)
    _, variance, _ = Normalization("batch").compute_moments(jnp.asarray(x), (0, 1, 2))
    np.testing.assert_allclose(variance.item(), x.astype(np.float64).var(), rtol=1e-3)


def test_instance_norm_matches_flax_values_and_gradients():
    x = np.random.default_rng(0).normal(1, 2, (2, 5, 3, 4)).astype(np.float32)
    layer = nn.InstanceNorm(epsilon=1e-5, use_bias=False, use_scale=False)
    expected = compute_value_and_gradient(lambda x: layer.apply({}, x), x)
    toy.assert_close(compute_value_and_gradient(instance_norm, x), expected, atol=1e-5)


def test_training_updates_stored_statistics_as_pytorch_does():
    pixels = toy.STREAM[0][:2, :3, :3] / np.float32(255)
    model = toy.build_classifier()
    result = jax.jit(lambda x: model.apply(x, Normalization("training"), ("Conv_0",)))(pixels)
    result = jax.device_get(result)
    x, stored = result.taps["Conv_0"], toy.TENSORS["classifier"]["batch_stats"]["BatchNorm_0"]
    expected = {
        "mean": 0.9 * stored["mean"] + 0.1 * x.mean((0, 1, 2)),
        "var": 0.9 * stored["var"] + 0.1 * x.var((0, 1, 2), ddof=1),
    }
    toy.assert_close(result.batch_stats["BatchNorm_0"], expected, atol=1e-6)
