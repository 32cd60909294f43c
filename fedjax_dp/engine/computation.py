"""What a stage computes, in the form that the engine runs: pure functions over pytrees."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Array, Json, Params, PyTree, Scalar
from fedjax_dp.config.rules import Role
from fedjax_dp.config.schema import ClientConfig, HeadConfig, ServerConfig
from fedjax_dp.plugins import Code


class User(NamedTuple):
    """One user's examples in one round.

    Attributes:
        x, y: [slots, ...]. The first `size` are real, and the rest repeat the user's first one.
        key: for shuffling and augmentation. It derives from the seed, the round and the user's id.
        gram: x @ x.T [slots, slots], if the executor has kept it.
        round: counted from 1.
        clip: the bound that its vector will be clipped to, or None without privacy.
        state: what it kept from its last turn, if the computation has `init_user`.
        id: an int32 from 0 that comes from its own id, whatever the round and the other users.
    """

    x: jax.Array
    y: jax.Array
    size: jax.Array
    key: jax.Array
    gram: jax.Array | None = None
    round: jax.Array | None = None
    clip: jax.Array | None = None
    state: PyTree = None
    id: jax.Array | None = None


def gram_matrix(x: jax.Array) -> jax.Array:
    """[n, d] -> [n, n]. One routine serves all, since unstable SGD amplifies any difference."""
    return jnp.matmul(x, x.T, precision="highest")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hyper:
    """The settings inside a round, as a pytree: the `TRACED` ones are leaves, and the rest static.

    `rounds` is the stage's, and `noise_on_mean` a standard deviation, over the clip bound. Where
    the server averages `rounds_a_step` rounds before it moves, `rounds` counts those steps.
    `turnout` is the share of the users that a round expects to hear from, and `users` the public
    number of those whose data is at hand. `own` has the traced settings of the user's algorithm.
    """

    client: ClientConfig = dataclasses.field(default_factory=ClientConfig)
    server: ServerConfig = dataclasses.field(default_factory=ServerConfig)
    head: HeadConfig = dataclasses.field(default_factory=HeadConfig)
    rounds: int = dataclasses.field(default=1, metadata={"static": True})
    noise_on_mean: Scalar = 0.0
    rounds_a_step: Scalar = 1
    turnout: Scalar = 1.0
    users: Scalar = math.inf
    own: Mapping[str, Scalar] = dataclasses.field(default_factory=dict)


for _section in (ClientConfig, ServerConfig, HeadConfig):
    _roles = {field.name: field.metadata["role"] for field in dataclasses.fields(_section)}
    jax.tree_util.register_dataclass(
        _section,
        data_fields=[name for name, role in _roles.items() if Role.TRACED in role],
        meta_fields=[name for name, role in _roles.items() if Role.TRACED not in role],
    )


class Batching(NamedTuple):
    """How a built-in client goes through a user's examples.

    Attributes:
        batch_size: the examples in one of its steps. None: all of them.
        epochs: how often it goes through the examples.
        reads_gram: whether it reads `User.gram`, where a user has no more slots than features.
        reads_lazily: whether a user of several batches had best get its x as `packing.Lazy`.
    """

    batch_size: int | None = None
    epochs: int = 1
    reads_gram: bool = False
    reads_lazily: bool = False


class LocalSteps(NamedTuple):
    """A client that is minibatch SGD, taken apart so that users' steps can share a batch.

    Attributes:
        trained: the part of the parameters that a user's delta is for.
        loss: (frozen, params, delta, x [n, ...], y, keys [n]) -> the summed loss at params + delta.
        descend: (settings, delta, the gradient of a batch's mean loss) -> the next delta.
        by_tensor: whether `descend` treats each tensor on its own, and so needs them apart.
    """

    trained: Callable[[Params], Params]
    loss: Callable[[Params, Params, Params, Array, Array, Array], jax.Array]
    descend: Callable[[ClientConfig, PyTree, PyTree], PyTree]
    by_tensor: bool


class Traffic(NamedTuple):
    """How many numbers a user sends and receives in a round, and receives as the stage begins."""

    sent: int
    received: int
    received_first: int = 0
    declared_upload: Callable[[Hyper], int] | None = None  # In bytes, if users compress it.


class Computation(NamedTuple):
    """The two halves of a round.

    Attributes:
        client: (frozen, params, hyper, user) -> (vector, loss). The vector is any tree of arrays
            and `LowRank` matrices, and the loss is only logged.
        update: (params, server state, hyper, mean) -> (params, server state). In a private run
            it never sees anything of the users but their noised mean.
        init: (params, hyper) -> the first server state.
        traffic: by default the trained tensors, each way.
        batching: None for the user's own code, which gets all of a user's examples at once.
        code: names the user's own code, if that is what runs.
        local_steps: `client` once more, for an executor that lets users share batches.
        inputs: (params, features [..., d]) -> what `client` gets as x. It must treat each row on
            its own, and not change during the stage, so that an executor can apply it just once.
        broadcast: (params, server state) -> what `client` gets as params.
        describe: (the run's final params, the last server state, hyper) -> what the stage chose
            for itself, for the summary. The state is None unless this stage is the run's last.
        init_user: (params, hyper) -> each user's first state. With it, `client` finds `user.state`,
            and returns (vector, loss, state).
    """

    client: Callable[[Params, Params, Hyper, User], tuple[PyTree, ...]]
    update: Callable[[Params, PyTree, Hyper, PyTree], tuple[Params, PyTree]]
    init: Callable[[Params, Hyper], PyTree] = lambda params, hyper: ()
    traffic: Traffic = Traffic(0, 0)
    batching: Batching | None = None
    code: Code | None = None
    local_steps: LocalSteps | None = None
    inputs: Callable[[Params, Array], Array] | None = None
    broadcast: Callable[[Params, PyTree], PyTree] = lambda params, state: params
    describe: Callable[[Params, PyTree, Hyper], Json] = lambda params, state, hyper: {}
    init_user: Callable[[Params, Hyper], PyTree] | None = None
