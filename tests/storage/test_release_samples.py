"""Files that release 0.7.0 wrote open, and give the outputs that it computed from them."""

import json
import shutil
import tarfile
from pathlib import Path

import chex
import optax
import pytest
from safetensors.numpy import load_file

import tecajax
from tecajax.core.export import is_unadapted
from tecajax.storage.formats import STATE_VERSION
from tecajax.storage.progress_files import load_progress, resume_state
from tecajax.storage.states import get_state_arrays
from tecajax.trainable import lower_normalization_layers
from tests import toy
from tests.methods import test_default
from tests.methods.test_history import measure_error
from tests.storage import release_samples as samples

ARCHIVE = Path(__file__).parents[1] / "stored" / "release-0.7.0.tar.xz"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(path, filter="data")
    return path


@pytest.fixture(scope="module")
def expected(directory):
    return load_file(directory / "expected.safetensors")


def open_state(directory, name, kind, **options):
    initial_state = samples.init_state(name, **options)
    if kind == "state":
        return tecajax.restore(directory / "states" / name, initial_state)
    step_count, arrays = load_progress(directory / "progress" / f"{name}.safetensors")
    assert step_count == len(arrays["trust"]) == len(samples.get_batches(name)[0])
    return resume_state(initial_state, arrays)


def compute_next_logits(state, name):
    return toy.run_stream(state, samples.get_batches(name)[1])[1].logits


@pytest.mark.parametrize("name", samples.MODEL_NAMES)
def test_model_file_gives_same_output(name, directory, expected):
    output = samples.compute_output(samples.load_model(directory, name))
    toy.assert_close(output, expected[f"models/{name}"])


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in samples.STATE_NAMES
        if name not in (*samples.THREE_STAGE_NAMES, "ttt_plus_plus")
    ],
)
def test_state_gives_same_logits_for_two_steps(name, directory, expected):
    state = open_state(directory, name, "state")
    assert state.step == len(samples.get_batches(name)[0])
    toy.assert_close(compute_next_logits(state, name), expected[f"states/{name}"])


def test_ttt_plus_plus_state_resumes(directory):
    """Its logits follow the authors' code, not 0.7.0. Each batch starts from the source model."""
    name = "ttt_plus_plus"
    state = open_state(directory, name, "state")
    rerun, _ = toy.run_stream(samples.init_state(name), samples.get_batches(name)[0])
    assert state.step == rerun.step == 1
    toy.assert_close(compute_next_logits(state, name), compute_next_logits(rerun, name))


@pytest.mark.parametrize("name", samples.DEMO_STREAMS)
def test_default_progress_file_gives_same_logits(name, directory, expected):
    state = open_state(directory, name, "progress")
    toy.assert_close(compute_next_logits(state, name), expected[f"states/{name}"])


@pytest.mark.parametrize("kind", ["state", "progress"])
@pytest.mark.parametrize("name", samples.DEMO_STREAMS)
def test_default_exports_same_model(name, kind, directory, expected):
    state = open_state(directory, name, kind)
    toy.assert_close(samples.compute_output(tecajax.export(state)), expected[f"exports/{name}"])
    assert is_unadapted(state) == (name == "default-untrusted")


@pytest.mark.parametrize("kind", ["state", "progress"])
def test_migrated_default_ignores_short_tail(kind, directory):
    state = open_state(directory, "default", kind)
    tail = test_default.IMAGES[test_default.LABELS == 7][:64]
    after, infos = test_default.run_batches(state, tail)
    assert infos.trust[-1] < 0.5
    assert measure_error(tecajax.export(after), test_default.BRIGHT) < 15


@pytest.mark.parametrize("kind", ["state", "progress"])
@pytest.mark.parametrize("name", samples.THREE_STAGE_NAMES)
def test_three_stage_resnet_gains_last_stage(name, kind, directory, expected):
    state = open_state(directory, name, kind)
    unmigrated = open_state(directory, name, kind, trainable=lower_normalization_layers)
    stored_arrays, arrays = get_state_arrays(unmigrated), get_state_arrays(state)
    initial_arrays = get_state_arrays(tecajax.reset(state))
    chex.assert_trees_all_equal(arrays, initial_arrays | stored_arrays)

    after, infos = toy.run_stream(state, samples.get_batches(name)[1])
    toy.assert_close(infos.logits[0], expected[f"states/{name}"][0])
    before_stage, after_stage = (s.params["classifier"]["layer3"] for s in (state, after))
    assert optax.tree.norm(optax.tree.sub(after_stage, before_stage)) > 1e-4


def test_three_stage_resnet_continues_exactly_with_earlier_selector(directory, expected):
    name = "sar-three-stages"
    state = open_state(directory, name, "state", trainable=lower_normalization_layers)
    toy.assert_close(compute_next_logits(state, name), expected[f"states/{name}"])


def test_current_version_is_not_migrated(tmp_path):
    name = "sar-three-stages"
    tecajax.save(tmp_path, samples.init_state(name, trainable=lower_normalization_layers))
    with pytest.raises(tecajax.InputError, match="layer3"):
        tecajax.restore(tmp_path, samples.init_state(name))


def test_save_upgrades_version_1_directory(directory, tmp_path):
    path = shutil.copytree(directory / "states" / "default", tmp_path / "state")
    state = tecajax.restore(path, samples.init_state("default"))
    state, _ = toy.run_stream(state, samples.get_batches("default")[1])
    tecajax.save(path, state)
    assert json.loads((path / "tecajax-state.json").read_text())["version"] == STATE_VERSION
    chex.assert_trees_all_equal(tecajax.restore(path, samples.init_state("default")), state)
