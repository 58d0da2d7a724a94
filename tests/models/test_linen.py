"""`from_flax` on user-defined modules with unusual structures."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import traverse_util

import tecajax
from tecajax import methods
from tests import toy

IMAGES = toy.STREAM[0] / np.float32(255)


class DoubledNorm(nn.BatchNorm):
    def __call__(self, x, train):
        return 2 * super().__call__(x, use_running_average=not train)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(4, (3, 3), name="bn")(x)  # A misleading name.
        return nn.relu(DoubledNorm(epsilon=1e-3, use_bias=False, name="a")(x, train))


class Unusual(nn.Module):
    widths: Sequence[int]  # A list makes the module unhashable.

    @nn.compact
    def __call__(self, x, *, train, dropout=0.5):
        x = nn.remat(Block, static_argnums=(2,))(name="block")(x, train)
        x = nn.GroupNorm(2, name="b")(x)
        x = nn.BatchNorm(not train, axis=1, name="c")(x.transpose(0, 3, 1, 2))
        x = nn.BatchNorm(not train, name="d")(x.reshape(-1, 16)).reshape(len(x), -1)
        for width in self.widths:
            x = nn.Dropout(dropout, deterministic=not train)(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(3, name="top")(x)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(lambda key: Unusual([6]).init(key, IMAGES, train=False))(jax.random.key(0))


@pytest.mark.parametrize("train", [False, True])
def test_method_selects_statistics_and_dropout_is_disabled(variables, train):
    model = tecajax.from_flax(Unusual([6]), variables, mean=0.5, std=(0.2, 0.3, 0.4), train=train)
    inputs = (IMAGES - 0.5) / np.array([0.2, 0.3, 0.4])
    for method, uses_batch_statistics in ((methods.source(), False), (methods.bn_adapt(), True)):
        options = {"train": uses_batch_statistics, "dropout": 0, "mutable": True}
        expected, _ = jax.jit(functools.partial(Unusual([6]).apply, **options))(variables, inputs)
        toy.assert_close(tecajax.predict(tecajax.init(method, model), IMAGES), expected)


def test_layers_are_found_by_type(variables):
    model = tecajax.from_flax(Unusual([6]), variables, train=False)
    state = tecajax.init(methods.tent(), model)
    paths = traverse_util.flatten_dict(state.params["classifier"], sep="/")
    assert {path.rpartition("/")[0] for path in paths} == {"block/a", "b", "c", "d", "LayerNorm_0"}
    assert model.network.head == "top"
    padded = tecajax.adapt_step(state, *tecajax.pad_batch(IMAGES[:5], 8))
    unpadded = tecajax.adapt_step(state, IMAGES[:5])
    toy.assert_close(
        (padded[0].params, padded[1].logits[:5]), (unpadded[0].params, unpadded[1].logits)
    )


def test_head_argument_selects_the_features(variables):
    model = tecajax.from_flax(Unusual([6]), variables, head="Dense_0", train=False)
    assert jax.eval_shape(lambda x: model.apply(x), IMAGES).features.shape == (16, 16 * 16 * 4)
    with pytest.raises(tecajax.InputError, match="Did you mean 'top'"):
        tecajax.from_flax(Unusual([6]), variables, head="tops", train=False)


def test_modules_with_different_array_fields_compile_separately():
    class Offset(nn.Module):
        offset: np.ndarray

        def __call__(self, x):
            return x[:, 0, 0] + self.offset

    for offset in (np.zeros(3), np.ones(3)):
        model = tecajax.from_flax(Offset(offset), {}, mutable=["batch_stats"])
        toy.assert_close(model(IMAGES), (IMAGES[:, 0, 0] + offset).astype(np.float32))


def test_input_size_is_inferred_for_a_hard_coded_reshape():
    module = nn.Sequential([lambda x: x.reshape(-1, 784), nn.Dense(3)])
    assert toy.wrap_module(module, (1, 28, 28, 1))(np.zeros((2, 28, 28, 1))).shape == (2, 3)


def test_unlisted_greyscale_size_requires_input_size():
    module = nn.Sequential([nn.Conv(2, (3, 3)), lambda x: x.reshape(len(x), 242), nn.Dense(3)])
    with pytest.raises(tecajax.InputError, match="give input_size="):
        toy.wrap_module(module, (1, 11, 11, 1))
    model = toy.wrap_module(module, (1, 11, 11, 1), input_size=11)
    assert model(IMAGES[:, :11, :11, :1]).shape == (16, 3)
    with pytest.raises(tecajax.InputError, match="size and channels it was trained on"):
        model(IMAGES)


@pytest.mark.parametrize(
    "output_layer",
    [lambda x: x[:, 0], lambda x: x.mean((1, 2, 3)), lambda x: {"logits": x}, lambda x: x[0, 0]],
)
def test_output_without_one_logit_row_per_image_is_rejected(output_layer):
    with pytest.raises(tecajax.InputError, match="one row of logits per image"):
        toy.wrap_module(nn.Sequential([nn.Conv(4, (3, 3)), output_layer]))


def test_error_names_the_incomplete_argument():
    variables, module = toy.TENSORS["classifier"], toy.Classifier()
    with pytest.raises(tecajax.InputError, match="'train'"):
        tecajax.from_flax(module, variables)
    with pytest.raises(tecajax.InputError, match="Pass all the variables"):
        tecajax.from_flax(module, variables["params"], train=False)
    with pytest.raises(tecajax.InputError, match="lack batch_stats"):
        tecajax.from_flax(module, {"params": variables["params"]}, train=False)
    with pytest.raises(tecajax.InputError, match="divide it by 255"):
        tecajax.from_flax(module, variables, mean=(124, 116, 104), train=False)
