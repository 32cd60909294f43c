"""Runs a model over rows without training it, for feature extraction and evaluation."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from fedjax_dp.data.columns import Column
from fedjax_dp.engine.devices import AXIS, replicate, send
from fedjax_dp.engine.feeding import prefetch


class Forward:
    """`apply(frozen, params, x)` in batches of `batch_size` rows per device, compiled once."""

    def __init__(
        self, apply: Callable[..., jax.Array], frozen: Any, devices: list[Any], batch_size: int
    ) -> None:
        self._apply = jax.pmap(apply, AXIS, in_axes=(None, None, 0), devices=devices)
        self._frozen = replicate(frozen, devices)
        self._devices = devices
        self.rows_per_step = len(devices) * batch_size

    def __call__(self, params: Any, x: Column, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the outputs for `rows` in order, `rows_per_step` at a time."""
        step = self.rows_per_step
        params = replicate(params, self._devices)

        def load(start: int) -> jax.Array:
            padded = np.resize(rows[start : start + step], (step,))
            return send(x[padded.reshape(len(self._devices), -1)], self._devices)

        starts = range(0, len(rows), step)
        for start, batch in zip(starts, prefetch(load, starts), strict=True):
            outputs = np.asarray(self._apply(self._frozen, params, batch))
            yield outputs.reshape(step, -1)[: len(rows) - start]
