"""The manual's examples run, its links resolve, and its API reference is current."""

import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np

import tecajax
from tecajax.data.datasets.registry import DATASETS
from tecajax.methods.registry import METHODS
from tecajax.networks import registry as network_registry

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def run_examples(relative_path, **namespace):
    """Runs the page's Python blocks in order, and returns their shared global variables.

    The pages use the same models and batch shapes, so they share compiled programs.
    """
    for example in PYTHON_BLOCK.findall((ROOT / relative_path).read_text(encoding="utf-8")):
        exec(compile(example, relative_path, "exec"), namespace)
    return namespace


def read_prose(path):
    return CODE_BLOCK.sub("", path.read_text(encoding="utf-8"))


def find_anchors(path):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_relative_links(path):
    """Yields the target path and the anchor, which may be empty, of each relative link."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(path)):
        target, _, anchor = link.partition("#")
        yield (path.parent / target).resolve() if target else path, anchor


def find_broken_links(path):
    return [
        (target.name, anchor)
        for target, anchor in find_relative_links(path)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]


def test_tutorial_and_readme_examples_run(monkeypatch):
    variables = run_examples("docs/tutorial.md")
    assert variables["adapted_error"] < variables["source_error"] / 2
    assert variables["exported_error"] < variables["source_error"] / 2
    assert variables["restored_state"].step == 8 and variables["confidences"].shape == (3,)
    assert variables["info"].updated and 0 < variables["info"].selected.sum() < 32

    # The README's ResNet-50 needs a download, so the demo classifier replaces it.
    monkeypatch.setattr(tecajax, "load_classifier", {"resnet50": variables["classifier"]}.get)
    predictions = run_examples("README.md", stream=variables["stream"])["predictions"]
    assert (predictions == variables["predictions"][-1]).all()


def test_adaptation_loop_examples_run():
    assert run_examples("docs/reference/adaptation.md")["state"].step == 4


def test_model_wrapper_examples_run():
    assert set(run_examples("docs/how-to/wrap-model.md")["state"].params) == {"classifier"}


def test_methods_page_example_runs():
    method = run_examples("docs/reference/methods.md")["method"]
    state = tecajax.init(method, tecajax.load_classifier("demo"))
    assert type(state.method).__name__ == "Pea"


def test_multi_device_example_runs():
    assert run_examples("docs/how-to/devices.md")["infos"].valid.all()


@mock.patch.dict(DATASETS)
@mock.patch.dict(METHODS)
@mock.patch.dict(network_registry._FAMILIES)
def test_architecture_examples_register_a_method_a_family_and_a_data_set(run_benchmark):
    module = run_examples("docs/architecture.md")["SmallConvNet"]()
    assert network_registry.get_trainable_architectures()["small"] == module

    images = np.random.default_rng(0).integers(256, size=(16, 32, 32, 3), dtype=np.uint8)
    Path("data").mkdir()
    np.savez("data/test.npz", images=images, labels=np.arange(16) % 10)
    (run,) = run_benchmark(
        "ctta --dataset=npz --data-dir=data --model=demo --corruptions=clean --batch-size=16 "
        "--method=pseudo_label --set threshold=0"
    )
    assert run["options"]["threshold"] == 0
    assert [(segment["samples"], segment["updates"]) for segment in run["segments"]] == [(16, 1)]


def test_tutorial_of_release_0_7_0_runs():
    variables = run_examples("tests/released_examples/tutorial.md")
    assert variables["adapted_error"] < variables["source_error"] / 2
    assert variables["frozen_error"] < variables["source_error"] / 2
    assert variables["resumed"].step == 8 and variables["confidences"].shape == (3,)
    assert variables["info"].updated and 0 < variables["info"].selected.sum() < 32


def test_library_page_of_release_0_7_0_runs():
    assert run_examples("tests/released_examples/library.md")["infos"].valid.all()


def test_every_page_with_python_examples_is_run():
    test_paths = (ROOT / "tests").rglob("test_*.py")
    test_source = "".join(path.read_text(encoding="utf-8") for path in test_paths)
    for path in PAGES:
        if PYTHON_BLOCK.search(path.read_text(encoding="utf-8")):
            assert f'run_examples("{path.relative_to(ROOT).as_posix()}"' in test_source


def test_relative_links_and_anchors_resolve():
    assert {path: links for path in PAGES if (links := find_broken_links(path))} == {}


def test_missing_link_targets_and_anchors_are_detected(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# A `b.c`\n[1](#a-bc) [2](page.md#d) [3](missing.md)\n```sh\n# d\n```\n")
    assert find_broken_links(path) == [("page.md", "d"), ("missing.md", "")]


def test_readme_links_to_every_page():
    readme_path, *other_paths = PAGES
    assert set(other_paths) <= {target for target, _ in find_relative_links(readme_path)}


def test_api_reference_matches_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
    stored_page = generator["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert stored_page == generator["render_page"](), "Run `python docs/generate_api.py`."
