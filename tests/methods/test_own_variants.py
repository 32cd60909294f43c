"""Own algorithms with settings, the built-in parts, and users' state. All data is synthetic."""

import json
import signal

import jax
import numpy as np
import optax
import pytest

import fedjax_dp
import helpers
import tiny_backbone
from fedjax_dp import InputError
from fedjax_dp.cli import main
from fedjax_dp.config.loading import resolve
from fedjax_dp.engine import round as rounds
from fedjax_dp.engine.executors import vmapped
from fedjax_dp.run import settings
from fedjax_dp.sweeps import grid
from oracles import local_methods

EXACT = {"sampling": "full", "noise_multiplier": 0, "clip": 0.8, "clip_quantile": 0}
# A user sends what it remembers, the round and what it was sent. One with a NaN sends that.
COUNTER = """
import jax.numpy as jnp
import fedjax_dp

def client(logits, params, user, settings):
    state = {"turns": user.state["turns"] + 1, "last": user.round}
    vector = jnp.stack([user.state["turns"] * user.x[0, 0], user.state["last"], user.broadcast[0]])
    return jnp.where((user.round == 2) & (user.y[0] == 0), jnp.nan, vector), 0, state

def update(params, state, mean, settings):
    return params | {"head/bias": params["head/bias"] + mean}, state + settings["own.gain"]

def init_user(params, settings):
    return {"turns": settings["own.first"], "last": 0}

IT = fedjax_dp.Algorithm(
    client, update, lambda params: jnp.zeros(5), init_user, lambda state: state[:2],
    settings={"gain": 1.0, "first": 0, "name": "a", "fast": False},
)
"""


@pytest.fixture
def sam(tmp_path):
    return f"{helpers.doc_example('fedsam.py', tmp_path)}:SAM"


@pytest.fixture
def counter(tmp_path):
    (tmp_path / "counter.py").write_text(COUNTER)
    return f"{tmp_path}/counter.py:IT"


def edit(source, old, new):
    path = fedjax_dp.files.user_path(source.rpartition(":")[0])
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_fedsam_matches_numpy_in_a_sweep_beside_fedopt(head_config, sam, tmp_path):
    users, arrays = local_methods.synthetic_users()
    config = head_config | {"data.path": helpers.save_npz(tmp_path / "u.npz", arrays)}
    config |= {"client": local_methods.CLIENT, "privacy": EXACT, "server.eps": 0.01, "rounds": 3}
    rows = fedjax_dp.sweep(config, tmp_path / "s", [f"algorithm={sam},fedopt", "own.rho=0.1,1"])
    assert [row["own.rho"] for row in rows] == [0.1, 1, None]
    for row in rows:
        found = local_methods.weights_of(helpers.tensors(row["runs"][0]))
        expected = local_methods.fedsam(users, 3, row["own.rho"] or 0, 0.8, 0.1)
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_the_parts_are_those_of_fedopt(head_config, sam, tmp_path):
    edit(sam, ", gradient=uphill_gradient", "")
    config = head_config | {"privacy": EXACT, "server.optimizer": "yogi", "client.epochs": 3}
    config |= {"client.clip_norm": 0.5, "client.proximal": 2, "server.schedule": "cosine"}
    for name, algorithm in (("own", sam), ("built-in", "fedopt")):
        fedjax_dp.train(config | {"algorithm": algorithm, "server.eps": 0.01}, tmp_path / name)
    own, built_in = (helpers.flat(helpers.tensors(tmp_path / n)) for n in ("own", "built-in"))
    np.testing.assert_allclose(own, built_in, atol=1e-5)


def test_own_settings_are_saved_and_define_the_run_and_its_noise(head_config, sam, tmp_path):
    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=1000))
    config = head_config | {"algorithm": sam, "data.path": data, "privacy.noise_multiplier": 100}
    config |= {"rounds": 1}
    fedjax_dp.train(config, tmp_path / "default")
    assert json.loads((tmp_path / "default/config.json").read_text())["own"] == {"rho": 0.05}
    assert "own.rho" in (tmp_path / "default/report.html").read_text()
    fedjax_dp.train(config | {"own.rho": "5e-2"}, tmp_path / "default")  # The same run.

    edit(sam, "0.05", "0.06")
    with pytest.raises(InputError, match=r"own\.rho was 0\.05 and is now 0\.06"):
        fedjax_dp.train(config, tmp_path / "default")
    fedjax_dp.train(config, tmp_path / "other")
    noises = [helpers.flat(helpers.tensors(tmp_path / name)) for name in ("default", "other")]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.1


def test_a_setting_takes_its_defaults_type_and_only_floats_share_a_program(counter):
    config = fedjax_dp.load_config({"algorithm": counter}, {"own.first": "3", "own.fast": "true"})
    config.own.gain = 2
    base = resolve(config)
    found = settings.with_own_defaults(base).own
    assert repr(found) == repr({"fast": True, "first": 3, "gain": 2.0, "name": "a"})
    points = grid.points(base, grid.axes_of(base, ["own.gain=1,1.0,2", "own.first=0,1"]))
    assert len(points) == 4
    assert len({grid.setup_key(grid.member_config(base, point)) for point in points}) == 2


