"""How examples reach the devices: loaded ahead by threads, and kept there if there is room.

How much room the examples need depends on all users. So where a row lies must not change a bit of
what is computed from it.
"""

import collections
import functools
import math
import os
import tempfile
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp import arrays, files
from fedjax_dp.aliases import Array, PyTree
from fedjax_dp.data.columns import Column
from fedjax_dp.engine import packing
from fedjax_dp.engine.hardware import AXIS, Hardware

Task = TypeVar("Task")
Result = TypeVar("Result")

_THREADS = min(8, os.cpu_count() or 1)
MOST_LOADED = _THREADS + 2  # Results that exist at once, with the one that the caller has.
_UPLOAD_SIZES = 8  # Uploads are padded to one of so many sizes, since each size is compiled.
_TABLE_SHARE = 1 / 2  # Of a device's memory.


def prefetch(
    load: Callable[[Task], Result], tasks: Iterable[Task]
) -> Generator[Result, None, None]:
    """Yields `map(load, tasks)` in order, with a bounded number of results loaded ahead."""
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="fedjax_dp_prefetch")
    try:
        for task in tasks:
            pending.append(pool.submit(load, task))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def row_bytes(columns: PyTree) -> int:
    """Counts the bytes in one row of a column, or of a tree of them."""
    return sum(row.nbytes for row in jax.tree.leaves(packing.take(columns, np.zeros(1, int))))


# Rows that the host hands to each call.


class Request(NamedTuple):
    """How one call gets its rows. Arrays lead with [devices].

    Attributes:
        missing: the rows to send first, or None.
        destinations: their places in the ring. One past its end marks padding.
        places: where the call then finds each of its rows. None if there is no ring.
    """

    missing: np.ndarray | None
    destinations: np.ndarray | None = None
    places: np.ndarray | None = None


class RowCache:
    """Keeps rows on an accelerator once they are sent, so that the host then sends only indices.

    Each device has a ring, in which the newest rows replace the oldest. If the whole split fits, a
    row is sent once in the run. If not, it stays for its user's later epochs. `request` and `fetch`
    must each see the calls in order, but `request` may be far ahead.
    """

    def __init__(self, columns: PyTree, hardware: Hardware, widest_call: int) -> None:
        self._hardware, self._columns = hardware, columns
        count = jax.tree.leaves(columns)[0].shape[0]
        fitting = hardware.row_cache_bytes // row_bytes(columns)
        self._length = min(fitting, count + widest_call) if fitting > widest_call else 0
        self._sent = np.zeros(len(hardware.devices), int)  # How many rows each device has got.
        # Each row's number among those sent to each device. Its place is that modulo the length.
        self._numbers = np.full((len(hardware.devices), count if self._length else 0), -1)
        self._ring: PyTree = None

    def request(self, rows: np.ndarray) -> Request:
        """Plans a call that needs `rows` [devices, ...] of the column."""
        if not self._length:
            return Request(rows)
        width, new = rows[0].size, []
        for device, (numbers, wanted) in enumerate(zip(self._numbers, rows, strict=True)):
            oldest_kept = max(0, self._sent[device] + width - self._length)  # Even after this call.
            new.append(np.unique(wanted[numbers[wanted] < oldest_kept]))
            numbers[new[-1]] = self._sent[device] + np.arange(len(new[-1]))
            self._sent[device] += len(new[-1])
        places = np.stack([n[r] % self._length for n, r in zip(self._numbers, rows, strict=True)])
        step = -(-width // _UPLOAD_SIZES)
        size = -(-max(map(len, new)) // step) * step
        if not size:
            return Request(None, None, places.astype(np.int32))
        missing = np.full((len(rows), size), rows.flat[0])
        destinations = np.full((len(rows), size), self._length, np.int32)
        for device, added in enumerate(new):
            missing[device, : len(added)] = added
            destinations[device, : len(added)] = self._numbers[device, added] % self._length
        return Request(missing, destinations, places.astype(np.int32))

    def fetch(self, request: Request, loaded: PyTree) -> PyTree:
        """Returns the call's rows on the devices, given the `loaded` ones that were missing."""
        if request.places is None:
            return self._hardware.send(loaded)
        create, store, gather = _programs(self._hardware.devices)
        if self._ring is None:
            one_row_each = packing.take(self._columns, np.zeros_like(self._sent))
            self._ring = create(self._length, one_row_each)
        if loaded is not None:
            self._ring = store(self._ring, request.destinations, loaded)
        return gather(self._ring, request.places)


@functools.cache
def _programs(devices: tuple[jax.Device, ...]) -> tuple[jax.stages.Wrapped, ...]:
    def create(length: int, row: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), row)

    def store(ring: PyTree, places: jax.Array, rows: PyTree) -> PyTree:
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), ring, rows)

    on_each = functools.partial(jax.pmap, axis_name=AXIS, devices=devices)
    return (
        on_each(create, static_broadcasted_argnums=0),
        on_each(store, donate_argnums=0),
        on_each(lambda ring, places: jax.tree.map(lambda leaf: leaf[places], ring)),
    )


# Tables from which a compiled program reads rows by itself.


def table_room(hardware: Hardware) -> int:
    """Counts the bytes that all tables together may take on a device."""
    sharing = len(hardware.devices) if hardware.is_cpu else 1  # A CPU's devices read one copy.
    return int(sharing * hardware.capacity * _TABLE_SHARE)


def computed(rows_at: Callable[[np.ndarray], Array], count: int, step: int, room: int) -> Column:
    """Computes `rows_at(range(count))` in calls of `step` rows, so `count` changes no rounding.

    A result of over `room` bytes is kept in a temporary file.
    """
    for start in range(0, count, step):
        part = np.asarray(rows_at(np.minimum(start + np.arange(step), count - 1)))
        if start == 0:
            result = _empty((count, *part.shape[1:]), part.dtype, room)
        result[start : start + step] = part[: count - start]
    return result


def _empty(shape: tuple[int, ...], dtype: np.dtype, room: int) -> np.ndarray:
    if math.prod(shape) * dtype.itemsize <= room:
        return arrays.aligned_empty(shape, dtype)
    with tempfile.TemporaryFile(dir=files.cache_dir("features")) as file:
        return np.memmap(file, dtype, "w+", shape=shape)
