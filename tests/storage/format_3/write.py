"""Wrote this folder, when run in it with release 0.3.0 (commit 301ebb7). All data is synthetic.

Each run is there twice: `NAME_stopped`, and `NAME_finished`, which is a copy that was carried on.
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import fedjax_dp
from fedjax_dp.federation import messages, recipes, server
from fedjax_dp.federation.node import Node
from fedjax_dp.privacy import randomness, samplers
from fedjax_dp.storage.rundir import RunDir, read_secret

DATA = {"data.path": "features.npz", "model.backbone": "none", "engine.num_devices": 1}
HEAD = DATA | {"cohort_size": 8, "rounds": 4, "checkpoint_every": 1, "server.learning_rate": 0.1}
HEAD |= {"client.batch_size": 2, "client.max_examples": 6}
SECRET = {"privacy.secret_seed": True}
TURNS = {"privacy.sampling": "min_separation", "privacy.noise": "blt", "privacy.clip_quantile": 0}
WHITENED = DATA | {"algorithm": "whitened", "head.rounds": 3, "checkpoint_every": 1}
IMAGES = {"data.path": "rows.csv", "model.backbone": "backbone.py:make", "model.image_size": 8}
RUNS = {  # The settings, and the rounds that are saved before the stop.
    "fedopt": (HEAD | {"data.val_clients": 4, "keep": "best", "eval_every": 1}, 2),
    "secret_seed": (HEAD | SECRET | {"client.dropout": 0.2}, 2),
    "turns": (HEAD | TURNS, 2),
    "secret_turns": (HEAD | TURNS | SECRET, 2),
    "whitened": (WHITENED, 3),
    "continued": (HEAD | {"model.start": "whitened_finished", "privacy.epsilon": 2}, 2),
    "scaffold": (HEAD | {"algorithm": "scaffold"}, 2),
    "film": (HEAD | IMAGES | {"model.tune": "film", "augment.flip": "both"}, 2),
}
SWEEP = HEAD | {"data.val_clients": 4, "sweep.grid": "server.learning_rate=0.01,0.1"}
SILOS = HEAD | SECRET | {"data.classes": "0,1,2", "data.silo_column": "site"}
SILOS |= {"privacy.trust": "silo", "privacy.declared_population": 25}


def write_data():
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.repeat(np.arange(24), 1 + np.arange(24) % 8))
    features = {"train_client": np.char.add("user", owners.astype(str))}
    for split, rows in (("train", len(owners)), ("test", 30)):
        y = rng.integers(3, size=rows)
        x = 2 * np.eye(3, 4)[y] + rng.normal(size=(rows, 4))
        features |= {f"{split}_x": np.float32(x), f"{split}_y": y}
    np.savez_compressed("features.npz", **features, train_site=owners % 2)
    for site in range(2):
        train = {k: v[owners % 2 == site] for k, v in features.items() if k.startswith("train")}
        np.savez_compressed(f"site{site}.npz", **train)

    Path("photos").mkdir()
    lines = ["path,user,label,split"]
    for index in range(14):
        pixels = rng.integers(0, 90, (4, 4, 3)) + 150 * np.eye(3)[index % 3]
        Image.fromarray(np.uint8(pixels)).save(f"photos/{index}.png")
        user, split = (index % 9, "train") if index < 11 else (index, "test")
        lines.append(f"photos/{index}.png,user{user},{('red', 'green', 'blue')[index % 3]},{split}")
    Path("rows.csv").write_text("\n".join(lines) + "\n")


def write_pair(name, command, config, saved):
    add_metrics = RunDir.add_metrics

    def add_then_stop(self, row):
        add_metrics(self, row)
        if row["round"] > saved:
            raise KeyboardInterrupt

    stopping = mock.patch.object(RunDir, "add_metrics", add_then_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        command(config, f"{name}_stopped")
    command(config, shutil.copytree(f"{name}_stopped", f"{name}_finished"))


def write_store(name, path):
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FEDJAX_DP_CACHE=cache):
        fedjax_dp.describe_data({"data.path": path})
        (meta,) = Path(cache).rglob("meta.json")
        shutil.copytree(meta.parent, name)


def write_turns():
    """The users of each round of `secret_turns`, by their place among the 24."""
    seed = randomness.SecretSeed(read_secret(Path("secret_turns_stopped/secret_seed")))
    sampler = samplers.make_sampler("min_separation", 24, 8)
    Path("turns.json").write_text(json.dumps([sampler.draw(seed, t).tolist() for t in range(4)]))


def write_federation():
    """A recipe, a server's folder and two nodes' ledgers. node1 falls silent after round 2."""
    with tempfile.TemporaryDirectory() as scratch:
        fedjax_dp.train(SILOS, f"{scratch}/run")
        fedjax_dp.export(f"{scratch}/run", format="flower", out=f"{scratch}/app")
        shutil.copy(f"{scratch}/app/recipe.json", "recipe.json")
    own = {"recipe": "recipe.json", "engine.num_devices": 1}
    nodes = [Node.of(own | {"workdir": f"node{i}", "data.path": f"site{i}.npz"}) for i in range(2)]

    def ask(request):
        number = messages.header_of(request)["round"]
        Path("node1", f"request_{number}.bin").write_bytes(request)
        return {i: node.answer(request) for i, node in enumerate(nodes) if i == 0 or number <= 2}

    def serve(options, workdir):
        server.train(recipes.read(Path("recipe.json")), workdir, ask, options)

    Path("node1").mkdir()
    write_pair("server", serve, {"engine.num_devices": 1}, 2)


if __name__ == "__main__":
    write_data()
    write_store("store_of_features", "features.npz")
    write_store("store_of_images", "rows.csv")
    for name, (config, saved) in RUNS.items():
        write_pair(name, fedjax_dp.train, config, saved)
    write_turns()
    write_pair("sweep", fedjax_dp.sweep, SWEEP, 2)
    write_pair("search", fedjax_dp.sweep, SWEEP | {"sweep.trials": 2, "seed": 1}, 2)
    write_federation()
    # Left out to keep the folder small. Nothing reads them.
    unread = ("*_finished/**/checkpoints", "*/figures", "*/tables")
    for folder in [path for pattern in unread for path in Path().glob(pattern)]:
        shutil.rmtree(folder)
    for folder in list(Path().rglob("checkpoints")):
        for older in sorted(folder.iterdir())[:-1]:
            shutil.rmtree(older)
    for file in [*Path().rglob("*.lock"), *Path().rglob("report.html"), *Path().rglob("*.svg")]:
        file.unlink()
    for file in Path().rglob("commit_success.txt"):  # Orbax names the folder's place in these.
        file.write_text("Checkpoint commit was successful\n")
