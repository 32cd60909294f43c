"""Two networks as a user would write them, from Flax's own layers and with random weights."""

import flax.linen as nn
import jax
import numpy as np

from fedjax_dp import Backbone


class CifarCnn(nn.Module):
    """The network of pfl's CIFAR-10 benchmark, without its dropout. The head is its last layer."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(32, (3, 3), padding="VALID", name="conv1")(x))
        x = nn.relu(nn.Conv(64, (3, 3), padding="VALID", name="conv2")(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.relu(nn.Dense(128, name="dense")(x.reshape(len(x), -1)))


class SeparableCnn(nn.Module):
    """Has group norm, strides, and a depthwise layer with its pointwise one."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = (32, 3, 1, 1), (64, 3, 2, 1), (64, 3, 1, 64), (128, 1, 1, 1), (128, 3, 2, 1)
        for i, (width, size, stride, groups) in enumerate(layers):
            options = {"feature_group_count": groups, "use_bias": False, "name": f"conv{i}"}
            x = nn.Conv(width, (size, size), stride, size // 2, **options)(x)  # type: ignore[arg-type]
            x = nn.relu(nn.GroupNorm(8, epsilon=1e-5, name=f"norm{i}")(x))
        return x.mean(axis=(1, 2))


def cifar_cnn(weights: str, image_size: int) -> Backbone:
    return _initialised(CifarCnn(), image_size)


def separable_cnn(weights: str, image_size: int) -> Backbone:
    return _initialised(SeparableCnn(), image_size)


def _initialised(module: nn.Module, image_size: int) -> Backbone:
    images = np.zeros((1, image_size, image_size, 3), np.float32)
    return Backbone(module, jax.jit(module.init)(jax.random.key(0), images))
