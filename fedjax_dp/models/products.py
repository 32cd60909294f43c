"""The product of activations and a layer's kernel, in the form that suits the hardware.

A product computes in its kernel's type. A GPU or TPU takes it as written. On a CPU, XLA uses the
bfloat16 units (such as AMX) only for a bare [M, K] @ [K, N] with a float32 result. A cast fused
into it, or the transposed kernel of a backward pass, makes it several times slower. So the CPU's
form keeps the product apart with barriers, and holds a frozen kernel in both layouts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

PREPARED = "prepared"  # The Flax collection that holds transposed copies of frozen kernels.

# The gradients that are written by hand allow one backward pass and nothing else. A model that is
# called inside `with PLAIN(True)` does without them, so JAX can take any derivative of it.
PLAIN = jax.make_user_context(False)

_Arrays = tuple[jax.Array, ...]


class Form(NamedTuple):
    """How a network takes its products: in which type, and whether in the CPU's way."""

    dtype: DTypeLike = jnp.float32
    on_cpu: bool = False

    @property
    def result_type(self) -> DTypeLike:
        """The type of what `product` returns."""
        return jnp.float32 if self.on_cpu else self.dtype


def product(
    x: jax.Array, matrix: jax.Array, on_cpu: bool, transposed: jax.Array | None = None
) -> jax.Array:
    """Multiplies [..., K] by [K, N], or [..., M, K] by a stack [..., K, N].

    Args:
        x: the activations. They are rounded to the matrix's type.
        matrix: float32 or bfloat16.
        on_cpu: whether to take the CPU's form.
        transposed: a frozen matrix's copy [N, K], for the gradient. The matrix then gets none.

    Returns:
        [..., N]: float32 on a CPU, and otherwise of the matrix's type.
    """
    if not on_cpu or matrix.dtype == jnp.float32:
        return x.astype(matrix.dtype) @ matrix
    if transposed is None or PLAIN.value:
        return _bare_product(x, matrix)
    return _frozen_product(x.astype(jnp.float32), matrix, transposed)


def _bare_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    x = jax.lax.optimization_barrier(x.astype(matrix.dtype))
    return jax.lax.optimization_barrier(jnp.matmul(x, matrix, preferred_element_type=jnp.float32))


@jax.custom_vjp
def _frozen_product(x: jax.Array, matrix: jax.Array, transposed: jax.Array) -> jax.Array:
    return _bare_product(x, matrix)


_frozen_product.defvjp(
    lambda x, matrix, transposed: (_bare_product(x, matrix), transposed),
    lambda transposed, cotangent: (_bare_product(cotangent, transposed), None, None),
)


def as_rows(x: jax.Array) -> jax.Array:
    """Reshapes [..., K] to [M, K], and has XLA write that to memory before it is used."""
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]))


def written_transpose(x: jax.Array) -> jax.Array:
    """Swaps the last two axes in memory. Folded into a CPU's product, that would slow it down."""
    return jax.lax.optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)


@jax.custom_vjp
def low_rank_product(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies [..., K] by [K, rank] and then by [rank, N].

    JAX's gradient would transpose the wide activations. This one transposes the narrow ones.
    """
    return (x @ a) @ b


def _low_rank_forward(x: jax.Array, a: jax.Array, b: jax.Array) -> tuple[jax.Array, _Arrays]:
    narrow = x @ a
    return narrow @ b, (x, a, b, narrow)


def _low_rank_backward(saved: _Arrays, cotangent: jax.Array) -> _Arrays:
    def summed_over_rows(narrow: jax.Array, wide: jax.Array) -> jax.Array:
        narrow, wide = (x.reshape(-1, x.shape[-1]) for x in (narrow, wide))
        return jax.lax.optimization_barrier(written_transpose(narrow) @ wide)

    x, a, b, narrow = saved
    of_narrow = cotangent @ b.T
    return of_narrow @ a.T, summed_over_rows(of_narrow, x).T, summed_over_rows(narrow, cotangent)


low_rank_product.defvjp(_low_rank_forward, _low_rank_backward)
