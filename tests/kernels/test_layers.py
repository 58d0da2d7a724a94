import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tecajax.kernels.layers import layer_norm, linear
from tests.kernels.reference import assert_same_function


def draw_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [None if shape is None else rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(("shape", "bias_shape"), [((2, 3, 5), (4,)), ((5,), None)])
def test_linear_matches_matmul(shape, bias_shape):
    def compute_expected(x, kernel, bias):
        return x @ kernel + (0 if bias is None else bias)

    assert_same_function(linear, compute_expected, *draw_arrays(shape, (5, 4), bias_shape))


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), None), (None, (5,)), (None, None)])
def test_layer_norm_matches_standardize(shapes):
    def compute_expected(x, scale, bias):
        output = jax.nn.standardize(x, epsilon=0.1)
        return output * (1 if scale is None else scale) + (0 if bias is None else bias)

    arrays = draw_arrays((2, 3, 5), *shapes)
    assert_same_function(lambda *arrays: layer_norm(*arrays, 0.1), compute_expected, *arrays)


def test_layers_keep_bfloat16_with_float32_parameters():
    x, kernel, bias = draw_arrays((2, 5), (5, 5), (5,))

    def apply_layers(x, kernel, bias):
        return layer_norm(linear(x, kernel, bias), bias, bias, 0.1)

    def compute_gradients(*arrays):
        output, backward = jax.vjp(apply_layers, *arrays)
        return output, *backward(output)

    results = jax.eval_shape(compute_gradients, x.astype(jnp.bfloat16), kernel, bias)
    assert [result.dtype for result in results] == [jnp.bfloat16] * 2 + [jnp.float32] * 2
