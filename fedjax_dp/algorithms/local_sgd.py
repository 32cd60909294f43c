"""What one user computes: epochs of minibatch SGD, starting from the server's parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_dp.engine.rounds import User

# (frozen, params, x [N, ...], y [N, ...], a random key per example [N]) -> losses [N]
Loss = Callable[[Any, Any, jax.Array, jax.Array, jax.Array], jax.Array]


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


def local_sgd(
    loss: Loss, options: ClientOptions, frozen: Any, params: Any, rates: ClientRates, user: User
) -> tuple[Any, jax.Array]:
    """Returns final minus initial parameters, and the mean loss over the steps."""
    slots = len(user.x)
    width = min(options.batch_size, slots)
    batches = -(-user.size // width) if slots > width else 1
    if slots > width:
        epochs = jnp.arange(options.epochs)
        order = jax.vmap(lambda epoch: shuffled(user.key, epoch, user.size, slots))(epochs)

    def step(t: Any, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        delta, total_loss = carry
        epoch, batch = jnp.divmod(t, jnp.maximum(batches, 1))
        positions = batch * width + jnp.arange(width)
        real = positions < user.size
        if slots > width:
            rows = order[epoch, positions]
            x, y = user.x[rows], user.y[rows]
        else:  # One batch holds everything, so its order does not matter.
            rows, x, y = positions, user.x, user.y
        keys = _example_keys(user.key, "augment", epoch, rows)

        def batch_loss(delta: Any) -> jax.Array:
            losses = loss(frozen, jax.tree.map(jnp.add, params, delta), x, y, keys)
            return jnp.where(real, losses, 0).sum() / jnp.maximum(real.sum(), 1)

        def descend(delta: jax.Array, gradient: jax.Array) -> jax.Array:
            gradient += rates.proximal * delta
            if options.clips_gradients:
                norm = jnp.sqrt(jnp.square(gradient).sum())
                gradient *= rates.clip_norm / jnp.maximum(norm, rates.clip_norm)
            return delta - rates.learning_rate * gradient

        value, gradients = jax.value_and_grad(batch_loss)(delta)
        return jax.tree.map(descend, delta, gradients), total_loss + value

    # The delta is carried, not the parameters: subtracting those later would lose its low bits.
    start = jax.tree.map(jnp.zeros_like, params), jnp.float32(0)
    steps = options.epochs * batches
    if options.epochs == 1 and slots == width:
        delta, total_loss = step(0, start)  # Without a loop, all lanes share all parameters.
    else:
        delta, total_loss = jax.lax.fori_loop(0, steps, step, start)
    return delta, total_loss / jnp.maximum(steps, 1)


def shuffled(key: jax.Array, epoch: Any, size: Any, slots: int) -> jax.Array:
    """A random order of range(size), then the padding. The order does not depend on `slots`."""
    rows = jnp.arange(slots)
    ranks = jax.vmap(jax.random.uniform)(_example_keys(key, "shuffle", epoch, rows))
    return jnp.argsort(jnp.where(rows < size, ranks, 2.0))


def _example_keys(key: jax.Array, purpose: str, epoch: Any, rows: jax.Array) -> jax.Array:
    key = jax.random.fold_in(key, 2 * epoch + ("shuffle", "augment").index(purpose))
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
