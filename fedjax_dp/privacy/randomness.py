"""Every random draw of a run, as a pure function of its seed, a purpose and the round.

The seed goes through SHA-256, so all of its bits count. `jax.random.key` would keep only 32.
"""

import hashlib
import json
from typing import Any

import jax
import numpy as np


def _words(seed: int, *context: object) -> np.ndarray:
    text = json.dumps([seed, *context])
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), "<u4")


def generator(seed: int, *context: object) -> np.random.Generator:
    """For draws on the host."""
    return np.random.default_rng(_words(seed, *context))


def key_data(seed: int, *context: object) -> np.ndarray:
    """For draws on the device: uint32 [2], which `as_key` turns into a key there."""
    return _words(seed, *context)[:2]


def as_key(data: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")
