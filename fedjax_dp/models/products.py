"""The product of activations and a layer's kernel, in the form that suits the hardware.

A product computes in its kernel's type. A GPU or TPU takes it as written. On a CPU, XLA uses the
bfloat16 units (such as AMX) only for a bare [M, K] @ [K, N] with a float32 result. A cast fused
into it, or the transposed kernel of a backward pass, makes it several times slower. So the CPU's
form keeps the product apart with barriers, and holds a frozen kernel in both layouts.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

PREPARED = "prepared"  # The Flax collection that holds other layouts of frozen kernels.
BACKWARD = "backward"  # The name, in that collection, of the layout that only gradients need.

# The gradients that are written by hand allow one backward pass and nothing else. A model that is
# called inside `with PLAIN(True)` does without them, so JAX can take any derivative of it.
PLAIN = jax.make_user_context(False)

Linear = Callable[[jax.Array, jax.Array], jax.Array]  # Of activations and a kernel.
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
    return with_own_gradient(_bare_product, x, matrix, transposed)


def _bare_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    x = jax.lax.optimization_barrier(x.astype(matrix.dtype))
    return jax.lax.optimization_barrier(jnp.matmul(x, matrix, preferred_element_type=jnp.float32))


def as_rows(x: jax.Array) -> jax.Array:
    """Reshapes [..., K] to [M, K], and has XLA write that to memory before it is used."""
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]))


def written_transpose(x: jax.Array) -> jax.Array:
    """Swaps the last two axes in memory. Folded into a CPU's product, that would slow it down."""
    return jax.lax.optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)


def with_own_gradient(
    linear: Linear, x: jax.Array, forward: jax.Array, backward: jax.Array | None
) -> jax.Array:
    """Computes `linear(x, forward)`, whose gradient for x is `linear(cotangent, backward)`.

    Without `backward`, or under `PLAIN`, JAX derives the gradients as usual.
    """
    if backward is None or PLAIN.value:
        return linear(x, forward)

    @jax.custom_vjp
    def apply(x: jax.Array, forward: jax.Array, backward: jax.Array) -> jax.Array:
        return linear(x, forward)

    apply.defvjp(
        lambda x, forward, backward: (linear(x, forward), backward),
        lambda backward, cotangent: (linear(cotangent, backward), None, None),
    )
    return apply(x.astype(jnp.float32), forward, backward)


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


class KernelLayer(nn.Module):
    """A layer that can lay out its kernel ahead of time, if the kernel is frozen.

    Applying a model once with `mutable=PREPARED` declares its kernels frozen and returns those
    layouts. Later calls use them when they are passed in with the other variables.
    """

    def is_preparing(self) -> bool:
        return self.is_mutable_collection(PREPARED) and not self.is_initializing()

    def multiply(self, x: jax.Array, matrix: jax.Array, on_cpu: bool) -> jax.Array:
        """Calls `product`, with the matrix's transposed copy where that is faster."""
        if on_cpu and matrix.dtype == jnp.bfloat16 and self.is_preparing():
            self.put_variable(PREPARED, BACKWARD, matrix.T)
        return product(x, matrix, on_cpu, self.get_variable(PREPARED, BACKWARD))
