"""The stages that set the whitening, from the features' released mean and covariance.

`head.public_data` can take the place of the covariance round. The last part of this file has the
products X'A of a user's features X [slots, d], which every later vector is made of.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Array, Json, Params, PyTree, Scalar
from fedjax_dp.engine.computation import Batching, Computation, Hyper, Traffic, User, gram_matrix
from fedjax_dp.errors import log
from fedjax_dp.methods.method import VectorAndLoss, Workload
from fedjax_dp.models import tuning, whitening
from fedjax_dp.privacy.vectors import LowRank

BIAS_FEATURE = 0.1  # The constant that stands beside rows of length 1 for the bias.
_SCALE_COORDINATE = 0.2  # The constant that stands beside a user's mean.
_SHORTEST_RELEASE = 0.7  # Noise can hide the length of the released mean altogether.
_LEAST_RIDGE = 0.1  # Times the mean eigenvalue.

# For public data.
PUBLIC_MEAN_SHARE = 1 / 12  # What the mean takes of `head.whitening_share`.
_NEIGHBOURS = 5
_VARIANCE_POWER = -0.3  # Whitening in full, at -0.5, does worse.
_BASIS_FACTOR, _BASIS_POWER, _SMALLEST_BASIS = 1.5, -0.7, 8  # Directions = factor x noise^power.
_LARGEST_GAP = 0.02  # Between the public and the users' mean, squared, over the public variance.


def mean_stage(workload: Workload, guess: Array | float = 0.0) -> Computation:
    """Moves the mean from a public `guess` to the users' own, as far as the noise allows.

    A user's mean is shorter than the bound. So it is scaled up together with a constant, which
    tells the server the mean of those scales.
    """
    width, classes = workload.model.params["head/kernel"].shape

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        mean = (real_rows(user) * whitening.unit(user.x)).sum(axis=0) / jnp.maximum(user.size, 1)
        return whitening.unit(jnp.append(mean, _SCALE_COORDINATE)), jnp.float32(jnp.nan)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        scale = _mean_scale(mean, hyper.noise_on_mean)
        gap = _shrink_by_noise(mean[:-1] / scale - guess, hyper.noise_on_mean / scale)
        params = params | {whitening.MEAN: guess + gap}
        if workload.multi_label and tuning.PROMPT_KERNEL not in workload.model.frozen:
            # A new head expects one label in K. At even odds, absent labels would use up the bound.
            bias = params["head/bias"]
            params["head/bias"] = jnp.where(bias.any(), bias, -math.log(classes))
        return params, state

    return Computation(client, update, traffic=Traffic(width + 1, 0), batching=Batching())


def _mean_scale(released: jax.Array, noise: Scalar) -> jax.Array:
    """Reads the mean of the users' scales from the constant in `released` [d + 1].

    A noisy or declared number of users scales all of `released`. So the bounds that hold in the
    constant's noise follow its length, and do not take for granted that each user added 1 / N.
    """
    squared = jnp.square(released).sum() - len(released) * noise**2
    length = jnp.sqrt(jnp.maximum(squared, _SHORTEST_RELEASE**2))
    least = length / math.hypot(1, _SCALE_COORDINATE)  # The features' mean is no longer than 1.
    most = jnp.maximum(length, 1) / _SCALE_COORDINATE
    return jnp.clip(released[-1] / _SCALE_COORDINATE, least, most)


def _shrink_by_noise(mean: jax.Array, noise: Scalar) -> jax.Array:
    """Shortens a mean [d] by its noise. Subtracting mere noise would point all rows one way."""
    squared = jnp.square(mean).sum()
    return mean * jnp.clip(squared - len(mean) * noise**2, 0, 1) / jnp.maximum(squared, 1e-30)


def _scaling_matrix(vectors: Array, gains: jax.Array) -> jax.Array:
    """Returns the symmetric matrix that scales each column of `vectors` by its gain."""
    return jnp.matmul(vectors * gains, vectors.T, precision="highest")


def covariance_stage(workload: Workload, caution: float = 120.0) -> Computation:
    """Sets the matrix to (covariance + ridge)^-1/2, scaled to eigenvalues of at most 1.

    The ridge covers the noise, or the chance in a small sample if that is more. Whitening
    directions that a few users happen to have would let the head learn them by heart. Vectors
    have length 1, so chance adds about 1 / users to the eigenvalues' squared distance from their
    mean. The ridge is at least `caution` times that part of the distance, times their mean.
    """

    def client(frozen: Params, params: Params, hyper: Hyper, user: User) -> VectorAndLoss:
        x = whitening.centred(params, user.x)
        return product(user._replace(x=x), real_rows(user) * x), jnp.float32(jnp.nan)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        values, vectors = jnp.linalg.eigh((mean + mean.T) / 2)
        spread = jnp.maximum(jnp.square(values - values.mean()).sum(), 1e-20)
        chance = caution * values.mean() / (hyper.users * spread)
        values = jnp.maximum(values, 0)
        edge = hyper.noise_on_mean * (2 * len(mean)) ** 0.5  # The noise's largest eigenvalue.
        ridge = jnp.maximum(edge / 2, chance) + _LEAST_RIDGE * values.mean()
        # Directions within the edge are random, and are left as they are.
        values = jnp.sqrt(jnp.maximum(values**2 - edge**2, 0))
        gains = jax.lax.rsqrt(1 + values / jnp.maximum(hyper.head.ridge * ridge, 1e-20))
        return params | {whitening.MATRIX: _scaling_matrix(vectors, gains)}, state

    def describe(params: Params, state: PyTree, hyper: Hyper) -> Json:
        """Gives the ridge over the mean variance. It is infinite if nothing was whitened."""
        gains = np.linalg.eigvalsh(np.asarray(params[whitening.MATRIX], float))
        variance = np.mean(np.where(gains < 1 - 1e-4, gains**-2 - 1, 0))  # The rest is rounding.
        return {"ridge": float(1 / variance) if variance else math.inf}

    width = len(workload.model.params["head/kernel"])
    traffic = Traffic(width * (width + 1) // 2, received=width)
    return Computation(client, update, traffic=traffic, batching=Batching(), describe=describe)


def download_size(workload: Workload) -> int:
    """Counts the whitening's numbers that users lack. A covariance round has sent the mean."""
    width = len(workload.model.params["head/kernel"])
    return width * (width + 1) // 2 + (0 if workload.public is None else width)


