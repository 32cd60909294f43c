import json

import pytest

import fedjax_dp
import helpers
import layouts
import tiny_backbone
from fedjax_dp.cli import main


def test_a_dry_run_gives_the_runs_plan_and_saves_nothing(head_config, tmp_path, capsys):
    command = ["train", *helpers.flags(head_config), f"--workdir={tmp_path / 'run'}"]
    assert main([*command, "--dry_run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "run").exists()
    assert found["privacy"] == fedjax_dp.train(head_config, tmp_path / "run")["privacy"]
    assert found["seconds"]["rounds"] == 6 * found["seconds_per_round"] > 0
    assert found["peak_memory_bytes"] > 10**7
    assert main([*command[:-1], "--dry_run"]) == 0
    assert "peak memory" in capsys.readouterr().out
    assert main(command[:-1]) == 2


def test_a_dry_run_estimates_extraction_without_doing_it(tmp_path, cache):
    config = tiny_backbone.CONFIG | {"data.path": layouts.parquet(tmp_path / "data"), "rounds": 2}
    assert fedjax_dp.dry_run(config)["seconds"]["feature_extraction"] > 0
    assert not list(cache.glob("features/*/"))
    fedjax_dp.train(config, tmp_path / "run")
    assert fedjax_dp.dry_run(config)["seconds"]["feature_extraction"] == 0


def test_a_dry_run_of_data_in_memory_plans_and_refuses_as_a_run_without_a_seed():
    config, arrays = (
        {"model.backbone": "none", "rounds": 2, "cohort_size": 20},
        helpers.feature_arrays(),
    )
    config["engine.num_devices"] = 1
    privacy = fedjax_dp.dry_run(config, data=arrays)["privacy"]
    assert privacy["count_epsilon"] == pytest.approx(0.16) and privacy["fit_for_release"]
    assert privacy["epsilon"] == pytest.approx(8, rel=1e-3)
    arrays["train_y"][0] = 3
    with pytest.raises(fedjax_dp.InputError, match="Fewer than 5"):
        fedjax_dp.dry_run(config, data=helpers.named(arrays, ["a", "b", "c", "rare"]))
