"""`--help` and `--version`."""

import dataclasses
import importlib.metadata

import pytest

from tecajax.cli.help_text import describe_flags
from tecajax.cli.main import COMMANDS, main
from tecajax.data.datasets.registry import DATASETS
from tecajax.methods.registry import METHODS
from tecajax.networks.registry import get_trainable_architectures


@pytest.fixture
def read_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def read_output(name):
        with pytest.raises(SystemExit) as caught:
            main([name, "--unknown-flag", "--help"])
        assert caught.value.code == 0
        return " ".join(capsys.readouterr().out.split())

    return read_output


@pytest.mark.parametrize("name", COMMANDS)
def test_help_describes_every_flag_with_one_default(name, read_help):
    output, descriptions = read_help(name), describe_flags(COMMANDS[name])
    assert "None" not in output and "--runs" not in output
    for flag in COMMANDS[name].list_flags():
        description = " ".join(descriptions[flag.name].split())
        assert description in output and (flag.spec.is_positional or flag.spelling in output)
        assert description.count("Default:") <= 1, flag.name
        if flag.default is dataclasses.MISSING:
            assert description.endswith("Required.")
        elif type(flag.default) in (int, float, str):
            assert description.endswith(f"Default: {flag.default}.")


def test_overriding_field_inherits_the_docstring_but_not_the_default():
    ctta, tttflow = (describe_flags(COMMANDS[name])["task"] for name in ("ctta", "tttflow"))
    assert ctta.startswith("The stream order.")
    assert tttflow == ctta.replace("Default: standard.", "Default: episodic.")


def test_help_shows_boolean_defaults():
    assert describe_flags(COMMANDS["predict"])["teca"].endswith("Default: off.")
    assert describe_flags(COMMANDS["enhance"])["teca"].endswith("Default: on.")


def test_help_lists_the_data_sets_that_a_command_accepts(read_help, monkeypatch):
    monkeypatch.setitem(DATASETS, "new_dataset", DATASETS["demo"])
    ctta, corrupt, domainbed = map(read_help, ("ctta", "corrupt", "domainbed"))
    assert "new_dataset" in ctta and "imagenet_c" in ctta
    assert "new_dataset" in corrupt and "imagenet_c" not in corrupt
    assert "new_dataset" not in domainbed and "office_home" in domainbed


@pytest.mark.parametrize("name", ["predict", "ctta", "domainbed"])
def test_help_lists_the_registered_methods(name, read_help, monkeypatch):
    monkeypatch.setitem(METHODS, "new_method", METHODS["tent"])
    assert f"Choices: {', '.join(METHODS)}." in read_help(name)


def test_help_lists_the_trainable_architectures(read_help):
    assert f"Choices: {', '.join(get_trainable_architectures())}." in read_help("train-classifier")


def test_version_prints_the_installed_version(capsys):
    main(["--version"])
    assert capsys.readouterr().out == f"tecajax {importlib.metadata.version('tecajax')}\n"


def test_version_reports_a_missing_installation(capsys, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    main(["--version"])
    assert capsys.readouterr().out == "tecajax (not installed)\n"


def test_overview_lists_every_command(capsys):
    main([])
    names = [line.split()[0] for line in capsys.readouterr().out.split("\n\n")[1].splitlines()]
    assert names == [
        *("predict", "enhance", "ctta", "ptta", "domainbed", "tttflow", "report", "corrupt"),
        *("train-classifier", "train-enhancer", "train-flow"),
    ]
