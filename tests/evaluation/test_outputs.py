"""An output directory never returns results for other inputs, and is never read as input."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tecajax.cli.main import main
from tecajax.evaluation import runner
from tests.files import (
    read_demo_examples,
    read_prediction_rows,
    save_image,
    write_class_directories,
)

INPUTS = Path(__file__).parents[1] / "cli" / "ordinary-inputs"
CTTA = "ctta --dataset=folder --data-dir=data --corruptions=clean --method=source --batch-size=16"
PREDICT = "predict data --method=source --batch-size=16"
ENHANCE = "enhance data --model=demo --method=bn_adapt --batch-size=16"
KEYS_OF_LATER_RELEASES = ("model ", "class labels", "bit_depth", "image content", "frost textures")


def read_rows(output):
    with Path(output, "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def downgrade_experiment(output):
    """Leaves only the keys that release 0.7.0 stored."""
    path = Path(output, "experiment.json")
    stored = json.loads(path.read_text())
    items = stored["experiment"].items()
    stored["experiment"] = {k: v for k, v in items if not k.startswith(KEYS_OF_LATER_RELEASES)}
    path.write_text(json.dumps(stored))


def edit_config(**changes):
    config = json.loads(Path("model/config.json").read_text())
    config["label_names"] = changes.pop("label_names", config["label_names"])
    config["pretrained_cfg"] |= changes
    Path("model/config.json").write_text(json.dumps(config))


@pytest.fixture
def copy_model_and_data():
    shutil.copytree(INPUTS / "cased", "data")
    shutil.copytree(INPUTS / "models/named", "model")


@pytest.mark.parametrize("command", [CTTA, PREDICT])
@pytest.mark.parametrize("key", ["mean", "std", "interpolation"])
def test_changed_model_config_is_rejected(copy_model_and_data, get_error_line, command, key):
    command += " --model=model --output=out"
    main(command.split())
    edit_config(**{key: "nearest" if key == "interpolation" else [0.4] * 3})
    assert f"whose model {key} is" in get_error_line(command)


def test_changed_labels_are_rejected(copy_model_and_data, get_error_line):
    command = f"{CTTA} --model=model --output=out"
    main(command.split())
    edit_config(label_names=["defect", "normal"])
    assert "whose class labels" in get_error_line(command)
    downgrade_experiment("out")
    assert re.search(r"the label (0, not 1|1, not 0)", get_error_line(command))


@pytest.mark.parametrize(
    "command",
    [
        f"{CTTA} --model=demo --image-list=list",
        "corrupt --data-dir=data --corruptions=fog --image-list=list",
    ],
)
def test_replaced_image_is_rejected(get_error_line, command):
    names = write_class_directories(Path("data"), 16)
    Path("list").write_text("\n".join(names))
    main(f"{command} --output=out".split())
    save_image(Path("data", names[5]), read_demo_examples(20)[-1].image)
    assert "whose image content" in get_error_line(f"{command} --output=out")


def test_legacy_experiment_is_kept_and_its_identity_is_migrated(
    copy_model_and_data, run_benchmark, get_error_line
):
    runs = run_benchmark(f"{CTTA} --model=model")
    downgrade_experiment("out")
    assert run_benchmark(f"{CTTA} --model=model") == runs
    edit_config(mean=[0.4] * 3)
    assert "whose model mean" in get_error_line(f"{CTTA} --model=model --output=out")


def test_legacy_finished_predictions_are_recomputed(copy_model_and_data):
    main(f"{PREDICT} --model=model --output=out".split())
    legacy_rows = read_rows("out")
    downgrade_experiment("out")
    edit_config(std=[8.0] * 3)
    for output in ("out", "expected"):
        main(f"{PREDICT} --model=model --output={output}".split())
    assert read_rows("out") == read_rows("expected") != legacy_rows


def test_legacy_unfinished_predictions_resume(monkeypatch):
    write_class_directories(Path("data"), 32)
    command = f"{PREDICT} --model=demo --output=out"
    adapt_step, step_indices = runner.adapt_step, []

    def interrupt_once(state, *arguments):
        step_indices.append(int(state.step))
        if len(step_indices) == 2:
            raise KeyboardInterrupt
        return adapt_step(state, *arguments)

    monkeypatch.setattr(runner, "adapt_step", interrupt_once)
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(SystemExit):
        main(command.split())
    downgrade_experiment("out")
    main(command.split())
    assert step_indices == [0, 1, 1]


def test_only_the_run_with_a_deleted_file_is_repeated(run_ctta):
    flags = "--method=source,bn_adapt --corruptions=clean"
    first, second = run_ctta(flags)
    second["unknown key"] = second["segments"][0]["unknown key"] = None
    del second["step_seconds_per_image"]
    Path("out/results.json").write_text(json.dumps({"version": 1, "runs": [first, second]}))
    expected = read_prediction_rows(first)
    Path("out", first["predictions"]).unlink()
    repeated, kept = run_ctta(flags)
    assert read_prediction_rows(repeated) == expected and kept == second


def test_enhance_ignores_earlier_outputs_and_rewrites_deleted_images():
    names = write_class_directories(Path("data"), 16)
    for output in ("data/results/1", "data/results/2"):
        main(f"{ENHANCE} --output={output}".split())
        assert len(read_rows(output)) == 16
    path = Path("data/results/1/images", names[3])
    expected = path.read_bytes()
    path.unlink()
    main(f"{ENHANCE} --output=data/results/1".split())
    assert path.read_bytes() == expected


def test_run_without_any_prediction_fails(get_error_line):
    white_on_transparent = np.full((32, 32, 4), 255, np.uint8)
    white_on_transparent[:16, :, 3] = 0
    save_image(Path("data/logo.png"), white_on_transparent)
    Path("data/scan.dcm").write_bytes(bytes(200))
    assert "None of the 2 images" in get_error_line(f"{PREDICT} --model=demo --output=out")
    statuses = [(row["label"], row["status"]) for row in read_rows("out")]
    assert statuses == [("", "blank"), ("", "not an image of a supported format")]


def test_no_path_is_made_relative_across_drives(monkeypatch):
    def raise_cross_drive_error(path, start=None):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    write_class_directories(Path("data"), 16)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", raise_cross_drive_error)
        main(f"{PREDICT} --model=demo --output=out".split())
    assert len(read_rows("out")) == 16


@pytest.mark.parametrize(
    ("task", "text"), [("standard", "never reset"), ("episodic", "reset before each corruption")]
)
def test_results_record_the_resize_and_the_resets(run_benchmark, capsys, task, text):
    for index, (image, label) in enumerate(read_demo_examples(16)):
        save_image(Path(f"data/{label}/{index}.png"), image.repeat(2, axis=1))
    (run,) = run_benchmark(f"{CTTA} --model=demo --task={task}")
    assert run["preprocessing"]["input_size"] == 32
    assert run["preprocessing"]["first_image_size"] == [32, 64]
    printed = capsys.readouterr().out
    assert f"state {text}" in printed and "takes 32x32 pixels, so images are resized" in printed


def test_batches_that_exceed_free_memory_are_rejected(get_error_line, monkeypatch):
    write_class_directories(Path("data"), 16)
    monkeypatch.setattr("tecajax.runtime.memory.get_free_memory", lambda: 10**9)
    assert "lower --input-size" in get_error_line(f"{PREDICT} --model=demo --input-size=8192")


@pytest.mark.parametrize("method", ["source", "bn_adapt"])
def test_export_reports_an_unadapted_model(capsys, method):
    write_class_directories(Path("data"), 16)
    main(f"{PREDICT} --model=demo --method={method} --export".split())
    assert ("demo unadapted" in capsys.readouterr().out) == (method == "source")
