"""Winograd F(4x4, 3x3) convolution as matrix products (Lavin and Gray 2016).

A 4x4 output tile is A'[(G k G') * (B' d B)]A for the 6x6 input tile d: 36 products where the
direct form needs 144. Transforming the kernel k is costly, so this pays for frozen kernels only.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_BT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_AT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_INPUT, _KERNEL, _OUTPUT = (np.kron(m, m).astype(np.float32) for m in (_BT, _G, _AT))


def transform(kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Kernel [3, 3, I, O] -> its transforms for the output [36, I, O] and gradient [36, O, I]."""
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    forward, backward = (
        jnp.matmul(_KERNEL, k.reshape(9, -1)).reshape(36, *k.shape[2:]) for k in (kernel, flipped)
    )
    return forward, backward


@jax.custom_batching.custom_vmap
def _convolve(x: jax.Array, transformed: jax.Array) -> jax.Array:
    n, height, width, channels = x.shape
    rows, columns = -(-height // 4), -(-width // 4)
    x = jnp.pad(x, ((0, 0), (1, 4 * rows + 1 - height), (1, 4 * columns + 1 - width), (0, 0)))
    tiles = jnp.stack(
        [
            x[:, i : i + 4 * rows - 3 : 4, j : j + 4 * columns - 3 : 4]
            for i in range(6)
            for j in range(6)
        ]
    )
    products = (_INPUT @ tiles.reshape(36, -1)).reshape(36, -1, channels) @ transformed
    y = jnp.matmul(_OUTPUT, products.reshape(36, -1)).reshape(4, 4, n, rows, columns, -1)
    y = y.transpose(2, 3, 0, 4, 1, 5).reshape(n, 4 * rows, 4 * columns, -1)
    return y[:, :height, :width]


@_convolve.def_vmap
def _merge_users(size: int, batched: Any, x: jax.Array, transformed: jax.Array) -> Any:
    """Users share the kernel, so their images form one batch, with no transposes."""
    if batched[1]:
        raise TypeError("A Winograd kernel is frozen and cannot differ between users.")
    y = _convolve(x.reshape(-1, *x.shape[2:]), transformed)
    return y.reshape(size, -1, *y.shape[1:]), True


@jax.custom_vjp
def convolve(x: jax.Array, transforms: tuple[jax.Array, jax.Array]) -> jax.Array:
    """[N, H, W, I] -> [N, H, W, O], at stride 1 with padding 1. The kernel gets no gradient."""
    return _convolve(x, transforms[0])


convolve.defvjp(
    lambda x, transforms: (_convolve(x, transforms[0]), transforms[1]),
    lambda backward, cotangent: (_convolve(cotangent, backward), None),
)
