import dataclasses

import pytest

from tecajax.data.datasets.clean import open_clean_dataset
from tecajax.data.datasets.fashion_mnist import open_demo
from tecajax.data.datasets.registry import (
    DATASETS,
    DatasetSpec,
    get_dataset_spec,
    register_dataset,
)
from tecajax.errors import InputError
from tests.files import read_prediction_rows


def open_trousers(request, split):
    images = open_demo(split)
    names = [name for name in images.names if images.get_class_name(name) == "1"]
    return dataclasses.replace(images, names=names)


def test_ctta_evaluates_a_data_set_with_one_registration(run_benchmark, request):
    register_dataset(
        DatasetSpec("trousers", open_trousers, default_model="demo", default_sample_count=24)
    )
    request.addfinalizer(lambda: DATASETS.pop("trousers"))
    flags = "--dataset=trousers --method=source --corruptions=clean,fog --batch-size=16"
    (run,) = run_benchmark(f"ctta {flags}")
    rows = read_prediction_rows(run)
    assert len(rows) == 2 * 24
    assert {row["label"] for row in rows} == {"1"}
    assert sum(row["prediction"] == "1" for row in rows[:24]) > 20


def test_prefix_spec_matches_every_name_with_its_prefix():
    assert get_dataset_spec("tfds:mnist") is DATASETS["tfds:NAME"]
    for name in ("tfds", "other:mnist"):
        with pytest.raises(InputError, match=f"Unknown data set '{name}'"):
            get_dataset_spec(name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (DatasetSpec("demo", open_trousers), "already registered"),
        (DatasetSpec("new"), "needs one reader"),
        (DatasetSpec("new", open_trousers, open_corrupted=open_trousers), "needs one reader"),
    ],
)
def test_invalid_registration_is_rejected(spec, message):
    expected = dict(DATASETS)
    with pytest.raises(InputError, match=message):
        register_dataset(spec)
    assert expected == DATASETS


def test_corrupted_data_set_has_no_clean_split(tmp_path):
    with pytest.raises(InputError, match=r"no clean images\. Choose from: cifar10, cifar100, demo"):
        open_clean_dataset("cifar10_c", tmp_path, "train")
