"""One user who comes, goes or moves shifts a round's noise-free sum by at most the clip bound.

Every way for data to reach the model belongs in `PATHS`. All data is synthetic.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import fedjax_dp
import helpers
import hub_folders
import tiny_backbone
from fedjax_dp.cli import main
from fedjax_dp.data import dataset, users
from fedjax_dp.engine import packing
from fedjax_dp.engine.executors.vmapped import UserStates
from fedjax_dp.methods import local_sgd
from fedjax_dp.models import transformer, vit
from fedjax_dp.tools import sensitivity

CLIP = 1e-3
ONE_SUM = {
    "seed": 0,
    "model.backbone": "none",
    "rounds": 1,
    "privacy": {"sampling": "full", "noise_multiplier": 0, "clip": CLIP, "clip_quantile": 0},
    "server": {"optimizer": "sgd", "learning_rate": 1},
    "engine.num_devices": 1,
}


def rows_for(sizes, row, classes=10, seed=0):
    """Rows that have much in common, as real features do. Users' shifts then add up."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    y = rng.integers(classes, size=len(owners))
    x = rng.random((classes, *row), np.float32)[y] + rng.random((len(y), *row), np.float32)
    return {"train_x": x if len(row) == 1 else x / 2, "train_y": y, "train_client": owners}


def round_sum(arrays, folder, changes):
    """Through the file and `train`, so with nothing of the audit's own measuring."""
    config = ONE_SUM | changes | {"data.path": helpers.save_npz(f"{folder}.npz", arrays)}
    population = fedjax_dp.train(config, folder)["privacy"]["population"]
    return helpers.flat(helpers.tensors(folder)).astype(float) * population / CLIP


def only(arrays, rows):
    return {name: array[rows] for name, array in arrays.items()}


@pytest.mark.slow
def test_a_larger_user_does_not_change_how_the_others_are_clipped(tmp_path):
    arrays = rows_for([260] * 600 + [400], (384,))
    without = round_sum(only(arrays, np.s_[:-400]), tmp_path / "without", {})
    assert 0.99 < np.linalg.norm(round_sum(arrays, tmp_path / "with", {}) - without) <= 1.001


def test_who_is_held_out_does_not_depend_on_the_others(tmp_path):
    arrays = rows_for([20] * 600, (24,))
    held, owners = {"data.val_clients": 40, "data.test_clients": 20}, arrays["train_client"]
    whole = round_sum(arrays, tmp_path / "whole", held)
    moved = round_sum(only(arrays, np.roll(np.arange(len(owners)), -1)), tmp_path / "moved", held)
    np.testing.assert_array_equal(moved, whole)
    fewer = round_sum(only(arrays, owners != 3), tmp_path / "fewer", held)
    assert 0.99 < np.linalg.norm(fewer - whole) <= 1.001


@pytest.mark.parametrize("seed", range(20))
def test_one_user_changes_the_training_users_by_exactly_one(seed):
    rng = np.random.default_rng(seed)
    ids, held = rng.integers(2**64, size=30, dtype=np.uint64), rng.integers(1, 25)

    def training(ids):
        return set(ids[users.holdout_rank(ids, seed) >= held].tolist())

    assert training(rng.permutation(ids)) == training(ids)
    assert {len(training(np.delete(ids, i)) ^ training(ids)) for i in range(30)} == {1}
    assert (users.holdout_rank(ids, seed) != users.holdout_rank(ids, seed + 1)).any()


def small_vit():
    shape = transformer.Architecture(width=8, heads=2, patch=4, depth=1)
    module = transformer.VisionTransformer(shape)
    variables = jax.jit(module.init)(jax.random.key(0), np.zeros((1, 8, 8, 3)))
    return fedjax_dp.Backbone(module, variables | {"lora": vit._lora(shape, 2)})


def batch_mixing():
    module = nn.Sequential([lambda x: x.mean(axis=(1, 2)) - x.mean(), nn.LayerNorm()])
    return fedjax_dp.Backbone(module, module.init(jax.random.key(0), np.zeros((1, 8, 8, 3))), ".*")


