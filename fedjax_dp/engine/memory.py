"""How much memory there is and how much is used, and the blocks that fit in it."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

from fedjax_dp.engine.packing import Limits

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LANE_COPIES = 4  # Of the trainable tensors in a lane: delta, parameters, gradient and scratch.
_PROBE_ROWS = 13  # No layer is this wide, so arrays with this leading axis are activations.


def capacity(devices: list[Any]) -> int:
    """The bytes that each device may use.

    It is not what is free at the moment, which would let other programs change a run's rounding.
    """
    if stats := devices[0].memory_stats():
        return int(stats["bytes_limit"])
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // len(devices)


def peak_bytes(device: Any) -> int:
    """Of an accelerator's memory, or of this process's resident memory."""
    if stats := device.memory_stats():
        return int(stats["peak_bytes_in_use"])
    if sys.platform == "linux":  # getrusage would include the parent's peak.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return int(psutil.Process().memory_info().rss)


def activation_bytes(
    apply: Callable[..., Any], frozen: Any, params: Any, row: tuple[int, ...]
) -> int:
    """What the backward pass keeps for each example of the shape `row`. Nothing is compiled."""

    def kept(frozen: Any, params: Any, x: jax.Array) -> Any:
        return jax.vjp(lambda params: apply(frozen, params, x), params)[1]

    x = jax.ShapeDtypeStruct((_PROBE_ROWS, *row), "float32")
    leaves = [x, *jax.tree.leaves(jax.eval_shape(kept, frozen, params, x))]
    batched = [leaf for leaf in leaves if leaf.shape[:1] == (_PROBE_ROWS,)]
    return sum(leaf.size * leaf.dtype.itemsize for leaf in batched) // _PROBE_ROWS


def limits(memory: int, frozen: Any, params: Any, example_bytes: int, useful: Limits) -> Limits:
    """As much of `useful` as fits: a quarter of the room for lanes, and one for activations."""
    frozen_bytes, params_bytes = (
        sum(x.nbytes for x in jax.tree.leaves(t)) for t in (frozen, params)
    )
    quarter = (memory - frozen_bytes) // 4
    users = quarter // max(1, _LANE_COPIES * params_bytes)
    examples = quarter // max(1, example_bytes)
    return Limits(max(1, min(useful.users, users)), max(1, min(useful.examples, examples)))
