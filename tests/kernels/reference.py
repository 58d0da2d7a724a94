import jax
import numpy as np
import pytest

from tests import toy

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU algorithms")


def assert_same_function(function, reference, *arguments):
    """Asserts that the value, and the gradient of each argument, match those of `reference`."""

    def compute_value_and_gradients(function):
        value, backward = jax.vjp(function, *arguments)
        weights = np.cos(np.arange(value.size, dtype=np.float32)).reshape(value.shape)
        return value, backward(weights)

    compute_both = jax.jit(lambda: tuple(map(compute_value_and_gradients, (function, reference))))
    toy.assert_close(*compute_both())
