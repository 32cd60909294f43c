"""`dp_fedavg`: the engine's round as a function, for a loss and parameters of the user's own."""

import dataclasses
import functools
import hashlib
import itertools
import secrets
import zlib
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from fedjax_dp.aliases import Json, PyTree
from fedjax_dp.config.rules import integer
from fedjax_dp.config.schema import ClientConfig, Config, known
from fedjax_dp.data import spelling
from fedjax_dp.data.store import ClientData
from fedjax_dp.data.users import hashed
from fedjax_dp.engine import hardware, memory
from fedjax_dp.engine.computation import Batching, Computation, Hyper, User
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.round import (
    Job,
    Member,
    Placement,
    State,
    draw_round,
    finish_round,
    initial_state,
    settings_for,
    sum_cohort,
)
from fedjax_dp.errors import DivergedError, InputError, explained, some
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.methods.local_sgd import train_locally
from fedjax_dp.models import rewriting
from fedjax_dp.privacy import calibration, count, randomness
from fedjax_dp.privacy.plan import Plan, configured_stage

Loss = Callable[[PyTree, PyTree, jax.Array], jax.Array]
_Engine = tuple[Placement, Callable[..., PyTree]]  # With its compiled `finish_round`.


def dp_fedavg(
    loss: Loss,
    examples: PyTree,
    user_ids: ArrayLike,
    *,
    rounds: int = 100,
    cohort_size: int = 100,
    population: int | None = None,
    sampling: str = "poisson",
    epsilon: float = 8.0,
    delta: float | None = None,
    noise_multiplier: float | None = None,
    clip: float = 0.1,
    clip_quantile: float = 0.1,
    client_optimizer: optax.GradientTransformation = optax.sgd(0.1),  # noqa: B008
    server_optimizer: optax.GradientTransformation = optax.adam(0.01),  # noqa: B008
    epochs: int = 1,
    batch_size: int = 16,
    trainable: PyTree | Callable[[PyTree], PyTree] = None,
    seed: int | None = None,
) -> "Simulation":
    """Sets up DP-FedAvg (McMahan et al. 2018) with adaptive clipping (Andrew et al. 2021).

    Args:
        loss: (params, examples [n, ...], a random key) -> losses [n]. A batch is one user's.
        examples: any pytree of arrays [N, ...].
        user_ids: the user of each example [N], as integers or text.
        rounds: how many rounds the budget pays for.
        cohort_size, sampling: the (expected) users in a round, and how they are drawn.
        population: a public figure for the number of users. Unset: a noisy count.
        epsilon, delta: the budget of all rounds. An infinite epsilon trains without privacy.
        noise_multiplier: sets the noise, in place of `epsilon`.
        clip, clip_quantile: the first bound on a delta's norm, and the share of deltas that the
            bound adapts to leave unclipped. A share of 0 keeps it fixed.
        client_optimizer, epochs, batch_size: local training, which starts afresh at each turn.
        server_optimizer: takes minus the mean delta as its gradient. `optax.sgd(1.0)` is FedAvg.
        trainable: a mask, or a function of params that gives one, as `optax.masked` takes. Unset:
            all floating-point leaves.
        seed: makes a reproducible experiment, which is never fit for release. Unset: a secret.

    Returns:
        The simulation, whose `init` makes a state and whose `round` takes it one round on.
    """
    given = {
        "rounds": rounds,
        "cohort_size": cohort_size,
        "privacy.sampling": sampling,
        "privacy.epsilon": epsilon,
        "privacy.delta": delta,
        "privacy.noise_multiplier": noise_multiplier,
        "privacy.clip": clip,
        "privacy.clip_quantile": clip_quantile,
        "client.epochs": epochs,
        "client.batch_size": batch_size,
        "seed": seed,
    }
    checked = {key: known(key).checked(value, key.split(".")[-1]) for key, value in given.items()}
    if population is not None:
        checked["privacy.declared_population"] = integer(1, 10**10).check(population, "population")
    config = Config().changed(checked)
    if not callable(loss):
        raise InputError("loss must be a function (params, examples, key) -> losses.")
    for name, optimizer in (("client", client_optimizer), ("server", server_optimizer)):
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(
                f"{name}_optimizer must be an optax optimiser, such as optax.sgd(0.1)."
            )
    on_images = any(np.ndim(leaf) > 3 for leaf in jax.tree.leaves(examples))
    machine = hardware.start(dataclasses.replace(config.engine, compilation_cache=False), on_images)
    if jax.process_count() > 1:
        raise InputError("dp_fedavg uses one process. For several, use fedjax_dp.train.")
    users, ids = _grouped(examples, user_ids, config.for_release)
    parts = loss, client_optimizer, server_optimizer, trainable
    return Simulation(config, _plan(config, len(ids)), machine, users, ids, *parts)


