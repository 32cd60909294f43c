"""Silos, and the population and classes that a run declares. All data is synthetic."""

import json

import jax
import numpy as np
import pytest
from scipy import stats

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.aggregators import Contribution
from fedjax_dp.privacy.composition import best_guess, composed
from fedjax_dp.privacy.samplers import Poisson
from fedjax_dp.privacy.trust import SiloGaussian
from fedjax_dp.storage import export

SILOS = {"data.silo_column": "site", "privacy.trust": "silo"}
NAMES = np.array(["north", "south", "east", "west"])


@pytest.fixture
def arrays():
    found = helpers.feature_arrays()
    sites = {"train_site": found["train_client"] % 4, "test_site": np.arange(90) // 40}
    return found | {key: NAMES[value] for key, value in sites.items()}


@pytest.fixture
def config(head_config, arrays):
    helpers.save_npz(head_config["data.path"], arrays)
    return head_config | SILOS


@pytest.mark.parametrize(("z", "quantile"), [(0.7, 0.0), (0.7, 0.5), (9.0, 0.5)])
def test_a_silos_message_has_the_full_noise_and_their_sum_is_the_simulated_one(z, quantile):
    aggregator = SiloGaussian(2.0, z, 400.0, quantile, clip_learning_rate=1.0, silos=9)
    own = Contribution(np.zeros(8, np.float32), np.float32(7), np.float32(3))
    keys = np.stack([randomness.noise_key(0, "noise", "", t) for t in range(9000)])
    sent = jax.vmap(lambda key: aggregator.one_silo().add_noise(2.0, (), own, key)[0])(keys)
    assert not sent.weight.any()
    precision = (2.0 / np.std(sent.vector)) ** 2
    if quantile:  # A vote has the sensitivity 1/2.
        precision += (0.5 / np.std(sent.votes)) ** 2
    else:
        assert not sent.votes.any()
    assert precision**-0.5 == pytest.approx(z, rel=0.015)

    summed = jax.tree.map(lambda leaf: leaf.reshape(1000, 9, *leaf.shape[1:]).sum(1), sent)
    real = jax.vmap(lambda total: aggregator.mean_of(2.0, (), total))(summed)
    total = jax.tree.map(lambda leaf: 9 * leaf, own)
    simulated = jax.vmap(lambda key: aggregator.noisy_mean(2.0, (), total, key))(keys)
    assert stats.ks_2samp(real.vector.ravel(), simulated.vector.ravel()).pvalue > 0.001
    assert stats.ks_2samp(real.clip, simulated.clip).pvalue > 0.001


def test_silos_have_the_central_epsilon_and_the_root_of_their_number_times_its_noise(
    config, tmp_path
):
    wide = helpers.feature_arrays(width=700)
    helpers.save_npz(config["data.path"], wide | {"train_site": wide["train_client"] % 4})
    config |= {"rounds": 1, "client.learning_rate": 0, "privacy.clip_quantile": 0}
    config |= {"server.optimizer": "sgd", "server.learning_rate": 1}
    claim = fedjax_dp.train(config, tmp_path / "run")["privacy"]
    central = helpers.plan_of(config | {"privacy.trust": "central"}).claim()
    z = central.noise_multiplier
    assert (claim["epsilon"], claim["noise_multiplier"]) == (central.epsilon, z)
    assert (claim["guarantee"], claim["trust"], claim["stages"][0]["silos"]) == (
        "formal",
        "silo",
        4,
    )
    noise = np.std(helpers.flat(helpers.tensors(tmp_path / "run")))
    assert noise == pytest.approx(4**0.5 * z * 0.1 / 20, rel=0.05)
    assert claim["noise_on_mean"] == pytest.approx(4**0.5 * z / 20)

    own = Guarantee.from_json(claim)
    assert best_guess(own) == best_guess(central) < own.best_guess_bound
    both = composed([own, central], [None, None])
    assert (both.epsilon, both.trust) == (composed([central] * 2, [None] * 2).epsilon, "central")


def test_scores_are_broken_down_by_silo_and_naming_them_changes_no_model(config, arrays, tmp_path):
    config |= {"privacy.trust": "central", "data.val_clients": 20, "rounds": 2}
    found = fedjax_dp.train(config, tmp_path / "a")["breakdown"]
    head = helpers.tensors(tmp_path / "a")
    logits = arrays["test_x"] @ head["head/kernel"] + head["head/bias"]
    right = logits.argmax(1) == arrays["test_y"]
    inside = {name: right[arrays["test_site"] == name] for name in NAMES[:3]}
    assert found["test"]["silos"] == {
        name: {"score": pytest.approx(own.mean()), "examples": len(own)}
        for name, own in inside.items()
    }
    assert sum(silo["examples"] for silo in found["val"]["silos"].values()) == 80
    assert b"north" not in (tmp_path / "a/model.safetensors").read_bytes()
    fedjax_dp.train(config | {"data.silo_column": ""}, tmp_path / "b")
    np.testing.assert_equal(helpers.tensors(tmp_path / "b"), head)


def test_tables_and_folders_name_silos(tmp_path):
    rows = [("north", "p1", "cat"), ("south", "p2", "dog"), ("north", "p3", "dog")]
    for index, place in enumerate(rows):
        (folder := tmp_path.joinpath("photos", *place)).mkdir(parents=True)
        (folder / "a.png").write_bytes(helpers.encoded(np.full((4, 4, 3), 50 * index, np.uint8)))
    table = dict(zip(("Hospital", "user", "label"), zip(*rows, strict=True), strict=True))
    for store in (
        helpers.store_at(tmp_path / "photos", layout="{silo}/{user}/{label}"),
        helpers.store_of(table | {"x": np.eye(3)}, silo_column="hospital"),
    ):
        train = store.splits["train"]
        silos = np.array(train.silos.names)[train.silos.of_rows]
        assert sorted(zip(silos, train.y, strict=True)) == [
            ("north", 0),
            ("north", 1),
            ("south", 1),
        ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data.silo_column": ""}, "needs each training user's site"),
        ({"data.silo_column": "ward"}, "no 'ward' column"),
        ({"data.partition": "iid", "data.num_clients": 30}, "would each lie in several silos"),
        ({"privacy.sampling": "fixed"}, "each silo draws its own users"),
        ({"privacy.sampling": "min_separation"}, "each silo draws its own users"),
        ({"privacy.noise": "blt"}, "keeps earlier rounds' noise secret"),
        ({"privacy.declared_population": 70, "privacy.sampling": "fixed"}, "the true number"),
        ({"data.classes": "0,1,0"}, "names a class twice"),
        ({"data.classes": "0,,1"}, "data.classes: the name is missing"),
        ({"data.classes": "cat,dog"}, "none of the data's labels, such as '0'"),
    ],
)
def test_what_cannot_work_is_refused(config, changes, words):
    with pytest.raises(InputError, match=words):
        helpers.plan_of(config | changes)


