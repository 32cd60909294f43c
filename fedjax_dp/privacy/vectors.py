"""Norms and weighted sums of users' vectors, in float32 at the highest matmul precision.

A vector is a tree of arrays and `LowRank` matrices. Here every leaf leads with an axis of users.
"""

import dataclasses

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import PyTree

_ROUNDOFF = 2.0**-24
_SHORTEST = 1e-15  # Rows count as at least this long, which covers underflow in XX'.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """Stands for the matrix x.T @ a, with x [n, d] and a [n, K], which is never formed.

    x must be finite, and `gram` must be x @ x.T in full float32 precision. Only the first `size`
    rows of a may differ from zero.
    """

    x: jax.Array
    a: jax.Array
    gram: jax.Array
    size: jax.Array


def norms(vectors: PyTree) -> jax.Array:
    """Computes the L2 norms [users]. One is not finite if its vector is not, or on overflow."""

    def squared(leaf: jax.Array | LowRank) -> jax.Array:
        if isinstance(leaf, LowRank):
            return jax.vmap(squared_norm_bound)(leaf)
        return jnp.square(leaf.astype(jnp.float32)).reshape(len(leaf), -1).sum(axis=1)

    squares = [squared(leaf) for leaf in jax.tree.leaves(vectors, _is_low_rank)]
    return jnp.sqrt(jnp.stack(squares).sum(axis=0))


def norm(vector: PyTree) -> jax.Array:
    """Computes the norm of one user's vector, whose leaves have no axis of users."""
    return norms(jax.tree.map(lambda leaf: leaf[None], vector))[0]


def scaled(vector: PyTree, factor: jax.Array | float) -> PyTree:
    def times(leaf: jax.Array | LowRank) -> jax.Array | LowRank:
        if isinstance(leaf, LowRank):
            return dataclasses.replace(leaf, a=factor * leaf.a)
        return factor * leaf

    return jax.tree.map(times, vector, is_leaf=_is_low_rank)


def weighted_sum(vectors: PyTree, weights: jax.Array) -> PyTree:
    """Sums over users, into a tree of arrays. A weight of zero removes even a NaN vector."""

    def total(leaf: jax.Array | LowRank) -> jax.Array:
        if isinstance(leaf, LowRank):
            return _low_rank_sum(leaf, weights)
        flat = jnp.where(weights[:, None] > 0, leaf.reshape(len(leaf), -1), 0).astype(jnp.float32)
        return jnp.matmul(weights, flat, precision="highest").reshape(leaf.shape[1:])

    return jax.tree.map(total, vectors, is_leaf=_is_low_rank)


def squared_norm_bound(matrix: LowRank) -> jax.Array:
    """Bounds |X'A|^2 from above despite rounding, for ordinary users to within about 0.1%.

    |X'A|^2 = sum(A * XX'A). Where rows nearly cancel, as near-duplicates with different labels do,
    float32 makes that far too small or negative. Nested sums of m terms in all are off by at most
    m x roundoff x the same sums of absolute values (Higham 2002, section 3.1), and those are at
    most |r'|A||^2 for the row lengths r. Twice that error is added; the second half covers the
    rounding in `_low_rank_sum`. Padding adds exact zeros, and is not counted.
    """
    n, d, classes = matrix.size, matrix.x.shape[1], matrix.a.shape[1]
    estimate = (matrix.a * jnp.matmul(matrix.gram, matrix.a, precision="highest")).sum(axis=0).sum()
    lengths = jnp.maximum(jnp.sqrt(jnp.diagonal(matrix.gram)), _SHORTEST)
    magnitude = jnp.square((lengths[:, None] * jnp.abs(matrix.a)).sum(axis=0)).sum()
    return jnp.maximum(estimate, 0) + 2 * (d + 3 * n + classes + 2) * _ROUNDOFF * magnitude


def _low_rank_sum(matrices: LowRank, weights: jax.Array) -> jax.Array:
    """Sums the matrices over their leading axis of users, as one matrix product."""
    weights = weights[:, None, None]
    a = jnp.where(weights > 0, weights * matrices.a, 0)
    return _product(a.reshape(-1, a.shape[-1]), matrices.x.reshape(-1, matrices.x.shape[-1])).T


@jax.custom_batching.custom_vmap
def _product(a: jax.Array, x: jax.Array) -> jax.Array:
    """Computes A'X. The barrier keeps XLA from making it X'A, three times as slow on a CPU."""
    product = jax.lax.dot_general(a, x, (((0,), (0,)), ((), ())), precision="highest")
    return jax.lax.optimization_barrier(product)


@_product.def_vmap
def _batched_product(
    size: int, batched: list[bool], a: jax.Array, x: jax.Array
) -> tuple[jax.Array, bool]:
    """Batches `_product` with A transposed first, or XLA's CPU compiler would abort."""
    a = jax.lax.optimization_barrier(a.swapaxes(-1, -2))
    return jnp.matmul(a, x, precision="highest"), True


def _is_low_rank(leaf: object) -> bool:
    return isinstance(leaf, LowRank)
