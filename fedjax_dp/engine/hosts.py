"""Several processes as one run, through `jax.distributed`. With one process, all of this is idle.

Process 0 leads: it alone touches the run folder, and tells the others what they need from it.
"""

import collections
import contextlib
import itertools
import json
import math
import operator
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

import jax
import numpy as np
from jax._src import distributed  # Its key-value store has no public name.
from jax.experimental import multihost_utils

from fedjax_dp.aliases import Json
from fedjax_dp.engine import slurm
from fedjax_dp.errors import InputError

T = TypeVar("T")

_PATIENCE_SECONDS = 30  # How long a process may be silent before the others give up.
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 3  # For a process to meet an error, or to save, before another's error ends it.
_CONNECTION_ERROR = re.compile("gloo|nccl|coordination service", re.IGNORECASE)
_PIECE = 2**20  # The most numbers of one array that go through a device at once.
_watches = itertools.count()


def connect(coordinator: str, num_processes: int, process_id: int) -> None:
    """Joins the other processes, unless there are none or the program has joined them already."""
    if not coordinator:
        return
    # Sharded autotuning waits until every process compiles the same program. Ours each have their
    # own shapes and caches, so it would wait for ever.
    default_xla_flag("xla_gpu_shard_autotuning", "false")
    if jax.distributed.is_initialized():
        return
    if coordinator == "auto":
        cluster: Json = {"local_device_ids": slurm.own_gpus(os.environ)}
    else:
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
        fix = " It needs a TPU pod, or processes from srun." if coordinator == "auto" else ""
        raise InputError(f"Cannot join engine.coordinator={coordinator}: {error}{fix}") from error


def default_xla_flag(name: str, value: str) -> None:
    """Sets a flag for XLA to read when it starts, unless the user has set it."""
    flags = os.environ.get("XLA_FLAGS", "")
    if name not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


def require_equal_devices(local: Sequence[jax.Device]) -> None:
    counts = collections.Counter(device.process_index for device in all_devices(local))
    if len(set(counts.values())) > 1:
        listed = ", ".join(str(counts[process]) for process in sorted(counts))
        raise InputError(f"The processes have {listed} devices. Give each the same number.")


def leads() -> bool:
    return jax.process_index() == 0


def owns(ids: np.ndarray) -> np.ndarray:
    """Marks the users of these `ids` whom this process trains.

    A user's process follows from its own id alone, since two hosts may round differently.
    """
    return ids % jax.process_count() == jax.process_index()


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
    tree = jax.tree.map(lambda leaf: np.array(leaf, order="C"), tree)
    flat = [leaf.reshape(-1) for leaf in jax.tree.leaves(tree)]
    for start in range(0, max(map(len, flat)), _PIECE):
        pieces = [leaf[start : start + _PIECE] for leaf in flat if len(leaf) > start]
        received = multihost_utils.broadcast_one_to_all(pieces)
        for piece, leaders in zip(pieces, received, strict=True):
            piece[:] = leaders
    return tree


def gather_rows(tree: T) -> list[T]:
    """The rows of all processes, in parts. Each passes arrays [rows, ...] with its own count."""
    leaves = jax.tree.leaves(tree)
    counts = multihost_utils.process_allgather(np.int32(len(leaves[0]))).tolist()
    widest = max(math.prod(leaf.shape[1:]) for leaf in leaves)
    step = max(1, min(1 << max(counts).bit_length(), _PIECE // widest))  # Each size is compiled.
    parts = []
    for start in range(0, max(counts), step):
        local = jax.tree.map(lambda a, i=start: np.resize(a[i:][:step], (step, *a.shape[1:])), tree)
        gathered = multihost_utils.process_allgather(local)
        for process, count in enumerate(counts):
            rows = process, slice(max(0, count - start))
            parts.append(jax.tree.map(operator.itemgetter(rows), gathered))
    return parts


@contextlib.contextmanager
def share_errors() -> Iterator[None]:
    """Raises one process's InputError in all of them. Nothing inside may talk to the others."""
    try:
        yield
    except InputError as error:
        _first_failure(_cause(error))
        raise
    if cause := _first_failure(""):
        raise InputError(cause)


def _first_failure(cause: str) -> str:
    """The cause that the first of the failed processes gives, or nothing."""
    if jax.process_count() == 1:
        return cause
    content = np.frombuffer(cause.encode(errors="replace"), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(content)))
    if not lengths.any():
        return ""
    first = np.flatnonzero(lengths)[0]
    texts = multihost_utils.process_allgather(np.resize(content, lengths[first]))
    return texts[first].tobytes().decode()


def _cause(error: BaseException) -> str:
    text = str(error) if isinstance(error, InputError | OSError) else repr(error)
    return f"Process {jax.process_index()} cannot go on: {' '.join(text.split())}"


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """If one process fails or is lost, each of the others ends with a line that says why.

    They wait in a collective, which no exception can interrupt, so a thread has to end them.
    """
    if jax.process_count() == 1:
        yield
        return
    store, folder = distributed.global_state.client, f"fedjax_dp/failures/{next(_watches)}/"
    assert store
    left = threading.Event()

    def watch() -> None:
        while not left.wait(_POLL_SECONDS):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # Process 0 is lost.
                if (failures := store.key_value_dir_get(folder)) and not left.wait(_GRACE_SECONDS):
                    _end(failures[0][1], in_order=True)

    threading.Thread(target=watch, name="fedjax_dp_watch", daemon=True).start()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, InputError | OSError) and _CONNECTION_ERROR.search(str(error)):
            cause = str(error).strip().partition("\n")[0]
            _end(f"Lost the connection to another process ({cause}). Run again to carry on.")
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            store.key_value_set(f"{folder}{jax.process_index()}", _cause(error))
        raise
    finally:
        left.set()


def _end(cause: str, in_order: bool = False) -> NoReturn:
    """Skips JAX's own exit, which waits for every process and aborts if one does not come."""
    print(f"fedjax-dp: error: {cause}", file=sys.stderr, flush=True)
    if in_order:
        with contextlib.suppress(RuntimeError):
            jax.distributed.shutdown()
    elif distributed.global_state.service:
        time.sleep(_GRACE_SECONDS)  # JAX aborts whichever process outlives the coordinator.
    os._exit(2)


def require_same(facts: Mapping[str, object]) -> None:
    """Processes that disagreed on the data or the settings would break the guarantee."""
    leaders = broadcast(facts)
    with share_errors():
        if differing := [key for key in facts if facts[key] != leaders.get(key)]:
            raise InputError(f"This process and process 0 differ in {', '.join(differing)}.")