class SimulationState(NamedTuple):
    """The whole tree of `params`, after `round` rounds. The rest is private, and holds the secret.

    `_replace` can change the first two, for a rule of your own. The state then has no guarantee.
    """

    params: PyTree
    round: int
    private: "_Private"


@dataclasses.dataclass(eq=False, repr=False)
class Simulation:
    """What `dp_fedavg` returns. No method changes a state, so any state can be used again."""

    _config: Config
    _plan: Plan
    _hardware: hardware.Hardware
    _users: ClientData
    _ids: np.ndarray  # As they were given, for each of the `_users`.
    _loss: Loss
    _client_optimizer: optax.GradientTransformation
    _server_optimizer: optax.GradientTransformation
    _trainable: PyTree
    _built: dict["_Tree", _Engine] = dataclasses.field(default_factory=dict)

    def init(self, params: PyTree) -> SimulationState:
        """Returns the first state, for any pytree of arrays. Those count as public."""
        tree = _Tree.of(params, self._trainable)
        if tree not in self._built:  # A second `init` compiles nothing.
            self._built[tree] = self._build(tree)
        stage, finish = self._built[tree]
        # With a secret of its own, each beginning has other cohorts and other noise.
        seed = secrets.randbits(256) if self._config.seed is None else self._config.seed
        # The optimisers hold their own rates, and each unused `Hyper` would be sent every round.
        job = Job([stage], [Member(self._plan, [cast(Hyper, None)], "dp_fedavg")], seed)
        trained, frozen = tree.split(params)
        state = self._hardware.replicate(initial_state(job, trained))
        private = _Private(tree, job, finish, state, frozen, self._placed(frozen))
        return private.shown(state)

    def round(self, state: SimulationState) -> tuple[SimulationState, Json]:
        """Draws a cohort, trains it, and moves the model by its noised mean delta.

        Returns:
            The next state, and metrics. Those under "unprotected" have no noise.
        """
        private = self._ready(state)
        job, before = private.job, private.state
        settings, draws = settings_for(job, 0), draw_round(job, state.round)
        sums = sum_cohort(job.placements[0], before, settings, draws)
        keys = draws.noise_keys
        if self._config.for_release:  # A state can come twice, and no draw may serve two sums.
            digest = hashlib.sha256()
            for leaf in jax.tree.leaves((before.clip, sums.contribution)):
                digest.update(np.asarray(leaf).tobytes())
            keys = randomness.noise_key(job.seed, "noise", state.round, digest.hexdigest())[None]
        after, report = private.finish(before, settings, sums, keys)
        tally, clip, finite = jax.tree.map(lambda leaf: leaf[0], jax.device_get(report))
        if not finite:
            raise DivergedError(
                f"Training diverged in round {state.round + 1}: the model has NaN or infinite "
                "values. Lower the optimisers' learning rates."
            )
        clips = self._config.privacy.enabled
        metrics = {"round": state.round + 1, "clip": float(clip) if clips else None}
        return private.shown(after), metrics | {"unprotected": tally.diagnostics(clips)}

    def guarantee(self, state: SimulationState) -> Guarantee:
        """Returns the guarantee of `state.params`: what its rounds and any noisy count spent."""
        private, plan = self._checked(state), self._plan
        if private.edited:
            plan = dataclasses.replace(plan, start_is_unprotected=True)
        elif state.round:
            so_far = dataclasses.replace(plan.stages[0], rounds=state.round)
            plan = dataclasses.replace(plan, stages=(so_far,))
        claim = plan.claim()
        if claim.private and not state.round:
            claim = dataclasses.replace(claim, epsilon=plan.count_epsilon, stages=())
        return dataclasses.replace(
            claim,
            declared_population=self._config.privacy.declared_population > 0,
            secret_seed=self._config.secret,
            screened=self._config.for_release,
        )

    def updates(self, state: SimulationState) -> tuple[np.ndarray, PyTree]:
        """Computes the deltas of the cohort that `round(state)` would draw, without protection.

        Returns:
            The users' ids [users], and their deltas [users, ...], neither clipped nor noised, in
            the tree of the parameters. A frozen leaf's are zeros that take no memory.
        """
        private = self._ready(state)
        stage, tree = private.job.placements[0], private.tree
        assert isinstance(stage.executor, VmappedUsers)
        settings, draws = settings_for(private.job, 0), draw_round(private.job, state.round)
        deltas = stage.executor.vectors(stage, private.state, settings, draws)
        shapes = [(len(draws.cohort), *np.shape(leaf)) for leaf in private.frozen]
        zeros = [np.broadcast_to(np.float32(0), shape) for shape in shapes]
        return self._ids[draws.cohort], tree.joined(jax.tree.leaves(deltas), zeros)

    def _ready(self, state: SimulationState) -> "_Private":
        """Refuses a round past the budget, and gives the executor the state's frozen leaves."""
        private = self._checked(state)
        if not 0 <= state.round < self._plan.rounds:
            raise InputError(
                f"The budget pays for {self._plan.rounds:,} rounds, and this state has taken "
                f"{state.round:,}. Call dp_fedavg with more rounds."
            )
        private.job.placements[0].executor.frozen_on_devices = private.frozen_on_devices
        return private

    def _checked(self, state: SimulationState) -> "_Private":
        """Returns the state's private part, with any changes that the user made to the rest."""
        private = state.private if isinstance(state, SimulationState) else None
        if private is None or private.job.members[0].plan is not self._plan:
            raise InputError("The state must come from this simulation's init or round.")
        leaves, structure = jax.tree.flatten(state.params)
        shapes = [leaf.shape for leaf in private.tree.leaves]
        if structure != private.tree.structure or list(map(np.shape, leaves)) != shapes:
            raise InputError("state.params must keep the tree and the shapes that init was given.")
        if state.round == private.round and all(map(_is_same, leaves, private.leaves)):
            return private
        trained, frozen = private.tree.split(state.params)
        params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32)[None], trained)
        changed = private.state._replace(round=np.array([state.round], np.int32), params=params)
        return dataclasses.replace(
            private,
            state=self._hardware.replicate(changed),
            frozen=frozen,
            frozen_on_devices=self._placed(frozen),
            edited=True,
        )

    def _placed(self, frozen: list[PyTree]) -> list[PyTree]:
        return [leaf if _is_key(leaf) else self._hardware.replicate(leaf) for leaf in frozen]

    def _build(self, tree: "_Tree") -> _Engine:
        """Turns the loss and the optimisers into a stage, for parameters of this `tree`."""
        client_optimizer, server_optimizer = self._client_optimizer, self._server_optimizer
        local, users, machine = self._config.client, self._users, self._hardware
        loss = rewriting.for_cpu(self._loss) if machine.is_cpu else self._loss

        def losses(
            frozen: PyTree, trained: PyTree, x: PyTree, y: PyTree, keys: jax.Array
        ) -> jax.Array:
            values = loss(tree.merged(trained, frozen), x, keys[0])
            if getattr(values, "shape", None) != keys.shape:
                raise InputError(
                    f"loss must return one loss for each example, of shape {keys.shape} for a "
                    f"batch of {len(keys)}, not {jax.tree.map(np.shape, values)}. Take no mean or "
                    "sum over the batch, since its padding has to be left out."
                )
            return values.astype(jnp.float32)

        def client(frozen: PyTree, trained: PyTree, hyper: Hyper, user: User) -> tuple[PyTree, ...]:
            own_losses = functools.partial(losses, frozen)
            return train_locally(own_losses, trained, client_optimizer, local, user)

        def update(trained: PyTree, state: PyTree, _: Hyper, mean: PyTree) -> tuple[PyTree, PyTree]:
            step, state = server_optimizer.update(jax.tree.map(jnp.negative, mean), state, trained)
            return optax.apply_updates(trained, step), state

        def on_zeros(frozen: PyTree, trained: PyTree, rows: jax.Array) -> jax.Array:
            x = jax.tree.map(lambda a: jnp.zeros((len(rows), *a.shape[1:]), a.dtype), users.x)
            return losses(frozen, trained, x, None, jax.random.split(jax.random.key(0), len(rows)))

        # The lanes follow from the shapes alone, as `train`'s do, and never from the users.
        trained, frozen = tree.split(tree.structure.unflatten(tree.leaves))
        trained = jax.tree.map(lambda leaf: leaf.update(dtype=np.float32), trained)
        example_bytes = memory.activation_bytes(on_zeros, frozen, trained, ())
        row = max((leaf.shape[1:] for leaf in jax.tree.leaves(users.x)), key=np.prod) or (1,)
        size = sum(leaf.size for leaf in jax.tree.leaves(trained))
        useful = machine.useful_limits(row, size, example_bytes)
        if machine.is_cpu:
            useful = useful._replace(users=rewriting.useful_lanes(frozen, trained, useful.users))
        limits = memory.limits(machine.capacity, frozen, trained, example_bytes, useful)
        computation = Computation(
            client,
            update,
            init=lambda trained, hyper: server_optimizer.init(trained),
            batching=Batching(local.batch_size, local.epochs),
        )
        executor = VmappedUsers(computation, {}, machine, limits, ClientConfig.max_examples)
        layout = executor.lay_out(users, self._plan.stages[0].sampler.cohort_size)
        finish = jax.jit(functools.partial(finish_round, computation))
        return Placement(executor, users, layout), finish


