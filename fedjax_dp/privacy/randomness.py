"""Every random draw of a run, as a pure function of its seed, a purpose and the round.

SHA-256 of those gives a key, so all bits of the seed count. Noise comes from ChaCha20 on the
device, and cohorts from SHAKE-256 on the host. Both withstand someone who sees much of their
output, which NumPy's and JAX's generators are not built to do. Shuffling and augmentation use
JAX's, since no guarantee rests on them.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from fedjax_dp.aliases import Array

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_DRAWS_PER_BLOCK = 8  # A block has 16 words, and a normal draw takes two.
# Blocks computed at once. A CPU's tile stays in its cache, and an accelerator's bounds the memory.
_CPU_TILE, _ACCELERATOR_TILE = 2**9, 2**20


def noise_key(seed: int, *context: object) -> np.ndarray:
    """Derives a key of 256 bits, as uint32 [8]."""
    text = json.dumps([seed, *context])
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4")


def key_data(seed: int, *context: object) -> np.ndarray:
    """Derives uint32 [2], which `as_key` turns into a key of JAX's on the device."""
    return noise_key(seed, *context)[:2]


def as_key(data: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")


def user_keys(data: Array, ids: Array) -> jax.Array:
    """Derives a key for each of `ids` [users] from a round's key `data`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(as_key(data), ids)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedKey:
    """Holds a `noise_key` that every device of a `pmap`'s `axis` has, to divide its draws."""

    key: Array
    axis: str = dataclasses.field(metadata={"static": True})


NoiseKey = Array | SharedKey


@functools.partial(jax.jit, static_argnums=(1, 2))
def gaussian(key: NoiseKey, count: int, dtype: np.dtype | type = np.float32) -> jax.Array:
    """Draws standard normal numbers [count] from a `noise_key`. They reach 9 deviations.

    `jax.random.normal` stops at 5.4 in float32. Past the end of the noise, an output proves that a
    user took part, and for a small z that happens far more often than delta allows.

    Draw i comes from words 2i and 2i + 1 of the key's stream, whatever the count and the device.
    So the devices that share a key each compute one part, and all get the same whole.
    """
    blocks = math.ceil(count / _DRAWS_PER_BLOCK)
    if not isinstance(key, SharedKey):
        return _draws(key, 0, blocks, dtype)[:count]
    share = math.ceil(blocks / jax.lax.axis_size(key.axis))
    part = _draws(key.key, share * jax.lax.axis_index(key.axis), share, dtype)
    return jax.lax.all_gather(part, key.axis, tiled=True)[:count]


def _draws(key: Array, first: Array | int, blocks: int, dtype: np.dtype | type) -> jax.Array:
    """Computes the normal draws [8 x blocks] of the stream's blocks from `first` on."""

    def tails(unroll: bool, numbers: jax.Array) -> jax.Array:
        words = chacha20(key, numbers, unroll)
        return tail_from_bits(words[0::2], words[1::2], dtype).T.ravel()

    def in_tiles(largest: int, unroll: bool) -> jax.Array:
        # XLA's CPU code for the inverse normal is far slower where it is fused with the cipher. So
        # each has a loop of its own, of at least two turns, or XLA would drop it.
        tiles = max(2, math.ceil(blocks / largest))
        size = math.ceil(blocks / tiles)
        numbers = jnp.uint32(first) + jnp.arange(tiles * size, dtype=jnp.uint32)
        tiled = jax.lax.map(functools.partial(tails, unroll), numbers.reshape(tiles, size))
        draws = jax.lax.map(gaussian_from_tail, tiled)
        return draws.ravel()[: blocks * _DRAWS_PER_BLOCK]

    return jax.lax.platform_dependent(
        cpu=lambda: in_tiles(_CPU_TILE, False), default=lambda: in_tiles(_ACCELERATOR_TILE, True)
    )


def tail_from_bits(high: Array, low: Array, dtype: np.dtype | type = np.float32) -> jax.Array:
    """Makes a sign of one bit, and a probability below 1/2 of 63. Floats are densest near zero."""
    tail = ((high >> 1).astype(dtype) + (low.astype(dtype) + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.where(high & 1, tail, -tail)


def gaussian_from_tail(tail: Array) -> jax.Array:
    return jnp.sign(tail) * jax.scipy.special.ndtri(jnp.abs(tail))


def chacha20(key: Array, numbers: Array, unroll: bool = False) -> jax.Array:
    """Computes blocks of the ChaCha20 stream (RFC 8439) with a nonce of zero.

    Args:
        key: uint32 [8].
        numbers: uint32 [blocks], the places of the blocks in the stream.
        unroll: whether to write the rounds out, which halves a GPU's time.

    Returns:
        Their words, as uint32 [16, blocks].
    """
    shared = jnp.concatenate([_CONSTANTS, key, np.zeros(4, np.uint32)])
    start = jnp.where(jnp.arange(16)[:, None] == 12, numbers, shared[:, None])

    def shifted(rows: list[jax.Array], direction: int) -> list[jax.Array]:
        """Turns the diagonals of the 4 x 4 state into its columns, or with -1 turns them back."""
        return [row[(np.arange(4) + direction * i) % 4] if i else row for i, row in enumerate(rows)]

    def double_round(_: int, rows: list[jax.Array]) -> list[jax.Array]:
        return shifted(_quarter_rounds(*shifted(_quarter_rounds(*rows), 1)), -1)

    rows = jax.lax.fori_loop(0, 10, double_round, jnp.split(start, 4), unroll=unroll)
    return start + jnp.concatenate(rows)


def _quarter_rounds(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> list[jax.Array]:
    """Mixes each column of the 4 x 4 state, whose rows are [4, blocks]."""

    def rotated(words: jax.Array, bits: int) -> jax.Array:
        return (words << bits) | (words >> (32 - bits))

    for d_bits, b_bits in ((16, 12), (8, 7)):
        a = a + b
        d = rotated(d ^ a, d_bits)
        c = c + d
        b = rotated(b ^ c, b_bits)
    return [a, b, c, d]


class Generator:
    """Draws on the host from SHAKE-256. Each call reads a stream of its own."""

    def __init__(self, key: bytes) -> None:
        self._key, self._calls = key, itertools.count()

    def _read(self, count: int) -> bytes:
        return hashlib.shake_256(self._key + next(self._calls).to_bytes(8, "little")).digest(count)

    def random(self, size: int) -> np.ndarray:
        """Draws uniformly from [0, 1), with 53 bits each."""
        return (np.frombuffer(self._read(8 * size), "<u8") >> 11) * 2.0**-53

    def integers(self, high: int) -> int:
        """Draws one of range(high). With 128 bits to spare, the remainder's bias is negligible."""
        return int.from_bytes(self._read(4 * (high.bit_length() // 32 + 5)), "little") % high

    def poisson(self, mean: float, size: int) -> np.ndarray:
        return np.maximum(stats.poisson.ppf(self.random(size), mean), 0).astype(int)

    def permutation(self, n: int) -> np.ndarray:
        return np.argsort(self.random(n), kind="stable")

    def subset(self, n: int, size: int) -> np.ndarray:
        """Draws `size` different numbers of range(n) in a random order, in time O(size)."""
        if 4 * size > n:
            return self.permutation(n)[:size]
        drawn = np.empty(0, int)
        while len(drawn) < size:  # Draw with replacement, and keep each number's first turn.
            more = np.frombuffer(self._read(8 * (size + size // 4 + 4)), "<u8") % np.uint64(n)
            drawn = np.concatenate([drawn, more.astype(int)])
            drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
        return drawn[:size]

    def heads(self, n: int, chance: float) -> np.ndarray:
        """Tosses n coins and returns the places of the heads, in time that follows their number.

        The gaps from one head to the next are geometric.
        """
        if chance >= 1:
            return np.arange(n)
        batch = int(n * chance + 5 * math.sqrt(n * chance)) + 5  # Nearly always enough.
        places = np.array([-1.0])
        while places[-1] < n:
            gaps = np.floor(np.log1p(-self.random(batch)) / math.log1p(-chance)) + 1
            places = np.append(places, places[-1] + gaps.cumsum())
        return places[1 : np.searchsorted(places, n)].astype(int)


def generator(seed: int, *context: object) -> Generator:
    """Makes the host's generator for one purpose."""
    return Generator(noise_key(seed, *context).tobytes())
