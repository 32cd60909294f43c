"""Counts, which hold on any hardware."""

import collections
import types

import jax
import numpy as np
import pytest

from fedjax_dp.engine.computation import Batching, Computation
from fedjax_dp.engine.executors import shared
from fedjax_dp.engine.executors.shared import SharedBatches, add_by_gathers
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Shape


def flair_sizes(count, rng):
    return np.clip(np.round(rng.lognormal(0.55, 1.75, count)), 1, 512).astype(int)


@pytest.mark.parametrize("seed", range(25))
def test_every_user_takes_its_own_steps_in_order(seed):
    rng = np.random.default_rng(seed)
    sizes = np.minimum(flair_sizes(rng.integers(30), rng), 60)
    batch, epochs, devices, lanes = rng.integers(1, [20, 4, 4, 9]).tolist()
    shape = Shape(lanes, int(rng.integers(1, 40)))
    steps, open_step, places, ended = collections.defaultdict(list), {}, {}, []
    for flat in shared.schedule(sizes, batch, epochs, shape, devices):
        assert flat.count.sum(axis=1).max() <= shape.slots
        for at in zip(*np.nonzero(flat.count), strict=True):
            user = flat.user[at]
            assert places.setdefault(user, at) == at and user not in ended
            examples = open_step.setdefault(user, [])
            examples += [(flat.epoch[at], flat.start[at] + i) for i in range(flat.count[at])]
            if flat.ends_step[at]:
                assert flat.batch[at] == len(examples)
                steps[user].append(open_step.pop(user))
        ended += flat.user[flat.ends_user].tolist()
    assert sorted(ended) == list(range(len(sizes))) and not open_step
    for user, size in enumerate(sizes):
        starts = [(epoch, start) for epoch in range(epochs) for start in range(0, size, batch)]
        assert steps[user] == [[(e, i) for i in range(s, min(s + batch, size))] for e, s in starts]


@pytest.mark.parametrize("cohort_size", [200, 5000])
@pytest.mark.parametrize(("platform", "side"), [("cpu", 224), ("gpu", 224), ("cpu", 32)])
def test_flair_shaped_film_fills_the_device(platform, side, cohort_size):
    rng, hardware = np.random.default_rng(0), Hardware((types.SimpleNamespace(platform=platform),))
    sizes, limits = flair_sizes(41_131, rng), hardware.useful_limits((side, side, 3), 16_529)
    cohorts = [sizes[rng.random(len(sizes)) < cohort_size / len(sizes)] for _ in range(64)]
    computation = Computation(None, None, batching=Batching(16, epochs=2))
    (shape,) = SharedBatches(computation, {}, hardware, limits, 512).lay_out(None, cohort_size)
    unseen = cohorts[32 : 32 + 6400 // cohort_size]
    steps = sum(1 for c in unseen for _ in shared.schedule(c, 16, 2, shape, 1))
    least = sum(max(2 * -(-c.max() // 16), 2 * c.sum() / limits.examples) for c in unseen)
    real_share = 2 * sum(map(np.sum, unseen)) / (steps * shape.slots)
    assert shape.slots <= limits.examples and steps <= 1.2 * least
    # A small cohort's longest user outlasts the others, and a wide batch cannot narrow for it.
    assert real_share >= (0.8 if cohort_size == 200 and platform == "gpu" else 0.9)


@pytest.mark.parametrize("longest", [3, 40])
def test_an_accelerator_adds_a_lanes_rows_in_their_order(longest):
    rng = np.random.default_rng(0)
    counts = np.array([longest, 0, 1, *rng.integers(longest, size=4)])
    lane = np.repeat(np.arange(8, dtype=np.uint32), [*counts, 5])  # Five slots are empty.
    rows = (rng.normal(size=(len(lane), 9)) * 10 ** rng.uniform(-4, 4, (len(lane), 1))).astype("f4")
    rows[np.isin(lane, [2, 7])] = np.nan
    before = rng.normal(size=(7, 9)).astype("f4")
    expected = before.copy()
    for owner, row in zip(lane[:-5], rows, strict=False):
        expected[owner] += row
    added = jax.jit(add_by_gathers, static_argnums=3)(before, lane, rows, longest)
    np.testing.assert_array_equal(added, expected)
