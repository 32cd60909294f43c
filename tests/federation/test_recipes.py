"""What cannot run at real sites is refused, both at export and in a recipe that was edited."""

import json
import shutil

import pytest

import fedjax_dp
import helpers
import hub_folders
import sites
from fedjax_dp import cli
from fedjax_dp.federation import recipes
from fedjax_dp.run import train

IMPOSSIBLE = {
    "algorithm": "own.py:MINE",
    "model.backbone": "own.py:make",
    "privacy.trust": "local",
    "privacy.sampling": "fixed",
    "privacy.noise": "blt",
    "privacy.population": 1000,
    "privacy.noise_cohort_size": 20,
    "client.dropout": 0.1,
    "model.start": "earlier",
    "head.public_data": "public.npy",
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(folder / "cache"))
        sites.exported(folder, {"privacy.noise_multiplier": 1, "data.val_clients": 2})
    return folder


def test_export_names_every_setting_to_change(exported, tmp_path, capsys):
    run = shutil.copytree(exported / "simulated", tmp_path / "run")
    command = ["export", str(run), "--format=flower", f"--out={tmp_path / 'app'}"]
    undeclared = {"data.classes": "", "privacy.declared_population": 0}
    for key, value in (IMPOSSIBLE | undeclared | {"keep": "best", "patience": 2}).items():
        config = fedjax_dp.load_config(exported / "simulated/config.json", {key: value})
        (run / "config.json").write_text(config.to_json())
        assert cli.main(command) == 2
        assert key in capsys.readouterr().err and not (tmp_path / "app").exists()


def test_a_recipe_holds_no_number_of_silos_that_was_not_declared(exported, tmp_path):
    config = sites.CONFIG | {"privacy.trust": "silo", "privacy.noise_multiplier": 1}
    fedjax_dp.train(config | {"data.path": exported / "pooled.npz"}, tmp_path / "run")
    with pytest.raises(fedjax_dp.InputError, match=r"set privacy\.declared_silos"):
        fedjax_dp.export(tmp_path / "run", format="flower", out=tmp_path / "app")


def test_a_recipes_digest_is_the_one_that_earlier_ledgers_hold():
    stored = helpers.ROOT / "tests/storage/format_3"
    header = json.loads((stored / "node0/answers/1.bin").read_bytes().split(b"\n")[0])
    assert recipes.read(stored / "recipe.json").digest == header["recipe"]


def test_export_needs_a_run_folder_of_todays_format(exported, tmp_path):
    alone = shutil.copy(exported / "simulated/model.safetensors", tmp_path)
    older = helpers.ROOT / "tests/storage/format_2/secret_seed_finished"
    for run, words in ((alone, "has no recipe"), (older, "older format")):
        with pytest.raises(fedjax_dp.InputError, match=words):
            fedjax_dp.export(run, format="flower", out=tmp_path / "app")


def test_a_recipe_reads_back_as_it_was_made_and_holds_no_one_out(exported):
    recipe = sites.recipe_in(exported)
    assert recipe == recipes.of_run(exported / "simulated")
    assert (recipe.classes, recipe.features, recipe.rounds) == (sites.CLASSES, 8, [3])
    assert not recipe.config.data.val_clients


def test_a_recipe_says_what_the_inputs_are_and_not_how_files_are_read(exported, tmp_path):
    run = shutil.copytree(exported / "simulated", tmp_path / "run")
    reading = {"client_column": "who", "layout": "{user}/{label}", "encoding": "cp1251"}
    reading |= {"user_ids": "as_given", "label_values": "-1=0", "window": "100,900"}
    changes = {f"data.{key}": value for key, value in reading.items()}
    (run / "config.json").write_text(fedjax_dp.load_config(run / "config.json", changes).to_json())
    recipe = recipes.of_run(run)
    held = {key: v for key, v in recipe.content["settings"].items() if key.startswith("data.")}
    assert held == {"data.window": "100,900", "data.bit_depth": 0}
    assert recipe.config_with({}).data.window == "100,900"
    own = recipe.config_with({"data.bit_depth": 12, "data.encoding": "shift_jis"}).data
    assert (own.window, own.bit_depth, own.encoding) == ("", 12, "shift_jis")


def test_an_earlier_recipe_still_tells_its_sites_how_to_read(tmp_path):
    content = json.loads((helpers.ROOT / "tests/storage/format_3/recipe.json").read_text())
    content["settings"]["data.client_column"] = "who"
    (tmp_path / "recipe.json").write_text(json.dumps(content))
    assert recipes.read(tmp_path / "recipe.json").config_with({}).data.client_column == "who"


@pytest.mark.slow
def test_the_sites_take_the_layer_that_the_pilot_chose_and_spend_nothing_on_that(
    tmp_path, monkeypatch
):
    real = train.choose_layer
    monkeypatch.setattr(train, "choose_layer", lambda *given: (1, real(*given)[1]))
    weights = {"model.weights": str(hub_folders.resnet(tmp_path / "weights"))}
    pooled = helpers.named(helpers.image_arrays(), sites.CLASSES)
    changes = {"algorithm": "whitened", "head.rounds": 1, "privacy.noise_multiplier": None}
    changes |= {"model.backbone": weights["model.weights"], "model.image_size": 8}
    changes |= {"privacy.declared_population": 5000}
    options = sites.exported(tmp_path, changes, pooled | {"train_site": 0 * pooled["train_client"]})
    assert "vote" in [row["stage"] for row in helpers.metrics(tmp_path / "simulated")]

    summary = sites.trained(tmp_path, sites.asking([options[0] | weights]), **weights)
    assert summary["method"]["layer"] == 1 and len(helpers.metrics(tmp_path / "run")) == 3
    assert 7.99 < summary["privacy"]["epsilon"] <= 8

    path = tmp_path / "app/recipe.json"
    content = json.loads(path.read_text())
    assert content["settings"].pop("model.layer") == 1
    path.write_text(json.dumps(content))  # As an earlier release wrote it.
    assert recipes.read(path).config.layer == "last"
    content["settings"]["model.layer"] = "auto"
    path.write_text(json.dumps(content))
    with pytest.raises(fedjax_dp.InputError, match=r"set model\.layer"):
        recipes.read(path)


def test_an_edited_recipe_is_refused_in_words(exported, tmp_path):
    content, path = json.loads((exported / "app/recipe.json").read_text()), tmp_path / "recipe.json"
    more = {"engine.coordinator": "auto", "seed": 1, "privacy.declared_population": 0}
    wrong = [{"settings": content["settings"] | {k: v}} for k, v in (IMPOSSIBLE | more).items()]
    wrong += [{"format_version": 2}, {"rounds": []}, {"noise_multipliers": [-1]}, {"settings": 1}]
    for change in wrong:
        path.write_text(json.dumps(content | change))
        with pytest.raises(fedjax_dp.InputError, match=r"recipe\.json"):
            recipes.read(path)
