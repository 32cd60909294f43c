"""A setting that has no effect gets a warning, and only such a setting does."""

import math

import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.schema import SETTINGS
from fedjax_dp.run import settings

PLAIN, HEAD, FILM = {"privacy.epsilon": math.inf}, {"algorithm": "whitened"}, {"model.tune": "film"}
FEATURES, SECRET = {"model.backbone": "none"}, {"privacy.secret_seed": True}
FIXED, HELD = {"privacy.noise_multiplier": 1}, {"data.val_clients": 5}
START, SGD = {"model.start": "run"}, {"server.optimizer": "sgd"}
SPLIT = {name: {"data.partition": name} for name in ("iid", "dirichlet", "pachinko", "shards")}

# Keys, a config in which they have an effect, and then configs in which they have none.
CASES = [
    ("seed", {}, SECRET),
    ("seed", SECRET | {"personalize.epochs": 1}),
    ("rounds privacy.sampling", HEAD | FILM, HEAD),
    ("cohort_size", {}, HEAD, {"privacy.sampling": "full"}),
    ("keep patience", {}, {"eval_every": 0}, {"eval_every": 100}, {"algorithm": "closed_form"}),
    ("keep patience", HEAD | FILM | {"eval_every": 100}),
    ("data.name", {}, {"data.path": "a.npz"}),
    ("data.num_clients", SPLIT["iid"], {}),
    ("data.alpha", SPLIT["dirichlet"], {}, SPLIT["iid"], SPLIT["shards"]),
    ("data.alpha data.beta", SPLIT["pachinko"], SPLIT["iid"]),
    ("data.classes_per_client", SPLIT["shards"], SPLIT["dirichlet"]),
    ("data.partition_seed", HELD, {}),
    ("model.weights", {"model.backbone": "a.py:f"}, FEATURES, {"model.backbone": "custom"}),
    ("model.image_size model.resize data.bit_depth data.window", {}, FEATURES),
    ("model.lora_rank", {"model.tune": "lora"}, FILM),
    ("model.pre_logits", {"model.backbone": "vit_b16"}, {}, FEATURES),
    ("model.dtype", {}, FEATURES),  # A head's features are extracted in it too.
    ("engine.remat", FILM, {}, FEATURES),
    ("client.learning_rate client.epochs", {}, HEAD),
    ("client.batch_size", HEAD | {"personalize.epochs": 1}, HEAD),
    ("client.clip_norm client.proximal server.learning_rate", {}, {"algorithm": "mime_lite"}),
    ("server.optimizer server.schedule server.warmup_rounds server.weight_decay", {}, HEAD),
    ("server.beta1 server.beta2 server.eps server.eps_placement", {}, SGD),
    ("server.momentum", SGD, {}),
    ("head.rounds head.step", HEAD | START, {"algorithm": "closed_form"}, HEAD | START | FILM),
    ("head.cohort_size head.ridge head.public_data", HEAD, {}, HEAD | START | FILM),
    ("head.whitening_share", HEAD, {}, HEAD | PLAIN, HEAD | START),
    ("head.share", HEAD | FILM, HEAD, HEAD | FILM | PLAIN),
    ("head.prompt", {}, START),
    ("privacy.epsilon", PLAIN, FIXED),
    ("privacy.calibration", {}, FIXED, PLAIN),
    ("privacy.clip privacy.clip_quantile", PLAIN | FIXED, PLAIN, HEAD),
    ("privacy.clip_learning_rate", {}, PLAIN, {"privacy.clip_quantile": 0}),
    ("privacy.delta privacy.noise privacy.trust", {}, PLAIN),
    ("privacy.paper_delta", {}, PLAIN, {"privacy.delta": 1e-6}),
    ("privacy.declared_silos", {"privacy.trust": "silo"}, {}),
    ("privacy.population privacy.noise_cohort_size", {}, PLAIN),
    (
        "privacy.bits",
        {"privacy.trust": "distributed"},
        {},
        {"privacy.trust": "distributed"} | PLAIN,
    ),
    ("privacy.secret_seed privacy.declared_population", PLAIN),  # They still draw the cohorts.
    ("personalize.learning_rate personalize.share", {"personalize.epochs": 1}, {}),
    ("engine.num_processes engine.process_id", {"engine.coordinator": "a:1"}, {}),
]
OF_SWEEPS = {"sweep.grid", "sweep.private_rates", "sweep.refit", "sweep.trials", "sweep.own_val"}
# Whatever the other settings, these have an effect or are refused, or only the data can tell.
NEVER_IDLE = """
    algorithm eval_every checkpoint_every tensorboard data.path data.input_column data.label_column
    data.label_separators data.client_column data.partition data.size_skew data.val_clients
    data.test_clients augment.crop augment.flip model.backbone model.tune model.trainable
    model.start model.start_is_public client.max_examples client.dropout privacy.noise_multiplier
    personalize.epochs engine.backend engine.num_devices engine.block_size engine.coordinator
    engine.compilation_cache data.layout data.split_column data.split_values data.label_values
    data.silo_column data.classes data.multi_label data.mixed_sizes data.user_ids data.encoding
    model.layer score
""".split()  # noqa: SIM905


