import numpy as np
import pytest
from scipy import stats

import fedjax_dp
import helpers
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import partitions
from fedjax_dp.data.dataset import federate

FINE = np.repeat(np.arange(100), 100)
EVEN = np.full(100, 100)


def classes_per_user(owner):
    return np.array([len(set(FINE[owner == user])) for user in range(owner.max() + 1)])


def pachinko_one_draw_at_a_time(rng, users, size):
    """Appendix A.2 of the paper, literally. Returns each user's number of classes."""
    left, found = np.full((20, 5), 100), []
    for _ in range(users):
        top, below, seen = rng.dirichlet([0.1] * 20) + 1e-300, rng.dirichlet([10] * 5, 20), set()
        for _ in range(size):
            p = top * left.any(axis=1)
            coarse = rng.choice(20, p=p / p.sum())
            p = below[coarse] * (left[coarse] > 0)
            fine = rng.choice(5, p=p / p.sum())
            left[coarse, fine] -= 1
            seen.add((coarse, fine))
        found.append(len(seen))
    return found


def test_pachinko_matches_the_papers_procedure():
    rng = np.random.default_rng(0)
    owners = [partitions.pachinko(FINE, FINE // 5, EVEN, 0.1, 10, rng) for _ in range(5)]
    assert set(np.bincount(owners[0])) == {100}
    expected = np.mean([pachinko_one_draw_at_a_time(rng, 100, 100) for _ in range(3)])
    assert np.mean([classes_per_user(o) for o in owners]) == pytest.approx(expected, rel=0.06)


def test_dirichlet_runs_from_one_class_each_to_iid():
    rng = np.random.default_rng(0)
    few, many = (classes_per_user(partitions.dirichlet(FINE, EVEN, a, rng)) for a in (1e-6, 1e6))
    assert few.mean() < 1.1
    assert many.mean() == pytest.approx(100 * (1 - 0.99**100), rel=0.04)
    iid = classes_per_user(partitions.iid(EVEN, rng))
    assert iid.mean() == pytest.approx(many.mean(), rel=0.04)


@pytest.mark.parametrize("seed", range(20))
def test_every_row_has_one_user_and_every_user_its_size(seed):
    rng = np.random.default_rng(seed)
    fine = rng.geometric(0.4, size=rng.integers(1, 200))
    users, skew = int(rng.integers(1, len(fine) + 1)), [0, 1, 10][seed % 3]
    alpha = 10 ** rng.uniform(-6, 6)
    sizes = partitions.user_sizes(len(fine), users, skew, rng)
    assert (len(sizes), sizes.sum()) == (users, len(fine)) and sizes.min() >= 1
    assert skew or sizes.max() - sizes.min() <= 1
    for owner in (
        partitions.iid(sizes, rng),
        partitions.dirichlet(fine, sizes, alpha, rng),
        partitions.pachinko(fine, fine // 3, sizes, alpha, 1 / alpha, rng),
    ):
        np.testing.assert_array_equal(np.bincount(owner), sizes)
    most = next(k for k in range(1, 99) if np.minimum(sizes, k).sum() >= len(set(fine)))
    owner = partitions.shards(fine, sizes, most, rng)
    assert all(1 <= len(set(fine[owner == user])) <= most for user in range(users))


def test_equal_sizes_are_dealt_round():
    sizes = partitions.user_sizes(103, 10, 0, rng := np.random.default_rng(0))
    expected = np.random.default_rng(0).permutation(103) % 10
    np.testing.assert_array_equal(partitions.iid(sizes, rng), expected)


@pytest.mark.parametrize(("users", "classes"), [(100, 1), (100, 2), (250, 4), (70, 3)])
def test_shards_give_each_user_so_many_classes(users, classes):
    rng = np.random.default_rng(0)
    owner = partitions.shards(FINE, partitions.user_sizes(len(FINE), users, 0, rng), classes, rng)
    assert set(classes_per_user(owner)) == {classes}
    assert np.bincount(owner) == pytest.approx(len(FINE) / users, rel=0.35 if users == 70 else 0)
    assert len({frozenset(FINE[owner == user]) for user in range(users)}) > 0.9 * users


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "pachinko", "shards"])
def test_skewed_sizes_are_log_normal(tmp_path, partition):
    y = np.arange(12_000) % 10
    arrays = {"train_x": np.zeros((len(y), 1)), "train_y": y, "train_coarse": y // 2}
    store = helpers.store_at(helpers.save_npz(tmp_path / "a.npz", arrays))
    how = DataConfig(partition=partition, num_clients=200, size_skew=0.8)
    logs = np.log(federate(store, how).splits["train"].sizes)
    assert logs.std() == pytest.approx(0.8, rel=0.12)
    assert stats.shapiro(logs).pvalue > 0.01


def test_held_out_users_are_whole_and_apart(tmp_path):
    arrays = {k: v for k, v in helpers.feature_arrays().items() if k.startswith("train")}
    store = helpers.store_at(helpers.save_npz(tmp_path / "a.npz", arrays))

    def ids(**how):
        splits = federate(store, DataConfig(**how)).splits
        return {name: arrays["train_client"][data.rows].tolist() for name, data in splits.items()}

    tuning, refit = ids(val_clients=7, test_clients=5), ids(test_clients=5)
    assert {name: len(set(each)) for name, each in tuning.items()} == {
        "train": 48,
        "val": 7,
        "test": 5,
    }
    assert sorted(tuning["train"] + tuning["val"]) == sorted(refit["train"])
    assert tuning["test"] == refit["test"]
    assert not set(refit["train"]) & set(refit["test"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition": "natural"}, "needs a user id"),
        ({"num_clients": 2000}, "between 1 and the 1,437"),
        ({"partition": "pachinko"}, "needs coarse labels"),
        ({"partition": "shards", "classes_per_client": 11}, "10 classes .* with 11 each"),
        ({"partition": "shards", "num_clients": 4}, "10 classes among 4 users"),
        ({"val_clients": 360}, "none to train on"),
        ({"test_clients": 5}, "test split of its own"),
    ],
)
def test_impossible_partitions(settings, message):
    with pytest.raises(fedjax_dp.InputError, match=message):
        fedjax_dp.describe_data(fedjax_dp.load_config("quickstart", {"data": settings}))
