"""Each model is a one-block ResNet that classifies its synthetic images perfectly, by hue."""

import csv
import shutil
from pathlib import Path

import pytest

from tecajax.cli.main import main

CTTA = "ctta --dataset=folder --corruptions=clean --method=source --batch-size=4"
PREDICT = "predict --method=source --batch-size=4"


@pytest.fixture(autouse=True)
def copy_inputs(tmp_path):
    shutil.copytree(Path(__file__).parent / "ordinary-inputs", tmp_path, dirs_exist_ok=True)


def predict_rows(flags, output="out"):
    main(f"{PREDICT} {flags} --output={output}".split())
    with Path(output, "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_class_directories_match_names_case_insensitively(run_benchmark):
    assert run_benchmark(f"{CTTA} --data-dir=cased --model=models/named")[0]["mean_error"] == 0


def test_ambiguous_class_order_requires_class_names(run_benchmark, get_error_line):
    command = f"{CTTA} --data-dir=numbered --model=models/text-order"
    assert "--class-names" in get_error_line(command)
    Path("names").write_text("\n".join(sorted(map(str, range(12)))))
    assert run_benchmark(f"{command} --class-names=names")[0]["mean_error"] == 0


def test_one_logit_is_a_binary_classifier():
    rows = predict_rows("cased --model=models/one-logit")
    assert {row["path"]: row["label"] for row in rows} == {"Defect/b.png": "0", "Normal/a.png": "1"}


@pytest.mark.parametrize("model", ["flat-config", "compiled"])
def test_equivalent_checkpoints_give_the_same_rows(model):
    expected = predict_rows("cased --model=models/named", "expected")
    assert [row["name"] for row in expected] == ["defect", "normal"]
    assert predict_rows(f"cased --model=models/{model}") == expected


def test_unsupported_activation_is_rejected(get_error_line):
    assert "act_layer" in get_error_line(f"{PREDICT} cased --model=models/other-activation")


def test_predict_and_ctta_apply_the_squash_crop_mode(run_benchmark):
    assert predict_rows("wide --model=models/squash")[0]["label"] == "0"
    shutil.copytree("wide", "labelled/0")
    Path("names").write_text("\n".join(map(str, range(12))))
    flags = "--data-dir=labelled --model=models/squash --class-names=names"
    (run,) = run_benchmark(f"{CTTA} {flags}", "scores")
    assert run["mean_error"] == 0 and run["preprocessing"]["resize"]["crop_mode"] == "squash"


def test_every_encoding_of_an_image_gives_the_same_class():
    assert [row["name"] for row in predict_rows("images --model=demo")] == ["Trouser"] * 4


def test_10_bit_samples_require_bit_depth(get_error_line, run_benchmark):
    assert "--bit-depth=10" in get_error_line(f"{PREDICT} ten-bit --model=demo --output=out")
    assert predict_rows("ten-bit --model=demo --bit-depth=10")[0]["name"] == "Trouser"
    shutil.copytree("ten-bit", "labelled/trouser")
    command = f"{CTTA} --data-dir=labelled --model=demo"
    assert "--bit-depth=10" in get_error_line(command)
    assert run_benchmark(f"{command} --bit-depth=10", "scores")[0]["mean_error"] == 0
