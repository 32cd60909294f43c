"""The parts of `fedopt` that an algorithm of the user's own can build on. They are public."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.config.schema import ClientConfig, ServerConfig
from fedjax_dp.engine.computation import Hyper, User
from fedjax_dp.methods import fedopt
from fedjax_dp.methods.local_sgd import losses_of, sgd, train_locally
from fedjax_dp.methods.own import Examples, Settings

Section = TypeVar("Section", ClientConfig, ServerConfig)
Loss = Callable[[Params], jax.Array]
_NO_BOUND = 2.0**64  # Over any finite norm in float32. As a power of two, it cancels exactly.


def local_sgd(
    logits: Callable[[Params, jax.Array], jax.Array],
    params: Params,
    user: Examples,
    settings: Settings,
    gradient: Callable[[Loss, Params], Params] | None = None,
) -> tuple[Params, jax.Array]:
    """Trains on a user's examples as `fedopt` does, by the `client.*` settings.

    Args:
        logits, params, user, settings: as an `Algorithm`'s client gets them.
        gradient: (loss, params) -> a step's gradient, in place of `jax.grad(loss)(params)`.
            `loss(params)` is the mean loss of the step's batch.

    Returns:
        The final minus the initial parameters, and the mean loss over the steps.
    """
    client = _section(ClientConfig, "client", settings)
    bound = jnp.where(client.clip_norm > 0, client.clip_norm, _NO_BOUND)
    client = dataclasses.replace(client, clip_norm=bound)  # type: ignore[arg-type]
    examples = User(user.x, user.y, user.real.sum(), user.key)
    losses = losses_of(lambda params, x, keys: logits(params, x))

    def differentiate(loss: Loss, now: Params) -> tuple[jax.Array, Params]:
        return (loss(now), gradient(loss, now)) if gradient else jax.value_and_grad(loss)(now)

    return train_locally(losses, params, sgd(client, clips=True), client, examples, differentiate)


def server_init(params: Params, settings: Settings) -> PyTree:
    """Starts the optimiser that the `server.*` settings describe, as an `Algorithm`'s `init`.

    Args:
        params: the tensors that it will move.
        settings: as an `Algorithm`'s functions get them.

    Returns:
        The first state for `server_update`.
    """
    return fedopt.init(params, _hyper(settings))


def server_update(
    params: Params, state: PyTree, mean: Params, settings: Settings
) -> tuple[Params, PyTree]:
    """Takes that optimiser's step along the users' mean delta, as an `Algorithm`'s `update`.

    Args:
        params, mean: the tensors that `server_init` was given, and a mean delta for each.
        state: from `server_init`, or from the round before.
        settings: as an `Algorithm`'s functions get them.

    Returns:
        The next parameters and the next state.
    """
    return fedopt.update(params, state, _hyper(settings), mean)


def _hyper(settings: Settings) -> Hyper:
    return Hyper(server=_section(ServerConfig, "server", settings), rounds=settings["rounds"])


def _section(kind: type[Section], name: str, settings: Settings) -> Section:
    keys = [field.name for field in dataclasses.fields(kind)]
    return kind(**{key: settings[f"{name}.{key}"] for key in keys})
