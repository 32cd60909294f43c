"""A user's order of examples and their random keys, which are the same under every executor.

The user's key is folded with 2 x epoch for the order, and with 2 x epoch + 1 for the examples.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array
from fedjax_dp.privacy import randomness

_USERS_AT_ONCE = 8


def shuffled(key: jax.Array, epoch: Array | int, size: Array | int, slots: int) -> jax.Array:
    """A random order of range(size), then the padding. The order does not depend on `slots`."""
    # Sorting one array is six times as fast as argsort, so each row rides in its rank's low bits.
    rows = jnp.arange(slots, dtype=jnp.uint32)
    low_bits = jnp.uint32(2**32 - 1) >> jax.lax.clz(jnp.uint32(size) | 1)
    with jax.threefry_partitionable(True):  # Or else a longer draw would begin differently.
        ranks = jax.random.bits(jax.random.fold_in(key, 2 * epoch), (slots,), jnp.uint32)
    ranked = jnp.where(rows < size, ranks & ~low_bits | rows, ~jnp.uint32(0))
    return jnp.where(rows < size, jnp.sort(ranked, stable=False) & low_bits, rows).astype(jnp.int32)


def example_keys(key: jax.Array, epoch: Array | int, rows: Array) -> jax.Array:
    """A key for each of the user's `rows`, for augmentation."""
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, 2 * epoch + 1), rows)


def on_host(
    round_key: np.ndarray, ids: np.ndarray, sizes: np.ndarray, epochs: int, cap: int
) -> Iterator[np.ndarray]:
    """Each user's `shuffled` orders [epochs, slots], for users of up to `cap` examples."""
    slots = min(cap, max(512, 1 << int(sizes.max(initial=1)).bit_length()))
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS names only an accelerator.
        host = None
    for start in range(0, len(ids), _USERS_AT_ONCE):
        some = [np.resize(array[start:], _USERS_AT_ONCE) for array in (ids, sizes.astype(np.int32))]
        with jax.default_device(host):
            yield from np.asarray(_orders(round_key, *some, epochs, slots))[: len(ids) - start]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _orders(round_key: Array, ids: Array, sizes: Array, epochs: int, slots: int) -> jax.Array:
    def user(key: jax.Array, size: Array) -> jax.Array:
        return jax.vmap(lambda epoch: shuffled(key, epoch, size, slots))(jnp.arange(epochs))

    return jax.vmap(user)(randomness.user_keys(round_key, ids), sizes)