def mean_and_basis(workload: Workload) -> Computation:
    """Releases the mean, and keeps as many public directions as the noise is worth.

    If that mean shows the public data to be of another kind, the features are only centred.
    """
    features, classes = np.asarray(workload.public), len(workload.model.params["head/bias"])
    public_mean, values, vectors = _directions(features)
    inner, without_public = mean_stage(workload, public_mean), mean_stage(workload)
    # The mean of a few inputs is off by chance, too.
    allowed = (_LARGEST_GAP + 3 / len(features)) * max(1 - float(public_mean @ public_mean), 1e-6)

    def update(params: Params, state: PyTree, hyper: Hyper, mean: PyTree) -> tuple[Params, PyTree]:
        # The noise of one release with the head's whole budget.
        noise = hyper.noise_on_mean * (PUBLIC_MEAN_SHARE * hyper.head.whitening_share) ** 0.5
        size = jnp.maximum(_BASIS_FACTOR * (noise + 1e-30) ** _BASIS_POWER, _SMALLEST_BASIS)
        ridge = jnp.maximum(hyper.head.ridge * _LEAST_RIDGE * values.mean(), 1e-20)
        gains = (1 + values / ridge) ** _VARIANCE_POWER
        # About `size` directions are kept, or one for each class. The others fade out.
        gains /= 1 + (jnp.arange(len(values)) / jnp.maximum(size, classes)) ** 4
        used, _ = inner.update(params, state, hyper, mean)
        used[whitening.MATRIX] = _scaling_matrix(vectors, gains / gains.max())
        unused, _ = without_public.update(params, state, hyper, mean)
        differs = _differs(mean, hyper.noise_on_mean, public_mean, allowed)
        return jax.tree.map(lambda a, b: jnp.where(differs, a, b), unused, used), state

    def describe(params: Params, state: PyTree, hyper: Hyper) -> Json:
        if public_data_used(params):
            return {"ridge": hyper.head.ridge * _LEAST_RIDGE, "public_data_used": True}
        log.warning(
            "head.public_data was left out, because its mean is far from the users' released "
            "mean. The features were centred and not whitened. Give public images of the users' "
            "kind, or none."
        )
        return {"ridge": np.inf, "public_data_used": False}

    return inner._replace(update=update, describe=describe)


