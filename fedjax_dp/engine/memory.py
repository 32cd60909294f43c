"""How large a block fits in a device's memory, and what happens if it does not after all.

Lanes and activations each get a quarter, and so do the examples that stay on the device. The inputs
of the blocks in flight get an eighth, and the rest is for what the estimates miss.
"""

import gc
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

import jax

from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import feeding
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Layout, Limits, Shape
from fedjax_dp.errors import InputError, log

T = TypeVar("T")
Size = TypeVar("Size")

CALLS_IN_FLIGHT = 2
_SMALL_BLOCK_BYTES = 2**20  # Inputs of this size are never worth dividing.
_LANE_COPIES = 4  # A lane holds the trained tensors as delta, parameters, gradient and scratch.
# On a device, a user's state goes in and comes out in each of two calls. On the host, the table, a
# round's changes and a checkpoint's copies peak at 3.5 times the table's size.
_STATE_COPIES = 4
_PROBE_ROWS = 13  # No layer is this wide, so arrays with this leading axis are activations.
_MOST_MAPS = 30_000  # Linux allows a process 65,530.
_MOST_KEPT_BYTES = 2**25


def release_old_programs() -> None:
    """Empties JAX's caches, if earlier runs have left much in them.

    `pmap` keeps every program that it has compiled, and with it that run's weights and features.
    A run's programs also take hundreds of memory maps, and XLA crashes when those run out.
    """
    maps = Path("/proc/self/maps")
    many_maps = maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MAPS
    if many_maps or sum(array.nbytes for array in jax.live_arrays()) > _MOST_KEPT_BYTES:
        jax.clear_caches()
        gc.collect()


def activation_bytes(
    apply: Callable[..., jax.Array], frozen: Params, params: Params, row: tuple[int, ...]
) -> int:
    """What the backward pass keeps for each example of the shape `row`. Nothing is compiled."""

    def kept(frozen: Params, params: Params, x: jax.Array) -> PyTree:
        return jax.vjp(lambda params: apply(frozen, params, x), params)[1]

    x = jax.ShapeDtypeStruct((_PROBE_ROWS, *row), "float32")
    leaves = [x, *jax.tree.leaves(jax.eval_shape(kept, frozen, params, x))]
    return bytes_of([leaf for leaf in leaves if leaf.shape[:1] == (_PROBE_ROWS,)]) // _PROBE_ROWS


def bytes_of(tree: PyTree) -> int:
    """Counts the bytes of a tree of arrays, or of their shapes and types."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def limits(
    memory: int, frozen: Params, params: Params, example_bytes: int, useful: Limits
) -> Limits:
    """As much of `useful` as fits: a quarter of the room for lanes, and one for activations."""
    quarter = (memory - bytes_of(frozen)) // 4
    users = quarter // max(1, _LANE_COPIES * bytes_of(params))
    examples = quarter // max(1, example_bytes)
    users, examples = min(useful.users, users), min(useful.examples, examples)
    return useful._replace(users=max(1, users), examples=max(1, examples))


def with_room_for_inputs(layout: Layout, users: ClientData, hardware: Hardware) -> Layout:
    """With fewer lanes where waiting blocks would take over an eighth of a device or the host.

    A block holds all of its users' examples, which can be many times those of one local step.
    """
    on_device = hardware.capacity // (CALLS_IN_FLIGHT + 1)  # One more is being sent.
    on_host = hardware.host_capacity // feeding.MOST_LOADED
    block_bytes = max(_SMALL_BLOCK_BYTES, min(on_device, on_host) // 8)
    rows = block_bytes // feeding.row_bytes(users.x)
    return tuple(Shape(max(1, min(lanes, rows // slots)), slots) for lanes, slots in layout)


def lanes_for_states(state_bytes: int, hardware: Hardware) -> int:
    """Counts the users whose states, of `state_bytes` each, fit in an eighth of a device."""
    return max(1, hardware.capacity // 8 // (_STATE_COPIES * max(1, state_bytes)))


def require_room_for_states(state_bytes: int, users: int, hardware: Hardware) -> None:
    """Refuses users' states that the host cannot hold."""
    needed = _STATE_COPIES * users * state_bytes
    memory = hardware.host_capacity * len(hardware.devices)
    if needed > memory:
        raise InputError(
            f"Each of {users:,} users keeps {state_bytes:,} bytes between rounds. With room to "
            f"save them, that takes {needed / 1e9:,.1f} GB, and the host has "
            f"{memory / 1e9:,.1f} GB. Train fewer parameters (model.tune), have users keep less, "
            "or use a host with more memory."
        )


def halving(
    attempt: Callable[[Size], Iterator[T]], size: Size, halved: Callable[[Size], Size]
) -> Generator[T, None, None]:
    """Yields from `attempt(size)`, and whenever memory runs out, from one at the `halved` size.

    Each attempt must go on where the last one stopped. A size that stays the same is an InputError.
    """
    while True:
        try:
            yield from attempt(size)
            return
        except (RuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # XLA has no class for this error.
                raise
            if halved(size) == size:
                cause = str(error).strip().partition("\n")[0]
                raise InputError(
                    f"A device ran out of memory ({cause}). Lower engine.block_size, "
                    "client.batch_size, client.max_examples or model.image_size, or set "
                    "engine.remat=true."
                ) from error
        log.warning("A device ran out of memory. Trying again with half as much at a time.")
        size = halved(size)
