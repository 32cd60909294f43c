"""Wrote this folder, when run in it with the package at commit 3f630e5. All data is synthetic.

Each run is there twice: `NAME_stopped`, and `NAME_finished`, which is a copy that was carried on.
"""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

import fedjax_dp
from fedjax_dp.storage.rundir import RunDir

HEAD = {"data.path": "features.npz", "model.backbone": "none", "cohort_size": 8}
HEAD |= {"rounds": 4, "checkpoint_every": 1, "engine.num_devices": 1, "server.learning_rate": 0.1}
HEAD |= {"client.batch_size": 2, "client.max_examples": 6}
TURNS = {"privacy.sampling": "min_separation", "privacy.noise": "blt", "privacy.clip_quantile": 0}
FILM = {"data.path": "images.npz", "model.backbone": "backbone.py:make", "model.image_size": 8}
RUNS = {  # The settings, and the rounds that are saved before the stop.
    "fedopt": (HEAD | {"data.val_clients": 4}, 2),
    "blt": (HEAD | TURNS, 2),
    "secret_seed": (HEAD | {"privacy.secret_seed": True}, 2),
    "whitened": (HEAD | {"algorithm": "whitened", "head.rounds": 2}, 1),
    "own_algorithm": (HEAD | {"algorithm": "signum.py:SIGNUM"}, 2),
    "film": (HEAD | FILM | {"model.tune": "film", "augment.flip": "both"}, 2),
}
SWEEP = HEAD | {"data.val_clients": 4, "sweep.grid": "seed=0,1 server.learning_rate=0.01,0.1"}


def write_data():
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.repeat(np.arange(24), 1 + np.arange(24) % 8))
    features, images = ({"train_client": np.char.add("user", owners.astype(str))} for _ in "ab")
    for split, rows in (("train", len(owners)), ("test", 30)):
        y = rng.integers(3, size=rows)
        x = 2 * np.eye(3, 4)[y] + rng.normal(size=(rows, 4))
        pixels = rng.integers(0, 90, (rows, 4, 4, 3)) + 150 * np.eye(3)[y, None, None]
        features |= {f"{split}_x": np.float32(x), f"{split}_y": y}
        images |= {f"{split}_x": np.uint8(pixels), f"{split}_y": y}
    np.savez_compressed("features.npz", **features)
    np.savez_compressed("images.npz", **images)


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


if __name__ == "__main__":
    write_data()
    for name, (config, saved) in RUNS.items():
        write_pair(name, fedjax_dp.train, config, saved)
    write_pair("sweep", fedjax_dp.sweep, SWEEP, 2)
    # Left out to keep the folder small. Nothing reads them.
    unread = ("*_finished/**/checkpoints", "*_stopped/**/checkpoints/1", "*/figures", "*/tables")
    for folder in [path for pattern in unread for path in Path().glob(pattern)]:
        if folder != Path("whitened_stopped/checkpoints/1"):
            shutil.rmtree(folder)
    for file in [*Path().rglob("*.lock"), *Path().rglob("report.html")]:
        file.unlink()
