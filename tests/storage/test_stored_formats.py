"""A stored sample of each format still opens. The report's tests open the stored results."""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import tecajax
from tecajax.cli.main import main
from tecajax.evaluation import runner
from tecajax.evaluation.results import read_runs
from tecajax.storage.checkpoints import open_checkpoints
from tecajax.storage.training_checkpoints import restore_training_checkpoint
from tests import toy
from tests.files import read_prediction_rows

STORED = Path(__file__).parents[1] / "stored"


def test_version_1_state_gives_golden_logits():
    state = tecajax.restore(STORED / "state-1", toy.init_case("teca_tent_no_fbns"))
    expected = toy.EXPECTED["teca_tent_no_fbns"]["logits"]["7"]
    toy.assert_close(tecajax.predict(state, toy.STREAM[7]), expected)


def test_version_1_export_gives_golden_logits():
    like = tecajax.export(toy.init_case("teca_bn_adapt"))
    model = tecajax.load_classifier(STORED / "exported-1.safetensors", like=like)
    toy.assert_close(model(toy.STREAM[0]), toy.EXPECTED["teca_bn_adapt"]["logits"]["0"])


def test_version_1_training_checkpoint_restores():
    variables = toy.TENSORS["classifier"]
    state = {"variables": variables, "optimizer": optax.sgd(0.1, 0.9).init(variables["params"])}
    with open_checkpoints(STORED / "training-1", writing=False) as checkpoints:
        step, stored = restore_training_checkpoint(checkpoints, jax.tree.map(np.ones_like, state))
    assert step == 5
    toy.assert_close(stored, state, atol=0)


def test_unfinished_run_resumes_after_stored_batches(tmp_path, monkeypatch):
    command = "ctta --method=tent --lr=0.05 --samples=40 --batch-size=16 --corruptions=clean"
    confidences, image_counts = [], []

    def count_and_adapt(state, images, mask):
        image_counts[-1].append(int(mask.sum()))
        return tecajax.adapt_step(state, images, mask)

    monkeypatch.setattr(runner, "adapt_step", count_and_adapt)
    for directory in (shutil.copytree(STORED / "progress-1", tmp_path / "old"), tmp_path / "new"):
        image_counts.append([])
        main([*command.split(), f"--output={directory}"])
        rows = read_prediction_rows(read_runs(directory)[0].to_json(), directory)
        confidences.append([float(row["confidence"]) for row in rows])
    assert image_counts == [[8], [16, 16, 8]]  # The progress file covers the first two batches.
    assert confidences[0] == pytest.approx(confidences[1], abs=1e-3)
