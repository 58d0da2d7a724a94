import jax
import numpy as np
import pytest

import tecajax
from tests import toy


@pytest.mark.parametrize("name", toy.CASES)
def test_trace_matches_official_code(name):
    state, expected = toy.init_case(name), toy.EXPECTED[name]
    # Padding gives every batch one shape, so each case compiles once.
    for step, (images, mask) in enumerate(zip(*toy.pad_stream(), strict=True)):
        state, info = tecajax.adapt_step(state, images, mask)
        toy.assert_close(np.asarray(info.logits)[mask], expected["logits"][str(step)])
        if "use_enhanced" in expected:
            use_enhanced = np.asarray(info.use_enhanced)[mask]
            np.testing.assert_array_equal(use_enhanced, expected["use_enhanced"][str(step)])
        if "selected" in expected:
            assert np.count_nonzero(info.selected) == expected["selected"][str(step)]
    final = {role: model["params"] for role, model in expected.get("final", {}).items()}
    toy.assert_close(state.params, final)


@pytest.mark.parametrize("name", ["eata", "teca_eata"])
def test_fisher_matches_official_code(name):
    expected = {role: model["params"] for role, model in toy.EXPECTED[name]["fisher"].items()}
    fisher = toy.estimate_fisher(toy.CASES[name]["teca"])
    toy.assert_close(fisher, expected)
    # The values are small, so the absolute tolerance alone would be too loose.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3), fisher, expected)


def test_every_supported_case_is_covered():
    assert len(toy.CASES) == 29
