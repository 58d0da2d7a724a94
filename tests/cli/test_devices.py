"""The commands on four simulated devices, and in two processes on loopback."""

import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import tecajax
from tecajax.cli.main import main
from tests import toy

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulates CPU devices")

# Neither 2 nor 4 divides the batch size, and the second host has no image of the last batch.
CTTA = "ctta --samples=23 --batch-size=7 --corruptions=fog"
# One method per kind of cross-host reduction. The library's tests shard every method's batches.
METHODS = (
    f"{CTTA} --method=input_adapt,eata,cotta,rotta,t3a,default --set fisher_images=10 "
    "--set views=2 --set confidence_threshold=1 --set update_every=8 --set capacity=10"
)
TRAIN = "train-classifier --dataset=demo --architecture=resnet8 --steps=2 --batch-size=7"

# Runs a command as one host. It logs each corrupted image, and fails on one if ./damage exists.
HOST_SCRIPT = """
import itertools, os, sys
from tecajax import InputError
from tecajax.cli.main import main
from tecajax.data.corruptions import Corruptor

reads = itertools.count()

def log_and_corrupt(self, image, corruption, severity, name, call=Corruptor.__call__):
    sys.stdout.write(f"read {name}\\n")
    if os.path.exists("damage") and next(reads) == 10:
        raise InputError(f"{name} is damaged.")
    return call(self, image, corruption, severity, name)

Corruptor.__call__ = log_and_corrupt
main(sys.argv[1:])
"""


def run_on_two_hosts(*commands):
    """Returns each exit code and log. Separate working directories simulate unshared disks."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    processes = []
    for index, command in enumerate(commands):
        Path(f"host{index}").mkdir(exist_ok=True)
        flags = f"{command} --hosts=2 --host-index={index} --coordinator={address} --output=out"
        with Path(f"{index}.log").open("w") as log:
            arguments = [sys.executable, "-c", HOST_SCRIPT, *flags.split()]
            options = {"cwd": f"host{index}", "env": environment, "stdout": log, "stderr": log}
            processes.append(subprocess.Popen(arguments, **options))
    try:
        return [(p.wait(400), Path(f"{i}.log").read_text()) for i, p in enumerate(processes)]
    finally:
        for process in processes:
            process.kill()


def assert_same_predictions(directory, reference):
    def read_scores(path):
        with path.open() as file:
            return [[float(cell) for cell in row[3:]] for row in list(csv.reader(file))[1:]]

    paths = sorted(Path(reference).glob("predictions-*.csv"))
    assert paths
    for path in paths:
        np.testing.assert_allclose(
            read_scores(Path(directory, path.name)), read_scores(path), atol=1e-3, err_msg=path.name
        )


def assert_same_weights(directory, reference):
    toy.assert_close(*(tecajax.load_classifier(name).variables for name in (directory, reference)))


def test_predictions_match_on_one_and_two_hosts(run_benchmark, tiny_model_path):
    run_benchmark(command := f"{METHODS} --model={tiny_model_path}", "single")
    for exit_code, log in run_on_two_hosts(command, command):
        assert exit_code == 0, log
    assert_same_predictions("host0/out", "single")
    run = json.loads(Path("host0/out/results.json").read_text())["runs"][0]
    assert (run["devices"]["count"], run["devices"]["hosts"]) == (2, 2)
    assert not list(Path("host1").iterdir())


def test_hosts_read_only_their_shard_and_resume_together(tiny_model_path):
    command = f"{CTTA} --method=source --samples=21 --model={tiny_model_path}"
    first, resumed = run_on_two_hosts(command, command), run_on_two_hosts(command, command)
    assert all(exit_code == 0 and "Keeping 1 finished" in log for exit_code, log in resumed)
    # Both times, each host reads a few images for the data's fingerprint.
    pairs = zip(first, resumed, strict=True)
    assert [a.count("read ") - b.count("read ") for (_, a), (_, b) in pairs] == [12, 9]


def test_hosts_with_different_settings_exit_with_an_error():
    for exit_code, log in run_on_two_hosts(
        f"{CTTA} --method=tent", f"{CTTA} --method=tent --seed=1"
    ):
        assert exit_code == 2 and "Traceback" not in log
        assert "seed is 0 on host 0, and 1 on host 1" in log
    assert not list(Path("host0").iterdir())


def test_input_error_on_one_host_terminates_both(tiny_model_path):
    command = f"{CTTA} --method=bn_adapt --model={tiny_model_path}"
    Path("host1/damage").mkdir(parents=True)
    (first, first_log), (second, second_log) = run_on_two_hosts(command, command)
    assert (first, second) == (1, 2) and "Traceback" not in first_log + second_log
    assert "Another host stopped" in first_log and "is damaged" in second_log


def test_predictions_match_on_one_and_four_devices(run_benchmark, use_all_devices):
    command = f"{CTTA} --method=eata --teca --set fisher_images=10"
    run_benchmark(command, "single")
    use_all_devices()
    assert run_benchmark(command, "four")[0]["devices"]["count"] == 4
    assert_same_predictions("four", "single")


def test_trained_weights_do_not_depend_on_device_or_host_count(use_all_devices):
    main([*TRAIN.split(), "--output=single"])
    use_all_devices()
    main([*TRAIN.split(), "--output=four"])
    assert_same_weights("four", "single")
    for exit_code, log in run_on_two_hosts(TRAIN, TRAIN):
        assert exit_code == 0, log
    assert_same_weights("host0/out", "single")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host-index=1", "need --hosts"),
        ("--hosts=2 --host-index=2", "give 0 to 1"),
        ("--hosts=2 --host-index=0 --coordinator=127.0.0.1", "has no port"),
    ],
)
def test_invalid_host_flags_are_rejected(get_error_line, flags, cause):
    assert cause in get_error_line(f"ctta {flags}")
