"""`local_sgd` for a linear head, without a copy of the weights for each user.

Every gradient of the kernel is X'G for the user's features X [n, d] and some G [n, K], so the
delta is X'A and the steps need only update A. They move the logits by XX'A. With fewer examples
than features, that is far less work than multiplying by the kernel at every step.
"""

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Params
from fedjax_dp.config.schema import ClientConfig
from fedjax_dp.engine.computation import User, gram_matrix
from fedjax_dp.engine.packing import Lazy
from fedjax_dp.methods.local_sgd import Batch, local_sgd, over_batches, sgd, sgd_step, step_size
from fedjax_dp.methods.method import VectorAndLoss
from fedjax_dp.privacy.vectors import LowRank

_Delta = tuple[jax.Array, jax.Array]  # A [slots, K], and the change of the bias [K].


def kernel_steps_are_cheap(client: ClientConfig, classes: int) -> bool:
    """Says whether steps on the kernel itself, which suit users of any size, are about as fast.

    They pass over an example twice in each epoch, where steps on A do so twice in all but are
    padded. They also write the whole kernel, which must not be much larger than a batch.
    """
    return client.epochs <= 2 and classes <= 2 * client.batch_size


@jax.default_matmul_precision("highest")  # An accelerator would round the Gram matrix again.
def linear_sgd(
    params: Params, client: ClientConfig, user: User, clips: bool, offset: jax.Array | None = None
) -> VectorAndLoss:
    """Trains as `local_sgd` does with `sgd`. `offset` [slots, K] is added to the logits."""
    x = user.x
    if isinstance(x, Lazy) or len(x) > x.shape[1]:
        return _plain_sgd(params, client, user, clips, offset)
    gram = gram_matrix(x) if user.gram is None else user.gram
    first_logits = x @ params["head/kernel"] + params["head/bias"]
    first_logits = first_logits if offset is None else first_logits + offset
    # Unless each tensor is clipped on its own, the bias is only the weight of a constant feature.
    products = gram if clips else gram + 1
    start = jnp.zeros_like(first_logits), jnp.zeros_like(params["head/bias"])

    def step(delta: _Delta, batch: Batch) -> tuple[_Delta, jax.Array]:
        (a, bias), rows = delta, batch.rows
        moved = 0 if delta is start else products[rows] @ a + (bias if clips else 0)
        loss, error = batch.loss_and_gradient(first_logits[rows] + moved, user.y)
        gradient = _add_rows(client.proximal * a, rows, error)  # The kernel's is X' times this.
        rate = step_size(client, (gradient * (gram @ gradient)).sum(), clips)
        a = _add_rows((1 - rate * client.proximal) * a, rows, -rate * error)
        return (a, sgd_step(client, bias, error.sum(axis=0), clips) if clips else bias), loss

    (a, bias), loss = over_batches(step, start, client, user, unroll_first=True)
    bias = bias if clips else a.sum(axis=0)
    return {"head/kernel": LowRank(x, a, gram, user.size), "head/bias": bias}, loss


def _add_rows(a: jax.Array, rows: jax.Array | slice, b: jax.Array) -> jax.Array:
    return a + b if isinstance(rows, slice) else a.at[rows].add(b, unique_indices=True)


def _plain_sgd(
    params: Params, client: ClientConfig, user: User, clips: bool, offset: jax.Array | None
) -> VectorAndLoss:
    """Holds the kernel as [K, d]: products that end in the long axis are three times as fast."""
    width = len(params["head/kernel"])

    def logits(params: Params, x: jax.Array | Lazy, keys: jax.Array) -> jax.Array:
        x = x.read(x.rows) if isinstance(x, Lazy) else x
        head = jnp.einsum("kd,nd->kn", params["head/kernel"], x[:, :width]).T + params["head/bias"]
        return head if offset is None else head + x[:, width:]

    if offset is not None:  # It is shuffled with the features.
        user = user._replace(x=jnp.hstack([user.x, offset]))
    transposed = jax.tree.map(jnp.transpose, params)
    delta, loss = local_sgd(logits, transposed, client, user, sgd(client, clips))
    return jax.tree.map(jnp.transpose, delta), loss
