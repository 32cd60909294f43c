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
USERS = {"pilot": 100, "photos": 250}
SMALLER = {"model.image_size": 8, "engine.num_devices": 1, "head.rounds": 4}
SMALLER_BY_COMMAND = {"sweep": ["--config.rounds=2"], "forecast": ["--seeds=1"]}


def commands():
    text = (helpers.ROOT / "docs/tutorial.md").read_text().replace("\\\n", "")
    blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def write_photos():
    rng = np.random.default_rng(0)
    users = [f"{top}/train/{top}{i}" for top, count in USERS.items() for i in range(count)]
    users += [f"{top}/test/tested_{top}{i}" for top in USERS for i in range(10)]
    for name, colour in COLOURS.items():
        paths = [Path(user, name, "1.png") for user in users]
        for path in [*paths, Path("new_photos", f"{name}.png")]:
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(colour + rng.integers(-20, 20, (8, 8, 3)))).save(path)


def test_the_tutorial_ends_fit_for_release(resnet_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_photos()
    offline = SMALLER | {"model.weights": resnet_file}
    overrides = [f"--config.{key}={value}" for key, value in offline.items()]
    printed = {}
    assert [words[1] for words in commands()[-2:]] == ["statement", "export"]
    for program, command, *words in commands():
        assert program == "fedjax-dp"
        if any(word.startswith("--config=") for word in words):
            words += overrides + SMALLER_BY_COMMAND.get(command, [])
        assert cli.main([command, *words]) == 0, capsys.readouterr().err
        printed[command] = capsys.readouterr().out

    assert "250 users" in printed["data"]
    assert "whitened" in Path("runs/compare/report.html").read_text()
    assert len(json.loads(Path("runs/forecast/forecast.json").read_text())["rows"]) == 4
    labels = [line.split("\t")[:2] for line in printed["predict"].splitlines()]
    assert {Path(path).stem: label for path, label in labels} == {name: name for name in COLOURS}
    privacy = json.loads(Path("exported/export.json").read_text())["privacy"]
    assert privacy["guarantee"] == "formal" and privacy["epsilon"] <= 8
    assert privacy["fit_for_release"] and privacy["caveats"] == []
    assert Path("exported/model.py").exists()

    # The total is honest: no run but the model's own has seen its users.
    configs = {
        path.parent: json.loads(path.read_text()) for path in Path("runs").rglob("config.json")
    }
    on_photos = [
        run for run, config in configs.items() if "photos" in Path(config["data"]["path"]).name
    ]
    assert on_photos == [Path("runs/final")] and len(configs) > 10
    review = json.loads(Path("review/statement.json").read_text())
    assert review["fit_for_release"] and review["total"]["guarantee"] == "formal"
    assert "vote" in [stage["name"] for stage in review["run"]["stages"]]
    assert 7.9 < review["total"]["epsilon"] == privacy["epsilon"]
