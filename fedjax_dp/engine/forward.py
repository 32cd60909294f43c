"""Runs a model over rows without training it, for feature extraction and evaluation."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from fedjax_dp.aliases import Params
from fedjax_dp.data.columns import Column
from fedjax_dp.engine import memory
from fedjax_dp.engine.feeding import prefetch
from fedjax_dp.engine.hardware import AXIS, Hardware


class Forward:
    """`apply(frozen, params, x)` in batches of `batch_size` rows per device, compiled once."""

    def __init__(
        self, apply: Callable[..., jax.Array], frozen: Params, hardware: Hardware, batch_size: int
    ) -> None:
        self._apply = jax.pmap(apply, AXIS, in_axes=(None, None, 0), devices=hardware.devices)
        self._frozen = hardware.replicate(frozen)
        self._hardware = hardware
        self.rows_per_step = len(hardware.devices) * batch_size

    def __call__(self, params: Params, x: Column, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the outputs for `rows` in order, `rows_per_step` at a time.

        If a device runs out of memory, `rows_per_step` is halved from then on.
        """
        devices = len(self._hardware.devices)

        def attempt(step: int) -> Iterator[np.ndarray]:
            nonlocal rows
            self.rows_per_step = step
            for outputs in self._outputs(params, x, rows):
                rows = rows[len(outputs) :]
                yield outputs

        return memory.halving(
            attempt, self.rows_per_step, lambda step: max(1, step // devices // 2) * devices
        )

    def _outputs(self, params: Params, x: Column, rows: np.ndarray) -> Iterator[np.ndarray]:
        step, hardware = self.rows_per_step, self._hardware
        params = hardware.replicate(params)

        def load(start: int) -> np.ndarray:
            padded = np.resize(rows[start : start + step], (step,))
            return x[padded.reshape(len(hardware.devices), -1)]

        starts = range(0, len(rows), step)
        for start, batch in zip(starts, prefetch(load, starts), strict=True):
            outputs = np.asarray(self._apply(self._frozen, params, hardware.send(batch)))
            yield outputs.reshape(step, -1)[: len(rows) - start]
