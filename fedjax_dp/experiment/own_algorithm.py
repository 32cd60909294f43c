"""Config -> the user's own algorithm, checked against the model before anything compiles."""

from typing import Any, NamedTuple

import numpy as np

from fedjax_dp import config as configs
from fedjax_dp import files, plugins
from fedjax_dp.engine.packing import padded
from fedjax_dp.engine.rounds import Algorithm
from fedjax_dp.errors import InputError
from fedjax_dp.experiment.task import Task
from fedjax_dp.methods import custom
from fedjax_dp.settings import TRACED


class Bound(NamedTuple):
    """`digest` names what the algorithm computes, and `sent` is the size of a user's vector."""

    algorithm: Algorithm
    digest: str
    sent: int


def load(config: Any) -> custom.Algorithm:
    with plugins.running(f"algorithm={config.algorithm}", config.algorithm):
        found = plugins.named(config.algorithm)
        if not isinstance(found, custom.Algorithm):
            raise InputError(f"it must be a fedjax_dp.Algorithm, not {type(found).__name__}")
    return found


def bind(config: Any, own: custom.Algorithm, task: Task) -> Bound:
    algorithm = custom.for_engine(own, task.logits, settings_for(config, traced=False))
    users, model = task.splits["train"], task.model
    rows = np.resize(
        users.rows[:1], padded(min(int(users.sizes.max()), config.client.max_examples))
    )
    hyper = settings_for(config, traced=True)
    with plugins.running(f"algorithm={config.algorithm}", config.algorithm):
        traced = custom.trace(
            algorithm, model.frozen, model.params, hyper, users.x[rows], users.y[rows]
        )
    if config.privacy.noise == "blt" and traced.sent != sum(p.size for p in model.params.values()):
        raise InputError("privacy.noise=blt needs a vector of the same size as the parameters.")
    return Bound(algorithm, files.digest(traced.program), traced.sent)


def settings_for(config: Any, traced: bool) -> dict[str, Any]:
    """Those that the algorithm sees: either the ones that a sweep traces, or the others."""
    return {
        key: value
        for key, value in configs.flatten(config).items()
        if key.startswith(("client.", "server.", "rounds")) and (key in TRACED) == traced
    }
