"""SCAFFOLD (Karimireddy et al. 2020, arXiv 1910.06378), option II, with one clipped vector.

    user:    delta += SGD's step + control - own control, for each of its K steps
             own control += delta / K - control
    server:  control += turnout x (mean of delta / K - control);  the optimiser takes the mean

A control here is a mean local step: the paper's control variate times minus the learning rate. The
change in a user's control follows from its delta and the public control, so the server needs only
the noised mean. That is why a user sends its delta over its batches in an epoch, and takes its own
control from what is left of that after clipping.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from fedjax_dp.aliases import Params, PyTree, Scalar
from fedjax_dp.engine.computation import Batching, Computation, Hyper, Traffic, User
from fedjax_dp.methods import fedopt, method
from fedjax_dp.methods.local_sgd import local_sgd, sgd
from fedjax_dp.methods.method import Method, MethodConfig, Workload
from fedjax_dp.models import tuning
from fedjax_dp.privacy.aggregators import clip_factors


def computation(config: MethodConfig, workload: Workload) -> Computation:
    """The server's state is its optimiser's and its control. A user's is its own control."""
    settings = config.client

    def client(frozen: Params, received: PyTree, hyper: Hyper, user: User) -> tuple[PyTree, ...]:
        params, control = received
        logits = functools.partial(workload.logits, frozen | tuning.held(params))
        correction = optax.tree.sub(control, user.state)
        corrected = optax.chain(
            sgd(hyper.client, clips=settings.clip_norm > 0),
            optax.stateless(lambda change, _: optax.tree.add(change, correction)),
        )
        delta, loss = local_sgd(logits, tuning.trained(params), hyper.client, user, corrected)
        batches = jnp.maximum(-(-user.size // settings.batch_size), 1)
        vector = jax.tree.map(lambda leaf: leaf / batches, delta)
        kept: Scalar = 1 if user.clip is None else clip_factors(optax.tree.norm(vector), user.clip)
        state = jax.tree.map(lambda v, c: kept * v / settings.epochs - c, vector, correction)
        return vector, loss, state

    def no_control(params: Params, hyper: Hyper) -> Params:
        return optax.tree.zeros_like(tuning.trained(params))

    def init(params: Params, hyper: Hyper) -> PyTree:
        return fedopt.init(params, hyper), no_control(params, hyper)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        params, optimizer = fedopt.update(params, state[0], hyper, mean)
        control = jax.tree.map(
            lambda c, v: c + hyper.turnout * (v / settings.epochs - c), state[1], mean
        )
        return params, (optimizer, control)

    size = optax.tree.size(tuning.trained(workload.model.params))
    return Computation(
        client,
        update,
        init,
        Traffic(size, 2 * size),
        Batching(settings.batch_size, epochs=settings.epochs),
        broadcast=lambda params, state: (params, state[1]),
        init_user=no_control,
    )


stages = method.one_stage("scaffold", computation)
SCAFFOLD = Method(stages, fedopt.reads, method.check_users_may_keep_state)
