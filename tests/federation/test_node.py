"""A silo keeps to its own recipe, whatever a server sends."""

import concurrent.futures
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import helpers
import sites
from fedjax_dp.federation import messages, node
from fedjax_dp.federation.messages import MessageError
from fedjax_dp.federation.node import Node
from fedjax_dp.storage.rundir import RunDir

ROUND, BIAS, KERNEL, CLIP = range(4)  # The arrays of a request for a plain head.
ROUNDS, Z = 40, 2.0
SILO = {"privacy.trust": "silo", "privacy.sampling": "poisson", "cohort_size": 5, "rounds": ROUNDS}
SILO |= {"privacy.noise_multiplier": Z, "client.learning_rate": 0, "privacy.clip_quantile": 0.5}


def first_request(folder):
    requests = []
    with pytest.raises(KeyboardInterrupt):
        ask = sites.after_the_check(lambda request: requests.append(request) or helpers.crash())
        sites.trained(folder, ask)
    return requests[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A site's options, its node, and the first request. Users' vectors are zero."""
    folder = tmp_path_factory.mktemp("silo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(folder / "cache"))
        options = sites.exported(folder, SILO)[0]
        return options, Node.of(options), first_request(folder)


@pytest.fixture
def site(exported, tmp_path):
    options, shared, request = exported
    shared.workdir = tmp_path / "site"
    return options | {"workdir": str(shared.workdir)}, shared, request


def with_recipe(options, folder, settings=None, **fields):
    content = json.loads(Path(options["recipe"]).read_text()) | fields
    content["settings"] |= settings or {}
    (folder / "recipe.json").write_text(json.dumps(content))
    return Node.of(options | {"recipe": str(folder / "recipe.json")})


def answers(own, request, rounds=ROUNDS, arrays=None):
    asked = (
        sites.edited(request, arrays, round=t + 1, recipe=own.recipe.digest) for t in range(rounds)
    )
    return [sites.leaves(own.answer(each)) for each in asked]


def test_a_run_at_silos_is_fit_for_release_though_its_pilot_was_an_experiment(exported):
    folder = Path(exported[0]["recipe"]).parents[1]
    pilot, run = (RunDir(folder / name).guarantee() for name in ("simulated", "run"))
    assert not pilot.fit_for_release and (run.trust, run.unfit) == ("silo", [])


def test_the_noise_is_in_full_fresh_and_follows_the_bound(site):
    _, own, request = site
    found = answers(own, request, arrays={CLIP: np.float32([7])})
    noise = np.array([helpers.flat(each[:2]) for each in found]) / 7
    votes = np.array([each[2] for each in found])
    # With few users the votes get noise of z, which leaves z / sqrt(1 - 1/4) for the vector.
    assert noise.std() == pytest.approx(Z / 0.75**0.5, rel=0.11) and abs(noise.mean()) < 0.4
    assert 0.5 * Z < votes.std() < 2 * Z
    assert len({message.tobytes() for message in noise}) == ROUNDS
    # The deviations are 16.2 and 2, so the grid has steps of 2^-6 and 2^-9.
    assert np.gcd.reduce(np.int64(np.round(7 * noise * 2**10)).ravel()) == 2**4
    assert not (votes % 2**-10).any()


def test_each_user_is_sampled_at_the_declared_rate_and_in_secret(site, tmp_path):
    options, _, request = site
    terms = {"epsilon": "inf", "guarantee": "none"}
    terms = json.loads(Path(options["recipe"]).read_text())["guarantee"] | terms
    own = with_recipe(options, tmp_path, noise_multipliers=[0], guarantee=terms)
    counts = [2 * each[2] for each in answers(own, request)]  # Each user votes +1/2.
    assert np.mean(counts) == pytest.approx(12 * 5 / 25, abs=1.1) and np.std(counts) > 0.6
    own.workdir = tmp_path / "again"
    assert [2 * each[2] for each in answers(own, request, 15)] != counts[:15]


def test_a_fixed_bound_is_the_recipes_and_only_the_vector_leaves(site, tmp_path):
    options, _, request = site
    own = with_recipe(options, tmp_path, {"privacy.clip_quantile": 0, "privacy.clip": 3})
    found = answers(own, request, 10, {CLIP: np.float32([0])})
    assert [leaf.shape for leaf in found[0]] == [(3,), (8, 3)]
    assert helpers.flat(found).std() == pytest.approx(3 * Z, rel=0.22)
    header = messages.header_of((own.workdir / "answers/1.bin").read_bytes())
    assert header.keys() == messages.header_of(request).keys() | {"request", "one_user", "nonce"}


def test_a_round_has_one_answer_and_the_recipe_counts_the_rounds(site):
    options, own, request = site
    first = own.answer(sites.edited(request, round=2))
    assert (own.workdir / "answers/2.bin").read_bytes() == first
    assert node.respond(options, sites.edited(request, round=2)) == first  # From a new process.
    others = [sites.edited(request, {BIAS: np.ones((1, 3), "f4")}, round=2)]
    others += [sites.edited(request, round=t, server="another") for t in range(4)]
    assert {node.respond(options, other) for other in others} == {messages.SPENT}
    assert "stays closed" in node.respond(options, request)
    for number in (-1, ROUNDS + 1):
        assert "rounds 1 to 40" in node.respond(options, sites.edited(request, round=number))
    assert "another recipe" in node.respond(options, sites.edited(request, recipe="0"))
    assert [path.name for path in own.workdir.glob("answers/*.bin")] == ["2.bin"]


@pytest.mark.parametrize("emptied", [False, True])
def test_a_damaged_answer_is_named_never_drawn_again_and_costs_only_its_round(
    site, capsys, emptied
):
    options, own, request = site
    answer, path = own.answer(request), own.workdir / "answers/1.bin"
    damaged = b"" if emptied else answer[:-3] + bytes([answer[-3] ^ 1]) + answer[-2:]
    path.write_bytes(damaged)
    for asked in (request, sites.edited(request, round=2, server="another")):
        assert node.respond(options, asked) == node.FAILED
        assert str(path) in capsys.readouterr().err and path.read_bytes() == damaged
    assert messages.header_of(own.answer(sites.edited(request, round=2)))["round"] == 2
    path.write_bytes(answer)
    assert own.answer(request) == answer


def test_a_check_spends_nothing_tells_nothing_and_binds_the_node_to_no_server(site):
    _, own, request = site
    ready = own.answer(sites.edited(request, round=0, server="another"))
    assert not sites.leaves(ready) and not list(own.workdir.glob("answers/*.bin"))
    assert messages.header_of(ready).keys() - messages.header_of(request).keys() == {
        "request",
        "one_user",
    }
    assert sites.leaves(own.answer(request))


def test_no_changed_bit_changes_a_message_unseen(site):
    _, own, request = site
    answer = own.answer(request)
    for place in range(len(answer)):
        for bit in (1, 2, 3, 32):
            damaged = answer[:place] + bytes([answer[place] ^ bit]) + answer[place + 1 :]
            with pytest.raises(MessageError):
                messages.header_of(damaged)


def test_only_its_owner_can_enter_a_nodes_folders(site):
    _, own, request = site
    own.workdir.mkdir(mode=0o755)
    own.answer(request)
    for folder in (own.workdir, own.workdir / "answers"):
        assert folder.stat().st_mode & 0o777 == 0o700


def test_a_site_where_one_person_is_two_users_does_not_answer(site, tmp_path, capsys):
    options, _, request = site
    rows = {"train_x": np.eye(8)[:2], "train_y": ["cat", "eel"], "train_client": ["Ana7", "ana7"]}
    options |= {"data.path": helpers.save_npz(tmp_path / "twice.npz", rows)}
    assert node.respond(options, request) == node.FAILED and "Ana7" in capsys.readouterr().err


@pytest.mark.parametrize("declared", [True, False])
def test_a_node_of_one_user_refuses_to_be_sampled(site, tmp_path, capsys, declared):
    options, own, request = site
    rows = {"train_x": np.eye(8)[:2], "train_y": ["cat", "eel"]}
    rows["train_client"] = ["Ana7", "ana7" if declared else "Ana7"]
    options |= {"data.path": helpers.save_npz(tmp_path / "one.npz", rows), "one_user": declared}
    for number in (0, 1):
        assert node.respond(options, sites.edited(request, round=number)) == node.FAILED
        assert "privacy.sampling=full" in capsys.readouterr().err
    assert not list(own.workdir.glob("answers/*.bin"))


def test_a_ledger_of_an_earlier_release_keeps_its_answers_and_its_budget(tmp_path):
    stored = helpers.ROOT / "tests/storage/format_3"
    workdir = shutil.copytree(stored / "node1", tmp_path / "node")
    options = {"recipe": stored / "recipe.json", "data.path": stored / "site1.npz"}
    own = Node.of(options | {"workdir": workdir, "engine.num_devices": 1})
    requests = {t: (workdir / f"request_{t}.bin").read_bytes() for t in (2, 3)}
    assert own.answer(requests[2]) == (stored / "node1/answers/2.bin").read_bytes()
    with pytest.raises(MessageError, match="spent its budget"):
        own.answer(sites.edited(requests[2], server="another"))
    assert own.recipe.verified(own._public.plan).delta == 25**-1.1
    assert own.answer(requests[3]) == (workdir / "answers/3.bin").read_bytes()
    with pytest.raises(MessageError, match="rounds 1 to 4"):
        own.answer(sites.edited(requests[3], round=5))


def test_an_answer_that_cannot_be_stored_does_not_leave(site, monkeypatch):
    _, own, request = site

    def full(descriptor):
        raise OSError(28, "No space left on device")

    own.answer(request)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        own.answer(sites.edited(request, round=2))
    assert not (own.workdir / "answers/2.bin").exists()


def test_requests_at_once_get_one_answer(site):
    _, own, request = site
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(own.answer, [request] * 3))) == 1


@pytest.mark.slow
def test_two_processes_at_once_give_one_answer(site):
    options, own, request = site
    code = "import json, sys; from fedjax_dp.federation.node import respond; "
    code += "sys.stdout.buffer.write(respond(json.loads(sys.argv[1]), bytes.fromhex(sys.argv[2])))"
    command = [sys.executable, "-c", code, json.dumps(options), request.hex()]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, cwd=helpers.ROOT) for _ in range(2)]
    found = {process.communicate(timeout=600)[0] for process in both}
    assert found == {(own.workdir / "answers/1.bin").read_bytes()}


def test_a_request_that_could_void_the_noise_is_refused_and_spends_nothing(site):
    _, own, request = site
    bounds = [{CLIP: np.float32([value])} for value in (0, -1, 1e-30, 1e30, np.nan, np.inf)]
    values = [{KERNEL: np.full((1, 8, 3), value, "f4")} for value in (np.nan, -np.inf, 1e38)]
    shapes = [{KERNEL: np.zeros((1, 3, 8), "f4")}, {CLIP: np.ones(1)}, {CLIP: np.ones(2, "f4")}]
    wrong = [sites.edited(request, arrays) for arrays in bounds + values + shapes]
    wrong += [b"", b"[]\n", request[:-1], sites.edited(request, round=True)]
    wrong.append(request.replace(b'"format_version": 2', b'"format_version": 3'))
    for each in wrong:
        with pytest.raises(MessageError):
            own.answer(each)
    assert not list(own.workdir.glob("answers/*.bin"))


def test_a_recipe_with_less_noise_than_it_states_is_refused(site, tmp_path):
    options, own, request = site
    edited = with_recipe(options, tmp_path, noise_multipliers=[Z / 2])
    asked = sites.edited(request, recipe=edited.recipe.digest)
    with pytest.raises(ValueError, match="but its noise gives"):
        edited.answer(asked)
    own.answer(request)
    with pytest.raises(MessageError, match="spent its budget"):
        edited.answer(asked)


@pytest.mark.parametrize(
    ("change", "logged"),
    [
        ({"data.client_column": "Ann"}, "data.client_column"),
        ({"data.path": "Ann.npz"}, "Ann.npz"),
        ({"privacy.clip": 1}, "the recipe's to set"),
        ({"data.pth": "x"}, "Did you mean 'data.path'"),
        ({"recipe": ""}, "has no recipe"),
    ],
)
def test_why_a_node_fails_stays_in_its_own_log(site, capsys, change, logged):
    options, _, request = site
    assert node.respond(options | change, request) == node.FAILED
    assert logged in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.thorough
def test_no_whitening_from_the_server_takes_a_user_past_the_bound(tmp_path):
    changes = {"algorithm": "whitened", "head.rounds": 9, "privacy.trust": "silo"}
    own, request = Node.of(sites.exported(tmp_path, changes)[0]), first_request(tmp_path)
    rng, shapes = np.random.default_rng(0), [leaf.shape for leaf in sites.leaves(request)]
    for t, scale in enumerate([1e12, 1e12, 1e12, 1e6, 1e-20, 1e-38, 0], 1):
        arrays = {i: np.float32(scale * rng.choice([-1, 1], shapes[i])) for i in range(1, 5)}
        found = sites.leaves(own.answer(sites.edited(request, arrays, round=t)))
        assert np.linalg.norm(helpers.flat(found)) <= 12  # The site's users.
