"""Sliding windows as slices, from which a CPU builds patches and pools."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Windows = tuple["Window", ...]  # One for each axis of an array.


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
        x = _pad(x, {axis: self.padding}, fill)
        starts = range(0, self.reach + 1, self.dilation)
        return [jax.lax.slice_in_dim(x, i, i + span, self.stride, axis) for i in starts]

    def spread(self, taps: list[jax.Array], axis: int, inputs: int) -> jax.Array:
        """Adds each tap's values onto the inputs under it: the transpose of `taps`.

        Inputs that are a stride apart are summed together, which saves padding between elements.
        """
        count, outputs = -(-inputs // self.stride), taps[0].shape[axis]
        terms: list[list[jax.Array]] = [[] for _ in range(self.stride)]
        for i, tap in enumerate(taps):
            shift, phase = divmod(i * self.dilation - self.padding[0], self.stride)
            terms[phase].append(_pad(tap, {axis: (shift, count - shift - outputs)}))
        zeros = jnp.zeros_like(next(filter(None, terms))[0])
        phases = jnp.stack([sum(of_phase, zeros) for of_phase in terms], axis + 1)
        x = jax.lax.collapse(jax.lax.optimization_barrier(phases), axis, axis + 2)
        return jax.lax.slice_in_dim(x, 0, inputs, axis=axis)

    def unpadded(self) -> "Window":
        return self._replace(padding=(0, 0))


def padded(x: jax.Array, down: Window, across: Window) -> jax.Array:
    """Gives [N, H, W, C] the zeros of both windows."""
    return _pad(x, {1: down.padding, 2: across.padding})


def shifted(x: jax.Array, down: Window, across: Window) -> list[jax.Array]:
    """Returns the pixel under each tap at every output position, of an x that is `padded`."""
    rows = down.unpadded().taps(x, axis=1)
    return [tap for row in rows for tap in across.unpadded().taps(row, axis=2)]


def patches(x: jax.Array, down: Window, across: Window) -> jax.Array:
    """Copies the windows of [N, H, W, C] into [N, H', W', taps * C]."""
    x = padded(x, down, across)
    if x.shape[-1] < 16:  # So few channels are slow to copy. A row of taps makes a longer run.
        row = jnp.concatenate(across.unpadded().taps(x, axis=2), axis=-1)
        x, across = jax.lax.optimization_barrier(row), Window()
    return jax.lax.optimization_barrier(jnp.concatenate(shifted(x, down, across), axis=-1))


def sum_pool(x: jax.Array, windows: Windows) -> jax.Array:
    """Sums over a window for each axis."""
    return _by_axis(x, windows, jnp.add, 0.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def max_pool(x: jax.Array, windows: Windows) -> jax.Array:
    """Takes the maximum over a window for each axis, in one pass."""
    taps = [_pad(x, dict(enumerate(window.padding for window in windows)), -np.inf)]
    for axis, window in enumerate(windows):
        taps = [tap for part in taps for tap in window.unpadded().taps(part, axis)]
    return functools.reduce(jnp.maximum, taps)


@max_pool.defjvp
def _max_pool_jvp(
    windows: Windows, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """As in XLA's pool, the first of equal elements gets the whole gradient."""

    def first_largest(x: jax.Array) -> jax.Array:
        return _by_axis(x, windows, lambda a, b: jnp.where(b > a, b, a), -np.inf)

    return max_pool(*primals, windows), jax.jvp(first_largest, primals, tangents)[1]


def _by_axis(
    x: jax.Array, windows: Windows, join: Callable[..., jax.Array], fill: float
) -> jax.Array:
    for axis in reversed(range(x.ndim)):
        x = functools.reduce(join, windows[axis].taps(x, axis, fill))
    return x


def _pad(x: jax.Array, widths: dict[int, tuple[int, int]], fill: float = 0.0) -> jax.Array:
    config = [(*widths.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), config) if any(map(any, config)) else x
