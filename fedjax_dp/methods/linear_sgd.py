"""`local_sgd` for a linear head, without a copy of the weights for each user.

Every gradient of the kernel is X'G for the user's features X [n, d] and some G [n, K], so the
delta is X'A and the steps need only update A. They move the logits by XX'A. With fewer examples
than features, that is far less work than multiplying by the kernel at every step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.engine.rounds import User
from fedjax_dp.methods import local_sgd as plain
from fedjax_dp.privacy.low_rank import LowRank


def gram_matrices(x: np.ndarray) -> np.ndarray | None:
    """XX' for users [U, n, d]. It is the same in every round, so the engine may keep it."""
    with np.errstate(over="ignore", invalid="ignore"):  # Such users are dropped in the round.
        return x @ x.swapaxes(1, 2) if x.shape[1] <= x.shape[2] else None


def linear_sgd(
    options: plain.ClientOptions, frozen: Any, params: Any, rates: plain.ClientRates, user: User
) -> tuple[Any, jax.Array]:
    x, gram = user.x, user.constant
    if len(x) > x.shape[1]:  # The layout keeps users on their own side of this.
        return _with_own_weights(options, params, rates, user)
    if gram is None:
        gram = jnp.matmul(x, x.T, precision="highest")
    first_logits = x @ params["head/kernel"] + params["head/bias"]

    def step(delta: tuple[jax.Array, jax.Array], batch: plain.Batch) -> tuple[Any, jax.Array]:
        a, bias = delta
        logits = first_logits[batch.rows] + gram[batch.rows] @ a + bias
        loss, error = jax.value_and_grad(batch.mean_loss)(logits, user.y)
        of_a = (rates.proximal * a).at[batch.rows].add(error, unique_indices=True)
        of_bias = rates.proximal * bias + error.sum(axis=0)
        a -= plain.step_size(options, rates, (of_a * (gram @ of_a)).sum()) * of_a
        bias -= plain.step_size(options, rates, jnp.square(of_bias).sum()) * of_bias
        return (a, bias), loss

    start = jnp.zeros_like(first_logits), jnp.zeros_like(params["head/bias"])
    (a, bias), loss = plain.over_batches(step, start, options, user)
    return {"head/kernel": LowRank(x, a, gram, user.size), "head/bias": bias}, loss


def _with_own_weights(
    options: plain.ClientOptions, params: Any, rates: plain.ClientRates, user: User
) -> tuple[Any, jax.Array]:
    """With the kernel as [K, d]: products that end in the long axis are three times as fast."""

    def logits(frozen: Any, params: Any, x: jax.Array, keys: Any) -> jax.Array:
        return jnp.einsum("kd,nd->kn", params["head/kernel"], x).T + params["head/bias"]

    transposed = jax.tree.map(jnp.transpose, params)
    delta, loss = plain.local_sgd(logits, options, {}, transposed, rates, user)
    return jax.tree.map(jnp.transpose, delta), loss
