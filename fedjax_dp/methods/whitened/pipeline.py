"""What `closed_form` and `whitened` share: they whiten the features privately, then fit a head.

    mean          one round: the mean of the features
    covariance    one round: their covariance, from which `models.whitening` gets its matrix
    the head      the method's own stage
    fedopt        only where `model.tune` trains more than the head

With `head.public_data` the matrix comes from that, and there is no covariance round. A
run that goes on from `model.start` has a whitening and a head, and takes only its last stage.

In all but the last, every user takes part, with a bound of 1. Its mean is scaled to that length.
Its other vectors are products X'A of its features X [n, d], whose rows have length 1. They are
nearly always longer, so the clipping makes every user count the same.
"""

import dataclasses
from collections.abc import Callable, Set

import dp_accounting
import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Json, Params, PyTree
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.engine.computation import Computation, Hyper, User
from fedjax_dp.errors import InputError
from fedjax_dp.methods import fedopt
from fedjax_dp.methods.method import MethodConfig, VectorAndLoss, Workload, vector_shapes
from fedjax_dp.methods.whitened import moments
from fedjax_dp.models import whitening
from fedjax_dp.privacy.aggregators import MAX_CLIP, Gaussian, aggregator_class
from fedjax_dp.privacy.calibration import delta_for
from fedjax_dp.privacy.plan import Stage
from fedjax_dp.privacy.samplers import make_sampler

Build = Callable[[Workload], Computation]
_MOST_FEATURES = 4096  # The server decomposes a [d, d] matrix, which takes time as d^3.
_MEAN_SHARE = 1 / 6  # The mean's part of the budget for whitening; the covariance gets the rest.
_HIGH_NOISE = 0.12  # From this noise on a mean, times the classes, the covariance gives up budget.
_MOST_SAVED = 0.95  # Of its share. The rest still finds a direction that dwarfs the others.
_SAVED_FOR_MEAN = 0.15  # The head gets the rest of what is saved.
_AMPLE_EPSILON = 100  # From here on, the noise counts as none when the budget is divided.
_MOST_ROUNDS_A_STEP = 20  # Cohorts of under a twentieth are then large, or the run would be long.


def stages(
    name: str,
    rounds: int,
    head: Build,
    config: MethodConfig,
    population: int,
    exact: bool = False,
    covariance: Build = moments.covariance_stage,
) -> list[Stage]:
    """Returns all stages around a `head` of that name. The shares up to the head add up to 1.

    If its `rounds` are `exact`, the head takes no more of them under `head.cohort_size`.
    """
    share = config.head.whitening_share

    def stage(name: str, rounds: int, build: Build, share: float) -> Stage:
        built = on_features(config, population, name, rounds, build, share, exact and build is head)
        return dataclasses.replace(built, trains=build is head)

    if config.warm_start:
        built = [stage(name, rounds, head, 1.0)] if config.tune == "head" else []
    elif config.head.public_data:
        share *= moments.PUBLIC_MEAN_SHARE
        built = [
            stage("mean", 1, moments.mean_and_basis, share),
            stage(name, rounds, head, 1 - share),
        ]
    else:
        saved = share * (1 - _MEAN_SHARE) * _saved_on_covariance(config, population, rounds)
        built = [
            stage("mean", 1, moments.mean_stage, share * _MEAN_SHARE + saved * _SAVED_FOR_MEAN),
            stage("covariance", 1, covariance, share * (1 - _MEAN_SHARE) - saved),
            stage(name, rounds, head, 1 - share + saved * (1 - _SAVED_FOR_MEAN)),
        ]
    if config.tune == "head":
        return built
    (tuning,) = fedopt.stages(config, population)
    rest = (1 - config.head.share) / config.head.share  # Beside the 1 of the stages above.
    tuning = dataclasses.replace(tuning, share=rest)
    if not config.privacy.enabled:  # Users count the same, as they did for the head.
        tuning = dataclasses.replace(tuning, aggregator=Gaussian(clip=MAX_CLIP))
    return [*built, tuning]


