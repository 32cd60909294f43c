"""Members that share a compilation equal the runs alone, and none is a duplicate."""

from unittest import mock

import jax
import numpy as np
import pytest

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.rules import Role
from fedjax_dp.config.schema import SETTINGS
from fedjax_dp.engine.round import initial_state, run_rounds
from fedjax_dp.sweeps import folder as folders
from fedjax_dp.sweeps import grid
from fedjax_dp.sweeps.folder import SweepFolder

pytestmark = pytest.mark.usefixtures("no_figures")
LOCAL = {"rounds": 3, "client.batch_size": 2, "client.clip_norm": 1.0, "privacy.sampling": "full"}
FAMILIES = {  # Settings under which the others have an effect, and another value for each of those.
    "rates": (
        LOCAL | {"privacy.clip": 1.0},
        {
            "client.learning_rate": 0.02,
            "client.proximal": 2.0,
            "client.clip_norm": 0.2,
            "server.learning_rate": 0.3,
            "server.beta1": 0.5,
            "server.beta2": 0.5,
            "server.eps": 0.1,
            "server.weight_decay": 0.5,
        },
    ),
    "privacy": (
        LOCAL | {"server.optimizer": "sgd", "privacy.sampling": "poisson", "rounds": 2},
        {
            "seed": 1,
            "server.momentum": 0.9,
            "privacy.epsilon": 4.0,
            "privacy.delta": 1e-4,
            "privacy.paper_delta": True,
            "privacy.noise_multiplier": 2.0,
            "privacy.calibration": "published",
            "privacy.clip": 0.5,
            "privacy.clip_quantile": 0.8,
            "privacy.clip_learning_rate": 2.0,
            "privacy.noise_cohort_size": 40,
            "privacy.population": 200,
        },
    ),
    "head": (
        LOCAL | {"algorithm": "whitened", "head.rounds": 2, "model.tune": "film", "rounds": 1},
        {"head.step": 2.0, "head.ridge": 9.0, "head.whitening_share": 0.5, "head.share": 0.3},
    ),
}


def test_every_traced_setting_is_in_a_family():
    roles = {key: setting.role for key, setting in SETTINGS.items()}
    traced = {k for k, role in roles.items() if Role.TRACED in role and Role.AFTERWARDS not in role}
    assert traced == {key for _, values in FAMILIES.values() for key in values}


@pytest.mark.parametrize(
    "family", ["rates", "privacy", pytest.param("head", marks=pytest.mark.slow)]
)
def test_a_member_equals_the_run_alone(head_config, tmp_path, family):
    changes, values = FAMILIES[family]
    if family == "head":
        images = helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays(users=60))
        head_config |= {
            "data.path": images,
            "model.backbone": tiny_backbone.SPEC,
            "model.image_size": 8,
        }
    base = resolve(head_config | changes)
    points = [{"seed": 0}, *({key: value} for key, value in values.items())]
    assert len({grid.setup_key(base.changed(point)) for point in points}) == 1
    sweep = SweepFolder(base, tmp_path / "s", points)
    sweep.begin()
    sweep.train(points, wait=True)
    for name in map(grid.folder_name, points[1:]):
        fedjax_dp.train(tmp_path / "s" / name / "config.json", tmp_path / name)
        member, alone = (
            helpers.flat(helpers.tensors(p / name)) for p in (tmp_path / "s", tmp_path)
        )
        np.testing.assert_allclose(member, alone, rtol=1e-4, atol=1e-5, err_msg=name)


