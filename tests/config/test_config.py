import hashlib
import math

import pytest

import helpers
from fedjax_dp import InputError, load_config
from fedjax_dp.config.loading import named_configs, resolve
from fedjax_dp.run import resume, settings


@pytest.mark.parametrize("name", named_configs())
def test_named_configs_are_valid(name):
    settings.checked_config(name)


def test_text_is_parsed_by_the_type_of_its_setting():
    loaded = load_config(
        None,
        {
            "rounds": "1e3",
            "seed": str(2**200 + 1),
            "privacy.epsilon": "inf",
            "privacy.delta": "1e-5",
            "privacy.noise_multiplier": "None",
            "augment.crop": "True",
            "data.path": "007",
        },
    )
    assert (loaded.rounds, loaded.seed, loaded.data.path) == (1000, 2**200 + 1, "007")
    assert (loaded.privacy.epsilon, loaded.privacy.delta) == (math.inf, 1e-5)
    assert loaded.privacy.noise_multiplier is None
    assert loaded.augment.crop is True


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rounds", 2.5),
        ("rounds", True),
        ("rounds", "inf"),
        ("rounds", None),
        ("seed", -1),
        ("privacy.clip", 0),
        ("privacy.clip_quantile", 1),
        ("client.learning_rate", "nan"),
        ("client.epochs", [1]),
        ("model.tune", "FiLMs"),
        ("augment.crop", "maybe"),
        ("data.path", 3),
    ],
)
def test_wrong_values_are_named(key, value):
    with pytest.raises(InputError, match=f"^{key} must be"):
        load_config(None, {key: value})


def test_a_mistyped_key_is_refused_with_the_nearest_one(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean 'privacy\.epsilon'"):
        load_config({"privacy": {"epsilom": 2}})
    with pytest.raises(AttributeError, match="epsilon"):
        load_config().privacy.epsilom = 2
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_config("quickstrat")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "no get_config"),
        ("def get_config():\n    return 1 / 0", "line 2: division by zero"),
        ("def get_config():\n    pass", "must give a ConfigDict"),
        ("def get_config(:", "line 1"),
    ],
)
def test_broken_config_files(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "mine.py")


def test_the_fingerprint_ignores_paths_and_speed_settings():
    def fingerprint(overrides, data="data"):
        plan = helpers.plan_for(helpers.client_data([1]))
        return resume.fingerprint(resolve(None, overrides), {"the train data": data}, plan)

    usual = fingerprint({})
    assert fingerprint({"data.path": "x", "engine.block_size": 3, "eval_every": 1}) == usual
    others = [{"privacy.epsilon": 4}, {"privacy.clip": 1}, {"server.learning_rate": 1}]
    assert len({usual, fingerprint({}, "other data"), *map(fingerprint, others)}) == 5


def test_a_fingerprint_never_changes():
    """Or a stopped run would go on with other noise. A new setting at its default has no part."""
    config, plan = resolve({"rounds": 7}), helpers.plan_for(helpers.client_data([1]), z=2.0)
    text = b'[{"rounds": 7}, [{"the weights": "w"}, 1, [2.0]]]'
    found = resume.fingerprint(config, {"the weights": "w", "the test data": "t"}, plan)
    assert found == hashlib.sha256(text).hexdigest()
