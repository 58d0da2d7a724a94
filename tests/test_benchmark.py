import os
from pathlib import Path

import numpy as np
import pytest

import tecajax
from benchmarks.speed import __main__ as speed
from benchmarks.speed import compare
from benchmarks.speed.cases import CASES, SWEEP_LEARNING_RATES, Case, generate_random_images
from benchmarks.speed.processes import Measurement
from benchmarks.speed.tecajax_steps import make_step


def test_sweep_starts_from_one_model_and_adapts_at_each_learning_rate(tmp_path):
    tecajax.save_model(tmp_path / "demo.safetensors", tecajax.load_classifier("demo"))
    step = make_step(Case("demo", "tent", 4, kind="sweep"), tmp_path, "float32")
    images = generate_random_images(0, 4, 32, 32)

    before, after = step(0, images), step(1, images)

    assert before.shape == (len(SWEEP_LEARNING_RATES), 4, 10)
    np.testing.assert_allclose(before, np.broadcast_to(before[0], before.shape), atol=1e-5)
    assert (np.diff(np.abs(after - before).max((1, 2))) > 0).all()


@pytest.fixture
def started_jobs(monkeypatch):
    """Replaces the worker processes, and records the job of each."""
    jobs, seconds = [], {"eager": 6.0, "channels_last": 5.0, "compiled": 4.0, "float32": 2.0}

    def run_workers(directories, job, environment):
        jobs.extend([job] * len(directories))
        return {case: {"rate": 100.0, "operations": 50} for case in directories}

    def measure_workers(directories, variant, environment):
        jobs.extend([variant] * len(directories))
        return dict.fromkeys(
            directories, Measurement(seconds[variant], 9.0, 10**9, np.ones((1, 2)))
        )

    monkeypatch.setattr(compare, "run_workers", run_workers)
    monkeypatch.setattr(compare, "measure_workers", measure_workers)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return jobs


def test_quick_run_leaves_the_other_variants_empty(started_jobs, capsys):
    speed.main(["swin_tiny-tent-1", "--quick"])
    assert started_jobs == ["rate", "prepare", "eager", "float32"]
    assert capsys.readouterr().out.splitlines()[-3:-1] == [
        "| `swin_tiny-tent-1` | 6.00 |  | 2.00 | 3.00x |  |  |  | 1.0 | 1.0 |  |  | 25% |",
        "| Geometric mean | | | | 3.00x |  | |  | | | | | |",
    ]


def test_cache_directory_is_prepared_once(started_jobs, tmp_path, capsys):
    arguments = ["swin_tiny-tent-1", f"--cache-dir={tmp_path}"]
    speed.main(arguments)
    assert (
        "| 3.00x | 2.00x | 2.00 | 3.00x | 1.0 | 1.0 | 9.0 | 9.0 | 25% |" in capsys.readouterr().out
    )

    (tmp_path / "compilations").mkdir()
    speed.main(arguments)
    assert started_jobs.count("prepare") == 1
    assert "| 1.0 |  | 9.0 | 25% |" in capsys.readouterr().out


def test_list_prints_every_case_name(capsys):
    speed.main(["--list"])
    assert capsys.readouterr().out.split() == [case.name for case in CASES]


def test_unknown_case_is_rejected():
    with pytest.raises(SystemExit, match="No case is named resnet51"):
        speed.main(["resnet50-*", "--together=2", "resnet51", "--no-tf32", "--same-allocator"])


def test_corruptions_subcommand_receives_its_flags(monkeypatch):
    received = {}
    monkeypatch.setattr(speed, "compare_corruptions", received.update)
    speed.main(["corruptions", "--data-dir=photos", "--severity", "3"])
    assert received == {"data_dir": Path("photos"), "samples": 16, "severity": 3}
