"""Winograd F(4x4, 3x3) convolution as matrix products (Lavin and Gray 2016).

A 4x4 output tile is A'[(G k G') * (B' d B)]A for the 6x6 input tile d: 36 products where the
direct form needs 144. The transformed kernel is four times as large, so it must serve many tiles.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.models.windows import Window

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
_KERNEL = np.kron(_G, _G).astype(np.float32)


def transform(kernel: jax.Array) -> jax.Array:
    """Transforms a kernel [3, 3, I, O] into the [36, I, O] that `convolve` takes."""
    return jnp.matmul(_KERNEL, kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])


def convolve(x: jax.Array, transformed: jax.Array, down: Window, across: Window) -> jax.Array:
    """Convolves [N, H, W, I] to [N, H', W', O], at stride 1."""
    height, width = down.outputs(x.shape[1]), across.outputs(x.shape[2])
    tiles = _tiles(_BT, x, down, across)
    _, _, n, rows, columns, channels = tiles.shape
    products = jax.lax.optimization_barrier(tiles.reshape(36, -1, channels) @ transformed)
    y = _combine(_AT, list(products.reshape(6, 6, n, rows, columns, -1)), axis=3)
    y = _combine(_AT, list(y), axis=4)  # [n, rows, 4, columns, 4, O]
    return y.reshape(n, 4 * rows, 4 * columns, -1)[:, :height, :width]


def kernel_gradient(x: jax.Array, y: jax.Array, down: Window, across: Window) -> jax.Array:
    """Returns the gradient [3, 3, I, O], for inputs `x` and the outputs' cotangent `y`."""
    of_x = _tiles(_BT, x, down, across).reshape(36, -1, x.shape[-1])
    of_y = _tiles(_AT.T, y, Window(), Window()).reshape(36, -1, y.shape[-1])
    transformed = jax.lax.optimization_barrier(jnp.einsum("pti,pto->pio", of_x, of_y))
    return jnp.matmul(_KERNEL.T, transformed.reshape(36, -1)).reshape(3, 3, *transformed.shape[1:])


def _tiles(matrix: np.ndarray, x: jax.Array, down: Window, across: Window) -> jax.Array:
    """Cuts a tile at every fourth output, and transforms each: [6, 6, N, rows, columns, C]."""

    def tiling(window: Window, inputs: int) -> Window:
        before, after = window.padding
        return Window(matrix.shape[1], 4, (before, after + -window.outputs(inputs) % 4))

    _, height, width, _ = x.shape
    x = _combine(matrix, tiling(down, height).taps(x, axis=1), axis=0)
    return _combine(matrix, tiling(across, width).taps(x, axis=3), axis=1)


def _combine(matrix: np.ndarray, parts: list[jax.Array], axis: int) -> jax.Array:
    """`matrix @ parts`, stacked on `axis`. The matrices are so sparse that sums beat a product."""
    sums = [
        functools.reduce(jnp.add, (w * part for w, part in zip(row, parts, strict=True) if w))
        for row in matrix.tolist()
    ]
    # Without the barrier, XLA would compute each sum again wherever the next step reads it.
    return jax.lax.optimization_barrier(jnp.stack(sums, axis))
