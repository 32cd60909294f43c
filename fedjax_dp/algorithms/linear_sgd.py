"""`local_sgd` for a linear head, without a copy of the weights for each user.

Every gradient of the kernel is X'G for the user's features X [n, d] and some G [n, K], so the
delta is X'A and the steps need only update A. They move the logits by XX'A. With fewer examples
than features, that is far less work than multiplying by the kernel at every step. The delta is
formed at the end, so clipping sees its true norm.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_dp.algorithms import local_sgd as plain
from fedjax_dp.engine.rounds import User


class _Delta(NamedTuple):
    weights: jax.Array  # A [n, K]
    shift: jax.Array  # XX'A [n, K]
    bias: jax.Array  # [K]


def linear_sgd(
    options: plain.ClientOptions, frozen: Any, params: Any, rates: plain.ClientRates, user: User
) -> tuple[Any, jax.Array]:
    x, kernel, bias = user.x, params["head/kernel"], params["head/bias"]
    if len(x) > min(options.batch_size, len(kernel)):
        return plain.local_sgd(_logits, options, frozen, params, rates, user)
    gram, first_logits = x @ x.T, _logits(frozen, params, x, None)

    def step(delta: _Delta, batch: plain.Batch) -> tuple[_Delta, jax.Array]:
        logits = first_logits + delta.shift + delta.bias
        loss, error = jax.value_and_grad(batch.mean_loss)(logits, user.y)
        weights = error + rates.proximal * delta.weights
        shift = gram @ weights
        of_bias = error.sum(axis=0) + rates.proximal * delta.bias
        size = plain.step_size(options, rates, (weights * shift).sum())
        bias_size = plain.step_size(options, rates, jnp.square(of_bias).sum())
        moved = (delta.weights - size * weights, delta.shift - size * shift)
        return _Delta(*moved, delta.bias - bias_size * of_bias), loss

    zeros = jnp.zeros_like(first_logits)
    delta, loss = plain.over_batches(
        step, _Delta(zeros, zeros, jnp.zeros_like(bias)), options, user
    )
    return {"head/kernel": x.T @ delta.weights, "head/bias": delta.bias}, loss


def _logits(frozen: Any, params: Any, x: jax.Array, keys: Any) -> jax.Array:
    return x @ params["head/kernel"] + params["head/bias"]
