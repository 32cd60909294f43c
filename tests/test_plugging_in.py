"""A method, a sampler and an aggregator from one file each, and one line in the registry."""

import dataclasses
import json
import math

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import registry
from fedjax_dp.cli import main
from fedjax_dp.engine.computation import Computation
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.methods.method import Method, one_stage, sampled_keys
from fedjax_dp.privacy import accounting
from fedjax_dp.privacy.aggregators import Gaussian
from fedjax_dp.privacy.composition import composed
from fedjax_dp.privacy.samplers import Sampler


def class_means(config, workload):
    def client(frozen, params, hyper, user):
        y = jax.nn.one_hot(user.y, len(params["head/bias"]))
        return user.x.T @ (y * (jnp.arange(len(y)) < user.size)[:, None]), jnp.float32(0)

    def update(params, state, hyper, mean):
        return params | {"head/kernel": params["head/kernel"] + hyper.head.step * mean}, state

    return Computation(client, update)


CLASS_MEANS = Method(
    stages=one_stage("means", class_means),
    reads=lambda config: sampled_keys(config) | {"head.step"},
)


class Halves(Sampler):
    """Even users in even rounds, and odd ones in odd rounds."""

    adjacency = accounting.ZERO_OUT
    independent_rounds = False

    def draw(self, seed, round_index):
        return np.arange(round_index % 2, self.population, 2)

    def release(self, rounds, z):
        return accounting.gaussian(z, math.ceil(rounds / 2))

    def describe(self, rounds):
        return {"turns": math.ceil(rounds / 2)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Doubled(Gaussian):
    """Twice the noise that the multiplier says."""

    def correlate(self, buffers, fresh):
        return 2 * fresh, buffers

    def release(self, sampler, rounds, z):
        return sampler.release(rounds, 2 * z)

    def describe(self):
        return {"factor": 2}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.METHODS, "class_means", "test_plugging_in:CLASS_MEANS")
    monkeypatch.setitem(registry.SAMPLERS, "halves", "test_plugging_in:Halves")
    monkeypatch.setitem(registry.AGGREGATORS, "doubled", "test_plugging_in:Doubled")


def assert_has_the_terms(privacy, planned):
    """All of a plan must be in the run, but for what its seed and its data add."""
    keys = planned.keys() - {"statement", "caveats", "unfit", "fit_for_release"}
    assert {key: privacy[key] for key in keys} == {key: planned[key] for key in keys}


def test_a_method_trains_sweeps_and_is_audited(head_config, tmp_path, capsys):
    config = head_config | {"algorithm": "class_means", "data.val_clients": 10}
    grid = {"head.step": [1, 2], "client.epochs": [1, 2]}
    rows = fedjax_dp.sweep(config, tmp_path / "s", grid)
    assert [(row["head.step"], row["test_mean"] > 0.8) for row in rows] == [(1, True), (2, True)]
    assert "no effect on any member: client.epochs, server.learning_rate" in capsys.readouterr().err
    assert fedjax_dp.audit(config, tmp_path / "a")["sensitivity_ratio"] == pytest.approx(1, 1e-3)


def test_a_samplers_epsilon_and_labels_reach_every_output(head_config, tmp_path, capsys):
    question = ["--population=60", "--cohort_size=30", "--rounds=6", "--noise_multiplier=2"]
    assert main(["privacy", *question, "--sampling=halves", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    expected = dp_accounting.get_epsilon_gaussian(2 / 3**0.5, 1e-5)
    assert planned["epsilon"] == pytest.approx(expected)
    assert (planned["adjacency"], planned["stages"][0]["turns"]) == ("zero_out", 3)

    changes = {"cohort_size": 30, "privacy": {"sampling": "halves", "noise_multiplier": 2}}
    assert_has_the_terms(fedjax_dp.train(head_config | changes, tmp_path)["privacy"], planned)
    assert {row["unprotected"]["cohort_size"] for row in helpers.metrics(tmp_path)} == {30}
    page = (tmp_path / "report.html").read_text()
    assert "<td>halves</td>" in page and "Having one user send nothing" in page
    with pytest.raises(SystemExit):
        main(["privacy", "--help"])
    assert "halves" in capsys.readouterr().out


def test_an_aggregators_noise_and_epsilon_reach_every_output(head_config, tmp_path):
    question = {"population": 60, "cohort_size": 20, "rounds": 1, "epsilon": 8}
    usual, doubled = (
        fedjax_dp.plan_privacy(**question, noise=n) for n in ("independent", "doubled")
    )
    assert doubled["noise_multiplier"] == pytest.approx(usual["noise_multiplier"] / 2, rel=1e-3)

    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=2000))
    config = head_config | {"data.path": data, "rounds": 1, "client.learning_rate": 0}
    config |= {"server.optimizer": "sgd", "server.learning_rate": 1}
    config |= {"privacy": {"noise": "doubled", "clip": 1, "clip_quantile": 0}}
    privacy = fedjax_dp.train(config, tmp_path / "run")["privacy"]
    claim = Guarantee.from_json(privacy)
    assert composed([claim], [0]).epsilon == claim.epsilon
    assert_has_the_terms(privacy, doubled)
    assert privacy["stages"][0]["factor"] == 2
    noise = helpers.flat(helpers.tensors(tmp_path / "run"))
    assert noise.std() == pytest.approx(usual["noise_on_mean"], rel=0.03)
