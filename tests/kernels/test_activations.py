import jax
import numpy as np
import pytest

from tecajax.kernels.activations import hard_swish, silu
from tecajax.kernels.transformer import gelu
from tests.kernels.reference import assert_same_function, cpu_only


@pytest.mark.parametrize(
    ("apply_activation", "reference"), [(silu, jax.nn.silu), (hard_swish, jax.nn.hard_swish)]
)
def test_activation_matches_jax(apply_activation, reference):
    values = np.r_[-200, np.linspace(-9.1, 9.1, 41), 200]
    assert_same_function(apply_activation, reference, np.float32(values))


@cpu_only
@pytest.mark.parametrize("apply_activation", [gelu, silu])
def test_gradient_saves_only_the_input(apply_activation):
    x, layer_count = np.zeros((128, 128), np.float32), 8

    def compute_loss(x, kernel):
        for _ in range(layer_count):
            x = apply_activation(x @ kernel)
        return x.sum()

    program = jax.jit(jax.grad(compute_loss)).lower(x, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * layer_count * x.nbytes
