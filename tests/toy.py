"""The golden traces' networks and cases, written as a user would write them."""

import functools
import json
from pathlib import Path

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util
from safetensors.numpy import load_file

import tecajax
from tecajax import methods
from tecajax.methods import block_statistics

GOLDEN = Path(__file__).parent / "golden"
TENSORS = traverse_util.unflatten_dict(load_file(GOLDEN / "inputs.safetensors"), sep="/")
EXPECTED = traverse_util.unflatten_dict(
    load_file(GOLDEN / "expected.safetensors") | load_file(GOLDEN / "expected_flip.safetensors"),
    sep="/",
)
CASES = {
    name: case
    for file in ("cases.json", "cases_flip.json")
    for name, case in json.loads((GOLDEN / file).read_text()).items()
    if hasattr(methods, case["method"])
}
AUGMENTATIONS = {None: lambda key, pixels: pixels, "flip": lambda key, pixels: pixels[:, :, ::-1]}
STREAM = [TENSORS["stream"][str(step)] for step in range(8)]
SOURCE = [TENSORS["source"][str(step)] for step in range(3)]

Conv = functools.partial(nn.Conv, kernel_size=(3, 3), padding=1, use_bias=False)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features, stride in ((8, 1), (16, 2)):
            x = Conv(features, strides=stride)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(10)(x.mean((1, 2)))


class Enhancer(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = Conv(6)(x)
        return x + Conv(3, use_bias=True)(nn.relu(nn.BatchNorm(True)(hidden)))


def build_classifier():
    return tecajax.from_flax(Classifier(), TENSORS["classifier"], train=False)


def build_enhancer():
    return tecajax.from_flax(Enhancer(), TENSORS["enhancer"])


@functools.cache
def estimate_fisher(teca):
    return tecajax.estimate_fisher(
        build_classifier(), SOURCE, enhancer=build_enhancer() if teca else None
    )


@functools.cache
def estimate_block_statistics():
    blocks = ["Conv_0", "BatchNorm_0", "BatchNorm_1"]
    return block_statistics.estimate_block_statistics(build_classifier(), SOURCE, blocks=blocks)


def init_case(name, learning_rate=None, **changes):
    """The initial state of a golden case, with `changes` to its options."""
    case = CASES[name]
    factory, options = getattr(methods, case["method"]), dict(case["options"])
    if given := case["optimizer"]:
        rate = given["learning_rate"] if learning_rate is None else learning_rate
        options["optimizer"] = (
            optax.adam(rate, b1=given["momentum"])
            if given["name"] == "adam"
            else optax.sgd(rate, given["momentum"], given["nesterov"])
        )
    if options.get("fisher_weight") == 0:
        factory, _ = methods.eta, options.pop("fisher_weight")
    elif case["method"] == "eata":
        options["fisher"] = estimate_fisher(case["teca"])
    if case["method"] in ("cotta", "rotta", "roid"):
        options["augment"] = AUGMENTATIONS[case.get("augmentation")]
    teca = {"enhancer": build_enhancer(), **case["teca_options"]} if case["teca"] else {}
    return tecajax.init(factory(**options | changes), build_classifier(), **teca)


def pad_stream():
    """All eight batches as one array, and their masks."""
    images, masks = zip(*(tecajax.pad_batch(batch, 16) for batch in STREAM), strict=True)
    return np.stack(images), np.stack(masks)


def run_stream(state, batches, masks=None, step=tecajax.adapt_step):
    """The final state, and the infos stacked as `scan` would."""
    infos = []
    for index, images in enumerate(batches):
        state, info = step(state, images, None if masks is None else masks[index])
        infos.append(info)
    return state, jax.tree.map(lambda *rows: np.stack(rows), *infos)


def assert_close(actual, expected, atol=1e-4):
    chex.assert_trees_all_close(jax.device_get(actual), jax.device_get(expected), atol=atol, rtol=0)


def wrap_module(module, shape=(2, 16, 16, 3), **options):
    return tecajax.from_flax(
        module, jax.jit(module.init)(jax.random.key(0), np.zeros(shape, np.float32)), **options
    )


def draw_variables(module, inputs, seed=0):
    """Small random parameters and unit statistics, without compiling the module's own `init`."""
    rng, shapes = (
        np.random.default_rng(seed),
        jax.eval_shape(module.init, jax.random.key(0), inputs),
    )

    def draw_leaf(path, leaf):
        center = path[-1].key in ("scale", "var", "length")
        return np.float32(center + rng.uniform(-0.3, 0.3, leaf.shape))

    return jax.tree.map_with_path(draw_leaf, shapes)
