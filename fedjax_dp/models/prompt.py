"""The head that the class names give. It is held, and the trained head adds a correction to it."""

from collections.abc import Mapping

import jax

from fedjax_dp.aliases import Array
from fedjax_dp.models.whitening import unit

KERNEL, BIAS = TENSORS = ("prompt/kernel", "prompt/bias")


def logits(tensors: Mapping[str, Array], features: Array) -> jax.Array:
    """[N, D] -> [N, K]."""
    return unit(features) @ tensors[KERNEL] + tensors[BIAS]