class _Tree(NamedTuple):
    """The structure of the user's parameters, their `leaves`' shapes, and which are trained."""

    structure: PyTree
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    trains: tuple[bool, ...]

    @classmethod
    def of(cls, params: PyTree, trainable: PyTree) -> "_Tree":
        given, structure = jax.tree.flatten(params)
        with explained("params must be a pytree of arrays", TypeError, ValueError):
            types = [jax.typeof(leaf) for leaf in given]
        leaves = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in types)
        trains = floats = [bool(jnp.issubdtype(leaf.dtype, jnp.floating)) for leaf in leaves]
        if trainable is not None:
            # A mask in the form of a model is callable too, but its leaves are not.
            is_function = callable(trainable) and all(map(callable, jax.tree.leaves(trainable)))
            mask = trainable(params) if is_function else trainable
            with explained("trainable must be True or False for each part of params", ValueError):
                flags = jax.tree.leaves(jax.tree.broadcast(mask, params))
            if len(flags) != len(leaves) or not {*map(type, flags)} <= {bool, np.bool_}:
                raise InputError("trainable must be True or False for each part of params.")
            trains = list(map(bool, flags))
        if not all(itertools.compress(floats, trains)):
            raise InputError("trainable selects a leaf that is not floating-point. Leave it out.")
        if not any(leaf.size for leaf in itertools.compress(leaves, trains)):
            raise InputError(
                "Nothing would be trained: trainable must select a floating-point leaf of params."
            )
        return cls(structure, leaves, tuple(trains))

    def split(self, params: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the tree with None for each frozen leaf, and a list of those leaves."""
        pairs = list(zip(jax.tree.leaves(params), self.trains, strict=True))
        trained = self.structure.unflatten(leaf if trains else None for leaf, trains in pairs)
        return trained, [leaf for leaf, trains in pairs if not trains]

    def merged(self, trained: PyTree, frozen: list[PyTree]) -> PyTree:
        """Undoes `split`. The engine trains in float32, and each leaf gets its own type back."""
        types = [leaf.dtype for leaf in itertools.compress(self.leaves, self.trains)]
        return self.joined(list(map(jnp.asarray, jax.tree.leaves(trained), types)), frozen)

    def joined(self, trained: list[PyTree], frozen: list[PyTree]) -> PyTree:
        sources = {True: iter(trained), False: iter(frozen)}
        return self.structure.unflatten([next(sources[trains]) for trains in self.trains])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Private:
    """The engine's side of a state. `round` and `leaves` are what the user was shown of it."""

    tree: _Tree
    job: Job
    finish: Callable[..., PyTree]
    state: State
    frozen: list[PyTree]
    frozen_on_devices: PyTree
    round: int = 0
    leaves: tuple[PyTree, ...] = ()
    edited: bool = False  # Whether the user has changed it, or an earlier state that led to it.

    def shown(self, state: State) -> SimulationState:
        """Wraps the engine's next state."""
        # By way of the host, so that the user's arrays are tied to none of our devices.
        done, trained = jax.tree.map(lambda leaf: np.asarray(leaf)[0], (state.round, state.params))
        params = self.tree.merged(trained, self.frozen)
        leaves = tuple(jax.tree.leaves(params))
        private = dataclasses.replace(self, state=state, round=int(done), leaves=leaves)
        return SimulationState(params, private.round, private)


def _is_key(leaf: PyTree) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _is_same(leaf: PyTree, earlier: PyTree) -> bool:
    return leaf is earlier or bool(jnp.all(leaf == earlier))


def _plan(config: Config, true_users: int) -> Plan:
    """Calibrates the noise, for a declared population, a noisy count or the true one."""
    privacy = config.privacy
    stage_for = functools.partial(
        configured_stage, "dp_fedavg", config.rounds, config.cohort_size, privacy=privacy
    )
    population, cost = privacy.declared_population, 0.0
    if config.secret and not population and (budget := count.count_epsilon(privacy)):
        drawn = count.draw_count(true_users, budget, secrets.randbits(256))
        if counted := count.as_population(drawn, [stage_for(true_users)]):
            population, cost = counted.users, counted.epsilon
    stage = stage_for(population).drawing_from(true_users) if population else stage_for(true_users)
    return calibration.make_plan([stage], privacy, count_epsilon=cost)


def _grouped(
    examples: PyTree, user_ids: ArrayLike, for_release: bool
) -> tuple[ClientData, np.ndarray]:
    """Groups the examples into users as `train` does, and also returns each user's given id.

    Users are ordered by a hash of their ids and a user's examples by their content, so that nothing
    depends on a place in the arrays.
    """
    given, owner, texts = _distinct_ids(user_ids)
    if for_release and given.dtype.kind not in "iu" and (twins := spelling.near_twins(texts)):
        raise InputError(
            f"The user ids {some(map(repr, twins[0]))} look like one person, whom epsilon would "
            "not protect as several users. Give them one id, or if they differ, number the users."
        )

    def column(path: PyTree, leaf: PyTree) -> np.ndarray:
        array, name = np.asarray(leaf), f"examples{jax.tree_util.keystr(path)}"
        if not array.ndim or not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
            raise InputError(f"{name} must be an array of numbers, with a row for each example.")
        if len(array) != len(owner):
            raise InputError(f"{name} has {len(array):,} rows, and user_ids has {len(owner):,}.")
        return np.ascontiguousarray(array, jax.dtypes.canonicalize_dtype(array.dtype))

    x = jax.tree.map_with_path(column, examples)
    leaves = jax.tree.leaves(x)
    if not any(leaf.size for leaf in leaves):
        raise InputError("examples must hold an array, with a row for each example.")
    ids = hashed(text.encode(errors="surrogatepass") for text in texts)
    order = np.argsort(ids)
    owner = np.argsort(order)[owner]
    # `lexsort` goes by its last key first.
    keys = [leaf.astype(float) for leaf in leaves if leaf.ndim == 1]
    keys += [[zlib.crc32(row.tobytes()) for row in leaf] for leaf in leaves if leaf.ndim > 1]
    rows, offsets = np.lexsort([*keys, owner]), np.cumsum([0, *np.bincount(owner)])
    return ClientData(x, np.zeros(len(owner), np.int8), rows, offsets, ids[order]), given[order]


def _distinct_ids(user_ids: ArrayLike) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns the different ids, each example's index into those, and the ids as text."""
    ids = np.asarray(user_ids)
    if ids.dtype == object and len(set(map(type, ids.flat))) == 1:  # As from pandas, with no gaps.
        ids = np.array(ids.tolist())
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iuUST":
        raise InputError(
            f"user_ids must hold an integer or a text for each example, "
            f"not {ids.dtype}{list(ids.shape)}."
        )
    given, owner = np.unique(ids, return_inverse=True)
    texts = [v.decode("latin-1") if isinstance(v, bytes) else str(v) for v in given.tolist()]
    return given, owner, texts
