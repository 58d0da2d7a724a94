import dataclasses
import io
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tecajax
from tecajax.data.domainbed import LAYOUTS, count_mismatch, open_domains, split
from tecajax.data.image_set import from_arrays, numbered
from tests.files import examples, save, write_domains

ROWS = from_arrays("rows", np.zeros((1, 1, 1, 3), np.uint8), np.zeros(1, int), 1)


def rows(count):
    return dataclasses.replace(ROWS, names=numbered(count))


@given(count=st.integers(5, 300), domain=st.integers(0, 3), seed=st.integers(0, 9))
def test_the_splits_divide_a_domain_four_to_one(count, domain, seed):
    inside, outside = split(rows(count), domain, seed)
    assert len(outside) == count // 5
    assert sorted([*inside.names, *outside.names]) == sorted(numbered(count))


def test_the_splits_are_domainbeds():
    """The numbers are those of DomainBed's `split_dataset` under its `seed_hash`."""
    assert split(rows(2048), 0, 0)[1].names[:4] == ["548", "677", "1997", "977"]
    assert split(rows(3929), 3, 2)[0].names[:4] == ["3495", "3059", "1562", "2083"]


@pytest.mark.parametrize("dataset", LAYOUTS)
def test_each_published_layout_opens_from_its_folder_or_the_one_above(dataset, tmp_path):
    root = write_domains(tmp_path, dataset, per_class=1)
    for folder in (tmp_path, root):
        domains = open_domains(dataset, folder)
        assert list(domains) == sorted(LAYOUTS[dataset].domains)
        assert all(len(images) == len(images.classes) for images in domains.values())
    assert "by domain), not " in count_mismatch(dataset, list(domains.values()))
    assert count_mismatch(dataset, [rows(LAYOUTS[dataset].counts[0])]) is None


@pytest.mark.parametrize(
    ("remove", "add", "message"),
    [
        ("sketch", None, "no directory .*sketch: add that domain"),
        ("photo/class3", None, "no directory .*photo/class3: add that class"),
        ("*/class3", None, "has 6 classes, and PACS has 7"),
        (None, "kfold/a/b.png", "kfold is not a domain of PACS"),
        (None, "photo/misc/b.png", "photo/misc is a class of no other domain"),
        (None, "photo/b.png", r"photo/b\.png is outside any class folder"),
    ],
)
def test_what_is_missing_or_extra_is_named(remove, add, message, tmp_path):
    root = write_domains(tmp_path, "pacs", per_class=1)
    for folder in list(root.glob(remove)) if remove else ():
        shutil.rmtree(folder)
    if add:
        save(root / add, examples(1)[0].image)
    with pytest.raises(tecajax.InputError, match=message):
        open_domains("pacs", root)


def test_only_vlcs_may_have_jpeg_files_that_end_early(tmp_path):
    file = io.BytesIO()
    Image.fromarray(np.tile(examples(1)[0].image, (4, 4, 1))).save(file, "JPEG")

    def read_cut_file(dataset):
        name = f"{LAYOUTS[dataset].domains[0]}/class0/cut.jpg"
        (write_domains(tmp_path, dataset, 1) / name).write_bytes(file.getvalue()[:-500])
        return open_domains(dataset, tmp_path)[name.partition("/")[0]].read(name).image

    np.testing.assert_array_equal(read_cut_file("vlcs")[:32], np.asarray(Image.open(file))[:32])
    with pytest.raises(tecajax.InputError, match="truncated"):
        read_cut_file("pacs")
