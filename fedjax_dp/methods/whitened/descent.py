"""Gradient descent on a linear head over whitened features, in a few rounds with every user.

`descent` is the plain form. `with_student` and `weighed_against_start` each replace its server's
step, for public data and for `model.start`. The constants were chosen on held-out users, mostly
of CIFAR-100, with ResNet-18 and DINOv2 features.
"""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Json, Params, PyTree, Scalar
from fedjax_dp.engine.computation import Batching, Computation, Hyper, Traffic, User
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.methods.local_sgd import cross_entropy
from fedjax_dp.methods.method import Method, MethodConfig, VectorAndLoss, Workload
from fedjax_dp.methods.whitened import moments, pipeline
from fedjax_dp.models import tuning
from fedjax_dp.models.whitening import unit, whitened
from fedjax_dp.privacy.plan import Stage

_GRADIENT_SCALE = 10.0  # A gradient shorter than 1 / this is not scaled up to the bound in full.
_SKEW_REMOVED = 0.6  # How much of a user's own log class counts is added to its logits.
_LEAST_WEIGHT = 0.1  # Under the square root, for an example that the model gets wholly wrong.
_MOST_BOOST = 0.5  # The most by which noise lengthens the step, as a share of it.
_LARGEST_STEP = 0.6  # Times d, since the curvature on whitened rows of length 1 falls as 1 / d.
_LONGEST_PATH = 55.0  # Times users^1/2 x classes^1/4. Steps that add up to more overfit.

# For the student.
_MOST_INPUTS = 5000  # They are in the server's state, and so in each checkpoint.
_STUDENT_WEIGHT = 9.0  # The most that the student adds to a logit.
_LOGIT_NOISE = 0.75  # The student sharpens the logits, so the steps can be shorter.
_SELF_TRUST = 0.5  # Its part in its own labels, by the last round. More locks its mistakes in.
_SHARPNESS = 22.0  # The factor on cosines, in the softmax that labels.
_RIDGE = 0.0015

# For a start.
_SIGNAL_GAIN = 12.0  # All rounds' steps add up to this x d x the signal's power over the noise's.
_DEVIATIONS = 3.0  # Of the noise's power. Less than that does not count as a signal.


