"""On a CPU, a user's vector has the same bits whoever else is in the data or in the cohort.

Local SGD runs at a rate that is unstable on purpose, so it would amplify any other rounding. All
data is synthetic.
"""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax._src import compiler

import fedjax_dp
import helpers
import hub_folders
from fedjax_dp.engine import feeding
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.privacy.aggregators import Aggregate, Gaussian

OWN = [3, 4, 9, 13, 25]  # The users who are watched. The last is over `client.max_examples`.
COMPANIES = {  # With the watched users, each is a population of 17 to 32.
    "small": [3] * 12,
    "tops of the rungs": [4, 16, 20, 60] * 6,
    "mixed": [1, 3, 19, 10, 4, 33, 12, 1, 26, 9, 11, 17, 3, 3, 15],
}
UNSTABLE = {"learning_rate": 30, "epochs": 6, "batch_size": 4, "max_examples": 20}
FEATURES, IMAGES = (19,), (8, 8, 3)
FILM = {"model.tune": "film", "augment.flip": "both"}
CASES = {  # The executor, the shape of a row, and settings.
    "head": ("ResidentFeatures", FEATURES, {}),
    "wide head": ("ResidentFeatures", (384,), {"client.batch_size": 16, "client.clip_norm": 9}),
    "short ladder": ("ResidentFeatures", FEATURES, {"client.epochs": 2}),
    "short ladder of wide heads": (
        "ResidentFeatures",
        (384,),
        {"client.epochs": 2, "client.batch_size": 8, "engine.num_devices": 2},
    ),
    "head on three devices": ("ResidentFeatures", FEATURES, {"engine.num_devices": 3}),
    "mime_lite": ("ResidentFeatures", FEATURES, {"algorithm": "mime_lite"}),
    "whitened": ("ResidentFeatures", FEATURES, {"algorithm": "whitened", "model.start": "start"}),
    "extracted": ("ResidentFeatures", IMAGES, {}),
    "vmapped head": ("VmappedUsers", FEATURES, {}),
    "own algorithm": ("VmappedUsers", FEATURES, {"algorithm": "signum.py:SIGNUM"}),
    "scaffold": ("VmappedUsers", FEATURES, {"algorithm": "scaffold", "engine.num_devices": 2}),
    "own state": ("VmappedUsers", IMAGES, FILM | {"algorithm": "personal.py:FILM"}),
    "all": ("VmappedUsers", IMAGES, {"model.tune": "all"}),
    "film": ("SharedBatches", IMAGES, FILM),
    "film on two devices": ("SharedBatches", IMAGES, FILM | {"engine.num_devices": 2}),
    "transformer": (
        "SharedBatches",
        IMAGES,
        {
            "model.tune": "lora",
            "model.backbone": "./siglip",
            "model.dtype": "bfloat16",
            "client.learning_rate": 0.1,
        },
    ),
    "resnet": ("SharedBatches", IMAGES, {"model.tune": "film", "model.backbone": "resnet18"}),
}
MARKS = dict.fromkeys(CASES, (pytest.mark.slow, pytest.mark.thorough))
MARKS |= {"head": (), "film": (), "vmapped head": pytest.mark.slow, "whitened": pytest.mark.slow}
MARKS |= {"scaffold": pytest.mark.slow, "short ladder": ()}
STATEFUL = ("scaffold", "own state")


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.LayerNorm()(nn.Dense(37)(x.reshape(len(x), -1))))


def wide():
    return fedjax_dp.Backbone(Wide(), Wide().init(jax.random.key(0), np.zeros((1, *IMAGES))))


def released_alike(self, clip, buffers, total, key):
    """A mean that is the same in any company, since a user may depend on what is released."""

    def ramp(leaf):
        return np.linspace(-1, 1, leaf.size, dtype=np.float32).reshape(leaf.shape)

    return Aggregate(jax.tree.map(ramp, total.vector), clip, buffers)


def data_with(company, row):
    users = [(f"own{i}", size) for i, size in enumerate(OWN)]
    users += [(f"{company}{i}", size) for i, size in enumerate(COMPANIES[company])]
    parts = []
    for name, size in users:
        rng = np.random.default_rng(list(name.encode()))
        parts.append(
            (rng.random((size, *row), np.float32), rng.integers(5, size=size), [name] * size)
        )
    columns = map(np.concatenate, zip(*parts, strict=True))
    return dict(zip(("train_x", "train_y", "train_client"), columns, strict=True))