FEATURES, IMAGES = (10,), (8, 8, 3)
# Batches have 4 examples, heads change their form past 8 or 10, and users are capped at 14.
SMALL, ANY_SIZE = [1, 2, 3, 4, 5, 7], [1, 4, 5, 8, 9, 10, 11, 14, 15, 20]
FILM = {"model.tune": "film", "augment.crop": True, "augment.flip": "both"}
PUBLIC = {"algorithm": "whitened", "head.public_data": "public.npy"}
PROMPT = {"model.backbone": "./siglip", "head.prompt": "a {}"}
TURNOUT = {"algorithm": "whitened", "head.cohort_size": 1500}
SKELLAM = {"privacy.trust": "distributed", "privacy.bits": 24}
SILOS = {"privacy.trust": "silo", "data.silo_column": "site"}
PATHS = {  # Settings, the shape of a row, the users' sizes, their number, and a backbone.
    "small head": ({}, FEATURES, SMALL, 3000, None),
    "both heads": ({"client.clip_norm": 1, "client.proximal": 0.1}, FEATURES, ANY_SIZE, 3000, None),
    "devices": ({"engine.num_devices": 4, "client.epochs": 2}, FEATURES, ANY_SIZE, 2000, None),
    "sampled": ({"privacy.sampling": "poisson", "cohort_size": 1000}, FEATURES, SMALL, 3000, None),
    "whitened": ({"algorithm": "whitened"}, FEATURES, SMALL, 3000, None),
    "closed_form": ({"algorithm": "closed_form"}, FEATURES, ANY_SIZE, 3000, None),
    "public data": (PUBLIC, FEATURES, SMALL, 3000, None),
    "turnout": (TURNOUT, FEATURES, SMALL, 3000, None),
    "dropout": ({"client.dropout": 0.3}, FEATURES, SMALL, 3000, None),
    "distributed": (SKELLAM, FEATURES, ANY_SIZE, 500, None),
    "distributed, whitened": (SKELLAM | {"algorithm": "whitened"}, FEATURES, SMALL, 500, None),
    "distributed, film": (SKELLAM | FILM, IMAGES, SMALL, 60, tiny_backbone.make),
    "local": ({"privacy.trust": "local"}, FEATURES, ANY_SIZE, 500, None),
    "silos": (SILOS | {"privacy.declared_population": 400}, FEATURES, ANY_SIZE, 500, None),
    "mime_lite": ({"algorithm": "mime_lite"}, FEATURES, ANY_SIZE, 2000, None),
    "prompt": (PROMPT, IMAGES, ANY_SIZE, 200, None),
    "prompt, whitened": (PROMPT | {"algorithm": "whitened"}, IMAGES, ANY_SIZE, 200, None),
    "chosen layer": (
        {"algorithm": "whitened", "model.backbone": "./resnet"},
        IMAGES,
        ANY_SIZE,
        300,
        None,
    ),
    "film to a layer": (
        FILM | {"model.backbone": "./resnet", "model.layer": 1},
        IMAGES,
        SMALL,
        60,
        None,
    ),
    "whitened start": ({"model.start": "start"}, FEATURES, ANY_SIZE, 2000, None),
    "own algorithm": ({"algorithm": "signum.py:SIGNUM"}, FEATURES, SMALL, 2000, None),
    "scaffold": ({"algorithm": "scaffold", "client.epochs": 2}, FEATURES, ANY_SIZE, 2000, None),
    "own state": (
        FILM | {"algorithm": "personal.py:FILM"},
        IMAGES,
        [1, 2, 7],
        60,
        tiny_backbone.make,
    ),
    "extracted": ({}, IMAGES, SMALL, 200, tiny_backbone.make),
    "film": (FILM, IMAGES, ANY_SIZE, 60, tiny_backbone.make),
    "all": (
        {"model.tune": "all", "engine.num_devices": 2},
        IMAGES,
        ANY_SIZE,
        60,
        tiny_backbone.make,
    ),
    "lora": ({"model.tune": "custom", "model.trainable": ".*lora_."}, IMAGES, SMALL, 60, small_vit),
    "mixing backbone": ({"model.tune": "film"}, IMAGES, [2], 300, batch_mixing),
}
PATHS |= {f"{name}, vmapped": PATHS[name] for name in ("both heads", "whitened", "film")}
PATHS["film on two devices"] = (FILM | {"engine.num_devices": 2}, *PATHS["film"][1:])
QUICK = ("small head", "film")
THOROUGH = (*QUICK, "both heads", "dropout")