def test_members_train_all_of_a_convolution(tmp_path):
    """Both through `sweep`, and side by side in one job."""
    config = tiny_backbone.CONFIG | {
        "model.backbone": f"{helpers.doc_example('mine.py', tmp_path)}:make"
    }
    config |= {"data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays())}
    config |= {"model.tune": "all", "rounds": 2, "privacy.noise_multiplier": 0}
    rates = [{"client.learning_rate": rate} for rate in (0.01, 0.02)]
    rows = fedjax_dp.sweep(config, tmp_path / "s", {"client.learning_rate": [0.01, 0.02]})

    setup = helpers.set_up(config)
    job = helpers.job_of(setup, *rates)
    *_, last = run_rounds(job, initial_state(job, setup.params))
    for i, row in enumerate(rows):
        together = helpers.flat(jax.device_get(last.state().params), i)
        np.testing.assert_allclose(together, helpers.flat(helpers.tensors(row["runs"][0])), 0, 1e-3)


def test_a_setting_that_the_method_does_not_read_gets_a_warning(head_config, tmp_path, capsys):
    fedjax_dp.train(head_config | {"head.step": 2}, tmp_path / "fedopt")
    assert "no effect on this run of fedopt: head.step.\n" in capsys.readouterr().err
    fedjax_dp.dry_run(head_config | {"algorithm": "closed_form", "head.ridge": 2})
    unread = "closed_form: cohort_size, rounds, server.learning_rate.\n"
    assert unread in capsys.readouterr().err


def test_duplicates_are_trained_once_and_not_reported_as_tuned(head_config, tmp_path):
    axes = {"algorithm": ["fedopt", "closed_form"], "server.learning_rate": [0.0, 0.1]}
    rows = fedjax_dp.sweep(head_config | {"data.val_clients": 10}, tmp_path / "s", axes)
    found = [(row["algorithm"], row["server.learning_rate"], row["selected"]) for row in rows]
    assert found == [("fedopt", 0, False), ("fedopt", 0.1, True), ("closed_form", None, True)]
    assert len(list(tmp_path.glob("s/*/run.json"))) == 3


@pytest.mark.parametrize(
    ("axes", "count"),
    [
        ({"server.optimizer": ["adam", "sgd"], "server.beta1": [0.5, 0.9]}, 3),
        ({"privacy.sampling": ["poisson", "full"], "cohort_size": [10, 20]}, 3),
        ({"algorithm": ["whitened"], "model.tune": ["head", "film"], "rounds": [1, 2]}, 3),
        ({"algorithm": ["whitened", "closed_form"], "head.step": [1, 2], "head.ridge": [1, 2]}, 6),
        ({"algorithm": ["mine.py:IT"], "server.beta1": [0.5, 0.9], "head.step": [1, 2]}, 2),
    ],
)
def test_which_members_are_duplicates(axes, count):
    assert len(grid.points(resolve(None), axes)) == count


def test_data_is_listed_once_whatever_users_the_members_form(head_config, tmp_path):
    with mock.patch.object(folders, "load_store", wraps=folders.load_store) as loads:
        rows = fedjax_dp.sweep(head_config, tmp_path / "s", {"data.val_clients": [5, 10]})
    assert (len(rows), loads.call_count) == (2, 1)


def test_a_sweep_and_a_forecast_take_an_algorithm_as_an_object(head_config, tmp_path):
    def client(logits, params, user, settings):
        return np.ones(3, np.float32) * settings["own.gain"], 0

    def update(params, state, mean, settings):
        return params | {"head/bias": params["head/bias"] + mean}, state

    algorithm = fedjax_dp.Algorithm(client, update, settings={"gain": 0.25})
    config = head_config | {"rounds": 2, "privacy.sampling": "full", "privacy.clip": 2}
    config |= {"privacy.clip_quantile": 0}
    exact, gains = config | {"privacy.noise_multiplier": 0}, {"own.gain": [0.5, 1]}
    rows = fedjax_dp.sweep(exact, tmp_path / "s", gains, algorithm=algorithm)
    biases = [helpers.tensors(row["runs"][0])["head/bias"] for row in rows]
    np.testing.assert_allclose(biases, [[1] * 3, [2] * 3], rtol=1e-4)
    fedjax_dp.forecast(config, tmp_path / "f", [10**6], seeds=1, algorithm=algorithm)
    biases = [helpers.tensors(path.parent)["head/bias"] for path in tmp_path.glob("f/*/run.json")]
    np.testing.assert_allclose(biases, np.full((2, 3), 0.5), rtol=1e-3)
