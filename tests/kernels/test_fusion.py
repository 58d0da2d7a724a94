"""Checks the internal of XLA's CPU compiler that `prevent_fusion` depends on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tecajax.kernels.fusion import prevent_fusion
from tests.kernels.reference import cpu_only


def is_sine_fused_with_cosine(barrier, in_backward_pass):
    """Compiles cos(barrier(sin(x))), and inspects the fused computations in its HLO."""

    def compute_output(x):
        if in_backward_pass:
            return jnp.cos(jax.vjp(barrier, x)[1](jnp.sin(x))[0])
        return jnp.cos(barrier(jnp.sin(x)))

    hlo = jax.jit(compute_output).lower(np.ones(10**5, np.float32)).compile().as_text()
    computations = [text for text in hlo.split("\n\n") if not text.lstrip().startswith("ENTRY")]
    (computation,) = [text for text in computations if " sine(" in text]
    return " cosine(" in computation


@cpu_only
@pytest.mark.parametrize("in_backward_pass", [False, True])
def test_xla_does_not_fuse_across_prevent_fusion(in_backward_pass):
    assert not is_sine_fused_with_cosine(prevent_fusion, in_backward_pass)


@cpu_only
def test_xla_fuses_across_a_call_without_the_attribute():
    assert is_sine_fused_with_cosine(jax.jit(lambda x: x), in_backward_pass=False)