def three_neighbours(*arguments, real=sensitivity.neighbours):
    """A move, the removal of the largest user and the largest addition. Each is a compilation."""
    moved, removed, *_, added = real(*arguments)
    return moved, removed, added


def audited(tmp_path, changes, row, sizes, count):
    arrays = rows_for(np.random.default_rng(0).choice(sizes, count), row, classes=3)
    arrays = helpers.named(arrays, ["blue", "green", "red"])
    if "data.silo_column" in changes:
        arrays["train_site"] = arrays["train_client"] % 3
    config = {"data.path": helpers.save_npz(tmp_path / "a.npz", arrays), "data.val_clients": 20}
    config["seed"] = 0
    config |= {"rounds": 1, "head.rounds": 1, "privacy.sampling": "full", "model.image_size": 8}
    config |= {"client.batch_size": 4, "client.max_examples": 14, "engine.num_devices": 1}
    return config | changes


@pytest.mark.parametrize(
    "path", [p if p in QUICK else pytest.param(p, marks=pytest.mark.slow) for p in PATHS]
)
def test_no_neighbour_moves_the_sum_past_the_bound(tmp_path, monkeypatch, path):
    monkeypatch.chdir(helpers.doc_example("signum.py", tmp_path).parent)
    helpers.doc_example("personal.py", tmp_path)
    np.save("public.npy", rows_for([50], FEATURES, seed=1)["train_x"])
    *data, backbone = PATHS[path]
    if path.endswith("vmapped"):
        helpers.only_vmapped(monkeypatch)
    if path not in THOROUGH:
        monkeypatch.setattr(sensitivity, "neighbours", three_neighbours)
    config = audited(tmp_path, *data)
    hub_folders.siglip(tmp_path / "siglip")
    hub_folders.resnet(tmp_path / "resnet")
    if "model.start" in config:
        first = {"algorithm": "whitened", "model.start": "", "model.backbone": "none"}
        fedjax_dp.train(config | first, "start")
    found = fedjax_dp.audit(config, tmp_path, backbone=backbone and backbone())
    stages = [stage["name"] for stage in found["privacy"]["stages"]]
    assert ("vote" in stages) == (path == "chosen layer")
    for stage in stages:
        ratios = {m["change"]: m["ratio"] for m in found["neighbours"] if m["stage"] == stage}
        assert {change.split()[0] for change in ratios} == {"add", "remove", "move"}
        assert ratios["move a user to the end"] == 0
        assert 0.9 < max(ratios.values()) <= 1.001, (stage, ratios)


def test_no_neighbour_moves_the_sum_of_dp_fedavg_past_the_bound():
    """Its loss mixes a batch's examples, and local SGD is unstable, so any change would grow."""

    def loss(kernel, batch, key):
        x = batch["train_x"] - batch["train_x"].mean(axis=0) / 2
        x *= jax.random.uniform(key, x.shape[1:])
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, batch["train_y"])

    def one_round(arrays):
        """Returns the sum over the clip bound, and the bytes of each user's delta."""
        settings = {"clip": CLIP, "clip_quantile": 0, "noise_multiplier": 0, "seed": 0}
        settings |= {"sampling": "full", "population": 200, "epochs": 3, "batch_size": 4}
        settings |= {"client_optimizer": optax.sgd(30), "server_optimizer": optax.sgd(1)}
        simulation = fedjax_dp.dp_fedavg(loss, arrays, arrays["train_client"], **settings)
        state = simulation.init(np.zeros((*FEATURES, 10)))
        deltas = {i: delta.tobytes() for i, delta in zip(*simulation.updates(state), strict=True)}
        return np.float64(simulation.round(state)[0].params) * 200 / CLIP, deltas

    arrays = rows_for([3, 7] * 100 + [20, 3], FEATURES)  # Only user 200 has its block shape.
    owners = arrays["train_client"]
    arrays["train_x"][owners == 201] = np.nan
    whole, deltas = one_round(arrays)
    for rows, ratio in ((np.flatnonzero(owners != 201)[::-1], 0), (owners != 200, 1)):
        total, theirs = one_round(only(arrays, rows))
        assert np.linalg.norm(total - whole) == pytest.approx(ratio, abs=1e-3)
        assert len(theirs) == 201 and theirs.items() <= deltas.items()


