import functools

import jax
import numpy as np
import optax
import pytest

from fedjax_dp.config.schema import ClientConfig
from fedjax_dp.engine.computation import User
from fedjax_dp.engine.shuffling import shuffled
from fedjax_dp.methods.linear_sgd import linear_sgd
from fedjax_dp.methods.local_sgd import local_sgd, sgd, train_locally
from fedjax_dp.privacy.vectors import LowRank
from oracles import fedavg


@pytest.mark.parametrize(
    ("slots", "size", "multi_label", "low_rank"),
    [
        (1, 1, True, True),
        (4, 3, False, True),
        (2, 2, False, True),
        (8, 7, True, True),
        (40, 33, False, False),
    ],
)
def test_it_equals_plain_local_sgd(slots, size, multi_label, low_rank):
    rng = np.random.default_rng(0)
    params = {"head/kernel": rng.normal(size=(20, 5)), "head/bias": rng.normal(size=5)}
    y = np.uint8(rng.random((slots, 5)) < 0.3) if multi_label else rng.integers(5, size=slots)
    user = User(rng.normal(size=(slots, 20)), y, size, jax.random.key(0))
    client = ClientConfig(0.2, epochs=3, batch_size=4, proximal=0.3, clip_norm=0.6)

    def logits(params, x, keys):
        return x @ params["head/kernel"] + params["head/bias"]

    plain = functools.partial(local_sgd, logits, optimizer=sgd(client, clips=True))
    expected, expected_loss = jax.jit(plain)(params, client, user)
    delta, loss = jax.jit(functools.partial(linear_sgd, clips=True))(params, client, user)
    kernel = delta["head/kernel"]
    assert isinstance(kernel, LowRank) == low_rank
    kernel = kernel.x.T @ kernel.a if low_rank else kernel
    np.testing.assert_allclose(kernel, expected["head/kernel"], atol=1e-6)
    np.testing.assert_allclose(delta["head/bias"], expected["head/bias"], atol=1e-6)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)


@pytest.mark.parametrize(("slots", "size"), [(4, 3), (12, 11), (24, 21)])
def test_fedprox_without_clip_norm_matches_the_oracle(slots, size):
    """In one batch and in several on the Gram matrix, and with more examples than features."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    params = {"head/kernel": rng.normal(size=(20, 5)), "head/bias": rng.normal(size=5)}
    x, y = rng.normal(size=(slots, 20)), rng.integers(5, size=slots)
    client = ClientConfig(0.2, epochs=3, batch_size=4, proximal=0.8)
    train = jax.jit(functools.partial(linear_sgd, clips=False))
    delta, _ = train(params, client, User(x, y, size, key))
    orders = [np.asarray(shuffled(key, epoch, size, slots))[:size] for epoch in range(3)]
    expected = fedavg.client_delta(params, x[:size], y[:size], orders, 4, 0.2, proximal=0.8)
    for name, found in delta.items():
        found = found.x.T @ found.a if isinstance(found, LowRank) else found
        np.testing.assert_allclose(found, expected[name], atol=2e-6)


@pytest.mark.parametrize(
    "optimizer", [optax.lbfgs(), optax.polyak_sgd(0.25)], ids=["lbfgs", "polyak"]
)
def test_an_optimiser_that_reads_the_loss_finds_the_mean_of_the_real_examples(optimizer):
    def losses(params, x, y, keys):
        return (params["centre"] - x["value"]) ** 2

    user = User({"value": np.float32([1, 2, 6, 100])}, None, 3, jax.random.key(0))
    train = functools.partial(train_locally, losses, optimizer=optimizer, user=user)
    delta, _ = jax.jit(train)({"centre": 1.0}, client=ClientConfig(epochs=20))
    assert delta["centre"] == pytest.approx(3 - 1, abs=1e-3)
