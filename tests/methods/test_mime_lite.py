"""MimeLite against a plain NumPy version."""

import numpy as np
import pytest
from scipy import special

import fedjax_dp
import helpers

RATE, EPOCHS, ROUNDS = 0.05, 2, 3


def gradient(weights, x, y):
    """Of the mean loss. The last row of `weights` is the bias."""
    x = np.hstack([x, np.ones((len(x), 1))])
    return x.T @ (special.softmax(x @ weights, axis=1) - np.eye(3)[y]) / len(x)


def momentum(g, state):
    trace = g + 0.8 * (state or [0])[0]
    return trace, [trace]


def adam(g, state):
    m, v, t = state or (0, 0, 0)
    m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, t + 1
    return m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 0.1), (m, v, t)


def mime_lite(users, optimizer, clip):
    weights, state = np.zeros((9, 3)), None
    for _ in range(ROUNDS):
        sent = []
        for x, y in users:
            own = weights.copy()
            for _ in range(EPOCHS * -(-len(x) // 4)):
                own -= RATE * optimizer(gradient(own, x, y), state)[0]
            vector = np.stack([own - weights, gradient(weights, x, y)])
            sent.append(vector * min(1, clip / np.linalg.norm(vector)))
        sizes = [len(x) for x, _ in users]
        delta, mean_gradient = np.average(sent, axis=0, weights=sizes if clip == np.inf else None)
        weights, state = weights + delta, optimizer(mean_gradient, state)[1]
    return weights


@pytest.mark.parametrize(
    ("optimizer", "settings", "clip"),
    [
        (adam, {"server.eps": 0.1, "privacy.epsilon": np.inf, "engine.num_devices": 2}, np.inf),
        (momentum, {"server.optimizer": "sgd", "server.momentum": 0.8}, 2.0),
    ],
    ids=["adam without privacy", "momentum with clipping"],
)
def test_rounds_match_the_oracle(head_config, tmp_path, optimizer, settings, clip):
    """A user of over one batch repeats one example, so that the order of its batches is moot."""
    rng = np.random.default_rng(0)
    users = [(rng.normal(size=(n, 8)), rng.integers(3, size=n)) for n in (1, 2, 3, 4, 4, 3, 1, 1)]
    users[-2:] = [
        (x.repeat(n, 0), y.repeat(n)) for (x, y), n in zip(users[-2:], (6, 9), strict=True)
    ]
    x, y = map(np.concatenate, zip(*users, strict=True))
    owners = np.repeat(np.arange(len(users)), [len(y) for _, y in users])
    path = helpers.save_npz(
        tmp_path / "u.npz", {"train_x": x, "train_y": y, "train_client": owners}
    )
    config = head_config | {"algorithm": "mime_lite", "data.path": path, "rounds": ROUNDS}
    config |= {"client": {"learning_rate": RATE, "epochs": EPOCHS, "batch_size": 4}}
    config |= {"privacy.sampling": "full"} | settings
    if clip < np.inf:
        config |= {"privacy": {"noise_multiplier": 0, "clip": clip, "clip_quantile": 0}}
    summary, head = fedjax_dp.train(config, tmp_path / "run"), helpers.tensors(tmp_path / "run")
    found = np.vstack([head["head/kernel"], head["head/bias"]])
    np.testing.assert_allclose(found, mime_lite(users, optimizer, clip), atol=3e-5)
    assert summary["communication"]["parameters"] == 2 * 27
    if clip < np.inf:
        assert 0 < helpers.metrics(tmp_path / "run")[0]["unprotected"]["clipped_share"] < 1
