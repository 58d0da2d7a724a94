"""Checks the internals of Flax Linen that layer interception depends on."""

import flax.linen as nn
import numpy as np

from tecajax.kernels.linen_interception import intercept_layers

INPUTS = np.ones((1, 2), np.float32)
VARIABLES = {"params": {"layers_0": {"kernel": np.eye(2, dtype=np.float32), "bias": INPUTS[0]}}}


class DoubledDense(nn.Dense):
    def __call__(self, inputs):
        return 2 * super().__call__(inputs)


def test_set_field_affects_one_pass_and_not_the_original_layer():
    layer = nn.Dense(2)
    module = nn.Sequential([layer])

    def disable_bias(call):
        if call.is_defined_by(nn.Dense):
            call.set_field("use_bias", False)
        return call.run_layer()

    with intercept_layers(module, disable_bias):
        assert module.apply(VARIABLES, INPUTS).tolist() == [[1, 1]]
    assert layer.use_bias
    assert module.apply(VARIABLES, INPUTS).tolist() == [[2, 2]]


def test_is_defined_by_distinguishes_an_override_from_its_base_method():
    module, calls = nn.Sequential([DoubledDense(2)]), []

    def record_call(call):
        calls.append((call.path, call.is_defined_by(nn.Dense)))
        return call.run_layer()

    with intercept_layers(module, record_call):
        module.apply(VARIABLES, INPUTS)
    assert calls == [("", False), ("layers_0", False), ("layers_0", True)]
