import json

import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError, plan_privacy
from fedjax_dp.cli import main
from fedjax_dp.sweeps.forecast import answer, crossing


@pytest.mark.parametrize("sampling", ["poisson", "full", "fixed", "min_separation"])
def test_a_pilot_gets_the_noise_and_the_terms_of_the_deployment(head_config, sampling):
    config = head_config | {"cohort_size": 500, "privacy.sampling": sampling}
    claim = helpers.plan_of(config | {"privacy.population": 6000}).claim().to_json()
    real = plan_privacy(population=6000, cohort_size=500, rounds=6, epsilon=8, sampling=sampling)
    for key in ("epsilon", "delta", "noise_multiplier", "noise_on_mean", "population"):
        assert claim[key] == pytest.approx(real[key])
    assert claim["guarantee"] == "simulated" and claim["stages"][0]["cohort_size"] == 60
    assert claim["executed"]["population"] == 60 and claim["executed"]["epsilon"] > 50


@pytest.mark.parametrize("algorithm", ["whitened", "closed_form"])
def test_every_stage_follows_the_population(head_config, tmp_path, algorithm):
    config = head_config | {"algorithm": algorithm}
    everyone = helpers.save_npz(tmp_path / "all.npz", helpers.feature_arrays(users=6000))
    pilot = helpers.plan_of(config | {"privacy.population": 6000})
    real = helpers.plan_of(config | {"data.path": everyone})
    for ours, theirs in zip(pilot.stages, real.stages, strict=True):
        assert (ours.rounds, ours.sampler.population) == (theirs.rounds, 60)
        assert ours.noise_on_mean == pytest.approx(theirs.noise_on_mean)


def test_the_noise_that_is_added_is_the_deployments(head_config, tmp_path):
    arrays = helpers.feature_arrays(width=3000)
    changes = {"rounds": 1, "cohort_size": 500, "privacy.population": 6000, "privacy.clip": 2}
    changes |= {"client.learning_rate": 0, "server.optimizer": "sgd", "server.learning_rate": 1}
    changes |= {
        "privacy.clip_quantile": 0,
        "data.path": helpers.save_npz(tmp_path / "a.npz", arrays),
    }
    fedjax_dp.train(head_config | changes, tmp_path / "run")
    z = plan_privacy(population=6000, cohort_size=500, rounds=1, epsilon=8)["noise_multiplier"]
    noise = helpers.tensors(tmp_path / "run")["head/kernel"]
    assert noise.std() == pytest.approx(2 * z / 500, rel=0.03)


def test_the_datas_own_population_is_formal_and_a_smaller_one_is_refused(head_config):
    own = helpers.plan_of(head_config | {"privacy.population": 60}).claim().to_json()
    assert own == helpers.plan_of(head_config).claim().to_json() and own["guarantee"] == "formal"
    with pytest.raises(InputError, match="60 training users"):
        helpers.plan_of(head_config | {"privacy.population": 59})


def test_a_forecast_says_how_many_users_reach_the_target(head_config, tmp_path, capsys):
    config = head_config | {"privacy.sampling": "full", "privacy.epsilon": 0.01}
    question = ["--populations=10,60,600000", "--target=0.9", "--seeds=2"]
    command = ["forecast", *helpers.flags(config), f"--workdir={tmp_path / 'f'}", *question]
    assert main(command) == 0
    found = json.loads((tmp_path / "f/forecast.json").read_text())
    few, many = found["rows"]
    assert (few["population"], few["guarantee"], many["guarantee"]) == (60, "formal", "simulated")
    assert few["score"] < 0.9 < many["score"] and found["reached_at"] == {"0.01": 600000}
    needed = found["needed"]["0.01"]
    exact = 10 ** np.interp(0.9, [few["score"], many["score"]], np.log10([60, 600000]))
    assert exact <= needed < 1.1 * exact
    assert f"At epsilon 0.01, about {needed:,} users reach 90.0%" in capsys.readouterr().out

    assert few["score"] == np.mean(few["scores"]) and len(set(few["scores"])) == 2
    assert "600,000" in (tmp_path / "f/forecast.svg").read_text()
    assert (tmp_path / "f/forecast.pdf").read_bytes().startswith(b"%PDF")
    hopeless = found | {"no_noise": 0.8, "needed": {"0.01": None}}
    assert "even no noise does not" in " ".join(answer(hopeless))
    assert "Try more" in " ".join(answer(hopeless | {"no_noise": 0.95}))


def test_a_forecast_draws_a_secret_and_spares_a_users_file(head_config, tmp_path):
    config, folder = head_config | {"seed": None}, tmp_path / "f"
    folder.mkdir()
    (folder / "forecast.csv").write_text("precious")
    with pytest.raises(InputError, match=r"would overwrite forecast\.csv"):
        fedjax_dp.forecast(config, folder, [600], seeds=2)
    assert [path.read_text() for path in folder.iterdir()] == ["precious"]
    (folder / "forecast.csv").unlink()
    (row,) = fedjax_dp.forecast(config, folder, [600], seeds=2)["rows"]
    secrets = [path.read_text() for path in folder.glob("*/secret_seed")]
    assert (len(row["scores"]), len(secrets), len(set(secrets))) == (2, 4, 2)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((0.59, 0.69, 0.7), (1300, 10_000)),  # A tenth of the way: 10^3.1 is 1,259.
        ((0.1, 0.5, 0.7), (32_000, 99_500)),
        ((0.1, 0.2, 0.6), (99_500, 99_500)),  # Rounding never passes a population that was tried.
        ((0.6, 0.5, 0.7), (1000, 1000)),
        ((0.5, None, 0.7), (99_500, 99_500)),  # There is no line from a run that diverged.
        ((0.1, 0.2, 0.59), (None, None)),
    ],
)
def test_the_population_is_found_between_the_points(scores, expected):
    sizes = 1000, 10_000, 99_500
    rows = [{"population": n, "score": score} for n, score in zip(sizes, scores, strict=True)]
    assert crossing(rows, 0.6) == expected and crossing(rows, None) == (None, None)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"populations": [10]}, "at least the data's 60"),
        ({"populations": 100}, "must be a list"),
        ({"populations": ["many"]}, "Each of populations"),
        ({"target": 80}, "0.8 for 80%"),
        ({"epsilons": [np.inf]}, "finite epsilons"),
    ],
)
def test_a_forecast_refuses_a_bad_question(head_config, tmp_path, question, message):
    with pytest.raises(InputError, match=message):
        fedjax_dp.forecast(head_config, tmp_path / "f", **{"populations": [100]} | question)
    assert not (tmp_path / "f").exists()