def public_data_used(params: Params) -> jax.Array:
    """Tells whether `mean_and_basis` took the public data. If not, the matrix is still I."""
    matrix = params[whitening.MATRIX]
    return (matrix != jnp.eye(len(matrix))).any()


def _differs(released: jax.Array, noise: Scalar, mean: np.ndarray, allowed: float) -> jax.Array:
    """Tests whether the users' mean is beyond an `allowed` squared distance from `mean` [d].

    `released` [d + 1] is from `mean_stage`. Its scale is uncertain, so only its part across
    the expected direction counts, less the noise's part and four standard deviations of that.
    """
    expected = np.append(mean, _SCALE_COORDINATE)
    scale = (released * expected).sum() / (expected @ expected)
    across = jnp.square(released - scale * expected).sum()
    return across - noise**2 * (len(mean) + 4 * (2 * len(mean)) ** 0.5) > allowed * scale**2


def _directions(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[N, d] -> the mean, and each direction's variance and vector, the most useful first.

    Those are the directions in which images vary together with their nearest neighbours.
    Neighbours tend to share a class, so this stands in for the covariance between classes.
    """
    from sklearn.neighbors import kneighbors_graph  # It is slow to import.

    mean = np.asarray(whitening.unit(features)).mean(axis=0)
    x = np.asarray(whitening.centred({whitening.MEAN: mean}, features))
    shared = x.T @ (kneighbors_graph(x, min(_NEIGHBOURS, len(x) - 1)) @ x)
    vectors = np.linalg.eigh(shared + shared.T).eigenvectors[:, ::-1].astype(np.float32)
    return mean, np.square(x @ vectors).mean(axis=0), vectors


def real_rows(user: User) -> jax.Array:
    """Returns [slots, 1]: 1 for an example and 0 for padding."""
    return (jnp.arange(len(user.x)) < user.size)[:, None].astype(jnp.float32)


def targets(user: User, classes: int) -> jax.Array:
    """Returns one-hot or multi-hot labels [slots, K], and zero for padding."""
    return real_rows(user) * (user.y if user.y.ndim == 2 else jax.nn.one_hot(user.y, classes))


def class_weights(y: jax.Array) -> jax.Array:
    """Weighs the classes [K] of targets [slots, K], or a user's frequent ones fill its bound."""
    return jax.lax.rsqrt(jnp.maximum(y.sum(axis=0), 1))


def head_vector(user: User, a: jax.Array) -> dict[str, LowRank | jax.Array]:
    """Returns X'A [d, K] for a [slots, K], with the row that `BIAS_FEATURE` adds."""
    return {"head/kernel": product(user, a), "head/bias": BIAS_FEATURE * a.sum(axis=0)}


def product(user: User, a: jax.Array) -> LowRank | jax.Array:
    """Returns X'A in its smaller form. For 2,048 features, one user's covariance takes 17 MB."""
    x = user.x
    if len(x) > x.shape[1]:
        return jnp.matmul(x.T, a, precision="highest")
    return LowRank(x, a, gram_matrix(x) if user.gram is None else user.gram, user.size)