@pytest.mark.parametrize(
    ("site", "words"), [("west", "is in the silos 'west' and"), ("", "the silo is missing")]
)
def test_a_user_in_two_silos_or_in_none_is_refused(arrays, site, words):
    arrays["train_site"][np.flatnonzero(arrays["train_client"] == 0)[0]] = site
    with pytest.raises(InputError, match=words):
        helpers.store_of(arrays, silo_column="site")


def test_a_declared_population_sets_the_rate_for_each_real_user():
    sampler = Poisson("poisson", population=1000, cohort_size=200, users=50)
    turns = np.bincount(np.concatenate([sampler.draw(0, t) for t in range(2000)]))
    assert len(turns) == 50 and stats.chisquare(turns, [400] * 50, sum_check=False).pvalue > 0.01


def test_declared_facts_keep_the_true_ones_out_of_the_model_file(head_config, tmp_path, capsys):
    arrays = helpers.named(helpers.feature_arrays(), ["cat", "dog", "owl, barn"])
    extra = {"train_x": np.ones((2, 8), "f4"), "train_y": ["dog", "yeti"], "train_client": [99, 99]}
    larger = arrays | {key: np.concatenate([arrays[key], extra[key]]) for key in extra}
    config = head_config | {"data.classes": '"owl, barn", cat,dog,fox', "rounds": 1}
    config |= {"privacy.declared_population": 200, "privacy.noise_multiplier": 0}
    config |= {"privacy.sampling": "full", "privacy.clip": 1e-3, "privacy.clip_quantile": 0}
    config |= {"server.optimizer": "sgd", "server.learning_rate": 1}
    sums, descriptions = [], []
    for name, data in (("a", arrays), ("b", larger)):
        fedjax_dp.train(config, tmp_path / name, data=data)
        tensors, description = export.load_model(tmp_path / name / "model.safetensors")
        sums.append(helpers.flat(tensors) * 200 / 1e-3)
        descriptions.append(json.dumps(description))
    assert descriptions[0] == descriptions[1]
    assert description["class_names"] == ["owl, barn", "cat", "dog", "fox"]
    assert np.linalg.norm(sums[1] - sums[0]) == pytest.approx(1, abs=0.002)
    warned = capsys.readouterr().err
    assert "the labels 'yeti'" in warned and "the data has 61 training users" in warned

    config |= {"privacy.noise_multiplier": 1, "privacy.sampling": "poisson"}
    claim = helpers.plan_of(config | {"data.classes": ""}).claim()
    assert (claim.population, claim.delta, claim.stages[0]["sampling_rate"]) == (200, 1e-5, 0.1)


def test_declared_classes_pick_among_several_labels():
    labels = [["cat", "yeti"], ["yeti"], [], ["dog", "cat"]]
    store = helpers.store_of({"x": np.eye(4), "label": labels}, classes="dog,cat")
    assert store.splits["train"].y[np.arange(3)].tolist() == [[0, 1], [0, 0], [1, 1]]
    np.testing.assert_array_equal(store.splits["train"].x, np.eye(4)[[0, 2, 3]])


@pytest.mark.slow
def test_sweeps_and_forecasts_run_on_silos(config, tmp_path):
    config |= {"algorithm": "whitened", "head.rounds": 3, "privacy.declared_population": 80}
    found = fedjax_dp.forecast(config, tmp_path / "f", [0, 8000], seeds=1)
    assert [(row["population"], row["trust"]) for row in found["rows"]] == [
        (80, "silo"),
        (8000, "silo"),
    ]
    config |= {"sweep.grid": "privacy.trust=central,silo"}
    fedjax_dp.sweep(config, tmp_path / "s")
    summaries = (json.loads(path.read_text()) for path in tmp_path.glob("s/*/summary.json"))
    noise = {each["privacy"]["trust"]: each["privacy"]["noise_on_mean"] for each in summaries}
    assert noise["silo"] == pytest.approx(2 * noise["central"])
