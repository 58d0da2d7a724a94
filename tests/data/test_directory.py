import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tecajax import InputError
from tecajax.assets import ASSETS
from tecajax.data.class_names import read_wordnet_ids
from tecajax.data.datasets.directory import open_directory
from tecajax.data.datasets.imagenet import read_robustbench_list
from tecajax.data.text_files import read_image_list
from tests.files import save_image

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.dstack([GREY] * 3)


def test_directory_skips_hidden_and_non_image_files(tmp_path):
    for name in ("b/é.PNG", "a/deep/2.png", "a/._2.png", ".cache/3.png", "__MACOSX/a/4.png"):
        save_image(tmp_path / name, RGB)
    (tmp_path / "a" / "notes.txt").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    images = open_directory(tmp_path)
    assert (images.names, images.classes) == (["a/deep/2.png", "b/é.PNG"], ("a", "b"))
    assert images.read("a/deep/2.png").class_name == "a"
    with pytest.raises(InputError, match=r"lacks 1 of the 2 listed images, first 'a/9\.png'"):
        open_directory(tmp_path, ["b/é.PNG", "a/9.png"])


@given(
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    start=st.sampled_from(["", "\ufeff", "# a comment\n"]),
    line=st.sampled_from(["a/b c.png", "./a/b c.png", "a\\b c.png", '"a/b c.png"']),
)
def test_image_list_accepts_any_newline_quoting_and_separator(tmp_path, newline, start, line):
    (tmp_path / "list").write_bytes(f"{start}{line}{newline}d/é.png{newline}".encode())
    assert read_image_list(tmp_path / "list") == ["a/b c.png", "d/é.png"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "no images"), ("a.png".encode("utf-16"), "UTF-8"), (b"a.png\n../b.png", "line 2")],
)
def test_invalid_image_list_is_rejected(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_image_list(tmp_path / "list")


def test_robustbench_list_matches_the_published_one():
    digest = hashlib.sha256((ASSETS / "robustbench-5000.txt").read_bytes()).hexdigest()
    assert digest == "d4121626d07722a0126c35b1563042e46a546f1a05ce705f2cdc635896d58574"
    classes = {name.split("/")[0] for name in read_robustbench_list()}
    assert [i for i, name in enumerate(read_wordnet_ids()) if name not in classes] == [
        147,
        588,
        964,
    ]
