"""Cuts the engine's round in two, between the users' sum and the server's noise."""

import dataclasses

import jax

from fedjax_dp.aliases import Array, PyTree
from fedjax_dp.privacy.aggregators import Aggregate, Aggregator, Buffers, Contribution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Unfinished(Aggregator):
    """Clips and sums as `inner` does, and hands the total to the update as it is."""

    inner: Aggregator

    def clip_and_sum(
        self, clip: jax.Array, vectors: PyTree, norms: Array, sizes: Array, keys: jax.Array
    ) -> Contribution:
        return self.inner.clip_and_sum(clip, vectors, norms, sizes, keys)

    def noisy_mean(
        self, clip: Array, buffers: Buffers, total: Contribution, key: Array
    ) -> Aggregate:
        return Aggregate(total, clip, buffers)
