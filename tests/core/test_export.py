import numpy as np
import optax
import pytest

import tecajax
from tecajax import methods
from tests import toy

IMAGES = toy.STREAM[0]


@pytest.mark.parametrize("name", ["teca_bn_adapt", "teca_tent_no_fbns", "cotta_plain_flip"])
def test_export_keeps_the_statistics_of_each_branch(name):
    state, info = tecajax.adapt_step(toy.init_case(name, learning_rate=0.0), IMAGES)
    if name.startswith("cotta"):  # The export omits its augmented views.
        info = tecajax.adapt_step(toy.init_case("bn_adapt"), IMAGES)[1]
    exported = tecajax.export(state)
    toy.assert_close(np.concatenate([exported(image[None]) for image in IMAGES]), info.logits)


@pytest.mark.parametrize("name", ["teca_rotta", "teca_t3a", "t3a"])
def test_export_without_batch_statistics_reproduces_logits(name, tmp_path):
    initial_state = (
        tecajax.init(methods.t3a(), toy.build_classifier())
        if name == "t3a"
        else toy.init_case(name)
    )
    state, infos = toy.run_stream(initial_state, toy.STREAM[:3])
    expected = tecajax.predict(state, toy.STREAM[2]) if "rotta" in name else infos.logits[-1]
    tecajax.save_model(path := tmp_path / "model.safetensors", tecajax.export(state))
    with pytest.raises(tecajax.InputError, match="like="):
        tecajax.load_classifier(path)
    loaded = tecajax.load_classifier(path, like=tecajax.export(initial_state))
    toy.assert_close(loaded(toy.STREAM[2]), expected)


def test_statistics_are_averaged_by_image_count():
    initial_state = toy.init_case("bn_adapt")
    toy.assert_close(
        tecajax.export(initial_state).variables, toy.build_classifier().variables, atol=0
    )

    def export_first_mean(*batches):
        state = initial_state
        for batch in batches:
            state, _ = tecajax.adapt_step(state, *tecajax.pad_batch(batch, 16))
        return tecajax.export(state).batch_stats["BatchNorm_0"]["mean"]

    toy.assert_close(
        export_first_mean(IMAGES[:12], IMAGES[12:]), export_first_mean(IMAGES), atol=1e-6
    )


def test_exported_built_in_networks_load_without_like(tmp_path):
    models = tecajax.load_classifier("demo"), tecajax.load_enhancer("demo")
    state = tecajax.init(methods.tent(optimizer=optax.sgd(0.1)), models[0], enhancer=models[1])
    state, _ = tecajax.adapt_step(state, IMAGES)
    exported = tecajax.export(state)
    tecajax.save_model(tmp_path / "model.safetensors", exported)
    np.testing.assert_array_equal(tecajax.load_classifier(tmp_path)(IMAGES), exported(IMAGES))
    assert not np.allclose(tecajax.enhance(state, IMAGES), models[1](IMAGES), atol=1e-4)
