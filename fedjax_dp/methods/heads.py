"""A linear head on whitened features, from one release of class sums or from a few gradients.

Every user's vector is X'A for its whitened features X [n, d], with a column of constants for the
bias. It is nearly always longer than 1, so the clipping makes every user count the same.

The constants were chosen on held-out CIFAR-100 users, with ResNet-18 features.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fedjax_dp.engine.rounds import Algorithm, User
from fedjax_dp.methods.local_sgd import cross_entropy
from fedjax_dp.methods.moments import Hyper, product, real_rows, stateless
from fedjax_dp.models import whitening

_CONSTANT = 0.1  # The bias's feature, beside rows of length 1.
_GAIN = 10.0  # A gradient shorter than 1 / _GAIN is not scaled up in full.
_LOGIT_NOISE = 1.0  # What all rounds' noise together may add to a logit.
_LARGEST_STEP = 0.6  # Times d, since the curvature on whitened rows of length 1 falls as 1 / d.


def default_rounds(population: int) -> int:
    """More users leave less noise, so the head can go further than a few stable steps take it."""
    return min(100, max(20, population // 200))


def class_statistics(multi_label: bool) -> Algorithm:
    """Linear discriminant analysis, taking the whitened features' covariance to be I / d."""

    def client(frozen: Any, params: Any, hyper: Hyper, user: User) -> tuple[Any, jax.Array]:
        y = _targets(params, user)
        # With several labels, a last one that every example has gives the negatives too.
        a = jnp.hstack([y, real_rows(user)]) if multi_label else y * _balance(y)
        return _with_bias(whitening.whitened(params, user.x), a, user.size), jnp.float32(jnp.nan)

    def update(params: Any, state: Any, hyper: Hyper, mean: Any) -> tuple[Any, Any]:
        solve = _each_label if multi_label else _one_of_many
        kernel, bias = solve(mean["head/kernel"], mean["head/bias"] / _CONSTANT, hyper.noise)
        return params | {"head/kernel": kernel, "head/bias": bias}, state

    return Algorithm(stateless, client, update)


def _one_of_many(sums: jax.Array, counts: jax.Array, noise: Any) -> tuple[jax.Array, jax.Array]:
    """From class sums [d, K] and counts [K]. Columns of one length keep noise from picking."""
    width, counts = len(sums), _at_least_noise(counts, noise)
    squared = jnp.square(sums).sum(axis=0)
    along = (squared - width * noise**2) * jax.lax.rsqrt(squared + 1e-30)  # The noiseless part.
    length = jnp.clip(along.sum() / counts.sum(), 1 / width, 1)
    return width * length * whitening.unit(sums.T).T, jnp.log(counts / counts.mean())


def _each_label(sums: jax.Array, counts: jax.Array, noise: Any) -> tuple[jax.Array, jax.Array]:
    """From sums [d, K + 1] and counts [K + 1], the last being those of all examples."""
    width = len(sums)
    with_, without = (_at_least_noise(n, noise) for n in (counts[:-1], counts[-1] - counts[:-1]))
    positive, negative = sums[:, :-1] / with_, (sums[:, -1:] - sums[:, :-1]) / without
    # What the noise adds to the squared lengths of those means, and of their difference.
    in_positive, in_negative = width * (noise / with_) ** 2, 2 * width * (noise / without) ** 2
    in_gap = in_positive + in_negative + 2 * width * noise**2 / (with_ * without)
    gap = positive - negative
    gain = width * jnp.clip(1 - in_gap / (jnp.square(gap).sum(axis=0) + 1e-30), 1 / width, 1)
    midpoint = ((positive**2 - negative**2).sum(axis=0) - in_positive + in_negative) / 2
    return gain * gap, jnp.log(with_ / without) - gain * midpoint


def _at_least_noise(counts: jax.Array, noise: Any) -> jax.Array:
    return jnp.maximum(counts, noise / _CONSTANT + 1e-9)


def descent(rounds: int, multi_label: bool) -> Algorithm:
    """Gradient descent from zero, with the longest step that the noise and stability allow."""

    def client(frozen: Any, params: Any, hyper: Hyper, user: User) -> tuple[Any, jax.Array]:
        x, y = whitening.whitened(params, user.x), _targets(params, user)
        logits = x @ params["head/kernel"] + params["head/bias"]
        error = (
            real_rows(user) * (y - jax.nn.sigmoid(logits)) if multi_label else _errors(logits, y)
        )
        loss = cross_entropy(logits, user.y) @ real_rows(user)[:, 0] / jnp.maximum(user.size, 1)
        return _with_bias(x, _GAIN * error, user.size), loss

    def update(params: Any, state: Any, hyper: Hyper, mean: Any) -> tuple[Any, Any]:
        kernel, bias = params["head/kernel"], params["head/bias"]
        step = _LOGIT_NOISE / (hyper.noise * rounds**0.5 + 1e-30)
        step = hyper.step * jnp.minimum(step, _LARGEST_STEP * len(kernel))
        moved = {
            "head/kernel": kernel + step * mean["head/kernel"],
            "head/bias": bias + step * _CONSTANT * mean["head/bias"],
        }
        return params | moved, state

    return Algorithm(stateless, client, update)


def _errors(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Labels minus probabilities [n, K], without two things that would use up the user's bound.

    One is which classes this user tends to have, which cancels between users: that is partly
    added to the logits. The other is examples that the model is far from getting right.
    """
    probabilities = jax.nn.softmax(logits + 0.6 * jnp.log(1 + y.sum(axis=0)))
    weights = (y * _balance(y) * jnp.sqrt(probabilities + 0.1)).sum(axis=1, keepdims=True)
    return weights * (y - probabilities)


def _targets(params: Any, user: User) -> jax.Array:
    """One-hot or multi-hot [slots, K], and zero for padding."""
    classes = len(params["head/bias"])
    return real_rows(user) * (user.y if user.y.ndim == 2 else jax.nn.one_hot(user.y, classes))


def _balance(y: jax.Array) -> jax.Array:
    """[K]: a user's frequent classes would otherwise take up nearly all of its bound."""
    return jax.lax.rsqrt(jnp.maximum(y.sum(axis=0), 1))


def _with_bias(x: jax.Array, a: jax.Array, size: jax.Array) -> dict[str, Any]:
    return {"head/kernel": product(x, a, size), "head/bias": _CONSTANT * a.sum(axis=0)}
