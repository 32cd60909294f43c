"""FedOpt (Reddi et al. 2021): users run local SGD, and the server steps along their mean delta."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_dp.algorithms.local_sgd import ClientOptions, ClientRates, Loss, local_sgd
from fedjax_dp.algorithms.server import ServerOptions, ServerRates, server_optimizer
from fedjax_dp.engine.rounds import Algorithm, User


class Hyper(NamedTuple):
    client: ClientRates
    server: ServerRates


def fedopt(loss: Loss, client_options: ClientOptions, server_options: ServerOptions) -> Algorithm:
    def init(params: Any, hyper: Hyper) -> Any:
        return server_optimizer(server_options, hyper.server).init(params)

    def client(frozen: Any, params: Any, hyper: Hyper, user: User) -> tuple[Any, jax.Array]:
        return local_sgd(loss, client_options, frozen, params, hyper.client, user)

    def update(params: Any, state: Any, hyper: Hyper, mean_delta: Any) -> tuple[Any, Any]:
        optimizer = server_optimizer(server_options, hyper.server)
        step, state = optimizer.update(jax.tree.map(jnp.negative, mean_delta), state, params)
        return optax.apply_updates(params, step), state

    return Algorithm(init, client, update)


def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Losses [N]: softmax for class indices [N], or the mean sigmoid loss for multi-hot [N, K]."""
    if y.ndim == 2:
        return optax.sigmoid_binary_cross_entropy(logits, y.astype(logits.dtype)).mean(axis=-1)
    # The gradient of a one-hot product is elementwise, where that of an index is a slow scatter.
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, logits.shape[-1]))
