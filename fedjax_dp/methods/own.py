"""An algorithm of the user's own as a method. It is checked before anything compiles."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Set
from pathlib import Path

import jax
import jax.numpy as jnp

from fedjax_dp import files, plugins
from fedjax_dp.aliases import Array, Params, PyTree, Value
from fedjax_dp.config import own_settings
from fedjax_dp.config.schema import keys_of
from fedjax_dp.engine.computation import Computation, Hyper, Traffic, User
from fedjax_dp.engine.packing import padded
from fedjax_dp.errors import InputError
from fedjax_dp.methods.method import (
    Method,
    MethodConfig,
    Workload,
    check_users_may_keep_state,
    one_stage,
    sampled_keys,
)
from fedjax_dp.models import products

Settings = Mapping[str, PyTree]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Examples:
    """One user in one round.

    Attributes:
        x, y: its inputs and labels [slots, ...]. Slots that are not `real` are padding.
        round: counted from 1.
        id: its number, which is the same in every round.
        clip: the bound that its vector will be clipped to in this round. Infinite if there is none.
        state: what it kept from its last turn, if the algorithm has `init_user`.
        broadcast: what the server sent, if the algorithm has `broadcast`.
    """

    x: jax.Array
    y: jax.Array
    real: jax.Array
    key: jax.Array
    round: jax.Array | None
    id: jax.Array | None
    clip: jax.Array
    state: PyTree = None
    broadcast: PyTree = None


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """What a user sends, and what the server does with the mean. All are pure JAX functions.

    Their `settings` has `rounds` and the `client.*`, `server.*` and `own.*` settings by dotted key.
    `init` and `init_user` get it too, if they require a second argument.

    Attributes:
        client: (logits, params, user, settings) -> (vector, loss). The vector is any tree of
            arrays, and `logits(params, x)` is the model.
        update: (params, state, mean, settings) -> (params, state). In a private run, `mean` is the
            noised mean of the clipped vectors.
        init: params -> the server's first state, which is any tree of arrays.
        init_user: params -> each user's first state, which is any tree of arrays. With it, `client`
            finds `user.state`, and returns (vector, loss, state).
        broadcast: the server's state -> what `client` finds as `user.broadcast`.
        settings: the defaults of its own settings. `--config.own.NAME` overrides one.
        upload_bytes: (params, settings) -> what a user's vector takes to send, if it is compressed.
            It is only reported, and gets plain numbers, so it need not be a JAX function.
    """

    client: Callable[..., tuple[PyTree, ...]]
    update: Callable[[Params, PyTree, PyTree, Settings], tuple[Params, PyTree]]
    init: Callable[..., PyTree] = lambda params: ()
    init_user: Callable[..., PyTree] | None = None
    broadcast: Callable[[PyTree], PyTree] | None = None
    settings: Mapping[str, Value] = dataclasses.field(default_factory=dict, hash=False)
    upload_bytes: Callable[[Params, Settings], float] | None = None


def load(source: str) -> Algorithm:
    with plugins.user_errors(f"algorithm={source}", source):
        algorithm = plugins.load_object(source)
        if not isinstance(algorithm, Algorithm):
            raise InputError(f"it must be a fedjax_dp.Algorithm, not {type(algorithm).__name__}")
        return dataclasses.replace(algorithm, settings=own_settings.declared(algorithm.settings))


def defaults(source: str) -> Mapping[str, Value]:
    """Returns an algorithm's own settings. A sweep asks often, so its file runs once an edit."""
    if source == plugins.IN_MEMORY:  # All objects have this name.
        return load(source).settings
    with plugins.user_errors(f"algorithm={source}", source):
        text = plugins.source_digest(source, [])
    return _defaults(source, Path.cwd(), text)


@functools.cache
def _defaults(source: str, folder: Path, text: str) -> Mapping[str, Value]:
    return load(source).settings


def method(source: str) -> Method:
    """Makes a method of what `plugins.load_object` finds. A file is run when the stage is built."""

    def reads(config: MethodConfig) -> Set[str]:
        return sampled_keys(config) | keys_of("client.", "server.")

    def check(config: MethodConfig) -> None:
        if config.privacy.sampling == "fixed" and load(source).init_user:
            check_users_may_keep_state(config)

    stages = one_stage("custom", functools.partial(_checked_computation, source))
    return Method(stages, reads, check)


def _settings(algorithm: Algorithm, hyper: Hyper) -> Settings:
    sections = {"client": vars(hyper.client), "server": vars(hyper.server)}
    sections["own"] = {**algorithm.settings, **hyper.own}
    by_key = {f"{s}.{name}": v for s, values in sections.items() for name, v in values.items()}
    return {"rounds": hyper.rounds} | by_key