def shuffled_by_shape(key, epoch, size, slots, real=local_sgd.shuffled):
    """Harmless on a public ladder. It stands in for rounding, whose effect varies by CPU."""
    return real(key, epoch + slots, size, slots)


def held_out_by_position(ids, seed):
    return np.random.default_rng(seed).permutation(len(ids))


def padded_to_the_largest(sizes, *settings, real=packing.lay_out):
    return real(sizes, *settings)[-1:]


@pytest.mark.parametrize(
    ("module", "name", "fault", "data"),
    [
        (users, "holdout_rank", held_out_by_position, (FEATURES, [4], 600)),
        (packing, "lay_out", padded_to_the_largest, ((20,), [12], 60)),
    ],
    ids=["held out by position", "shapes by others' sizes"],
)
def test_the_audit_catches_a_planted_fault(
    tmp_path, monkeypatch, capsys, module, name, fault, data
):
    monkeypatch.setattr(module, name, fault)
    monkeypatch.setattr(local_sgd, "shuffled", shuffled_by_shape)
    # With few epochs, all of these users would be on one rung anyway.
    changes = {"client.learning_rate": 30, "client.max_examples": 32, "client.epochs": 3}
    command = ["audit", *helpers.flags(audited(tmp_path, changes, *data)), f"--workdir={tmp_path}"]
    assert main(command) == 1
    assert "VIOLATED" in capsys.readouterr().out
    found = fedjax_dp.files.read_json(tmp_path / "audit.json")
    assert found["sensitivity_ratio"] > 1.01 and found["epsilon_lower_bound"] < 8


@pytest.mark.slow
def test_the_audit_catches_users_who_get_anothers_state(tmp_path, monkeypatch):
    take = UserStates.take
    monkeypatch.setattr(UserStates, "take", lambda self, users: take(self, 0 * users))
    changes = {"algorithm": "scaffold", "privacy.clip": 100, "privacy.clip_quantile": 0.5}
    changes |= {"client.learning_rate": 10}
    found = fedjax_dp.audit(audited(tmp_path, changes, FEATURES, [4], 600), tmp_path)
    assert found["violation"] and found["sensitivity_ratio"] > 1.01


@pytest.mark.parametrize("seed", range(5))
def test_the_user_that_the_audit_adds_is_not_held_out(tmp_path, seed):
    config = audited(
        tmp_path, {"data.val_clients": 50, "model.backbone": "none"}, FEATURES, [2], 60
    )
    setup = helpers.set_up(config | {"data.partition_seed": seed})
    split = dataset.with_users(setup.data.store, setup.config.data)
    training = setup.data.dataset.splits["train"].ids
    *_, added = sensitivity.neighbours(split, training, [], [7], seed)
    assert 7 in dataset.hold_out(users.grouped(added.split), setup.config.data)["train"].sizes


@pytest.mark.slow
def test_the_audit_adds_a_user_at_the_top_of_each_occupied_rung(tmp_path):
    config = audited(tmp_path, {"client.max_examples": 50}, FEATURES, [3, 5, 9], 60)
    changes = [move["change"] for move in fedjax_dp.audit(config, tmp_path)["neighbours"]]
    assert changes[-5:] == [f"add a user of {size}" for size in (1, 4, 8, 16, 50)]
