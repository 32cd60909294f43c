"""FedOpt (Reddi et al. 2021): users run local SGD, and the server steps along their mean delta."""

import functools
from collections.abc import Set

import jax
import jax.numpy as jnp
import optax

from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.config.schema import ClientConfig, keys_of
from fedjax_dp.engine.computation import Batching, Computation, Hyper, LocalSteps, User
from fedjax_dp.methods import method, server
from fedjax_dp.methods.linear_sgd import kernel_steps_are_cheap, linear_sgd
from fedjax_dp.methods.local_sgd import cross_entropy, local_sgd, sgd, sgd_step
from fedjax_dp.methods.method import Method, MethodConfig, VectorAndLoss, Workload
from fedjax_dp.models import tuning, whitening


def reads(config: MethodConfig) -> Set[str]:
    return method.sampled_keys(config) | keys_of("client.") | server.reads(config.server.optimizer)


def computation(settings: ClientConfig, workload: Workload) -> Computation:
    """A user's vector is its delta: its parameters after local training, minus the server's."""
    clips = settings.clip_norm > 0
    batching = Batching(settings.batch_size, epochs=settings.epochs)
    if workload.on_features:
        whitens = whitening.MATRIX in workload.model.frozen  # It came with `model.start`.
        prompted = tuning.PROMPT_KERNEL in workload.model.frozen

        def head(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
            offset = tuning.prompt_logits(frozen, user.x) if prompted else None
            user = user._replace(x=whitening.whitened(frozen, user.x)) if whitens else user
            return linear_sgd(params, hyper.client, user, clips, offset)

        classes = len(workload.model.params["head/bias"])
        lazily = not (whitens or prompted) and kernel_steps_are_cheap(settings, classes)
        batching = batching._replace(reads_gram=not whitens, reads_lazily=lazily)
        return Computation(head, update, init, batching=batching)

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        logits = functools.partial(workload.logits, frozen | tuning.held(params))
        optimizer = sgd(hyper.client, clips)
        return local_sgd(logits, tuning.trained(params), hyper.client, user, optimizer)

    def loss(
        frozen: Params, params: Params, delta: Params, x: PyTree, y: PyTree, keys: PyTree
    ) -> jax.Array:
        now = params | {name: params[name] + change for name, change in delta.items()}
        return cross_entropy(workload.logits(frozen, now, x, keys), y).sum()

    step = functools.partial(sgd_step, clips=clips)
    steps = LocalSteps(tuning.trained, loss, step, by_tensor=clips)
    return Computation(client, update, init, batching=batching, local_steps=steps)


def init(params: Params, hyper: Hyper) -> optax.OptState:
    return server.optimizer(hyper.server, hyper.rounds).init(tuning.trained(params))


def update(params: Params, state: PyTree, hyper: Hyper, mean: Params) -> tuple[Params, PyTree]:
    trained, gradient = tuning.trained(params), jax.tree.map(jnp.negative, mean)
    step, state = server.optimizer(hyper.server, hyper.rounds).update(gradient, state, trained)
    return params | optax.apply_updates(trained, step), state


stages = method.one_stage("fedopt", lambda config, workload: computation(config.client, workload))
FEDOPT = Method(stages, reads)