def _computation(algorithm: Algorithm, workload: Workload) -> Computation:
    settings = functools.partial(_settings, algorithm)

    def client(frozen: Params, received: PyTree, hyper: Hyper, user: User) -> tuple[PyTree, ...]:
        params, sent = received if algorithm.broadcast else (received, None)
        key, augmenting = jax.random.split(user.key)

        def logits(params: Params, x: jax.Array) -> jax.Array:
            with products.PLAIN(True):  # The user's code may take any derivative of this.
                return workload.logits(frozen, params, x, jax.random.split(augmenting, len(x)))

        real = jnp.arange(len(user.x)) < user.size
        # Fresh containers, so that code which changes them in place changes only its own.
        state, sent = jax.tree.map(lambda leaf: leaf, (user.state, sent))
        clip = jnp.float32(math.inf if user.clip is None else user.clip)
        examples = Examples(user.x, user.y, real, key, user.round, user.id, clip, state, sent)
        vector, loss, *kept = algorithm.client(logits, dict(params), examples, settings(hyper))
        if len(kept) != bool(algorithm.init_user):
            raise InputError("client must return (vector, loss), and with init_user also a state")
        return jax.tree.map(jnp.float32, vector), jnp.float32(loss).reshape(()), *kept

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        return algorithm.update(dict(params), state, mean, settings(hyper))

    def first(init: Callable[..., PyTree], params: Params, hyper: Hyper) -> PyTree:
        extra = [settings(hyper)] if _requires_two_arguments(init) else []
        return jax.tree.map(jnp.asarray, init(dict(params), *extra))

    def broadcast(params: Params, state: PyTree) -> PyTree:
        if not algorithm.broadcast:
            return params
        return params, jax.tree.map(jnp.asarray, algorithm.broadcast(state))

    init_user = functools.partial(first, algorithm.init_user) if algorithm.init_user else None
    init = functools.partial(first, algorithm.init)
    return Computation(client, update, init, broadcast=broadcast, init_user=init_user)


def _requires_two_arguments(function: Callable[..., PyTree]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:  # The latter: a built-in without a signature.
        return isinstance(error, TypeError)
    return False


def _checked_computation(source: str, config: MethodConfig, workload: Workload) -> Computation:
    """Traces one round of one user, to find mistakes, the traffic and the code's digest."""
    algorithm, model = load(source), workload.model
    settings = own_settings.applied(algorithm.settings, config.own, source)
    algorithm = dataclasses.replace(algorithm, settings=settings)
    computation = _computation(algorithm, workload)

    def one_round(frozen: Params, params: Params, hyper: Hyper, user: User) -> PyTree:
        state = computation.init(params, hyper)
        first = computation.init_user(params, hyper) if computation.init_user else None
        received = computation.broadcast(params, state)
        user = user._replace(key=jax.random.key(0), state=first)
        vector, _, *kept = computation.client(frozen, received, hyper, user)
        after = computation.update(params, state, hyper, vector)
        _require_alike("update must return (params, state)", after, (params, state))
        if kept:
            _require_alike("client must return the user's state", kept[0], first)
        if not jax.tree.leaves(vector):
            raise InputError("client must return a vector that holds an array")
        return vector, after, received[1] if algorithm.broadcast else None, first, kept

    slots = padded(min(workload.x.shape[0], config.client.max_examples))
    traced = own_settings.traced(algorithm.settings)
    hyper = Hyper(config.client, config.server, rounds=config.rounds, own=traced)
    with plugins.user_errors(f"algorithm={source}", source):
        x, y = workload.examples(slots)
        number, clip = jax.ShapeDtypeStruct((), "int32"), jax.ShapeDtypeStruct((), "float32")
        user = User(x, y, slots, None, round=number, clip=clip, id=number)  # type: ignore[arg-type]
        lowered = jax.jit(one_round).lower(model.frozen, model.params, hyper, user)
    vector, _, sent, *_ = lowered.out_info
    names = "client", "update", "init", "init_user", "broadcast"
    functions = filter(None, (getattr(algorithm, name) for name in names))
    code = plugins.Code(files.digest(lowered.as_text()), plugins.source_digest(source, functions))
    traffic = Traffic(_size(vector), _size((model.params, sent)))
    if algorithm.upload_bytes:
        declared = functools.partial(_declared_bytes, source, algorithm, model.params)
        declared(hyper)  # A mistake shows now, and not after the last round.
        traffic = traffic._replace(declared_upload=declared)
    return computation._replace(traffic=traffic, code=code)


def _declared_bytes(source: str, algorithm: Algorithm, params: Params, hyper: Hyper) -> int:
    with plugins.user_errors(f"algorithm={source}", source):
        if not callable(algorithm.upload_bytes):
            raise InputError("upload_bytes must be a function of (params, settings)")
        size = algorithm.upload_bytes(dict(params), _settings(algorithm, hyper))
        if jnp.shape(size) or not 0 < size < math.inf:
            raise InputError(f"upload_bytes must return one number above 0, not {size}")
        return math.ceil(size)


def _require_alike(rule: str, given: PyTree, wanted: PyTree) -> None:
    """Refuses a state that changes its shapes or types, or that a checkpoint cannot hold."""
    given, wanted = jax.tree.map(_kind, (given, wanted))
    if given != wanted:
        raise InputError(f"{rule} as {wanted}, not {given}")
    if "key<" in str(wanted):
        raise InputError("a random key cannot be saved in the state. Use jax.random.key_data")


def _kind(leaf: Array) -> str:
    return f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}"


def _size(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
