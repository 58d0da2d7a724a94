"""The flags that distribute a command over several hosts."""

import dataclasses
import os
import re
from typing import Annotated

import jax

from tecajax.errors import InputError, summarize_error
from tecajax.evaluation.settings import FlagSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostFlags:
    """The flags of a command that can run as several processes."""

    hosts: int = 1
    """The number of processes. Start the same command on each host; host 0 writes the output."""
    host_index: Annotated[int | None, FlagSpec(allows_zero=True)] = None
    """The index of this process, from 0. Default: detected under Slurm or Open MPI, or on a TPU
    pod."""
    coordinator: str | None = None
    """The ADDRESS:PORT of host 0. Default: detected together with --host-index."""

    def join_hosts(self) -> None:
        """Initialises JAX's distributed runtime. Call it before any use of a device."""
        if self.hosts == 1:
            if self.host_index or self.coordinator:
                raise InputError("--host-index and --coordinator need --hosts: give their number.")
            return
        if (self.host_index or 0) >= self.hosts:
            raise InputError(
                f"--host-index={self.host_index} is out of range: give 0 to {self.hosts - 1}."
            )
        if self.coordinator and not self.coordinator.rpartition(":")[2].isdigit():
            raise InputError(f"--coordinator={self.coordinator} has no port: give ADDRESS:PORT.")
        # The preemption service catches SIGTERM and leaves the process running.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                self.coordinator, self.hosts, self.host_index, _select_local_device_ids()
            )
        except ValueError as error:
            raise InputError(
                f"JAX found no cluster ({summarize_error(error)}): "
                "give --host-index and --coordinator."
            ) from error


def _select_local_device_ids() -> list[int] | None:
    """Returns [], which leaves every GPU visible, unless the node's GPUs are to be divided.

    For `None`, JAX reads JAX_LOCAL_DEVICE_IDS, or else assigns one GPU by the local rank.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or _count_local_processes() > 1:
        return None
    return []


def _count_local_processes() -> int:
    """Counts the processes that Open MPI or Slurm's `srun` started on this node."""
    if local_size := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(local_size)
    # "2(x3),1" means two tasks on each of three nodes, and one task on the fourth.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    node_index = int(os.environ.get("SLURM_NODEID", 0))
    return task_counts[node_index] if node_index < len(task_counts) else 1


def exit_if_distributed(exit_code: int) -> None:
    """Skips JAX's shutdown barrier, which blocks for minutes if other hosts are in a collective."""
    if jax.distributed.is_initialized():
        os._exit(exit_code)
