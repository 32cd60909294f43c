"""What one user computes: epochs of minibatch SGD, starting from the server's parameters."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_dp.aliases import Array, Params, Scalar
from fedjax_dp.config.schema import ClientConfig
from fedjax_dp.engine.computation import User

Delta = TypeVar("Delta")


class Batch(NamedTuple):
    """One step's examples: their `rows` among the user's slots, which are `real`, and keys."""

    rows: jax.Array | slice
    real: jax.Array
    keys: jax.Array

    def mean_loss(self, logits: jax.Array, y: jax.Array) -> jax.Array:
        """Over the real examples only, so that a short batch is exact."""
        losses = cross_entropy(logits, y[self.rows])
        return jnp.where(self.real, losses, 0).sum() / jnp.maximum(self.real.sum(), 1)


def local_sgd(
    logits: Callable[[Params, jax.Array, jax.Array], jax.Array],
    params: Params,
    client: ClientConfig,
    user: User,
    clips_gradients: bool,
) -> tuple[Params, jax.Array]:
    """Final minus initial parameters, and the mean loss over the steps.

    `logits` takes the parameters, inputs [N, ...] and a key for each. FedProx adds
    `client.proximal` / 2 x |delta|^2 to the loss (Li et al. 2020).
    """

    def step(delta: Params, batch: Batch) -> tuple[Params, jax.Array]:
        def loss(delta: Params) -> jax.Array:
            now = jax.tree.map(jnp.add, params, delta)
            return batch.mean_loss(logits(now, user.x[batch.rows], batch.keys), user.y)

        def descend(delta: jax.Array, gradient: jax.Array) -> jax.Array:
            gradient += client.proximal * delta
            return delta - step_size(client, jnp.square(gradient).sum(), clips_gradients) * gradient

        value, gradients = jax.value_and_grad(loss)(delta)
        return jax.tree.map(descend, delta, gradients), value

    # The delta is carried, not the parameters: subtracting those later would lose its low bits.
    return over_batches(step, jax.tree.map(jnp.zeros_like, params), client, user)


def over_batches(
    step: Callable[[Delta, Batch], tuple[Delta, jax.Array]],
    start: Delta,
    client: ClientConfig,
    user: User,
) -> tuple[Delta, jax.Array]:
    """Folds `step` over the user's batches in every epoch, and averages the losses it returns."""
    slots = len(user.x)
    width = min(client.batch_size, slots)
    several = slots > width  # If one batch holds everything, its order does not matter.
    batches = -(-user.size // width) if several else 1
    if several:
        epochs = jnp.arange(client.epochs)
        order = jax.vmap(lambda epoch: shuffled(user.key, epoch, user.size, slots))(epochs)

    def body(t: Array | int, carry: tuple[Delta, jax.Array]) -> tuple[Delta, jax.Array]:
        epoch, index = jnp.divmod(t, jnp.maximum(batches, 1))
        positions = index * width + jnp.arange(width)
        rows = order[epoch, positions] if several else positions
        epoch_key = jax.random.fold_in(user.key, 2 * epoch + 1)  # Even numbers shuffle.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(epoch_key, rows)
        state, loss = step(
            carry[0], Batch(rows if several else np.s_[:], positions < user.size, keys)
        )
        return state, carry[1] + loss

    steps = client.epochs * batches
    if client.epochs == 1 and not several:
        end, total = body(0, (start, jnp.float32(0)))  # Without a loop, lanes share all parameters.
    else:
        end, total = jax.lax.fori_loop(0, steps, body, (start, jnp.float32(0)))
    return end, total / jnp.maximum(steps, 1)


def step_size(client: ClientConfig, squared_norm: jax.Array, clips_gradients: bool) -> Scalar:
    """The factor on one tensor's gradient, as with Keras's `clipnorm`. XLA drops an unused norm."""
    if not clips_gradients:
        return client.learning_rate
    norm = jnp.sqrt(jnp.maximum(squared_norm, 0))
    return client.learning_rate * client.clip_norm / jnp.maximum(norm, client.clip_norm)


@jax.custom_jvp
def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Losses [N]: softmax for class indices [N], or the mean sigmoid loss for multi-hot [N, K]."""
    if y.ndim == 2:
        # Written out, because optax's goes through log1p, which XLA does not vectorise on a CPU.
        softplus = jnp.maximum(logits, 0) - jnp.log(jax.nn.sigmoid(jnp.abs(logits)))
        return (softplus - logits * y).mean(axis=-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


@cross_entropy.defjvp
def _probabilities_minus_labels(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The closed form takes fewer passes over the logits than automatic differentiation."""
    logits, y = primals
    if y.ndim == 2:
        error = (jax.nn.sigmoid(logits) - y) / y.shape[1]
    else:
        error = jax.nn.softmax(logits) - jax.nn.one_hot(y, logits.shape[-1])
    return cross_entropy(logits, y), (error * tangents[0]).sum(axis=-1)


def shuffled(key: jax.Array, epoch: Array | int, size: Array | int, slots: int) -> jax.Array:
    """A random order of range(size), then the padding. The order does not depend on `slots`."""
    # Sorting one array is six times as fast as argsort, so each row rides in its rank's low bits.
    rows = jnp.arange(slots, dtype=jnp.uint32)
    low_bits = jnp.uint32(2**32 - 1) >> jax.lax.clz(jnp.uint32(size) | 1)
    with jax.threefry_partitionable(True):  # Or else a longer draw would begin differently.
        ranks = jax.random.bits(jax.random.fold_in(key, 2 * epoch), (slots,), jnp.uint32)
    ranked = jnp.sort(
        jnp.where(rows < size, ranks & ~low_bits | rows, ~jnp.uint32(0)), stable=False
    )
    return jnp.where(rows < size, ranked & low_bits, rows).astype(jnp.int32)
