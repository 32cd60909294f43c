"""What one user computes: epochs of minibatch SGD, starting from the server's parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_dp.aliases import Array, Params, PyTree, Scalar
from fedjax_dp.config.schema import ClientConfig
from fedjax_dp.engine.computation import User
from fedjax_dp.engine.shuffling import example_keys, shuffled

Delta = TypeVar("Delta")
# (params, x [N, ...], a random key per example [N]) -> logits [N, K]
Apply = Callable[[Params, jax.Array, jax.Array], jax.Array]
# (params, x, y, a random key per example [N]) -> losses [N]. The first three are any pytrees.
Losses = Callable[[PyTree, PyTree, PyTree, jax.Array], jax.Array]
# (a batch's mean loss as a function of params, params) -> its value, and the gradient to follow
Differentiate = Callable[[Callable[[PyTree], jax.Array], PyTree], tuple[jax.Array, PyTree]]


class Batch(NamedTuple):
    """One step's examples: their `rows` among the user's slots, which are `real`, and keys."""

    rows: jax.Array | slice
    real: jax.Array
    keys: jax.Array

    def mean_loss(self, losses: Losses, user: User, params: PyTree) -> jax.Array:
        """Averages over the real examples only, so that a short batch is exact."""
        x, y = jax.tree.map(lambda column: column[self.rows], (user.x, user.y))
        total = jnp.where(self.real, losses(params, x, y, self.keys), 0).sum()
        return total / jnp.maximum(self.real.sum(), 1)

    def loss_and_gradient(self, logits: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the mean loss of the batch's `logits` [n, K], and its gradient in them."""
        losses, errors = losses_and_errors(logits, y[self.rows])
        count = jnp.maximum(self.real.sum(), 1)
        gradient = jnp.where(self.real[:, None], errors * (1 / count), 0)
        return jnp.where(self.real, losses, 0).sum() / count, gradient


def train_locally(
    losses: Losses,
    params: PyTree,
    optimizer: optax.GradientTransformation,
    client: ClientConfig,
    user: User,
    differentiate: Differentiate = lambda loss, params: jax.value_and_grad(loss)(params),
) -> tuple[PyTree, jax.Array]:
    """Trains `params` on one user's examples. A variant of local SGD is only another optimiser.

    Args:
        losses: gives each example's loss.
        params: where the user starts.
        optimizer: starts afresh. Its extra arguments are the `delta` so far and a line search's.
        client: has the `epochs` and the `batch_size`.
        user: its `x` and `y` are any pytrees of arrays [slots, ...].
        differentiate: gives a batch's loss and gradient.

    Returns:
        The final minus the initial parameters, and the mean loss over the steps.
    """
    update = optax.with_extra_args_support(optimizer).update

    def step(carry: PyTree, batch: Batch) -> tuple[PyTree, jax.Array]:
        delta, state = carry
        # Written out once. XLA would otherwise add them for each use, from a copy of the delta.
        now = jax.lax.optimization_barrier(optax.apply_updates(params, delta))
        loss_at = functools.partial(batch.mean_loss, losses, user)
        loss, gradient = differentiate(loss_at, now)
        # A line search refuses any extra argument that its `value_fn` does not take.
        search = {"value": loss, "grad": gradient, "value_fn": lambda at, delta=None: loss_at(at)}
        change, state = update(gradient, state, now, delta=delta, **search)
        return (optax.apply_updates(delta, change), state), loss

    # The delta is carried, not the parameters: subtracting those later would lose its low bits.
    start = optax.tree.zeros_like(params), optimizer.init(params)
    (delta, _), loss = over_batches(step, start, client, user)
    return delta, loss


def local_sgd(
    logits: Apply,
    params: Params,
    client: ClientConfig,
    user: User,
    optimizer: optax.GradientTransformation | None = None,
) -> tuple[Params, jax.Array]:
    """Trains a classifier with `train_locally`, by default with `sgd` and no gradient clipping."""
    return train_locally(losses_of(logits), params, optimizer or sgd(client), client, user)


def losses_of(logits: Apply) -> Losses:
    return lambda params, x, y, keys: cross_entropy(logits(params, x, keys), y)


