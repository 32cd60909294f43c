"""Runs the commands of docs/tutorial.md on synthetic photos, with random weights."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import helpers
from fedjax_dp import cli

pytestmark = pytest.mark.slow

COLOURS = {"blue": (20, 20, 220), "red": (220, 20, 20)}
SMALLER = {"model.image_size": 8, "engine.num_devices": 1, "head.rounds": 4}
SMALLER_BY_COMMAND = {"sweep": ["--config.rounds=2"], "forecast": ["--seeds=1"]}


def commands():
    text = (helpers.ROOT / "docs/tutorial.md").read_text().replace("\\\n", "")
    blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def write_photos():
    rng = np.random.default_rng(0)
    users = [f"train/user{i}" for i in range(100)] + [f"test/user{i}" for i in range(100, 110)]
    for name, colour in COLOURS.items():
        paths = [Path("photos", user, name, "1.png") for user in users]
        for path in [*paths, Path("new_photos", f"{name}.png")]:
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(colour + rng.integers(-20, 20, (8, 8, 3)))).save(path)


def test_the_tutorial_ends_in_an_exported_private_model(resnet_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_photos()
    offline = SMALLER | {"model.weights": resnet_file}
    overrides = [f"--config.{key}={value}" for key, value in offline.items()]
    printed = {}
    for program, command, *words in commands():
        assert program == "fedjax-dp"
        if any(word.startswith("--config=") for word in words):
            words += overrides + SMALLER_BY_COMMAND.get(command, [])
        assert cli.main([command, *words]) == 0, capsys.readouterr().err
        printed[command] = capsys.readouterr().out

    assert "100 users" in printed["data"]
    assert "whitened" in Path("runs/compare/report.html").read_text()
    assert len(json.loads(Path("runs/forecast/forecast.json").read_text())["rows"]) == 4
    labels = [line.split("\t")[:2] for line in printed["predict"].splitlines()]
    assert {Path(path).stem: label for path, label in labels} == {name: name for name in COLOURS}
    privacy = json.loads(Path("exported/export.json").read_text())["privacy"]
    assert privacy["guarantee"] == "formal" and privacy["epsilon"] <= 8
    assert privacy["fit_for_release"] and privacy["caveats"] == []
    assert Path("exported/model.py").exists()
