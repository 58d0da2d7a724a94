"""Experiment files with several groups of runs."""

import re
from pathlib import Path

import pytest

from tecajax.cli.main import COMMANDS
from tecajax.cli.parser import parse_command
from tecajax.data.corruptions import Corruptor
from tecajax.evaluation import runner
from tecajax.evaluation.run_config import build_run_configs
from tecajax.methods.presets import IMAGENET
from tecajax.networks.classifiers.vit import ViT
from tecajax.reporting.paper import read_published_rows
from tests.files import read_prediction_rows, write_tiny_model

CONFIGS = Path(__file__).parents[2] / "configs"
TWO_GROUPS = """
corruptions = ["fog", "snow"]
[[runs]]
method = ["source", "bn_adapt"]
[[runs]]
method = "bn_adapt"
teca = true
set = { fbns = true }
"""


def parse_experiment_file(path):
    command = re.search(rf"tecajax ([\w-]+) --config=configs/{path.name}", path.read_text())[1]
    return parse_command(COMMANDS[command], [f"--config={path}", "--output=o"])


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.name)
def test_bundled_experiment_file_is_valid_for_its_command(path):
    settings = parse_experiment_file(path)
    assert settings.config == path
    if hasattr(settings, "runs"):
        for run_configs in build_run_configs(settings.runs or [settings]):
            for run_config in run_configs:
                assert run_config.make_method(run_config.resolve_options(IMAGENET, None, 64), {})
    if path.name.startswith(("table", "figure")):
        assert "# Cost: " in path.read_text()


@pytest.mark.parametrize("number", range(2, 10))
def test_table_file_states_and_runs_every_published_result(number):
    path = CONFIGS / f"table{number}.toml"
    numeral = ["II", "III", "IV", "V", "VI", "VII", "VIII", "IX"][number - 2]
    groups, run_keys = parse_experiment_file(path).runs, set()
    for group, run_configs in zip(groups, build_run_configs(groups), strict=True):
        for run_config in run_configs:
            switches = [
                f"{k}={str(v).lower()}" for k, v in run_config.switches.items() if run_config.teca
            ]
            classifier_family = "ViT" if "deit" in (group.enhancer or "") else "ResNet"
            variant = (
                run_config.method,
                str(int(run_config.teca)),
                "".join(switches),
                classifier_family * run_config.uses_enhancer,
            )
            run_keys.add((group.to_record()["task"], group.dataset, group.model, *variant))
    rows = {key: row for key, row in read_published_rows().items() if row.table == numeral}
    # With no BatchNorm in the classifier, FBNS is on by default.
    assert {(*key[:5], key[5].removeprefix("fbns=true"), key[6]) for key in rows} <= run_keys
    assert len(rows) >= 4 and all(str(row.mean) in path.read_text() for row in rows.values())


def test_groups_share_corrupted_images_and_write_a_report(run_ctta, monkeypatch, capsys):
    calls, corrupt = [], Corruptor.__call__
    monkeypatch.setattr(Corruptor, "__call__", lambda *a: calls.append(a[2:]) or corrupt(*a))
    Path("c.toml").write_text(TWO_GROUPS)
    runs = run_ctta("--config=c.toml")
    assert [run["teca"] for run in runs] == [False, False, True] and runs[2]["options"]["fbns"]
    assert len(calls) == 2 * 24 + 2 * 8  # Each image once, and eight for each group's fingerprint.
    assert re.search(r"BN Adapt\+TECA \(fbns=true\) .*±.*±", capsys.readouterr().out)
    assert Path("out/report/report.html").exists()
    (single,) = run_ctta("--corruptions=fog,snow --method=bn_adapt", "single")
    assert read_prediction_rows(single, "single") == read_prediction_rows(runs[1])


def test_flags_override_every_group(run_ctta, get_error_line):
    Path("c.toml").write_text("[[runs]]\nseverity = 1\n[[runs]]\nseverity = 2")
    flags = "--config=c.toml --method=source --corruptions=fog"
    assert len(run_ctta(f"{flags} --severity=3", "one")) == 1
    assert len(run_ctta(flags)) == 2 and Path("out/report/figure-0-severity.png").exists()
    Path("c.toml").write_text("[[runs]]\nseverity = 1\n[[runs]]\nseverity = 4")
    message = get_error_line(f"ctta --samples=24 --batch-size=16 --output=out {flags}")
    assert "severity in [[runs]] 2 is 2, not 4" in message


def test_invalid_last_run_is_rejected_before_the_first_run(get_error_line):
    write_tiny_model(Path("vit.safetensors"), ViT(8, 2, 8, 1, image_size=32, num_classes=10))
    command = "ctta --model=vit.safetensors --method=source,bn_adapt --output=out"
    assert "vit.safetensors has no BatchNorm" in get_error_line(command)
    assert not Path("out").exists()


@pytest.mark.parametrize("steps", [2, 3])
def test_interrupted_run_resumes_from_its_checkpoint(steps, run_ctta, monkeypatch, tiny_model_path):
    """Two steps end the first episode, and three stop within the second."""
    options = "--set=capacity=8 --set=update_every=8 --set=ema_decay=0.5"
    flags = f"--method=rotta --task=episodic --corruptions=fog,snow {options}"
    flags += f" --model={tiny_model_path}"
    (uninterrupted,) = run_ctta(flags, "uninterrupted")

    calls, adapt_step = [], runner.adapt_step

    def step_or_interrupt(*arguments):
        calls.append(None)
        if len(calls) == steps + 1:
            raise KeyboardInterrupt
        return adapt_step(*arguments)

    monkeypatch.setattr(runner, "adapt_step", step_or_interrupt)
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(SystemExit):
        run_ctta(flags)
    (resumed,) = run_ctta(flags)
    assert len(calls) == 4 + 1 and not list(Path("out").glob("progress*"))
    assert read_prediction_rows(resumed) == read_prediction_rows(uninterrupted, "uninterrupted")
    assert resumed["segments"] == uninterrupted["segments"]