def on_features(
    config: MethodConfig,
    population: int,
    name: str,
    rounds: int,
    build: Build,
    share: float,
    exact: bool = False,
) -> Stage:
    """Returns a stage on the pretrained features, with a bound of 1, whose scores do not count.

    Under `head.cohort_size`, with a share q of the users in each round, about 1 / q rounds see each
    user once. Unless its `rounds` are `exact`, the server averages that many rounds into one step,
    so the method meets nearly the means and the noise that it would with everyone, and keeps its
    defaults.
    """
    cohort_size = config.head.cohort_size
    if cohort_size > population:
        raise InputError(
            f"head.cohort_size is {cohort_size:,}, but the population is {population:,} training "
            "users. Lower it, or set it to 0 for everyone."
        )
    sampler = make_sampler("poisson" if cohort_size else "full", population, cohort_size)
    aggregator = aggregator_class(config.privacy).with_unit_bound(config.privacy)
    stage = Stage(name, rounds, sampler, aggregator, share, trains=False, computation=build)
    stage = dataclasses.replace(stage, on_pretrained_features=True)
    if not cohort_size:
        return stage

    def averaged(workload: Workload) -> Computation:
        return _averaging(build(workload), workload)

    per_step = 1 if exact else min(_MOST_ROUNDS_A_STEP, round(population / cohort_size))
    return dataclasses.replace(stage, rounds=rounds * per_step, steps=rounds, computation=averaged)


def release_noise(privacy: PrivacyConfig, population: int, rounds: int) -> float:
    """Returns about the noise on one mean of all users, if that had the budget of all `rounds`."""
    delta = delta_for(privacy, population)
    if privacy.noise_multiplier is not None:
        return privacy.noise_multiplier / rounds**0.5 / population
    if privacy.epsilon >= _AMPLE_EPSILON or delta >= 1:
        return 0.0
    return float(dp_accounting.get_sigma_gaussian(privacy.epsilon, delta)) / population


def _saved_on_covariance(config: MethodConfig, population: int, rounds: int) -> float:
    """Returns the part of its share that the covariance gives up, from 0 to `_MOST_SAVED`.

    Where noise drowns a class's part of a mean, 1 / K, the head has more use for the budget.
    """
    noise = config.classes * release_noise(config.privacy, population, rounds) / _HIGH_NOISE
    return round(min(1 - max(noise, 1) ** -2, _MOST_SAVED), 2)


def reads(config: MethodConfig) -> Set[str]:
    if config.warm_start:
        return {"head.cohort_size"} if config.tune == "head" else fedopt.reads(config)
    keys = {"head.cohort_size", "head.public_data", "head.ridge", "head.whitening_share"}
    return keys if config.tune == "head" else {*keys, "head.share", *fedopt.reads(config)}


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


def check_model(width: int, start: Params | None) -> None:
    """Refuses a start without a whitening, and too many features."""
    if start is not None and whitening.MATRIX not in start:
        raise InputError(
            "model.start has no whitening, and its head would not suit a new one. Use "
            "algorithm=fedopt."
        )
    if width > _MOST_FEATURES:
        raise InputError(
            f"A whitened head takes at most {_MOST_FEATURES:,} features, and these are {width:,}. "
            "Use algorithm=fedopt, a narrower backbone, or a projection chosen on public data."
        )


def _averaging(inner: Computation, workload: Workload) -> Computation:
    """Averages rounds into steps. Its state is that of `inner`, a sum of means, and their count."""

    def per_step(hyper: Hyper) -> Hyper:
        noise = hyper.noise_on_mean / hyper.rounds_a_step**0.5
        return dataclasses.replace(hyper, noise_on_mean=noise)

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        return inner.client(frozen, params, per_step(hyper), user)

    def init(params: Params, hyper: Hyper) -> PyTree:
        zero = jax.tree.map(jnp.zeros_like, vector_shapes(inner, workload, params, hyper))
        return inner.init(params, per_step(hyper)), zero, jnp.int32(0)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        before, total, count = state
        total, count = jax.tree.map(jnp.add, total, mean), count + 1

        def step() -> tuple[Params, PyTree]:
            average = jax.tree.map(lambda leaf: leaf / count, total)
            moved, after = inner.update(params, before, per_step(hyper), average)
            return moved, (after, jax.tree.map(jnp.zeros_like, total), jnp.int32(0))

        due = count >= hyper.rounds_a_step
        return jax.lax.cond(due, step, lambda: (params, (before, total, count)))

    def describe(params: Params, state: PyTree, hyper: Hyper) -> Json:
        return inner.describe(params, state and state[0], per_step(hyper))

    return inner._replace(client=client, update=update, init=init, describe=describe)