def test_every_setting_is_accounted_for():
    """A new setting goes into one of the lists above, and into `applies` if it can be idle."""
    listed = {key for keys, *_ in CASES for key in keys.split()}
    assert listed | {*OF_SWEEPS, *NEVER_IDLE} == SETTINGS.keys()
    for keys, active, *idle in CASES:
        assert not settings.idle(resolve(active)).keys() & set(keys.split()), keys
        for changes in idle:
            found = settings.idle(resolve(changes)).keys()
            assert {*keys.split(), *OF_SWEEPS} <= found, (keys, changes)
            assert found & set(NEVER_IDLE) <= {"privacy.noise_multiplier"}  # Unset without privacy.
    assert not settings.idle(resolve(HELD), in_sweep=True).keys() & OF_SWEEPS


@pytest.mark.parametrize("algorithm", ["fedopt", "closed_form"])
def test_what_gets_a_warning_leaves_the_model_as_it_was(head_config, tmp_path, capsys, algorithm):
    config = head_config | PLAIN | HELD | {"algorithm": algorithm, "eval_every": 0}
    idle = {
        "keep": "best",
        "patience": 1,
        "data": {"name": "digits", "num_clients": 3, "alpha": 1, "bit_depth": 12},
        "model": {"weights": "a/b", "image_size": 9, "dtype": "bfloat16", "lora_rank": 2},
        "privacy": {"clip": 1e-3, "delta": 0.1, "population": 999, "trust": "local", "bits": 4},
        "head": {"whitening_share": 0.5, "share": 0.5, "step": 9},
        "sweep": {"grid": "seed=1,2", "refit": True},
    }
    fedjax_dp.train(config, tmp_path / "plain")
    capsys.readouterr()
    fedjax_dp.train(fedjax_dp.load_config(config, idle), tmp_path / "idle")
    np.testing.assert_equal(helpers.tensors(tmp_path / "idle"), helpers.tensors(tmp_path / "plain"))
    warned = capsys.readouterr().err
    assert "no effect when only the last model is scored: keep, patience." in warned
    for section in (name for name, value in idle.items() if isinstance(value, dict)):
        assert all(f"{section}.{name}" in warned for name in idle[section])


def test_a_forecast_warns_of_the_settings_of_a_sweep(head_config, tmp_path, capsys):
    config = head_config | {"sweep.trials": 3, "privacy.population": 99}
    with pytest.raises(fedjax_dp.InputError, match="at least the data's 60"):
        fedjax_dp.forecast(config, tmp_path / "f", [5])
    warned = capsys.readouterr().err
    assert "outside `sweep`: sweep.trials." in warned and "arguments: privacy.population." in warned
