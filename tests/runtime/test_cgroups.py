"""Memory limits, read from simulated /proc and cgroup filesystems."""

import types

import psutil
import pytest

from tecajax.runtime import cgroups, memory

HOST_MEMORY, PROCESS_RSS = 10_000, 10
V1_UNLIMITED = 2**63 - 4096
V2_MOUNT = "30 20 0:26 / {directory}/v2 rw shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "31 20 0:27 / {directory}/v1 rw - cgroup cgroup rw,memory"
CPU_MOUNT = "32 20 0:28 / {directory}/cpu rw - cgroup cgroup rw,cpu"

# Each case has /proc/self/cgroup, /proc/self/mountinfo, the cgroup files and the free bytes.
CASES = {
    "v2 container": ("0::/", [V2_MOUNT], {"v2/memory.max": 500}, 490),
    "v2 unlimited": ("0::/job", [V2_MOUNT], {"v2/job/memory.max": "max"}, HOST_MEMORY),
    "v2 limit on an ancestor": (
        "0::/job/step/task",
        [V2_MOUNT],
        {
            "v2/job/memory.max": 700,
            "v2/job/step/memory.max": 900,
            "v2/job/step/task/memory.max": "max",
            "v2/other_job/memory.max": 50,
        },
        690,
    ),
    "v2 usage includes other processes and excludes the page cache": (
        "0::/job/task",
        [V2_MOUNT],
        {"v2/job/memory.max": 700, "v2/job/memory.stat": "anon 300\nfile 350\nshmem 20"},
        380,
    ),
    "v2 usage over the limit": ("0::/", [V2_MOUNT], {"v2/memory.max": 5}, 0),
    "v1 beside v2": (
        "5:cpu:/other\n4:memory:/job/task\n0::/",
        [CPU_MOUNT, V1_MOUNT, V2_MOUNT],
        {"v1/job/memory.limit_in_bytes": 600, "v1/job/task/memory.limit_in_bytes": V1_UNLIMITED},
        590,
    ),
    "v1 mounted at the container's cgroup": (
        "4:memory:/docker/id/task",
        ["31 20 0:27 /docker/id {directory}/v1\\040memory ro - cgroup cgroup rw,memory"],
        {"v1 memory/task/memory.limit_in_bytes": 400},
        390,
    ),
    "v1 limit on an invisible ancestor": (
        "4:memory:/",
        [V1_MOUNT],
        {"v1/memory.stat": "rss 1\nhierarchical_memory_limit 800\ntotal_rss 100"},
        700,
    ),
    "no cgroups": (None, [], {}, HOST_MEMORY),
}


@pytest.mark.parametrize(("membership", "mounts", "files", "expected"), CASES.values(), ids=CASES)
def test_free_memory_respects_cgroup_limits(
    membership, mounts, files, expected, tmp_path, monkeypatch
):
    if membership:
        mountinfo = "\n".join(mounts).format(directory=str(tmp_path).replace(" ", "\\040"))
        files = files | {"proc/cgroup": membership, "proc/mountinfo": mountinfo}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(f"{content}\n".encode())
    usage = types.SimpleNamespace(available=HOST_MEMORY, free=0, rss=PROCESS_RSS)
    monkeypatch.setattr(cgroups, "PROCESS_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: usage)
    monkeypatch.setattr(psutil, "swap_memory", lambda: usage)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: usage)
    assert memory.get_free_memory() == expected
