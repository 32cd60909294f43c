"""Several processes as one run, through `jax.distributed`. With one process, all of this is idle.

Process 0 leads: it alone touches the run folder, and tells the others what they need from it.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from fedjax_dp.aliases import Json
from fedjax_dp.errors import InputError

T = TypeVar("T")

_PATIENCE_SECONDS = 30  # How long a process may be silent before the others give up.


def connect(coordinator: str, num_processes: int, process_id: int) -> None:
    """Joins the other processes, unless there are none or the program has joined them already."""
    if not coordinator or jax.distributed.is_initialized():
        return
    cluster: Json = {}
    if coordinator != "auto":
        cluster = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator,  # Or it would listen on every interface.
            "num_processes": num_processes,
            "process_id": process_id,
            "cluster_detection_method": "deactivate",
        }
    # JAX's own handler would swallow SIGTERM, and leave the run going.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=_PATIENCE_SECONDS,
            shutdown_timeout_seconds=_PATIENCE_SECONDS,
            **cluster,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Cannot join engine.coordinator={coordinator}: {error}") from error


def leads() -> bool:
    return jax.process_index() == 0


def own_users(cohort: np.ndarray, process: int | None = None) -> np.ndarray:
    """A user belongs to one process for the whole run, and no other trains on its examples."""
    process = jax.process_index() if process is None else process
    return cohort[cohort % jax.process_count() == process]


def all_devices(local: Sequence[jax.Device]) -> Sequence[jax.Device]:
    return local if jax.process_count() == 1 else jax.devices(local[0].platform)


def broadcast(value: T) -> T:
    """The leader's `value`, which JSON must be able to hold. The others' is ignored."""
    if jax.process_count() == 1:
        return value
    content = np.frombuffer(json.dumps(value).encode(), np.uint8)
    length = int(broadcast_arrays(np.array(len(content), np.int32)))
    return json.loads(broadcast_arrays(np.resize(content, length)).astype(np.uint8).tobytes())


def broadcast_arrays(tree: T) -> T:
    """The leader's arrays. The others pass arrays of the same shapes."""
    if jax.process_count() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(jax.device_get(tree))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An InputError in one process becomes one in all. Nothing inside may talk to the others."""
    try:
        yield
    except InputError:
        _failures(True)
        raise
    if failed := _failures(False):
        raise InputError(f"Process {failed[0]} cannot go on. Its output says why.")


def _failures(failed: bool) -> list[int]:
    if jax.process_count() == 1:
        return []
    return np.flatnonzero(multihost_utils.process_allgather(np.int32(failed))).tolist()


def require_same(facts: Mapping[str, object]) -> None:
    """Processes that disagreed on the data or the settings would break the guarantee."""
    leaders = broadcast(facts)
    with together():
        if differing := [key for key in facts if facts[key] != leaders.get(key)]:
            raise InputError(f"This process and process 0 differ in {', '.join(differing)}.")
