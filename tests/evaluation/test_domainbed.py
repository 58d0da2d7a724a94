import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

import tecajax
from tecajax.data.datasets.domainbed import LAYOUTS, open_domains, split_domain
from tecajax.evaluation.supports import compute_accuracy_by_supports
from tecajax.models.preprocessing import resize_to_square
from tecajax.networks.classifiers.resnet import ResNet
from tests.files import read_prediction_rows, write_domains, write_tiny_model
from tests.storage.test_stored_formats import STORED

FLAGS = "domainbed --data-dir=. --model=tiny.safetensors --batch-size=4 --steps=4"


@pytest.fixture
def pacs(tmp_path):
    write_tiny_model(tmp_path / "tiny.safetensors", ResNet((1,), width=4))
    root = write_domains(tmp_path, "pacs")
    names = (path.relative_to(root).as_posix() for path in root.rglob("*.png"))
    Path("list").write_text("\n".join(names))
    return open_domains("pacs", root)


def test_domainbed_trains_evaluates_and_resumes(run_benchmark, pacs, capsys):
    flags = (
        "--image-list=list --domains=sketch,cartoon --trials=2 --validate-every=2 --enhancer=demo"
    )
    command = f"{FLAGS} {flags} --method=input_adapt,t3a --train-lr=0.01"
    input_adapt, t3a = runs = run_benchmark(command)
    actual = [(segment["name"], segment["seed"], segment["samples"]) for segment in t3a["segments"]]
    assert actual == [(domain, seed, 12) for domain in ("cartoon", "sketch") for seed in (0, 1)]
    assert "This is not the published data set: it has 56 images" in capsys.readouterr().out

    # Recomputes the last trial: the held-out domain's "in" split, under that trial's own model.
    (directory,) = Path("out/classifiers").glob("pacs-sketch-1-*")
    model, source = tecajax.load_classifier(directory), tecajax.load_classifier("tiny.safetensors")
    chex.assert_trees_all_equal(model.batch_stats, source.batch_stats)
    assert not np.allclose(model.params["bn1"]["scale"], source.params["bn1"]["scale"])
    assert json.loads(model.metadata.recipe)["best_step"] in (1, 3, 4)
    test, _ = split_domain(pacs["sketch"], 3, 1)
    images = np.stack([resize_to_square(test.read(name).image, 32) for name in test.names])
    logits = model.apply(tecajax.load_enhancer("demo")(images)).output
    expected = list(zip(test.names, logits.argmax(1).tolist(), strict=True))
    assert [
        (r["image"], int(r["prediction"])) for r in read_prediction_rows(input_adapt)[-12:]
    ] == expected

    (path,) = directory.glob("supports-*.json")
    accuracies = json.loads(path.read_text())["accuracies"]
    assert list(accuracies) == ["1", "5", "20", "50", "100", "-1"]
    assert accuracies[str(t3a["segments"][-1]["supports"])] == max(accuracies.values())
    assert run_benchmark(command) == runs

    # A resumed run reads its choice from a stored sample of that file.
    shutil.copy(STORED / "supports-1.json", path)
    Path("out/results.json").unlink()
    assert run_benchmark(command)[1]["segments"][-1]["supports"] == 50


def test_supports_accuracy_matches_t3a(pacs):
    model = tecajax.load_classifier("demo")
    images = pacs["photo"].map(lambda image, _: resize_to_square(image, 32)).shuffle_images(0)
    pixels = np.stack([images.read(name).image for name in images.names]).reshape(2, 7, 32, 32, 3)
    labels = {name: index for index, name in enumerate(images.classes)}
    expected = [labels[images.get_class_name(name)] for name in images.names]
    state, predictions = tecajax.init(tecajax.methods.t3a(supports=5), model), []
    for batch in pixels:
        state, info = tecajax.adapt_step(state, batch)
        predictions += info.logits.argmax(1).tolist()
    actual = compute_accuracy_by_supports(state.frozen, [images, images], labels, 7, 1)
    assert actual[5] == pytest.approx(np.mean(np.equal(predictions, expected)))


def test_unpublished_image_count_requires_an_explicit_subset(get_error_line, pacs):
    assert "56 images (14, 14, 14, 14 by domain), not 9991" in get_error_line(FLAGS)
    assert "a split needs 5" in get_error_line(f"{FLAGS} --samples=4")
    assert "Did you mean 'sketch'" in get_error_line(f"{FLAGS} --samples=9 --domains=Sketch")


def test_table_3_config_reports_all_four_data_sets(run_benchmark, pacs, tmp_path):
    for dataset in LAYOUTS:
        write_domains(tmp_path, dataset, per_class=1)
    config = Path(__file__).parents[2] / "configs/table3.toml"
    flags = "--samples=5 --trials=1 --steps=1 --method=source --enhancer=demo"
    runs = run_benchmark(f"{FLAGS} --config={config} {flags}")
    assert len(runs) == 8 and len(list(Path("out/classifiers").iterdir())) == 16
    header, _, source = Path("out/report/table-0-domainbed.csv").read_text().splitlines()
    assert header.endswith("vlcs,pacs,office_home,terra_incognita,Mean")
    expected = 100 - np.mean([run["mean_error"] for run in runs[::2]])
    assert float(source.split(",")[-1]) == pytest.approx(expected, abs=1e-3)
