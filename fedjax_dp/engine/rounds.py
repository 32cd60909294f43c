"""Old names, until their importers have switched."""

from fedjax_dp.engine.executors.base import Executor  # noqa: F401
from fedjax_dp.engine.round import *  # noqa: F403


def finish_round(computation, sums, state, settings, noise_key):  # type: ignore
    import jax

    from fedjax_dp.engine import round as new

    given = jax.tree.map(
        lambda leaf: jax.numpy.asarray(leaf)[None], (state, settings, sums, noise_key)
    )
    return jax.tree.map(lambda leaf: leaf[0], new.finish_round(computation, *given))
