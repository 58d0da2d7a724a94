import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from PIL import Image

import tecajax
from tecajax.cli.main import main
from tecajax.data.datasets.imagenet import read_robustbench_list
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.storage.model_files import save_model
from tests import toy
from tests.files import (
    read_demo_examples,
    read_prediction_rows,
    save_image,
    write_class_directories,
)

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def script_run(tmp_path_factory):
    """Runs the benchmark script once, as a subprocess. Returns its stdout and output directory."""
    directory = tmp_path_factory.mktemp("script")
    flags = "--method=input_adapt,eata --teca --samples 24 --batch-size 16 --set fisher_images=32"
    command = [sys.executable, "-m", "benchmarks.ctta", *flags.split(), "--output", directory]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout, directory


def test_benchmark_script_prints_a_table_and_writes_a_plot(script_run):
    stdout, directory = script_run
    assert len(re.findall(r"^\| \w+ +(?:\| +[\d.]+ ){3}\|$", stdout, re.M)) == 16
    assert "Enhanced won" in stdout and "our own texture" in stdout
    assert Image.open(directory / "errors.png").width > 500


def test_results_match_predictions_and_record_provenance(script_run):
    _, directory = script_run
    runs = json.loads((directory / "results.json").read_text())["runs"]
    assert [(r["method"], r["teca"]) for r in runs] == [("input_adapt", False), ("eata", True)]
    for run in runs:
        rows = read_prediction_rows(run, directory)
        is_wrong = np.reshape([row["label"] != row["prediction"] for row in rows], (15, 24))
        assert [s["error"] for s in run["segments"]] == pytest.approx(100 * is_wrong.mean(1))
        assert run["mean_error"] == pytest.approx(100 * is_wrong.mean())
        use_enhanced = [int(row["use_enhanced"]) for row in rows]
        assert run["enhanced_share"] == pytest.approx(100 * np.mean(use_enhanced))
        assert run["enhancer"]["blind"] is True and len(run["classifier"]["sha256"]) == 64
        assert run["data"]["corruptions"] == "generated" and run["versions"]["jax"]
    assert runs[0]["enhanced_share"] == 100
    expected = {"optimizer": "adam", "lr": 1e-3, "fisher_weight": 1, "redundancy_margin": 0.3}
    assert expected.items() <= runs[1]["options"].items() and runs[1]["fisher"]["images"] == 32


def test_command_matches_library_confidences(run_ctta, tmp_path):
    Path("list").write_text("\n".join(write_class_directories(tmp_path / "data")))
    data = "--dataset=folder --data-dir=data --image-list=list --model=demo --corruptions=clean"
    (run,) = run_ctta(f"{data} --method=tent --lr=0.5 --set=optimizer=momentum")

    method = tecajax.methods.tent(optimizer=optax.sgd(0.5, 0.9))
    images = np.stack([image for image, _ in read_demo_examples(24)])
    state, first = tecajax.adapt_step(
        tecajax.init(method, tecajax.load_classifier("demo")), images[:16]
    )
    probs = np.exp(np.concatenate([first.logits, tecajax.predict(state, images[16:])]))
    confidence = [float(row["confidence"]) for row in read_prediction_rows(run)]
    np.testing.assert_allclose(confidence, probs.max(1) / probs.sum(1), atol=1e-4)


def test_predictions_are_independent_of_worker_count(run_ctta):
    flags = "--method=source --corruptions=all"
    serial, parallel = (
        read_prediction_rows(run_ctta(f"{flags} --workers={n}", f"w{n}")[0], f"w{n}")
        for n in (1, 4)
    )
    assert serial == parallel


def test_corrupt_output_matches_generated_corruptions(run_ctta, tmp_path):
    write_class_directories(tmp_path / "data")
    main(["corrupt", "--data-dir=data", "--output=c", "--corruptions=snow,fog", "--severity=2,5"])
    assert len(list(Path("c").rglob("*.png"))) == 4 * 24
    flags = "--method=source --model=demo --corruptions=snow,fog --severity=2"
    (stored,) = run_ctta(f"{flags} --dataset=imagenet_c --data-dir=c", "stored")
    (generated,) = run_ctta(f"{flags} --dataset=folder --data-dir=data", "generated")
    assert read_prediction_rows(stored, "stored") == read_prediction_rows(generated, "generated")
    assert stored["data"]["corruptions"] == "generated"


