"""The mean and the covariance of the features, one round each, for `models.whitening`.

Rows have length 1, so a user's mean is within a bound of 1. Its X'X has a norm of at least 1, so
the clipping scales it to exactly that: every user counts the same.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_dp.engine.rounds import Algorithm, User
from fedjax_dp.models import whitening
from fedjax_dp.privacy.low_rank import LowRank

_LEAST_RIDGE = 0.1  # Times the mean eigenvalue.


class Hyper(NamedTuple):
    """`noise` is the standard deviation on the stage's mean. The others are factors on defaults."""

    noise: Any
    ridge: Any = 1.0
    step: Any = 1.0


def real_rows(user: User) -> jax.Array:
    """[slots, 1]: 1 for an example and 0 for padding."""
    return (jnp.arange(len(user.x)) < user.size)[:, None].astype(jnp.float32)


def product(x: jax.Array, a: jax.Array, size: jax.Array) -> LowRank | jax.Array:
    """X'A in its smaller form. For 2,048 features, each user's covariance would take 17 MB."""
    if len(x) > x.shape[1]:
        return jnp.matmul(x.T, a, precision="highest")
    return LowRank(x, a, jnp.matmul(x, x.T, precision="highest"), size)


def stateless(params: Any, hyper: Hyper) -> tuple[()]:
    return ()


def _users_mean(frozen: Any, params: Any, hyper: Hyper, user: User) -> tuple[Any, jax.Array]:
    total = (real_rows(user) * whitening.unit(user.x)).sum(axis=0)
    return total / jnp.maximum(user.size, 1), jnp.float32(jnp.nan)  # There is no loss.


def _set_mean(params: Any, state: Any, hyper: Hyper, mean: jax.Array) -> tuple[Any, Any]:
    # Where the noise outweighs the mean, subtracting it all would point every row the same way.
    squared = jnp.square(mean).sum()
    signal = jnp.clip(squared - len(mean) * hyper.noise**2, 0, 1)
    return params | {whitening.MEAN: mean * signal / jnp.maximum(squared, 1e-30)}, state


def _users_products(frozen: Any, params: Any, hyper: Hyper, user: User) -> tuple[Any, jax.Array]:
    x = whitening.centred(params, user.x)
    return product(x, real_rows(user) * x, user.size), jnp.float32(jnp.nan)


def _set_matrix(params: Any, state: Any, hyper: Hyper, mean: jax.Array) -> tuple[Any, Any]:
    """(covariance + ridge)^-1/2, scaled to eigenvalues of at most 1."""
    values, vectors = jnp.linalg.eigh((mean + mean.T) / 2)
    values = jnp.maximum(values, 0)
    # Half of the noise's own largest eigenvalue, which is sqrt(2 d) standard deviations.
    ridge = hyper.noise * (len(mean) / 2) ** 0.5 + _LEAST_RIDGE * values.mean()
    ridge = jnp.maximum(hyper.ridge * ridge, 1e-20)
    gains = jax.lax.rsqrt(1 + values / ridge)
    matrix = jnp.matmul(vectors * gains, vectors.T, precision="highest")
    return params | {whitening.MATRIX: matrix}, state


MEAN = Algorithm(stateless, _users_mean, _set_mean)
COVARIANCE = Algorithm(stateless, _users_products, _set_matrix)
