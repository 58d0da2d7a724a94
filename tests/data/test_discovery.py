import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tecajax import InputError
from tecajax.data.datasets.directory import open_directory
from tecajax.data.discovery import check_output_directory, find_image_files
from tecajax.storage.files import claim_output_directory
from tests.files import save_image

PIXELS = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
DIRECTORIES = ("input", "input/a", "input/a/b", "input/c", "outside", "outside/d")


def write_images(root, *names):
    for name in names:
        save_image(root / name, PIXELS)


@given(
    links=st.lists(
        st.tuples(st.sampled_from(DIRECTORIES), st.sampled_from(DIRECTORIES), st.booleans()),
        max_size=12,
    )
)
def test_symlinks_never_duplicate_an_image(tmp_path, links):
    base = Path(tempfile.mkdtemp(dir=tmp_path))
    write_images(base, *(f"{directory}/image.png" for directory in DIRECTORIES))
    for index, (source, target, is_file) in enumerate(links):
        (base / source / f"{index}.png").symlink_to(base / target / ("image.png" * is_file))
    names = find_image_files(base / "input")
    assert len({(base / "input" / name).resolve() for name in names}) == len(names)
    assert {"image.png", "a/image.png", "a/b/image.png", "c/image.png"} <= set(names)


def test_exponentially_many_symlink_paths_are_traversed_once(tmp_path):
    write_images(tmp_path, "30/image.png")
    for depth in range(30):  # These links make 2**30 paths.
        (tmp_path / str(depth)).mkdir()
        for name in ("left", "right"):
            (tmp_path / str(depth) / name).symlink_to(tmp_path / str(depth + 1))
    assert find_image_files(tmp_path / "0") == ["left/" * 30 + "image.png"]


def test_data_set_of_symlinks_is_read(tmp_path):
    write_images(tmp_path, "pool/1.png", "dogs/2.png", "data/bird/3.png")
    (tmp_path / "data/cat").mkdir()
    (tmp_path / "data/cat/1.png").symlink_to(tmp_path / "pool/1.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "dogs")
    (tmp_path / "data/alias").symlink_to(tmp_path / "data/bird")
    (tmp_path / "data/self").symlink_to(tmp_path / "data/self")
    os.mkfifo(tmp_path / "data/cat/pipe.png")
    images = open_directory(tmp_path / "data")
    assert images.names == ["bird/3.png", "cat/1.png", "dog/2.png"]
    assert images.classes == ("bird", "cat", "dog")


def test_unsupported_image_types_are_listed(tmp_path):
    contents = {"a.jxl": b"", "b.CR3": b"", "IM0001": bytes(128) + b"DICM", "notes.txt": b"text"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert find_image_files(tmp_path) == ["IM0001", "a.jxl", "b.CR3"]
    with pytest.raises(InputError, match=r"a\.jxl"):
        open_directory(tmp_path)


def test_outputs_are_neither_images_nor_classes(tmp_path):
    experiments = {
        "results/1": ({"command": "enhance"}, "images/a.png"),
        "results/2": ({"task": "standard"}, "errors.png"),
        "results/2/report": ({"task": "report"}, "figure.png"),
        "corrupted": ({"task": "corrupt"}, "fog/5/cat/a.png"),
    }
    for directory, (experiment, image) in experiments.items():
        claim_output_directory(tmp_path / directory, experiment, ())
        write_images(tmp_path / directory, image)
    write_images(tmp_path, "cat/images/a.png", "dog/errors.png")
    (tmp_path / "cat/experiment.json").write_text(json.dumps({"camera": 1}))
    images = open_directory(tmp_path)
    assert images.names == ["cat/images/a.png", "dog/errors.png"]
    assert images.classes == ("cat", "dog")
    assert find_image_files(tmp_path / "corrupted") == ["fog/5/cat/a.png"]


@pytest.mark.parametrize("output", [".", "data", "data/cat", "data/cat/1", "link"])
def test_output_directory_with_input_images_is_rejected(tmp_path, output):
    write_images(tmp_path, "data/cat/1/a.png")
    (tmp_path / "link").symlink_to(tmp_path / "data/cat")
    with pytest.raises(InputError, match="holds input images"):
        check_output_directory(tmp_path / output, tmp_path / "data", ["cat/1/a.png"])
