"""Users' Gram matrices XX', which are the same in every round, computed once and kept."""

import numpy as np

from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import blocks, hosts
from fedjax_dp.engine.packing import Layout


class GramTables:
    """A table [users, slots, slots] for each shape of `layout` that fits in `room` bytes."""

    def __init__(self, users: ClientData, cap: int, layout: Layout, room: int) -> None:
        self._tables: dict[int, np.ndarray] = {}
        self._row = np.zeros(users.num_clients, np.int64)
        self._resampled = users.sizes > cap  # Their examples differ from round to round.
        own = hosts.own_users(np.arange(users.num_clients))
        shape_of = np.searchsorted([s.slots for s in layout], np.minimum(users.sizes[own], cap))
        for index, (lanes, slots) in enumerate(layout):
            of_shape = own[shape_of == index]
            if slots > users.x.shape[1] or not 0 < 4 * len(of_shape) * slots**2 <= room:
                continue
            table = self._tables[slots] = np.empty((len(of_shape), slots, slots), np.float32)
            room -= table.nbytes
            self._row[of_shape] = np.arange(len(of_shape))
            for start in range(0, len(of_shape), lanes):
                block = blocks.gather(users, of_shape[start : start + lanes], slots, cap, 0, 0)
                table[start : start + lanes] = gram_matrices(np.asarray(block.x))

    def attach(self, block: blocks.Block) -> blocks.Block:
        """Kept and fresh matrices must be equal to the bit.

        Whether a table fits depends on the other users, and unstable local SGD amplifies rounding.
        """
        _, _, slots, width = block.x.shape
        if slots > width:
            return block
        if (table := self._tables.get(slots)) is None:
            return block._replace(gram=gram_matrices(np.asarray(block.x)))
        grams = blocks.take(table, np.where(block.size > 0, self._row[block.user], 0))
        if (fresh := (block.size > 0) & self._resampled[block.user]).any():
            grams[fresh] = gram_matrices(np.asarray(block.x[fresh]))
        return block._replace(gram=grams)


def gram_matrices(x: np.ndarray) -> np.ndarray:
    """[..., n, d] -> [..., n, n], in float64 so that padding changes not even the last bit."""
    x = x.astype(np.float64)
    with np.errstate(over="ignore"):  # Such users are dropped in the round.
        return (x @ x.swapaxes(-1, -2)).astype(np.float32)