def sgd(client: ClientConfig, clips: bool = False) -> optax.GradientTransformationExtraArgs:
    """Builds the users' SGD. FedProx (Li et al. 2020) adds `client.proximal` / 2 x |delta|^2."""

    def change(gradient: jax.Array, delta: jax.Array) -> jax.Array:
        gradient += client.proximal * delta
        return -step_size(client, jnp.square(gradient).sum(), clips) * gradient

    def update(gradient: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree) -> PyTree:
        return jax.tree.map(change, gradient, extra["delta"]), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def sgd_step(client: ClientConfig, delta: PyTree, gradient: PyTree, clips: bool = False) -> PyTree:
    """Returns the delta after one step of `sgd`."""
    change, _ = sgd(client, clips).update(gradient, (), delta=delta)
    return optax.tree.add(delta, change)


def full_gradient(logits: Apply, params: Params, client: ClientConfig, user: User) -> Params:
    """Returns the gradient of the user's mean loss at `params`, computed a batch at a time."""

    def add(total: Params, batch: Batch) -> tuple[Params, jax.Array]:
        loss, gradient = jax.value_and_grad(batch.mean_loss, 2)(losses_of(logits), user, params)
        share = batch.real.sum() / jnp.maximum(user.size, 1)
        return jax.tree.map(lambda t, g: t + share * g, total, gradient), loss

    one_epoch = dataclasses.replace(client, epochs=1)
    return over_batches(add, optax.tree.zeros_like(params), one_epoch, user)[0]


def over_batches(
    step: Callable[[Delta, Batch], tuple[Delta, jax.Array]],
    start: Delta,
    client: ClientConfig,
    user: User,
    unroll_first: bool = False,
) -> tuple[Delta, jax.Array]:
    """Folds `step` over the user's batches in every epoch, and averages the losses it returns.

    With `unroll_first`, a user of one batch takes its first step outside the loop, from `start`.
    """
    slots = len(jax.tree.leaves(user.x)[0])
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
        keys = example_keys(user.key, epoch, rows)
        batch = Batch(rows if several else np.s_[:], positions < user.size, keys)
        state, loss = step(carry[0], batch)
        return state, carry[1] + loss

    steps = client.epochs * batches
    carry, done = (start, jnp.float32(0)), 0
    if not several and (unroll_first or steps == 1):  # Outside a loop, lanes share all parameters.
        carry, done = body(0, carry), 1
    if several or done < steps:
        carry = jax.lax.fori_loop(done, steps, body, carry)
    end, total_loss = carry
    return end, total_loss / jnp.maximum(steps, 1)


def step_size(client: ClientConfig, squared_norm: jax.Array, clips: bool) -> Scalar:
    """Returns the factor on one tensor's gradient, which it `clips` as Keras's `clipnorm` does."""
    if not clips:  # XLA then drops the norm.
        return client.learning_rate
    norm = jnp.sqrt(jnp.maximum(squared_norm, 0))
    return client.learning_rate * client.clip_norm / jnp.maximum(norm, client.clip_norm)


def losses_and_errors(logits: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes `cross_entropy` [N] and its gradient [N, K], from one exponential of the logits."""
    if y.ndim == 2:
        # Written out, because optax's goes through log1p, which XLA does not vectorise on a CPU.
        small = jnp.exp(-jnp.abs(logits))
        softplus = jnp.maximum(logits, 0) + jnp.log(1 + small)
        sigmoid = jnp.where(logits > 0, 1, small) / (1 + small)
        return (softplus - logits * y).mean(axis=-1), (sigmoid - y) / y.shape[1]
    largest = logits.max(axis=-1, keepdims=True)
    odds = jnp.exp(logits - largest)
    total = odds.sum(axis=-1, keepdims=True)
    losses = jnp.log(total) + (largest - jnp.take_along_axis(logits, y[:, None], -1, mode="clip"))
    return losses[:, 0], odds * (1 / total) - jax.nn.one_hot(y, logits.shape[-1])


@jax.custom_jvp
def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Returns losses [N]: softmax for class indices [N], the mean sigmoid for multi-hot [N, K]."""
    return losses_and_errors(logits, y)[0]


@cross_entropy.defjvp
def _cross_entropy_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Differentiates with fewer passes over the logits than automatic differentiation."""
    losses, errors = losses_and_errors(*primals)
    return losses, (errors * tangents[0]).sum(axis=-1)
