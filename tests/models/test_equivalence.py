"""A wrapped model returns the user's own logits, or the wrapper raises."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tecajax
from tecajax import methods
from tecajax.networks.classifiers.resnet import ResNet
from tests import toy

IMAGES = toy.STREAM[0][:4] / np.float32(255)


def average_pool(x):
    return x.mean((1, 2))


def initialize_kernel(key, shape, dtype):
    """Uses NumPy, because each shape of a JAX initializer costs a compilation."""
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def build_linear(input_count=3, **options):
    return nnx.Linear(input_count, 3, kernel_init=initialize_kernel, rngs=nnx.Rngs(0), **options)


def build_conv(**options):
    return nnx.Conv(3, 3, (1, 1), kernel_init=initialize_kernel, rngs=nnx.Rngs(0), **options)


def build_tied_layers():
    first, second = build_linear(), build_linear()
    second.kernel = first.kernel
    return nnx.Sequential(first, second)


def double_dot(*args, out_sharding, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def double_conv(*args, **kwargs):
    return 2 * jax.lax.conv_general_dilated(*args, **kwargs)


def double_arrays(arrays, dtype):
    return [None if array is None else 2 * array for array in arrays]


def wrap_linen(*layers, **options):
    module = nn.Sequential(layers)
    variables = toy.draw_variables(module, IMAGES)
    return tecajax.from_flax(module, variables, **options), module, variables


NNX_LAYERS = {
    "weight norm": lambda: nnx.WeightNorm(build_conv(), rngs=nnx.Rngs(0)),
    "spectral norm": lambda: nnx.SpectralNorm(build_linear(), rngs=nnx.Rngs(0)),
    "weight norm of a scale": lambda: nnx.WeightNorm(
        nnx.BatchNorm(3, rngs=nnx.Rngs(0)),
        feature_axes=None,
        variable_filter=nnx.PathContains("scale"),
        rngs=nnx.Rngs(0),
    ),
    "dot_general": lambda: build_linear(dot_general=double_dot),
    "conv_general_dilated": lambda: build_conv(conv_general_dilated=double_conv),
    "promote_dtype": lambda: build_linear(promote_dtype=double_arrays),
    "tied kernels": build_tied_layers,
}


@pytest.mark.parametrize("build_layer", NNX_LAYERS.values(), ids=NNX_LAYERS)
def test_customized_nnx_layer_keeps_its_logits(build_layer):
    module = nnx.Sequential(build_layer(), average_pool, build_linear())
    model = tecajax.from_nnx(module)
    module.eval()
    toy.assert_close(model(IMAGES), nnx.jit(lambda module: module(IMAGES))(module))


def test_spectral_norm_adapts_exports_and_loads(tmp_path):
    layers = NNX_LAYERS["spectral norm"](), nnx.BatchNorm(3, rngs=nnx.Rngs(0)), average_pool
    model = tecajax.from_nnx(nnx.Sequential(*layers, build_linear()))
    state, info = tecajax.adapt_step(tecajax.init(methods.tent(), model), IMAGES)
    tecajax.save_model(path := tmp_path / "model.safetensors", tecajax.export(state))
    assert info.updated
    loaded = tecajax.load_classifier(path, like=model)
    toy.assert_close(loaded(IMAGES), tecajax.predict(state, IMAGES))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: wrap_linen(average_pool, nn.WeightNorm(nn.Dense(3)))[0],
        lambda: tecajax.from_nnx(nnx.Sequential(average_pool, NNX_LAYERS["spectral norm"]())),
        lambda: tecajax.from_nnx(nnx.Sequential(average_pool, NNX_LAYERS["dot_general"]())),
    ],
)
def test_t3a_export_rejects_a_custom_head(wrap):
    with pytest.raises(tecajax.InputError, match="kernel cannot be replaced"):
        tecajax.export(tecajax.init(methods.t3a(), wrap()))


def test_from_nnx_raises_on_different_logits():
    norm = nnx.LayerNorm(3, promote_dtype=double_arrays, rngs=nnx.Rngs(0))
    with pytest.raises(tecajax.InputError, match="Sequential differs from the original"):
        tecajax.from_nnx(nnx.Sequential(average_pool, norm, build_linear()))


def test_from_flax_raises_on_different_logits():
    class DoubledScaleNorm(nn.BatchNorm):
        def param(self, *args):
            return 2 * super().param(*args)

    with pytest.raises(tecajax.InputError, match="differs from the original"):
        wrap_linen(DoubledScaleNorm(True), average_pool, nn.Dense(3))


def test_from_function_raises_on_different_logits():
    counter = itertools.count(1)
    with pytest.raises(tecajax.InputError, match="differs from the original"):
        tecajax.from_function(lambda params, x: average_pool(x) * next(counter), {})


def test_bfloat16_rounding_is_accepted():
    norm = nnx.BatchNorm(3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    norm.mean[...] = jnp.full(3, 1.0038)  # NNX rounds it to 1, and the wrapper does not.
    model = tecajax.from_nnx(nnx.Sequential(norm, average_pool, build_linear(dtype=jnp.bfloat16)))
    assert model.network.has_batch_norm


def test_flattened_image_of_an_unlisted_size_is_accepted():
    module = nnx.Sequential(lambda x: x.reshape(len(x), -1), build_linear(5 * 5 * 3))
    toy.assert_close(tecajax.from_nnx(module)(IMAGES[:, :5, :5]), module(IMAGES[:, :5, :5]))


@pytest.mark.parametrize("library", ["linen", "nnx", "function"])
def test_wrapping_works_under_jit_and_vmap(library):
    def compute_logits(kernel):
        if library == "linen":
            module = nn.Sequential([average_pool, nn.Dense(3, use_bias=False)])
            return tecajax.from_flax(module, {"params": {"layers_1": {"kernel": kernel}}})(IMAGES)
        if library == "function":  # Only the closure is traced.
            return tecajax.from_function(lambda params, x: average_pool(x) @ kernel, {})(IMAGES)
        layer = build_linear()
        layer.kernel = nnx.Param(kernel)
        return tecajax.from_nnx(nnx.Sequential(average_pool, layer))(IMAGES)

    kernels = np.random.default_rng(0).random((2, 3, 3), np.float32)
    toy.assert_close(jax.vmap(compute_logits)(kernels), average_pool(IMAGES) @ kernels)
    toy.assert_close(jax.jit(compute_logits)(kernels[0]), average_pool(IMAGES) @ kernels[0])


def test_built_in_network_is_not_compared(compilations):
    module = ResNet((1,), num_classes=3, width=2)
    variables = jax.tree.map(jnp.asarray, toy.draw_variables(module, IMAGES))
    compilations.clear()
    tecajax.from_flax(module, variables)
    assert not compilations
