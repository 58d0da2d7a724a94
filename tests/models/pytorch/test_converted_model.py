"""A converted model is a `Model` like any other. The stored sample needs no PyTorch."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import tecajax
from tecajax import methods
from tecajax.core.auxiliary import find_feature_spec
from tecajax.runtime import sharding
from tecajax.storage.model_files import read_tensors, write_tensors
from tecajax.trainable import lower_normalization_layers, select_parameters
from tecajax.training.restoration import LossWeights, compute_restoration_distance
from tests import toy

SAMPLE = Path(__file__).with_name("hybrid.safetensors")
EXPECTED_LOGITS = np.loadtxt(SAMPLE.with_name("hybrid-logits.txt"))  # PyTorch's.
PIXELS = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
BATCHES = np.random.default_rng(1).random((2, 8, 32, 32, 3), np.float32)
MASKS = np.arange(8) < np.array([[8], [5]])
METHODS_WITHOUT_ARGUMENTS = """
    source bn_adapt eta cotta rotta t3a sar deyo roid cmf lame default neo zerosiam memo asr
"""


@functools.cache
def load_sample():
    return tecajax.load_classifier(SAMPLE)


def init_teca_state(learning_rate=0.1):
    method = methods.tent(optimizer=optax.sgd(learning_rate))
    return tecajax.init(method, load_sample(), enhancer=toy.build_enhancer())


@functools.cache
def run_directly():
    return toy.run_stream(init_teca_state(), BATCHES, MASKS)


def test_stored_sample_gives_pytorch_logits():
    np.testing.assert_allclose(load_sample()(PIXELS), EXPECTED_LOGITS, atol=1e-5)


def test_loading_does_not_import_pytorch():
    code = f"import sys, tecajax; tecajax.load_classifier({str(SAMPLE)!r}); print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "torch" not in result.stdout.split()


def test_layers_have_the_paths_of_the_pytorch_module():
    model = load_sample()
    assert model.network.batch_norms == ("stem/1", "blocks/0/norm")
    assert model.find_block_paths() == ("blocks/0", "blocks/1")
    assert set(model.params["blocks"]["1"]["norm"]) == {"weight", "bias"}
    assert "auxiliary_head" not in model.params
    lower = select_parameters({"classifier": model}, lower_normalization_layers)["classifier"]
    assert (set(lower), set(lower["blocks"])) == ({"stem", "blocks"}, {"0"})


def test_head_taps_and_edits_are_channels_last():
    model = load_sample()

    @jax.jit
    def run_passes(pixels):
        plain = model.apply(pixels, taps=("blocks/0", "qkv"))
        edits = {"blocks/0": lambda _: plain.taps["blocks/0"][::-1]}
        return plain, model.apply(pixels, edits=edits).output

    result, edited_logits = run_passes(PIXELS)
    head = model.get_head_params()
    toy.assert_close(result.features @ head["kernel"] + head["bias"], result.output)
    toy.assert_close(edited_logits, result.output[::-1])
    spec = find_feature_spec(model, "blocks/0", (32, 32, 3))
    assert (spec.shape, result.taps["qkv"].shape) == ((8, 8, 8), (4, 65, 24))
    assert "blocks/0/norm" in spec.extractor and "blocks/1/norm" not in spec.extractor
    assert find_feature_spec(model, None, (32, 32, 3)).shape == (8,)


def test_enhancer_loss_uses_inner_features():
    distance = functools.partial(compute_restoration_distance, LossWeights(1, 0, 0), load_sample())
    assert jax.jit(distance)(PIXELS, PIXELS**2) > 1e-3


@pytest.mark.parametrize("name", METHODS_WITHOUT_ARGUMENTS.split())
def test_method_traces_on_a_converted_model(name):
    state = tecajax.init(getattr(methods, name)(), load_sample())
    assert jax.eval_shape(tecajax.adapt_step, state, BATCHES[0])[1].logits.shape == (8, 10)


def test_scan_and_vmap_ignore_masked_images():
    batches = np.where(MASKS[:, :, None, None, None], BATCHES, 1)

    def scan_stream(learning_rate):
        state = init_teca_state(learning_rate)
        return jax.lax.scan(lambda s, x: tecajax.adapt_step(s, *x), state, (batches, MASKS))[1]

    logits = np.asarray(jax.jit(jax.vmap(scan_stream))(np.float32([0, 0.1])).logits)[:, MASKS]
    toy.assert_close(logits[1], run_directly()[1].logits[MASKS])
    assert np.abs(logits[0] - logits[1]).max() > 1e-3


def test_four_devices_match_one(use_all_devices):
    use_all_devices()
    state = sharding.replicate_tree(init_teca_state())
    for images, mask in zip(BATCHES, MASKS, strict=True):
        batch = sharding.read_sharded_batch(lambda image: [image], list(images[mask]), len(mask))
        state, _ = tecajax.adapt_step(state, *batch)
    toy.assert_close(state.params, run_directly()[0].params)


def test_bfloat16_keeps_float32_logits():
    logits = load_sample().with_dtype("bfloat16")(PIXELS)
    assert logits.dtype == np.float32
    assert 1e-4 < np.abs(logits - EXPECTED_LOGITS).max() < 0.05


def test_state_and_export_survive_their_files():
    state = run_directly()[0]
    tecajax.save("state", state)
    toy.assert_close(tecajax.restore("state", init_teca_state()).params, state.params, atol=0)
    exported = tecajax.export(state)
    tecajax.save_model("model.safetensors", exported)
    toy.assert_close(
        tecajax.load_classifier("model.safetensors", like=exported)(PIXELS), exported(PIXELS)
    )


def test_other_image_size_is_refused():
    with pytest.raises(tecajax.InputError, match=r"converted for shape \(32, 32, 3\)"):
        load_sample()(PIXELS[:, :16])


def test_file_can_name_only_known_operators(tmp_path):
    tensors, header = read_tensors(SAMPLE)
    description = json.loads(header["tecajax"].replace("aten.linear.default", "operator.call"))
    write_tensors(tmp_path / "model.safetensors", tensors, description)
    with pytest.raises(tecajax.InputError, match=r"unknown operator 'operator\.call'"):
        tecajax.load_classifier(tmp_path)
