"""An algorithm and a backbone from outside the package, as docs/extending.md gives them."""

import jax
import numpy as np
import pytest
from scipy import special

import fedjax_dp
import helpers
import hub_folders
from fedjax_dp import InputError


@pytest.fixture
def signum(tmp_path):
    return helpers.doc_example("signum.py", tmp_path)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_algorithm_matches_numpy_in_each_member_of_a_sweep(head_config, signum, tmp_path):
    arrays = helpers.feature_arrays()
    arrays["train_client"] = np.sqrt(np.arange(240)).astype(int)  # Users of 1 to 29 examples.
    config = head_config | {"algorithm": f"{signum}:SIGNUM", "rounds": 3}
    config |= {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays)}
    config |= {"privacy": {"sampling": "full", "noise_multiplier": 0, "clip_quantile": 0}}
    rows = fedjax_dp.sweep(config, tmp_path / "s", {"server.learning_rate": [0.1, 0.3]})

    x, y = np.c_[arrays["train_x"], np.ones(240)], np.eye(3)[arrays["train_y"]]
    users = [arrays["train_client"] == user for user in range(16)]
    for row in rows:
        weights, momentum = np.zeros((2, 9, 3))
        for _ in range(3):
            errors = special.softmax(x @ weights, axis=1) - y
            gradients = [x[own].T @ errors[own] / own.sum() for own in users]
            mean = np.mean([g * min(1, 0.1 / np.linalg.norm(g)) for g in gradients], axis=0)
            momentum = 0.9 * momentum + 0.1 * mean
            weights = weights - row["server.learning_rate"] * np.sign(momentum)
        found = helpers.tensors(row["runs"][0])
        np.testing.assert_allclose(
            np.vstack([found["head/kernel"], found["head/bias"]]), weights, atol=1e-6
        )


def test_it_resumes_and_an_edit_is_another_run_with_other_noise(
    head_config, signum, tmp_path, monkeypatch
):
    data = helpers.save_npz(tmp_path / "wide.npz", helpers.feature_arrays(width=1000))
    config = head_config | {"algorithm": f"{signum}:SIGNUM", "data.path": data}
    config |= {"privacy.noise_multiplier": 100, "checkpoint_every": 2}
    summary = fedjax_dp.train(config, tmp_path / "whole")
    assert summary["communication"]["parameters"] == 3003
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)
    fedjax_dp.train(config, tmp_path / "run")
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")

    edit(signum, "p - rate", "p - 2 * rate")
    with pytest.raises(InputError, match="the algorithm's code changed"):
        fedjax_dp.train(config, tmp_path / "run")
    fedjax_dp.train(config, tmp_path / "edited")
    noises = [helpers.flat(helpers.tensors(tmp_path / name)) for name in ("whole", "edited")]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.1
    assert len(fedjax_dp.report(tmp_path / "whole", tmp_path / "edited", out=tmp_path / "r")) == 2


@pytest.mark.slow
def test_it_may_take_forward_derivatives_of_a_built_in_backbone(signum, tmp_path):
    edit(signum, "jax.value_and_grad(loss)(params)", "loss(params), jax.jacfwd(loss)(params)")
    config = {
        "algorithm": f"{signum}:SIGNUM",
        "data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays()),
        "model": {"backbone": hub_folders.vit(tmp_path / "vit"), "tune": "lora", "image_size": 8},
        "privacy": {"sampling": "full", "noise_multiplier": 0},
        "server.learning_rate": 0.001,
        "rounds": 3,
        "seed": 0,
        "engine.num_devices": 1,
    }
    fedjax_dp.train(config, tmp_path / "run")
    losses = [row["unprotected"]["train_loss"] for row in helpers.metrics(tmp_path / "run")]
    assert losses[2] < losses[1] < losses[0]


