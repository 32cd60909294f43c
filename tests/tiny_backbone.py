"""A user's own backbone, small enough to compile at once."""

import flax.linen as nn
import jax
import numpy as np

import fedjax_dp


class Tiny(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm()(nn.Dense(12, name="mix")(x))
        return self.gain * nn.tanh(x).mean(axis=(1, 2))


def make(weights="", image_size=8, gain=1.0):
    variables = Tiny().init(jax.random.key(0), np.zeros((1, image_size, image_size, 3)))
    return fedjax_dp.Backbone(Tiny(gain), variables)


SPEC = f"{__file__}:make"
CONFIG = {
    "model": {"backbone": SPEC, "image_size": 8},
    "seed": 0,
    "rounds": 25,
    "server.learning_rate": 0.1,
    "privacy": {"sampling": "full", "noise_multiplier": 0.01},
    "engine.num_devices": 1,
}