@pytest.fixture(autouse=True)
def compiled_as_for_users(monkeypatch):
    """Undoes conftest's quick compilation, under which one kernel's rounding follows the others.

    There XLA deals a program's kernels into parts, and LLVM optimises some parts and not others.
    """
    users = {"xla_backend_optimization_level": 3}
    if "fusion_emitters" in helpers.XLA_FLAGS:
        users["xla_cpu_use_fusion_emitters"] = True

    def options(*given, env_options_overrides=None, real=compiler.get_compile_options, **named):
        return real(*given, env_options_overrides=users | (env_options_overrides or {}), **named)

    monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture
def vectors_of(tmp_path, monkeypatch):
    """Trains, and returns the bytes that each user handed over, by its random key."""
    seen, contribute = {}, Gaussian.clip_and_sum

    def record(keys, sizes, *leaves):
        for lane in np.flatnonzero(sizes):
            seen[np.asarray(keys)[lane].tobytes()] = [np.asarray(leaf)[lane] for leaf in leaves]

    def recording(self, clip, vectors, norms, sizes, keys):
        leaves = jax.tree.leaves((norms, vectors))
        jax.debug.callback(record, jax.random.key_data(keys), sizes, *leaves)
        return contribute(self, clip, vectors, norms, sizes, keys)

    def train(config, company, row, backbone):
        seen.clear()
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        fedjax_dp.train(config, folder, data=data_with(company, row), backbone=backbone)
        jax.effects_barrier()
        assert all(np.isfinite(norm) and norm > 0 for norm, *_ in seen.values())
        executors = fedjax_dp.files.read_json(folder / "run.json")["placement"]["executors"]
        return executors, {key: [x.tobytes() for x in leaves] for key, leaves in seen.items()}

    monkeypatch.chdir(helpers.doc_example("signum.py", tmp_path).parent)
    helpers.doc_example("personal.py", tmp_path)
    monkeypatch.setattr(Gaussian, "clip_and_sum", recording)
    return train


@pytest.mark.parametrize("case", [pytest.param(case, marks=MARKS[case]) for case in CASES])
def test_a_users_vector_has_the_same_bits_in_any_company(case, vectors_of, monkeypatch, request):
    executor, row, changes = CASES[case]
    config = {"model.backbone": "none", "model.image_size": 8, "engine.num_devices": 1}
    config |= {"seed": 0, "rounds": 1, "head.rounds": 1, "client": UNSTABLE}
    config |= {"privacy": {"sampling": "full", "noise_multiplier": 0}} | changes
    backbone = wide() if row == IMAGES and "model.backbone" not in changes else None
    if case in STATEFUL:  # In their later turns too.
        config |= {"rounds": 3}
        monkeypatch.setattr(Gaussian, "noisy_mean", released_alike)
    if case == "transformer":
        hub_folders.siglip(Path("siglip"))
    if case == "resnet":
        config |= {"model.weights": request.getfixturevalue("resnet_file"), "client.epochs": 1}
        config |= {"client.learning_rate": 0.01, "model.image_size": 32}
    if case == "vmapped head":
        helpers.only_vmapped(monkeypatch)
    if "model.start" in config:
        fedjax_dp.train(config | {"model.start": ""}, "start", data=data_with("mixed", row))
        config["model.start_is_public"] = True

    executors, first = vectors_of(config, "small", row, backbone)
    others = [vectors_of(config, "tops of the rungs", row, backbone)]
    if executor == "ResidentFeatures":  # In a program with more rungs, and not only streamed.
        others.append(vectors_of(config, "mixed", row, backbone))
    monkeypatch.setattr(feeding, "table_room", lambda hardware: 0)  # As if others had filled it.
    monkeypatch.setattr(Hardware, "row_cache_bytes", 120 * 8 * 8 * 3)  # As on an accelerator.
    others.append(vectors_of(config, "mixed", row, backbone))
    assert executors == [executor]
    for their_executors, vectors in others:
        watched = first.keys() & vectors.keys()
        assert (their_executors, len(watched)) == (executors, len(OWN) * config["rounds"])
        assert [first[key] == vectors[key] for key in watched] == [True] * len(watched)
