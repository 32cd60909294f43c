"""A run without a seed is fit for release or refused: nothing gives its noise or a user away."""

import json
import secrets

import dp_accounting
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp import InputError
from fedjax_dp.run import build, claim, settings
from fedjax_dp.storage import export


@pytest.fixture
def default(head_config):
    return head_config | {"seed": None}


def claim_of(config, secret=1):
    """The guarantee that a run would state, without training it."""
    loaded = settings.checked_config(config)
    data = build.load_data(loaded, secret=secret)
    claim.check(loaded, data)
    return claim.guarantee_of(loaded, build.make_plan(loaded, data), data)


def test_the_right_data_does_not_reproduce_a_default_model(default, tmp_path):
    summaries = [fedjax_dp.train(default | {"rounds": 1}, tmp_path / name) for name in "ab"]
    assert not np.array_equal(*(helpers.flat(helpers.tensors(tmp_path / name)) for name in "ab"))
    for name, summary in zip("ab", summaries, strict=True):
        saved = export.load_model(tmp_path / name / "model.safetensors")[1]["privacy"]
        assert saved == summary["privacy"]
        assert (saved["fit_for_release"], saved["unfit"], saved["caveats"]) == (True, [], [])
        secret = (tmp_path / name / "secret_seed").read_bytes()
        assert secret not in (tmp_path / name / "model.safetensors").read_bytes()


def test_a_folder_that_is_no_path_is_refused(default):
    with pytest.raises(InputError, match="must be given as a path, not as None"):
        fedjax_dp.train(default, None)


def test_no_secret_and_no_seed_is_seed_0(default, tmp_path):
    fedjax_dp.train(default | {"privacy.secret_seed": False}, tmp_path / "a")
    fedjax_dp.train(default | {"seed": 0}, tmp_path / "b")
    assert helpers.results(tmp_path / "a") == helpers.results(tmp_path / "b")


def test_neighbours_state_populations_that_overlap(default, tmp_path):
    stated = []
    for users in (200, 199):
        path = helpers.save_npz(tmp_path / f"{users}.npz", helpers.feature_arrays(users))
        loaded = settings.checked_config(default | {"data.path": path})
        counts = [build.load_data(loaded, secret=secret).count for secret in range(1, 40)]
        stated.append([count.users for count in counts])
    assert len({*stated[0]} & {*stated[1]}) > 8
    assert all(5 < np.std(each) < 14 for each in stated)  # It is 8.8 at an epsilon of 0.16.


def test_the_count_is_paid_for_and_is_all_that_the_plan_knows(default):
    found = claim_of(default)
    (stage,) = found.to_json()["stages"]
    assert found.population != 60 and stage["sampling_rate"] == 20 / found.population
    noise = dp_accounting.GaussianDpEvent(stage["noise_multiplier"])
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(stage["sampling_rate"], noise), 6)
    assert found.epsilon == pytest.approx(accountant.get_epsilon(1e-5) + 0.16, abs=0.01)
    assert 7.98 < found.epsilon <= 8 and found.delta == 1e-5


def test_a_low_count_gives_no_rate_above_1(default):
    config = default | {"privacy.epsilon": 0.1, "cohort_size": 50, "rounds": 1}
    assert min(claim_of(config, secret).population for secret in range(1, 5)) == 50
    with pytest.raises(InputError, match="population is 60"):
        claim_of(config | {"cohort_size": 61})


@pytest.mark.parametrize(
    ("change", "population"),
    [
        ({"privacy.declared_population": 70}, 70),
        ({"privacy.sampling": "fixed"}, 60),
        ({"privacy.sampling": "min_separation"}, 60),
        ({"privacy.trust": "local", "privacy.sampling": "full"}, 60),
    ],
    ids=str,
)
def test_a_number_of_users_that_is_public_is_not_counted(default, change, population):
    found = claim_of(default | {"privacy.noise_multiplier": 2} | change)
    assert (found.population, found.count_epsilon, found.unfit) == (population, 0, [])


def test_simulated_users_are_not_counted(default, tmp_path):
    arrays = helpers.feature_arrays()
    del arrays["train_client"]
    data = {"path": helpers.save_npz(tmp_path / "a.npz", arrays), "partition": "iid"}
    found = claim_of(default | {"data": data | {"num_clients": 30}})
    assert (found.population, found.count_epsilon, found.unfit) == (30, 0, [])


def test_a_run_resumes_with_its_count_and_its_secret(default, tmp_path, monkeypatch):
    config = default | {"checkpoint_every": 2}
    with monkeypatch.context() as patch:
        patch.setattr(secrets, "randbits", lambda bits: 2**255 + 1)
        summary = fedjax_dp.train(config, tmp_path / "whole")
        helpers.interrupted(config, tmp_path / "broken", monkeypatch, 3)
    fedjax_dp.train(config, tmp_path / "broken")
    assert helpers.results(tmp_path / "broken") == helpers.results(tmp_path / "whole")
    spent = [row["epsilon"] for row in helpers.metrics(tmp_path / "whole")]
    assert 0.16 < spent[0] < spent[-1] == summary["privacy"]["epsilon"]
    count = json.loads((tmp_path / "whole/run.json").read_text())["count"]
    assert count[:2] == [summary["privacy"]["population"], 0.16]


