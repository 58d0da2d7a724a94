import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from tecajax.networks.auxiliary.realnvp import RealNVP
from tests import toy
from tests.networks.published import count_parameters

FLOW = RealNVP(width=4)
FEATURES = np.random.default_rng(0).normal(1, 2, (6, 3, 4, 2)).astype(np.float32)


@pytest.fixture(scope="module")
def variables():
    """Random values, since at initialisation every coupling has a scale of 1."""
    return toy.draw_variables(FLOW, FEATURES)


@jax.jit(static_argnames="inverse")
def apply_flow(variables, x, inverse=False):
    return FLOW.apply(variables, x, inverse, method="transform")


def test_inverse_recovers_input(variables):
    latent, forward = apply_flow(variables, FEATURES)
    restored, backward = apply_flow(variables, latent, inverse=True)
    assert np.abs(latent - FEATURES).mean() > 0.1
    toy.assert_close((restored, backward), (FEATURES, -forward))


def test_likelihood_matches_jacobian_determinant(variables):
    x = FEATURES[:1]
    jacobian = jax.jit(jax.jacobian(lambda x: apply_flow(variables, x)[0]))(x).reshape(x.size, -1)
    log_determinant = np.linalg.slogdet(np.float64(jacobian))[1]
    latent, actual = apply_flow(variables, x)
    assert abs(log_determinant) > 0.1
    assert actual.sum() == pytest.approx(log_determinant, abs=1e-4)
    expected = -norm.logpdf(latent).sum() - log_determinant
    assert jax.jit(FLOW.apply)(variables, x).sum() == pytest.approx(expected, abs=1e-3)


def test_single_coupling_preserves_even_positions():
    flow = RealNVP(4, couplings=1)
    variables = toy.draw_variables(flow, FEATURES)
    latent, _ = jax.jit(lambda: flow.apply(variables, FEATURES, method="transform"))()
    unchanged = jnp.all(latent == FEATURES, axis=(0, 3))
    np.testing.assert_array_equal(unchanged, np.indices((3, 4)).sum(0) % 2 == 0)


def test_parameter_count_matches_official_code():
    assert count_parameters(RealNVP(512), (16, 16, 512)) == 26_003_462
