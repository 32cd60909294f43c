"""`dp_fedavg`, as a researcher would use it. All data is synthetic."""

import functools
import math

import dp_accounting
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fedjax_dp
import helpers
from fedjax_dp import DivergedError, InputError, dp_fedavg
from fedjax_dp.engine import hardware
from fedjax_dp.engine.hardware import Hardware

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
ARRAYS = helpers.feature_arrays()
EXAMPLES, IDS = {"x": ARRAYS["train_x"], "y": ARRAYS["train_y"]}, ARRAYS["train_client"]
HEAD = {"kernel": np.zeros((8, 3), np.float32), "bias": np.zeros(3, np.float32)}
FEDAVG = {"server_optimizer": optax.sgd(1.0), "clip_quantile": 0}
EXACT = FEDAVG | {"noise_multiplier": 0, "sampling": "full", "seed": 0}


@pytest.fixture(autouse=True)
def two_devices(monkeypatch):
    monkeypatch.setattr(hardware, "find", functools.partial(two_at_most, hardware.find))


def two_at_most(find, backend="auto", count=0, on_images=False):
    return find(backend, count or min(2, jax.device_count()))


def linear(params, batch, key):
    return cross_entropy(batch["x"] @ params["kernel"] + params["bias"], batch["y"])


def pull(params, x, key):
    """With a step of 1 on one batch, a user's delta is the mean of its examples less `params`."""
    return jnp.square(params - x).sum(axis=-1) / 2


def trained(simulation, params, rounds):
    state, history = simulation.init(params), []
    for _ in range(rounds):
        state, metrics = simulation.round(state)
        history.append(metrics)
    return state, history


def losses_fall(history):
    first, last = (row["unprotected"]["train_loss"] for row in (history[0], history[-1]))
    return last < 0.7 * first


@pytest.mark.parametrize("privacy", [{"noise_multiplier": 0}, {"epsilon": math.inf}], ids=str)
def test_it_agrees_with_train(privacy, tmp_path):
    """With sampling, shuffling, an adaptive bound and Adam, on examples in another order."""
    arrays = ARRAYS | {"train_client": np.repeat(np.arange(30), [3, 13] * 15)}
    config = {"model.backbone": "none", "seed": 3, "rounds": 4, "cohort_size": 10}
    config |= {"privacy": privacy, "client": {"epochs": 2, "batch_size": 4}}
    fedjax_dp.train(config | {"engine.num_devices": 1}, tmp_path, data=arrays)
    examples, ids = jax.tree.map(lambda array: array[::-1], (EXAMPLES, arrays["train_client"]))
    settings = {"rounds": 4, "cohort_size": 10, "epochs": 2, "batch_size": 4, "seed": 3}
    state, history = trained(dp_fedavg(linear, examples, ids, **settings, **privacy), HEAD, 4)
    for name, tensor in helpers.tensors(tmp_path).items():
        np.testing.assert_allclose(state.params[name.removeprefix("head/")], tensor, atol=2e-6)
    for ours, row in zip(history, helpers.metrics(tmp_path), strict=True):
        pair = ([r["round"], r["clip"], *r["unprotected"].values()] for r in (ours, row))
        np.testing.assert_allclose(*map(np.float64, pair), rtol=1e-4)


def test_a_round_is_the_mean_of_the_clipped_updates_and_padding_counts_for_nothing():
    x = np.random.default_rng(0).normal(size=(13, 5)).astype(np.float32)
    ids = np.repeat(["ana", "bo", "cy", "di"], [3, 3, 3, 4])
    simulation = dp_fedavg(pull, x, ids, client_optimizer=optax.sgd(1.0), clip=1.14, **EXACT)
    state = simulation.init(np.zeros(5))
    users, deltas = simulation.updates(state)
    assert sorted(users) == ["ana", "bo", "cy", "di"]
    np.testing.assert_allclose(deltas, [x[ids == user].mean(axis=0) for user in users], atol=1e-6)
    norms = np.linalg.norm(deltas, axis=1, keepdims=True)
    assert norms.min() < 1.14 < norms.max()
    expected = (deltas / np.maximum(norms / 1.14, 1)).mean(axis=0)
    np.testing.assert_allclose(simulation.round(state)[0].params, expected, atol=1e-4)


