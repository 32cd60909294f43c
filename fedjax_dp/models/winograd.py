"""Winograd F(4x4, 3x3) convolution as matrix products (Lavin and Gray 2016).

A 4x4 output tile is A'[(G k G') * (B' d B)]A for the 6x6 input tile d: 36 products where the
direct form needs 144. The transformed kernel is four times as large, so it must serve many tiles.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.models.windows import Window, padded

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
    y = _product(_tiles(_BT, x, down, across), transformed, len(x), height)
    y = _stacked(_combined(_AT, list(y)), axis=3)
    y = _stacked(_combined(_AT, list(y)), axis=4)  # [N, rows, 4, columns, 4, O]
    return y.reshape(len(x), 4 * y.shape[1], 4 * y.shape[3], -1)[:, :height, :width]


def input_gradient(y: jax.Array, kernel: jax.Array, down: Window, across: Window) -> jax.Array:
    """Returns the gradient of x for the cotangent `y`, whose tiles the kernel's gradient shares."""
    tiles, transformed = _tiles(_AT.T, y, Window(), Window()), transform(kernel.swapaxes(2, 3))
    x = _product(tiles, transformed, len(y), y.shape[1])
    for window, outputs in ((down, y.shape[1]), (across, y.shape[2])):
        inputs = outputs + 2 - sum(window.padding)
        x = Window(6, 4, window.padding).spread(_combined(_BT.T, list(x)), 2, inputs)
    return x


def kernel_gradient(x: jax.Array, y: jax.Array, down: Window, across: Window) -> jax.Array:
    """Returns the gradient [3, 3, I, O], for inputs `x` and the outputs' cotangent `y`."""
    of_x, of_y = _tiles(_BT, x, down, across), _tiles(_AT.T, y, Window(), Window())
    transformed = jax.lax.optimization_barrier(jnp.einsum("pti,pto->pio", of_x, of_y))
    return jnp.matmul(_KERNEL.T, transformed.reshape(36, -1)).reshape(3, 3, *transformed.shape[1:])


def _tiles(matrix: np.ndarray, x: jax.Array, down: Window, across: Window) -> jax.Array:
    """Cuts a tile at every fourth output, and transforms each: [36, tiles, C]."""

    def tiling(window: Window, inputs: int) -> Window:
        before, after = window.padding
        return Window(matrix.shape[1], 4, (before, after + -window.outputs(inputs) % 4))

    _, height, width, channels = x.shape
    down, across = tiling(down, height), tiling(across, width)
    x = padded(x, down, across)
    x = _stacked(_combined(matrix, down.unpadded().taps(x, axis=1)), axis=0)
    x = _stacked(_combined(matrix, across.unpadded().taps(x, axis=3)), axis=1)
    return x.reshape(36, -1, channels)


def _product(tiles: jax.Array, transformed: jax.Array, images: int, height: int) -> jax.Array:
    """Multiplies the tiles by the kernel, and returns them as [6, 6, N, rows, columns, C]."""
    products = jax.lax.optimization_barrier(tiles @ transformed)
    return products.reshape(6, 6, images, -(-height // 4), -1, products.shape[-1])


def _combined(matrix: np.ndarray, parts: list[jax.Array]) -> list[jax.Array]:
    """Computes `matrix @ parts`. The matrices are so sparse that sums beat a product."""
    return [
        functools.reduce(jnp.add, (w * part for w, part in zip(row, parts, strict=True) if w))
        for row in matrix.tolist()
    ]


def _stacked(parts: list[jax.Array], axis: int) -> jax.Array:
    # Without the barrier, XLA would compute each sum again wherever the next step reads it.
    return jax.lax.optimization_barrier(jnp.stack(parts, axis))
