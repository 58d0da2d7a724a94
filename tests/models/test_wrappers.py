"""`from_nnx` and `from_function`, compared with the golden traces of the same network."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import tecajax
from tecajax import methods
from tests import toy

ZEROS = nnx.initializers.zeros  # For kernels that are overwritten. It compiles no sampler.


class Stage(nnx.Module):
    def __init__(self, index, input_channels, output_channels, rngs):
        params, statistics = (toy.TENSORS["classifier"][k] for k in ("params", "batch_stats"))
        options = {"kernel_init": ZEROS, "rngs": rngs}
        self.conv = nnx.Conv(
            input_channels, output_channels, (3, 3), index + 1, padding=1, use_bias=False, **options
        )
        self.norm = nnx.BatchNorm(output_channels, rngs=rngs)
        name = f"BatchNorm_{index}"
        nnx.update(self, {"conv": params[f"Conv_{index}"], "norm": params[name] | statistics[name]})

    def __call__(self, x):
        return nnx.relu(self.norm(self.conv(x)))


class GoldenClassifier(nnx.Module):
    def __init__(self, rngs):
        self.stages = nnx.List([Stage(0, 3, 8, rngs), Stage(1, 8, 16, rngs)])
        self.dropout, self.head = (
            nnx.Dropout(0.5, rngs=rngs),
            nnx.Linear(16, 10, kernel_init=ZEROS, rngs=rngs),
        )
        nnx.update(self.head, toy.TENSORS["classifier"]["params"]["Dense_0"])

    def __call__(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.head(self.dropout(x.mean((1, 2)), deterministic=False))


@pytest.mark.parametrize("name", ["teca_eata", "teca_t3a"])
def test_nnx_module_matches_golden_trace(name, monkeypatch):
    module = GoldenClassifier(nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.state(module, nnx.BatchStat))
    monkeypatch.setattr(toy, "build_classifier", lambda: tecajax.from_nnx(module))
    monkeypatch.setattr(toy, "estimate_fisher", toy.estimate_fisher.__wrapped__)
    _, infos = toy.run_stream(toy.init_case(name), *toy.pad_stream())
    toy.assert_close(infos.logits[-1, :5], toy.EXPECTED[name]["logits"]["7"])
    toy.assert_close(nnx.state(module, nnx.BatchStat), before, atol=0)
    assert type(module.head) is nnx.Linear and not module.dropout.deterministic


def test_nnx_module_without_batch_norm_adapts_saves_and_loads(tmp_path):
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), rngs=rngs),
        nnx.GroupNorm(8, 2, rngs=rngs),
        lambda x: x.reshape(len(x), -1, 8)[:, ::16],
        nnx.MultiHeadAttention(2, 8, dropout_rate=0.5, decode=False, rngs=rngs),
        nnx.LayerNorm(8, use_bias=False, rngs=rngs),
        lambda x: x.mean(1),
        nnx.Linear(8, 4, rngs=rngs),
    )
    model, images = tecajax.from_nnx(module), toy.STREAM[0]
    module.eval()
    toy.assert_close(
        model(images), nnx.jit(lambda module: module(images / np.float32(255)))(module)
    )
    state, info = tecajax.adapt_step(
        tecajax.init(methods.default(optimizer=optax.sgd(1.0)), model), images
    )
    assert info.updated and sorted(state.params["classifier"]["layers"]) == ["1", "4"]

    tecajax.save_model(path := tmp_path / "own.safetensors", tecajax.export(state))
    loaded = tecajax.load_classifier(path, like=model)
    toy.assert_close(loaded(images), tecajax.predict(state, images))
    assert not np.allclose(loaded(images), model(images), atol=1e-2)


def test_function_adapts_the_selected_leaves_of_any_pytree():
    def apply(params, x):
        return (x[:, 0, 0] @ params[0]) * params[1]["gain"]

    params = (jnp.arange(12.0).reshape(3, 4) / 6, {"gain": jnp.ones(4)})
    model, images = tecajax.from_function(apply, params), toy.STREAM[0] / np.float32(255)
    with pytest.raises(tecajax.InputError, match="trainable="):
        tecajax.init(methods.tent(), model)
    method = methods.tent(optimizer=optax.sgd(0.5), trainable=lambda p: p.path == "1/gain")
    state, _ = tecajax.adapt_step(tecajax.init(method, model), images)
    gradient = jax.grad(lambda p: tecajax.losses.entropy(apply(p, images)).mean())(params)
    toy.assert_close(state.params, {"classifier": {"1": {"gain": 1 - 0.5 * gradient[1]["gain"]}}})


def test_layers_inside_a_function_are_not_intercepted():
    statistics = toy.TENSORS["classifier"]["batch_stats"]

    def apply(params, x):
        return toy.Classifier().apply({"params": params, "batch_stats": statistics}, x, train=False)

    model = tecajax.from_function(apply, toy.TENSORS["classifier"]["params"])
    state = tecajax.init(methods.tent(trainable=tecajax.trainable.everything), model)
    toy.assert_close(tecajax.predict(state, toy.STREAM[0]), toy.build_classifier()(toy.STREAM[0]))


def test_wrong_argument_type_is_rejected():
    with pytest.raises(tecajax.InputError, match=r"nnx\.Module, not Dense"):
        tecajax.from_nnx(nn.Dense(3))
    with pytest.raises(tecajax.InputError, match="not dict"):
        tecajax.from_function({}, {})
