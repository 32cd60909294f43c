"""What one user computes: epochs of minibatch SGD, starting from the server's parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_dp.engine.rounds import User

# (frozen, params, x [N, ...], a random key per example [N]) -> logits [N, K]
Logits = Callable[[Any, Any, jax.Array, jax.Array], jax.Array]


class ClientOptions(NamedTuple):
    """The settings that shape the compiled program."""

    epochs: int
    batch_size: int
    clips_gradients: bool = False


class ClientRates(NamedTuple):
    """The settings that are traced.

    Attributes:
        proximal: FedProx's mu, which adds mu/2 |params - start|^2 to the loss (Li et al. 2020).
        clip_norm: the bound on each tensor's gradient at each step, as Keras's `clipnorm`.
    """

    learning_rate: Any
    proximal: Any = 0.0
    clip_norm: Any = 0.0


class Batch(NamedTuple):
    """Which of a user's slots a step uses. `rows` is a slice if it uses them all."""

    rows: Any
    real: jax.Array
    keys: jax.Array

    def mean_loss(self, logits: jax.Array, y: jax.Array) -> jax.Array:
        """Over the real examples only, so that a short batch is exact."""
        losses = cross_entropy(logits, y[self.rows])
        return jnp.where(self.real, losses, 0).sum() / jnp.maximum(self.real.sum(), 1)


def local_sgd(
    logits: Logits, options: ClientOptions, frozen: Any, params: Any, rates: ClientRates, user: User
) -> tuple[Any, jax.Array]:
    """Returns final minus initial parameters, and the mean loss over the steps."""

    def step(delta: Any, batch: Batch) -> tuple[Any, jax.Array]:
        def loss(delta: Any) -> jax.Array:
            now = jax.tree.map(jnp.add, params, delta)
            return batch.mean_loss(logits(frozen, now, user.x[batch.rows], batch.keys), user.y)

        def descend(delta: jax.Array, gradient: jax.Array) -> jax.Array:
            gradient += rates.proximal * delta
            return delta - step_size(options, rates, jnp.square(gradient).sum()) * gradient

        value, gradients = jax.value_and_grad(loss)(delta)
        return jax.tree.map(descend, delta, gradients), value

    # The delta is carried, not the parameters: subtracting those later would lose its low bits.
    return over_batches(step, jax.tree.map(jnp.zeros_like, params), options, user)


def over_batches(
    step: Callable[[Any, Batch], tuple[Any, jax.Array]],
    start: Any,
    options: ClientOptions,
    user: User,
) -> tuple[Any, jax.Array]:
    """Folds `step` over the user's batches in every epoch, and averages the losses it returns."""
    slots = len(user.x)
    width = min(options.batch_size, slots)
    several = slots > width  # If one batch holds everything, its order does not matter.
    batches = -(-user.size // width) if several else 1
    if several:
        epochs = jnp.arange(options.epochs)
        order = jax.vmap(lambda epoch: shuffled(user.key, epoch, user.size, slots))(epochs)

    def body(t: Any, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        epoch, index = jnp.divmod(t, jnp.maximum(batches, 1))
        positions = index * width + jnp.arange(width)
        rows = order[epoch, positions] if several else positions
        epoch_key = jax.random.fold_in(user.key, 2 * epoch + 1)  # Even numbers shuffle.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(epoch_key, rows)
        state, loss = step(
            carry[0], Batch(rows if several else np.s_[:], positions < user.size, keys)
        )
        return state, carry[1] + loss

    steps = options.epochs * batches
    if options.epochs == 1 and not several:
        end, total = body(0, (start, jnp.float32(0)))  # Without a loop, lanes share all parameters.
    else:
        end, total = jax.lax.fori_loop(0, steps, body, (start, jnp.float32(0)))
    return end, total / jnp.maximum(steps, 1)


def step_size(options: ClientOptions, rates: ClientRates, squared_norm: jax.Array) -> Any:
    """The factor on a tensor's gradient. XLA drops the norm where it is not used."""
    if not options.clips_gradients:
        return rates.learning_rate
    norm = jnp.sqrt(jnp.maximum(squared_norm, 0))
    return rates.learning_rate * rates.clip_norm / jnp.maximum(norm, rates.clip_norm)


@jax.custom_jvp
def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Losses [N]: softmax for class indices [N], or the mean sigmoid loss for multi-hot [N, K]."""
    if y.ndim == 2:
        # Written out, because optax's goes through log1p, which XLA does not vectorise on a CPU.
        softplus = jnp.maximum(logits, 0) - jnp.log(jax.nn.sigmoid(jnp.abs(logits)))
        return (softplus - logits * y).mean(axis=-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


@cross_entropy.defjvp
def _probabilities_minus_labels(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The closed form takes fewer passes over the logits than automatic differentiation."""
    logits, y = primals
    if y.ndim == 2:
        error = (jax.nn.sigmoid(logits) - y) / y.shape[1]
    else:
        error = jax.nn.softmax(logits) - jax.nn.one_hot(y, logits.shape[-1])
    return cross_entropy(logits, y), (error * tangents[0]).sum(axis=-1)


def shuffled(key: jax.Array, epoch: Any, size: Any, slots: int) -> jax.Array:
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
