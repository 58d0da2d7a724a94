"""`--method=module:factory`."""

import csv
import re
import shutil
import statistics
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest

from tecajax.cli.main import COMMANDS, main
from tecajax.cli.parser import parse_command
from tecajax.evaluation.run_config import build_run_configs
from tecajax.evaluation.settings import CttaSettings
from tecajax.methods.presets import PRESETS
from tecajax.methods.registry import METHODS
from tests.files import read_prediction_rows, write_class_directories
from tests.test_docs import PYTHON_BLOCK, ROOT, run_examples

SHIFT_SOURCE = """
import jax.numpy as jnp
import tecajax

class Shift(tecajax.Method):
    offset: float

    def loss(self, params, memory, batch):
        outputs = batch.forward(params)
        logits = outputs.logits.at[:, 3].add(self.offset)
        return jnp.zeros(()), tecajax.Outcome(outputs._replace(logits=logits), batch.mask)

def shift(offset=0.0):
    return Shift(offset=offset)
"""
"""A method that adds `offset` to the logit of class 3. It has no gradient to compile."""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module's file, and forgets the earlier modules as a new process would."""
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    packages = set()

    def forget_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
        for name in [name for name, spec in METHODS.items() if not spec.is_built_in]:
            del METHODS[name]

    def write_source(name, source):
        path = Path(tmp_path, *name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        packages.add(name.partition(".")[0])
        forget_modules()

    with mock.patch.dict(METHODS):
        yield write_source
        forget_modules()


@pytest.fixture
def flags(tiny_model_path):
    return f"--model={tiny_model_path} --corruptions=clean"


def resolve_options(method, preset="demo", **settings):
    ((config,),) = build_run_configs([CttaSettings(method=method, **settings)])
    return config.resolve_options(PRESETS[preset], settings.get("lr"), 16)


def read_page_example(relative_path):
    """Returns the name and the source of the page's module, and its shell command."""
    text = (ROOT / relative_path).read_text(encoding="utf-8")
    (source,) = [block for block in PYTHON_BLOCK.findall(text) if re.match(r"# \w+\.py", block)]
    command = re.search(r"```sh\ntecajax (.*?)```", text, re.DOTALL)[1].replace("\\\n", "")
    return source.split()[1].removesuffix(".py"), source, command


def test_tutorial_method_runs_with_teca_over_three_seeds_into_one_report(
    write_module, run_benchmark, tiny_model_path
):
    name, source, command = read_page_example("docs/tutorial.md")
    write_module(name, source)
    # The tiny classifier is untrained, so only a threshold of 0 selects its predictions.
    flags = f"--model={tiny_model_path} --set threshold=0 --samples=24 --batch-size=16"
    runs = run_benchmark(f"{command} {flags}")
    assert [(run["settings"]["seed"], run["teca"]) for run in runs] == [(s, True) for s in range(3)]
    assert {segment["updates"] for run in runs for segment in run["segments"]} == {2}

    errors = [run["mean_error"] for run in runs]
    summary = f"{statistics.fmean(errors):.2f} ± {statistics.stdev(errors):.2f}"
    lines = Path("out/report/report.md").read_text(encoding="utf-8").splitlines()
    assert len(set(errors)) > 1
    assert any("label+TECA" in line and summary in line for line in lines)


def test_own_method_page_runs(write_module):
    runs = run_examples("docs/how-to/own-method.md")["runs"]
    assert [(run.title, run.seed, run.overrides["weight"]) for run in runs] == [
        ("Balanced", seed, weight) for seed in (0, 1) for weight in (0.5, 1.0)
    ]
    assert len({run.entropy for run in runs}) == 4

    name, source, command = read_page_example("docs/how-to/own-method.md")
    write_module(name, source)
    groups = parse_command(COMMANDS["ctta"], command.split()[1:]).runs
    assert sum(map(len, build_run_configs(groups))) == 9


def test_method_resumes_until_its_source_changes(
    write_module, run_ctta, get_error_line, flags, capsys
):
    write_module("mine", SHIFT_SOURCE)
    flags += " --method=mine:shift --set offset=1000"
    (run,) = run_ctta(flags)
    assert {row["prediction"] for row in read_prediction_rows(run)} == {"3"}
    assert (run["method"], run["predictions"]) == ("mine:shift", "predictions-0-mine-shift.csv")

    write_module("mine", SHIFT_SOURCE)
    assert run_ctta(flags) == [run] and "Keeping 1 finished" in capsys.readouterr().err

    write_module("mine", SHIFT_SOURCE.replace("[:, 3]", "[:, 4]"))
    message = get_error_line(f"ctta --samples=24 --batch-size=16 --output=out {flags}")
    assert "holds another experiment, whose code of mine:shift is" in message


def test_report_has_the_registered_title_without_importing_the_module(
    write_module, run_ctta, flags
):
    write_module("mine", SHIFT_SOURCE + "tecajax.register_method('mine', shift, title='Mine')")
    Path("c.toml").write_text('method = "mine:shift"\nset = { offset = 2 }')
    (run,) = run_ctta(f"{flags} --config=c.toml")
    assert run["options"]["offset"] == 2
    write_module("mine", "raise RuntimeError")
    main(["report", "out"])
    assert "| Mine " in Path("out/report/report.md").read_text()


def test_console_script_imports_from_the_working_directory(write_module, tiny_model_path):
    write_module("mine", SHIFT_SOURCE)
    write_class_directories(Path("images"), 16)
    script = shutil.which("tecajax", path=Path(sys.executable).parent)
    flags = ["--method=mine:shift", "--set=offset=1000", f"--model={tiny_model_path}"]
    subprocess.run([script, "predict", "images", *flags, "--output=out"], check=True)
    with Path("out/predictions.csv").open(newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["3"] * 16


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("", "--method=absent:make", "No module named 'absent'.* directory of absent.py"),
        ("\nimport absent", "", r"ModuleNotFoundError: .*'absent', at .*mine.py, line 2"),
        ("def make(:", "", r"SyntaxError: .*mine.py, line 1"),
        ("raise SystemExit(3)", "", "module mine .SystemExit: 3"),
        ("", "", r"factory 'make' of the method mine:make: .*mine.py lacks it"),
        ("make = 3", "", "gives it the type int"),
        ("def make(): pass", "", "factory of mine:make returned None"),
        ("def make(): return {}", "", "returned an object of type dict"),
        ("def make(size: int): pass", "", "requires size: add --set size=VALUE"),
        ("def make(model): pass", "", "requires model: give it a default"),
        ("def make(update=True): pass", "", "parameter update, .* rename it"),
        ("def make(): pass", "--lr=0.1", "no parameter named optimizer or lr"),
        ("def make(size=1): pass", "--set sise=2", "Did you mean 'size'"),
        ("import tecajax\ndef make(): raise tecajax.InputError('Too low.')", "", "Too low.$"),
        ("", "--method=mine.py", "not of the form module:factory"),
        ("", "--method=mine.py:make", "not of the form module:factory"),
        ("", "--method=a/mine:make", "not of the form module:factory"),
    ],
)
def test_invalid_module_or_factory_is_named(source, flags, message, write_module, get_error_line):
    write_module("mine", source)
    command = f"ctta --method=mine:make --samples=8 --corruptions=clean {flags}"
    assert re.search(message, get_error_line(command))
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("statement", "error_type"),
    [
        ("open('absent.txt')", FileNotFoundError),
        ("1 / 0", ZeroDivisionError),
        ("batch.forward(params, taps=('absent',))", ValueError),
    ],
)
def test_error_in_method_keeps_its_traceback_and_writes_nothing(
    statement, error_type, write_module, run_ctta, flags
):
    write_module("mine", SHIFT_SOURCE.replace("outputs = batch.forward(params)", statement))
    with pytest.raises(error_type) as caught:
        run_ctta(f"{flags} --method=source,mine:shift")
    assert statement in [frame.line for frame in traceback.extract_tb(caught.tb)]
    assert not Path("out").exists()


