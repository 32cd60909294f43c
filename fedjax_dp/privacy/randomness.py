"""Every random draw of a run, as a pure function of its seed, a purpose and the round.

The seed goes through SHA-256, so all of its bits count. `jax.random.key` would keep only 32.
"""

import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array


def _words(seed: int, *context: object) -> np.ndarray:
    text = json.dumps([seed, *context])
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4")


def generator(seed: int, *context: object) -> np.random.Generator:
    """For draws on the host."""
    return np.random.default_rng(_words(seed, *context))


def key_data(seed: int, *context: object) -> np.ndarray:
    """For draws on the device: uint32 [2], which `as_key` turns into a key there."""
    return _words(seed, *context)[:2]


def as_key(data: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")


def user_keys(data: Array, ids: Array) -> jax.Array:
    """A key for each of `ids` [users], from a round's key `data`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(as_key(data), ids)


def gaussian(key: Array, count: int) -> jax.Array:
    """Standard normal draws [count] that reach 9 standard deviations.

    `jax.random.normal` stops at 5.4 in float32. Past the end of the noise, an output proves that a
    user took part, and for a small z that happens far more often than delta allows.
    """
    return gaussian_from_bits(*jax.random.bits(key, (2, count), jnp.uint32))


def gaussian_from_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    """One bit is the sign, and 63 are a tail probability, for which floats are densest."""
    tail = ((high >> 1).astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.where(high & 1, 1, -1) * jax.scipy.special.ndtri(tail)
