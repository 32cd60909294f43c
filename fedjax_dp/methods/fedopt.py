"""FedOpt (Reddi et al. 2021): users run local SGD, and the server steps along their mean delta."""

import functools
from collections.abc import Set

import jax
import jax.numpy as jnp
import optax

from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.config.schema import ClientConfig, keys_of
from fedjax_dp.engine.computation import Computation, Hyper, SharedPadding, User
from fedjax_dp.methods import server
from fedjax_dp.methods.linear_sgd import linear_sgd
from fedjax_dp.methods.local_sgd import local_sgd
from fedjax_dp.methods.method import (
    Method,
    MethodConfig,
    Stage,
    Workload,
    sampled_keys,
    sampled_plan,
)


def stages(config: MethodConfig, population: int) -> list[Stage]:
    plan = sampled_plan("fedopt", config, population)
    return [Stage(plan, functools.partial(computation, config.client))]


def reads(config: MethodConfig) -> Set[str]:
    return sampled_keys(config) | keys_of("client.") | server.reads(config.server.optimizer)


def computation(settings: ClientConfig, workload: Workload) -> Computation:
    """A user's vector is its delta: its parameters after local training, minus the server's."""
    clips_gradients, padding = settings.clip_norm > 0, SharedPadding(settings.batch_size)
    if workload.on_features:
        padding = SharedPadding(
            settings.batch_size, workload.splits["train"].x.shape[1], reads_gram=True
        )

    def client(
        frozen: Params, params: Params, hyper: Hyper, user: User
    ) -> tuple[PyTree, jax.Array]:
        if workload.on_features:
            return linear_sgd(params, hyper.client, user, clips_gradients)
        logits = functools.partial(workload.logits, frozen)
        return local_sgd(logits, params, hyper.client, user, clips_gradients)

    return Computation(client, update, init, padding=padding)


def init(params: Params, hyper: Hyper) -> optax.OptState:
    return server.optimizer(hyper.server, hyper.rounds).init(params)


def update(
    params: Params, state: optax.OptState, hyper: Hyper, mean_delta: Params
) -> tuple[PyTree, optax.OptState]:
    gradient = jax.tree.map(jnp.negative, mean_delta)
    step, state = server.optimizer(hyper.server, hyper.rounds).update(gradient, state, params)
    return optax.apply_updates(params, step), state


FEDOPT = Method(stages, reads)
