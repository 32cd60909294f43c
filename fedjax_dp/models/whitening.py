"""The fixed map between features and a whitened head. Its tensors are part of the model."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Array

MEAN, MATRIX = TENSORS = ("whitening/mean", "whitening/matrix")


def unit(x: Array) -> jax.Array:
    """Scales each row to length 1, with no overflow or underflow. A row of zeros stays zero."""
    largest = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-30)
    x = jnp.asarray(x) / jax.lax.stop_gradient(largest)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), 1e-12))


def centred(tensors: Mapping[str, Array], features: Array) -> jax.Array:
    return unit(unit(features) - tensors[MEAN])


def whitened(tensors: Mapping[str, Array], features: Array) -> jax.Array:
    """[N, D] -> [N, D], each row of length 1."""
    return unit(jnp.matmul(centred(tensors, features), tensors[MATRIX], precision="highest"))
