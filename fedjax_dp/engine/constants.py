"""What an algorithm needs of a user in every round, computed once on the host and kept."""

from collections.abc import Callable

import numpy as np

from fedjax_dp.engine import packing
from fedjax_dp.engine.blocks import Block, take

# Inputs [users, slots, ...] -> an array [users, ...], or None where that does not pay.
Precompute = Callable[[np.ndarray], np.ndarray | None]


class Constants:
    """A table for each block shape that fits in `room` bytes, with a row for each of `users`."""

    def __init__(
        self,
        compute: Precompute,
        gather: Callable[[np.ndarray, int], Block],
        users: np.ndarray,
        sizes: np.ndarray,
        layout: packing.Layout,
        room: int,
    ) -> None:
        self._compute = compute
        self._tables: dict[int, np.ndarray] = {}
        self._row = np.zeros(len(sizes), np.int64)
        shape_of = np.searchsorted([shape.slots for shape in layout], sizes[users])
        for index, (lanes, slots) in enumerate(layout):
            own = users[shape_of == index]
            first = compute(gather(own[:1], slots).x) if len(own) else None
            if first is None or len(own) * first.nbytes > room:
                continue
            table = self._tables[slots] = np.empty((len(own), *first.shape[1:]), first.dtype)
            room -= table.nbytes
            self._row[own] = np.arange(len(own))
            for start in range(0, len(own), lanes):
                table[start : start + lanes] = compute(gather(own[start : start + lanes], slots).x)

    def attach(self, block: Block, resampled: np.ndarray) -> Block:
        """`resampled` marks the lanes whose examples differ from round to round."""
        table = self._tables.get(block.x.shape[2])
        if table is None:
            return block
        values = take(table, np.where(block.size > 0, self._row[block.user], 0))
        if resampled.any():
            values[resampled] = self._compute(block.x[resampled])
        return block._replace(constant=values)