def test_a_user_is_padded_alike_whoever_else_there_is(head_config, tmp_path):
    """Or an algorithm that looks at the padding would let one user move the others' vectors."""
    (tmp_path / "sibling.py").write_text("def slots(user):\n    return len(user.x)")
    (tmp_path / "slots.py").write_text(
        "import fedjax_dp\nfrom sibling import slots\nIT = fedjax_dp.Algorithm(\n"
        "lambda logits, params, user, settings: (1.0, slots(user) * (user.real.sum() == 3)),\n"
        "lambda params, state, mean, settings: (params, state))"
    )
    config = head_config | {"algorithm": f"{tmp_path}/slots.py:IT", "privacy.sampling": "full"}
    for other in (3, 4, 9):
        arrays = helpers.feature_arrays(users=3)
        arrays = {name: array[: 3 + other] for name, array in arrays.items()}
        arrays["train_client"] = np.arange(3 + other) >= 3
        data = {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "rounds": 1}
        fedjax_dp.train(config | data, tmp_path / str(other))
        (row,) = helpers.metrics(tmp_path / str(other))
        assert row["unprotected"]["train_loss"] == (4 if other == 3 else 4 / 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SIGNUM =", "OTHER =", "defines no SIGNUM"),
        ("SIGNUM = fedjax_dp", "SIGNUM = 1 or fedjax_dp", "must be a fedjax_dp.Algorithm"),
        ("server.beta1", "server.beta3", r"line 18: there is no key 'server\.beta3'"),
        ("momentum), momentum", "momentum), ()", "update must return"),
        ("user.y)", "user.y[:2])", "line 10: "),
    ],
)
def test_mistakes_in_an_algorithm_are_named(head_config, signum, tmp_path, old, new, message):
    edit(signum, old, new)
    with pytest.raises(InputError, match=message):
        fedjax_dp.train(head_config | {"algorithm": f"{signum}:SIGNUM"}, tmp_path / "run")


def test_the_algorithm_trains_the_backbones_film_on_flipped_images(signum, tmp_path):
    backbone, arrays = f"{helpers.doc_example('mine.py', tmp_path)}:make", helpers.image_arrays()
    config = {
        "algorithm": f"{signum}:SIGNUM",
        "data.path": helpers.save_npz(tmp_path / "a.npz", arrays),
        "model": {"backbone": backbone, "tune": "film", "image_size": 8},
        "augment.flip": "both",
        "rounds": 8,
        "seed": 0,
        "privacy": {"sampling": "full", "epsilon": "inf"},
        "engine.num_devices": 1,
    }
    assert fedjax_dp.train(config, tmp_path / "run")["parameters"]["adapter"] == 128
    found = fedjax_dp.predict(tmp_path / "run", arrays["test_x"], backbone=backbone)
    assert [int(each["label"]) for each in found] == arrays["test_y"].tolist()


@pytest.mark.parametrize("own", ["algorithm", "backbone"])
def test_a_run_resumes_after_an_upgrade_but_not_after_an_edit(signum, tmp_path, monkeypatch, own):
    mine = helpers.doc_example("mine.py", tmp_path)
    config = {
        "algorithm": f"{signum}:SIGNUM" if own == "algorithm" else "fedopt",
        "data.path": helpers.save_npz(tmp_path / "a.npz", helpers.image_arrays()),
        "model": {"backbone": f"{mine}:make", "tune": "film", "image_size": 8},
        "rounds": 4,
        "seed": 0,
        "cohort_size": 4,
        "checkpoint_every": 1,
        "engine.num_devices": 1,
    }
    fedjax_dp.train(config, tmp_path / "whole")
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 2)
    as_text = jax.stages.Lowered.as_text  # Another version of JAX writes other text.
    monkeypatch.setattr(jax.stages.Lowered, "as_text", lambda self: f"{as_text(self)}// Newer")

    file, old, new = (
        (signum, "p - rate", "p + rate") if own == "algorithm" else (mine, "relu", "elu")
    )
    edit(file, old, new)
    with pytest.raises(InputError, match=f"the {own}'s code changed"):
        fedjax_dp.train(config, tmp_path / "run")
    edit(file, new, old)
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 3)
    fedjax_dp.train(config, tmp_path / "run")
    assert helpers.results(tmp_path / "run") == helpers.results(tmp_path / "whole")


def test_an_edit_of_an_imported_file_is_another_run(head_config, signum, tmp_path, monkeypatch):
    (tmp_path / "gain_of_signum.py").write_text("GAIN = 1")
    edit(signum, "import optax", "import optax\nimport gain_of_signum")
    edit(signum, "p - rate", "p - gain_of_signum.GAIN * rate")
    config = head_config | {"algorithm": f"{signum}:SIGNUM"}
    helpers.interrupted(config, tmp_path / "run", monkeypatch, 1)
    monkeypatch.setattr("gain_of_signum.GAIN", 2)
    with pytest.raises(InputError, match="the algorithm's code changed"):
        fedjax_dp.train(config, tmp_path / "run")
