"""A user's own backbone, whose first weights are the same under any JAX."""

import flax.linen as nn
import numpy as np

import fedjax_dp


class Tiny(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.LayerNorm()(nn.Dense(6, name="mix")(x))).mean(axis=(1, 2))


def make(weights="", image_size=8):
    kernel, zeros = np.float32(np.arange(18).reshape(3, 6) ** 2 % 7 - 3) / 4, np.zeros(6, "f4")
    params = {"mix": {"kernel": kernel, "bias": zeros}}
    params["LayerNorm_0"] = {"scale": zeros + 1, "bias": zeros}
    return fedjax_dp.Backbone(Tiny(), {"params": params})
