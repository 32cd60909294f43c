"""What `closed_form` and `whitened` share: they whiten the features privately, then fit a head.

    mean          one round: the mean of the features
    covariance    one round: their covariance, from which `models.whitening` gets its matrix
    the head      the method's own stage
    fedopt        only where `model.tune` trains more than the head

In all but the last, every user takes part, with a bound of 1. Rows have length 1, so a user's mean
is within that. Its other vectors are products X'A of its features X [n, d], and nearly always
longer, so the clipping makes every user count the same.
"""

import dataclasses
from collections.abc import Callable, Set

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.engine.computation import (
    Computation,
    Hyper,
    SharedPadding,
    Traffic,
    User,
    gram_matrix,
)
from fedjax_dp.errors import InputError
from fedjax_dp.methods import fedopt, turnout
from fedjax_dp.methods.method import MethodConfig, Stage, Workload
from fedjax_dp.models import tuning, whitening
from fedjax_dp.privacy.aggregators import MAX_CLIP, Gaussian, aggregator_class
from fedjax_dp.privacy.low_rank import LowRank
from fedjax_dp.privacy.plan import StagePlan
from fedjax_dp.privacy.samplers import make_sampler

BIAS_FEATURE = 0.1  # The constant that stands beside rows of length 1 for the bias.
NO_LOSS = float("nan")
_LEAST_RIDGE = 0.1  # Times the mean eigenvalue.
_MEAN_SHARE = 1 / 6  # The mean's part of the budget for whitening; the covariance gets the rest.


def stages_around(
    name: str,
    rounds: int,
    head: Callable[[Workload], Computation],
    config: MethodConfig,
    population: int,
) -> list[Stage]:
    """All stages, for a `head` of that name and rounds. The first three shares add up to 1."""
    everyone, share = make_sampler("full", population, population), config.head.whitening_share

    def stage(
        name: str, rounds: int, build: Callable[[Workload], Computation], share: float
    ) -> Stage:
        aggregator = aggregator_class(config.privacy).with_unit_bound(config.privacy)
        plan = StagePlan(name, rounds, everyone, aggregator, share)
        given = build is head and rounds == config.head.rounds
        whole = Stage(plan, build, on_pretrained_features=True)
        return turnout.in_cohorts(whole, config.head.cohort_size, keeps_rounds=given)

    stages = [
        stage("mean", 1, mean_stage, share * _MEAN_SHARE),
        stage("covariance", 1, covariance_stage, share * (1 - _MEAN_SHARE)),
        stage(name, rounds, head, 1 - share),
    ]
    if config.tune == "head":
        return stages
    (tuning_stage,) = fedopt.stages(config, population)
    rest = (1 - config.head.share) / config.head.share  # Beside the 1 of the stages above.
    plan = dataclasses.replace(tuning_stage.plan, share=rest)
    if not config.privacy.enabled:  # Users count the same, as they did for the head.
        plan = dataclasses.replace(plan, aggregator=Gaussian(clip=MAX_CLIP))
    return [*stages, Stage(plan, lambda work: _holding_whitening(tuning_stage.computation(work)))]


def reads(config: MethodConfig) -> Set[str]:
    own = {"head.cohort_size", "head.ridge", "head.whitening_share"}
    return own if config.tune == "head" else {*own, "head.share", *fedopt.reads(config)}


def check(config: MethodConfig) -> None:
    privacy = config.privacy
    if privacy.noise != "independent":
        raise InputError("A whitened head needs privacy.noise=independent.")
    if config.tune != "head":
        return
    if config.augment.enabled:
        raise InputError("A whitened head uses each image's features once. Turn off augment.")
    if privacy.sampling not in ("poisson", "full") or privacy.noise_cohort_size:
        raise InputError(
            "For a whitened head, every user takes part in every round, or a Poisson cohort of "
            "head.cohort_size. Leave privacy.sampling and privacy.noise_cohort_size as they are."
        )


