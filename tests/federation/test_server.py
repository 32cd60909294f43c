"""The server goes on without a node, resumes without a second release, and writes a run folder."""

import shutil

import numpy as np
import pytest

import fedjax_dp
import helpers
import sites
from fedjax_dp.federation import messages, server
from fedjax_dp.federation.node import Node

Z, CLIP = 3.0, 0.5
CENTRAL = {"privacy.noise_multiplier": Z, "privacy.clip": CLIP, "privacy.clip_quantile": 0}
CENTRAL |= {"server.optimizer": "sgd", "server.learning_rate": 1, "seed": 987654321, "rounds": 6}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("central")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDJAX_DP_CACHE", str(folder / "cache"))
        return folder, sites.exported(folder, CENTRAL)


def answer(request, value=1.0, nonce="a"):
    """A node's answer whose sum is `value` everywhere."""
    sums = [np.full(shape, value, "f4") for shape in ((3,), (8, 3))]
    return messages.encode(messages.header_of(request) | {"nonce": nonce}, sums)


def test_the_noise_is_added_once_and_bad_answers_count_as_absent(exported, tmp_path, capsys):
    def ask(request):
        good, large = answer(request, 100), answer(request, 1e6)
        replies = [good, good, answer(request, 100, "b"), answer(request, np.nan), "It is late."]
        replies += [answer(request, 3e38, nonce) for nonce in "ab"]  # Their sum overflows.
        replies += [sites.edited(large, {0: np.ones(4, "f4")}), sites.edited(large, round=99)]
        replies.append(sites.edited(large, server="another"))
        return dict(enumerate([*replies, sites.edited(large, recipe="0"), large[:-9], b""]))

    sites.trained(exported[0], sites.after_the_check(ask), tmp_path / "run")
    means = [sites.leaves(path.read_bytes())[:2] for path in tmp_path.glob("run/releases/*.bin")]
    noise = 25 * helpers.flat(means) - 200  # The divisor is the declared population.
    assert noise.std() == pytest.approx(Z * CLIP, rel=0.28) and abs(noise.mean()) < 0.6
    kernel = helpers.tensors(tmp_path / "run")["head/kernel"]
    np.testing.assert_allclose(kernel, sum(mean[1] for mean in means), rtol=1e-5)
    for row in helpers.metrics(tmp_path / "run"):
        assert {key: v for key, v in row["unprotected"].items() if v} == {"nodes": 2}
    assert "Node 4 is absent from round 6: 'It is late.'" in capsys.readouterr().err


def test_a_resumed_server_replays_what_it_released_whoever_answers_now(
    exported, tmp_path, monkeypatch
):
    requests = []

    def rounding_otherwise(*arguments, real=server.take_step):
        state, report = real(*arguments)
        return state._replace(params={k: v * 1.000001 for k, v in state.params.items()}), report

    def ask(value, stop):
        def replies(request):
            requests.append(request)
            stops = messages.header_of(request)["round"] == stop
            return {0: "It is dead." if stops else answer(request, value)}

        return sites.after_the_check(replies)

    with pytest.raises(fedjax_dp.InputError, match="No node answered round 3"):
        sites.trained(exported[0], ask(1, stop=3), tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)
    # On other hardware, the replayed rounds would end in other last bits.
    monkeypatch.setattr(server, "take_step", rounding_otherwise)
    sites.trained(exported[0], ask(50, stop=0), tmp_path / "run")
    assert [messages.header_of(each)["round"] for each in requests] == [1, 2, 3, 3, 4, 5, 6]
    assert requests[2] == requests[3]
    assert [row["round"] for row in helpers.metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("damage", ["a bit", "another round's file"])
def test_a_damaged_release_is_named_and_never_drawn_again(exported, tmp_path, damage):
    @sites.after_the_check
    def ask(request):
        return {0: answer(request)} if messages.header_of(request)["round"] < 3 else {}

    with pytest.raises(fedjax_dp.InputError, match="No node answered round 3"):
        sites.trained(exported[0], ask, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints", ignore_errors=True)
    first, second = (tmp_path / f"run/releases/{t}.bin" for t in (1, 2))
    content = bytearray((second if damage == "a bit" else first).read_bytes())
    if damage == "a bit":
        content[-10] ^= 1
    second.write_bytes(content)
    with pytest.raises(fedjax_dp.InputError, match=r"releases/2\.bin"):
        sites.trained(exported[0], None, tmp_path / "run")
    assert second.read_bytes() == content


def test_the_result_is_an_ordinary_run_and_a_second_server_gets_no_sums(exported, tmp_path):
    (folder, options), run = exported, tmp_path / "run"
    ask = sites.asking([Node.of(options[0])])
    summary = sites.trained(folder, ask, run)
    simulated = fedjax_dp.report(folder / "simulated", out=tmp_path / "first")[0]
    assert summary["privacy"]["epsilon"] == simulated["epsilon"]
    assert summary["privacy"]["secret_seed"] and summary["privacy"]["guarantee"] == "formal"
    assert summary["privacy"]["fit_for_release"] and not summary["privacy"]["unfit"]
    (caveat,) = (line for line in summary["privacy"]["caveats"] if "Real sites" in line)
    assert caveat in fedjax_dp.statement(run, tmp_path / "review")["caveats"]
    assert sites.trained(folder, None, run) == summary
    assert fedjax_dp.evaluate(run, folder / "pooled.npz")["examples"] == 90
    assert fedjax_dp.export(run, format="torch", out=tmp_path / "t")["class_names"] == sites.CLASSES
    assert len(fedjax_dp.report(run, folder / "simulated", out=tmp_path / "both")) == 2
    with pytest.raises(messages.MessageError, match="spent its budget"):
        sites.trained(folder, ask, tmp_path / "second")
    with pytest.raises(fedjax_dp.InputError, match="holds a different run"):
        sites.trained(folder, ask, folder / "simulated")


def test_the_app_holds_no_data_seed_path_or_weights(exported):
    folder, _ = exported
    texts = {path.name: path.read_text() for path in (folder / "app").iterdir()}
    shown = {name for name in texts if not name.startswith(".")}
    assert shown == {
        "pyproject.toml",
        "fedjax_dp_app.py",
        "recipe.json",
        "nginx.conf",
        "export.json",
    }
    for secret in ("987654321", "pooled", str(folder), ": 24"):
        assert not any(secret in text for text in texts.values())