def test_the_defaults_are_fit_for_release_and_the_epsilon_is_the_accountants():
    simulation = dp_fedavg(linear, EXAMPLES, IDS, rounds=4, cohort_size=20)
    states = [simulation.init(HEAD)]
    for _ in range(4):
        states.append(simulation.round(states[-1])[0])
    first, half, last = (simulation.guarantee(states[done]) for done in (0, 2, 4))
    assert last.fit_for_release and last.delta == 1e-5 and 7.98 < last.epsilon <= 8
    assert first.epsilon == last.count_epsilon == pytest.approx(0.16)
    event = dp_accounting.PoissonSampledDpEvent(
        20 / last.population, dp_accounting.GaussianDpEvent(last.noise_multiplier)
    )
    spent = (
        dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
        .compose(event, 2)
        .get_epsilon(1e-5)
    )
    assert half.epsilon == pytest.approx(0.16 + spent, rel=5e-3)
    with pytest.raises(InputError, match="pays for 4 rounds"):
        simulation.round(states[-1])
    assert f"{states[0].private.job.seed}" not in repr(states[0])
    with pytest.raises(InputError, match="this simulation's init"):
        dp_fedavg(linear, EXAMPLES, IDS, sampling="full").guarantee(states[0])


def test_the_number_of_users_is_noisy_unless_it_is_public():
    def claim(**settings):
        simulation = dp_fedavg(
            linear, EXAMPLES, IDS, noise_multiplier=2, rounds=1, **{"sampling": "full"} | settings
        )
        return simulation.guarantee(simulation.init(HEAD))

    assert len({claim().population for _ in range(7)}) > 1
    declared, seeded = claim(population=500), claim(seed=0)
    fixed = claim(sampling="min_separation", cohort_size=10)
    facts = [(c.population, c.count_epsilon, c.fit_for_release) for c in (declared, seeded, fixed)]
    assert facts == [(500, 0, True), (60, 0, False), (60, 0, True)]


def test_no_secret_draw_serves_two_sums():
    x, ids, start = np.zeros((4, 4000), np.float32), np.arange(4), np.zeros(4000)
    settings = FEDAVG | {"noise_multiplier": 3, "clip": 0.5, "sampling": "full", "population": 5}
    simulation = dp_fedavg(pull, x, ids, **settings)
    state = simulation.init(start)
    first, _ = simulation.round(state)
    np.testing.assert_array_equal(simulation.round(state)[0].params, first.params)  # Nothing new.
    others = [
        simulation.init(start),
        simulation.init(start + 1e-4),
        state._replace(params=start + 1e-4),
    ]
    draws = [first.params, *(simulation.round(other)[0].params for other in others)]
    draws.append(simulation.round(first)[0].params - first.params)
    x[0, 0] = 1  # The same state, on other data.
    draws.append(simulation.round(state)[0].params)
    np.testing.assert_allclose(np.std(draws, axis=1), 3 * 0.5 / 5, rtol=0.06)
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.09


def test_a_seed_is_reproducible():
    def result(seed):
        simulation = dp_fedavg(
            pull, EXAMPLES["x"], IDS, cohort_size=20, noise_multiplier=1, seed=seed
        )
        return trained(simulation, np.zeros(8), 2)[0].params.tobytes()

    assert result(1) == result(1) != result(2)


def test_a_state_that_was_changed_has_no_guarantee_from_then_on():
    simulation = dp_fedavg(linear, EXAMPLES, IDS, rounds=3, sampling="full")
    state, _ = trained(simulation, HEAD, 2)
    assert simulation.guarantee(jax.device_get(state)).fit_for_release
    for changed in (state._replace(round=0), state._replace(params=HEAD)):
        for claim in map(simulation.guarantee, (changed, simulation.round(changed)[0])):
            assert (claim.epsilon, claim.fit_for_release) == (math.inf, False)
    with pytest.raises(InputError, match="keep the tree and the shapes"):
        simulation.round(state._replace(params={"kernel": HEAD["kernel"]}))


