import json

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError, files
from fedjax_dp.cli import main
from fedjax_dp.privacy import aggregators, randomness, vectors
from fedjax_dp.privacy.accounting import epsilon_lower_bound
from fedjax_dp.tools import audit


@pytest.fixture
def config(tmp_path, monkeypatch):
    """For the canaries alone. test_neighbours.py has the other half of an audit."""
    monkeypatch.setattr(audit, "sensitivities", lambda setup: [])
    data = helpers.save_npz(tmp_path / "a.npz", helpers.feature_arrays(users=400))
    return {
        "data.path": data,
        "seed": 0,
        "rounds": 20,
        "privacy.epsilon": 4,
        "engine.num_devices": 1,
    }


@pytest.mark.parametrize(
    "change",
    [{}, {"algorithm": "closed_form"}, {"privacy.sampling": "min_separation"}],
    ids=["poisson", "stages", "turns"],
)
def test_the_real_mechanism_passes(config, tmp_path, capsys, change):
    assert main(["audit", *helpers.flags(config | change), f"--workdir={tmp_path}/a"]) == 0
    assert "with 95% confidence" in capsys.readouterr().out
    found = json.loads((tmp_path / "a/audit.json").read_text())
    assert 0 < found["epsilon_lower_bound"] < found["privacy"]["epsilon"] <= 4
    assert found["highest_detectable"] > 4


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        (randomness, "gaussian", lambda *a, real=randomness.gaussian: real(*a) / 10),
        (aggregators, "clip_factors", lambda norm, clip: jnp.ones_like(norm)),
        (vectors, "squared_norm_bound", lambda matrix: jnp.float32(0)),
    ],
    ids=["too little noise", "no clipping", "no clipping of products"],
)
def test_a_broken_mechanism_is_caught(config, tmp_path, monkeypatch, capsys, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    config["privacy.epsilon"] = 8
    assert main(["audit", *helpers.flags(config), f"--workdir={tmp_path}/a"]) == 1
    assert "VIOLATED" in capsys.readouterr().out


@pytest.mark.parametrize("shortfall", [1, 30])
def test_local_noise_is_audited_in_one_users_messages(config, tmp_path, monkeypatch, shortfall):
    """The sum of 400 users' noise, each 30 times too small, still hides any one of them."""
    real = randomness.gaussian
    monkeypatch.setattr(randomness, "gaussian", lambda *given: real(*given) / shortfall)
    found = fedjax_dp.audit(config | {"privacy": {"trust": "local", "sampling": "full"}}, tmp_path)
    assert found["violation"] == (shortfall > 1) == (found["epsilon_lower_bound"] > 4)


@pytest.mark.parametrize("shortfall", [1, 10])
def test_silos_are_audited_in_one_silos_messages(config, tmp_path, monkeypatch, shortfall):
    """The sum of 200 silos' noise, each 10 times too small, still hides any one user."""
    real, arrays = randomness.gaussian, helpers.feature_arrays(users=400)
    monkeypatch.setattr(randomness, "gaussian", lambda *given: real(*given) / shortfall)
    helpers.save_npz(config["data.path"], arrays | {"train_site": arrays["train_client"] // 2})
    config |= {"privacy.trust": "silo", "data.silo_column": "site"}
    found = fedjax_dp.audit(config | {"privacy.declared_population": 500}, tmp_path)
    assert found["violation"] == (shortfall > 1) == (found["epsilon_lower_bound"] > 4)


def test_a_start_without_privacy_leaves_the_audited_run_none(head_config, config, tmp_path):
    fedjax_dp.train(head_config | {"privacy.epsilon": "inf"}, tmp_path / "start")
    found = fedjax_dp.audit(head_config | {"model.start": tmp_path / "start"}, tmp_path / "a")
    assert (found["privacy"]["guarantee"], found["violation"]) == ("none", False)
    assert found["audited_epsilon"] == pytest.approx(8, rel=1e-3)


def test_a_ratio_that_is_nan_fails_the_audit(config, tmp_path, monkeypatch, capsys):
    moves = [{"stage": "fedopt", "change": "add", "ratio": r} for r in (1.0, np.nan, 0.5)]
    monkeypatch.setattr(audit, "sensitivities", lambda setup: moves)
    assert main(["audit", *helpers.flags(config), f"--workdir={tmp_path}/a"]) == 1
    assert "at most nan" in capsys.readouterr().out


@pytest.mark.slow
def test_a_simulated_cohort_is_audited_as_executed(config, tmp_path, capsys):
    config["rounds"] = 5
    found = fedjax_dp.audit(
        config | {"cohort_size": 20, "privacy.noise_cohort_size": 200}, tmp_path
    )
    assert found["privacy"]["epsilon"] > 10
    assert "cannot fail" in capsys.readouterr().err
    with pytest.raises(InputError, match="nothing to audit"):
        fedjax_dp.audit(config | {"privacy.epsilon": "inf"}, tmp_path)


def test_the_bound_holds_at_its_confidence_where_it_is_tight():
    """Laplace scores one apart have an epsilon of exactly 1 at every high threshold."""
    rng = np.random.default_rng(0)
    bounds = [
        epsilon_lower_bound(1 + rng.laplace(size=500), rng.laplace(size=4000), 0, 0.95)
        for _ in range(200)
    ]
    assert np.mean(np.array(bounds) > 1) <= 0.05
    assert np.median(bounds) > 0.7


def test_canaries_that_never_take_part_lower_what_can_be_shown(config, tmp_path, monkeypatch):
    monkeypatch.setattr(aggregators, "clip_factors", lambda norm, clip: jnp.ones_like(norm))
    found = fedjax_dp.audit(config | {"cohort_size": 4, "privacy.epsilon": 7}, tmp_path)
    assert found["violation"]
    assert found["epsilon_lower_bound"] == pytest.approx(found["highest_detectable"], abs=0.1)


def test_without_its_model_the_canaries_still_run(tmp_path, capsys):
    data = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=40))
    config = {"data.path": data, "model.backbone": "custom", "rounds": 2, "cohort_size": 20}
    assert main(["audit", *helpers.flags(config), f"--workdir={tmp_path}/a"]) == 0
    out, err = capsys.readouterr()
    assert "NOT measured" in out and "model.backbone=custom needs" in err
    assert json.loads((tmp_path / "a/audit.json").read_text())["sensitivity_ratio"] is None


@pytest.mark.parametrize("shortfall", [1, 10])
@pytest.mark.parametrize("trust", ["central", "silo"])
def test_without_a_seed_the_rounds_are_held_to_their_part_of_epsilon(
    config, tmp_path, monkeypatch, trust, shortfall
):
    real, arrays = randomness.gaussian, helpers.feature_arrays(users=400)
    monkeypatch.setattr(randomness, "gaussian", lambda *given: real(*given) / shortfall)
    helpers.save_npz(config["data.path"], arrays | {"train_site": arrays["train_client"] % 2})
    config |= {"seed": None, "privacy.trust": trust, "data.silo_column": "site"}
    result = fedjax_dp.audit(config | {"privacy.declared_silos": 2}, tmp_path)
    assert result["privacy"]["count_epsilon"] == pytest.approx(0.08)
    assert result["privacy"]["epsilon"] == pytest.approx(4, rel=1e-3)
    assert result["audited_epsilon"] == pytest.approx(3.92, rel=1e-3)
    assert result["privacy"]["fit_for_release"] and result["violation"] == (shortfall > 1)


@pytest.mark.parametrize(("trained", "audited"), [(None, None), (None, 0), (0, None)])
def test_an_audit_counts_for_a_run_with_another_noisy_count(config, tmp_path, trained, audited):
    config |= {"rounds": 1, "model.backbone": "none"}
    fedjax_dp.train(config | {"seed": trained}, tmp_path / "run")
    result = fedjax_dp.audit(config | {"seed": audited}, tmp_path / "audit")
    stated = fedjax_dp.statement(tmp_path / "run", tmp_path / "out", tmp_path / "audit")
    assert stated["audit"]["violation"] is result["violation"] is False
    result["privacy"]["population"] += 1000  # No count is that far off, so the data is another.
    files.write_json(tmp_path / "audit/audit.json", result)
    stated = fedjax_dp.statement(tmp_path / "run", tmp_path / "out", tmp_path / "audit")
    assert stated["audit"]["violation"] is None


def test_an_audit_replaces_only_its_own_unchanged_file(config, tmp_path):
    config |= {"rounds": 1}
    path = tmp_path / "audit.json"
    path.write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not written by fedjax_dp"):
        fedjax_dp.audit(config, tmp_path)
    assert path.read_text() == '{"mine": 1}'
    path.write_text(earlier := '{"format_version": 3, "epsilon_lower_bound": 1, "note": "mine"}')
    result = fedjax_dp.audit(config, tmp_path)
    assert (tmp_path / "earlier_audit_1/audit.json").read_text() == earlier
    path.write_text(edited := json.dumps(result | {"note": "mine"}))
    with pytest.raises(InputError, match=r"would overwrite audit\.json"):
        fedjax_dp.audit(config, tmp_path)
    assert path.read_text() == edited
