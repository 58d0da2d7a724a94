import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tecajax
from tecajax.core.transforms import add_fisher_penalty
from tests import toy


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=6, max_size=6))
@example([(False, True)] * 6)
def test_spus_scales_only_the_enhancer_gradient(rows):
    use_enhanced, mask = np.array(rows).T
    gradients = {"classifier": jnp.array(2.0), "enhancer": {"scale": jnp.array(2.0)}}
    spus = tecajax.spus()
    scaled, _ = spus.update(gradients, spus.init(gradients), use_enhanced=use_enhanced, mask=mask)
    factor = mask.sum() / use_enhanced[mask].sum() if use_enhanced[mask].any() else 1
    assert scaled["classifier"] == 2
    assert scaled["enhancer"]["scale"] == pytest.approx(2 * factor)


def test_fisher_penalty_matches_the_gradient_of_its_formula():
    fisher, source, params, gradient = np.random.default_rng(0).random((4, 5), np.float32)
    penalty = add_fisher_penalty(fisher, source, 3.0)
    added, _ = penalty.update(gradient, penalty.init(params), params)
    expected = jax.grad(lambda p: 3 * (fisher * (p - source) ** 2).sum())(params)
    toy.assert_close(added, gradient + expected, atol=1e-5)
