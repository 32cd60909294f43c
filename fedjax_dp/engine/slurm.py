"""Which GPUs Slurm has given to this process. Left to itself, JAX would take only one."""

import re
from collections.abc import Mapping

from fedjax_dp.errors import InputError


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Places in $CUDA_VISIBLE_DEVICES. None outside `srun`, or where the user has chosen."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    in_step = "SLURM_STEP_TASKS_PER_NODE" in environment
    if not visible or not in_step or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    gpus, tasks = len(visible.split(",")), _tasks_on_this_node(environment)
    # With --gpus-per-task or --gpu-bind, a task sees only its own. Otherwise it sees the node's.
    if gpus == _gpus_per_task(environment) or gpus < int(environment.get("SLURM_GPUS_ON_NODE", 0)):
        return list(range(gpus))
    if gpus % tasks:
        raise InputError(
            f"{tasks} tasks on this node cannot share its {gpus} GPUs equally. Pass "
            "--ntasks-per-node=1 or --gpus-per-task to srun."
        )
    first = int(environment["SLURM_LOCALID"]) * gpus // tasks
    return list(range(first, first + gpus // tasks))


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """From a list such as 2(x3),1, which stands for 2,2,2,1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(environment["SLURM_NODEID"])]


def _gpus_per_task(environment: Mapping[str, str]) -> int:
    """From values such as 2, a100:2 or cpu=8,gres/gpu:a100=2. 0 if none was asked for."""
    resources = environment.get("SLURM_TRES_PER_TASK", "").split(",")
    wanted = [environment.get("SLURM_GPUS_PER_TASK", ""), *(r for r in resources if "gpu" in r)]
    return next((int(count[0]) for text in wanted if (count := re.search(r"\d+$", text))), 0)
