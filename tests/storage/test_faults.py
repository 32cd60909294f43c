"""A guarantee of format 2 says so wherever one of that format's faults could have touched it."""

import json
import shutil
from pathlib import Path

import pytest

import fedjax_dp
from fedjax_dp import InputError
from fedjax_dp.config.schema import Config
from fedjax_dp.privacy.composition import composed
from fedjax_dp.storage import export, migrate

ROUNDING, VALIDATION, GENERATOR = "amplify rounding", "validation split", "not cryptographic"
ONE_STEP = {"client.max_examples": 16}
FROZEN = Path(__file__).parent / "format_2"


def stored_claim(kind):
    return json.loads((FROZEN / f"{kind}_finished/summary.json").read_text())["privacy"]


def assert_says(text, faults):
    assert [fault for fault in (ROUNDING, VALIDATION, GENERATOR) if fault in text] == faults


@pytest.mark.parametrize(
    ("changes", "faults"),
    [
        ({}, [ROUNDING]),
        ({"algorithm": "mime_lite"}, [ROUNDING]),
        (ONE_STEP, []),
        (ONE_STEP | {"client.epochs": 2}, [ROUNDING]),
        (ONE_STEP | {"algorithm": "own.py:mine"}, [ROUNDING]),
        (ONE_STEP | {"privacy.secret_seed": True}, [GENERATOR]),
        ({"algorithm": "whitened"}, []),
        ({"algorithm": "closed_form", "model.tune": "film"}, [ROUNDING]),
        (ONE_STEP | {"keep": "best"}, [VALIDATION]),
        ({"patience": 1}, [ROUNDING, VALIDATION]),
        (ONE_STEP | {"keep": "best", "data.val_clients": 3}, []),
    ],
)
def test_which_settings_have_a_fault(changes, faults):
    record = {"format_version": 2, "settings": Config(seed=0).changed(changes).defining()}
    claim = migrate.guarantee(stored_claim("fedopt"), record)
    assert_says(claim.statement, faults)
    assert claim.label == ("approximate" if faults else "formal")
    assert migrate.guarantee(claim.to_json(), record) == claim


@pytest.mark.parametrize(
    ("kind", "faults"),
    [
        ("fedopt", [ROUNDING]),
        ("overlap", [ROUNDING, VALIDATION]),
        ("secret_seed", [ROUNDING, GENERATOR]),
        ("continued", []),
    ],
)
def test_a_model_says_so_without_its_folder(tmp_path, kind, faults):
    alone = Path(shutil.copy(FROZEN / f"{kind}_finished/model.safetensors", tmp_path))
    claim = export.load_model(alone)[1]["privacy"]
    assert claim["guarantee"] == ("approximate" if faults else "formal")
    assert_says(claim["statement"], faults)


def test_a_search_says_so_in_its_report_and_is_not_exported(tmp_path):
    folder = shutil.copytree(FROZEN / "search_finished", tmp_path / "search")
    (row,) = fedjax_dp.report(folder, out=tmp_path / "report")
    assert_says((tmp_path / "report/report.html").read_text(), [ROUNDING])
    claim = export.load_model(folder / "release/model.safetensors")[1]["privacy"]
    assert claim["guarantee"] == claim["search"]["best_run"]["guarantee"] == "approximate"
    assert claim["epsilon"] == row["epsilon"] > claim["search"]["best_run"]["epsilon"]
    with pytest.raises(InputError, match=ROUNDING):
        fedjax_dp.export(folder / "release", format="torch", out=tmp_path / "out")


def test_what_an_earlier_release_did_not_check_is_unfit():
    folder = FROZEN.with_name("format_3")
    safe = {"secret_seed": True, "declared_population": True, "declared_classes": True}
    stored = export.load_model(folder / "fedopt_finished/model.safetensors")[1]["privacy"]
    claim = stored | safe | {"delta": 1e-6}
    assert migrate.guarantee(claim, {"format_version": 3}).fit_for_release
    assert migrate.guarantee(claim | {"public_data": True}, {"format_version": 3}).unfit
    member = next(folder.glob("sweep_finished/*/model.safetensors"))
    assert export.run_record(member)["settings"]["data.val_clients"]
    assert export.load_model(member)[1]["privacy"]["chosen"] and "chosen" not in stored


def test_what_a_lone_model_did_not_say():
    def read(claim):
        return migrate.guarantee(claim, {"format_version": 2})

    assert read(stored_claim("public_data")).public_data
    assert not read(stored_claim("whitened")).public_data
    chain = stored_claim("continued")
    assert read(chain).composed.label == "formal"
    assert read(chain | {"partition": "iid"}).composed.label == "approximate"
    assert read(chain | {"earlier": [stored_claim("fedopt")]}).composed.label == "approximate"
    pilot = json.loads(next(FROZEN.glob("forecast/*epsilon*/summary.json")).read_text())["privacy"]
    pilot = read(pilot | {"watched_validation": True})
    assert (pilot.label, pilot.executed.label) == ("simulated", "approximate")

    shares = stored_claim("distributed")
    assert composed([read(shares)], [0]).epsilon == shares["epsilon"]
    own = stored_claim("fedopt")
    own["stages"][0]["factor"] = 2  # As an aggregator of the user's own described itself.
    with pytest.raises(InputError, match="cannot rebuild"):
        composed([read(own)], [0])
