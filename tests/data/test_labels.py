import dataclasses
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tecajax import InputError
from tecajax.data.class_names import read_imagenet_names
from tecajax.data.image_set import ImageSet, format_indices
from tecajax.data.labels import map_labels, order_classes
from tecajax.models.model import ModelMetadata

SYNONYM_NAMES = tuple(f"{name}, latin {index}" for index, name in enumerate(read_imagenet_names()))
OTHER_NAMES = tuple(f"part {index}" for index in range(1000))


def make_images(classes, **fields):
    return ImageSet("data", [], tuple(classes), None, None, **fields)


def get_labels(images, class_count, names_file=None, **metadata):
    images = images if isinstance(images, ImageSet) else make_images(images)
    model = SimpleNamespace(
        metadata=ModelMetadata(**metadata), network=SimpleNamespace(num_classes=class_count)
    )
    labels = map_labels(images, model, names_file)
    return [labels[name] for name in images.classes]


@given(
    names=st.permutations(["hair line crack", "no defect", "café stain", "10 20"]),
    separator=st.sampled_from([" ", "_", "-", " - "]),
    change_case=st.sampled_from([str.upper, str.title, str.lower]),
    field=st.sampled_from(["names", "classes"]),
)
def test_directories_match_names_in_any_spelling(names, separator, change_case, field):
    directories = [
        change_case(name).replace(" ", separator).replace("é", "e\u0301") for name in sorted(names)
    ]
    expected = [names.index(name) for name in sorted(names)]
    assert get_labels(directories, 4, **{field: tuple(names)}) == expected


@pytest.mark.parametrize(
    ("directories", "class_count", "metadata", "expected"),
    [
        (["n01443537", "n15075141"], 1000, {}, [1, 999]),
        (["Goldfish", "great_white_shark"], 1000, {}, [1, 2]),
        (["n01443537", "tench", "Latin 7"], 1000, {"names": SYNONYM_NAMES}, [1, 0, 7]),
        (["2", "10"], 1000, {}, [2, 10]),
        (["2", "10"], 11, {"names": tuple("abcdefghijk")}, [2, 10]),
        (["2", "10"], 11, {"names": tuple(sorted(format_indices(11)))}, [3, 2]),
        (["02"], 3, {"classes": ("1", "2", "3")}, [1]),
        (["-1", "1"], 2, {"names": ("1", "-1")}, [1, 0]),
        (["A", "a"], 2, {"names": ("a", "A")}, [1, 0]),
        (
            ["Ankle Boot", "t-shirt_top"],
            10,
            {"name": "demo", "classes": format_indices(10)},
            [9, 0],
        ),
        (["Defect", "Normal"], 2, {"names": ("defect",)}, [1, 0]),
        (["cat", "dog"], 2, {}, [0, 1]),
        (["cat", "dog"], 2, {"classes": ("0", "1")}, [0, 1]),
        (["n01443537", "n15075141"], 2, {}, [0, 1]),
        (["2", "7"], 10, {}, [2, 7]),
        (["02", "10"], 12, {}, [2, 10]),
        (["1", "2"], 2, {}, [0, 1]),
    ],
)
def test_unambiguous_classes_map_to_output_indices(directories, class_count, metadata, expected):
    assert get_labels(directories, class_count, **metadata) == expected


@pytest.mark.parametrize(
    ("directories", "class_count", "metadata", "message"),
    [
        (["cat", "dgo"], 2, {"names": ("cat", "dog")}, "'dgo'.*not among 'cat', 'dog'"),
        (["bad", "good"], 2, {"names": ("ok", "defect")}, "'bad'"),
        (["n01443537", "stray"], 1000, {}, "'stray'"),
        (["n01443537"], 1000, {"names": OTHER_NAMES}, "'n01443537'"),
        (["crane"], 2, {"names": ("crane", "crane")}, r"matches the outputs \[0, 1\]"),
        (["0", "1", "2"], 3, {"classes": ("1", "2", "3")}, "'0'"),
        (["0", "1", "2"], 3, {"names": ("other", "0", "1")}, "'2'"),
        (["0", "5"], 2, {"names": ("a", "b")}, "2 outputs"),
        (["cat", "dog"], 3, {}, "3 outputs"),
        (format_indices(12), 12, {}, "'10' may come before or after '2'"),
        (["2", "3"], 12, {}, "'10' may come before or after '2'"),
        (["k10", "k2"], 2, {}, "'k10' may come before or after 'k2'"),
    ],
)
def test_ambiguous_classes_require_the_class_names_flag(
    directories, class_count, metadata, message
):
    with pytest.raises(InputError, match=f"{message}.*--class-names"):
        get_labels(directories, class_count, **metadata)


def test_label_indices_of_a_data_set_need_no_names():
    images = make_images(format_indices(100), has_label_indices=True)
    assert get_labels(images, 100) == list(range(100))
    with pytest.raises(InputError, match="do not fit a model with 1000 outputs"):
        get_labels(images, 1000)


def test_label_names_of_a_data_set_are_matched():
    images = make_images(format_indices(2), has_label_indices=True, label_names=("dog", "cat"))
    assert get_labels(images, 2, names=("Cat", "Dog")) == [1, 0]
    assert get_labels(images, 2) == [0, 1]
    subset = dataclasses.replace(images, label_names=("n15075141", "n01443537"))
    assert get_labels(subset, 1000) == [999, 1]


def test_names_file_overrides_the_model_names(tmp_path):
    (tmp_path / "names").write_bytes(b"\xef\xbb\xbfk2 \r\n\r\nK10\r\n")
    assert get_labels(["k10", "k2"], 2, tmp_path / "names", classes=("k10", "k2")) == [1, 0]
    assert order_classes(make_images(["k10", "k2"]), tmp_path / "names").classes == ("k2", "k10")
    with pytest.raises(InputError, match=r"has 2 names, and data has 1 classes"):
        order_classes(make_images(["k2"]), tmp_path / "names")
