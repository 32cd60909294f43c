"""Linear discriminant analysis on whitened features, from one release of class sums and counts."""

import functools

import jax
import jax.numpy as jnp

from fedjax_dp.aliases import Params, PyTree, Scalar
from fedjax_dp.engine.computation import Batching, Computation, Hyper, Traffic, User
from fedjax_dp.errors import InputError
from fedjax_dp.methods.method import Method, MethodConfig, VectorAndLoss, Workload
from fedjax_dp.methods.whitened import moments, pipeline
from fedjax_dp.methods.whitened.moments import BIAS_FEATURE
from fedjax_dp.models import tuning
from fedjax_dp.models.whitening import unit, whitened
from fedjax_dp.privacy.plan import Stage

# This head is overconfident, and would drown the class names. Chosen on held-out CIFAR-100 users.
_WEIGHT_BESIDE_PROMPT = 0.1
_CAUTION = 5.0  # For the ridge. Low, since no further round makes up for what is left unwhitened.


def stages(config: MethodConfig, population: int) -> list[Stage]:
    covariance = functools.partial(moments.covariance_stage, caution=_CAUTION)
    return pipeline.stages(
        "class_statistics", 1, class_statistics, config, population, covariance=covariance
    )


def check(config: MethodConfig) -> None:
    if config.warm_start:
        raise InputError(
            "closed_form solves for a new head, and would discard that of model.start. Use "
            "algorithm=whitened."
        )
    pipeline.check(config)


def class_statistics(workload: Workload) -> Computation:
    """Releases class sums, and solves for the head as if the covariance were now I / d."""
    (width, classes), multi_label = workload.model.params["head/kernel"].shape, workload.multi_label
    weight = _WEIGHT_BESIDE_PROMPT if tuning.PROMPT_KERNEL in workload.model.frozen else 1.0

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        y = moments.targets(user, classes)
        if multi_label:  # A last label that every example has gives the negatives too.
            a = jnp.hstack([y, moments.real_rows(user)])
        else:
            a = y * moments.class_weights(y)
        vector = moments.head_vector(user._replace(x=whitened(params, user.x)), a)
        return vector, jnp.float32(jnp.nan)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        solve = _solve_multi_label if multi_label else _solve_single_label
        kernel, bias = solve(
            mean["head/kernel"], mean["head/bias"] / BIAS_FEATURE, hyper.noise_on_mean
        )
        return params | {"head/kernel": weight * kernel, "head/bias": weight * bias}, state

    traffic = Traffic((width + 1) * (classes + multi_label), 0, moments.download_size(workload))
    return Computation(client, update, traffic=traffic, batching=Batching())


def _solve_single_label(
    sums: jax.Array, counts: jax.Array, noise: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Returns the kernel [d, K] and bias [K], from class sums [d, K] and counts [K].

    All columns get one length, or the noise in their lengths would favour some classes.
    """
    width, counts = len(sums), _at_least_noise(counts, noise)
    squared = jnp.square(sums).sum(axis=0)
    signal = (squared - width * noise**2) * jax.lax.rsqrt(squared + 1e-30)  # The noiseless part.
    length = jnp.clip(signal.sum() / counts.sum(), 1 / width, 1)
    return width * length * unit(sums.T).T, jnp.log(counts / counts.mean())


def _solve_multi_label(
    sums: jax.Array, counts: jax.Array, noise: Scalar
) -> tuple[jax.Array, jax.Array]:
    """Returns kernel and bias from sums [d, K + 1] and counts [K + 1]. The last are the totals."""
    width = len(sums)
    with_, without = (_at_least_noise(n, noise) for n in (counts[:-1], counts[-1] - counts[:-1]))
    positive, negative = sums[:, :-1] / with_, (sums[:, -1:] - sums[:, :-1]) / without
    # What the noise adds to the squared lengths of those means, and of their difference.
    positive_noise = width * (noise / with_) ** 2
    negative_noise = 2 * width * (noise / without) ** 2
    gap_noise = positive_noise + negative_noise + 2 * width * noise**2 / (with_ * without)
    gap = positive - negative
    gain = width * jnp.clip(1 - gap_noise / (jnp.square(gap).sum(axis=0) + 1e-30), 1 / width, 1)
    midpoint = ((positive**2 - negative**2).sum(axis=0) - positive_noise + negative_noise) / 2
    return gain * gap, jnp.log(with_ / without) - gain * midpoint


def _at_least_noise(counts: jax.Array, noise: Scalar) -> jax.Array:
    return jnp.maximum(counts, noise / BIAS_FEATURE + 1e-9)


CLOSED_FORM = Method(
    stages, pipeline.reads, check, pipeline.check_model, whitens=True, scored_once=True
)