@pytest.mark.parametrize("command", [["train"], ["sweep", "--grid=algorithm=fedopt,{}"]])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"own.gian": 1}, "no setting own.gian. Did you mean 'own.gain'"),
        ({"own.gain": "nan"}, "own.gain must be a finite number"),
        ({"own.first": 0.5}, "own.first must be an integer"),
        ({"own.a.b": 1}, "must be own.NAME"),
    ],
)
def test_a_wrong_setting_is_refused(
    head_config, counter, tmp_path, capsys, command, changes, message
):
    flags = helpers.flags(head_config | {"algorithm": counter} | changes)
    assert main([*(w.format(counter) for w in command), *flags, f"--workdir={tmp_path}/r"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "changes", "message"),
    [
        ('"name": "a"', '"name": [1]', {}, r"own\.name must be a number, text"),
        (", 0, state", ", 0", {}, "with init_user also a state"),
        ('"last": user.round', '"last": 0.5', {}, "must return the user's state as"),
        ("", "", {"algorithm": "fedopt", "own.gain": 1}, "It declares none"),
    ],
)
def test_mistakes_are_named(head_config, counter, tmp_path, old, new, changes, message):
    edit(counter, old, new)
    with pytest.raises(InputError, match=message):
        fedjax_dp.train(head_config | {"algorithm": counter} | changes, tmp_path / "run")


def test_a_sweep_can_tell_before_it_trains_that_state_rules_out_fixed_cohorts(head_config, counter):
    with pytest.raises(InputError, match="not proven"):
        settings.checked_config(head_config | {"algorithm": counter, "privacy.sampling": "fixed"})


def counting(head_config, counter):
    privacy = {"noise_multiplier": 0, "clip": 1e3, "clip_quantile": 0}
    return head_config | {"algorithm": counter, "privacy": privacy, "own.first": 2}


def test_each_member_keeps_each_users_state_on_any_device(head_config, counter):
    config = counting(head_config, counter) | {"engine.block_size": 2}
    loaded = settings.with_own_defaults(settings.checked_config(config))
    data = helpers.build.load_data(loaded)
    setup = helpers.build.set_up(loaded, data, helpers.hardware(3))
    job = helpers.job_of(setup, {"own.gain": 1.0}, {"own.gain": 10.0})
    *_, last = rounds.run_rounds(job, rounds.initial_state(job, setup.params))
    assert setup.executors[0].computation.traffic[:2] == (3, 27 + 2)

    users = data.dataset.splits["train"]
    first_rows = users.rows[users.offsets[:-1]]
    x, y = users.x[first_rows][:, 0], users.y[first_rows]
    for member, gain in enumerate([1, 10]):
        turns, seen, total = np.full(60, 2), np.zeros(60), np.zeros(3)
        for t in range(6):
            cohort = job.members[0].plan.cohort(0, t)
            cohort = cohort[y[cohort] != 0] if t == 1 else cohort
            total += [turns[cohort] @ x[cohort], seen[cohort].sum(), gain * t * len(cohort)]
            turns[cohort], seen[cohort] = turns[cohort] + 1, t + 1
        state = last.state()
        np.testing.assert_allclose(state.params["head/bias"][member], total / 20, rtol=1e-5)
        assert isinstance(state.users["turns"], np.ndarray)
        assert (state.users["turns"][member] == turns).all()
        assert (state.users["last"][member] == seen).all()


def test_a_run_resumes_with_its_users_states(head_config, counter, tmp_path, monkeypatch):
    """After a crash, and after a signal that comes when a round is computed but not handed over."""
    config = counting(head_config, counter) | {"checkpoint_every": 2}
    fedjax_dp.train(config, tmp_path / "whole")
    assert helpers.tensors(tmp_path / "whole").keys() == {"head/kernel", "head/bias"}
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)

    def signalling(unread, read=vmapped._read):
        if unread and len(helpers.metrics(tmp_path / "run")) == 3:
            signal.raise_signal(signal.SIGINT)
        return read(unread)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vmapped, "_read", signalling)
        fedjax_dp.train(config, tmp_path / "run")
    assert (tmp_path / "run/checkpoints/3").exists()
    fedjax_dp.train(config, tmp_path / "run")
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


def test_users_keep_their_film_and_share_the_head(tmp_path):
    arrays = helpers.image_arrays(users=3)
    config = tiny_backbone.CONFIG | {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"algorithm": f"{helpers.doc_example('personal.py', tmp_path)}:FILM", "rounds": 4}
    config |= {"model.tune": "film", "privacy": EXACT | {"clip": 100}, "client.learning_rate": 1}
    config |= {"server.optimizer": "sgd", "server.learning_rate": 1}
    summary, workload = fedjax_dp.train(config, tmp_path / "run"), helpers.set_up(config).whole
    frozen, first, apply = workload.model

    @jax.jit
    def stepped(params, x, y):
        def loss(params):
            logits = apply(frozen, params, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        return optax.tree.sub(params, jax.grad(loss)(params))

    own, head = [first] * 3, {}
    examples = list(zip(*(np.split(arrays[f"train_{name}"], 3) for name in "xy"), strict=True))
    for _ in range(4):
        own = [stepped(mine | head, *each) for mine, each in zip(own, examples, strict=True)]
        head = {k: np.mean([mine[k] for mine in own], 0) for k in ("head/kernel", "head/bias")}
    found = helpers.tensors(tmp_path / "run")
    assert found.keys() == first.keys()
    np.testing.assert_allclose(helpers.flat(found), helpers.flat(first | head), atol=1e-4)
    assert summary["communication"]["parameters"] == 12 * 3 + 3
