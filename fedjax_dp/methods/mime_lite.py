"""MimeLite (Karimireddy et al. 2020): users step with the server's optimiser, held as it is.

    user:    delta += step(gradient of a batch, state), for each batch; the state never changes
             sends (delta, the gradient of all its examples at the server's parameters)
    server:  params += mean delta;  state advances with the mean gradient

Both parts are one vector, so under privacy they are clipped and noised within one bound.
"""

import dataclasses
import functools
from collections.abc import Set

import jax
import optax

from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.engine.computation import Batching, Computation, Hyper, Traffic, User
from fedjax_dp.methods import method, server
from fedjax_dp.methods.local_sgd import full_gradient, local_sgd
from fedjax_dp.methods.method import Method, MethodConfig, VectorAndLoss, Workload
from fedjax_dp.models import tuning


def reads(config: MethodConfig) -> Set[str]:
    local = {"client.learning_rate", "client.epochs", "client.batch_size"}
    optimizer = server.reads(config.server.optimizer) - {"server.learning_rate"}
    return method.sampled_keys(config) | local | optimizer


def computation(config: MethodConfig, workload: Workload) -> Computation:
    def client(frozen: Params, received: PyTree, hyper: Hyper, user: User) -> VectorAndLoss:
        params, state = received
        start = tuning.trained(params)
        logits = functools.partial(workload.logits, frozen | tuning.held(params))

        held = optax.stateless(lambda g, now: _optimizer(hyper).update(g, state, now)[0])
        delta, loss = local_sgd(logits, start, hyper.client, user, held)
        return {"delta": delta, "gradient": full_gradient(logits, start, hyper.client, user)}, loss

    def init(params: Params, hyper: Hyper) -> optax.OptState:
        return _optimizer(hyper).init(tuning.trained(params))

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        trained = tuning.trained(params)
        _, state = _optimizer(hyper).update(mean["gradient"], state, trained)
        return params | optax.apply_updates(trained, mean["delta"]), state

    params = tuning.trained(workload.model.params)
    state = jax.eval_shape(init, params, Hyper(config.client, config.server))
    size = optax.tree.size(params)
    batching = Batching(config.client.batch_size, epochs=config.client.epochs)
    traffic = Traffic(2 * size, size + sum(leaf.size for leaf in jax.tree.leaves(state)))
    return Computation(
        client, update, init, traffic, batching, broadcast=lambda params, state: (params, state)
    )


def _optimizer(hyper: Hyper) -> optax.GradientTransformation:
    """Builds the server's optimiser with the users' learning rate. Its schedule goes by rounds."""
    settings = dataclasses.replace(hyper.server, learning_rate=hyper.client.learning_rate)
    return server.optimizer(settings, hyper.rounds)


MIME_LITE = Method(method.one_stage("mime_lite", computation), reads)
