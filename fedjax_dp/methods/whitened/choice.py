"""`model.layer=auto`: stages that choose the head's layer, at the start of the run's own budget.

    pilot_mean, pilot_covariance, pilot_head    a small whitened head on each layer, all at once
    vote                                        each user ranks those on examples that they lacked

They have parameters of their own, and leave only the layer to the stages after them. The constants
were chosen on validation images of MNIST, Omniglot and CIFAR-100, with ResNet-18 at 64 px.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Params, PyTree
from fedjax_dp.engine.computation import Batching, Computation, Hyper, Traffic, User
from fedjax_dp.methods.method import MethodConfig, VectorAndLoss, Workload
from fedjax_dp.methods.whitened import descent, moments, pipeline
from fedjax_dp.models.whitening import unit
from fedjax_dp.privacy import vectors
from fedjax_dp.privacy.plan import Stage
from fedjax_dp.privacy.samplers import make_sampler

WINNER = "winner"  # The parameter that the vote sets: a place among the `candidates`.
_PILOT_ROUNDS = 20
_HELD_OUT = 4  # One in so many of a user's examples is for its vote.
# There is no choice past this noise on a mean, or past that times the classes. With more, pilots
# cannot tell the layers apart, and their share of the budget costs a point or more.
_MOST_NOISE, _MOST_NOISE_BY_CLASSES = 0.0045, 0.06


def candidates(depth: int) -> tuple[int, ...]:
    """Returns the layers at a half, at three quarters and at the end of a network."""
    return tuple(sorted({math.ceil(depth * part) for part in (0.5, 0.75, 1)}))


def before(stages: Sequence[Stage], config: MethodConfig, population: int) -> list[Stage]:
    """Puts the choice before a method's `stages`, unless public figures show too much noise."""
    parts: list[tuple[str, int, pipeline.Build, float]] = [  # With their rounds and shares.
        ("pilot_mean", 1, functools.partial(_on_each, moments.mean_stage), 0.0075),
        ("pilot_covariance", 1, functools.partial(_on_each, moments.covariance_stage), 0.03),
        ("pilot_head", _PILOT_ROUNDS, _pilot_head, 0.12),
        ("vote", 1, _vote, 0.0075),
    ]
    choosing = [
        dataclasses.replace(pipeline.on_features(config, population, *part), chooses_layer=True)
        for part in parts
    ]
    noise = pipeline.release_noise(config.privacy, population, stages[-1].rounds)
    everyone = make_sampler("full", population, population)
    noise *= choosing[0].aggregator.with_silos(config.silos).spread(everyone)
    if noise > min(_MOST_NOISE, _MOST_NOISE_BY_CLASSES / config.classes):
        return list(stages)
    rest = 1 - sum(stage.share for stage in choosing)
    return choosing + [dataclasses.replace(stage, share=stage.share * rest) for stage in stages]


def first_params(workload: Workload) -> Params:
    """Returns the untrained pilots on a workload's `parts`."""
    return _joined([part.model.params for part in workload.parts]) | {WINNER: np.zeros((), "f4")}


def _joined(pilots: Sequence[Params]) -> Params:
    return {f"{i}/{name}": value for i, pilot in enumerate(pilots) for name, value in pilot.items()}


def _apart(workload: Workload, params: Params) -> list[Params]:
    parts = enumerate(workload.parts)
    return [{name: params[f"{i}/{name}"] for name in part.model.params} for i, part in parts]


def _by_layer(workload: Workload, x: Array) -> list[jax.Array]:
    return jnp.split(x, np.cumsum([part.row[0] for part in workload.parts])[:-1], axis=-1)


def _on_each(build: pipeline.Build, workload: Workload) -> Computation:
    """Runs a stage for all pilots at once. Of n pilots, each has 1 / sqrt(n) of a user's bound."""
    inner, root = list(map(build, workload.parts)), len(workload.parts) ** 0.5

    def of_a_pilot(hyper: Hyper) -> Hyper:
        return dataclasses.replace(hyper, noise_on_mean=root * hyper.noise_on_mean)

    def inputs(params: Params, x: Array) -> jax.Array:
        pilots = zip(inner, _apart(workload, params), _by_layer(workload, x), strict=True)
        return jnp.concatenate([c.inputs(p, x) if c.inputs else x for c, p, x in pilots], axis=-1)

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        sent, layers = [], _by_layer(workload, user.x)
        for stage, pilot, x in zip(inner, _apart(workload, params), layers, strict=True):
            vector, _ = stage.client(frozen, pilot, of_a_pilot(hyper), user._replace(x=x))
            sent.append(vectors.scaled(vector, 1 / root / jnp.maximum(vectors.norm(vector), 1)))
        return sent, jnp.float32(jnp.nan)

    def update(params: Params, state: PyTree, hyper: Hyper, means: PyTree) -> tuple[Params, PyTree]:
        moved = [
            stage.update(pilot, state, of_a_pilot(hyper), vectors.scaled(mean, root))[0]
            for stage, pilot, mean in zip(inner, _apart(workload, params), means, strict=True)
        ]
        return params | _joined(moved), state

    traffic = Traffic(*np.sum([stage.traffic[:3] for stage in inner], axis=0).tolist())
    joined = Computation(client, update, traffic=traffic, batching=Batching())
    return joined._replace(inputs=inputs if inner[0].inputs else None)


def _is_for_the_vote(user: User) -> jax.Array:
    """Marks examples [slots]. The id shifts them, so that some users of one example vote."""
    assert user.id is not None
    return jnp.arange(len(user.x)) % _HELD_OUT == user.id % _HELD_OUT


def _pilot_head(workload: Workload) -> Computation:
    """Trains without the examples that are for the vote, which would favour the widest layer."""
    inner = _on_each(descent.descent, workload)

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> tuple[PyTree, ...]:
        trains = (jnp.arange(len(user.x)) < user.size) & ~_is_for_the_vote(user)
        order = jnp.argsort(~trains)
        rest = user._replace(x=user.x[order], y=user.y[order], size=trains.sum())
        return inner.client(frozen, params, hyper, rest)

    return inner._replace(client=client)


def _vote(workload: Workload) -> Computation:
    """Sets the `WINNER`. An earlier layer must lead the last by more than noise and chance."""
    count, classes = len(workload.parts), len(workload.model.params["head/bias"])

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        y = moments.targets(user, classes) * _is_for_the_vote(user)[:, None]
        pilots = zip(
            workload.parts, _apart(workload, params), _by_layer(workload, user.x), strict=True
        )
        guesses = jnp.stack([part.model.apply({}, p, x).argmax(axis=1) for part, p, x in pilots], 1)
        right = jnp.take_along_axis(y, guesses, axis=1).sum(axis=0)
        return unit(count * right - right.sum()), jnp.float32(jnp.nan)

    def update(params: Params, state: PyTree, hyper: Hyper, votes: PyTree) -> tuple[Params, PyTree]:
        lead = jnp.hypot(2 * hyper.noise_on_mean, hyper.users**-0.5)
        return params | {WINNER: votes.at[-1].add(lead).argmax().astype(jnp.float32)}, state

    heads = (workload.row[0] + count) * classes
    return Computation(client, update, traffic=Traffic(count, heads), batching=Batching())
