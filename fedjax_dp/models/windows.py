"""Sliding windows as slices, from which a CPU builds patches and pools."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

Pool = Callable[[jax.Array, jax.Array], jax.Array]  # Joins two taps.


class Window(NamedTuple):
    """How `size` taps slide along one axis. Negative padding crops."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.size - 1) * self.dilation

    def outputs(self, inputs: int) -> int:
        return (inputs + sum(self.padding) - self.reach - 1) // self.stride + 1

    def mirrored(self) -> "Window":
        """At stride 1, returns the window that leads from the outputs back to the inputs."""
        before, after = self.padding
        return self._replace(padding=(self.reach - before, self.reach - after))

    def taps(self, x: jax.Array, axis: int, fill: float = 0.0) -> list[jax.Array]:
        """Returns, for each tap, the element under it at every output position."""
        span = (self.outputs(x.shape[axis]) - 1) * self.stride + 1
        if any(self.padding):
            widths = [(0, 0, 0)] * x.ndim
            widths[axis] = (*self.padding, 0)
            x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), widths)
        starts = range(0, self.reach + 1, self.dilation)
        return [jax.lax.slice_in_dim(x, i, i + span, self.stride, axis) for i in starts]


def padded(x: jax.Array, down: Window, across: Window) -> jax.Array:
    """Gives [N, H, W, C] the zeros of both windows."""
    return jax.lax.pad(x, 0.0, [(0, 0, 0), (*down.padding, 0), (*across.padding, 0), (0, 0, 0)])


def patches(x: jax.Array, down: Window, across: Window) -> jax.Array:
    """Copies the windows of [N, H, W, C] into [N, H', W', taps * C].

    It takes one axis at a time, so that the second copy moves long runs even of few channels.
    """
    for axis, window in ((2, across), (1, down)):
        x = jax.lax.optimization_barrier(jnp.concatenate(window.taps(x, axis), axis=-1))
    return x


def pooled(x: jax.Array, windows: list[Window], pool: Pool, fill: float) -> jax.Array:
    """Pools with a window for each axis, the last axis first."""
    for axis in reversed(range(x.ndim)):
        if windows[axis] != Window():
            x = functools.reduce(pool, windows[axis].taps(x, axis, fill))
    return x


def first_largest(a: jax.Array, b: jax.Array) -> jax.Array:
    """Takes the maximum. As in XLA's pool, the first of two equals gets the whole gradient."""
    return jnp.where((b > a) | jnp.isnan(b), b, a)
