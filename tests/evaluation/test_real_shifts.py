"""Real shifts, class masking and a user's own domains, with a tiny network of 1,000 classes."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tecajax.cli.main import main
from tecajax.data.class_names import read_wordnet_ids
from tecajax.data.datasets.real_shifts import LAYOUTS
from tecajax.data.stream_orders import sample_domain_orders
from tecajax.networks.classifiers.resnet import ResNet
from tecajax.storage.loading import load_classifier
from tests.files import read_demo_examples, read_prediction_rows, save_image, write_tiny_model

DOMAIN_LABELS = {"day": [7, 3, 7, 3, 7, 3], "night": [900, 3, 900, 900], "clean": [3, 7]}


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    return write_tiny_model(path, ResNet((1,), width=4))


@pytest.fixture
def flags(model_file):
    return f"--model={model_file} --method=source --batch-size=4 --data-dir=data"


def write_images(root, class_names, first_index=0):
    examples = read_demo_examples(24)[first_index:]
    for index, (class_name, (image, _)) in enumerate(zip(class_names, examples, strict=False)):
        save_image(Path(root, class_name, f"{index}.png"), image)


def write_real_shift(dataset, class_positions=(0, 2, 10, 199)):
    """Writes every class directory, and one image in each of those at `class_positions`."""
    layout = LAYOUTS[dataset]
    root, classes = Path("data", layout.directory_name), layout.list_classes()
    for name in classes:
        (root / name).mkdir(parents=True)
    write_images(root, [classes[position] for position in class_positions])
    return root


@pytest.fixture
def domain_flags(flags):
    for index, (domain, labels) in enumerate(DOMAIN_LABELS.items()):
        write_images(f"data/{domain}", [read_wordnet_ids()[label] for label in labels], 8 * index)
    return f"{flags} --dataset=folder"


def read_segments_and_labels(run, output="out"):
    return [(row["segment"], int(row["label"])) for row in read_prediction_rows(run, output)]


@pytest.mark.parametrize(
    ("dataset", "first_indices"),
    [
        ("imagenet_r", [1, 2, 4, 6, 8]),
        ("imagenet_a", [6, 11, 13, 15, 17]),
        ("imagenet_v2", None),
        ("imagenet_sketch", None),
    ],
)
def test_published_layout_gives_uncorrupted_images_and_ranks_as_labels(
    dataset, first_indices, run_benchmark, flags, capsys
):
    write_real_shift(dataset)
    (run,) = run_benchmark(f"ctta {flags} --dataset={dataset} --samples=4")
    assert sorted(read_segments_and_labels(run)) == [("clean", n) for n in (0, 2, 10, 199)]
    printed = capsys.readouterr().out
    assert f"it has 4 images, not {LAYOUTS[dataset].image_count}" in printed
    if first_indices:
        indices = run["class_subset"]["kept_indices"]
        assert (indices[:5], len(indices)) == (first_indices, 200)
        assert "200 of the 1000 classes" in printed and "other logits are masked" in printed
    else:
        assert "class_subset" not in run and "masked" not in printed


def test_thresholds_see_200_classes_with_clean_images_of_other_classes(run_benchmark, flags):
    write_real_shift("imagenet_a")
    write_images("clean", [read_wordnet_ids()[0]] * 4)
    command = f"ctta {flags} --dataset=imagenet_a --samples=4 --method=eata --source-dir=clean"
    (run,) = run_benchmark(f"{command} --corruptions=clean,fog")
    assert run["options"]["entropy_margin"] == pytest.approx(0.4 * math.log(200))
    assert run["fisher"]["images"] == 4
    assert [segment["name"] for segment in run["segments"]] == ["clean", "fog"]


def test_incomplete_data_set_is_refused_by_name(flags, get_error_line):
    root, command = write_real_shift("imagenet_a"), f"ctta {flags} --dataset=imagenet_a"
    assert "not the published imagenet_a: it has 4 images, not 7500" in get_error_line(command)
    for flag in ("--severity=3", "--task=gradual", "--task=diverse"):
        assert "has none by default" in get_error_line(f"{command} {flag}")
    assert "class directories of imagenet_r" in get_error_line(
        f"{command} --dataset=imagenet_r --data-dir={root}"
    )
    (root / "n01440764").mkdir()
    assert "n01440764 is not a class of imagenet_a" in get_error_line(f"{command} --samples=4")
    (root / "n01531178").rmdir()
    assert "lacks 1 of the 200 class directories of imagenet_a, first 'n01531178'" in (
        get_error_line(f"{command} --samples=4")
    )


def test_mask_classes_predicts_among_the_directories(
    run_benchmark, flags, model_file, get_error_line, capsys
):
    write_images("data", [read_wordnet_ids()[label] for label in (0, 1, 2, 1)])
    command = f"ctta {flags} --dataset=folder --corruptions=clean"
    (unmasked,) = run_benchmark(command, "unmasked")
    assert "3 of the 1000 classes" in (printed := capsys.readouterr().out)
    assert "Logits are not masked" in printed
    (masked,) = run_benchmark(f"{command} --mask-classes")
    images = np.stack([example.image for example in read_demo_examples(24)[:4]])
    logits = np.asarray(load_classifier(str(model_file))(images))
    for run, output, count in ((unmasked, "unmasked", 1000), (masked, "out", 3)):
        rows = sorted(read_prediction_rows(run, output), key=lambda row: Path(row["image"]).name)
        assert [int(row["prediction"]) for row in rows] == logits[:, :count].argmax(1).tolist()
    assert logits.argmax(1).min() > 2

    # The labels are equal with and without masking, so they cannot distinguish the experiments.
    assert "another experiment" in get_error_line(f"{command} --mask-classes --output=unmasked")
    main(["report", "unmasked", "out"])
    report = Path("report/report.md").read_text(encoding="utf-8")
    assert "Protocol 2" in report and "are not masked" in report and "logits are masked" in report
    for name in read_wordnet_ids()[:2]:
        shutil.rmtree(Path("data", name))
    assert "would leave one class" in get_error_line(f"{command} --mask-classes")


def test_domains_are_streamed_in_turn_with_their_own_images(run_benchmark, domain_flags, capsys):
    (run,) = run_benchmark(f"ctta {domain_flags} --domains=night,clean,day --mask-classes")
    segments = [(s["name"], s["severity"], s["samples"]) for s in run["segments"]]
    assert segments == [("night", 0, 4), ("clean", 0, 2), ("day", 0, 6)]
    ranks = {3: 0, 7: 1, 900: 2}
    expected = [(name, ranks[n]) for name, labels in DOMAIN_LABELS.items() for n in labels]
    assert sorted(read_segments_and_labels(run)) == sorted(expected)
    assert all(r["image"].startswith(f"{r['segment']}/") for r in read_prediction_rows(run))
    assert "| Domain " in (printed := capsys.readouterr().out) and "corruption" not in printed

    names = [row["image"] for row in read_prediction_rows(run)][::-2]
    Path("list.txt").write_text("\n".join(names))
    (run,) = run_benchmark(f"ctta {domain_flags} --domains=day --image-list=list.txt", "listed")
    assert [row["image"] for row in read_prediction_rows(run, "listed")] == names[:3]


def test_tasks_apply_to_domains(run_benchmark, domain_flags):
    def run_task(command, output):
        (run,) = run_benchmark(f"{command} {domain_flags} --domains=day,night", output)
        return read_segments_and_labels(run, output)

    expected = sorted((name, label) for name in ("day", "night") for label in DOMAIN_LABELS[name])
    assert run_task("ctta --task=sorted", "sorted") == expected
    assert run_task("ctta --task=one_class", "one") == sorted(expected, key=lambda row: row[1])
    mixed, correlated = run_task("ctta --task=mixed", "mixed"), run_task("ptta", "ptta")
    assert sorted(mixed) == sorted(correlated) == expected
    assert [name for name, _ in correlated] == ["day"] * 6 + ["night"] * 4
    assert len(list(itertools.groupby(name for name, _ in mixed))) > 2
    diverse = [name for name, _ in run_task("ctta --task=diverse", "diverse")]
    assert diverse == ["day"] * 6 + ["night"] * 8 + ["day"] * 6


def test_episodic_task_resets_before_each_domain(run_benchmark, domain_flags):
    def read_night_entropies(flags, output):
        (run,) = run_benchmark(f"ctta {domain_flags} --method=tent --lr=1 {flags}", output)
        return [row["entropy"] for row in read_prediction_rows(run, output)][-4:]

    alone = read_night_entropies("--domains=night", "alone")
    assert read_night_entropies("--domains=day,night --task=episodic", "episodic") == alone
    assert read_night_entropies("--domains=day,night", "standard") != alone


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        ("--domains=dai", "Unknown domain 'dai'. Did you mean 'day'?"),
        ("--domains=day,", "Unknown domain ''"),
        ("--domains=day --dataset=imagenet", "needs --dataset=folder"),
        ("--domains=day --corruptions=fog", "drop --corruptions"),
        ("--domains=day --severity=2", "drop --severity"),
        ("--domains=day --task=gradual", "drop --task=gradual"),
        ("--domains=day,night --samples=5", "more than the 4 images of data/night"),
        ("--domains=n01491361 --data-dir=data/day", "outside any class directory"),
        ("--domains=day,night --image-list=list.txt", "no image of the domain 'night'"),
        ("--domains=day,night --output=data/day", "holds input images"),
    ],
)
def test_invalid_domains_are_refused(extra_flags, message, domain_flags, get_error_line):
    Path("list.txt").write_text(f"day/{read_wordnet_ids()[7]}/0.png")
    assert message in get_error_line(f"ctta {domain_flags} {extra_flags}")


@given(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=8))
def test_domain_orders_are_distinct_permutations(domains):
    orders, distinct = sample_domain_orders(domains), list(dict.fromkeys(domains))
    assert orders[0] == distinct and all(sorted(order) == sorted(distinct) for order in orders)
    assert len({*map(tuple, orders)}) == len(orders) == min(10, math.factorial(len(distinct)))
