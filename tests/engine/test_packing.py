import threading

import numpy as np
import pytest

import helpers
from fedjax_dp.engine import feeding, hosts, packing
from fedjax_dp.engine.computation import Batching

LIMITS = packing.Limits(users=1283, examples=2048, overhead=7)  # A CPU's, for FLAIR's head.


def flair_sizes(count, rng):
    return np.clip(np.round(rng.lognormal(0.55, 1.75, count)), 1, 512).astype(int)


@pytest.mark.parametrize("seed", range(25))
def test_everyone_gets_exactly_one_lane_that_fits(seed):
    rng = np.random.default_rng(seed)
    sizes = flair_sizes(rng.integers(1, 300), rng)
    cohort = np.flatnonzero(rng.random(len(sizes)) < rng.random())
    batch, devices = int(rng.integers(1, 40)), int(rng.integers(1, 5))
    limits = packing.Limits(int(rng.integers(1, 50)), int(rng.integers(1, 400)))
    layout = packing.lay_out(
        sizes, Batching(batch), 512, 64, limits._replace(overhead=rng.integers(1, 99))
    )
    placed = []
    for users, slots in helpers.blocks_of(cohort, sizes, layout, devices):
        assert len(users) == devices
        assert (users.shape[1], slots) in layout
        assert users.shape[1] <= max(1, min(limits.users, limits.examples // min(slots, batch)))
        real = users[users >= 0]
        assert (sizes[real] <= slots).all()
        assert slots <= batch or slots % batch == 0
        placed += real.tolist()
    assert sorted(placed) == cohort.tolist()


def test_one_large_user_pads_nobody_else():
    sizes = np.array([2] * 99 + [512])
    cohort = np.arange(100)
    layout = packing.lay_out(sizes, Batching(16), 512, 128, LIMITS)
    blocks = helpers.blocks_of(cohort, sizes, layout, 1)
    assert {(*set(sizes[users[users >= 0]]), slots) for users, slots in blocks} == {
        (2, 2),
        (512, 512),
    }


@pytest.mark.parametrize("seed", range(25))
def test_a_users_shape_is_the_one_that_it_has_alone(seed):
    rng = np.random.default_rng(seed)
    batch = [None, Batching(), Batching(int(rng.integers(1, 40)))][seed % 3]
    cap = int(rng.integers(1, 99))
    sizes = rng.integers(1, 120, rng.integers(1, 30))
    layout = packing.lay_out(sizes, batch, cap, 64, LIMITS)
    for shape, users in packing.pack(np.arange(len(sizes)), np.minimum(sizes, cap), layout, 1):
        for user in users[users >= 0]:
            assert packing.lay_out(sizes[[user]], batch, cap, 64, LIMITS) == (shape,)


def test_flair_shaped_users_need_few_shapes():
    sizes = flair_sizes(40_000, np.random.default_rng(0))
    layout = packing.lay_out(sizes, Batching(16), 512, 8192, LIMITS)
    assert [shape.slots for shape in layout] == [2**i for i in range(10)]


def test_a_short_ladder_gives_each_user_the_shape_that_it_has_alone():
    sizes, batching = np.array([1, 2, 4, 5, 16, 17, 512, 513, 999]), Batching(16, 2)
    layout = packing.short_ladder(sizes, batching, 1000, 128, LIMITS)
    assert [shape.slots for shape in layout] == [1, 4, 16, 512, 1008]
    for shape, users in packing.pack(np.arange(len(sizes)), sizes, layout, 1):
        for user in users[users >= 0]:
            assert packing.short_ladder(sizes[[user]], batching, 1000, 128, LIMITS) == (shape,)


def test_large_users_share_their_steps_only_where_a_step_has_a_high_fixed_cost():
    def lanes(overhead):
        limits = packing.Limits(10**4, 2**15, overhead)
        return packing.short_ladder(np.array([99]), Batching(16), 512, 4096, limits)[0].lanes

    assert (lanes(7), lanes(8192)) == (1, 256)


def test_two_thirds_of_the_computed_slots_are_real_at_cohort_5000():
    rng = np.random.default_rng(0)
    sizes = flair_sizes(41_131, rng)
    cohort = np.flatnonzero(rng.random(len(sizes)) < 5000 / len(sizes))
    layout = packing.lay_out(sizes, Batching(16), 512, 8192, LIMITS)
    computed = 0
    for users, slots in helpers.blocks_of(cohort, sizes, layout, 1):
        width = min(slots, 16)  # Every lane computes for as many steps as the longest.
        computed += users.size * width * -(-sizes[users[users >= 0]].max() // width)
    assert sizes[cohort].sum() / computed >= 2 / 3


def test_each_user_belongs_to_one_process_by_its_id(monkeypatch):
    monkeypatch.setattr(hosts.jax, "process_count", lambda: 3)
    ids, found = np.array([0, 2, 3, 7, 2**64 - 1], np.uint64), []
    for process in range(3):
        monkeypatch.setattr(hosts.jax, "process_index", lambda process=process: process)
        found.append(ids[hosts.owns(ids)].tolist())
    assert found == [[0, 3, 2**64 - 1], [7], [2]]


def test_a_lane_holds_only_its_own_user_and_the_cap_samples_afresh():
    data = helpers.client_data([2, 50, 3])
    owner = {data.x[row].tobytes(): i for i, row in enumerate(data.rows)}

    def positions(t):
        block = packing.gather(data, np.array([[0, 1, -1]]), slots=8, cap=6, seed=0, t=t)
        assert block.size.tolist() == [[2, 6, 0]]
        return [[owner[row.tobytes()] for row in lane] for lane in block.x[0]]

    small, large, _ = positions(0)
    assert small[:2] == [0, 1]
    assert set(small) == {0, 1}
    assert len(set(large[:6])) == 6
    assert set(large) <= set(range(2, 52))
    assert positions(0)[1] == large != positions(1)[1]


def test_prefetch_keeps_order_loads_ahead_and_stays_bounded():
    taken, second_loaded = [], threading.Event()

    def jobs():
        for job in range(100):
            taken.append(job)
            yield job

    def load(job):
        if job == 1:
            second_loaded.set()
        return job * job

    stream = feeding.prefetch(load, jobs())
    assert next(stream) == 0
    assert second_loaded.wait(10)
    assert len(taken) <= 9
    assert list(stream) == [job * job for job in range(1, 100)]


def test_prefetch_passes_errors_on():
    with pytest.raises(ZeroDivisionError):
        list(feeding.prefetch(lambda job: 1 / job, [1, 0, 2]))
