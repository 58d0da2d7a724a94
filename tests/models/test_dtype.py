import jax
import numpy as np
import pytest

import tecajax
from tecajax.networks.classifiers.vit import ViT
from tests import toy

VIT = ViT(8, 2, 16, 2, 4, 16, 10)
MODELS = {
    "user-defined": lambda: (toy.build_classifier(), toy.build_enhancer()),
    "built-in": lambda: (tecajax.load_classifier("demo"), tecajax.load_enhancer("demo")),
    "transformer": lambda: (
        tecajax.from_flax(VIT, toy.draw_variables(VIT, np.float32(toy.STREAM[0])), input_size=16),
        toy.build_enhancer(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_layers_keep_float32_state_and_close_logits(name):
    def run_step(dtype):
        classifier, enhancer = (model.with_dtype(dtype) for model in MODELS[name]())
        state = tecajax.init(
            tecajax.methods.tent(), classifier, enhancer=enhancer, logit_switching=False
        )
        return tecajax.adapt_step(state, toy.STREAM[0])

    (_, float32_info), (state, bfloat16_info) = run_step("float32"), run_step("bfloat16")
    assert (
        1e-4
        < np.abs(bfloat16_info.logits - float32_info.logits).max()
        / np.abs(float32_info.logits).max()
        < 0.1
    )
    assert bfloat16_info.updated
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves((state, bfloat16_info))}
    assert {name for name in dtypes if "float" in name} == {"float32"}


def test_bfloat16_identity_enhancer_is_bit_exact():
    enhancer = toy.build_enhancer()
    identity = enhancer.with_params(jax.tree.map(np.zeros_like, enhancer.params))
    pixels = np.float32(toy.STREAM[0] / 255)
    assert (identity.with_dtype("bfloat16")(pixels) == pixels).all()


def test_unknown_dtype_is_rejected():
    with pytest.raises(tecajax.InputError, match="bfloat16"):
        toy.build_classifier().with_dtype("float16")
