"""Groups rows into users, and says which users are held out.

Whether and how a user trains must not depend on the other users. So nothing here goes by a place
in the file: users are ordered and held out by their ids, and a user's rows by their content.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from fedjax_dp.data.store import ClientData, Split


def hashed(values: Iterable[bytes], key: bytes = b"") -> np.ndarray:
    """Hashes each value with `key`, to uint64 [values]."""
    digests = (hashlib.blake2b(value, digest_size=8, key=key).digest() for value in values)
    return np.frombuffer(b"".join(digests), "<u8")


def grouped(split: Split) -> ClientData:
    """Groups a split's rows by user, in the order of their ids or, without ids, of the file.

    A split that has no users keeps its rows, which nobody owns.
    """
    if split.client is None:
        ids, owner, rows = np.zeros(0, np.uint64), np.zeros(0, int), np.arange(split.x.shape[0])
    elif split.user_ids is None or split.row_keys is None:
        ids = np.arange(split.client.max() + 1, dtype=np.uint64)
        owner, rows = split.client, np.argsort(split.client, kind="stable")
    else:
        ids, place = np.unique(split.user_ids, return_inverse=True)
        owner = place[split.client]
        rows = np.lexsort((split.row_keys, owner))
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owner))])
    return ClientData(split.x, split.y, rows, offsets, ids, split.x_digest, split.silos)


def holdout_rank(ids: np.ndarray, seed: int) -> np.ndarray:
    """Gives each user's place [users] in the queue to be held out, by a keyed hash of its id.

    One user who comes or goes keeps the others' order. The training users then change by exactly
    one: that user, or else the one at the edge of the held-out users, who changes sides.
    """
    values = (user.to_bytes(8, "little") for user in ids.tolist())
    return np.argsort(np.argsort(hashed(values, key=seed.to_bytes(32, "little")), kind="stable"))
