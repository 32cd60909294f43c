"""Convolution and pooling that are fast on a CPU. GPUs and TPUs keep their native operations.

XLA's CPU convolution is slow on small maps, in its gradients and under vmap, while its matrix
product is fast. So on a CPU each convolution becomes matrix products, in the form that suits it:

    frozen kernel, at most 2x2 pixels in    one dense matrix, unrolled once
    frozen 3x3 kernel at stride 1           Winograd, transformed once (it needs float32)
    frozen kernel on the image itself       native: three channels make poor patches
    anything else                           patches times the kernel
"""

import functools
import itertools
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.models import winograd

PREPARED = "prepared"  # The Flax collection that holds transformed frozen kernels.
_ArrayT = TypeVar("_ArrayT", np.ndarray, jax.Array)


class Conv(nn.Module):
    """A square convolution without bias that pads `size // 2` on every side, as PyTorch does.

    Applying the model once with `mutable=PREPARED` declares its kernels frozen and returns their
    transforms, which later calls use when they are passed in with the other variables.
    """

    features: int
    size: int
    stride: int = 1
    fast: bool = False
    standardize_eps: float | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        if self.standardize_eps is not None:
            kernel = standardized(kernel, self.standardize_eps)
        if not self.fast:
            return native_conv(x, kernel, self.stride)
        if self.is_mutable_collection(PREPARED) and not self.is_initializing():
            self._prepare(kernel, *x.shape[1:3])
        if self.has_variable(PREPARED, "dense"):
            y = x.reshape(len(x), -1) @ self.get_variable(PREPARED, "dense")
            return y.reshape(len(x), *(_output_size(n, self.stride) for n in x.shape[1:3]), -1)
        if self.has_variable(PREPARED, "winograd"):
            return winograd.convolve(x, self.get_variable(PREPARED, "winograd"))
        if self.has_variable(PREPARED, "native"):
            return native_conv(x, kernel, self.stride)
        return patch_conv(x, kernel, self.stride)

    def _prepare(self, kernel: jax.Array, height: int, width: int) -> None:
        if self.size > 1 and height * width <= 4:
            self.put_variable(PREPARED, "dense", unroll(kernel, height, width, self.stride))
        elif self.size == 3 and self.stride == 1 and kernel.dtype == jnp.float32:
            self.put_variable(PREPARED, "winograd", winograd.transform(kernel))
        elif kernel.shape[2] <= 3:
            self.put_variable(PREPARED, "native", ())


def standardized(kernel: _ArrayT, eps: float) -> _ArrayT:
    """Gives each output channel of [K, K, I, O] zero mean and unit variance (Qiao et al. 2019)."""
    centred = kernel - kernel.mean(axis=(0, 1, 2))
    return centred / ((centred**2).mean(axis=(0, 1, 2)) + eps) ** 0.5


def native_conv(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """[N, H, W, I] and [K, K, I, O] -> [N, ceil(H / stride), ceil(W / stride), O]."""
    pad = len(kernel) // 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(pad, pad)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def patch_conv(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`native_conv` as one matrix product."""
    patches = jnp.concatenate(_windows(x, len(kernel), stride, 0.0), axis=-1)
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def unroll(kernel: jax.Array, height: int, width: int, stride: int) -> jax.Array:
    """The matrix [H * W * I, H' * W' * O] of the convolution on flattened maps."""
    size = len(kernel)

    def taps(n: int) -> np.ndarray:
        """[n, n', size]: is input i under tap k of output o?"""
        offset = np.arange(n)[:, None] - stride * np.arange(_output_size(n, stride)) + size // 2
        return (offset[..., None] == np.arange(size)).astype(kernel.dtype)

    matrix = jnp.einsum("hpa,wqb,abio->hwipqo", taps(height), taps(width), kernel)
    return matrix.reshape(height * width * kernel.shape[2], -1)


def max_pool(x: jax.Array, fast: bool, fill: float = -np.inf) -> jax.Array:
    """The maximum over 3x3 windows at stride 2, with one pixel of `fill` around the map."""
    if fast:
        return functools.reduce(jnp.maximum, _windows(x, 3, 2, fill))
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=fill)
    return nn.max_pool(x, (3, 3), (2, 2))


def _output_size(inputs: int, stride: int) -> int:
    return -(-inputs // stride)


def _windows(x: jax.Array, size: int, stride: int, fill: float) -> list[jax.Array]:
    """For each of the size x size taps, the pixel under it at every output position."""
    _, height, width, _ = x.shape
    pad = size // 2
    x = jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)), constant_values=fill)
    return [
        x[:, i : i + height : stride, j : j + width : stride]
        for i, j in itertools.product(range(size), repeat=2)
    ]
