"""A noisy count of the users, for a run whose number of users is not a setting.

The exact number tells neighbouring data sets apart, and so do the sampling rate, the noise and the
delta that follow from it. The count is paid for by basic composition, which holds although the rest
of the run is planned from it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_dp import files
from fedjax_dp.config.schema import PrivacyConfig
from fedjax_dp.privacy import accounting, randomness
from fedjax_dp.privacy.plan import Plan, Stage

_SHARE = 0.02  # Of epsilon. The count's deviation is then about 70 / epsilon users.


class Count(NamedTuple):
    """A released number of users, and the epsilon (at a delta of 0) that it cost.

    `id` names the draw, so that a total can charge once for a count that runs share.
    """

    users: int
    epsilon: float
    id: str = ""


def count_epsilon(privacy: PrivacyConfig) -> float:
    """Returns the part of the budget that a run spends on its count, or 0 if it has no noise.

    An epsilon that is derived from a noise multiplier follows the count, so it cannot set this.
    """
    if not privacy.enabled or privacy.noise_multiplier == 0:
        return 0.0
    return _SHARE * (privacy.epsilon if math.isfinite(privacy.epsilon) else PrivacyConfig.epsilon)


def draw_count(true_users: int, epsilon: float, secret: int, context: object = None) -> Count:
    """Adds two-sided geometric noise to the number of users, and keeps the result at 1 or more.

    Args:
        true_users: the number to hide.
        epsilon: what the count may cost.
        secret: a secret seed. The same arguments give the same count, and any others a new draw.
        context: what else tells this data from other data under the same secret, as JSON.
    """
    uniform = randomness.generator(secret, "count", true_users, epsilon, context).random(2)
    up, down = np.floor(-np.log1p(-uniform) / epsilon)
    name = files.digest([secret, "count id", true_users, epsilon, context])[:32]
    return Count(max(1, true_users + int(up - down)), epsilon, name)


def as_population(count: Count, stages: Sequence[Stage]) -> Count | None:
    """Returns the count as a run of these stages states it, or None if it has no use for one.

    It has none if its adjacency holds the number of users fixed, or if its sampler needs the true
    number, which makes its guarantee only approximate.
    """
    by_coins = all(stage.sampler.independent_users for stage in stages)
    if Plan(tuple(stages), delta=0).adjacency != accounting.ADD_OR_REMOVE or not by_coins:
        return None
    cohorts = [stage.sampler.cohort_size for stage in stages if stage.sampler.reads_cohort_size]
    # No rate may exceed 1, and the paper's delta needs two users.
    return count._replace(users=max(count.users, 2, *cohorts))
