"""`--hosts` under a job scheduler: the visible GPUs, and termination."""

import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src import clusters, distributed

from tecajax.cli.hosts import HostFlags

SLURM = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NTASKS": "8",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "1",
}
OPEN_MPI = {
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1",
    "OMPI_COMM_WORLD_SIZE": "8",
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
}
JOIN_AND_SLEEP = """
import sys, time
from tecajax.cli.hosts import HostFlags

HostFlags(hosts=2, host_index=int(sys.argv[1]), coordinator=sys.argv[2]).join_hosts()
print("joined", flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x8)"}, None),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_LOCALID": "3"}, "3"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1(x2)", "SLURM_NODEID": "2"}, "0"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1(x2)", "SLURM_NODEID": "3"}, None),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x8)", "JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, None),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1"}, "0"),
    ],
)
def test_gpus_are_restricted_only_on_a_shared_node(environment, expected, monkeypatch):
    """Runs JAX's own detection of both schedulers, with no connection and no other detector."""
    settings = {}
    detectors = [clusters.OmpiCluster, clusters.SlurmCluster]
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", detectors)
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", (state := distributed.State()).initialize)
    with mock.patch.dict(os.environ, environment, clear=True):
        HostFlags(hosts=8).join_hosts()
    assert state.process_id == 1
    assert settings.get("jax_cuda_visible_devices") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_terminates_a_host():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    # With every argument explicit, JAX runs no cluster detection.
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    environment |= {"JAX_LOCAL_DEVICE_IDS": "0"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", JOIN_AND_SLEEP, str(index), address],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        assert [process.stdout.readline() for process in processes] == ["joined\n"] * 2
        for process in reversed(processes):  # The coordinator's exit would abort the other host.
            process.terminate()
            assert process.wait(timeout=10) == -signal.SIGTERM
    finally:
        for process in processes:
            process.kill()
            process.communicate()
