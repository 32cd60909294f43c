import json
import subprocess
import sys

import jax
import pytest

import fedjax_dp
import helpers
from fedjax_dp.cli import main


def test_privacy(capsys):
    question = ["privacy", "--population=500", "--cohort_size=100", "--rounds=500"]
    assert main([*question, "--noise_multiplier=2.254", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["delta"] == 1e-5
    question.append("--paper_delta")
    assert main([*question, "--noise_multiplier=2.254", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["epsilon"] == pytest.approx(8, rel=1e-3)
    assert main([*question, "--noise_multiplier", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["epsilon"] == "inf"
    assert main([*question, "--epsilon=8", "--sampling=full"]) == 0
    assert "formal; adjacency: add or remove one user" in capsys.readouterr().out


def test_data_checks_only_the_data_settings(capsys):
    command = ["data", "--config=quickstart", "--config.cohort_size=9999"]
    assert main([*command, "--config.model.backbone=none", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["num_classes"] == 10
    assert (found["train"]["clients"], found["train"]["examples"]) == (360, 1437)
    assert sum(found["test"]["class_counts"]) == found["test"]["examples"] == 360
    assert main([*command, "--config.data.val_clients", "60"]) == 0
    assert "300 users" in capsys.readouterr().out


def test_a_file_flags_and_python_give_the_same_run(head_config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    head_config["privacy.noise_multiplier"] = 1
    lines = [f"    config.{key} = {value!r}" for key, value in head_config.items()]
    head = ["import fedjax_dp", "def get_config():", "    config = fedjax_dp.load_config()"]
    (tmp_path / "mine.py").write_text("\n".join([*head, *lines, "    return config"]))

    assert main(["train", *helpers.flags(head_config), "--workdir=flags"]) == 0
    out, err = capsys.readouterr()
    assert "test: accuracy" in out
    assert "guarantee: formal" in out
    assert f"Backend {jax.default_backend()}" in err
    assert main(["train", "--config", "mine.py", "--workdir", "file"]) == 0
    saved = fedjax_dp.load_config("flags/config.json")
    assert saved == fedjax_dp.load_config(head_config)
    fedjax_dp.train(saved, "python")
    assert helpers.results("flags") == helpers.results("file") == helpers.results("python")


def test_help_loads_no_heavy_library():
    code = "import sys, fedjax_dp.cli; print({'jax', 'numpy', 'scipy'} & set(sys.modules))"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=helpers.ROOT, text=True)
    assert found.strip() == "set()"
