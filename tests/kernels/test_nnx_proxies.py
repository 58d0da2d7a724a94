"""Checks the internals of Flax that the NNX proxies depend on."""

import inspect

import flax.core
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

from tecajax.kernels import nnx_proxies
from tecajax.kernels.linen_interception import intercept_layers
from tests import toy

INPUTS = np.random.default_rng(0).random((2, 3, 3, 4), np.float32)
# The constructor arguments that cannot change a built layer's output, or that no proxy forwards.
# `check_equivalence` rejects a module whose output depends on the latter.
IGNORED_ARGUMENTS = {"self", "rngs", "param_dtype", "num_features", "in_features", "out_features"}
IGNORED_ARGUMENTS |= {"preferred_element_type", "promote_dtype", "group_size"}
# `Normalization` replaces BatchNorm's computation of statistics.
IGNORED_BATCH_NORM_ARGUMENTS = {"momentum", "axis_name", "axis_index_groups", "use_fast_variance"}


def build_layer(layer_type):
    arguments = {nnx.GroupNorm: (4, 2), nnx.Linear: (4, 2), nnx.Conv: (4, 2, (1, 1))}
    options = {"rngs": nnx.Rngs(0)}
    if layer_type in (nnx.Linear, nnx.Conv):
        options["kernel_init"] = nnx.initializers.ones
    return layer_type(*arguments.get(layer_type, (4,)), **options)


@pytest.mark.parametrize("layer_type", nnx_proxies._LINEN_TYPES)
def test_proxy_forwards_every_constructor_argument(layer_type):
    arguments = set(inspect.signature(layer_type.__init__).parameters) - IGNORED_ARGUMENTS
    if layer_type is nnx.BatchNorm:
        arguments -= IGNORED_BATCH_NORM_ARGUMENTS
    arguments = {name for name in arguments if not name.endswith(("_init", "_metadata"))}
    assert arguments <= set(nnx_proxies._read_fields(build_layer(layer_type)))


@pytest.mark.parametrize("layer_type", [nnx.LayerNorm, nnx.GroupNorm, nnx.Linear, nnx.Conv])
def test_swapped_copy_runs_the_linen_layer_on_the_nnx_parameters(layer_type):
    original, intercepted_types = build_layer(layer_type), []
    layer = nnx.merge(*nnx.split(original))
    nnx_proxies.delegate_to_proxy(layer, flax.core.bind({}))

    def record_call(call):
        intercepted_types.extend(filter(call.is_defined_by, nnx_proxies._LINEN_TYPES.values()))
        return call.run_layer()

    with intercept_layers(nn.Module(), record_call):
        actual, expected = jax.jit(lambda x: (layer(x), original(x)))(INPUTS)
    toy.assert_close(actual, expected)
    assert intercepted_types == [nnx_proxies._LINEN_TYPES[layer_type]]
    assert type(original) is layer_type and isinstance(layer, layer_type)