def test_presets_do_not_override_defaults_of_the_same_name(write_module):
    write_module("mine", "def make(optimizer, confidence_threshold=0.5, batch_size=1): pass")
    expected = {"optimizer": "adam", "lr": 1e-3, "confidence_threshold": 0.5, "batch_size": 16}
    assert resolve_options("mine:make") == expected


def test_lr_flag_sets_a_parameter_named_lr(write_module):
    write_module("mine", "def make(lr=0.5): pass")
    assert resolve_options("mine:make") == {"lr": 0.5}
    assert resolve_options("mine:make", lr=0.25) == {"lr": 0.25}


def test_options_may_be_signed_text_or_lists_with_unresolved_annotations(write_module):
    write_module("mine", "def make(a: Absent = 1, b=0.5, c='x', d=(1, 2), **e: int): pass")
    options = resolve_options("mine:make", set=["a=0", "b=-2", "c=[y,z]", "d=3,4,5"])
    assert options == {"a": 0, "b": -2, "c": "y,z", "d": (3, 4, 5)}


@pytest.mark.parametrize(
    ("edited_module", "is_imported"),
    [("lab.mine", True), ("lab.terms", True), ("constants", True), ("lab.other", False)],
)
def test_code_hash_covers_exactly_the_imported_modules(edited_module, is_imported, write_module):
    sources = {
        "lab.__init__": "",
        "lab.mine": "import numpy\nfrom . import terms\ndef make(): pass",
        "lab.terms": "def get_weight():\n    from constants import WEIGHT",
        "lab.other": "",
        "constants": "WEIGHT = 1",
    }

    def get_spec():
        return build_run_configs([CttaSettings(method="lab.mine:make")])[0][0].spec

    for name, source in sources.items():
        write_module(name, source)
    spec = get_spec()
    assert {path.stem for path in spec.source_files} == {"__init__", "mine", "terms", "constants"}
    write_module(edited_module, sources[edited_module] + "\nEDITED = True")
    assert (get_spec().code_hash != spec.code_hash) == is_imported
