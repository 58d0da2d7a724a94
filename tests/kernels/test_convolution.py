"""Compares each convolution algorithm with XLA's convolution."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tecajax
from tecajax.core.adaptation import lower_step
from tecajax.kernels import conv_algorithms, convolution, fusion
from tests import toy
from tests.kernels.reference import assert_same_function, cpu_only

image_sizes = st.tuples(st.integers(1, 11), st.integers(1, 11))
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
paddings = st.sampled_from(["SAME", "VALID", [(0, 2), (3, 1)], [(1, 1), (1, 1)]])
ONE = (1, 1)


@pytest.fixture
def check_convolution(monkeypatch):
    def check_against_xla(
        size, kernel, channels, padding, strides=ONE, dilation=ONE, groups=1, chunked=False
    ):
        monkeypatch.setattr(fusion, "MAX_TEMPORARY_SIZE", 1 if chunked else 2**25)
        convolution._run_algorithm.clear_cache()
        rng, (inputs, outputs) = np.random.default_rng(0), channels
        options = (strides, padding, None, dilation, conv_algorithms.NHWC, groups)
        assert_same_function(
            lambda x, k: convolution.conv_general_dilated(x, k, *options),
            lambda x, k: jax.lax.conv_general_dilated(x, k, *options),
            rng.standard_normal((3, *size, groups * inputs), np.float32),
            rng.standard_normal((*kernel, inputs, groups * outputs), np.float32) / inputs,
        )

    yield check_against_xla
    convolution._run_algorithm.clear_cache()


@pytest.fixture
def force_algorithm(monkeypatch):
    """Returns a function that makes every convolution use one algorithm."""

    def set_algorithm(algorithm):
        def choose_algorithm(*arguments):
            return algorithm(**vars(conv_algorithms.choose_algorithm(*arguments)))

        monkeypatch.setattr(convolution, "choose_algorithm", choose_algorithm)

    return set_algorithm


@settings(max_examples=12)
@given(image_sizes, pairs, paddings, pairs, pairs, st.booleans())
def test_direct_matches_xla(
    check_convolution, force_algorithm, size, kernel, padding, strides, dilation, chunked
):
    force_algorithm(conv_algorithms.Direct)
    check_convolution(np.add(size, 6), kernel, (2, 3), padding, strides, dilation, chunked=chunked)


@settings(max_examples=12)
@given(image_sizes, pairs, paddings, pairs, st.booleans())
@example((9, 12), (7, 7), [(3, 3), (3, 3)], (2, 2), True)
@example((5, 4), (1, 1), "SAME", (2, 3), False)
def test_patches_matches_xla(
    check_convolution, force_algorithm, size, kernel, padding, strides, chunked
):
    force_algorithm(conv_algorithms.Patches)
    check_convolution(np.add(size, 2), kernel, (2, 3), padding, strides, chunked=chunked)


@settings(max_examples=8)
@given(image_sizes, pairs, paddings, st.booleans())
def test_output_patches_matches_xla(
    check_convolution, force_algorithm, size, kernel, padding, chunked
):
    force_algorithm(conv_algorithms.OutputPatches)
    check_convolution(np.add(size, 2), kernel, (3, 2), padding, chunked=chunked)


@settings(max_examples=12)
@given(image_sizes, paddings, st.booleans())
def test_winograd_matches_xla(check_convolution, force_algorithm, size, padding, chunked):
    force_algorithm(conv_algorithms.Winograd)
    check_convolution(
        np.add(size, 2 * (padding == "VALID")), (3, 3), (2, 3), padding, chunked=chunked
    )


@settings(max_examples=12)
@given(
    height=st.integers(5, 11),
    channels=st.sampled_from([(1, 1), (1, 2), (4, 4), (48, 2), (130, 1)]),
    groups=st.sampled_from([2, 3, 6]),
    strides=pairs,
    dilation=st.sampled_from([ONE, (2, 1)]),
)
@example(7, (1, 1), 3, (2, 1), (2, 1))
def test_grouped_convolution_matches_xla(
    check_convolution, height, channels, groups, strides, dilation
):
    check_convolution((height, 5), (3, 3), channels, "SAME", strides, dilation, groups)


@settings(max_examples=10)
@given(image_sizes, pairs, paddings, pairs, pairs)
@example((2, 3), (7, 7), [(3, 3), (3, 3)], ONE, ONE)
@example((8, 7), (5, 5), [(2, 2), (2, 2)], (2, 2), ONE)
@example((5, 6), (1, 2), [(-1, 0), (4, -1)], (3, 2), (1, 2))
def test_depthwise_convolution_matches_xla(
    check_convolution, size, kernel, padding, strides, dilation
):
    check_convolution(np.add(size, 6), kernel, (1, 1), padding, strides, dilation, groups=3)


@settings(max_examples=15)
@given(
    size=image_sizes,
    kernel=st.sampled_from([ONE, (3, 3), (2, 3), (9, 9)]),
    channels=st.sampled_from([(3, 8), (8, 3), (6, 5), (32, 33)]),
    strides=st.sampled_from([ONE, ONE, (2, 2)]),
)
@example((15, 17), (3, 3), (32, 33), ONE)
@example((3, 5), ONE, (6, 5), ONE)
def test_selected_algorithm_matches_xla(check_convolution, size, kernel, channels, strides):
    check_convolution(size, kernel, channels, "SAME", strides)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_second_derivative_under_vmap_matches_xla(axes):
    def build_gradient(convolve):
        def compute_loss(x, kernel):
            return jnp.sin(
                convolve(x, kernel, ONE, "SAME", None, None, conv_algorithms.NHWC)
            ).mean()

        return jax.vmap(jax.grad(compute_loss), axes)

    rng, shapes = np.random.default_rng(0), [(3, 2, 9, 9, 32), (3, 3, 3, 32, 32)]
    arrays = [
        rng.standard_normal(s[axis is None :], np.float32)
        for s, axis in zip(shapes, axes, strict=True)
    ]
    pair = (convolution.conv_general_dilated, jax.lax.conv_general_dilated)
    assert_same_function(*map(build_gradient, pair), *arrays)


@cpu_only
def test_user_layer_uses_the_tuned_algorithm():
    module = nn.Sequential([nn.Conv(32, (1, 1)), nn.Conv(32, (3, 3)), nn.Conv(3, (3, 3))])
    model, images = toy.wrap_module(module), np.float32(toy.STREAM[0] / 255)
    assert "convolution" not in jax.jit(lambda x: model(x)).lower(images).as_text()
    toy.assert_close(model(images), module.apply(model.variables, images))


def test_user_layers_are_not_modified():
    layer = nn.Conv(3, (3, 3))
    for module in (layer, nn.Sequential([layer])):
        toy.wrap_module(module)(toy.STREAM[0])
    assert layer.conv_general_dilated is None


@cpu_only
def test_user_convolutions_inside_scan_all_use_nhwc():
    method = tecajax.methods.tent(trainable=tecajax.trainable.everything)
    layers = [nn.Conv(8, (3, 3)), nn.Conv(8, (3, 3)), nn.Conv(8, (3, 3), 2, kernel_dilation=2)]
    state = tecajax.init(
        method, toy.wrap_module(nn.Sequential([*layers, lambda x: x.mean((1, 2))]))
    )
    loop = jax.jit(lambda *arguments: jax.lax.scan(tecajax.adapt_step, *arguments))
    program = loop.lower(state, np.stack(toy.STREAM[:2])).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program)) == {"b01f_01io->b01f"}


@cpu_only
def test_accelerator_code_path_gives_the_same_step(monkeypatch):
    classifier, enhancer = tecajax.load_classifier("demo"), tecajax.load_enhancer("demo")
    state = tecajax.init(
        tecajax.methods.tent(optimizer=optax.sgd(0.01)), classifier, enhancer=enhancer
    )
    tuned = tecajax.adapt_step(state, toy.STREAM[0])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.make_user_context(False)(True):  # A new cache key, so that every function retraces.
        toy.assert_close(tecajax.adapt_step(state, toy.STREAM[0]), tuned)
        assert "inlineable" not in lower_step(state, toy.STREAM[0], np.ones(16, bool)).as_text()


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_jvp_works_without_tuned_convolutions(library):
    images = np.float32(toy.STREAM[0][:2] / 255)
    if library == "linen":
        module = nn.Conv(3, (3, 3))
        variables = toy.draw_variables(module, images)
        wrap = functools.partial(tecajax.from_flax, module, variables)
        reference = functools.partial(module.apply, variables)
    else:
        reference = nnx.Conv(3, 3, (3, 3), rngs=nnx.Rngs(0))
        wrap = functools.partial(tecajax.from_nnx, reference)

    def compute_jvp(function):
        return jax.jit(lambda x: jax.jvp(lambda x: function(x), (x,), (1 - x,)))(images)

    toy.assert_close(compute_jvp(wrap(tuned_convolutions=False)), compute_jvp(reference))
    if fusion.is_cpu_backend():
        with pytest.raises(TypeError, match="forward-mode"):
            compute_jvp(wrap())
