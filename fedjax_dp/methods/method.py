"""What a method is: a list of stages, and the settings that it reads."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Set
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Params, PyTree, Value
from fedjax_dp.config.schema import (
    AugmentConfig,
    ClientConfig,
    HeadConfig,
    PrivacyConfig,
    ServerConfig,
    keys_of,
)
from fedjax_dp.engine.computation import Computation, Hyper, User
from fedjax_dp.errors import InputError
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.models.tuning import Model
from fedjax_dp.privacy import vectors
from fedjax_dp.privacy.plan import Stage, configured_stage
from fedjax_dp.privacy.samplers import sampler_class

# (frozen, params, x [N, ...], a random key per example [N]) -> logits [N, K]
Logits = Callable[[Params, Params, jax.Array, jax.Array], jax.Array]
VectorAndLoss = tuple[PyTree, jax.Array]  # What a client returns.

_SAMPLED = keys_of("rounds", "cohort_size", "privacy.clip", "privacy.sampling")
# The settings that have an effect only if the method reads them.
_ALWAYS_READ = {"client.max_examples", "client.dropout", "head.prompt"}
OPTIONAL_KEYS = (_SAMPLED | keys_of("client.", "server.", "head.")) - _ALWAYS_READ


class MethodConfig(NamedTuple):
    """The settings that shape a method's stages. Inside a round, it has those of `Hyper`."""

    rounds: int
    cohort_size: int
    tune: str
    augment: AugmentConfig
    client: ClientConfig
    server: ServerConfig
    head: HeadConfig
    privacy: PrivacyConfig
    warm_start: bool = False  # From `model.start`.
    classes: int = 0  # 0 until the data is read.
    earlier: tuple[Guarantee, ...] = ()  # Of the runs behind a start that is not declared public.
    own: Mapping[str, Value] = MappingProxyType({})  # The settings `own.NAME`, by name.
    silos: int = 0  # Declared, or else the data's.


class Workload(NamedTuple):
    """A model, and the form of its inputs: images, or features for a bare head.

    Attributes:
        model: its `apply` scores inputs.
        logits: the same for training, with augmentation.
        row: the shape of one input, once it is preprocessed.
        x, y: the shapes and types of the largest training user's examples, for tracing.
        public: the features of `head.public_data` [N, d], for a head on features.
        parts: if the inputs are several layers' features end to end, a head on each layer.
    """

    model: Model
    logits: Logits
    row: tuple[int, ...]
    x: jax.ShapeDtypeStruct
    y: jax.ShapeDtypeStruct
    public: np.ndarray | None = None
    parts: tuple["Workload", ...] = ()

    @property
    def multi_label(self) -> bool:
        return self.y.ndim == 2

    @property
    def on_features(self) -> bool:
        return len(self.row) == 1

    def examples(self, slots: int) -> list[jax.ShapeDtypeStruct]:
        """The shapes and types of x and y for a user with so many slots."""
        return [array.update(shape=(slots, *array.shape[1:])) for array in (self.x, self.y)]


class Method(NamedTuple):
    """A way to train.

    Attributes:
        stages: (settings, population) -> its stages, which have no noise yet.
        reads: which of `OPTIONAL_KEYS` have an effect under these settings.
        check: raises an InputError for settings that it cannot work with.
        check_model: the same, for the number of features and the tensors of any `model.start`.
        whitens: whether its model has a whitening between the features and the head.
        scored_once: whether it trains a bare head in one step, so there is no round to choose.
    """

    stages: Callable[[MethodConfig, int], list[Stage]]
    reads: Callable[[MethodConfig], Set[str]]
    check: Callable[[MethodConfig], None] = lambda config: None
    check_model: Callable[[int, Params | None], None] = lambda width, start: None
    whitens: bool = False
    scored_once: bool = False


def vector_shapes(
    computation: Computation, workload: Workload, params: Params, hyper: Hyper
) -> PyTree:
    """Returns the shapes of a round's mean, found by tracing one user."""

    def one_users_sum(
        frozen: Params, params: Params, hyper: Hyper, x: jax.Array, y: jax.Array
    ) -> PyTree:
        x = jnp.asarray(computation.inputs(params, x)) if computation.inputs else x
        received = computation.broadcast(params, computation.init(params, hyper))
        state = computation.init_user(params, hyper) if computation.init_user else None
        user = User(x, y, jnp.int32(1), jax.random.key(0), state=state)
        user = user._replace(round=jnp.int32(1), id=jnp.int32(0))
        vector, *_ = computation.client(frozen, received, hyper, user)
        return vectors.weighted_sum(jax.tree.map(lambda leaf: leaf[None], vector), jnp.ones(1))

    return jax.eval_shape(
        one_users_sum, workload.model.frozen, params, hyper, *workload.examples(1)
    )


def check_users_may_keep_state(config: MethodConfig) -> None:
    """Refuses the sampling whose epsilon is not proven for users who remember their turns.

    In cohorts of a fixed size, one user's turn is another's absence, which the other could tell in
    later rounds. Poisson coins are independent, and the other samplers take no credit for secrecy.
    """
    if config.privacy.enabled and config.privacy.sampling == "fixed":
        raise InputError(
            "This algorithm's users keep state, so they can give away who else was in a cohort of "
            "a fixed size, and the epsilon of privacy.sampling=fixed is not proven for them. Set "
            "it to poisson, min_separation or full."
        )


def one_stage(
    name: str, computation: Callable[[MethodConfig, Workload], Computation]
) -> Callable[[MethodConfig, int], list[Stage]]:
    """Gives a method's `stages`: `rounds` rounds of `cohort_size` users, as `privacy` says."""

    def stages(config: MethodConfig, population: int) -> list[Stage]:
        stage = configured_stage(
            name, config.rounds, config.cohort_size, population, config.privacy
        )
        return [dataclasses.replace(stage, computation=functools.partial(computation, config))]

    return stages


def sampled_keys(config: MethodConfig) -> Set[str]:
    """Returns the settings that a stage from `one_stage` reads."""
    unread = set()
    if not sampler_class(config.privacy.sampling).reads_cohort_size:
        unread.add("cohort_size")
    if not config.privacy.clip_quantile:
        unread.add("privacy.clip_learning_rate")
    return _SAMPLED - unread