def test_the_number_of_silos_is_declared(default, tmp_path):
    arrays = helpers.feature_arrays()
    arrays |= {"train_site": arrays["train_client"] % 3}
    path = helpers.save_npz(tmp_path / "sites.npz", arrays)
    config = default | {"data.path": path, "data.silo_column": "site", "privacy.trust": "silo"}
    with pytest.raises(InputError, match=r"--config\.privacy\.declared_silos="):
        fedjax_dp.train(config, tmp_path / "run")
    with pytest.raises(InputError, match="the data has 3 silos"):
        claim_of(config | {"privacy.declared_silos": 2})
    config |= {"privacy.declared_population": 60}
    four, experiment = (claim_of(config | c) for c in ({"privacy.declared_silos": 4}, {"seed": 0}))
    assert four.fit_for_release and four.to_json()["stages"][0]["silos"] == 4
    assert four.noise_on_mean == pytest.approx(experiment.noise_on_mean * (4 / 3) ** 0.5)


def test_the_class_list_defines_the_run(head_config, tmp_path):
    arrays = helpers.feature_arrays(width=1000)
    config = head_config | {"rounds": 1, "client.learning_rate": 0, "server.optimizer": "sgd"}
    for names in ("abc", "abd"):
        labels = {y: np.array(list(names))[arrays[y]] for y in ("train_y", "test_y")}
        config["data.path"] = helpers.save_npz(tmp_path / f"{names}.npz", arrays | labels)
        fedjax_dp.train(config, tmp_path / names)
    noises = [helpers.flat(helpers.tensors(tmp_path / names)) for names in ("abc", "abd")]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.06
    with pytest.raises(InputError, match="the classes changed"):
        fedjax_dp.train(config, tmp_path / "abc")
    renamed = arrays | labels | {"train_client": 1000 + arrays["train_client"]}
    helpers.save_npz(config["data.path"], renamed)
    with pytest.raises(InputError, match="the user ids changed"):
        fedjax_dp.train(config, tmp_path / "abd")


@pytest.mark.parametrize(
    ("change", "said"),
    [({}, True), ({"privacy.secret_seed": True}, False), ({"privacy.epsilon": "inf"}, False)],
)
def test_a_private_run_on_a_public_seed_says_so(head_config, tmp_path, capsys, change, said):
    fedjax_dp.train(head_config | change, tmp_path / "run")
    for text in (capsys.readouterr().err, (tmp_path / "run/report.html").read_text()):
        lines = [line for line in text.splitlines() if "seed is public" in line]
        assert ["experiment" in line for line in lines] == [True] * said


def test_a_damaged_secret_seed_is_refused(head_config, tmp_path, monkeypatch):
    config = head_config | {"privacy.secret_seed": True, "checkpoint_every": 2}
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)
    path = tmp_path / "run/secret_seed"
    whole, rows = path.read_bytes(), helpers.metrics(tmp_path / "run")
    for content in (b"", whole[:1], whole[:63], whole + b"0", b"-" + whole[1:], b"\xff" * 64):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"cannot resume without its .*secret_seed"):
            fedjax_dp.train(config, tmp_path / "run")
        assert (path.read_bytes(), helpers.metrics(tmp_path / "run")) == (content, rows)
    path.write_bytes(whole + b"\r\n")
    assert fedjax_dp.train(config, tmp_path / "run")["privacy"]["secret_seed"]


def test_a_class_of_very_few_users_is_refused(default, tmp_path):
    arrays = helpers.feature_arrays()
    owners, y = arrays["train_client"], arrays["train_y"]
    y[owners < 4], y[(owners >= 4) & (owners < 9)] = 3, 4
    config = default | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "rounds": 1}
    with pytest.raises(InputError, match=r"(?s)'3'.*data\.classes"):
        fedjax_dp.train(config, tmp_path / "run")
    assert not list(tmp_path.glob("run/*.json"))
    assert claim_of(config | {"data.classes": "0,1,2,3"}).fit_for_release
    assert not claim_of(config | {"seed": 0}).fit_for_release
    assert not claim_of(config | {"privacy.epsilon": "inf"}).private


def test_a_sweep_warns_whichever_member_is_private(head_config, tmp_path, capsys):
    fedjax_dp.sweep(head_config, tmp_path / "s", {"privacy.noise_multiplier": [0, 1]})
    assert "seed is public" in capsys.readouterr().err