def test_a_coordinate_median_withstands_poisoning_users():
    """The manual's example, and the same with the mean."""
    manual = (helpers.ROOT / "docs/dp_fedavg.md").read_text()
    code = manual.split("```python\n# median\n")[1].split("```")[0]
    assert len(code.splitlines()) <= 10
    simulation = dp_fedavg(
        linear, EXAMPLES, IDS, rounds=30, cohort_size=40, epsilon=math.inf, seed=0
    )

    def accuracy(code):
        names = {"simulation": simulation, "params": HEAD, "jax": jax, "np": np, "optax": optax}
        exec(code, names)
        params = names["state"].params
        logits = ARRAYS["test_x"] @ params["kernel"] + params["bias"]
        return np.mean(logits.argmax(axis=1) == ARRAYS["test_y"])

    assert accuracy(code) > 0.9 and accuracy(code.replace("np.median", "np.mean")) < 0.5


def test_a_linen_cnn_trains_only_what_the_mask_selects():
    class CNN(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(nn.relu(nn.Conv(4, (3, 3))(x / 255)).mean(axis=(1, 2)))

    def loss(variables, batch, key):
        return cross_entropy(CNN().apply(variables, batch[0]), batch[1])

    arrays = helpers.image_arrays(users=12)
    given = jax.jit(CNN().init)(jax.random.key(0), arrays["train_x"])
    mask = {"params": {"Conv_0": {"kernel": False, "bias": True}, "Dense_0": True}}
    examples, ids = (arrays["train_x"], arrays["train_y"]), arrays["train_client"]
    settings = {"sampling": "full", "epsilon": math.inf, "server_optimizer": optax.adamw(0.2)}
    simulation = dp_fedavg(loss, examples, ids, trainable=mask, **settings)
    state, history = trained(simulation, given, 15)
    assert losses_fall(history)
    same = jax.tree.map(np.array_equal, state.params, given)["params"]
    assert same == {
        "Conv_0": {"kernel": True, "bias": False},
        "Dense_0": {"kernel": False, "bias": False},
    }


def test_an_nnx_model_with_dropout_and_random_keys_in_its_state():
    class MLP(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x, key):
            return self.last(self.dropout(nnx.relu(self.first(x)), rngs=nnx.Rngs(dropout=key)))

    graph, given = nnx.split(MLP(nnx.Rngs(0)))

    def loss(params, batch, key):
        return cross_entropy(nnx.merge(graph, params)(batch["x"], key), batch["y"])

    settings = {"client_optimizer": optax.adam(0.01), "server_optimizer": optax.adam(0.05)}
    simulation = dp_fedavg(
        loss, EXAMPLES, IDS, sampling="full", noise_multiplier=0.1, seed=0, **settings
    )
    state, history = trained(simulation, given, 8)
    assert losses_fall(history) and simulation.guarantee(state).label == "formal"
    assert jax.tree.structure(state.params) == jax.tree.structure(given)
    assert isinstance(nnx.merge(graph, state.params), MLP)


def test_a_model_of_token_ids_with_rows_kept_on_the_device(monkeypatch):
    monkeypatch.setattr(Hardware, "row_cache_bytes", 10**6)  # As on an accelerator.
    tokens = (np.arange(40)[:, None] + np.arange(6)) % 11
    examples = {"tokens": tokens, "weight": np.ones(40, bool)}

    def loss(params, batch, key):
        assert params["embedding"].dtype == jnp.bfloat16 and batch["tokens"].dtype == jnp.int32
        logits = params["embedding"][batch["tokens"][:, :-1]] @ params["output"] * params["scale"]
        return cross_entropy(logits, batch["tokens"][:, 1:]).mean(axis=1) * batch["weight"]

    embedding = jax.random.normal(jax.random.key(0), (11, 8), jnp.bfloat16)
    given = {
        "embedding": embedding,
        "output": np.zeros((8, 11)),
        "scale": 1.0,
        "steps": np.int32(7),
    }
    settings = {"sampling": "full", "noise_multiplier": 0.01, "server_optimizer": optax.adam(0.1)}
    state, history = trained(
        dp_fedavg(loss, examples, np.arange(40) // 4, seed=0, **settings), given, 8
    )
    assert losses_fall(history)
    assert state.params["embedding"].dtype == jnp.bfloat16 and state.params["steps"] == 7


def test_frozen_leaves_are_arguments_and_a_second_init_compiles_nothing():
    traces = []

    def loss(params, x, key):
        traces.append(isinstance(params["shift"], jax.core.Tracer))
        return pull(params["point"], x + params["shift"], key)

    settings = EXACT | {"clip": 100, "client_optimizer": optax.sgd(1.0)}
    simulation = dp_fedavg(
        loss,
        np.zeros((4, 2)),
        np.arange(4),
        trainable=lambda params: {"point": True, "shift": False},
        **settings,
    )
    states = [simulation.init({"point": np.zeros(2), "shift": np.full(2, n)}) for n in (1.0, 2.0)]
    np.testing.assert_allclose(simulation.round(states[0])[0].params["point"], 1)
    compiled = len(traces)
    np.testing.assert_allclose(simulation.round(states[1])[0].params["point"], 2)
    assert len(traces) == compiled and all(traces)
    _, deltas = simulation.updates(states[0])
    jax.tree.map(
        np.testing.assert_array_equal, deltas, {"point": np.ones((4, 2)), "shift": np.zeros((4, 2))}
    )


def test_an_empty_cohort_has_no_updates_and_still_gets_noise():
    simulation = dp_fedavg(
        pull, np.ones((2, 3)), [0, 1], population=10**6, cohort_size=1, noise_multiplier=1, seed=0
    )
    state = simulation.init(np.zeros(3))
    ids, deltas = simulation.updates(state)
    state, metrics = simulation.round(state)
    assert (ids.shape, deltas.shape, metrics["unprotected"]["cohort_size"]) == ((0,), (0, 3), 0)
    assert np.all(state.params != 0)


def test_divergence_is_an_error():
    simulation = dp_fedavg(
        pull, np.ones((2, 3)), [0, 1], **EXACT | {"server_optimizer": optax.sgd(math.inf)}
    )
    with pytest.raises(DivergedError, match="round 1"):
        trained(simulation, np.zeros(3), 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda *given: linear(*given).mean()}, r"one loss for each example.* not \(\)"),
        ({"loss": lambda *given: linear(*given)[:, None]}, "one loss for each example"),
        ({"loss": lambda *given: (linear(*given), {})}, "one loss for each example"),
        ({"loss": None}, "loss must be a function"),
        ({"trainable": {"kernel": False, "bias": False}}, "Nothing would be trained"),
        ({"trainable": {"kernel": True}}, "True or False for each part"),
        ({"trainable": "kernel"}, "True or False for each part"),
        ({"trainable": {"kernel": True, "bias": None}}, "True or False for each part"),
        ({"trainable": True, "params": HEAD | {"step": 3}}, "not floating-point"),
        ({"params": HEAD | {"name": "head"}}, "pytree of arrays"),
        ({"params": {}}, "Nothing would be trained"),
        (
            {"examples": EXAMPLES | {"y": IDS[1:]}},
            r"examples\['y'\] has 239 rows, and user_ids has 240",
        ),
        ({"examples": EXAMPLES | {"y": IDS.astype(str)}}, "array of numbers"),
        ({"examples": EXAMPLES | {"y": IDS.tolist()}}, "array of numbers"),
        ({"examples": {}}, "must hold an array"),
        ({"user_ids": IDS / 2}, "an integer or a text"),
        ({"user_ids": IDS[:, None]}, "an integer or a text"),
        ({"user_ids": [None, *IDS[1:].astype(str)]}, "an integer or a text"),
        ({"user_ids": ["Ana7", "ana7", *IDS[2:].astype(str)]}, "look like one person"),
        ({"sampling": "poisson", "cohort_size": 61}, "Lower cohort_size"),
        ({"sampling": "often"}, "^sampling must be one of"),
        ({"epsilon": 0}, "^epsilon must be"),
        ({"population": 0}, "^population must be"),
        ({"batch_size": 2.5}, "^batch_size must be"),
        ({"client_optimizer": optax.sgd}, "client_optimizer must be an optax"),
    ],
)
def test_bad_input_is_explained(changes, message):
    given = {"loss": linear, "examples": EXAMPLES, "user_ids": IDS, "params": HEAD}
    given |= {"sampling": "full", "noise_multiplier": 1} | changes
    params = given.pop("params")
    with pytest.raises(InputError, match=message):
        dp_fedavg(**given).init(params)