def mean_stage(workload: Workload) -> Computation:
    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> tuple[Array, jax.Array]:
        total = (real_rows(user) * whitening.unit(user.x)).sum(axis=0)
        return total / jnp.maximum(user.size, 1), jnp.float32(NO_LOSS)

    def update(
        params: Params, state: PyTree, hyper: Hyper, mean: jax.Array
    ) -> tuple[Params, PyTree]:
        # Where the noise outweighs the mean, subtracting it all would point every row the same way.
        squared = jnp.square(mean).sum()
        signal = jnp.clip(squared - len(mean) * hyper.noise_on_mean**2, 0, 1)
        return params | {whitening.MEAN: mean * signal / jnp.maximum(squared, 1e-30)}, state

    width = len(workload.model.params["head/kernel"])
    return Computation(client, update, traffic=Traffic(width, 0), padding=SharedPadding())


def covariance_stage(workload: Workload) -> Computation:
    def client(
        frozen: Params, params: Params, hyper: Hyper, user: User
    ) -> tuple[PyTree, jax.Array]:
        x = whitening.centred(params, user.x)
        return _product(user._replace(x=x), real_rows(user) * x), jnp.float32(NO_LOSS)

    def update(
        params: Params, state: PyTree, hyper: Hyper, mean: jax.Array
    ) -> tuple[Params, PyTree]:
        """The matrix is (covariance + ridge)^-1/2, scaled to eigenvalues of at most 1."""
        values, vectors = jnp.linalg.eigh((mean + mean.T) / 2)
        values = jnp.maximum(values, 0)
        # Half of the noise's own largest eigenvalue, which is sqrt(2 d) standard deviations.
        ridge = hyper.noise_on_mean * (len(mean) / 2) ** 0.5 + _LEAST_RIDGE * values.mean()
        gains = jax.lax.rsqrt(1 + values / jnp.maximum(hyper.head.ridge * ridge, 1e-20))
        matrix = jnp.matmul(vectors * gains, vectors.T, precision="highest")
        return params | {whitening.MATRIX: matrix}, state

    width = len(workload.model.params["head/kernel"])
    traffic = Traffic(triangle(width), received=width)
    return Computation(client, update, traffic=traffic, padding=SharedPadding(boundary=width))


def triangle(width: int) -> int:
    """The numbers in a symmetric matrix."""
    return width * (width + 1) // 2


def real_rows(user: User) -> jax.Array:
    """[slots, 1]: 1 for an example and 0 for padding."""
    return (jnp.arange(len(user.x)) < user.size)[:, None].astype(jnp.float32)


def targets(user: User, classes: int) -> jax.Array:
    """One-hot or multi-hot [slots, K], and zero for padding."""
    return real_rows(user) * (user.y if user.y.ndim == 2 else jax.nn.one_hot(user.y, classes))


def class_weights(y: jax.Array) -> jax.Array:
    """[K] for targets [slots, K]. A user's frequent classes would otherwise take up its bound."""
    return jax.lax.rsqrt(jnp.maximum(y.sum(axis=0), 1))


def head_vector(user: User, a: jax.Array) -> dict[str, LowRank | jax.Array]:
    """X'A for the user's x [slots, d] and a [slots, K], with the row that `BIAS_FEATURE` adds."""
    return {"head/kernel": _product(user, a), "head/bias": BIAS_FEATURE * a.sum(axis=0)}


def _product(user: User, a: jax.Array) -> LowRank | jax.Array:
    """X'A in its smaller form. For 2,048 features, each user's covariance would take 17 MB."""
    x = user.x
    if len(x) > x.shape[1]:
        return jnp.matmul(x.T, a, precision="highest")
    return LowRank(x, a, gram_matrix(x) if user.gram is None else user.gram, user.size)


def _holding_whitening(inner: Computation) -> Computation:
    """`inner` on the other parameters. The whitening's tensors reach it with the frozen ones."""

    def client(
        frozen: Params, params: Params, hyper: Hyper, user: User
    ) -> tuple[PyTree, jax.Array]:
        held = {name: params[name] for name in whitening.TENSORS}
        return inner.client(frozen | held, tuning.trained(params), hyper, user)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        changed, state = inner.update(tuning.trained(params), state, hyper, mean)
        return params | changed, state

    def init(params: Params, hyper: Hyper) -> PyTree:
        return inner.init(tuning.trained(params), hyper)

    return inner._replace(client=client, update=update, init=init)
