"""FedOpt (Reddi et al. 2021): users run local SGD, and the server steps along their mean delta."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_dp.engine.constants import Precompute
from fedjax_dp.engine.rounds import Algorithm, User
from fedjax_dp.methods.local_sgd import ClientOptions, ClientRates
from fedjax_dp.methods.server import ServerOptions, ServerRates, server_optimizer

# (options, frozen, params, rates, user) -> (delta, loss)
LocalTraining = Callable[[ClientOptions, Any, Any, ClientRates, User], tuple[Any, jax.Array]]


class Hyper(NamedTuple):
    client: ClientRates
    server: ServerRates


def fedopt(
    train_locally: LocalTraining,
    client_options: ClientOptions,
    server_options: ServerOptions,
    precompute: Precompute | None = None,
) -> Algorithm:
    def init(params: Any, hyper: Hyper) -> Any:
        return server_optimizer(server_options, hyper.server).init(params)

    def client(frozen: Any, params: Any, hyper: Hyper, user: User) -> tuple[Any, jax.Array]:
        return train_locally(client_options, frozen, params, hyper.client, user)

    def update(params: Any, state: Any, hyper: Hyper, mean_delta: Any) -> tuple[Any, Any]:
        optimizer = server_optimizer(server_options, hyper.server)
        step, state = optimizer.update(jax.tree.map(jnp.negative, mean_delta), state, params)
        return optax.apply_updates(params, step), state

    return Algorithm(init, client, update, precompute)


def holding(names: Collection[str], algorithm: Algorithm) -> Algorithm:
    """`algorithm` on the other parameters. Those in `names` reach it with the frozen ones."""

    def rest(params: Any) -> Any:
        return {name: value for name, value in params.items() if name not in names}

    def client(frozen: Any, params: Any, hyper: Any, user: User) -> tuple[Any, jax.Array]:
        held = {name: params[name] for name in names}
        return algorithm.client(frozen | held, rest(params), hyper, user)

    def update(params: Any, state: Any, hyper: Any, mean: Any) -> tuple[Any, Any]:
        changed, state = algorithm.update(rest(params), state, hyper, mean)
        return params | changed, state

    return Algorithm(lambda params, hyper: algorithm.init(rest(params), hyper), client, update)