def test_imagenet_c_uses_robustbench_list_and_imagenet_labels(run_ctta, tmp_path):
    for name in read_robustbench_list()[:3]:
        save_image(tmp_path / "ImageNet-C/fog/5" / name, read_demo_examples(1)[0].image)
    save_model(tmp_path / "m.safetensors", toy.wrap_module(ResNet((1,), width=4)))
    data = "--dataset=imagenet_c --data-dir=. --corruptions=fog --samples=3"
    (run,) = run_ctta(f"{data} --model=m.safetensors --method=bn_adapt --preprocess=paper")
    first = read_prediction_rows(run)[0]
    assert (first["image"], first["label"]) == ("n09468604/ILSVRC2012_val_00015253.JPEG", "979")
    assert run["data"]["corruptions"] == "published"


def test_cifar_c_reads_the_requested_severity(run_ctta):
    images, labels = zip(*read_demo_examples(24), strict=True)
    np.save("fog.npy", np.concatenate([np.zeros((96, 32, 32, 3), np.uint8), images]))
    np.save("labels.npy", np.tile(np.array(labels, int), 5))
    flags = "--dataset=cifar10_c --data-dir=. --corruptions=fog --model=demo --method=source"
    assert run_ctta(flags)[0]["mean_error"] < 30
    assert run_ctta(f"{flags} --severity=4", "severity4")[0]["mean_error"] > 70


def test_file_names_are_escaped_in_csv(run_ctta, tmp_path):
    for index in range(10):
        save_image(tmp_path / "data" / f"=cmd{index}" / 'a,"b".png', read_demo_examples(1)[0].image)
    flags = "--dataset=folder --data-dir=data --model=demo --method=source --corruptions=clean"
    Path("names").write_text("\n".join(f"=cmd{index}" for index in range(10)))
    (run,) = run_ctta(f"{flags} --class-names=names --samples=10")
    names = {row["image"] for row in read_prediction_rows(run)}
    assert names == {f"""'=cmd{index}/a,"b".png""" for index in range(10)}


def test_output_directory_resumes_only_the_same_experiment(run_ctta, get_error_line):
    flags = "--method=source --corruptions=fog"
    first = run_ctta(flags)
    assert run_ctta(f"{flags} --workers=1") == first  # Equal timings prove no rerun.
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    command = f"ctta --samples=24 --batch-size=16 --output=out {flags}"
    assert "whose seed is 0, not 1" in get_error_line(f"{command} --seed=1")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    Path("out/experiment.json").unlink()
    assert "would be overwritten" in get_error_line(command)


def test_flags_override_config_file(run_ctta):
    lines = ['method = ["eta"]', "teca = true", "seed = 3", 'corruptions = "fog"', "[set]"]
    Path("c.toml").write_text("\r\n".join([*lines, "entropy_margin = 1"]), encoding="utf-8-sig")
    (run,) = run_ctta("--config c.toml --no-teca --set redundancy_margin=0.5 --corruptions=snow")
    assert (run["teca"], run["settings"]["seed"], run["segments"][0]["name"]) == (False, 3, "snow")
    assert (run["options"]["entropy_margin"], run["options"]["redundancy_margin"]) == (1, 0.5)


def test_dtype_is_recorded_and_labels_runs(run_ctta, get_error_line, capsys):
    flags = "--method=source --corruptions=fog"
    run_ctta(flags, "float32")
    (run,) = run_ctta(f"{flags} --dtype=bfloat16", "bfloat16")
    assert run["settings"]["dtype"] == run["options"]["dtype"] == "bfloat16"
    main(["report", "float32", "bfloat16", "--output=both"])
    assert "dtype=bfloat16" in capsys.readouterr().out
    assert "float32" in get_error_line("ctta --dtype=half")


def test_identity_without_dtype_is_not_resumed_in_bfloat16(run_ctta, get_error_line, tmp_path):
    run_ctta("--method=source --corruptions=fog")
    path = tmp_path / "out" / "experiment.json"
    path.write_text(path.read_text().replace('"dtype": "float32",', ""))
    command = "ctta --samples=24 --batch-size=16 --method=source --corruptions=fog --output=out"
    assert "another experiment" in get_error_line(f"{command} --dtype=bfloat16")
