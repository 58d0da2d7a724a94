"""Each task from end to end, with a tiny network on a miniature ImageNet-C."""

import itertools

import numpy as np
import pytest

from tecajax.data.corruptions import STANDARD
from tecajax.data.stream_orders import DIVERSE_ORDERS, PTTA_ORDER
from tecajax.networks.classifiers.resnet import ResNet
from tests.files import read_prediction_rows, write_imagenet_c, write_tiny_model


@pytest.fixture(scope="module")
def data_flags(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_imagenet_c(root / "ImageNet-C", STANDARD, range(1, 6), 6)
    model = write_tiny_model(root / "tiny.safetensors", ResNet((1,), width=4))
    return f"--dataset=imagenet_c --data-dir={root} --model={model} --samples=6 --batch-size=4"


def read_entropies(run, output):
    return np.reshape([float(row["entropy"]) for row in read_prediction_rows(run, output)], (-1, 6))


def test_episodic_and_diverse_reset_the_state_and_standard_does_not(run_benchmark, data_flags):
    def run_tent(flags, output):
        (run,) = run_benchmark(f"ctta {data_flags} --method=tent --lr=1 {flags}", output)
        return run, read_entropies(run, output)

    _, alone = run_tent("--corruptions=snow", "alone")
    _, episodic = run_tent("--corruptions=fog,snow --task=episodic", "episodic")
    _, standard = run_tent("--corruptions=fog,snow", "standard")
    np.testing.assert_array_equal(episodic[1], alone[0])
    assert np.abs(standard[1] - alone[0]).max() > 1e-3

    run, diverse = run_tent("--task=diverse", "diverse")
    actual = [(segment["order"], segment["name"]) for segment in run["segments"]]
    assert actual == [(n, name) for n, order in enumerate(DIVERSE_ORDERS) for name in order]
    _, last = run_tent(f"--corruptions={','.join(DIVERSE_ORDERS[9])}", "last")
    np.testing.assert_array_equal(diverse[-15:], last)


def test_sorted_one_class_and_long_tasks_order_the_images(run_benchmark):
    def run_task(task, method="tent", flags="--samples=40 --batch-size=16"):
        (run,) = run_benchmark(
            f"ctta --method={method} --corruptions=clean,fog --task={task} {flags}", task
        )
        return [(row["segment"], int(row["label"])) for row in read_prediction_rows(run, task)]

    by_class = run_task("sorted")
    assert by_class == sorted(by_class) and len(by_class) == 80
    assert run_task("one_class") == sorted(by_class, key=lambda row: row[1])
    long = run_task("long", "source", "--samples=2")
    assert long == long[:4] * 100 and long[2][0] == "fog"


def test_gradual_task_has_135_segments_with_the_expected_severities(run_benchmark, data_flags):
    (run,) = run_benchmark(f"ctta {data_flags} --method=source --task=gradual")
    actual = [(segment["name"], segment["severity"]) for segment in run["segments"]]
    assert actual == list(itertools.product(STANDARD, (1, 2, 3, 4, 5, 4, 3, 2, 1)))
    (third,) = run_benchmark(f"ctta {data_flags} --method=source --severity=3", "third")
    for index in (2, 6):
        np.testing.assert_array_equal(
            read_entropies(run, "out")[index::9], read_entropies(third, "third")
        )


@pytest.mark.parametrize("command", ["ctta --task=mixed", "ptta"])
def test_batches_span_corruptions_and_images_are_attributed_to_their_segments(
    command, run_benchmark, data_flags
):
    source, tent = run_benchmark(f"{command} {data_flags} --method=source,tent")
    assert sum(segment["updates"] for segment in tent["segments"]) == 23  # 90 images by 4.
    (standard,) = run_benchmark(f"ctta {data_flags} --method=source", "standard")
    rows, expected = read_prediction_rows(source), read_prediction_rows(standard, "standard")
    assert rows != expected and sorted(map(str, rows)) == sorted(map(str, expected))
    segment_order = [name for name, _ in itertools.groupby(row["segment"] for row in rows)]
    assert segment_order == PTTA_ORDER if command == "ptta" else len(segment_order) > 60


def test_ptta_streams_correlated_labels_to_rotta(run_benchmark):
    command = "ptta --samples=150 --corruptions=fog,clean --set=capacity=8 --set=update_every=100"
    (run,) = run_benchmark(command)
    assert [segment["updates"] for segment in run["segments"]] == [1, 2]
    assert (run["method"], run["options"]["capacity"], run["options"]["lr"]) == ("rotta", 8, 1e-3)
    labels = np.array([row["label"] for row in read_prediction_rows(run)])
    assert np.mean(labels[1:] == labels[:-1]) > 0.6


def test_lose_labels_drops_labels_above_the_distinct_count(
    run_benchmark, get_error_line, data_flags
):
    assert "would drop every image" in get_error_line(f"ptta {data_flags} --lose-labels")
    flags = "ptta --method=source --samples=8 --corruptions=clean"
    labels = [
        int(row["label"]) for row in read_prediction_rows(run_benchmark(flags, "all")[0], "all")
    ]
    (run,) = run_benchmark(f"{flags} --lose-labels")
    assert run["segments"][0]["samples"] == sum(n < len(set(labels)) for n in labels) < 8


def test_cifar_c_with_an_unpublished_image_count_requires_samples(get_error_line):
    np.save("fog.npy", np.zeros((50, 32, 32, 3), np.uint8))
    np.save("labels.npy", np.zeros(50, int))
    command = "ctta --dataset=cifar10_c --data-dir=. --corruptions=fog --model=demo --method=source"
    assert "has 10 images per severity, and the published files have 10000" in get_error_line(
        command
    )
