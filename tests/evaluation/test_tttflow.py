import csv
from pathlib import Path

import numpy as np
import pytest

import tecajax
from tecajax.cli.main import main
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.storage.files import read_experiment
from tests.files import (
    read_demo_examples,
    read_prediction_rows,
    save_image,
    write_class_directories,
    write_tiny_model,
)

DATA_FLAGS = "--dataset=folder --data-dir=data"


def test_demo_run_writes_the_control_and_the_breakdown(run_benchmark, capsys):
    flags = "--samples=32 --batch-size=32 --corruptions=clean,impulse_noise --set steps=5"
    source, control, adapted = run_benchmark(f"tttflow {flags}")
    assert adapted["mean_error"] < source["mean_error"] > control["mean_error"]
    assert (adapted["options"]["couplings"], adapted["flow"]["name"]) == (3, "demo")
    clean, noisy = adapted["segments"]
    assert noisy["shift"] > 1 > abs(clean["shift"])

    with Path("out/breakdown.csv").open() as file:
        total = list(csv.DictReader(file))[-1]
    before, after = (
        np.array([row["label"] == row["prediction"] for row in read_prediction_rows(run)])
        for run in (source, adapted)
    )
    assert (total["method"], total["segment"]) == ("TTTFlow", "all")
    assert int(total["bad_good"]) == (~before & after).sum()
    assert int(total["good_bad"]) == (before & ~after).sum()
    assert "Bad/Good" in capsys.readouterr().out


def test_trained_flow_scores_shifted_images_of_its_classifier(get_error_line):
    write_class_directories(Path("data"), 32)
    model = write_tiny_model(Path("tiny.safetensors"), ResNet((1,), num_classes=10, width=4))
    command = f"train-flow {DATA_FLAGS} --model={model} --layer=layer1 --couplings=2 --batch-size=8"
    main(f"{command} --steps=30 --lr=0.02 --output=flow".split())
    save_image(
        Path("data/noise.png"), np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1")
    )
    main(f"predict data --model={model} --method=source --flow=flow --output=out".split())
    with Path("out/predictions.csv").open() as file:
        shifts = {row["path"]: float(row["shift"]) for row in csv.DictReader(file)}
    noise = shifts.pop("noise.png")
    assert abs(noise) > max(map(abs, shifts.values()))
    assert np.mean(np.square(list(shifts.values()))) == pytest.approx(1, abs=0.01)
    assert "was trained on layer1 of tiny.safetensors" in get_error_line("tttflow --flow=flow")


@pytest.mark.parametrize(
    ("auxiliary", "flags"),
    [
        ("rotation", "--method=ttt --set copies=4"),
        ("contrastive", "--method=ttt_plus_plus --set epochs=4 --set minibatch=4"),
    ],
)
def test_jointly_trained_head_is_used_by_its_method(run_benchmark, monkeypatch, auxiliary, flags):
    tiny = {"resnet8": ResNet((1, 1, 1), width=2)}
    monkeypatch.setattr("tecajax.training.classifier.get_trainable_architectures", lambda: tiny)
    for index, (image, _) in enumerate(read_demo_examples(8)):
        save_image(Path(f"data/{index % 2}/{index}.png"), image[::4, ::4])
    command = f"train-classifier {DATA_FLAGS} --architecture=resnet8 --steps=3 --batch-size=4"
    main(f"{command} --auxiliary={auxiliary} --output=model".split())
    assert "auxiliary" not in tecajax.load_classifier("model").params
    # Existing output directories store this key, and resume only if it keeps its value.
    assert read_experiment(Path("model"))["frozen classifier input size"] == 224

    (run,) = run_benchmark(f"tttflow {DATA_FLAGS} --model=model --corruptions=clean {flags}")
    assert run["head"]["sha256"] == tecajax.load_head("model/model.safetensors").metadata.sha256
    assert run["segments"][0]["updates"] == 1 and run["segments"][0]["not_finite"] == 0
