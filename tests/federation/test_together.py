"""Real nodes with a real server: their check, a second run, and who took part."""

import shutil

import numpy as np
import pytest

import fedjax_dp
import helpers
import sites

SILO = {"privacy.trust": "silo", "privacy.noise_multiplier": 2, "rounds": 2, "seed": None}
SILO |= {"data.client_column": "writer"}  # Only the pilot's file has that.


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Trains at two sites and a node of one user. One site's data is missing at first."""
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(folder / "cache"))
        pooled = sites.arrays(3)
        options = sites.exported(folder, SILO, pooled | {"train_writer": pooled["train_client"]})
        options[2]["one_user"] = True
        broken = [options[0], options[1] | {"data.path": str(folder / "none.npz")}, options[2]]
        with pytest.raises(fedjax_dp.InputError) as refusal:
            sites.trained(folder, sites.responding(broken), nodes=3)
        spent = list(folder.glob("*/*/*.bin"))

        def ask(request, nodes=sites.asking(options)):  # noqa: B008
            replies = {f"site{i}": reply for i, reply in nodes(request).items()}
            return replies | ({"site1": "It is late."} if b'"round": 2' in request else {})

        summary = sites.trained(folder, ask, nodes=3)
    return folder, options, (str(refusal.value), spent), summary


def test_a_node_that_fails_its_check_stops_the_run_before_anything_is_spent(study):
    message, spent = study[2]
    assert "Only 2 of the 3" in message and "site1: 'The node failed" in message
    assert "site0" not in message and "none.npz" not in message and not spent


def test_the_summary_and_the_statement_name_the_sites_and_no_single_user(study, tmp_path):
    folder, _, _, summary = study
    assert [row["unprotected"]["nodes"] for row in helpers.metrics(folder / "run")] == [3, 2]
    content = fedjax_dp.statement(folder / "run", tmp_path, spent=[folder / "simulated"])
    assert summary["sites"] == content["sites"] == {"site0": 2, "site1": 1}
    page = (tmp_path / "statement.html").read_text()
    assert "of the 2 rounds: site0 in 2, site1 in 1." in page and "site2" not in page
    assert content["fit_for_release"] and content["total"]["runs"] == 2


@pytest.mark.parametrize("renewed", [0, 1, 2], ids=["no site", "one site", "two sites"])
def test_a_second_run_gets_no_old_answer_and_says_how_to_begin_anew(study, tmp_path, renewed):
    folder, options, _, _ = study
    fresh = [own | {"workdir": str(tmp_path / f"site{i}")} for i, own in enumerate(options)]
    with pytest.raises(fedjax_dp.InputError, match=r"another run: .*site2\. .* a new workdir"):
        sites.trained(folder, sites.responding(fresh[:renewed] + options[renewed:]), tmp_path / "b")
    assert not list(tmp_path.glob("*/*/*.bin"))


@pytest.mark.slow
def test_a_new_run_is_accounted_beside_the_first(study, tmp_path):
    folder, options, _, _ = study
    fresh = [own | {"workdir": str(tmp_path / f"site{i}")} for i, own in enumerate(options)]
    sites.trained(folder, sites.asking(fresh), tmp_path / "run")
    first, second = (helpers.tensors(place / "run")["head/kernel"] for place in (folder, tmp_path))
    assert not np.array_equal(first, second)
    content = fedjax_dp.statement(tmp_path / "run", tmp_path / "review", spent=[folder / "run"])
    assert content["total"]["epsilon"] > 1.3 * content["run"]["epsilon"]


def test_a_run_of_an_earlier_release_has_no_sites_on_record(tmp_path):
    stored = shutil.copytree(
        helpers.ROOT / "tests/storage/format_3/server_finished", tmp_path / "a"
    )
    content = fedjax_dp.statement(stored, tmp_path / "review")
    assert content["sites"] == {} and any("none on record" in line for line in content["public"])