def stages(config: MethodConfig, population: int) -> list[Stage]:
    def head(workload: Workload) -> Computation:
        plain = descent(workload)
        if config.warm_start:
            noise = start_noise(config.earlier)
            return weighed_against_start(plain, workload, noise)
        # The student is for one label an example, and adds nothing to the class names.
        suits = not workload.multi_label and tuning.PROMPT_KERNEL not in workload.model.frozen
        return with_student(plain, workload) if suits and config.head.public_data else plain

    # More users leave less noise, so the head can go further than a few stable steps take it.
    rounds = config.head.rounds or min(100, max(20, population // 200))
    return pipeline.stages("head", rounds, head, config, population, bool(config.head.rounds))


def reads(config: MethodConfig) -> Set[str]:
    return pipeline.reads(config) | {"head.rounds", "head.step"}


def descent(workload: Workload) -> Computation:
    """Builds gradient rounds, with the longest step that noise, sample and stability allow."""
    width, classes = workload.model.params["head/kernel"].shape
    held = tuning.held(workload.model.frozen)
    prompted = tuning.PROMPT_KERNEL in held

    def inputs(params: Params, features: Array) -> jax.Array:
        """Returns the whitened features, and after them any logits of the prompt."""
        x = whitened(params, features)
        return (
            jnp.concatenate([x, tuning.prompt_logits(held, features)], axis=-1) if prompted else x
        )

    def step(hyper: Hyper) -> jax.Array:
        return _step_size(workload, hyper, logit_noise=1 + _noise_step_boost(workload, hyper))

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        x, y, real = user.x[:, :width], moments.targets(user, classes), moments.real_rows(user)
        logits = x @ params["head/kernel"] + params["head/bias"]
        logits = logits + user.x[:, width:] if prompted else logits
        if workload.multi_label:
            error = real * (y - jax.nn.sigmoid(logits))
        else:
            error = _errors(logits, y, _SKEW_REMOVED + _noise_step_boost(workload, hyper) / 2)
        loss = cross_entropy(logits, user.y) @ real[:, 0] / jnp.maximum(user.size, 1)
        return moments.head_vector(user._replace(x=x), _GRADIENT_SCALE * error), loss

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        return _moved(params, mean, step(hyper)), state

    def describe(params: Params, state: PyTree, hyper: Hyper) -> Json:
        return {"step": float(step(hyper))}

    head = (width + 1) * classes
    traffic = Traffic(head, head, moments.download_size(workload))
    batching = Batching(reads_gram=not prompted)
    return Computation(
        client, update, traffic=traffic, batching=batching, inputs=inputs, describe=describe
    )


def _errors(logits: jax.Array, y: jax.Array, skew_removed: jax.Array) -> jax.Array:
    """Returns labels minus probabilities [n, K], less two things that would use up the bound.

    One is which classes this user tends to have, which cancels between users: that is partly
    added to the logits. The other is examples that the model is far from getting right.
    """
    probabilities = jax.nn.softmax(logits + skew_removed * jnp.log(1 + y.sum(axis=0)))
    weights = y * moments.class_weights(y) * jnp.sqrt(probabilities + _LEAST_WEIGHT)
    return weights.sum(axis=1, keepdims=True) * (y - probabilities)


def _noise_step_boost(workload: Workload, hyper: Hyper) -> jax.Array:
    """Measures all rounds' noise against a class's part of the mean, 1 / K.

    The more there is, the longer a step must be for the classes to show in the logits.
    """
    classes, noise = len(workload.model.params["head/bias"]), _noise_on_all_rounds(hyper)
    return jnp.minimum(classes * noise, 0 if workload.multi_label else _MOST_BOOST)


def _noise_on_all_rounds(hyper: Hyper) -> Scalar:
    """Returns the standard deviation on each coordinate of the mean of all rounds."""
    return hyper.noise_on_mean / hyper.rounds**0.5


def _step_size(workload: Workload, hyper: Hyper, logit_noise: Scalar) -> jax.Array:
    """Returns the step at which all rounds' noise adds `logit_noise` to a logit, if stable.

    Even without noise, a mean of N users is off by about N^-1/2, so few users shorten the step too.
    """
    width, classes = workload.model.params["head/kernel"].shape
    step = logit_noise / (hyper.noise_on_mean * hyper.rounds**0.5 + 1e-30)
    step = jnp.minimum(step, _LONGEST_PATH * hyper.users**0.5 * classes**0.25 / hyper.rounds)
    return hyper.head.step * jnp.minimum(step, _LARGEST_STEP * width)


def _moved(params: Params, vector: Params, step: Scalar) -> Params:
    """Moves the head by `step` times a `moments.head_vector`."""
    return params | {
        "head/kernel": params["head/kernel"] + step * vector["head/kernel"],
        "head/bias": params["head/bias"] + step * moments.BIAS_FEATURE * vector["head/bias"],
    }


class _Student(NamedTuple):
    inputs: jax.Array  # [N, d], whitened.
    inverse: jax.Array  # [d, d], of their covariance with the ridge.
    student: jax.Array  # [d, K], with columns shorter than 1.
    rounds: jax.Array


def with_student(inner: Computation, workload: Workload) -> Computation:
    """Adds self-training on the public data after each round, unless that turned out unsuitable.

        labels  = softmax of the public inputs under the noisy head and the last student
        student = the ridge regression of those labels on the public inputs
        head    = the sum of the gradient steps + a weight x student

    The student averages the head's noise over many inputs, and the next round's gradients correct
    its mistakes. It reads only public inputs and released means, so it costs no privacy.
    """
    features = np.asarray(workload.public)
    features = features[np.random.default_rng(0).permutation(len(features))[:_MOST_INPUTS]]

    def init(params: Params, hyper: Hyper) -> _Student:
        x = whitened(params, jax.lax.optimization_barrier(features))  # Or XLA folds it, slowly.
        covariance = jnp.matmul(x.T, x, precision="highest") / len(x)
        inverse = jnp.linalg.inv(covariance + _RIDGE * jnp.eye(x.shape[1]))
        return _Student(x, inverse, jnp.zeros_like(params["head/kernel"]), jnp.int32(0))

    def update(
        params: Params, state: _Student, hyper: Hyper, mean: PyTree
    ) -> tuple[Params, PyTree]:
        def self_train() -> tuple[Params, PyTree]:
            stepped = _moved(params, mean, _step_size(workload, hyper, _LOGIT_NOISE))
            noisy = stepped["head/kernel"] - _STUDENT_WEIGHT * state.student
            rounds = state.rounds + 1
            student = _fitted(state, noisy, _SELF_TRUST * jnp.sqrt(rounds / hyper.rounds))
            after = state._replace(student=student, rounds=rounds)
            return stepped | {"head/kernel": noisy + _STUDENT_WEIGHT * student}, after

        return jax.lax.cond(
            moments.public_data_used(params),
            self_train,
            lambda: inner.update(params, state, hyper, mean),
        )

    def describe(params: Params, state: PyTree, hyper: Hyper) -> Json:
        if not moments.public_data_used(params):
            return inner.describe(params, state, hyper)
        return {"step": float(_step_size(workload, hyper, _LOGIT_NOISE)), "self_trained": True}

    return inner._replace(init=init, update=update, describe=describe)


@jax.default_matmul_precision("highest")
def _fitted(state: _Student, noisy: jax.Array, self_trust: jax.Array) -> jax.Array:
    """Fits a new student [d, K] to the labels that the `noisy` kernel and the last one give."""
    teacher = unit(unit(noisy.T) + self_trust * state.student.T).T
    labels = jax.nn.softmax(_SHARPNESS * state.inputs @ teacher)
    student = state.inverse @ (state.inputs.T @ labels)
    lengths = jnp.linalg.norm(student, axis=0)
    # Columns come near one length, but that of a class which the public data lacks stays short.
    return student / (jnp.hypot(lengths, lengths.mean() / 2) + 1e-30)


class _Progress(NamedTuple):
    total: Params  # Of the rounds' means.
    step: jax.Array  # By which the head holds `total`.
    rounds: jax.Array


def start_noise(earlier: Sequence[Guarantee]) -> float:
    """Returns the noise on the mean of all gradient rounds behind a start, in clip bounds.

    A start that was declared public counts as having none. One from `closed_form` alone counts as
    all noise: its logits are so large that a new head's steps cannot bury them.
    """
    if not earlier or any(claim.public_start for claim in earlier):
        return 0.0
    precision = 0.0
    for claim in earlier:
        if (stage := claim.stages[-1])["name"] == "head":
            noise = claim.noise_on_mean or stage["applied_noise_multiplier"] / stage["cohort_size"]
            precision += stage["rounds"] / noise**2 if noise else math.inf
    return precision**-0.5 if precision else math.inf


def weighed_against_start(inner: Computation, workload: Workload, noise: float) -> Computation:
    """Goes on from a start with this `start_noise`, without burying it under new noise.

    The head is the start plus one step times the sum of the rounds' means. That step is the longer
    of two, and at most that of a new head:

        by noise     a new head's, times the root of these rounds' share in all runs' precision
        by signal    in proportion to how far the sum stands out from its noise

    The second lets users with something new to teach move even a start that has little noise. Both
    read only public and released values.
    """
    width = len(workload.model.params["head/kernel"])

    def init(params: Params, hyper: Hyper) -> _Progress:
        zero = jax.tree.map(jnp.zeros_like, tuning.trained(params))
        return _Progress(zero, jnp.float32(0), jnp.int32(0))

    def update(
        params: Params, state: _Progress, hyper: Hyper, mean: PyTree
    ) -> tuple[Params, PyTree]:
        total, rounds = jax.tree.map(jnp.add, state.total, mean), state.rounds + 1
        usual = by_noise = 1 + _noise_step_boost(workload, hyper)
        if math.isfinite(noise):
            by_noise *= noise / jnp.hypot(noise, _noise_on_all_rounds(hyper) + 1e-30)
        signal = _signal_to_noise(total["head/kernel"], rounds, hyper)
        by_signal = hyper.head.step * _SIGNAL_GAIN * width * signal / hyper.rounds
        least, most = _step_size(workload, hyper, by_noise), _step_size(workload, hyper, usual)
        step = jnp.clip(by_signal, least, most)
        change = jax.tree.map(lambda now, then: step * now - state.step * then, total, state.total)
        return _moved(params, change, 1), _Progress(total, step, rounds)

    def describe(params: Params, state: _Progress, hyper: Hyper) -> Json:
        return {"step": float(state.step)}

    return inner._replace(init=init, update=update, describe=describe)


def _signal_to_noise(total: jax.Array, rounds: jax.Array, hyper: Hyper) -> jax.Array:
    """Estimates that ratio of powers in the sum of all rounds, from the `total` so far."""
    ratio = jnp.square(total).mean() / (rounds * hyper.noise_on_mean**2 + 1e-30)
    return (ratio - 1 - _DEVIATIONS * (2 / total.size) ** 0.5) * hyper.rounds / rounds


WHITENED = Method(stages, reads, pipeline.check, pipeline.check_model, whitens=True)
