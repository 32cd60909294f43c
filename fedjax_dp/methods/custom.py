"""An algorithm of the user's own, and its form for the engine."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_dp.engine import rounds
from fedjax_dp.errors import InputError
from fedjax_dp.methods.local_sgd import Logits

Settings = Mapping[str, Any]


class User(NamedTuple):
    """One user's examples x and labels y [slots, ...]. Slots that are not `real` are padding."""

    x: jax.Array
    y: jax.Array
    real: jax.Array
    key: jax.Array


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """What a user sends, and what the server does with the mean. All are pure JAX functions.

    `settings` has `rounds` and the `client.*` and `server.*` settings by dotted key.

    Attributes:
        client: (logits, params, user, settings) -> (vector, loss). The vector is any tree of
            arrays, and `logits(params, x)` is the model.
        update: (params, state, mean, settings) -> (params, state). In a private run, `mean` is the
            noised mean of the clipped vectors.
        init: params -> the server's first state, which is any tree of arrays.
    """

    client: Callable[[Callable[[Any, jax.Array], jax.Array], Any, User, Settings], tuple[Any, Any]]
    update: Callable[[Any, Any, Any, Settings], tuple[Any, Any]]
    init: Callable[[Any], Any] = lambda params: ()


def for_engine(own: Algorithm, logits: Logits, constants: Settings) -> rounds.Algorithm:
    """The engine's `hyper` has the traced settings, and `constants` the others."""

    def client(frozen: Any, params: Any, hyper: Settings, user: rounds.User) -> tuple[Any, Any]:
        key, augmenting = jax.random.split(user.key)

        def model(params: Any, x: jax.Array) -> jax.Array:
            return logits(frozen, params, x, jax.random.split(augmenting, len(x)))

        examples = User(user.x, user.y, jnp.arange(len(user.x)) < user.size, key)
        vector, loss = own.client(model, dict(params), examples, {**constants, **hyper})
        return jax.tree.map(jnp.float32, vector), jnp.float32(loss).reshape(())

    def init(params: Any, hyper: Settings) -> Any:
        return jax.tree.map(jnp.asarray, own.init(dict(params)))

    def update(params: Any, state: Any, hyper: Settings, mean: Any) -> tuple[Any, Any]:
        return own.update(dict(params), state, mean, {**constants, **hyper})

    return rounds.Algorithm(init, client, update)


class Traced(NamedTuple):
    """`program` is what an algorithm computes, as text, and `sent` its vector's size."""

    program: str
    sent: int


def trace(
    algorithm: rounds.Algorithm, frozen: Any, params: Any, hyper: Any, x: Any, y: Any
) -> Traced:
    """Follows one round of one user with the examples x and y. Nothing is compiled."""

    def one_round(frozen: Any, params: Any, hyper: Any, x: Any, y: Any, size: Any) -> Any:
        state, user = algorithm.init(params, hyper), rounds.User(x, y, size, jax.random.key(0))
        vector, _ = algorithm.client(frozen, params, hyper, user)
        after = algorithm.update(params, state, hyper, vector)
        found, wanted = (jax.tree.map(_kind, each) for each in (after, (params, state)))
        if found != wanted:
            raise InputError(f"update must return (params, state) as {wanted}, not {found}")
        if "key<" in str(wanted[1]):
            raise InputError("a random key cannot be saved in the state. Use jax.random.key_data")
        if not jax.tree.leaves(vector):
            raise InputError("client must return a vector that holds an array")
        return vector, after

    lowered = jax.jit(one_round).lower(frozen, params, hyper, x, y, len(x))
    return Traced(
        lowered.as_text(), sum(leaf.size for leaf in jax.tree.leaves(lowered.out_info[0]))
    )


def _kind(leaf: Any) -> str:
    return f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}"
